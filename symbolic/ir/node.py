"""The immutable, hash-consed, typed nodes of a graph."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from gradsmith.symbolic.errors import Location
from gradsmith.symbolic.ir.dims import Dim, definers_in, is_symbolic
from gradsmith.symbolic.ir.notes import current_notes, inherit
from gradsmith.symbolic.ir.types import TensorType, TupleType, Type, carries_gradient

if TYPE_CHECKING:
    import sympy

    from gradsmith.symbolic.ir.graph import Body
    from gradsmith.symbolic.ir.leaves import Literal
    from gradsmith.symbolic.ir.op import Op


class Attrs(tuple[tuple[str, Any], ...]):
    """A node's static arguments, as sorted (name, hashable value) pairs read like attributes."""

    __slots__ = ()

    # The attributes that mean the same on every op that has them.
    axis: int
    axes: tuple[int, ...]
    body: Body
    if_true: Body
    if_false: Body
    carries: int
    tapes: int
    item: int
    name: str
    size: Dim
    value: Literal

    def __getattr__(self, name: str) -> Any:
        for key, value in self:
            if key == name:
                return value
        raise AttributeError(name)

    def replace(self, **changes: object) -> Attrs:
        return Attrs(sorted({**dict(self), **changes}.items()))


class Node:
    """One value of a program. Equal nodes are the same object, so compare them with `is`.

    `label` tells apart equal values that a user holds as different symbolic tensors; lowering
    erases it. `inputs` are the operands and then the definers of the run-time integers in the
    attributes: all that must be computed first. A node `is_shared` if no variable is behind it,
    as in a body, so that unrelated functions may hold it. `maker` is then the last compilation
    to have made it, which gave it its `origin`.
    """

    __slots__ = (
        "__weakref__",
        "attrs",
        "inputs",
        "is_constant",
        "is_shared",
        "label",
        "maker",
        "op",
        "operands",
        "origin",
        "stopped",
        "symbol",
        "type",
    )

    def __init__(
        self, op: Op, operands: tuple[Node, ...], attrs: Attrs, result: Type, label: int
    ) -> None:
        self.op = op
        self.operands = operands
        self.attrs = attrs
        self.type = result
        self.label = label
        self.symbol: sympy.Dummy | None = None  # set once its value is used as a size
        self.origin: Location | None = None
        self.maker: object = None
        symbolic = bool(attrs) and is_symbolic(attrs)
        self.inputs = operands + definers_in(attrs) if symbolic else operands
        is_input = op.built_in and op.name in ("variable", "parameter")
        self.is_shared: bool = not (label or (is_input and op.name == "variable")) and all(
            source.is_shared for source in self.inputs
        )
        self.is_constant: bool = (
            op.foldable
            and not (is_input or symbolic)
            and all(operand.is_constant for operand in operands)
        )
        if not carries_gradient(result) or (op.built_in and op.name == "stop_gradient"):
            self.stopped = True
        elif is_input:
            self.stopped = getattr(attrs, "stopped", False)
        else:
            self.stopped = all(operand.stopped for operand in operands)

    @property
    def tensor_type(self) -> TensorType:
        """The type of a node that is known to be neither a tape nor a tuple."""
        assert isinstance(self.type, TensorType), self
        return self.type

    @property
    def item_types(self) -> tuple[Type, ...]:
        """The types of the results of a node that is known to have several."""
        assert isinstance(self.type, TupleType), self
        return self.type.items

    @property
    def identity(self) -> object:
        """Which of the user's tensors this is. A label lasts when the graph above is rewritten."""
        return self.label or self

    def with_operands(self, operands: Iterable[Node]) -> Node:
        """The same op on other operands of the same types."""
        node = make_node(self.op, tuple(operands), self.attrs, self.type, self.label)
        inherit(node, self)
        return node

    def __repr__(self) -> str:
        return f"<{self.op.name}: {self.type}>"


class _Table:
    def __init__(self) -> None:
        self.nodes: weakref.WeakValueDictionary[object, Node] = weakref.WeakValueDictionary()
        self.new_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.new_lock)

    def new_lock(self) -> None:
        self.lock = threading.RLock()


_TABLE = _Table()


def make_node(
    op: Op, operands: tuple[Node, ...], attrs: Attrs, result: Type, label: int = 0
) -> Node:
    """The one node with these parts. The caller vouches for the type."""
    key = (op, operands, attrs, label)
    with _TABLE.lock:
        node = _TABLE.nodes.get(key)
        if node is None:
            node = _TABLE.nodes[key] = Node(op, operands, attrs, result, label)
    if node.is_shared and (notes := current_notes()) and node.maker is not notes.compilation:
        # The analyses skip a backward pass, so another function's origin would change the result.
        node.maker, node.origin = notes.compilation, None
    return node
