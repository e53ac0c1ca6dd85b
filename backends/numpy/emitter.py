"""From a lowered graph to NumPy source: choose steps, plan memory, print."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradsmith.backends.common.expansion import with_expansions
from gradsmith.backends.common.module import Module
from gradsmith.backends.common.routine import Routine
from gradsmith.backends.common.sizes import bind_sizes
from gradsmith.backends.numpy import (  # noqa: F401  (handlers)
    emit_callbacks,
    emit_control,
    emit_indexing,
    emit_products,
    emit_routines,
)
from gradsmith.backends.numpy.blocking import in_blocks
from gradsmith.backends.numpy.builder import Builder, Placed
from gradsmith.backends.numpy.emit_elementwise import has_own_kernel
from gradsmith.backends.numpy.finishing import finished
from gradsmith.symbolic.ir.names import Names, as_given
from gradsmith.symbolic.ir.node import Node


def emit(
    inputs: Mapping[str, Node],
    outputs: Sequence[tuple[str, Node]],
    taken: Sequence[str],
    module: Module | None = None,
) -> Routine:
    """See `Backend.emit`. Another back end passes the `module` that holds its kernels."""
    module = module or Module([*inputs, *taken])
    sizes, checks = bind_sizes(inputs, module)
    nodes = in_blocks(with_expansions([node for _, node in outputs], has_own_kernel))
    named = [*zip([name for name, _ in outputs], nodes, strict=True), *inputs.items()]
    b = Builder(module, sizes, nodes, Names(nodes, as_given(named)))
    b.placed = {node: _argument(b, name, node) for name, node in inputs.items()}
    b.main.ends = [b.owned(x) if x.shape else b.strong(x.value) for x in b.run(nodes)]
    body, results = finished(b, [name for name, _ in outputs])
    return module.routine(checks + body, results)


def _argument(b: Builder, name: str, node: Node) -> Placed:
    shape, dtype = node.tensor_type
    value = b.value(dtype, shape, name=name, note=b.names[node])
    if shape:
        return b.place(value, shape)
    # The caller may pass a Python number or a 0-d array.
    return Placed.of(b.shared(f"{b.module.dtype(dtype)}({value})", dtype), ())
