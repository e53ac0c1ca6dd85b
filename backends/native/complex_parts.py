"""Loops on complex numbers as loops on their real and imaginary parts, which kernels can compute.

Outside loops and branches complex arrays stay whole, and NumPy computes them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradsmith.backends.native.planning.native_ops import CONTROL, LOOPS, name_of
from gradsmith.symbolic.ir.dims import definers_in
from gradsmith.symbolic.ir.graph import (
    Body,
    all_nodes,
    bodies_of,
    move_sizes,
    new_parameter,
    rebuild,
    topological_order,
)
from gradsmith.symbolic.ir.leaves import constant_node, fill_value, filled_node, known_zeros
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import TapeType, TupleType, Type
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs
from gradsmith.symbolic.ops.control import split_operands
from gradsmith.symbolic.ops.shape import cast

Parts: TypeAlias = tuple[Node, ...]  # a real value, or the two parts of a complex one

_plus, _minus, _times, _over = (op.node for op in (ew.add, ew.subtract, ew.multiply, ew.divide))
_where, _negated = ew.where.node, ew.negative.node
# The same op on the real parts, and then on the imaginary parts.
_PART_BY_PART = (
    *("add", "accumulate", "subtract", "negative", "where", "sum", "cumsum", "reshape"),
    *("transpose", "broadcast", "diagonal", "embed_diagonal", "require_shape", "concatenate"),
    *("index", "add_at", "assign_out_"),
)


def _filled(value: float, like: Node) -> Node:
    return filled_node(value, like.type.shape, like.type.dtype)


def _is_zero(z: Parts) -> Node:
    return ew.logical_and.node(*[ew.equal.node(part, _filled(0, part)) for part in z])


def _zero_where(condition: Node, z: Parts) -> Parts:
    return tuple(_where(condition, _filled(0, part), part) for part in z)


def _product(z: Parts, w: Parts, times: Callable[[Node, Node], Node] = _times) -> Parts:
    (a, b), (c, d) = z, w
    return _minus(times(a, c), times(b, d)), _plus(times(a, d), times(b, c))


def _quotient(z: Parts, w: Parts) -> Parts:
    """Smith's method, as in NumPy: it overflows only where the result does."""
    (a, b), (c, d) = z, w
    is_flat = ew.greater_equal.node(ufuncs.absolute.node(c), ufuncs.absolute.node(d))
    large, small = _where(is_flat, c, d), _where(is_flat, d, c)
    ratio = _over(small, large)
    scale = _over(_filled(1, c), _plus(large, _times(small, ratio)))
    real = _where(is_flat, _plus(a, _times(b, ratio)), _plus(_times(a, ratio), b))
    imaginary = _where(is_flat, _minus(b, _times(a, ratio)), _minus(_times(b, ratio), a))
    return tuple(
        _where(_is_zero(w), _over(own, _filled(0, c)), _times(part, scale))
        for own, part in ((a, real), (b, imaginary))
    )


def _exp(z: Parts) -> Parts:
    size, angle = ufuncs.exp.node(z[0]), z[1]
    imaginary = _where(
        ew.equal.node(angle, _filled(0, angle)), angle, _times(size, ufuncs.sin.node(angle))
    )
    return _times(size, ufuncs.cos.node(angle)), imaginary


def _sine(first: Node, second: Node, imaginary: Node) -> Parts:
    return _times(first, ufuncs.cosh.node(imaginary)), _times(second, ufuncs.sinh.node(imaginary))


def _equal(z: Parts, w: Parts) -> Node:
    return ew.logical_and.node(*map(ew.equal.node, z, w))


_FORMULAS: dict[str, Callable[..., Parts]] = {
    "real": lambda z: z[:1],
    "imag": lambda z: z[1:],
    "complex": lambda x, y: x + y,
    "conjugate": lambda z: (z[0], _negated(z[1])),
    "absolute": lambda z: (ufuncs.hypot.node(*z),),
    "sign": lambda z: _zero_where(_is_zero(z), tuple(_over(x, ufuncs.hypot.node(*z)) for x in z)),
    "equal": lambda z, w: (_equal(z, w),),
    "not_equal": lambda z, w: (ew.logical_not.node(_equal(z, w)),),
    "multiply": _product,
    "square": lambda z: _product(z, z),
    "divide": _quotient,
    "masked_divide": lambda z, w: _zero_where(_is_zero(z), _quotient(z, w)),
    "reciprocal": lambda z: _quotient((_filled(1, z[0]), _filled(0, z[0])), z),
    "exp": _exp,
    "sin": lambda z: _sine(ufuncs.sin.node(z[0]), ufuncs.cos.node(z[0]), z[1]),
    "cos": lambda z: _sine(ufuncs.cos.node(z[0]), _negated(ufuncs.sin.node(z[0])), z[1]),
}
_SPLITTABLE = (
    *_PART_BY_PART,
    *_FORMULAS,
    *CONTROL,
    *("get", "parameter", "constant", "known_zeros", "cast", "masked_multiply", "contract"),
)


def _is_complex(kind: Type | None) -> bool:
    if isinstance(kind, TupleType):
        return any(map(_is_complex, kind.items))
    if isinstance(kind, TapeType):
        return _is_complex(kind.element)
    return kind is not None and kind.dtype.kind == "c"


def _real_type(kind: Any) -> Any:
    if isinstance(kind, TapeType):
        return TapeType(_real_type(kind.element))
    return kind.with_dtype(np.finfo(kind.dtype).dtype)


def _part_types(kind: Type) -> list[Type]:
    return [_real_type(kind)] * 2 if _is_complex(kind) else [kind]


