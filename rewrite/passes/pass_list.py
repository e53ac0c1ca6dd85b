"""Every graph pass that runs outside the e-graph, by name and in order."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradsmith.rewrite.folding import fold
from gradsmith.rewrite.loops.code_motion import hoist
from gradsmith.rewrite.loops.dead_code import prune
from gradsmith.rewrite.loops.in_place_sums import add_in_place
from gradsmith.rewrite.loops.loop_fusion import merge_twins
from gradsmith.rewrite.loops.outer_products import multiply_after_loops
from gradsmith.rewrite.loops.tapes import narrow_tapes
from gradsmith.rewrite.passes.erasure import erase
from gradsmith.rewrite.session import current_session
from gradsmith.symbolic.ir.graph import bodies_of, topological_order, transform
from gradsmith.symbolic.ir.node import Node

NodeCost = Callable[[Node], float]
PassFunction = Callable[[Sequence[Node], NodeCost], list[Node]]


class Phase(enum.Enum):
    """Where in lowering a pass runs."""

    BEFORE_STABILISING = enum.auto()
    AFTER_STABILISING = enum.auto()  # the modelled cost "as written" is taken after these
    BEFORE_SATURATION = enum.auto()
    AFTER_EXTRACTION = enum.auto()


class Pass(NamedTuple):
    name: str
    phase: Phase
    run: PassFunction
    needs_bodies: bool = False  # it has nothing to do in a graph without branches and loops
    optional: bool = False  # optimize="none" leaves it out; true of any that regroups arithmetic


def _ignoring_cost(run: Callable[[Sequence[Node]], list[Node]]) -> PassFunction:
    return lambda outputs, cost: run(outputs)


def _fold_constants(outputs: Sequence[Node], cost: NodeCost) -> list[Node]:
    return transform(outputs, fold)


def _dead_code_elimination(phase: Phase, *, optional: bool = False) -> Pass:
    run = _ignoring_cost(prune)
    return Pass("dead-code elimination", phase, run, needs_bodies=True, optional=optional)


PASSES = [
    Pass("annotation erasure", Phase.BEFORE_STABILISING, _ignoring_cost(erase)),
    Pass("loop fusion", Phase.AFTER_STABILISING, _ignoring_cost(merge_twins), needs_bodies=True),
    Pass("rematerialisation", Phase.AFTER_STABILISING, narrow_tapes, needs_bodies=True),
    _dead_code_elimination(Phase.AFTER_STABILISING),
    Pass("in-place accumulation", Phase.AFTER_STABILISING, _ignoring_cost(add_in_place)),
    Pass(
        "loop-invariant code motion",
        Phase.BEFORE_SATURATION,
        _ignoring_cost(hoist),
        needs_bodies=True,
        optional=True,
    ),
    Pass(
        "outer-product sinking",
        Phase.BEFORE_SATURATION,
        _ignoring_cost(multiply_after_loops),
        needs_bodies=True,
        optional=True,
    ),
    _dead_code_elimination(Phase.BEFORE_SATURATION, optional=True),
    _dead_code_elimination(Phase.AFTER_EXTRACTION),
    Pass("constant folding", Phase.AFTER_EXTRACTION, _fold_constants),
]


def run_passes(phase: Phase, outputs: list[Node], cost: NodeCost) -> list[Node]:
    """`outputs` after the passes of one phase, each of which the session records."""
    session = current_session()
    has_bodies = any(map(bodies_of, topological_order(outputs)))
    for listed in PASSES:
        is_wanted = session.optimises or not listed.optional
        if listed.phase is phase and is_wanted and (has_bodies or not listed.needs_bodies):
            outputs = session.run_pass(listed.name, listed.run, outputs, cost)
    return outputs
