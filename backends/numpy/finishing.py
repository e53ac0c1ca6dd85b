"""From a builder's steps to the lines of one function: plan memory, print, borrow a workspace."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gradsmith.backends.common.comments import commented
from gradsmith.backends.common.module import Module
from gradsmith.backends.common.routine import Line
from gradsmith.backends.numpy.builder import Builder
from gradsmith.backends.numpy.memory_plan import plan, prune
from gradsmith.backends.numpy.printer import Printer, SlotView
from gradsmith.backends.numpy.runtime import aligned_bytes
from gradsmith.backends.numpy.steps import Value


def finished(
    b: Builder, names: Sequence[str], parameters: Sequence[Value] = ()
) -> tuple[list[Line], list[str]]:
    """The function's body, and the variables, named like `names`, that hold its results.

    It also names the `parameters`.
    """
    module = b.module
    needed: set[Value] = set()
    prune(b.main, needed)
    prune(b.setup, needed)
    workspace = plan(b.main)

    lent = module.once("workspace", lambda: module.fresh("workspace"))
    # Locals avoid the globals that exist by now, so those that the body will use must come first.
    borrow = module.fresh("borrow_workspace") if workspace.sizes else ""
    idle = module.fresh("IDLE_WORKSPACES") if workspace.sizes else ""
    printer = Printer(module, b.values, [b.setup, b.main], lent)
    setup, _ = printer.block(b.setup)
    constants = set(printer.large)
    body, results = printer.block(b.main, names, parameters)
    body = printer.with_early_frees(body)
    if setup:
        used = {name for line in body for name in re.findall(r"\w+", line.text)}
        module.definitions += [line.text for line in setup]
        if constants - used:
            module.definitions.append(f"del {', '.join(sorted(constants - used))}")
    body = commented(body)
    if printer.views:
        _define_workspaces(module, borrow, idle, workspace.sizes, list(printer.views))
        body = [Line(f"{lent} = {borrow}()"), *body, Line(f"{idle}.append({lent})")]
    return body, results


def _define_workspaces(
    module: Module, borrow: str, idle: str, sizes: Sequence[int], views: Sequence[SlotView]
) -> None:
    """A function that gives a workspace that no other running call has."""
    allocate = module.helper(aligned_bytes)
    arrays = [
        f"{module.np}.ndarray({shape}, {module.dtype(dtype)}, slots[{slot}])"
        for slot, dtype, shape in views
    ]
    lines = [
        f"def {borrow}():",
        '    """Memory for temporaries. Arrays that are never alive together share a slot."""',
        "    try:",
        f"        return {idle}.pop()",
        f"    except {module.builtin('IndexError')}:",
        f"        slots = [{allocate}(size) for size in {list(sizes)}]",
        "    return (",
        *[f"        {array}," for array in arrays],
        "    )",
    ]
    module.definitions += ["\n".join(lines), f"{idle} = []"]
