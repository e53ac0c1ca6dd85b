"""The derivatives of a right-hand side: its Jacobian, and the tangent and adjoint equations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.rewrite.autodiff.forward_mode import Derivative
from gradsmith.rewrite.batching.batch_graph import stacked
from gradsmith.rewrite.loops.scalars import by_elements
from gradsmith.rewrite.session import current_session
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


class Layout(NamedTuple):
    """How a vector holds a state and some tangents: one after another, unless it has `lanes`.

    Then each element of the state is followed by its tangents, and by zeros up to that many in all.
    Native code computes those together, in one of the processor's vectors.
    """

    tangents: int
    lanes: int = 0

    def packed(self, state: Tensor, tangents: Tensor) -> Tensor:
        if not self.lanes:
            return flattened([state, tangents])
        padding = np.zeros((self.lanes - 1 - self.tangents, *state._type.shape))
        return np.ravel(np.concatenate([state[None], tangents, padding]).T)

    def rows(self, vectors: Tensor) -> Tensor:
        """With an axis for the state, the tangents and any padding before that of the elements."""
        *others, size = vectors._type.shape
        if not self.lanes:
            return reshape_to(vectors, (*others, 1 + self.tangents, size // (1 + self.tangents)))
        return np.swapaxes(reshape_to(vectors, (*others, size // self.lanes, self.lanes)), -1, -2)


def _pushforward(
    rates: Body, wanted: Sequence[int]
) -> tuple[list[Node], Node, list[Node], list[Node]]:
    """The variables, the rates, the changes of the state and parameters, and that of the rates."""
    variables, outputs = opened(rates)
    derivative = Derivative(outputs, [variables[i] for i in (-1, *wanted)], masked=True)
    return variables, derivative.values[0], *derivative.pushforward()


def _directional_rates(rates: Body, wanted: Sequence[int]) -> Body:
    """The rates of a state and one tangent, closed over the parameters' changes too."""
    (*closed, t, y), value, (tangent, *directions), (pushed,) = _pushforward(rates, wanted)
    whole = new_variable("y", FLOAT.with_shape([2 * y.type.size]))
    with Scope(isolated=True):
        halves = [x._node for x in np.split(Tensor(whole), 2)]
        both = flattened([Tensor(value), Tensor(pushed)])._node
    outputs = substitute([both], dict(zip((y, tangent), halves, strict=True)))
    return Body.of([*closed, *directions, t, whole], outputs)


def _sensitivity_rates(rates: Body, wanted: Sequence[int], layout: Layout) -> Body:
    """The last tangents are those for the wanted parameters' elements, in order."""
    (*closed, t, y), value, (tangent, *directions), pushed = _pushforward(rates, wanted)
    size, ends = y.type.size, np.cumsum([0, *[x.type.size for x in directions]])
    total = layout.lanes or 1 + layout.tangents
    first = 0 if layout.lanes else 1  # the state's own lane is computed, and then replaced
    units = np.eye(total, ends[-1], ends[-1] - 1 - layout.tangents)[first:]
    given = {
        x: constant_node(part.reshape(len(units), *x.type.shape))
        for x, part in zip(directions, np.split(units, ends[1:], axis=1), strict=False)
    }
    whole = Tensor(new_variable("y", FLOAT.with_shape([total * size])))
    if not layout.lanes:
        given[tangent] = layout.rows(whole)[1:]._node
        changes = Tensor(stacked(pushed, given, layout.tangents)[0])
        both = substitute([flattened([Tensor(value), changes])._node], {y: whole[:size]._node})
        return Body.of([*closed, t, whole._node], both)
    scalars = [new_variable("x", FLOAT) for _ in range(size)]
    given |= {x: whole[i * total : (i + 1) * total]._node for i, x in enumerate(scalars)}
    inputs = {tangent: scalars, y: [whole[i * total]._node for i in range(size)]}
    values, changes = by_elements([value, *pushed], {x: np.array(v) for x, v in inputs.items()})
    pairs = zip(values, stacked(list(changes), given, total), strict=True)
    rows = [np.where(np.arange(total) == 0, Tensor(x), Tensor(lanes)) for x, lanes in pairs]
    return Body.of([*closed, t, whole._node], [flattened(rows)._node])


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


def _with_tangents(problem: Problem, tangents: Tensor, scales: Tensor, layout: Layout) -> Problem:
    """Each tangent is held to the state's tolerances, with `atol` in units of its own scale."""
    relative, absolute = problem.accuracy[:1], problem.accuracy[1:]
    allowed = layout.packed(absolute, absolute + np.log(scales)[:, None])
    state = layout.packed(problem.state, tangents)
    block = 1 if layout.lanes else problem.block
    return problem._replace(state=state, accuracy=flattened([relative, allowed]), block=block)


def sensitivities(
    problem: Problem, wanted: Sequence[int], times: Tensor, *, of_state: bool
) -> tuple[Tensor, Tensor]:
    """The solution, and its tangents for the first state, if asked, and the wanted parameters.

    Those have an axis for the times, one for the elements that move, and one for the state.
    """
    moving = [problem.state][:of_state] + [problem.closed[i] for i in wanted]
    count = sum(x._type.size for x in moving)
    is_vectorised = current_session().is_native and problem.jacobian is None and count > 1
    has_lanes = is_vectorised and problem.size <= FEW_STATES
    layout = Layout(count, (4 if count < 4 else count // 8 * 8 + 8) if has_lanes else 0)
    tangents = Tensor(constant_node(np.eye(count, problem.size) * of_state))
    wider = _with_tangents(problem, tangents, 1 / magnitudes(moving), layout)
    with Scope(isolated=True):
        rates = _sensitivity_rates(problem.rates, wanted, layout)
    rows = layout.rows(wider._replace(rates=rates).at(times))
    return rows[:, 0], rows[:, 1 : 1 + count]


def with_tangent(
    problem: Problem, wanted: Sequence[int], tangent: Tensor, directions: Sequence[Tensor]
) -> Problem:
    """With the one tangent that starts as given and follows these changes of the parameters."""
    moving = [problem.state, *[problem.closed[i] for i in wanted]]
    largest = stop_gradient(np.max(np.abs(flattened([tangent, *directions])) / magnitudes(moving)))
    scale, count = np.where(largest > 0, largest, 1.0)[None], len(problem.closed)
    return _with_tangents(problem, tangent, scale, Layout(1))._replace(
        closed=[*problem.closed, *directions],
        rates=_directional_rates(problem.rates, wanted),
        jacobian=problem.jacobian and with_more_closed(problem.jacobian, count, wanted),
    )
