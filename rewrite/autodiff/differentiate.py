"""One order of differentiation: stabilise, decompose, sweep, and apply the VJP rules."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import gradsmith.rewrite.rules  # noqa: F401  (declares the built-in rules)
from gradsmith.rewrite.autodiff.draw_gradients import refuse_gradients_of_draws
from gradsmith.rewrite.autodiff.roles import roles_in_sweep
from gradsmith.rewrite.autodiff.sweep import Cotangent, apply_vjp_rules, sweep
from gradsmith.rewrite.decompose import with_vjp_rules
from gradsmith.rewrite.loops.tape_sums import expand_tape_sums
from gradsmith.rewrite.loops.tapes import narrow_tapes_to_differentiate
from gradsmith.rewrite.passes.indices import erase_picks
from gradsmith.rewrite.passes.pass_list import shrink
from gradsmith.rewrite.session import current_session
from gradsmith.rewrite.stabilise.fixed_elements import erase_guards, guard_fixed_elements
from gradsmith.rewrite.stabilise.log_weights import take_weights_out
from gradsmith.rewrite.stabilise.matrix_functions import with_matrix_functions
from gradsmith.rewrite.stabilise.stable_forms import stabilise
from gradsmith.symbolic.ir.dims import definers_in
from gradsmith.symbolic.ir.graph import substitute, topological_order, transform
from gradsmith.symbolic.ir.leaves import new_variable, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import INT
from gradsmith.symbolic.ops.elementwise import accumulate, conjugate
from gradsmith.symbolic.ops.shape import boundary


def conjugated_node(node: Node) -> Node:
    """Rules take plain transposes; users get the direction of steepest ascent."""
    return conjugate.node(node) if node.type.dtype.kind == "c" else node


def backpropagate(
    targets: Sequence[Node],
    seeds: Sequence[Node],
    sources: Sequence[Node],
    *,
    stops: Sequence[Node] = (),
    also: Sequence[Node] = (),
    masked_seeds: bool = False,
    linear: bool = False,
) -> tuple[list[Node], list[Node | None]]:
    """The stabilised (*targets, *also), and the cotangent of each source or None.

    No gradient passes `stops`. `masked_seeds` says that zeros in the seeds discard their targets,
    and `linear` that the targets are a backward pass and the sources its seeds.
    """
    again = functools.partial(
        backpropagate,
        targets,
        seeds,
        sources,
        stops=stops,
        also=also,
        masked_seeds=masked_seeds,
        linear=linear,
    )
    current_session().note_differentiation(targets, again)
    # A source or seed whose size is rewritten becomes another node, so those sizes are hidden.
    sizes = definers_in(tuple(node.type for node in (*seeds, *sources)))
    if not sizes:
        return _backpropagate(targets, seeds, sources, stops, also, masked_seeds, linear)
    hidden = {size: new_variable("size", INT) for size in sizes}
    shown = {new: old for old, new in hidden.items()}
    targets, seeds, sources, stops, also = (
        substitute(nodes, hidden) for nodes in (targets, seeds, sources, stops, also)
    )
    values, found = _backpropagate(targets, seeds, sources, stops, also, masked_seeds, linear)
    return substitute(values, shown), [g and substitute([g], shown)[0] for g in found]


def _backpropagate(
    targets: Sequence[Node],
    seeds: Sequence[Node],
    sources: Sequence[Node],
    stops: Sequence[Node],
    also: Sequence[Node],
    masked_seeds: bool,
    linear: bool,
) -> tuple[list[Node], list[Node | None]]:
    with current_session() as session, session.stage("differentiate"):
        stopped = {node.identity for node in stops}
        named = {node.identity: i for i, node in enumerate([*sources, *stops])}

        def fence(node: Node) -> Node:
            """No rule matches across a boundary, so the tensor behind it survives rewriting."""
            key = node.identity
            if key not in named or (node.op is variable and key not in stopped):
                return node
            return boundary.node(node, number=named[key], stops=key in stopped)

        def is_source(node: Node) -> bool:
            if node.op is boundary:
                return not node.attrs.stops
            return node.op is variable and node in named and node not in stopped

        fenced = transform([*targets, *also], fence)
        recognised = session.run_pass("matrix-function recognition", with_matrix_functions, fenced)
        values = stabilise(recognised)
        if session.optimises:
            values = session.run_pass("mixture weighting", take_weights_out, values, is_source)
        if not linear:  # or else the forward pass's tapes get no cotangents
            values = session.run_pass("tape narrowing", narrow_tapes_to_differentiate, values)
        values = with_vjp_rules(values)
        refuse_gradients_of_draws(values[: len(seeds)], is_source)
        given = [Cotangent(conjugated_node(seed), masked_seeds) for seed in seeds]
        values = shrink(values, functools.partial(roles_in_sweep, seeds=given, is_source=is_source))
        plain = values
        if session.optimises:
            values = session.run_pass(
                "fixed-element guarding", guard_fixed_elements, plain, is_source
            )
        is_guarded = values != plain
        stand_ins = [
            (named[node] if node.op is variable else node.attrs.number, node)
            for node in filter(is_source, topological_order(values))
        ]
        found = sweep(zip(values, given, strict=False), [node for _, node in stand_ins])
        totals: dict[int, Node] = {}
        for (number, _), cotangent in zip(stand_ins, found, strict=True):
            if cotangent is not None:
                term = conjugated_node(cotangent.node)
                totals[number] = accumulate.node(totals[number], term) if number in totals else term
        results = apply_vjp_rules([*values, *totals.values()])
        results = session.run_pass("tape-sum expansion", expand_tape_sums, results)
        results = erase_picks(erase_guards(results) if is_guarded else results)
        results = transform(results, lambda x: x.operands[0] if x.op is boundary else x)
        totals = dict(zip(totals, results[len(values) :], strict=True))
        return results[: len(values)], [totals.get(named[node.identity]) for node in sources]
