"""`Op`: the record of an operation, which a node applies to its operands."""

from __future__ import annotations

import enum
import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Protocol, TypeAlias

from numpy.linalg import LinAlgError

from gradsmith.symbolic.ir.node import Attrs, Node, make_node
from gradsmith.symbolic.ir.types import Function, Type

BUILT_IN_OPS: dict[str, Op] = {}

# How an op's time grows, as docs/cost-model.md lists. An elementwise op that waits on arithmetic
# and not on "memory" names the function that is about as slow, or else is "special".
CostClass: TypeAlias = Literal[
    "free", "statement", "view", "pass", "kernel", "sort", "fft", "substitution", "cubic",
    "memory", "maximum", "divide", "reciprocal", "sign", "where", "sqrt",
    "exp", "log", "log1p", "sin", "tanh", "cosh", "power", "logaddexp", "special",
]  # fmt: skip

# Values for `linear_in`.
FIRST = (slice(1),)
FIRST_TWO = (slice(2),)
EITHER = (slice(1), slice(1, 2))
ALL = (slice(None),)


class Moves(enum.IntEnum):
    """How an op moves elements without arithmetic. Each kind is also all of those before it."""

    NO = 0
    COPY = 1  # each element of the result is one of an operand's, or zero
    VIEW = 2  # of the first operand, as NumPy has it
    PERMUTATION = 3  # each element appears once
    RESHAPE = 4  # the elements keep their order
    IDENTITY = 5  # and their shape


class OpVjp(Protocol):
    """An op's VJP rule, as `rewrite.rule.VjpRule` declares it."""

    _function: Function
    _discards: Callable[[Node], bool]


class OpDecomposition(Protocol):
    """A way to compute an op from others, as `rewrite.rule.Decomposition` declares it."""

    _keeps_derivatives: bool

    def expand(self, node: Node) -> Node: ...


class Op:
    """An operation on arrays.

    `infer(*operand_types, **attrs)` gives the result's type and `kernel(*arrays, **attrs)` its
    value. A kernel is a dotted name such as "numpy.exp", or a function that uses only `np`,
    `scipy` and other such functions, since back ends copy its source. An op without a kernel is
    a composite: its decomposition rule defines it, and `reference` is plain NumPy to check that by.

    Passes and back ends ask an op for its traits, and keep no lists of ops:

    - `moves`: whether it only moves elements, and how. Test it as `op.moves >= Moves.VIEW`.
    - `linear_in`: each slice of the operands in which it is linear while the others are fixed.
      Where one slice is all known zeros, the op is dropped.
    - `batches`: when all operands get one more leading axis, and any `axis` or `axes` attribute
      moves along, it works on each slice apart. `vmap` then applies it once.
    - `cost`, `cubic`: its cost class, and its multiplications on an n-by-n matrix in units of n³,
      weighted by how well LAPACK does them.
    - `is_elementwise`: each element of the result comes from those at the same position.
    - `foldable`: it may be computed early when its operands are known.
    - `raises`: the error by which it may fail at run time, for a `try` to look out for. That is
      `LinAlgError` by default for a factorisation or substitution, and anything for a user's op.
      `ValueError` stands for a size that turns out to be 0.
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
        moves: Moves = Moves.NO,
        linear_in: tuple[slice, ...] = (),
        batches: bool = False,
        cost: CostClass | None = None,
        cubic: float = 0,
        is_elementwise: bool = False,
        foldable: bool = True,
        raises: type[Exception] | None = None,
    ) -> None:
        self.name = name
        self.infer = infer
        self.kernel = kernel
        self.differentiable = differentiable
        self.reference = reference
        self.built_in = built_in
        self.moves = moves
        self.linear_in = linear_in or (FIRST if moves >= Moves.VIEW else ())
        self.batches = batches or is_elementwise
        self.cost = cost or ("view" if moves >= Moves.VIEW else "cubic" if cubic else "kernel")
        self.cubic = cubic
        self.is_elementwise = is_elementwise
        self.foldable = foldable and built_in
        if raises is None and self.cost in ("cubic", "substitution"):
            raises = LinAlgError
        self.raises = raises if built_in else Exception
        # Filled by the rule decorators. They live here so that they die with a user's op.
        self.vjp_rule: OpVjp | None = None
        self.decompositions: list[OpDecomposition] = []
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


def is_view(node: Node) -> bool:
    """Whether NumPy gives the value without a pass over it. An index by arrays is a copy."""
    return node.op.moves >= Moves.VIEW and not any(x.type.shape for x in node.operands[1:])
