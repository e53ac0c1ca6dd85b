"""Contractions and reductions, through BLAS wherever the layout allows it without a copy."""

from __future__ import annotations

import string
from collections.abc import Container, Sequence

import numpy as np

from gradsmith.backends.numpy import runtime
from gradsmith.backends.numpy.builder import Builder, Placed, handles
from gradsmith.backends.numpy.emit_elementwise import (
    SHORT_AXIS,
    SMALL,
    is_lopsided,
    multiply,
    needed_masks,
)
from gradsmith.backends.numpy.emit_structure import is_run
from gradsmith.backends.numpy.steps import Value
from gradsmith.backends.numpy.style import LARGE
from gradsmith.symbolic.ir.dims import Dim, is_static, product
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import INT
from gradsmith.symbolic.ops.assumed_sizes import assumed_size
from gradsmith.symbolic.ops.contraction import UNMASKED, contract
from gradsmith.symbolic.ops.reductions import Reduction, reduce_sum
from gradsmith.symbolic.ops.shape import Axes, cast, without

# A BLAS call for each matrix of a batch pays only from this many multiplications on.
TINY_MATRIX = 128
# BLAS wakes its threads for a longer dot product, which a loop would pay for on every iteration.
_THREADED_DOT = 10_000
# NumPy adds longer rows pairwise, which is as fast as BLAS and more accurate.
LONGEST_SHORT_ROW = 128
_METHODS = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_or: "any",
    np.logical_and: "all",
}


def _among(axes: Sequence[int], chosen: Container[int]) -> Axes:
    return tuple(axis for axis in axes if axis in chosen)


