"""Ops whose kernels call bodies back, as a solver calls the function that it is given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Array, Function, Type
from gradsmith.symbolic.tracer.tensor import Tensor

# From an op's operands and attributes, to its results by ordinary ops; None to keep the op.
NativeForm = Callable[..., Tensor | Sequence[Tensor] | None]


class CallsBack(Op):
    """Stands for `routine(*operands[closed:], **attrs)`, where `closed` is an attribute too.

    Each body takes the first `closed` operands, and then what the routine passes. The routine gets
    it with those bound, as a function that returns a single output bare. `native_form` serves
    where loops are machine code, and a call of Python for each step would be most of the time.
    """

    def __init__(
        self, name: str, infer: Callable[..., Type], routine: Function, **traits: Any
    ) -> None:
        super().__init__(name, infer, self._interpreted, foldable=False, raises=Exception, **traits)
        self.routine = routine
        self.native_form: NativeForm | None = None

    def _interpreted(self, *operands: Array, closed: int, **attrs: Any) -> object:
        def bound(body: Function, *given: object) -> object:
            outputs = body(*operands[:closed], *given)
            return outputs if outputs[1:] else outputs[0]

        for name, value in attrs.items():
            if callable(value) and not isinstance(value, type):
                attrs[name] = functools.partial(bound, value)
        attrs.pop("types", None)
        return self.routine(*operands[closed:], **attrs)
