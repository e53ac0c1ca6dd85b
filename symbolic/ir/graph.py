"""Walking and rebuilding graphs. Nothing here recurses on a graph's depth."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from gradsmith.symbolic.ir.dims import definers_in, map_expressions
from gradsmith.symbolic.ir.leaves import constant, dim_of, parameter, variable
from gradsmith.symbolic.ir.node import Node, make_node
from gradsmith.symbolic.ir.notes import inherit, renumbering
from gradsmith.symbolic.ir.types import Type

Sized = TypeVar("Sized")


def topological_order(outputs: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """The nodes that `outputs` need, inputs first. A node in `stop` is listed but not entered."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(outputs))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                if child.inputs and child not in stop:
                    stack.append((child, iter(child.inputs)))
                    break
                order.append(child)
        else:
            finished = stack.pop()[0]
            if finished is not None:
                order.append(finished)
    return order


def move_sizes(value: Sized, moved: Mapping[Node, Node]) -> Sized:
    """`value`, a type or attribute, with its run-time integers following their moved definers."""
    changes = {
        old.symbol: dim_of(moved[old])
        for old in definers_in(value)
        if moved.get(old, old) is not old
    }
    return map_expressions(lambda dim: dim.xreplace(changes), value) if changes else value


def rebuild(node: Node, moved: Mapping[Node, Node], label: int | None = None) -> Node:
    """`node` on the replacements of its inputs, all of which `moved` holds."""
    operands = tuple([moved[operand] for operand in node.operands])
    attrs = node.attrs if node.inputs is node.operands else move_sizes(node.attrs, moved)
    label = node.label if label is None else label
    if operands == node.operands and attrs is node.attrs and label == node.label:
        return node
    kind = node.type
    if sizes := definers_in(kind):
        # An operand brings its own sizes along, which `moved` need not hold.
        types = [operand.type for operand in operands]
        if all(size in moved for size in sizes) or types == [x.type for x in node.operands]:
            kind = move_sizes(kind, moved)
        else:
            kind = node.op.infer(*types, **dict(attrs))
    result = make_node(node.op, operands, attrs, kind, label)
    inherit(result, node)
    return result


def transform(
    outputs: Sequence[Node],
    change: Callable[[Node], Node] | None = None,
    replacements: Mapping[Node, Node] | None = None,
) -> list[Node]:
    """Rebuild a graph from the leaves up, passing each rebuilt node through `change`."""
    moved = dict(replacements or {})
    for node in topological_order(outputs, stop=moved):
        if node not in moved:
            rebuilt = rebuild(node, moved)
            moved[node] = result = change(rebuilt) if change else rebuilt
            inherit(result, node)
    return [moved[node] for node in outputs]


def substitute(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """`outputs` with all the replacements made at once."""
    return transform(outputs, None, replacements)


def users_of(order: Iterable[Node]) -> dict[Node, list[Node]]:
    """For each node of a topological order, the nodes that read it, once for each read."""
    users: dict[Node, list[Node]] = {}
    for node in order:
        users[node] = []
        for source in node.inputs:
            if source in users:
                users[source].append(node)
    return users


class Body:
    """A closed graph: a function of its parameters alone, held by an op as an attribute.

    Parameters are known by position and type, so bodies that compute the same are equal.
    """

    __slots__ = ("_hash", "outputs", "parameters")

    def __init__(self, parameters: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.parameters = tuple(parameters)
        self.outputs = tuple(outputs)
        self._hash = hash((self.parameters, self.outputs))

    @classmethod
    def of(cls, inputs: Sequence[Node], outputs: Sequence[Node]) -> Body:
        """The body that computes `outputs` from `inputs`, which may be any distinct nodes."""
        moved: dict[Node, Node] = {}
        # Scalars first, since the types of the others may mention them.
        for position, node in sorted(enumerate(inputs), key=lambda p: bool(definers_in(p[1].type))):
            moved[node] = new_parameter(position, move_sizes(node.type, moved))
        with renumbering():
            return cls([moved[node] for node in inputs], substitute(outputs, moved))

    def inline(self, operands: Sequence[Node]) -> list[Node]:
        """The outputs, computed from `operands`."""
        return substitute(self.outputs, dict(zip(self.parameters, operands, strict=True)))

    def with_outputs(self, outputs: Sequence[Node]) -> Body:
        return Body(self.parameters, outputs)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Body)
            and self.outputs == other.outputs
            and self.parameters == other.parameters
        )

    def __repr__(self) -> str:
        return f"<body: {len(self.parameters)} in, {len(self.outputs)} out>"


def new_parameter(position: int, kind: Type) -> Node:
    return parameter.node(position=position, type=kind)


def bodies_of(node: Node) -> dict[str, Body]:
    """A node's bodies, by attribute name."""
    return {name: value for name, value in node.attrs if isinstance(value, Body)}


def map_bodies(node: Node, change: Callable[[Body], Body]) -> Node:
    """`node` with each body replaced by one of the same types."""
    changed = {name: change(body) for name, body in bodies_of(node).items()}
    if not changed:
        return node
    new = make_node(node.op, node.operands, node.attrs.replace(**changed), node.type, node.label)
    inherit(new, node)
    return new


def all_nodes(outputs: Iterable[Node]) -> Iterator[Node]:
    """Every node that `outputs` need, those inside bodies included."""
    for node in topological_order(outputs):
        yield node
        for body in bodies_of(node).values():
            yield from all_nodes(body.outputs)


def with_nested(node: Node) -> Iterator[Node]:
    """The node, and every node inside its bodies."""
    yield node
    for body in bodies_of(node).values():
        yield from all_nodes(body.outputs)


class Graph:
    """The nodes that some outputs need."""

    def __init__(self, outputs: Iterable[Node]) -> None:
        self._outputs = tuple(outputs)

    def op_counts(self) -> dict[str, int]:
        """How often each op occurs, bodies of branches and loops included.

        Inputs, constants and the nodes that only name another value are not ops.
        """
        return dict(
            Counter(
                node.op.name
                for node in all_nodes(self._outputs)
                if node.op not in (variable, parameter, constant)
                and node.op.name not in ("get", "identity", "known_zeros")
            )
        )

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self.op_counts().items())
        return f"<graph: {counts or 'no ops'}>"
