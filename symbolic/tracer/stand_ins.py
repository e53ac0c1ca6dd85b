"""Objects of a library, such as sparse matrices, as they are held while their arrays are traced."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.tracer.scope import known_value
from gradsmith.symbolic.tracer.tensor import Tensor
from gradsmith.symbolic.trees import flatten_tree


class StandIn:
    """The base of those objects. One that can be made real is a tree of its tensors."""

    __array_ufunc__ = None  # so arrays and tensors leave their operators to it
    __hash__ = object.__hash__
    star_is_matmul = False

    @property
    def real_type(self) -> type:
        raise NotImplementedError

    def in_library(self) -> Any:
        """The library's own object, once real arrays are in place of the tensors; or None."""
        return None

    def known(self) -> Any:
        """The library's own object, if it depends on no argument; else None."""
        leaves, structure = flatten_tree(self)
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                value = known_value(leaf._node)
                if value is None:
                    return None
                leaves[i] = np.array(value)[()]
        return structure.build(leaves).in_library()


def holds_stand_in(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(holds_stand_in, value))
    return isinstance(value, StandIn)


def made_real(stand_in: StandIn) -> object:
    """For generated code, which has put its results in the stand-in."""
    real = stand_in.in_library()
    if real is None:
        raise TraceError(f"a traced {stand_in.real_type.__name__} cannot leave the function")
    return real