class _Product:
    """The sum over `summed` of the product of two arrays, placed on one shared set of axes."""

    def __init__(
        self, b: Builder, x: Placed, y: Placed, summed: Axes, masks: Sequence[bool] = UNMASKED
    ) -> None:
        self.b = b
        self.x, self.y = b.dense(x, summed), b.dense(y, summed)
        self.masks = tuple(masks)
        larger = max(self.x, self.y, key=lambda z: z.size)
        self.summed = _among(larger.axes, summed)
        self.batch = _among(larger.axes, set(self.x.axes) & set(self.y.axes) - set(summed))

    def size(self, axes: Sequence[int]) -> int:
        return assumed_size(self.x.lengths(axes))

    def free(self, z: Placed) -> Axes:
        return tuple(axis for axis in z.axes if axis not in self.summed + self.batch)

    def rows(self, z: Placed) -> Axes:
        """The free axes that can be folded into one. Any others count as batch axes."""
        free = self.free(z)
        runs = (free[i:] for i in range(len(free)) if is_run(free[i:], z.axes))
        return next(runs, ())

    def suits_blas(self, z: Placed) -> bool:
        rows = self.rows(z)
        has_long_rows = rows == self.free(z) or self.size(rows) >= SHORT_AXIS
        return is_run(self.summed, z.axes) and z.axes[-1] in self.summed + rows and has_long_rows

    def result(self, wanted: Sequence[int], *, is_output: bool = False) -> Placed:
        """`wanted` is the order of axes to aim for, other things being equal."""
        x, y = self.x, self.y
        if not self.summed:
            return multiply(self.b, (x, y), self.masks)
        left, right = self.free(x), self.free(y)
        if self.b.in_loop and not (self.batch or left or right) and x.size > _THREADED_DOT:
            if len(x.axes) > 1 or any(self.masks) or x.value.dtype.char not in "fd":
                return self.by_einsum()
            helper = self.b.module.helper(runtime.unthreaded_dot)
            text = f"{helper}({x.value}, {y.value})"
            return Placed(self.b.compute(text, x.value.dtype, ()), x.shape, ())
        if self.batch and not left + right and not any(self.masks) and x.axes == y.axes:
            is_row = self.summed == x.axes[-1:] and self.size(self.summed) >= SHORT_AXIS
            if is_row and x.value.dtype.char in "fd":
                arguments, lengths = [x.value, y.value], x.lengths(self.batch)
                value = self.b.call(f"{self.b.np}.vecdot", arguments, x.value.dtype, lengths)
                return Placed(value, x.shape, self.batch)
        suited = self.suits_blas(x) and self.suits_blas(y)
        is_tiny = self.size(left + right + self.summed) < (TINY_MATRIX if left + right else 32)
        if self.batch and is_tiny and self.size(self.batch) > SHORT_AXIS and not (left and right):
            return self.by_einsum()
        if not suited and (not (left and right) or (is_tiny and self.batch)):
            small, large = sorted((x, y), key=lambda z: z.size)
            if not (self.suits_blas(large) and 4 * small.size <= large.size):
                return self.by_einsum()
        swap = bool(left and right) and wanted.index(left[0]) > wanted.index(right[0])
        if left and right and not is_output and self.size(left + right + self.batch) >= SMALL:
            inner, outer = (left, right) if swap else (right, left)
            swap ^= is_lopsided(self.size(inner), self.size(outer))
        if swap:
            self.x, self.y, self.masks = y, x, self.masks[::-1]
        return self.by_matmul()

    def by_einsum(self) -> Placed:
        x, y = self.x, self.y
        larger, smaller = sorted((x, y), key=lambda z: -z.size)
        extra = [axis for axis in smaller.axes if axis not in larger.axes]
        kept = tuple(axis for axis in (*extra, *larger.axes) if axis not in self.summed)
        parts = ("".join(string.ascii_letters[a] for a in axes) for axes in (x.axes, y.axes, kept))
        spec = "{},{}->{}".format(*parts)
        return Placed(self.call("einsum", spec, x.value, y.value, x.lengths(kept)), x.shape, kept)

    def by_matmul(self) -> Placed:
        b = self.b
        x, y = (self.prepared(z) for z in (self.x, self.y))
        rows, columns = self.rows(x), self.rows(y)
        outer = [axis for axis in (*x.axes, *y.axes) if axis not in rows + columns + self.summed]
        batch = tuple(dict.fromkeys(outer))
        kept = (*batch, *rows, *columns)
        # Without a batch a vector stays a vector; with one it is a matrix of one row or column.
        pairs = (rows, self.summed), (self.summed, columns), (rows, columns)
        leading: list[Axes] = [(axis,) for axis in batch]
        groups = [leading + [axes for axes in pair if axes or batch] for pair in pairs]
        left, right = self.folded(x, groups[0]), self.folded(y, groups[1])
        shape = [product(x.lengths(axes)) for axes in groups[2]]
        i, k = "i" if rows or batch else "", "k" if columns or batch else ""
        dots = "..." if batch else ""
        value = self.call("matmul", f"{dots}{i}j,{dots}j{k}->{dots}{i}{k}", left, right, shape)
        if list(x.lengths(kept)) != shape:
            value = b.reshaped(value, x.lengths(kept))
        return Placed(value, x.shape, kept)

    def prepared(self, z: Placed) -> Placed:
        if self.suits_blas(z):
            return z
        free = self.free(z)
        inner = (*self.summed, *free) if z.axes[-1] in free else (*free, *self.summed)
        return self.b.packed(z, (*self.batch, *inner))

    def folded(self, z: Placed, groups: Sequence[Axes]) -> Value:
        """A view with one axis for each group of axes, of length 1 where `z` lacks them."""
        while len(groups) > 2 and groups[0][0] not in z.axes:
            groups = groups[1:]
        # An empty group stands as an axis that nothing has.
        order = [axis for axes in groups for axis in axes or (-1,)]
        if all(len(axes) < 2 for axes in groups):
            return self.b.arranged(z, order)
        shape = [product(z.lengths(_among(axes, z.axes))) for axes in groups]
        if len(groups) == 2 and z.axes == (*groups[1], *groups[0]) and all(groups):
            matrix = self.b.reshaped(z.value, shape[::-1])
            return self.b.view(f"{matrix}.T", matrix, shape)
        return self.b.reshaped(self.b.arranged(z, _among(order, z.axes)), shape)

    def call(self, function: str, spec: str, x: Value, y: Value, shape: Sequence[Dim]) -> Value:
        b, dtype = self.b, x.dtype
        if any(self.masks):
            direct = f"{b.np}.matmul" if function == "matmul" else None
            helper = b.module.helper(runtime.masked_product)
            return b.call(helper, [direct, repr(spec), x, y, self.masks], dtype, shape)
        if function == "einsum":
            return b.call(f"{b.np}.einsum", [repr(spec), x, y], dtype, shape)
        result = b.call(f"{b.np}.matmul", [x, y], dtype, shape)
        # `dot` starts in half the time, but clears its result first and copies strided matrices.
        is_small = max(assumed_size(x.shape), assumed_size(y.shape), assumed_size(shape)) < SMALL
        is_dot = "..." not in spec and (is_small or not shape)
        b.block.steps[-1].text = f"{x}.dot({y})" if is_dot else f"{x} @ {y}"
        return result


@handles(contract)
def contraction(b: Builder, node: Node, x: Placed, y: Placed) -> Placed:
    left, right, out = node.attrs.subscripts
    lengths = dict(zip(left + right, x.shape + y.shape, strict=True))
    shape = tuple(lengths.get(letter, 1) for letter in range(max(lengths, default=-1) + 1))
    summed = tuple(letter for letter in left if letter not in out and shape[letter] != 1)
    x, y = (
        Placed(z.value, shape, tuple(letters[axis] for axis in z.axes))
        for z, letters in ((x, left), (y, right))
    )
    masks = needed_masks((x, y), node.attrs.masks) if node.type.dtype.kind in "fc" else UNMASKED
    b.hint = [out[axis] for axis in b.hint or range(len(out))]
    result = _Product(b, x, y, summed, masks).result(b.hint, is_output=node in b.in_c_order)
    return Placed(result.value, node.type.shape, tuple(out.index(a) for a in result.axes))


