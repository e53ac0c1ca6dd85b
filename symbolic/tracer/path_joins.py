"""Joining the values that different paths through a branch or loop give one variable."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ir.dims import Dim, Shape, definers_in, is_expression
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.leaves import variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TensorType, Type
from gradsmith.symbolic.ops.elementwise import promoted, promotion_dtype
from gradsmith.symbolic.ops.shape import cast_to, common_dim, conform, filled
from gradsmith.symbolic.tracer.lengths import with_lengths
from gradsmith.symbolic.tracer.scope import Scope, Storage
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor
from gradsmith.symbolic.trees import Structure, Tree, leaves_like

ABSENT = object()  # a leaf that is never used if this path is the one taken
DIFFERS = "on one path through a branch or loop"


def is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, Tensor | int | float | complex)


def differ(one: object, other: object) -> bool:
    """Whether a leaf must be chosen at run time. Only numbers and arrays can be."""
    if one is other:
        return False
    if one is ABSENT or other is ABSENT:
        return isinstance(other if one is ABSENT else one, Tensor)
    is_plain = isinstance(one, str | int | float | range | slice) or is_expression(one)
    if is_plain and type(one) is type(other) and repr(one) == repr(other):
        return False
    if all(is_numeric(value) or is_expression(value) for value in (one, other)):
        return True
    raise TraceError(
        f"a value is {one!r} {DIFFERS} and {other!r} on another; "
        "only numbers and arrays can depend on traced data"
    )


def matching_leaves(structure: Structure, tree: Tree, what: str) -> list[Any]:
    leaves = leaves_like(structure, tree)
    if leaves is None:
        raise TraceError(f"{what} must have the same structure of tuples, lists and dicts")
    return leaves


@dataclasses.dataclass(frozen=True)
class Slot:
    """The type of a value that control flow chooses at run time."""

    type: TensorType
    form: Form
    row_major: bool = True
    dressing: Any = None  # see `Tensor._dressing`

    @classmethod
    def holding(cls, *leaves: object) -> Slot:
        values = [as_tensor(leaf) for leaf in leaves if leaf is not ABSENT]
        shapes = [value._type.shape for value in values]
        shape = tuple(_joined_dim(dims) for dims in zip(*shapes, strict=False))
        if len(set(map(len, shapes))) > 1 or None in shape:
            raise ShapeError(
                f"a value has shape {shapes[0]} {DIFFERS} and "
                f"{shapes[-1]} on another; give it one shape on all of them"
            )
        forms = {value._form for value in values}
        dtype = promoted(*map(promotion_dtype, values))
        dressing, *others = {value._dressing for value in values}
        if others:
            raise TraceError(
                f"a value has pandas labels {DIFFERS}, and other labels or none on another; "
                "call .to_numpy() first"
            )
        row_major = all(value._row_major and not value._views for value in values)
        return cls(TensorType(shape, dtype), max(forms), row_major, dressing)

    def fit(self, leaf: object, varying: Collection[int] = ()) -> Node:
        """`leaf` with this type, except that it keeps its own length on the `varying` axes."""
        if leaf is ABSENT:
            shape = with_lengths(self.type.shape, dict.fromkeys(varying, 0))
            return filled(0, self.type.with_shape(shape))._node
        value = cast_to(leaf, self.type.dtype)
        own = {axis: value._type.shape[axis] for axis in varying}
        return conform(value, with_lengths(self.type.shape, own))._node

    def tensor(self, node: Node) -> Tensor:
        result = Tensor(node, self.form, row_major=self.row_major)
        return self.dressing.put_on(result) if self.dressing else result


def _joined_dim(dims: tuple[Dim, ...]) -> Dim | None:
    """Lengths that depend on data need not agree: the join may get a length of its own."""
    common = common_dim(dims)
    return dims[0] if common is None and definers_in(dims) else common


def shapes_of(leaves: Iterable[object]) -> list[Shape]:
    return [as_tensor(leaf)._type.shape for leaf in leaves if leaf is not ABSENT]


def memory_of(leaf: object) -> list[Storage]:
    """The storage of an array, and then whatever else it may be. Scalars have none."""
    return leaf._storage.may_be() if isinstance(leaf, Tensor) and leaf._form is Form.ARRAY else []


class Sharing:
    """Which of some chosen values may be which outer array, or one another.

    Two of them may share memory only if they do on one and the same path.
    """

    def __init__(self) -> None:
        self.outer: dict[tuple[int, Storage], None] = {}
        self.twins: set[tuple[int, int]] = set()

    def add_path(self, leaves: Mapping[int, object], body: Scope | None = None) -> None:
        """Note what the leaves are on one path; arrays made in `body`, still open, end with it."""
        holders: dict[Storage, list[int]] = {}
        for i, leaf in leaves.items():
            for position, storage in enumerate(memory_of(leaf)):
                if position == 0:
                    holders.setdefault(storage, []).append(i)
                if not (storage.has_ended or (body and body.owns(storage))):
                    self.outer[i, storage] = None
        for i, leaf in leaves.items():
            self.twins.update((i, j) for s in memory_of(leaf) for j in holders.get(s, ()) if i != j)

    def apply(self, leaves: Sequence[Any]) -> None:
        for i, storage in self.outer:
            leaves[i]._storage.link(storage)
        for i, j in self.twins:
            leaves[i]._storage.link(leaves[j]._storage)

    def __len__(self) -> int:
        return len(self.outer) + len(self.twins)


def outer_inputs(
    scopes: Sequence[Scope], outputs: Sequence[Node], own: Sequence[Node]
) -> list[Node]:
    """The values from outside the scopes that `outputs` need, besides the body's `own` inputs."""
    own_sizes = definers_in(tuple(x.type for x in own))
    boundary = {node for scope in scopes for node in scope.captured} | {*own, *own_sizes}
    found = [
        node
        for node in topological_order([*own_sizes, *outputs], boundary)
        if node in boundary or node.op is variable
    ]
    sizes = definers_in(tuple(node.type for node in found))
    return [node for node in dict.fromkeys([*sizes, *found]) if node not in own]


def result_types(outputs: Sequence[Node], inputs: Sequence[Node]) -> tuple[Type, ...]:
    types = tuple(node.type for node in outputs)
    if not set(definers_in(types)) <= set(inputs):
        raise TraceError(
            "an array whose length is computed inside a branch or loop cannot leave it; write it "
            "into an array made beforehand"
        )
    return types
