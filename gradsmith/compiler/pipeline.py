"""One compilation, stage by stage."""

from __future__ import annotations

import builtins
from collections.abc import Callable

from gradsmith.backends.common.routine import Backend, Routine, backend_named
from gradsmith.compiler import progress
from gradsmith.compiler.cache import Variant
from gradsmith.compiler.debug_nans import watch_for_nans
from gradsmith.compiler.entry import make_entry
from gradsmith.compiler.interrupts import finishing_imports
from gradsmith.compiler.loading import load
from gradsmith.compiler.naming import Namer, identifier
from gradsmith.compiler.options import DEFAULTS
from gradsmith.compiler.program import Program, TracedCall, require_inputs
from gradsmith.compiler.transformed import Transformed
from gradsmith.symbolic.ir.node import Node


@finishing_imports()
def compile_call(target: Transformed, trace: Callable[[], TracedCall]) -> Variant:
    """The code for one call of `target`. `trace` is `trace_call`, or gives a graph built before."""
    from gradsmith.rewrite.lower import Lowering

    options = target.options
    with options.session() as session, progress.shown(target.name, session.current_stage):
        # Trace, and differentiate. These cannot take turns, since a function may use a gradient
        # and then go on. Each `grad` that the trace meets traces its own function, and has
        # `backpropagate` stabilise that graph and apply the VJP rules to it.
        with session.stage("trace"):
            call = trace()
        require_inputs(call.outputs(), call.inputs.values())
        chosen = options.backend or call.backend
        backend_name = chosen or DEFAULTS.backend
        backend = backend_named(backend_name)

        # Stabilise the whole. Saturate an e-graph with every equal form that the rules give, and
        # extract the one that this back end runs fastest. The graph passes run between these.
        lowering = Lowering(call.outputs(), backend.cost)
        lowering.stabilise()
        egraph = lowering.saturate()
        lowering.extract(egraph)

        # Emit that graph as lines of Python.
        with session.stage("emit"):
            name, routine = _emit(target, call, lowering.outputs, backend)
    program = Program(name, call, session, lowering, routine, backend_name)
    if options.debug_nans:
        watch_for_nans(program)

    # Load the lines as a function, behind an entry that tests whether it suits a later call.
    code = load(program)
    return Variant(program, code, make_entry(call, code), follows_default=chosen is None)


def _emit(
    target: Transformed, call: TracedCall, outputs: list[Node], backend: Backend
) -> tuple[str, Routine]:
    """The function's name, and its code, whose results line up with `call.outputs()`."""
    inputs = list(call.inputs)
    namer = Namer([*inputs, *call.parameters])
    shadows_builtin = hasattr(builtins, identifier(target.name))
    name = namer.fresh(f"{target.name}_" if shadows_builtin else target.name)
    taken = sorted(namer.taken - set(inputs))
    results = zip(target.result_names(call), call.leaves, strict=True)
    labels = ["checked"] if call.effects else []
    labels += [label for label, leaf in results if isinstance(leaf, Node)]
    labels += [f"new_{inputs[i]}" for i in call.written]
    labels += ["stored"] * len(call.stored)
    named = list(zip(map(namer.fresh, labels), outputs, strict=True))
    return name, backend.emit(call.inputs, named, taken)
