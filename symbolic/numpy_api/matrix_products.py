"""Matrix and tensor products, all of them contractions."""

from __future__ import annotations

import collections
import operator
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Shape, product
from gradsmith.symbolic.numpy_api.arguments import DTypeArg, as_array, in_common, numpy_is_at_least
from gradsmith.symbolic.numpy_api.axes import flattened, some_axes, with_rank
from gradsmith.symbolic.numpy_api.diagonals import DiagonalView
from gradsmith.symbolic.numpy_api.registration import computes, may_alias
from gradsmith.symbolic.ops.assumed_sizes import assumed_size
from gradsmith.symbolic.ops.contraction import contract_by
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.shape import (
    broadcast_shapes,
    common_dim,
    conform,
    diagonal,
    permute,
    reshape_to,
    without,
)
from gradsmith.symbolic.ops.solving import conjugated
from gradsmith.symbolic.tracer.registry import OVERLOADS, overloads
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, snapshot
from gradsmith.symbolic.tracer.views import transposed, view_of

Names = Sequence[Hashable]
Term = tuple[Tensor, Names]


def _product(a: Tensor, left: Names, b: Tensor, right: Names, out: Names) -> Tensor:
    a, b = in_common([a, b])
    return contract_by(a, left, b, right, out)


def _batched(name: str, a: Tensor, left: str, b: Tensor, right: str, out: str) -> Tensor:
    """A product of the last axes, which the letters name. Those before them broadcast."""
    if a.ndim < len(left) or b.ndim < len(right):
        raise ShapeError(f"{name}: an operand does not have enough dimensions")
    batches = a._type.shape[: -len(left)], b._type.shape[: -len(right)]
    batch = broadcast_shapes(*batches)

    def term(x: Tensor, own: Shape, letters: str) -> Term:
        names = [*range(-len(own), 0), *letters]
        stretched = [i for i, dim in enumerate(own) if dim == 1 and batch[i - len(own)] != 1]
        return reshape_to(x, without(x._type.shape, stretched)), without(names, stretched)

    terms = *term(a, batches[0], left), *term(b, batches[1], right)
    return _product(*terms, [*range(-len(batch), 0), *out])


@overloads("numpy.matmul")
def matmul(x1: Operand, x2: Operand, *, dtype: DTypeArg = None) -> Tensor:
    if hasattr(x1, "tocsr") or hasattr(x2, "tocsr"):
        return OVERLOADS["scipy.sparse.matmul"](x1, x2)
    a, b = in_common([x1, x2], dtype, "same_kind")
    rows = "i" if a.ndim > 1 else ""
    columns = "k" if b.ndim > 1 else ""
    result = _batched("matmul", a, rows + "j", b, "j" + columns, rows + columns)
    result._storage.row_major |= result.ndim == 2 and bool(rows and columns)
    return result


@computes("matvec")
def matvec(x1: Tensor, x2: Tensor) -> Tensor:
    return _batched("matvec", x1, "ij", x2, "j", "i")


@computes("vecmat")
def vecmat(x1: Tensor, x2: Tensor) -> Tensor:
    return _batched("vecmat", conjugated(x1), "i", x2, "ij", "j")


@computes("vecdot")
def vecdot(x1: Tensor, x2: Tensor, *, axis: int = -1) -> Tensor:
    a, b = (np.moveaxis(x, axis, -1) for x in (x1, x2))
    return _batched("vecdot", conjugated(a), "i", b, "i", "")