def _dotted_with_ones(b: Builder, x: Placed, axes: Axes, kept: Axes) -> Placed:
    dtype, length = x.value.dtype, assumed_size(x.lengths(axes))
    text = f"{b.np}.ones({length}{b.dtype_argument(dtype)})"
    ones = b.value(dtype, (length,), block=b.setup, name=b.module.define(f"ONES_{length}", text))
    weights = Placed(b.reshaped(ones, x.lengths(axes)), x.shape, axes)
    return _Product(b, x, weights, axes).result(kept)


def _reduced_in_segments(b: Builder, ufunc: np.ufunc, x: Placed) -> Placed:
    """Over the innermost axis. `reduceat` starts each row in half the time that `reduce` takes."""
    *rows, length = x.lengths(x.axes)
    starts = b.shared(f"{b.np}.arange(0, {x.size}, {length})", INT.dtype, (x.size // length,))
    arguments = [b.reshaped(x.value, (x.size,)), starts]
    flat = b.call(f"{b.module.value(ufunc)}.reduceat", arguments, x.value.dtype, starts.shape)
    return Placed(b.reshaped(flat, rows), x.shape, x.axes[:-1])


def _reduced(b: Builder, ufunc: np.ufunc, x: Placed, axes: Axes) -> Placed:
    """The reduction over some of the value's axes; the result still has the shape of `x`."""
    dtype = x.value.dtype
    kept = tuple(axis for axis in x.axes if axis not in axes)
    length, lengths = assumed_size(x.lengths(axes)), x.lengths(kept)
    if kept and x.size >= SMALL // 4 and is_static(x.lengths(axes)) and x.value.contiguous:
        is_inner = x.axes[-1] in axes
        has_short_rows = is_inner and length <= LONGEST_SHORT_ROW
        is_dotted = ufunc is np.add and dtype.char in "fd" and is_run(axes, x.axes)
        is_extreme = ufunc in (np.maximum, np.minimum) and is_static(lengths)
        if is_dotted and (has_short_rows or not is_inner):
            return _dotted_with_ones(b, x, axes, kept)
        if ufunc is not np.add and is_inner and is_lopsided(length, assumed_size(lengths)):
            x = b.packed(x, (*axes, *kept))
        elif is_extreme and not is_inner and is_lopsided(assumed_size(lengths), length):
            x = b.packed(x, (*kept, *axes))
        elif is_extreme and has_short_rows and axes == x.axes[-1:] and x.size >= 64 * length:
            return _reduced_in_segments(b, ufunc, x)
    is_short_vector = len(x.axes) == 1 and is_static(x.shape) and length <= LONGEST_SHORT_ROW
    if is_short_vector and b.in_loop and ufunc is np.add and dtype.char in "fd":
        return _dotted_with_ones(b, x, axes, kept)  # a call that takes half as long
    positions = tuple(x.axes.index(axis) for axis in axes)
    # A method goes through Python code on its way to `reduce`.
    method = (
        _METHODS.get(ufunc)
        if is_static(x.shape) and (b.calls_are_free or x.size >= LARGE)
        else None
    )
    given: list[object] = []
    if x.axes[1:] and (kept or not method):
        given.append(f"axis={None if not kept else positions if positions[1:] else positions[0]}")
    if dtype.kind in "biu" and dtype != np.int64 and method in (None, "sum", "prod"):
        given.append(f"dtype={b.module.dtype(dtype)}")
    if method:
        return Placed(b.call(f"{x.value}.{method}", given, dtype, lengths), x.shape, kept)
    function = f"{b.module.value(ufunc)}.reduce"
    return Placed(b.call(function, [x.value, *given], dtype, lengths), x.shape, kept)


def _counts_flags(node: Node) -> bool:
    (terms,) = node.operands
    is_of_flags = terms.op is cast and terms.operands[0].type.dtype == bool
    return node.op is reduce_sum and node.type == INT and is_of_flags


@handles(Reduction)
def reduction(b: Builder, node: Node, x: Placed) -> Placed:
    assert isinstance(node.op, Reduction)
    axes = [axis for axis in node.attrs.axes if x.shape[axis] != 1]
    if axes and _counts_flags(node) and (flags := b.placed.get(node.operands[0].operands[0])):
        text = f"{b.np}.count_nonzero({b.dense(flags, axes).value})"
        return Placed(b.compute(f"{b.module.builtin('int')}({text})", INT.dtype, weak=True), (), ())
    if axes:
        x = b.dense(x, axes)
        x = _reduced(b, node.op.ufunc, x, _among(x.axes, axes))
    remaining = without(range(len(x.shape)), node.attrs.axes)
    return Placed(x.value, node.type.shape, tuple(remaining.index(axis) for axis in x.axes))
