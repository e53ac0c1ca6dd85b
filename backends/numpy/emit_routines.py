"""Ops whose kernels call bodies back. Each body becomes a function of the generated module."""

from __future__ import annotations

from gradsmith.backends.numpy.builder import Builder, Placed, handles
from gradsmith.backends.numpy.emit_callbacks import function_of
from gradsmith.symbolic.ir.graph import Body
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TensorType, Type
from gradsmith.symbolic.ops.routines import CallsBack


@handles(CallsBack)
def call_routine(b: Builder, node: Node, *operands: Placed) -> Placed | tuple[Placed, ...]:
    assert isinstance(node.op, CallsBack)
    closed = node.attrs.closed

    def keyword(name: str, value: object) -> str:
        if isinstance(value, Body):
            return function_of(b, node, value, operands[:closed], None if value.outputs[1:] else 1)
        return b.module.value(value, b.dim, name)

    def result(text: str, kind: Type) -> Placed:
        if not isinstance(kind, TensorType):
            return Placed.of(b.compute(text, None), ())
        dtype = b.module.dtype(kind.dtype)
        text = f"{b.np}.asarray({text}, {dtype})" if kind.shape else f"{dtype}({text})"
        return b.place(b.compute(text, kind.dtype, kind.shape), kind.shape)

    arguments = [str(b.full(x)) for x in operands[closed:]]
    arguments += [f"{k}={keyword(k, x)}" for k, x in node.attrs if k not in ("closed", "types")]
    call = f"{b.module.helper(node.op.routine)}({', '.join(arguments)})"
    if isinstance(node.type, TensorType):
        return result(call, node.type)
    answer = b.compute(call, None)
    return tuple(result(f"{answer}[{i}]", kind) for i, kind in enumerate(node.item_types))
