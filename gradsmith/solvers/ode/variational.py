"""The derivatives of a right-hand side: its Jacobian, and the tangent and adjoint equations."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradsmith.rewrite.autodiff.forward_mode import Derivative
from gradsmith.rewrite.batching.batch_graph import stacked
from gradsmith.rewrite.sparsity.jacobian_matrices import dense_jacobians, sparse_jacobians
from gradsmith.solvers.ode.lsoda import FEW_STATES
from gradsmith.solvers.ode.ops import Problem
from gradsmith.solvers.real_vectors import flattened
from gradsmith.symbolic.errors import LimitError, MissingGradientError, TraceError
from gradsmith.symbolic.ir.dims import definers_in
from gradsmith.symbolic.ir.graph import Body, move_sizes, substitute
from gradsmith.symbolic.ir.leaves import constant_node, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import FLOAT
from gradsmith.symbolic.ops.shape import reshape_to, stop_gradient
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor


def opened(body: Body) -> tuple[list[Node], list[Node]]:
    """A variable for each parameter, and the outputs in terms of those."""
    moved: dict[Node, Node] = {}
    for parameter in sorted(body.parameters, key=lambda x: bool(definers_in(x.type))):
        moved[parameter] = new_variable("x", move_sizes(parameter.type, moved))
    return [moved[x] for x in body.parameters], substitute(body.outputs, moved)


def with_more_closed(body: Body, count: int, more: Sequence[int | Node]) -> Body:
    """The body with unread parameters after its first `count`, like nodes or its own by place."""
    variables, outputs = opened(body)
    unread = [new_variable("x", (variables[x] if isinstance(x, int) else x).type) for x in more]
    return Body.of([*variables[:count], *unread, *variables[count:]], outputs)


def along_times(body: Body, closed: Sequence[Tensor], times: Tensor, states: Tensor) -> Tensor:
    """A body's one output at each time and state."""
    t, y = (new_variable("x", x.type) for x in body.parameters[-2:])
    outputs = body.inline([*[x._node for x in closed], t, y])
    return Tensor(stacked(outputs, {t: times._node, y: states._node}, times._type.shape[0])[0])


def jacobian_of(rates: Body) -> Body | None:
    """The entries of the Jacobian for the state, or None if the rates have no derivative."""
    variables, outputs = opened(rates)
    size = variables[-1].type.size
    try:
        if size > FEW_STATES:
            ((block,),) = sparse_jacobians(outputs, variables[-1:])
            values, columns = block.data, block.indices
            rows = np.repeat(np.arange(size), np.diff(block.indptr))
        else:
            ((matrix,),) = dense_jacobians(outputs, variables[-1:])
            with Scope(isolated=True):
                values = flattened([Tensor(matrix)])._node
            rows, columns = np.indices((size, size)).reshape(2, -1)
    except (MissingGradientError, TraceError, LimitError):
        return None
    return Body.of(variables, [values, constant_node(rows, int), constant_node(columns, int)])


def tangent_rates(rates: Body, wanted: Sequence[int], columns: np.ndarray | None) -> Body:
    """The rates of the state and then of its tangents.

    There is a tangent for each of the `columns`, which are directions in the wanted parameters.
    With None there is one, whose direction the body takes after the parameters that it has.
    """
    (*closed, t, y), outputs = opened(rates)
    derivative = Derivative(outputs, [y, *[closed[i] for i in wanted]], masked=True)
    (tangent, *directions), pushed = derivative.pushforward()
    size, count = y.type.size, 1 if columns is None else len(columns)
    whole = new_variable("y", FLOAT.with_shape([(1 + count) * size]))
    with Scope(isolated=True):
        state, tangents = Tensor(whole)[:size], Tensor(whole)[size:]
        given = {tangent: reshape_to(tangents, [count, size][count == 1 :])._node}
        if columns is not None:
            parts = np.split(columns, np.cumsum([x.type.size for x in directions]), axis=1)
            for x, part in zip(directions, parts, strict=False):
                given[x] = constant_node(part.reshape((count, *x.type.shape)[count == 1 :]))
            directions = []
        pushed = substitute(pushed, given) if count == 1 else stacked(pushed, given, count)
        both = flattened([Tensor(derivative.values[0]), Tensor(pushed[0])])._node
        return Body.of([*closed, *directions, t, whole], substitute([both], {y: state._node}))


def adjoint_rates(rates: Body, wanted: Sequence[int]) -> Body:
    """From (*closed, t, y, the adjoint), its rates and then those of the parameters' cotangents."""
    variables, outputs = opened(rates)
    sources = [variables[-1], *[variables[i] for i in wanted]]
    (seed,), cotangents = Derivative(outputs, sources, masked=True).pullback
    with Scope(isolated=True):
        return Body.of([*variables, seed], [(-flattened(list(map(Tensor, cotangents))))._node])


def magnitudes(values: Sequence[Tensor]) -> Tensor:
    """How far each element may be thought to move: by its own size, and by at least 1."""
    parts = [flattened(values)] if values else [Tensor(constant_node(np.zeros(0)))]
    return stop_gradient(np.minimum(np.maximum(np.abs(parts[0]), 1.0), 1e100))


def _with_tangents(problem: Problem, tangents: Tensor, scales: Tensor, **changes: Body) -> Problem:
    """Each tangent is held to the state's tolerances, with `atol` in units of its own scale."""
    allowed = problem.accuracy[1:] + np.log(scales)[:, None]
    state, accuracy = flattened([problem.state, tangents]), flattened([problem.accuracy, allowed])
    return problem._replace(state=state, accuracy=accuracy, **changes)  # type: ignore[arg-type]


def with_sensitivities(problem: Problem, wanted: Sequence[int], *, of_state: bool) -> Problem:
    """With a tangent for each element of the wanted parameters, and of the state if asked."""
    moving = [problem.state][:of_state] + [problem.closed[i] for i in wanted]
    units = np.eye(sum(x._type.size for x in moving))
    first = problem.size * of_state
    tangents = Tensor(constant_node(np.eye(len(units), problem.size) * of_state))
    rates = tangent_rates(problem.rates, wanted, units[:, first:])
    return _with_tangents(problem, tangents, 1 / magnitudes(moving), rates=rates)


def with_tangent(
    problem: Problem, wanted: Sequence[int], tangent: Tensor, directions: Sequence[Tensor]
) -> Problem:
    """With the one tangent that starts as given and follows these changes of the parameters."""
    moving = [problem.state, *[problem.closed[i] for i in wanted]]
    largest = stop_gradient(np.max(np.abs(flattened([tangent, *directions])) / magnitudes(moving)))
    scale = np.where(largest > 0, largest, 1.0)[None]
    rates, count = tangent_rates(problem.rates, wanted, None), len(problem.closed)
    return _with_tangents(problem, tangent, scale, rates=rates)._replace(
        closed=[*problem.closed, *directions],
        jacobian=problem.jacobian and with_more_closed(problem.jacobian, count, wanted),
    )
