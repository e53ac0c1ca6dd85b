"""Elementwise ops. Each runs over the axes that its operands really have, in a good order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.backends.numpy import emit_scalars, runtime
from gradsmith.backends.numpy.builder import Builder, Placed, handles
from gradsmith.backends.numpy.emit_calls import call_kernel, kernel_name
from gradsmith.backends.numpy.steps import Value, is_weakable
from gradsmith.symbolic.ir.dims import Dim, Shape, is_static
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops import elementwise as ops
from gradsmith.symbolic.ops.assumed_sizes import assumed_length, assumed_size
from gradsmith.symbolic.ops.shape import cast

# NumPy starts its inner loop anew for each row, which costs about as much as this many elements.
SHORT_AXIS = 32
# Below this many elements the calls cost more than the work, so fewer calls beat better ones.
SMALL = 2048
_LARGEST_BOUNDS = 1 << 17  # elements; a larger array of one number would crowd the cache
_MANY_ROWS, _LONG_ROW, _BUFFERED_ROW = 24_000, 160, 4096  # elements; see `runtime.by_rows`

_OPERATORS = {**emit_scalars.ARITHMETIC, **emit_scalars.COMPARISONS, "negative": "-"}
_LOGIC = {"logical_and": "&", "logical_or": "|", "bitwise_and": "&", "bitwise_or": "|"}


def has_own_kernel(node: Node) -> bool:
    """Whether an elementwise op is more than its expansion, whose ufuncs can run in place."""
    return node.op.kernel is not getattr(node.op, "expansion", None)


def is_lopsided(short: Dim, long: Dim) -> bool:
    """Whether an axis of length `long` makes a much better inner loop than one of `short`."""
    return isinstance(short, int) and short < SHORT_AXIS and assumed_length(long) >= 4 * short


def _axis_order(b: Builder, operands: Sequence[Placed]) -> tuple[int, ...]:
    shape = operands[0].shape
    axes = {axis for x in operands for axis in x.axes}
    orders = [x.axes for x in operands if len(x.axes) == len(axes)]
    if len(axes) < 2 or len(set(orders)) == 1:
        return orders[0]
    wanted = tuple(axis for axis in b.hint or range(len(shape)) if axis in axes)
    if orders:
        # A constant can be laid out anew at no cost.
        varying = [x.axes for x in operands if x.axes in orders and x.value.block is not b.setup]
        return max(
            varying or orders,
            key=lambda order: (min(assumed_length(shape[order[-1]]), SHORT_AXIS), order == wanted),
        )
    largest = max(operands, key=lambda x: x.size).axes
    order = list(wanted)
    if [axis for axis in order if axis in largest] != list(largest):
        order = [*[axis for axis in order if axis not in largest], *largest]
    longest = max(order[::-1], key=lambda axis: assumed_length(shape[axis]))
    is_large = assumed_size([shape[axis] for axis in order]) >= SMALL
    if is_large and is_lopsided(shape[order[-1]], shape[longest]):
        order = [order[-1], *[axis for axis in order[:-1] if axis != longest], longest]
    return tuple(order)


class _Operands:
    """The operands of one elementwise op, as values that broadcast against each other."""

    def __init__(self, b: Builder, operands: Sequence[Placed]) -> None:
        self.b = b
        self.shape: Shape = operands[0].shape
        self.order = _axis_order(b, operands)
        self.lengths = operands[0].lengths(self.order)
        self.size = assumed_size(self.lengths)
        self.values = [b.aligned(self._with_unit_stride(x), self.order) for x in operands]
        self.spanning = [x.value for x in operands if x.axes == self.order]

    def _with_unit_stride(self, x: Placed) -> Placed:
        """A constant, or a small operand read often, is worth a copy in the order of reading."""
        is_cheap = x.value.block is self.b.setup or self.size >= 3 * x.size
        if is_cheap and self.size >= SMALL and self.order[-1] in x.axes:
            return self.b.packed(x, [axis for axis in self.order if axis in x.axes])
        return x

    def is_large(self, dtype: np.dtype) -> bool:
        """Whether several passes over these floats beat one that branches on each."""
        return self.size >= 2 * SMALL and is_static(self.lengths) and dtype.char in "fd"

    def strong(self) -> list[Value]:
        return [self.b.strong(value) for value in self.values]

    def typed(self) -> list[Value]:
        """The values, as Python numbers only where NumPy gives those the right dtype."""
        strong = {value.dtype for value in self.values if not value.weak}
        return [
            self._quick(value) if value.dtype in strong else self.b.strong(value)
            for value in self.values
        ]

    def _quick(self, value: Value) -> Value:
        """A ufunc takes a 0-d array much faster than a number, which shows on small arrays."""
        is_small = self.lengths and is_static(self.lengths) and self.size < SMALL // 4
        if value.literal is None or not value.weak or not is_small or value.dtype.char not in "efd":
            return value
        b, text = self.b, str(value.name)
        if b.calls_are_free or text == "-0.0" or np.isnan(value.literal):  # no keys of a dict
            return value
        return b.value(value.dtype, name=b.module.zero_dimensional(text, value.dtype))

    def _has_long_rows(self) -> bool:
        """Whether NumPy would copy the rows of a broadcast or slice into buffers, at a loss."""
        if len(self.order) < 2 or not is_static(self.lengths) or self.size < _MANY_ROWS:
            return False
        is_flat = all(x.shape in ((), self.lengths) and x.contiguous for x in self.values)
        return not is_flat and _LONG_ROW <= self.lengths[-1] <= _BUFFERED_ROW

    def call(
        self, function: str, values: Sequence[Value], dtype: np.dtype, symbol: str = ""
    ) -> Placed:
        """The result of a function that takes `out`, and may be given an operand for it."""
        arguments: Sequence[object] = values
        if self._has_long_rows() and all(value.dtype == values[0].dtype for value in values):
            function, arguments = self.b.module.helper(runtime.by_rows), [function, *values]
            symbol = ""
        result = self.b.call(function, arguments, dtype, self.lengths)
        step = self.b.block.steps[-1]
        if symbol:
            step.text = f" {symbol} ".join(map(str, values)) if values[1:] else f"-{values[0]}"
        for value in self.spanning:
            if step.into and value.dtype == dtype and value in values:
                step.reuses[value] = step.into
                is_augmented = len(values) == 2 and symbol in emit_scalars.ARITHMETIC.values()
                if is_augmented and (value is values[0] or (symbol in "+*" and dtype.kind != "c")):
                    other = values[1] if value is values[0] else values[0]
                    step.reuses[value] = f"{result} {symbol}= {other}"
        return self.placed(result)

    def placed(self, value: Value) -> Placed:
        return Placed(value, self.shape, self.order)


def ufunc(
    b: Builder, name: str, operands: Sequence[Placed], dtype: np.dtype, path: str = ""
) -> Placed:
    """One of NumPy's ufuncs by its name, or else the ufunc at `path`."""
    given = _Operands(b, operands)
    if not given.order:
        result = None if path else emit_scalars.apply(b, name, given.values)
        if result is not None:
            return given.placed(result)
        if all(is_weakable(value.dtype) for value in given.values):
            return given.call(path or f"{b.np}.{name}", given.values, dtype)
    if name in ("maximum", "minimum") and given.is_large(dtype):
        # With a scalar operand these two take thrice as long as with an array, and `clip` twice.
        array, bound = sorted(given.values, key=lambda value: not value.shape)
        if bound.literal is not None and not bound.shape and given.size <= _LARGEST_BOUNDS:
            text = f"{b.np}.full({b.shape(given.lengths)}, {bound}{b.dtype_argument(dtype)})"
            filled = b.shared(text, dtype, given.lengths)
            values = [filled if value is bound else value for value in given.values]
            return given.call(f"{b.np}.{name}", values, dtype)
        if not bound.shape and bound.finite:
            limit = b.literal(dtype.type(np.inf if name == "maximum" else -np.inf))
            bounds = [bound, limit] if name == "maximum" else [limit, bound]
            return given.call(f"{b.np}.ndarray.clip", [array, *bounds], dtype)
    if name == "sign" and given.is_large(dtype):
        return given.call(b.module.helper(runtime.quick_sign), given.values, dtype)
    symbol = "" if path else _OPERATORS.get(name, "")
    if not path and all(value.dtype == bool for value in given.values):
        symbol = _LOGIC.get(name, "")
    return given.call(path or f"{b.np}.{name}", given.typed(), dtype, symbol)


