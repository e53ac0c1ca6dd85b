"""A SymPy expression, matrix or nest of them, as a function of tensors."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import sympy

from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ir.dims import Shape, may_equal
from gradsmith.symbolic.ir.leaves import variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops.shape import (
    broadcast_shapes,
    broadcast_to,
    conform,
    permute,
    reshape_to,
)
from gradsmith.symbolic.sympy_bridge.from_sympy import ExpressionReader, is_matrix
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor, snapshot
from gradsmith.symbolic.trees import Tree, flatten_tree

# The symbol that an input of the same name stood for, so that `to_sympy` gives it back as it was.
SYMBOLS: weakref.WeakKeyDictionary[Node, Any] = weakref.WeakKeyDictionary()


class _Result(NamedTuple):
    numbers: list[int]  # of the call list's values
    shape: tuple[int, ...] | None  # of a matrix or array that is written out entry by entry
    is_matrix: bool = False


class _Input(NamedTuple):
    name: str
    shape: tuple[int | None, ...] | None  # of a matrix symbol, with None for a symbolic size
    is_scalar: bool


def _input(symbol: sympy.Expr) -> _Input:
    if not isinstance(symbol, sympy.Basic) or symbol.is_number:
        raise TraceError(f"{symbol!r} cannot stand for an argument; use a SymPy symbol")
    name = getattr(symbol, "name", None) or str(symbol)
    if is_matrix(symbol):
        sizes = [sympy.sympify(size) for size in symbol.shape]
        return _Input(name, tuple(int(n) if n.is_Integer else None for n in sizes), False)
    return _Input(name, None, not isinstance(symbol, sympy.IndexedBase))


class Formula:
    """Call it with a value for each symbol. Batch axes come last, in arguments and results.

    It keeps nothing of SymPy's, so it pickles however deep the expression was.
    """

    def __init__(
        self,
        symbols: Sequence[sympy.Expr],
        expression: Tree,
        functions: Mapping[str, Function] | None = None,
    ) -> None:
        self.inputs = list(map(_input, symbols))
        reader = ExpressionReader(symbols, functions)
        leaves, self._structure = flatten_tree(expression)
        self._results = [self._read(reader, leaf) for leaf in leaves]
        self._program = reader.call_list()

    @staticmethod
    def _read(reader: ExpressionReader, leaf: sympy.Expr) -> _Result:
        if isinstance(leaf, sympy.MatrixBase | sympy.NDimArray | np.ndarray):
            shape = tuple(map(int, leaf.shape))
            entries = [sympy.sympify(leaf[position], strict=True) for position in np.ndindex(shape)]
            return _Result([reader.read(entry) for entry in entries], shape)
        try:
            leaf = sympy.sympify(leaf, strict=not isinstance(leaf, str))
        except sympy.SympifyError:
            raise TraceError(f"a {type(leaf).__name__} is not a SymPy expression") from None
        if isinstance(leaf, sympy.Tuple):
            return _Result([reader.read(entry) for entry in leaf], (len(leaf),))
        piece = leaf.args[0].expr if isinstance(leaf, sympy.Piecewise) else leaf
        return _Result([reader.read(leaf)], None, is_matrix(piece))

    def __call__(self, values: Sequence[Operand]) -> Tree:
        tensors = [_fitted(*pair) for pair in zip(self.inputs, map(as_tensor, values), strict=True)]
        batches = [
            x._type.shape[:-2] if given.shape else x._type.shape
            for given, x in zip(self.inputs, tensors, strict=True)
            if given.shape or given.is_scalar
        ]
        batch: Shape = ()
        with contextlib.suppress(ShapeError):  # arguments that never meet need not fit
            batch = broadcast_shapes((), *batches)
        dtype = np.result_type(*[x.dtype for x in tensors if x.dtype.kind == "f"] or [float])
        found = self._program.run(tensors, [result.numbers for result in self._results])
        pairs = zip(self._results, found, strict=True)
        return self._structure.build([_assembled(*pair, batch, dtype) for pair in pairs])


def _fitted(given: _Input, x: Tensor) -> Tensor:
    """A matrix with its batch axes first; any other value as it is."""
    if given.shape is None:
        return x
    if x.ndim == 1 and 1 in given.shape:
        x = reshape_to(x, (*x._type.shape, 1) if given.shape[1] == 1 else (1, *x._type.shape))
    pairs = zip(given.shape, x._type.shape, strict=False)
    if x.ndim < 2 or not all(size is None or may_equal(size, have) for size, have in pairs):
        raise ShapeError(
            f"the matrix {given.name} has shape {given.shape}, but was given shape {x._type.shape}"
        )
    sizes = zip_longest(given.shape, x._type.shape)
    x = conform(x, [have if size is None else size for size, have in sizes])
    return permute(x, (*range(2, x.ndim), 0, 1))


def _assembled(
    result: _Result, values: Tensor | Sequence[Operand], batch: Shape, dtype: np.dtype
) -> Tensor:
    if isinstance(values, Tensor):
        return snapshot(reshape_to(values, result.shape or ()))
    if result.is_matrix:
        x = as_tensor(values[0])
        x = broadcast_to(x, broadcast_shapes((*batch, 1, 1), x._type.shape))
        return snapshot(permute(x, (x.ndim - 2, x.ndim - 1, *range(x.ndim - 2))))
    entries = [as_tensor(dtype.type(x) if type(x) in (int, float) else x) for x in values]
    if result.shape is None:
        is_constant = not isinstance(values[0], Tensor)
        return snapshot(broadcast_to(entries[0], batch) if is_constant else entries[0])
    batch = broadcast_shapes(batch, *[x._type.shape for x in entries])
    if not entries:
        return as_tensor(np.zeros(result.shape + batch, dtype))
    flat = as_tensor([broadcast_to(x, batch) for x in entries])
    return reshape_to(flat, (*result.shape, *batch))


def from_sympy(expression: Tree, values: Mapping[sympy.Expr, Operand]) -> Tree:
    for symbol, value in values.items():
        node = value._node if isinstance(value, Tensor) else None
        if node and node.op is variable and node.attrs.name == _input(symbol).name:
            SYMBOLS[node] = symbol
    return Formula(list(values), expression)(list(values.values()))
