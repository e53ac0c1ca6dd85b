"""Sorting and searching, in NumPy's order, where NaN comes last; and other passes along a line."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from gradsmith.backends.native import ir
from gradsmith.backends.native.ir import Expr, Operand
from gradsmith.backends.native.loops.kernel_builder import Builder, Scope
from gradsmith.symbolic.ir.dims import Dim, Shape, product
from gradsmith.symbolic.ir.node import Node

_OUT_OF_BOUNDS = ir.Failure(IndexError, "an index is out of bounds for the sorted axis")


def _precedes(x: Expr, y: Expr) -> Expr:
    return (x < y) | (y.differs(y) & x.equals(x)) if x.dtype.kind == "f" else x < y


@contextlib.contextmanager
def _each_line(scope: Scope, shape: Shape, axis: int) -> Iterator[Callable[[Operand], Expr]]:
    """A loop over the lines along an axis. Gives the flat index of a position in the line."""
    code = scope.code
    outer, inner = code.fresh("outer"), code.fresh("inner")
    before, after = scope.dim(product(shape[:axis])), scope.dim(product(shape[axis + 1 :]))
    with code.loop(outer, 0, before), code.loop(inner, 0, after):
        yield lambda position: (outer * scope.dim(shape[axis]) + position) * after + inner


def _merge_sort(scope: Scope, key: Callable[[Expr], Expr], length: Dim) -> Expr:
    """A pointer to the positions in the order of their keys. Equal keys keep their order."""
    code, n = scope.code, scope.dim(length)
    order, spare = (code.let(x, scope.scratch("room", ir.INT, length)) for x in ("order", "spare"))
    with code.loop(k := code.fresh("k"), 0, n):
        code.assign(order[k], k)
    run = code.let("run", 1)
    with code.block(ir.While(run < n)):
        stop = code.let("stop", 0)
        with code.block(ir.While(stop < n)):
            start = code.let("start", stop)
            middle = code.let("middle", ir.apply("minimum", start + run, n))
            code.assign(stop, ir.apply("minimum", middle + run, n))
            i, j = code.let("left", start), code.let("right", middle)
            with code.loop(k, start, stop):
                left = code.let("first", order[ir.apply("minimum", i, n - 1)])
                right = code.let("second", order[ir.apply("minimum", j, n - 1)])
                is_less = _precedes(code.let("key", key(right)), code.let("key", key(left)))
                takes_right = code.let("takes_right", (j < stop) & ((i >= middle) | is_less))
                code.assign(spare[k], ir.where(takes_right, right, left))
                code.assign(i, i + ir.cast(~takes_right, ir.INT))
                code.assign(j, j + ir.cast(takes_right, ir.INT))
        code.add(ir.Assign([order, spare, run], [spare, order, 2 * run]))
    return order


def argsort(scope: Scope, node: Node, x: Expr, result: Expr) -> None:
    code, shape, axis = scope.code, node.type.shape, node.attrs.axis
    with _each_line(scope, shape, axis % len(shape)) as at:
        order = _merge_sort(scope, lambda position: x[at(position)], shape[axis])
        with code.loop(k := code.fresh("k"), 0, scope.dim(shape[axis])):
            code.assign(result[at(k)], order[k])


def order_statistic(scope: Scope, node: Node, x: Expr, ranks: Expr, result: Expr) -> None:
    code, (*batch, length) = scope.code, node.operands[0].type.shape
    n, count = scope.dim(length), scope.dim(node.type.shape[-1])
    with code.loop(line := code.fresh("line"), 0, scope.dim(product(batch))):
        order = _merge_sort(scope, lambda position: x[line * n + position], length)
        with code.loop(k := code.fresh("k"), 0, count):
            given = ir.cast(ranks[line * count + k], ir.INT)
            rank = Expr("checked", ir.INT, (given, n), _OUT_OF_BOUNDS)
            code.assign(result[line * count + k], x[line * n + order[rank]])


def _search(code: Builder, edges: Expr, count: Expr, value: Expr, side: str) -> Expr:
    low, high = code.let("low", 0), code.let("high", count)
    with code.block(ir.While(low < high)):
        middle = code.let("middle", ir.apply("right_shift", low + high, 1))
        edge = code.let("edge", edges[middle])
        is_after = _precedes(edge, value) if side == "left" else ~_precedes(value, edge)
        bounds = ir.where(is_after, middle + 1, low), ir.where(is_after, high, middle)
        code.add(ir.Assign([low, high], bounds))
    return low


def searchsorted(scope: Scope, node: Node, edges: Expr, x: Expr, result: Expr) -> None:
    code, count = scope.code, scope.dim(node.operands[0].type.size)
    with code.loop(i := code.fresh("i"), 0, scope.dim(node.type.size)):
        code.assign(
            result[i], _search(code, edges, count, code.let("value", x[i]), node.attrs.side)
        )


def flatnonzero(scope: Scope, node: Node, mask: Expr, result: Expr) -> None:
    """Each position is written, and kept only if it is true: a branch would be hard to predict."""
    code = scope.code
    i, found = code.let("i", 0), code.let("found", 0)
    is_unfinished = (found < scope.dim(node.type.size)) & (
        i < scope.dim(node.operands[0].type.size)
    )
    with code.block(ir.While(is_unfinished)):
        code.assign(result[found], i)
        code.assign(found, found + ir.cast(mask[i], ir.INT))
        code.assign(i, i + 1)


def others_product(scope: Scope, node: Node, x: Expr, result: Expr) -> None:
    code, shape = scope.code, node.type.shape
    with _each_line(scope, shape, len(shape) - 1) as at:
        for is_reversed in (False, True):
            passed = code.let("passed", ir.as_expr(1, x.dtype))
            with code.loop(k := code.fresh("k"), 0, scope.dim(shape[-1]), is_reversed=is_reversed):
                code.assign(result[at(k)], result[at(k)] * passed if is_reversed else passed)
                code.assign(passed, passed * x[at(k)])


def interp(scope: Scope, node: Node, x: Expr, knots: Expr, values: Expr, result: Expr) -> None:
    """With NumPy's results at the knots, beyond them, and where a slope is not finite."""
    code, (*batch, length) = scope.code, node.operands[1].type.shape
    n, count = scope.dim(length), scope.dim(product(node.type.shape[len(batch) :]))
    code.fail_if(n.equals(0) & (count > 0), ValueError, "array of sample points is empty")
    table, i = code.fresh("table"), code.fresh("i")
    with code.loop(table, 0, scope.dim(product(batch))), code.loop(i, 0, count):
        at = code.let("at", x[table * count + i])
        passed = _search(code, ir.offset(knots, table * n), n, at, "right")
        left = code.let("left", table * n + ir.apply("maximum", passed - 1, 0))
        right = code.let("right", table * n + ir.apply("minimum", passed, n - 1))
        found = code.let("found", ir.where(at.differs(at) & (n > 1), at, values[left]))
        with code.block(ir.If(left.differs(right) & knots[left].differs(at))):
            slope = code.let("slope", (values[right] - values[left]) / (knots[right] - knots[left]))
            code.assign(found, slope * (at - knots[left]) + values[left])
            with code.block(ir.If(found.differs(found))):
                code.assign(found, slope * (at - knots[right]) + values[right])
                is_level = found.differs(found) & values[left].equals(values[right])
                code.assign(found, ir.where(is_level, values[left], found))
        code.assign(result[table * count + i], found)