def _without_casts(b: Builder, node: Node, operands: Sequence[Placed]) -> Sequence[Placed]:
    """The operands, leaving to NumPy a cast that it would make anyway."""
    for i, operand in enumerate(node.operands):
        other = operands[1 - i]
        if operand.op is cast and other.axes and operands[i].axes == other.axes:
            source = b.placed[operand.operands[0]]
            if np.can_cast(source.value.dtype, operand.type.dtype):
                return [source, other] if i == 0 else [other, source]
    return operands


@handles(ops.Elementwise)
def elementwise(b: Builder, node: Node, *operands: Placed) -> Placed:
    function: Any = node.op.function
    dtype = node.type.dtype
    dtypes = tuple([operand.type.dtype for operand in node.operands])
    if _is_ufunc_for(function, dtypes, dtype) and not node.attrs:
        name = function.__name__
        if vars(np).get(name) is not function:
            return ufunc(b, name, operands, dtype, kernel_name(b, node.op))
        if name in emit_scalars.ARITHMETIC and dtype.kind in "fc":
            return ufunc(b, name, _without_casts(b, node, operands), dtype)
        return ufunc(b, name, operands, dtype)
    # Other kernels count on operands of one shape; a user's must see the node's own.
    if not node.op.built_in:
        return call_kernel(b, node, *operands)
    order = _axis_order(b, operands)
    lengths = operands[0].lengths(order)
    spanning = [Placed.of(b.arranged(b.dense(x, order), order), lengths) for x in operands]
    result = call_kernel(b, node, *spanning, kind=node.tensor_type.with_shape(lengths))
    return Placed(result.value, node.type.shape, order)


