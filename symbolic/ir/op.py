"""`Op`: the record of an operation, which a node applies to its operands."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from gradsmith.symbolic.ir.node import Attrs, Node, make_node
from gradsmith.symbolic.ir.types import Function, Type

BUILT_IN_OPS: dict[str, Op] = {}


class Op:
    """An operation on arrays.

    `infer(*operand_types, **attrs)` gives the result's type and `kernel(*arrays, **attrs)` its
    value. A kernel is a dotted name such as "numpy.exp", or a function that uses only `np`,
    `scipy` and other such functions, since back ends copy its source. An op without a kernel is
    a composite: its decomposition rule defines it, and `reference` is plain NumPy to check that by.

    `batches` says that when all operands get one more leading axis, and any `axis` or `axes`
    attribute moves along, the op works on each slice apart. `vmap` then applies it once.
    """

    # What calling an op does. The tracer sets it, since the IR knows nothing of tensors.
    apply_to_tensors: ClassVar[Callable[[Op, Sequence[object], Mapping[str, object]], Any]]

    def __init__(
        self,
        name: str,
        infer: Callable[..., Type],
        kernel: str | Function | None = None,
        *,
        differentiable: bool = True,
        reference: Function | None = None,
        built_in: bool = True,
        batches: bool = False,
        foldable: bool = True,
    ) -> None:
        self.name = name
        self.infer = infer
        self.kernel = kernel
        self.differentiable = differentiable
        self.reference = reference
        self.built_in = built_in
        self.batches = batches
        self.foldable = foldable and built_in  # may be computed early when its operands are known
        # Filled by the rule decorators. They live here so that they die with a user's op.
        self.vjp_rule: Any = None
        self.decompositions: list[Any] = []
        if built_in:
            if name in BUILT_IN_OPS:
                raise ValueError(f"two built-in ops are named {name!r}")
            BUILT_IN_OPS[name] = self

    @functools.cached_property
    def function(self) -> Function | None:
        """The kernel as a callable; its library is imported only now."""
        return pkgutil.resolve_name(self.kernel) if isinstance(self.kernel, str) else self.kernel

    def node(self, *operands: Node, **attrs: object) -> Node:
        """Apply the op to nodes."""
        result = self.infer(*[operand.type for operand in operands], **attrs)
        return make_node(self, operands, Attrs(sorted(attrs.items())), result)

    def __call__(self, *operands: object, **attrs: object) -> Any:
        """Apply the op to tensors or array-likes; an op with several results gives a tuple."""
        return Op.apply_to_tensors(self, operands, attrs)

    def __repr__(self) -> str:
        return f"<op {self.name}>"
