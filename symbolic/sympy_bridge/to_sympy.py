"""From a graph to SymPy, by running it on arrays of expressions.

A vector or matrix input is a `MatrixSymbol`. It stays whole through linear algebra. In a graph of
vectors and small matrices, the first op that needs its entries takes it apart; elsewhere, few do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import sympy

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.graph import Body, topological_order
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import constant, known_zeros, size_value, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import BOOL, Function, TensorType
from gradsmith.symbolic.ops import control
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.activations import log_softmax, logsumexp, logsumexp_grad, softmax
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.elementwise import Elementwise, divide, subtract
from gradsmith.symbolic.ops.indexing import add_at, assign_out_, index
from gradsmith.symbolic.ops.library_kernels import anchored
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.sequences import cumsum
from gradsmith.symbolic.ops.ufuncs import exp, log
from gradsmith.symbolic.sympy_bridge.any_size import AnySize, Entrywise
from gradsmith.symbolic.sympy_bridge.formula import SYMBOLS
from gradsmith.symbolic.sympy_bridge.matrices import Opaque
from gradsmith.symbolic.sympy_bridge.matrix_expressions import (
    Written,
    as_matrix_expression,
    is_matrix_algebra,
)
from gradsmith.symbolic.sympy_bridge.plain_forms import plain_forms
from gradsmith.symbolic.sympy_bridge.tidying import tidy

# SymPy walks an expression as a tree, and by recursion, whenever it builds on it. So one that
# grows past these hides behind a placeholder, and is put back unevaluated at the end.
_DEEPEST = 30
_LARGEST = 2000
_DEEPEST_LATER = 3  # once the result is too large to read anyway, speed is all that matters
_MOST_ENTRIES = 64  # in each matrix of a graph that is written out entry by entry

_LOGIC = {
    **dict.fromkeys(["add", "maximum", "bitwise_or"], sympy.Or),
    **dict.fromkeys(["multiply", "minimum", "bitwise_and"], sympy.And),
    "bitwise_xor": sympy.Xor,
    "invert": sympy.Not,
}
_REDUCTIONS = {
    "sum": sympy.Add,
    "prod": sympy.Mul,
    "max": sympy.Max,
    "min": sympy.Min,
    "any": sympy.Or,
    "all": sympy.And,
}


def _number(value: object) -> sympy.Expr:
    """A number as SymPy has it: a short fraction, or one of pi, if that rounds to it."""
    if isinstance(value, sympy.Basic):
        return value
    if isinstance(value, complex):
        return _number(value.real) + sympy.I * _number(value.imag)
    if isinstance(value, float) and abs(value) < 2**53:
        short = Fraction(value).limit_denominator(1000)
        if float(short) == value:
            return sympy.Rational(short.numerator, short.denominator)
        turns = Fraction(value / math.pi).limit_denominator(12)
        if 0 < abs(turns) <= 12 and math.isclose(turns * math.pi, value, rel_tol=3e-16):
            return sympy.Rational(turns.numerator, turns.denominator) * sympy.pi
    return sympy.sympify(value)


def _each(function: Function, *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype=object)


def _refuse(node: Node, why: str) -> TraceError:
    return TraceError(f"to_sympy cannot express {node.op.name}: {why}", node.origin)


def _cast(x: sympy.Expr, source: np.dtype, target: np.dtype) -> sympy.Expr:
    if source.kind == "b":
        return sympy.Piecewise((1, x), (0, True))
    if target.kind == "b":
        return sympy.Ne(x, 0)
    x = sympy.re(x) if source.kind == "c" and target.kind != "c" else x
    truncates = source.kind in "fc" and target.kind in "iu"
    return sympy.sign(x) * sympy.floor(sympy.Abs(x)) if truncates else x


def _on_numbers(node: Node) -> Function | None:
    """What an elementwise op does to one entry of each operand, if it has a formula."""
    op = node.op
    if op is ops.cast:
        return lambda x: _cast(x, node.operands[0].type.dtype, node.type.dtype)
    if not isinstance(op, Elementwise):
        return None
    if node.type.dtype == bool and op.name in _LOGIC:
        return _LOGIC[op.name]
    return op.formula and functools.partial(op.formula, sympy, **dict(node.attrs))


def _unshifted(node: Node) -> Node:
    """A softmax or the like, without the shift by the maximum that only floats need."""
    (x,), axes = node.operands, node.attrs.axes
    total = reduce_sum.node(exp.node(x), axes=axes)
    if node.op is logsumexp:
        return log.node(total)
    spread = functools.partial(ops.broadcast.node, axes=axes, shape=x.type.shape)
    if node.op is log_softmax:
        return subtract.node(x, spread(log.node(total)))
    return divide.node(exp.node(x), spread(total))


class _Writer:
    """Runs a graph on SymPy expressions. `keeps_whole` avoids writing arrays out."""

    def __init__(self, *, keeps_whole: bool) -> None:
        self.keeps_whole = keeps_whole
        self.opaque = Opaque()
        self.hidden: dict[Any, Any] = {}
        self.symbols: dict[Any, Node] = {}
        self.measures: dict[
            int, tuple[sympy.Expr, int, int]
        ] = {}  # by id: expression, depth, tree size

    def run(self, outputs: Sequence[Node], given: Mapping[Node, Written]) -> list[Written]:
        values = dict(given)
        for node in topological_order(outputs, stop=given):
            if node.op is anchored:  # its formula is written, and its value may have no form here
                values.setdefault(node.operands[0], None)
        for node in topological_order(outputs, stop=set(values)):
            if node not in values:
                value = self._value_of(node, values)
                is_symbolic = isinstance(value, np.ndarray) and value.dtype == object
                values[node] = _each(self._bounded, value) if is_symbolic else value
        return [values[node] for node in outputs]

    def _call(self, body: Body, operands: Sequence[Written]) -> list[Written]:
        outputs = plain_forms(body.outputs)
        return self.run(outputs, dict(zip(body.parameters, operands, strict=True)))

    def _measured(self, x: sympy.Expr) -> tuple[sympy.Expr, int, int]:
        if id(x) not in self.measures:
            parts = [self._measured(part) for part in x.args]
            depth = max((part[1] for part in parts), default=0)
            self.measures[id(x)] = x, 1 + depth, 1 + sum(part[2] for part in parts)
        return self.measures[id(x)]

    def _bounded(self, x: sympy.Expr) -> sympy.Expr:
        x, depth, size = self._measured(_number(x))
        if depth <= (_DEEPEST_LATER if self.hidden else _DEEPEST) and size <= _LARGEST:
            return x
        placeholder = sympy.Dummy()
        self.hidden[placeholder] = x
        return placeholder

    def revealed(self, entries: np.ndarray) -> np.ndarray:
        """With all that was hidden put back."""
        entries, stand_ins = self._with_deep_parts(entries), self.opaque.stand_ins
        if not stand_ins:
            return entries
        parts = self._with_deep_parts(np.fromiter(stand_ins, object))
        found = Opaque.revealed(
            list(entries.flat), dict(zip(stand_ins.values(), parts, strict=True))
        )
        return np.fromiter(found, object).reshape(entries.shape)

    def _with_deep_parts(self, entries: np.ndarray) -> np.ndarray:
        done: dict[Any, Any] = {}

        def rebuilt(x: sympy.Expr) -> sympy.Expr:
            if x not in done:
                parts = [rebuilt(part) for part in x.args]
                same = all(new is old for new, old in zip(parts, x.args, strict=True))
                done[x] = x if same else x.func(*parts)
                _ = hash(done[x]), done[x].is_commutative  # cached now, so that none recurses later
            return done[x]

        if not self.hidden:
            return entries
        with sympy.evaluate(False):
            for placeholder, x in self.hidden.items():
                done[placeholder] = rebuilt(x)
            return _each(rebuilt, entries)

    def _input(self, node: Node) -> sympy.Expr:
        name, shape = node.attrs.name, node.type.shape
        if not shape:
            symbol = SYMBOLS.get(node, sympy.Symbol(name))
        elif len(shape) <= 2:
            symbol = sympy.MatrixSymbol(name, *(*shape, 1)[:2])
        else:
            symbol = sympy.IndexedBase(name)
        if self.symbols.setdefault(symbol, node) is not node:
            raise TraceError(f"two inputs are named {name!r}, and SymPy would take them for one")
        return symbol

    def _value_of(self, node: Node, values: Mapping[Node, Written]) -> Written:
        op = node.op
        operands: list[Any] = [values[x] for x in node.operands]  # of the kind that `op` takes
        if op is variable:
            return self._input(node)
        if op is size_value:
            return node.attrs.size
        if op.moves is Moves.IDENTITY:
            return operands[0]
        if op is anchored:
            return operands[1]
        if op is get:
            return operands[0][node.attrs.item]
        if op.name == "pack":
            return operands
        if op in (control.region, control.custom_vjp):
            return self._call(node.attrs.body, operands)
        if op is control.cond:
            arms = [self._call(arm, operands) for arm in (node.attrs.if_true, node.attrs.if_false)]
            taken = _entries(BOOL, operands[0])[()]
            choose = lambda a, b: sympy.Piecewise((a, taken), (b, True))
            results = zip(node.item_types, *arms, strict=True)
            return [_each(choose, _entries(kind, a), _entries(kind, b)) for kind, a, b in results]
        if node.is_constant and isinstance(node.type, TensorType) and is_static(node.type.shape):
            return np.asarray(evaluate([node])[0])
        if self.keeps_whole:
            whole = AnySize(values, _number, _on_numbers, self.opaque).of(node)
        else:
            whole = as_matrix_expression(node, values, _number)
        if whole is not None:
            return whole
        if op in (softmax, log_softmax, logsumexp, logsumexp_grad):
            return self.run([_unshifted(node)], values)[0]
        if op.decompositions and not _on_numbers(node):
            expanded = plain_forms([op.decompositions[0].expand(node)], keeps_lowering=True)
            return self.run(expanded, values)[0]
        if not all(is_static(getattr(x.type, "shape", ())) for x in (node, *node.operands)):
            # An op further on may still see through it, as a product does with a broadcast scalar.
            if op in (constant, known_zeros):
                return None
            raise _refuse(node, "on arrays of symbolic size, it has no form as a matrix expression")
        return self._by_entry(node, values)

    def _by_entry(self, node: Node, values: Mapping[Node, Written]) -> Written:
        op, attrs = node.op, dict(node.attrs)
        arrays = [_entries(x.tensor_type, values[x]) for x in node.operands]
        if function := _on_numbers(node):
            return _each(function, *arrays)
        if op in (index, assign_out_, add_at):
            count = 1 if op is index else 2
            arrays[count:] = [values[x] for x in node.operands[count:]]
            if any(getattr(x, "dtype", object) == object for x in arrays[count:]):  # noqa: E721
                raise _refuse(node, "the index is not a constant")
        if op.moves or op in (assign_out_, add_at, cumsum):
            assert op.function is not None
            return np.asarray(op.function(*arrays, **attrs), dtype=object)
        if op is contract:
            return np.asarray(np.einsum(str(attrs["subscripts"]), *arrays), dtype=object)
        if op.built_in and op.name in _REDUCTIONS:
            last = np.moveaxis(arrays[0], attrs["axes"], range(-len(attrs["axes"]), 0))
            terms = [last[position].ravel() for position in np.ndindex(node.type.shape)]
            found = np.fromiter((_REDUCTIONS[op.name](*x) for x in terms), object)
            return found.reshape(node.type.shape)
        if isinstance(op, Elementwise):
            return _each(sympy.Function(op.name), *arrays)
        raise _refuse(node, "it has no formula")


def _entries(kind: TensorType, value: sympy.Expr) -> np.ndarray:
    if not is_static(kind.shape):
        raise TraceError("to_sympy needs sizes that are ints to write an array entry by entry")
    if isinstance(value, np.ndarray):
        return value if value.dtype == object else _each(_number, value)
    if isinstance(value, Entrywise):
        value = list(map(value.at, np.ndindex(kind.shape)))
    elif isinstance(value, sympy.MatrixExpr):
        value = value.as_explicit()
    elif kind.shape:
        value = [value[position] for position in np.ndindex(kind.shape)]
    return np.fromiter(value if kind.shape else [value], object).reshape(kind.shape)


def to_sympy(node: Node) -> sympy.Expr:
    """An expression for a scalar, a matrix for one or two axes, and an `Array` for more."""
    (node,) = plain_forms([node])
    nodes = topological_order([node])
    shapes = [getattr(x.type, "shape", ()) for x in nodes]
    # Arrays that are built from scalars have no form but their entries, however many.
    has_arrays = any(x.op is variable and x.type.shape for x in nodes)
    most = _MOST_ENTRIES if has_arrays else math.inf
    is_small = all(is_static(x) and (len(x) < 2 or math.prod(x) <= most) for x in shapes)
    (tidied,) = tidy([node]) if has_arrays else [node]
    is_algebra = (
        has_arrays and node.type.ndim in (1, 2) and is_matrix_algebra(topological_order([tidied]))
    )
    writer = _Writer(keeps_whole=is_algebra or not is_small)
    node = tidied if writer.keeps_whole else node
    (value,) = writer.run([node], {})
    if value is None:  # one number, repeated
        value = AnySize({}, _number, _on_numbers, writer.opaque).matrix(node)
    if isinstance(value, sympy.MatrixExpr):
        return writer.revealed(np.fromiter([value], object))[0]
    entries = writer.revealed(_entries(node.tensor_type, value))
    if entries.ndim in (1, 2):
        return sympy.Matrix(*(*entries.shape, 1)[:2], list(entries.flat))
    return sympy.Array(list(entries.flat), entries.shape) if entries.ndim else entries[()]