def _touches_complex(node: Node) -> bool:
    return any(_is_complex(x.type) for x in (node, *node.operands))


def _is_ragged(node: Node) -> bool:
    """Whether it is a tape whose type does not say if its values are complex."""
    kind: Type | None = node.type
    while isinstance(kind, TapeType):
        kind = kind.element
    return kind is None


def in_parts(outputs: Sequence[Node]) -> list[Node]:
    """Loops share tapes, so either all of them are split or none is."""
    controls = [node for node in topological_order(outputs) if bodies_of(node)]
    bodies = [body for node in controls for body in bodies_of(node).values()]
    inside = [*controls, *(node for body in bodies for node in all_nodes(body.outputs))]
    touching = [node for node in inside if _touches_complex(node)]
    is_possible = all(name_of(node) in _SPLITTABLE for node in touching) and not any(
        _is_ragged(node) or getattr(node.attrs, "errstate", ()) for node in inside
    )
    if not (touching and is_possible and any(name_of(node) in LOOPS for node in inside)):
        return list(outputs)
    graph = _Graph()
    for node in topological_order(outputs):
        if bodies_of(node) or (name_of(node) == "get" and node.operands[0] in graph.items):
            graph.split(node)
        else:
            graph.whole[node] = rebuild(node, graph.whole)
    return [graph.whole[node] for node in outputs]


class _Graph:
    def __init__(self) -> None:
        self.whole: dict[Node, Node] = {}
        self.parts: dict[Node, Parts] = {}
        self.items: dict[Node, list[Parts]] = {}  # of each op with bodies

    def parts_of(self, node: Node) -> Parts:
        if node in self.parts:
            return self.parts[node]
        z = self.whole[node]
        return (ew.real.node(z), ufuncs.imag.node(z)) if _is_complex(z.type) else (z,)

    def all_parts(self, nodes: Iterable[Node]) -> list[Node]:
        return [part for node in nodes for part in self.parts_of(node)]

    def keep(self, node: Node, parts: Parts) -> None:
        self.parts[node] = parts
        for part in parts:
            part.origin = part.origin or node.origin
        if len(parts) == 1:
            self.whole[node] = parts[0]
        elif not isinstance(node.type, TapeType):
            self.whole[node] = ufuncs.complex_.node(*parts)

    def split(self, node: Node) -> None:
        if bodies_of(node):
            self.items[node] = self._control(node)
        elif name_of(node) == "get" and node.operands[0] in self.items:
            self.keep(node, self.items[node.operands[0]][node.attrs.item])
        elif _touches_complex(node):
            self.keep(node, self._computed(node, *map(self.parts_of, node.operands)))
        else:
            self.whole[node] = rebuild(node, self.whole)

    def _computed(self, node: Node, *operands: Parts) -> Parts:
        name, attrs = name_of(node), dict(move_sizes(node.attrs, self.whole))
        kinds = _part_types(move_sizes(node.type, self.whole))
        if name in _PART_BY_PART:
            return tuple(node.op.node(*[z[i] for z in operands], **attrs) for i in (0, -1))
        if (value := fill_value(node)) is not None:
            return tuple(
                filled_node(x, kinds[0].shape, kinds[0].dtype) for x in (value.real, value.imag)
            )
        if name == "constant":
            array = node.attrs.value.array
            return constant_node(array.real), constant_node(array.imag)
        if name == "known_zeros":
            return tuple(known_zeros.node(type=kind) for kind in kinds)
        if name == "cast":
            if kinds[0].dtype.kind == "b":
                return (ew.logical_not.node(_is_zero(operands[0])),)
            parts = [cast.node(x, dtype=kinds[0].dtype) for x in operands[0]]
            return (*parts, _filled(0, parts[0]))[: len(kinds)]
        if name == "contract":
            return _product(operands[0], operands[1], lambda x, y: node.op.node(x, y, **attrs))
        if name == "masked_multiply":
            result = _product(operands[0], operands[1])
            for is_mask, z in zip(node.attrs.masks, operands, strict=True):
                result = _zero_where(_is_zero(z), result) if is_mask else result
            return result
        return _FORMULAS[name](*operands)

    def _control(self, node: Node) -> list[Parts]:
        attrs: dict[str, Any] = dict(move_sizes(node.attrs, self.whole))
        attrs |= {name: _split_body(body) for name, body in bodies_of(node).items()}
        groups = [_part_types(kind) for kind in move_sizes(node.item_types, self.whole)]
        attrs["types"] = tuple(kind for group in groups for kind in group)
        if name_of(node) in LOOPS:
            _, carries, tapes, _ = split_operands(node.operands, attrs["carries"], attrs["tapes"])
            attrs |= {"carries": len(self.all_parts(carries)), "tapes": len(self.all_parts(tapes))}
        result = node.op.node(*self.all_parts(node.operands), **attrs)
        result.origin = result.origin or node.origin
        items = (get.node(result, item=item) for item in range(len(attrs["types"])))
        return [tuple(next(items) for _ in group) for group in groups]


def _split_body(body: Body) -> Body:
    graph, starts, count = _Graph(), {}, 0
    for parameter in body.parameters:
        starts[parameter], count = count, count + len(_part_types(parameter.type))
    # Scalars first, since the types of the others may mention them.
    for old in sorted(body.parameters, key=lambda x: bool(definers_in(x.type))):
        kinds = _part_types(move_sizes(old.type, graph.whole))
        graph.keep(old, tuple(new_parameter(starts[old] + i, x) for i, x in enumerate(kinds)))
    for node in topological_order(body.outputs):
        if node not in graph.parts:
            graph.split(node)
    return Body(graph.all_parts(body.parameters), graph.all_parts(body.outputs))
