"""Every graph pass that runs outside the e-graph, by name and in order."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple

from gradsmith.rewrite.folding import erase, fold_constants
from gradsmith.rewrite.loops.checkpoint import checkpoint_long_loops
from gradsmith.rewrite.loops.code_motion import hoist
from gradsmith.rewrite.loops.counters import fold_counters
from gradsmith.rewrite.loops.dead_code import prune
from gradsmith.rewrite.loops.factorisations import lift_factorisations
from gradsmith.rewrite.loops.in_place_sums import add_in_place
from gradsmith.rewrite.loops.layout import lay_out_swept_arrays
from gradsmith.rewrite.loops.loop_fusion import merge_twins
from gradsmith.rewrite.loops.outer_products import multiply_after_loops
from gradsmith.rewrite.loops.row_sums import sum_after_loops
from gradsmith.rewrite.loops.scalars import split_small_arrays
from gradsmith.rewrite.loops.tapes import narrow_tapes
from gradsmith.rewrite.loops.vectorise import vectorise_loops
from gradsmith.rewrite.passes.gathers import gather_early
from gradsmith.rewrite.passes.guard_elimination import drop_needless_guards
from gradsmith.rewrite.passes.indices import erase_markers, fold_indices
from gradsmith.rewrite.passes.native_forms import inline_solvers
from gradsmith.rewrite.passes.packing import Roles, pack_like_ops
from gradsmith.rewrite.passes.repeats import roll_repeats
from gradsmith.rewrite.passes.scatters import scatter_extremes
from gradsmith.rewrite.session import current_session
from gradsmith.symbolic.ir.graph import bodies_of, topological_order
from gradsmith.symbolic.ir.node import Node

NodeCost = Callable[[Node], float]


class Phase(enum.Enum):
    """Where in lowering a pass runs."""

    BEFORE_STABILISING = enum.auto()
    SHRINKING = enum.auto()  # these keep derivatives, and run before each sweep too
    AFTER_STABILISING = enum.auto()  # the modelled cost "as written" is taken after these
    BEFORE_SATURATION = enum.auto()
    AFTER_EXTRACTION = enum.auto()


class Pass(NamedTuple):
    name: str
    run: Callable[..., list[Node]]  # from a graph's outputs to new ones
    needs_bodies: bool = False  # it has nothing to do in a graph without branches and loops
    optional: bool = False  # optimize="none" leaves it out; true of any that regroups arithmetic
    takes_cost: bool = False  # `run` also takes the back end's cost of a node
    takes_roles: bool = False  # `run` also takes what tells the nodes' roles in the coming sweep


_MOST_ROUNDS = 3
_DEAD_CODE = Pass("dead-code elimination", prune, needs_bodies=True)
PASSES = {
    Phase.BEFORE_STABILISING: [Pass("annotation erasure", erase)],
    Phase.SHRINKING: [
        Pass("counter folding", fold_counters, needs_bodies=True, optional=True),
        Pass("loop vectorisation", vectorise_loops, needs_bodies=True, optional=True),
        Pass("early gathering", gather_early, optional=True),
        Pass("index folding", fold_indices, optional=True),
        Pass("packing", pack_like_ops, optional=True, takes_roles=True),
        Pass("loop rerolling", roll_repeats, optional=True),
    ],
    Phase.AFTER_STABILISING: [
        Pass("marker erasure", erase_markers, optional=True),
        Pass("extremum scattering", scatter_extremes, optional=True),
        Pass("loop fusion", merge_twins, needs_bodies=True),
        Pass("rematerialisation", narrow_tapes, needs_bodies=True, takes_cost=True),
        _DEAD_CODE,
        Pass("in-place accumulation", add_in_place),
    ],
    Phase.BEFORE_SATURATION: [
        Pass("solver inlining", inline_solvers, needs_bodies=True),
        Pass("factorisation lifting", lift_factorisations, needs_bodies=True),
        Pass("loop-invariant code motion", hoist, needs_bodies=True, optional=True),
        Pass("outer-product sinking", multiply_after_loops, needs_bodies=True, optional=True),
        Pass("sum sinking", sum_after_loops, needs_bodies=True, optional=True, takes_cost=True),
        _DEAD_CODE._replace(optional=True),
        Pass("guard elimination", drop_needless_guards, optional=True),
    ],
    Phase.AFTER_EXTRACTION: [
        _DEAD_CODE,
        Pass("array layout", lay_out_swept_arrays, needs_bodies=True, optional=True),
        Pass(
            "scalar replacement",
            split_small_arrays,
            needs_bodies=True,
            optional=True,
            takes_cost=True,
        ),
        Pass("checkpointing", checkpoint_long_loops, needs_bodies=True, optional=True),
        Pass("constant folding", fold_constants),
    ],
}


def run_passes(
    phase: Phase, outputs: list[Node], cost: NodeCost | None = None, roles_in: Roles | None = None
) -> list[Node]:
    """`outputs` after the passes of one phase, each of which the session records."""
    session = current_session()
    has_bodies = any(map(bodies_of, topological_order(outputs)))
    for listed in PASSES[phase]:
        if (session.optimises or not listed.optional) and (has_bodies or not listed.needs_bodies):
            more = [cost] if listed.takes_cost else [roles_in] if listed.takes_roles else []
            outputs = session.run_pass(listed.name, listed.run, outputs, *more)
    return outputs


def shrink(outputs: list[Node], roles_in: Roles | None = None) -> list[Node]:
    """The shrinking passes, again while one may have made work for another. It leaves `pick`s."""
    for _ in range(_MOST_ROUNDS):
        before, outputs = outputs, run_passes(Phase.SHRINKING, outputs, roles_in=roles_in)
        if outputs == before:
            break
    return outputs