def _is_ufunc_for(function: Function, dtypes: tuple[np.dtype, ...], result: np.dtype) -> bool:
    if not isinstance(function, np.ufunc) or function.nout != 1:
        return False
    try:
        return bool(function.resolve_dtypes((*dtypes, None))[-1] == result)
    except TypeError:
        return False


@handles(cast)
def convert(b: Builder, node: Node, x: Placed) -> Placed:
    source, dtype = x.value, node.type.dtype
    if not x.axes:
        return x._replace(value=emit_scalars.cast(b, source, dtype))
    finite = source.dtype.kind in "biu" and dtype.itemsize > 2
    text = f"{source}.astype({b.module.dtype(dtype)})"
    result = b.compute(text, dtype, x.lengths(x.axes), finite=finite)
    b.block.steps[-1].into = f"{result}[...] = {source}"
    return x._replace(value=result)


@handles(ops.where)
def where(b: Builder, node: Node, *operands: Placed) -> Placed:
    dtype = node.type.dtype
    given = _Operands(b, operands)
    condition, x, y = given.values
    if not given.order:
        return given.placed(emit_scalars.select(b, condition, x, y))
    if given.is_large(dtype) and condition.shape:
        if y.is_zero:
            return given.call(b.module.helper(runtime.keep_where), [condition, b.strong(x)], dtype)
        if x.is_zero:
            opposite = b.compute(f"~{condition}", condition.dtype, condition.shape)
            return given.call(b.module.helper(runtime.keep_where), [opposite, b.strong(y)], dtype)
        return given.call(b.module.helper(runtime.blend), given.strong(), dtype)
    choices = ", ".join(map(str, (given.typed() if dtype.kind == "f" else given.strong())[1:]))
    text = f"{b.np}.where({condition}, {choices})"
    return given.placed(b.compute(text, dtype, given.lengths, finite=x.finite and y.finite))


def needed_masks(operands: Sequence[Placed], masks: Sequence[bool]) -> tuple[bool, bool]:
    """A mask matters only if its operand can be zero, and the other one not finite."""
    x, y = (operand.value for operand in operands)
    return (masks[0] and not (x.literal or y.finite), masks[1] and not (y.literal or x.finite))


def multiply(b: Builder, operands: Sequence[Placed], masks: Sequence[bool]) -> Placed:
    dtype, masks = operands[0].value.dtype, needed_masks(operands, masks)
    if not any(masks) or dtype.kind not in "fc":
        return ufunc(b, "multiply", operands, dtype)
    given = _Operands(b, operands)
    if not given.order:
        return given.placed(emit_scalars.masked(b, "multiply", given.values, masks))
    g, x = given.values if masks[0] else given.values[::-1]
    if not g.shape and not all(masks) and (given.size < SMALL or not is_static(given.lengths)):
        text = f"{g} * {x} if {g} else {b.np}.zeros_like({x})"
        return given.placed(b.compute(text, dtype, given.lengths))
    helper = runtime.masked_multiply_both if all(masks) else runtime.masked_multiply
    return given.call(b.module.helper(helper), [b.strong(g), b.strong(x)], dtype)


@handles(ops.masked_multiply)
def masked_multiply(b: Builder, node: Node, *operands: Placed) -> Placed:
    return multiply(b, operands, node.attrs.masks)


@handles(ops.masked_divide)
def masked_divide(b: Builder, node: Node, g: Placed, x: Placed) -> Placed:
    dtype = node.type.dtype
    if g.value.literal or (x.value.literal and x.value.finite):
        return ufunc(b, "divide", (g, x), dtype)
    if not g.axes and not x.axes:
        return g._replace(value=emit_scalars.masked(b, "divide", (g.value, x.value), (True, False)))
    if dtype.kind == "c":
        return elementwise(b, node, g, x)
    given = _Operands(b, (g, x))
    return given.call(b.module.helper(runtime.masked_divide), given.strong(), dtype)
