"""From a builder's steps to the lines of one function: plan memory, print, borrow a workspace."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from gradsmith.backends.common.module import Module
from gradsmith.backends.common.routine import Line
from gradsmith.backends.numpy.builder import Builder
from gradsmith.backends.numpy.memory_plan import plan, prune
from gradsmith.backends.numpy.printer import Printer, SlotView
from gradsmith.backends.numpy.runtime import aligned_bytes
from gradsmith.backends.numpy.steps import Value


def finished(b: Builder, names: Sequence[str]) -> tuple[list[Line], list[str]]:
    """The function's body, and the variables, named like `names`, that hold its results."""
    module = b.module
    needed: set[Value] = set()
    prune(b.main, needed)
    prune(b.setup, needed)
    workspace = plan(b.main)

    printer = Printer(module, b.values, [b.setup, b.main])
    setup, _ = printer.block(b.setup, "CONSTANT")
    constants = set(printer.large)
    body, results = printer.block(b.main, "t", names)
    body = printer.with_early_frees(body)
    if setup:
        used = {name for line in body for name in re.findall(r"\w+", line.text)}
        module.definitions += [line.text for line in setup]
        if constants - used:
            module.definitions.append(f"del {', '.join(sorted(constants - used))}")
    if printer.views:
        body = _with_workspace(module, body, workspace.sizes, printer.views)
    return body, results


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
