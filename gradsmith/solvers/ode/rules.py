"""The derivatives of an ODE's solution. Each is a solve with error control of its own.

The three ops' VJPs are made of the same three ops, so every order follows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.rewrite.autodiff.forward_mode import Derivative
from gradsmith.rewrite.batching.batch_graph import stacked
from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.rule import Cotangents, Maybe, decomposition, vjp_rule
from gradsmith.rewrite.rules.examples import tried_on
from gradsmith.solvers.body_derivatives import applied
from gradsmith.solvers.ode import ops, variational
from gradsmith.solvers.ode.ops import OWN_OPERANDS, Problem
from gradsmith.solvers.ode.switches import found_pieces, moving_switches, piece_by_piece
from gradsmith.solvers.ode.variational import along_times
from gradsmith.solvers.real_vectors import unflattened
from gradsmith.symbolic.ir.dims import definers_in, is_static
from gradsmith.symbolic.ir.graph import Body, substitute
from gradsmith.symbolic.ir.leaves import new_variable, node_of
from gradsmith.symbolic.ir.types import FLOAT
from gradsmith.symbolic.ops.contraction import contract_by
from gradsmith.symbolic.ops.shape import filled, join
from gradsmith.symbolic.tracer.bodies import branch, run_apart
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor

# Forward sensitivities are the quicker up to so many tangents, or so many numbers in all of them.
_FEW_TANGENTS = 3
_FEW_NUMBERS = 1000


def _split(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return unflattened(vector, [x._type for x in like])


def _in_a_rule(results: Sequence[Maybe], operands: Sequence[Tensor]) -> list[Maybe]:
    """A branch or loop takes run-time sizes as operands, which a rule may only name."""
    sizes = definers_in(tuple(x._type for x in operands))
    named = {size: node_of(size.symbol) for size in sizes}
    return [x if x is None else Tensor(substitute([x._node], named)[0]) for x in results]


def _pulled_back(
    problem: Problem,
    times: Tensor,
    states: Tensor,
    g: Tensor,
    wanted: Sequence[bool],
    *,
    smooth: bool = False,
) -> list[Maybe]:
    """The cotangents of the operands of `flow`, whose result is `states`."""
    count = len(problem.closed)
    positions = [i for i in range(count) if wanted[i]]
    moves = not smooth and any(wanted[: count + 2])
    switches = moving_switches(problem.rates, positions) if moves else None
    if switches is None:
        return _through_smooth_rates(problem, times, states, g, wanted)
    pieces = found_pieces(problem, switches, times)
    operands = [*problem.operands, times]
    asked = [i for i in (*positions, count, count + 1, count + OWN_OPERANDS) if wanted[i]]

    def without_jumps() -> list[Maybe]:
        found = _through_smooth_rates(problem, times, states, g, wanted)
        return [found[i] for i in asked]

    def with_jumps() -> list[Maybe]:
        given = [x._node for x in (*operands, *pieces)]
        variables = [new_variable("x", x.type) for x in given]
        with Scope(isolated=True):
            tensors = list(map(Tensor, variables))
            own, (at, *table) = problem.with_operands(tensors)
            solution = piece_by_piece(own, switches, at, *table)._node
        (seed,), found = Derivative([solution], [variables[i] for i in asked], masked=True).pullback
        moved = dict(zip([*variables, seed], [*given, g._node], strict=True))
        return list(map(Tensor, substitute(found, moved)))

    found = dict(zip(asked, branch(pieces[0] > 0, with_jumps, without_jumps), strict=True))
    return [found.get(i) for i in range(len(operands))]


def _through_smooth_rates(
    problem: Problem, times: Tensor, states: Tensor, g: Tensor, wanted: Sequence[bool]
) -> list[Maybe]:
    count, size = len(problem.closed), problem.size
    positions = [i for i in range(count) if wanted[i]]
    parameters = [problem.closed[i] for i in positions]
    of_state = wanted[count] or wanted[count + 1]
    tangents = size * of_state + sum(x._type.size for x in parameters)
    found: dict[int, Tensor] = {}
    if is_static([tangents]) and tangents <= max(_FEW_TANGENTS, _FEW_NUMBERS // size):
        if tangents:
            states, slopes = variational.sensitivities(problem, positions, times, of_state=of_state)
            # An element that does not move, as at the start, may have an infinite cotangent.
            total = contract_by(slopes, "tcn", g, "tn", "c", masks=(True, False))
            parts = _split(total, [problem.state][:of_state] + parameters)
            found = dict(zip([count + 1][:of_state] + positions, parts, strict=True))
    else:
        total = problem.apply(
            ops.adjoint,
            times,
            g,
            variational.magnitudes(parameters),
            adjoint=variational.adjoint_rates(problem.rates, positions),
            wanted=tuple(positions),
        )
        parts = _split(total, [problem.state, *parameters])
        found = dict(zip([count + 1, *positions], parts, strict=True))
    if wanted[count]:  # to start later is to start from further back along the solution
        given = [*problem.closed, problem.start, problem.state]
        (rates,) = applied(problem.rates, given, [problem.state._type])
        found[count] = -np.sum(found[count + 1] * rates)
    if wanted[count + OWN_OPERANDS]:
        slopes = along_times(problem.rates, problem.closed, *_or_start(problem, times, states))
        found[count + OWN_OPERANDS] = np.sum(g * (slopes + _nan_in(states)), axis=1)
    return [found.get(i) for i in range(count + OWN_OPERANDS + 1)]


def _nan_in(x: Tensor) -> Tensor:
    return np.where(np.isnan(x), np.nan, 0.0)


def _or_start(problem: Problem, times: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """The first time and state in place of those that failed, on which a body might raise."""
    is_lost = np.isnan(states[:, 0])
    return np.where(is_lost, problem.start, times), np.where(
        is_lost[:, None], problem.state, states
    )


def _example(x: Tensor) -> tuple[Problem, Tensor]:
    """y' = a t - y**2 for a short while, since the verifier interprets every step."""
    a, t = (new_variable(name, FLOAT) for name in "at")
    y = new_variable("y", FLOAT.with_shape([1]))
    rates = Body.of([a, t, y], [(Tensor(a) * Tensor(t) - Tensor(y) * Tensor(y))._node])
    x = np.cos(x)
    accuracy, step, breaks = map(as_tensor, (np.log([1e-12, 1e-12]), np.float64(2), np.zeros(0)))
    problem = Problem([x[0]], x[1], 1 + x[2:] / 8, accuracy, step, breaks, rates, None, 1)
    return problem, (x[1] + 0.05)[None]


