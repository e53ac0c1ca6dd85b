"""From a lowered graph to NumPy source: choose steps, plan memory, print."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from gradsmith.backends.common.expansion import with_expansions
from gradsmith.backends.common.module import Module
from gradsmith.backends.common.routine import Line, Routine
from gradsmith.backends.common.sizes import bind_sizes
from gradsmith.backends.numpy import emit_control, emit_indexing, emit_products  # noqa: F401  (handlers)
from gradsmith.backends.numpy.blocking import in_blocks
from gradsmith.backends.numpy.builder import Builder, Placed
from gradsmith.backends.numpy.emit_elementwise import has_own_kernel
from gradsmith.backends.numpy.memory_plan import plan, prune
from gradsmith.backends.numpy.printer import Printer, SlotView
from gradsmith.backends.numpy.runtime import aligned_bytes
from gradsmith.backends.numpy.steps import Value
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
    b = Builder(module, sizes, nodes)
    b.placed = {node: _argument(b, name, node) for name, node in inputs.items()}
    b.main.ends = [b.owned(x) if x.shape else b.strong(x.value) for x in b.run(nodes)]
    needed: set[Value] = set()
    prune(b.main, needed)
    prune(b.setup, needed)
    workspace = plan(b.main)

    printer = Printer(module, b.values, [b.setup, b.main])
    setup, _ = printer.block(b.setup, "CONSTANT")
    constants = set(printer.large)
    body, results = printer.block(b.main, "t", [name for name, _ in outputs])
    body = printer.with_early_frees(body)
    if setup:
        used = {name for line in body for name in re.findall(r"\w+", line.text)}
        module.definitions += [line.text for line in setup]
        if constants - used:
            module.definitions.append(f"del {', '.join(sorted(constants - used))}")
    if printer.views:
        body = _with_workspace(module, body, workspace.sizes, printer.views)
    return module.routine(checks + body, results)


def _argument(b: Builder, name: str, node: Node) -> Placed:
    shape, dtype = node.tensor_type
    value = b.value(dtype, shape, name=name)
    if shape:
        return b.place(value, shape)
    # The caller may pass a Python number or a 0-d array.
    return Placed.of(b.shared(f"{b.module.dtype(dtype)}({value})", dtype), ())


def _with_workspace(
    module: Module, body: list[Line], sizes: Sequence[int], views: Mapping[SlotView, Value]
) -> list[Line]:
    """The body, borrowing a workspace that no other running call has."""
    make, idle = module.fresh("new_workspace"), module.fresh("IDLE_WORKSPACES")
    held, slots = module.fresh("workspace"), module.fresh("slots")
    allocate = module.helper(aligned_bytes)
    lines = [
        f"def {make}():",
        '    """Memory for temporaries. Arrays that are never alive together share a slot."""',
        f"    {slots} = [{allocate}(size) for size in {list(sizes)}]",
        "    return (",
    ]
    for (slot, _, shape), value in views.items():
        dtype = module.dtype(value.dtype)
        lines.append(
            f"        {module.np}.ndarray({shape}, {dtype}, {slots}[{slot}]),  # {value.name}"
        )
    module.definitions += ["\n".join([*lines, "    )"]), f"{idle} = []"]
    names = ", ".join(str(value.name) for value in views.values()) + (
        "," if len(views) == 1 else ""
    )
    borrow = [
        "try:",
        f"    {held} = {idle}.pop()",
        f"except {module.builtin('IndexError')}:",
        f"    {held} = {make}()",
        f"{names} = {held}",
    ]
    return [*map(Line, borrow), *body, Line(f"{idle}.append({held})")]
