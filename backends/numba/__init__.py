"""The Numba back end: fused native kernels, with NumPy for all that they cannot compute.

fusing      cuts a graph into kernels, and leaves the rest to the NumPy back end
storing     chooses the values that go to memory; `terms` writes the others into their users
steps       orders the stored values, and groups those that can share a pass over the rows
nests       merges a group's loops, and chooses their order, the tiles and the chunks
*_writer    write the source, through `source`
runtime/    is copied into the generated module
"""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence

from gradsmith.backends.common.module import Module
from gradsmith.backends.common.routine import Routine
from gradsmith.backends.numba.costs import cost
from gradsmith.backends.numba.expanding import expanded
from gradsmith.backends.numpy import emitter
from gradsmith.symbolic.ir.node import Node

__all__ = ["cost", "emit"]


def emit(
    inputs: Mapping[str, Node], outputs: Sequence[tuple[str, Node]], taken: Sequence[str]
) -> Routine:
    # Not on import, since explain() reads the costs where Numba is missing too.
    if importlib.util.find_spec("numba") is None:
        raise ModuleNotFoundError(
            'backend="numba" needs Numba; in a clone of gradsmith, run: pip install ".[numba]"',
            name="numba",
        )
    from gradsmith.backends.numba.fusing import Fuser  # imports Numba, so only after the check

    module = Module([*inputs, *taken])
    hints = {node: name for name, node in [*outputs, *inputs.items()]}
    fuser = Fuser(module, hints)
    fused = fuser.fuse(expanded([node for _, node in outputs]))
    if left := +fuser.left:
        listed = ", ".join(f"{count} {name}" for name, count in left.items())
        module.notes.append(f"Run by NumPy, SciPy or Python between the kernels: {listed}.")
    named = [(name, node) for (name, _), node in zip(outputs, fused, strict=True)]
    return emitter.emit(inputs, named, taken, module=module)