def _solving(x: Tensor) -> Tensor:
    problem, times = _example(x)
    return problem.at(times)


def _pulling(x: Tensor) -> Tensor:
    problem, times = _example(x)
    body = variational.adjoint_rates(problem.rates, [0])
    operands = times, as_tensor(np.ones((1, 1))), as_tensor(np.full(1, 2.0))
    return problem.apply(ops.adjoint, *operands, adjoint=body, wanted=(0,))


def _crossing(x: Tensor) -> Tensor:
    """The event is that the state, less some of the time, has the value that it has at `times`."""
    problem, times = _example(x)
    level = problem.at(times)[0, 0] - 4 * times[0]
    rates = variational.with_more_closed(problem.rates, 1, [0])
    a, b, t, y = variational.opened(rates)[0]
    event = Body.of([a, b, t, y], [(Tensor(y)[0] - 4 * Tensor(t) - Tensor(b))._node])
    problem = problem._replace(closed=[*problem.closed, level], rates=rates)
    return problem.apply(ops.crossing, times, event=event)


@tried_on(_solving, (3,), dtype=float)
@vjp_rule(ops.flow)
def ode_flow_vjp(
    g: Tensor, out: Tensor, *operands: Tensor, request: Request, **attrs: Any
) -> Cotangents:
    problem, (times,) = Problem.of(operands, attrs)
    found = _pulled_back(problem, times, out, g, request.wanted, smooth=attrs["smooth"])
    return _in_a_rule(found, operands)


