"""One compilation, stage by stage."""

from __future__ import annotations

import builtins
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gradsmith.backends.common.routine import backend_named
from gradsmith.compiler import progress, rechecking
from gradsmith.compiler.cache import SHARED, Variant
from gradsmith.compiler.debug_nans import watching_for_nans
from gradsmith.compiler.entry import make_entry
from gradsmith.compiler.interrupts import finishing_imports
from gradsmith.compiler.loading import load
from gradsmith.compiler.naming import Namer, identifier
from gradsmith.compiler.options import DEFAULTS, NATIVE, Options
from gradsmith.compiler.program import Program, TracedCall, require_inputs
from gradsmith.compiler.transformed import Transformed
from gradsmith.rewrite.session import current_session
from gradsmith.symbolic.errors import user_frame
from gradsmith.symbolic.ir.graph import all_nodes
from gradsmith.symbolic.ir.names import Names
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import Notes

if TYPE_CHECKING:
    from gradsmith.rewrite.lower import Lowering


@finishing_imports()
def compile_call(target: Transformed, trace: Callable[[], TracedCall]) -> Variant:
    """The code for one call of `target`. `trace` is `trace_call`, or gives a graph built before."""
    from gradsmith.rewrite.recheck.sites import hit_count

    options = target.options
    with options.session() as session, progress.shown(target.name, session.current_stage):
        # Trace, and differentiate. These cannot take turns, since a function may use a gradient
        # and then go on. Each `grad` that the trace meets traces its own function, and has
        # `backpropagate` stabilise that graph and apply the VJP rules to it.
        with session.stage("trace"), Notes(user_frame()) as notes:
            call = trace()
            Names(call.outputs()).keep_through_lowering()
        notes = notes.only(all_nodes(call.outputs()))
        require_inputs(call.outputs(), call.inputs.values())
        chosen = {"backend": options.backend or call.backend, "recheck": "never"}
        if rechecking.has_derivatives(call):
            chosen["recheck"] = options.recheck or call.recheck
        defaults = {name: getattr(DEFAULTS, name) for name, x in chosen.items() if x is None}
        backend, recheck = (x or defaults[name] for name, x in chosen.items())
        traced, names = session.copy(), _Names.of(target, call)

        # The code also counts the elements at which a finite derivative may be wrong, and tests
        # that the derivatives are finite. Kernels do that at less cost than Python.
        hits = hit_count(call.outputs()) if recheck != "never" else None
        tested = rechecking.tested_positions(call) if recheck == "auto" else []
        fused = [i for i in tested if backend == NATIVE and rechecking.fits_kernels(call, i)]
        with notes.only(notes.of) as lowered:
            program = _emit(names, call, _lower(call, backend, hits), backend, fused)
        if not hits:
            notes = lowered.only(all_nodes(program.lowering.outputs) if fused else ())
        del lowered

    @functools.cache
    @finishing_imports()
    def without_recheck() -> Program:
        if not (hits or fused):
            return _watched(options, program)
        with SHARED.turn(), traced if hits else session, notes.only(notes.of):
            lowering = _lower(call, backend) if hits else program.lowering
            return _watched(options, _emit(names, call, lowering, backend))

    # Load the lines as a function, behind an entry that tests whether it suits a later call.
    if recheck == "never" or (recheck == "auto" and not (hits or tested)):
        code = load(without_recheck())
    else:
        rechecker = rechecking.Rechecker(call, recheck)
        running = rechecking.with_recheck(program, rechecker, [i for i in tested if i not in fused])
        code = load(_watched(options, running, is_rechecked=True))
        rechecker.code = weakref.ref(code)
    return Variant(program, code, make_entry(call, code), defaults, without_recheck)


def _lower(call: TracedCall, backend: str, hits: Node | None = None) -> Lowering:
    from gradsmith.rewrite.lower import Lowering

    # Stabilise the whole. Saturate an e-graph with every equal form that the rules give, and
    # extract the one that this back end runs fastest. The graph passes run between these.
    lowering = Lowering(call.outputs() + ([hits] if hits else []), backend_named(backend).cost)
    lowering.stabilise()
    egraph = lowering.saturate()
    lowering.extract(egraph)
    return lowering


class _Names(NamedTuple):
    function: str
    results: list[str]  # one for each of `call.outputs()`, and then one for the number of hits
    taken: list[str]  # all that the code must leave alone, but for the inputs

    @classmethod
    def of(cls, target: Transformed, call: TracedCall) -> _Names:
        inputs = list(call.inputs)
        namer = Namer([*inputs, *call.parameters])
        shadows_builtin = hasattr(builtins, identifier(target.name))
        name = namer.fresh(f"{target.name}_" if shadows_builtin else target.name)
        taken = sorted(namer.taken - set(inputs))
        results = zip(target.result_names(call), call.leaves, strict=True)
        labels = ["checked"] if call.effects else []
        renamed = {f"grad_{x.attrs.name}": f"grad_{name}" for name, x in call.inputs.items()}
        labels += [renamed.get(label, label) for label, leaf in results if isinstance(leaf, Node)]
        labels += [f"new_{inputs[i]}" for i in call.written]
        labels += ["stored"] * len(call.stored)
        return cls(name, list(map(namer.fresh, [*labels, "hits"])), taken)


def _emit(
    names: _Names, call: TracedCall, lowering: Lowering, backend: str, fused: Sequence[int] = ()
) -> Program:
    """The lowered graph as lines of Python, which test the outputs at `fused` for being finite."""
    session, outputs, count = current_session(), lowering.outputs, len(call.outputs())
    if fused:
        alarm = rechecking.with_finite_tests(outputs[count:], [outputs[i] for i in fused])
        outputs = [*outputs[:count], alarm]
    with session.stage("emit"):
        named = list(zip(names.results, outputs, strict=False))
        routine = backend_named(backend).emit(call.inputs, named, names.taken)
    return Program(names.function, call, session, lowering, routine, backend)


def _watched(options: Options, program: Program, *, is_rechecked: bool = False) -> Program:
    return watching_for_nans(program, is_rechecked) if options.debug_nans else program
