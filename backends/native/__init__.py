"""The native back end: fused kernels compiled by LLVM, with NumPy for all that they cannot compute.

complex_parts, expanding   rewrite ops in terms of those that kernels have
fusing       cuts a graph into kernels, and leaves the rest to the NumPy back end
planning/    chooses what is stored, what shares a pass over memory, and the order of loops
loops/       builds each kernel in the loop IR of `ir`, and renders that as Python
routines/    builds small factorisations, sorts and searches in the same IR
functions/   defines elementwise ops by the few that a processor has
llvm/        renders the loop IR as LLVM IR
library      writes both renderings into the generated module, with a copy of `runtime/`
"""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence

from gradsmith.backends.common.module import Module
from gradsmith.backends.common.routine import Routine
from gradsmith.backends.native.complex_parts import in_parts
from gradsmith.backends.native.costs import cost
from gradsmith.backends.native.expanding import expanded
from gradsmith.backends.numpy import emitter
from gradsmith.symbolic.ir.names import Names, as_given
from gradsmith.symbolic.ir.node import Node

__all__ = ["cost", "emit"]


def emit(
    inputs: Mapping[str, Node], outputs: Sequence[tuple[str, Node]], taken: Sequence[str]
) -> Routine:
    # Not on import, since explain() reads the costs where llvmlite is missing too.
    if importlib.util.find_spec("llvmlite") is None:
        raise ModuleNotFoundError(
            'backend="native" needs llvmlite; in a clone, run: pip install ".[native]"',
            name="llvmlite",
        )
    from gradsmith.backends.native.fusing import Fuser  # imports llvmlite

    module = Module([*inputs, *taken])
    nodes = expanded(in_parts([node for _, node in outputs]))
    given = [*zip([name for name, _ in outputs], nodes, strict=True), *inputs.items()]
    fuser = Fuser(module)
    fused = fuser.fuse(nodes, Names(nodes, as_given(given)))
    fuser.library.finish()
    if left := +fuser.left:
        listed = ", ".join(f"{count} {name}" for name, count in left.items())
        module.notes.append(f"Run by NumPy, SciPy or Python between the kernels: {listed}.")
    named = [(name, node) for (name, _), node in zip(outputs, fused, strict=True)]
    return emitter.emit(inputs, named, taken, module=module)
