"""Ops that become a call of their kernel, whatever that is."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradsmith.backends.common.kernel_call import native
from gradsmith.backends.common.module import tuple_of
from gradsmith.backends.numpy import runtime
from gradsmith.backends.numpy.builder import Builder, Placed, handles
from gradsmith.backends.numpy.steps import Kind, Value, is_weakable
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import note_of
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.tuples import results_of
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.solving import (
    factored_inverse,
    factored_solve,
    factorise,
    unless_singular,
)

# A kernel's result may be a view of any operand, and so keeps them all alive. One that would
# keep more arrays than this is copied instead.
_MOST_KEPT = 8
# On float64, these give arrays of the right dtype as they are.
_LAPACK_RESULTS = (factorise, unless_singular, factored_solve, factored_inverse)


def kernel_name(b: Builder, op: Op) -> str:
    if op.kernel is None:
        raise TraceError(f"{op.name} has no value here: it is not an input, and has no kernel")
    if not op.built_in:
        return b.module.supplied(op.function, op.name)
    if isinstance(op.kernel, str):
        return b.module.dotted(op.kernel)
    return b.module.value(op.kernel, hint=op.name)


def _keeps_few(arrays: tuple[Value, ...]) -> bool:
    found = list(arrays)
    for value in found:
        if len(found) > 4 * _MOST_KEPT:
            return False
        found += value.bases
    return sum(not value.bases for value in found) <= _MOST_KEPT


@handles(Op)
def call_kernel(b: Builder, node: Node, *operands: Placed, kind: Any = None) -> Any:
    """`kind` is the type of the kernel's result, if that is not the node's."""
    op, kind = node.op, kind or node.type
    values = [b.full(x) if x.value.dtype is not None else x.value for x in operands]
    if not op.built_in:
        # A user's function may keep or change what it is given.
        values = [b.compute(f"{x}.copy()", x.dtype, x.shape) if x.shape else x for x in values]
    arrays = tuple(value for value in values if value.shape)
    keywords = [f"{name}={b.module.value(value, b.dim, name)}" for name, value in node.attrs]
    call = f"{kernel_name(b, op)}({', '.join([*map(str, values), *keywords])})"

    def conformed(text: str, item: TensorType) -> Placed:
        dtype, facts = b.module.dtype(item.dtype), {}
        if not op.built_in:
            shape = tuple_of(map(b.dim, item.shape))
            check = b.module.helper(runtime.checked_result)
            text = f"{check}({text}, {shape}, {dtype}, {op.name!r})"
        elif not item.shape:
            text = f"{dtype}({text})"
        elif _keeps_few(arrays):
            foreign = b.literal(np.False_)  # stands for memory that is not ours to write to
            facts = {"bases": (*arrays, foreign)}
            if op not in _LAPACK_RESULTS or node.operands[0].type.dtype != np.float64:
                text = f"{b.np}.asarray({text}, {dtype})"
        else:
            text = f"{b.np}.array({text}, {dtype})"
        return b.place(b.compute(text, item.dtype, item.shape, **facts), item.shape)

    if isinstance(kind, TensorType):
        return conformed(call, kind)
    results = b.compute(call, None, bases=arrays)
    return tuple(conformed(f"{results}[{i}]", item) for i, item in enumerate(kind.items))


@handles(native)
def call_native(b: Builder, node: Node, *operands: Placed) -> tuple[Placed, ...]:
    attrs, types = node.attrs, node.item_types

    def argument(x: Placed) -> str:
        if x.value.dtype is None:
            return str(x.value)
        is_permuted = list(x.axes) != sorted(x.axes)
        value = b.full(b.packed(x, sorted(x.axes)) if is_permuted else x)
        return f"{b.np}.ascontiguousarray({value})" if value.shape else str(value)

    arguments = [argument(x) for x in operands]
    buffers = {i: b.empty(types[i].dtype, types[i].shape) for i in attrs.buffers}
    results = [
        b.value(item.dtype, item.shape, weak=not item.shape, note=note_of(x))
        if isinstance(item, TensorType)
        else b.value(None)
        for item, x in zip(types, results_of(node), strict=True)
    ]
    listed = [*arguments, *map(b.dim, attrs.sizes)]
    call = f"{attrs.function}({', '.join([*listed, *map(str, buffers.values())])})"
    in_order = [results[i] for i in dict.fromkeys([*buffers, *range(len(results))])]
    targets = ", ".join(map(str, results)) + ("," if len(results) == 1 else "")
    b.add(Kind.STATEMENT, in_order, f"{targets} = {call}", takes=list(buffers.values()))
    return tuple(
        b.place(value if value.shape or is_weakable(value.dtype) else b.strong(value), item.shape)
        if isinstance(item, TensorType)
        else Placed.of(value, ())
        for value, item in zip(results, types, strict=True)
    )