@tried_on(_pulling, (3,), dtype=float)
@vjp_rule(ops.adjoint)
def ode_adjoint_vjp(
    g: Tensor, out: Tensor, *operands: Tensor, request: Request, **attrs: Any
) -> Cotangents:
    """`g @ out` is the sum of the weights times the solution's tangent along `g`."""
    problem, (times, weights, _) = Problem.of(operands, attrs)
    count, size, positions = len(problem.closed), problem.size, attrs["wanted"]

    def cotangents() -> list[Maybe]:
        tangent, *directions = _split(g, [problem.state, *[problem.closed[i] for i in positions]])
        wider = variational.with_tangent(problem, positions, tangent, directions)
        both = wider.at(times)
        wanted = [*request.wanted[:count], *[False] * len(positions), *request.wanted[count:]]
        seeds = join([filled(0, weights._type), weights], 1)
        found = _pulled_back(wider, times, both, seeds, wanted)
        start, state, *rest = found[len(wider.closed) :]
        state = None if state is None else np.copy(state[:size])
        found = [*found[:count], start, state, *rest, np.copy(both[:, size:]), None]
        return [
            x if is_wanted else None for x, is_wanted in zip(found, request.wanted, strict=True)
        ]

    # Jacobians take each op on a cotangent to be linear. Here only the whole is.
    return _in_a_rule(run_apart(cotangents), operands)


def _event_slopes(
    problem: Problem, event: Body, times: Tensor, states: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """At each time: the event function, its gradient for the state, and its rate of change."""
    variables, outputs = variational.opened(event)
    derivative = Derivative(outputs, variables[-2:])
    (seed,), cotangents = derivative.pullback
    outputs = substitute([*derivative.values, *cotangents], {seed: filled(1, FLOAT)._node})
    given = problem.closed, *_or_start(problem, times, states)
    value, by_time, by_state = (along_times(Body.of(variables, [x]), *given) for x in outputs)
    slopes = along_times(problem.rates, *given) + _nan_in(states)
    return value, by_state, by_time + np.sum(by_state * slopes, axis=1)


@tried_on(_crossing, (3,), dtype=float)
@vjp_rule(ops.crossing)
def ode_crossing_vjp(
    g: Tensor, out: Tensor, *operands: Tensor, request: Request, event: Body, **attrs: Any
) -> Cotangents:
    """The implicit function theorem, for each time by itself."""
    problem, _ = Problem.of(operands, attrs)
    count, states = len(problem.closed), problem.at(out)
    _, by_state, change = _event_slopes(problem, event, out, states)
    weights = -g / change
    wanted = [*request.wanted[:-1], False]
    seeds = weights[:, None] * by_state
    found = _pulled_back(problem, out, states, seeds, wanted, smooth=attrs["smooth"])
    positions = [i for i in range(count) if wanted[i]]
    variables, outputs = variational.opened(event)
    (seed,), direct = Derivative(outputs, [variables[i] for i in positions], masked=True).pullback
    *closed, t, y = variables
    direct = substitute(direct, {x: y._node for x, y in zip(closed, problem.closed, strict=True)})
    lanes = zip((t, y, seed), (*_or_start(problem, out, states), weights), strict=True)
    direct = stacked(direct, {x: value._node for x, value in lanes}, out._type.shape[0])
    for i, each in zip(positions, direct, strict=True):
        found[i] = np.sum(Tensor(each), axis=0) + (0.0 if found[i] is None else found[i])
    return _in_a_rule(found, operands)


@tried_on(_crossing, (3,), dtype=float)
@decomposition(ops.crossing, keeps_derivatives=False)
def ode_crossing_by_newton(*operands: Tensor, event: Body, **attrs: Any) -> Maybe:
    """The times are near enough for one step. A long one means that the event only grazes 0."""
    problem, (times,) = Problem.of(operands, attrs)
    value, _, change = _event_slopes(problem, event, times, problem.at(times))
    is_near = np.abs(value) < np.abs(change * problem.longest_step)
    step = np.where(is_near, value, 0.0) / np.where(is_near, change, 1.0)
    return _in_a_rule([times - step], operands)[0]