@computes("tensordot", form=Form.ARRAY)
def tensordot(a: Tensor, b: Tensor, axes: Any = 2) -> Tensor:
    first, second = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    first, second = some_axes(first, a.ndim), some_axes(second, b.ndim)
    if len(first) != len(second):
        raise ShapeError("shape-mismatch for sum")
    shared = dict(zip(second, first, strict=True))
    left, right = range(a.ndim), [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    return _product(a, left, b, right, without(left, first) + without(right, second))


@computes("dot", method="dot")
def dot(a: Tensor, b: Tensor) -> Tensor:
    return tensordot(a, b, (-1, max(b.ndim - 2, 0))) if a.ndim and b.ndim else a * b


@computes("inner")
def inner(a: Tensor, b: Tensor) -> Tensor:
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@computes("vdot")
def vdot(a: Tensor, b: Tensor) -> Tensor:
    return _product(conjugated(flattened(a)), "i", flattened(b), "i", "")


@computes("outer")
def outer(a: Tensor, b: Tensor) -> Tensor:
    return _product(flattened(a), "i", flattened(b), "j", "ij")


@computes("kron")
def kron(a: Tensor, b: Tensor) -> Tensor:
    ndim = max(a.ndim, b.ndim)
    a, b = with_rank(a, ndim), with_rank(b, ndim)
    blocks = _product(a, range(0, 2 * ndim, 2), b, range(1, 2 * ndim, 2), range(2 * ndim))
    return reshape_to(blocks, list(map(product, zip(a._type.shape, b._type.shape, strict=True))))


@computes("cross", form=Form.ARRAY)
def cross(
    a: Tensor, b: Tensor, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    if axis is not None:
        axisa = axisb = axisc = axis
    first, second = in_common([a, b])
    u, v = list(np.moveaxis(first, axisa, 0)), list(np.moveaxis(second, axisb, 0))
    if numpy_is_at_least("2.5.0") and not len(u) == len(v) == 3:
        raise ShapeError(f"cross needs vectors of length 3, not {len(u)} and {len(v)}")
    if not {len(u), len(v)} <= {2, 3}:
        raise ShapeError("incompatible dimensions for cross product (dimension must be 2 or 3)")
    if len(u) == len(v) == 2:
        return u[0] * v[1] - u[1] * v[0]

    def term(i: int, j: int) -> Tensor | int:
        return u[i] * v[j] if i < len(u) and j < len(v) else 0

    return np.stack([term(i, j) - term(j, i) for i, j in ((1, 2), (2, 0), (0, 1))], axisc)


def _parsed(arguments: Sequence[Any]) -> tuple[list[Any], list[list[Any]], list[Any] | None]:
    """Einsum's operands, their subscripts and the output's, from either way of calling it."""
    if not isinstance(arguments[0], str):
        lists = [[i if i is ... else operator.index(i) for i in s] for s in arguments[1::2]]
        out = list(arguments[-1]) if len(arguments) % 2 else None
        return list(arguments[: 2 * len(lists) : 2]), lists, out

    def split(text: str) -> list[Hashable]:
        if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text):
            raise ValueError(f"invalid subscripts {text!r} in einstein sum subscripts string")
        return [... if name == "." else name for name in text.replace("...", ".")]

    inputs, arrow, output = arguments[0].replace(" ", "").partition("->")
    subscripts = [split(text) for text in inputs.split(",")]
    return list(arguments[1:]), subscripts, split(output) if arrow else None


def _without_ellipsis(subscripts: list[Any], ndim: int) -> list[Any]:
    """The subscripts with `...` replaced by negative numbers, counted from its right end."""
    if ... in subscripts:
        at = subscripts.index(...)
        batch = range(len(subscripts) - 1 - ndim, 0)
        subscripts = [*subscripts[:at], *batch, *subscripts[at + 1 :]]
    if len(subscripts) != ndim:
        raise ShapeError(f"einsum got {len(subscripts)} subscripts for {ndim} dimensions")
    return subscripts


def _without_repeats(x: Tensor, names: Names, as_view: bool) -> Term:
    """The diagonal over each name that stands twice."""
    while len(set(names)) < len(names):
        name = next(name for name in names if names.count(name) > 1)
        pair = [axis for axis, other in enumerate(names) if other == name][:2]
        order = (*without(range(x.ndim), pair), *pair)
        shape = [x._type.shape[axis] for axis in order]
        length = common_dim(shape[-2:])
        if length is None:
            raise ShapeError(f"the dimensions for the repeated index {name!r} don't match")
        if as_view and shape[-1] == shape[-2]:
            x = view_of(transposed(x, order), DiagonalView())
        else:
            x = diagonal(conform(permute(x, order), (*shape[:-2], length, length)))
        names = [*without(names, pair), name]
    return x, names


def _contract_all(terms: list[Term], out: Names) -> Tensor:
    """Pairwise, each time the pair with the smallest result, so that no intermediate explodes."""
    sizes = {n: d for x, names in terms for n, d in zip(names, x._type.shape, strict=True)}

    def surviving(pair: tuple[int, int]) -> Names:
        needed = {*out, *(name for _, names in without(terms, pair) for name in names)}
        return [n for n in dict.fromkeys([*terms[pair[0]][1], *terms[pair[1]][1]]) if n in needed]

    def size(pair: tuple[int, int]) -> int:
        return assumed_size(sizes[name] for name in surviving(pair))

    while len(terms) > 2:
        i, j = min(((i, j) for j in range(len(terms)) for i in range(j)), key=size)
        names = surviving((i, j))
        terms = [(contract_by(*terms[i], *terms[j], names), names), *without(terms, (i, j))]
    return contract_by(*terms[0], *terms[1], out)


@may_alias("einsum")
def einsum(
    *arguments: object, dtype: DTypeArg = None, casting: str = "safe", optimize: object = False
) -> Tensor:
    """`optimize` only picks an order of summation, which the optimiser does here."""
    operands, subscripts, out = _parsed(arguments)
    if len(operands) != len(subscripts):
        raise ValueError("einsum needs as many operands as there are groups of subscripts")
    arrays = in_common(map(as_array, operands), dtype, casting)
    expanded = [_without_ellipsis(s, x.ndim) for s, x in zip(subscripts, arrays, strict=True)]
    counts = collections.Counter(name for names in expanded for name in names)
    batch = sorted(name for name in counts if type(name) is int and name < 0)
    if out is None:
        out = [..., *sorted(name for name in counts if counts[name] == 1 and name not in batch)]
    if batch and ... not in out:
        raise ValueError("output has more dimensions than subscripts given in einstein sum")
    out = _without_ellipsis(out, len(out) - 1 + len(batch) if ... in out else len(out))
    if len(set(out)) < len(out) or not set(out) <= set(counts):
        raise ValueError("each output subscript of einsum must appear once, and in an input")
    only_moves = len(arrays) == 1 and len(out) == len(counts) > 0
    terms = [_without_repeats(*term, only_moves) for term in zip(arrays, expanded, strict=True)]
    x, names = terms[0]
    if only_moves:
        return transposed(x, [names.index(name) for name in out])
    if terms[1:]:
        result = _contract_all(_unstretched(terms), out)
    else:
        summed = [axis for axis, name in enumerate(names) if name not in out]
        order = [without(names, summed).index(name) for name in out]
        result = permute(reduce_sum.over(x, summed), order) if summed else snapshot(x, Form.SCALAR)
    # NumPy lays the result out in the order of the operands' axes.
    places = [[out.index(name) for name in names if name in out] for names in expanded]
    result._storage.row_major &= all(place == sorted(place) for place in places)
    return result


def _unstretched(terms: list[Term]) -> list[Term]:
    """The terms without their axes of length 1 that broadcast against longer ones."""
    long = {n for x, names in terms for n, d in zip(names, x._type.shape, strict=True) if d != 1}
    result: list[Term] = []
    for x, names in terms:
        axes = [i for i, dim in enumerate(x._type.shape) if dim == 1 and names[i] in long]
        result.append((reshape_to(x, without(x._type.shape, axes)), without(names, axes)))
    return result
