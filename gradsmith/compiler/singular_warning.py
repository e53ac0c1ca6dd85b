"""What a saved module has in place of the recheck: the same count of hits, and a warning."""

from __future__ import annotations

import dataclasses
import textwrap

from gradsmith.backends.common.routine import Line
from gradsmith.compiler.program import Program
from gradsmith.compiler.rechecking import moved_inputs
from gradsmith.rewrite.recheck.hidden_zeros import LASTING

# `$` stands for the program's prefix.
_WARNING = f"""\
def $warn_if_singular(inputs, moved, hits):
    import contextlib, sys, warnings
    import numpy as np

    # Hits that stay when the point moves, as on a distance matrix's diagonal, do no harm.
    if moved and hits < {LASTING}:
        for i in moved:
            x, rng = inputs[i], np.random.default_rng(i)
            steps = np.finfo(x.dtype).eps ** (1 / 3) * (1 + rng.random(x.shape))
            inputs[i] = x + np.asarray(steps, x.dtype) * (abs(x) + (x == 0))
        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # it may leave the domain
            if $compute(*inputs)[-1] == hits:
                return
    warnings.warn(
        "this derivative may be wrong: the point is on a guard or on kinks that may cancel, and a "
        "saved module cannot recheck it; move off the point, call the compiled function, or save "
        'it with recheck="never"',
        getattr(sys.modules.get("gradsmith"), "AccuracyWarning", UserWarning),
        stacklevel=3,
    )"""


def with_singular_warning(program: Program) -> Program:
    """The program, whose last result counts hits, with a warning in place of that result."""
    routine, prefix = program.routine, program.prefix
    inputs, results = ", ".join(program.call.inputs), ", ".join(routine.results)
    hits, moved = routine.results[-1], moved_inputs(program.call)
    steps = "\n".join([*(line.text for line in routine.body), f"return {results}"])
    compute = f"def {prefix}compute({inputs}):\n{textwrap.indent(steps, '    ')}"
    lines = [
        f"{results} = {prefix}compute({inputs})",
        f"if {hits} > 0:",
        f"    {prefix}warn_if_singular([{inputs}], {moved}, {hits})",
    ]
    routine = dataclasses.replace(
        routine,
        definitions=[compute, _WARNING.replace("$", prefix), *routine.definitions],
        body=list(map(Line, lines)),
        results=routine.results[:-1],
    )
    return dataclasses.replace(program, routine=routine)
