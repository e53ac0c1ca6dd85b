"""Reading and updating parts of arrays. An update runs in place if the old contents are dead."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradsmith.backends.common.module import tuple_of
from gradsmith.backends.numpy import blocking, emit_scalars, runtime
from gradsmith.backends.numpy.builder import Builder, Placed, handles, real_axes
from gradsmith.backends.numpy.steps import Kind, Value
from gradsmith.symbolic.ir.dims import Dim, canonical, is_static
from gradsmith.symbolic.ir.leaves import known_zeros
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops import elementwise
from gradsmith.symbolic.ops.assumed_sizes import assumed_size
from gradsmith.symbolic.ops.indexing import OPERAND, Span, add_at, assign_out_, index

_MANY_INDICES = 500
_LARGE_GATHER = 16_000  # elements; worth a place in the workspace


def _slice(b: Builder, span: Span, length: Dim, shift: Value | None = None) -> str:
    start, stop = span.start, canonical(span.start + span.length * span.step)
    step = "" if span.step == 1 else f":{span.step}"
    if shift is not None:
        return f"{f'{shift} + {start}' if start else shift}:{shift} + {stop}"
    if span.step > 0:
        return f"{b.dim(start) if start != 0 else ''}:{'' if stop == length else b.dim(stop)}{step}"
    if type(stop) is int:
        return f"{b.dim(start)}:{stop if stop >= 0 else ''}{step}"
    return f"{b.dim(start)}:{b.dim(stop)} if {b.dim(stop)} >= 0 else None{step}"


def _joined(entries: Sequence[str]) -> str:
    entries = list(entries)
    while len(entries) > 1 and entries[-1] == ":":
        entries.pop()
    return ", ".join(entries)


class _Selection:
    """A key without index arrays, as it applies to the axes that an array really has."""

    def __init__(self, b: Builder, node: Node, x: Placed, indices: Sequence[Placed]) -> None:
        key = node.attrs.key
        block_axis = node.attrs.axis if node.op in blocking.OPS else None
        remaining = iter(indices)
        self.entries: dict[int, str] = {}
        self.kept: dict[int, int] = {}  # the axis of the selection for each axis that stays
        for axis, entry in enumerate(key):
            shift = indices[0].value if axis == block_axis else None
            if not isinstance(entry, Span):
                self.entries[axis] = (
                    b.dim(entry) if entry is not OPERAND else f"{next(remaining).value}"
                )
            elif entry.length == 1:
                self.entries[axis] = b.dim(entry.start) + (f" + {shift}" if shift else "")
            else:
                self.entries[axis] = _slice(b, entry, x.shape[axis], shift)
                self.kept[axis] = sum(isinstance(earlier, Span) for earlier in key[:axis])
        # NumPy must see these axes, to check the positions on them.
        self.checked = [
            axis
            for axis, entry in enumerate(key)
            if not isinstance(entry, Span) and not is_static((entry, x.shape[axis]))
        ]

    def text(self, order: Sequence[int]) -> str:
        return _joined([self.entries[axis] for axis in order])

    def axes(self, order: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.kept[axis] for axis in order if axis in self.kept)


def _array_key(b: Builder, node: Node, x: Placed, indices: Sequence[Placed]) -> list[str]:
    remaining = (str(b.full(array)) for array in indices)
    return [
        _slice(b, entry, dim)
        if isinstance(entry, Span)
        else (next(remaining) if entry is OPERAND else b.dim(entry))
        for entry, dim in zip(node.attrs.key, x.shape, strict=True)
    ]


@handles(index, blocking.read_block)
def read(b: Builder, node: Node, x: Placed, *indices: Placed) -> Placed:
    shape, dtype = node.tensor_type
    if indices and indices[0].shape:
        entries, source = _array_key(b, node, x, indices), b.full(x)
        picked = [axis for axis, entry in enumerate(entries) if entry != ":"]
        text = f"{source}[{_joined(entries)}]"
        # `take` is quicker, but would first copy all of an array that is not contiguous.
        if len(picked) == 1 and source.contiguous and source.shape[1:] and not b.in_loop:
            positions = entries[picked[0]]
            if is_static(shape) and assumed_size(shape) >= _LARGE_GATHER:
                helper = b.module.helper(runtime.gather)
                return b.place(b.call(helper, [source, positions, picked[0]], dtype, shape), shape)
            text = f"{source}.take({positions}, {picked[0]})"
        return b.place(b.compute(text, dtype, shape, finite=source.finite), shape)
    selection = _Selection(b, node, x, indices)
    x = b.dense(x, selection.checked)
    source, axes, key = x.value, selection.axes(x.axes), selection.text(x.axes)
    lengths = [shape[axis] for axis in axes]
    if key in ("", ":"):
        return Placed(source, shape, axes)
    inner = key.split(", ")
    contiguous = source.contiguous and ":" not in "".join(inner[:-1]) and inner[-1].count(":") < 2
    if selection.checked or node.inputs[1:] or not is_static(x.shape):
        facts = {"bases": (source,) if axes else (), "finite": source.finite}
        value = b.compute(f"{source}[{key}]", dtype, lengths, contiguous=contiguous, **facts)
    else:
        value = b.view(f"{source}[{key}]", source, lengths, contiguous=contiguous)
    return Placed(value, shape, axes)


def _as_augmented(b: Builder, node: Node) -> tuple[str, Placed] | None:
    """The operator and right side, if the write is one like `x[key] += y`."""
    destination, source, *indices = node.operands
    symbol = emit_scalars.ARITHMETIC.get(str(source.op.kernel).removeprefix("numpy."))
    if node.op is not assign_out_ or symbol is None or source not in b.placed:
        return None
    orders = [source.operands, source.operands[::-1]] if symbol in "+*" else [source.operands]
    for old, other in orders:
        is_same_part = old.op is index and old.attrs.key == node.attrs.key
        if is_same_part and old.operands == (destination, *indices) and old.type == source.type:
            return (symbol, b.placed[other]) if b.reads[source] == 1 else None
    return None


def _updated(b: Builder, target: Value, statement: str) -> Value:
    result = b.value(target.dtype, target.shape)
    b.add(Kind.STATEMENT, [result], statement, takes=[target])
    return result


@handles(assign_out_, add_at, blocking.write_block, blocking.add_block)
def write(b: Builder, node: Node, x: Placed, source: Placed, *indices: Placed) -> Placed:
    if indices and indices[0].shape:
        return _scatter(b, node, x, source, indices)
    adds = node.op in (add_at, blocking.add_block) and node.operands[0].op is not known_zeros
    selection = _Selection(b, node, x, indices)
    if 0 in source.shape and not selection.checked:
        return x
    missing = [axis for axis in real_axes(x.shape) if axis not in x.axes]
    order = sorted([*missing, *x.axes]) if missing else list(x.axes)
    # An axis of length 1 has no memory of its own, but a write must see a key that may miss it.
    units = [axis for axis in {*selection.checked, *selection.kept} if axis not in order]
    if not order and not units:
        total = source.value
        if adds:
            total = emit_scalars.apply(b, "add", [x.value, total]) or b.compute(
                f"{x.value} or {total}", total.dtype, weak=True
            )
        return x._replace(value=total)
    order = sorted(order + units) if units else order
    key, axes = selection.text(order), selection.axes(order)
    if key == ":" and not adds:
        return Placed(source.value, x.shape, tuple(order[axes.index(a)] for a in source.axes))
    symbol, source = _as_augmented(b, node) or ("+" if adds else "", source)
    added = node.operands[1]
    if adds and added.op is elementwise.negative and b.reads[added] == 1:
        symbol, source = "-", b.placed[added.operands[0]]
    value = b.aligned(source, axes)
    target = b.owned(x, order)
    result = _updated(b, target, f"{target}[{key}] {symbol}= {value}")
    if units:
        squeezed = b.place(result, x.lengths(order)).value
        return Placed(squeezed, x.shape, tuple(axis for axis in order if axis not in units))
    return Placed(result, x.shape, tuple(order))


def _has_many_indices(b: Builder, x: Placed, source: Placed) -> bool:
    if is_static(source.shape):
        return assumed_size(source.shape) >= _MANY_INDICES
    return not b.in_loop and len(x.shape) > 1 and is_static(x.shape) and x.size >= _MANY_INDICES


def _scatter(
    b: Builder, node: Node, x: Placed, source: Placed, indices: Sequence[Placed]
) -> Placed:
    entries, axes = _array_key(b, node, x, indices), range(len(x.shape))
    is_fast = (
        node.op is add_at
        and _has_many_indices(b, x, source)
        and all(entry is OPERAND for entry in node.attrs.key[: len(indices)])
        and set(entries[len(indices) :]) <= {":"}
    )
    # np.add.at misreads values that it must broadcast.
    value = b.full(source) if node.op is add_at else b.aligned(source, range(len(source.shape)))
    is_whole = x.axes and len(x.axes) == len(real_axes(x.shape)) and not is_fast
    order = x.axes if is_whole else axes
    target = b.owned(x, order)
    view = f"{target}{b.suffix(Placed(target, x.shape, tuple(order)), axes)}"
    key = _joined(entries)
    if is_fast:
        helper = b.module.helper(runtime.scatter_add)
        statement = f"{helper}({view}, {tuple_of(entries[: len(indices)])}, {value})"
    elif node.op is add_at:
        key = f"{b.np}.s_[{key}]" if ":" in key or "," in key else key
        statement = f"{b.np}.add.at({view}, {key}, {value})"
    else:
        statement = f"{view}[{key}] = {value}"
    result = _updated(b, target, statement)
    return Placed(result, x.shape, x.axes) if is_whole else b.place(result, x.shape)


@handles(blocking.uninitialised)
def uninitialised(b: Builder, node: Node) -> Placed:
    shape, dtype = node.tensor_type
    return Placed.of(b.empty(np.dtype(dtype), tuple(dim for dim in shape if dim != 1)), shape)
