"""From the user's functions and options to the ops of an ODE."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradsmith.rewrite.session import current_session
from gradsmith.solvers.callbacks import Callback
from gradsmith.solvers.ode import ops
from gradsmith.solvers.ode.ops import Problem
from gradsmith.solvers.ode.variational import jacobian_of, opened
from gradsmith.solvers.real_vectors import flattened
from gradsmith.solvers.samples import with_sample
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import definers_in, is_static
from gradsmith.symbolic.ir.graph import Body, substitute
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import FLOAT, TensorType
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.shape import broadcast, cast_to, filled, join, stop_gradient
from gradsmith.symbolic.ops.ufuncs import complex_
from gradsmith.symbolic.tracer.bodies import require
from gradsmith.symbolic.tracer.scope import Scope, current_scope, known_value
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor

# A derivative's solve takes at least so many steps, so as not to stride over a pulse at rest.
_FEWEST_STEPS = 64
_SMALL = 16  # elements


def floats(value: Any) -> Tensor:
    return cast_to(as_tensor(value), np.float64)


def setting(value: Any) -> Tensor:
    """A number that steers the solver, and so has no gradient."""
    return stop_gradient(floats(value))


def fixed(value: Any, name: str) -> Any:
    """An option that is compiled in."""
    known = known_value(value._node) if isinstance(value, Tensor) else value
    if known is None and value is not None:
        raise TraceError(f"the option {name} of an ODE solver cannot depend on traced values")
    return known.item() if isinstance(known, np.ndarray | np.generic) else known


def insist(holds: Tensor, message: str) -> None:
    """Raise SciPy's ValueError: now if that can be known, and else on each call."""
    scope = current_scope()
    if holds._node.is_constant:
        if not known_value(holds._node):
            raise ValueError(message)
    elif scope is not None and scope.root.isolated and scope.root.may_raise:
        require(holds, ValueError, message)


def _spreads_few_numbers(node: Node, depth: int = 8) -> bool:
    """Whether a large array is only scaled or shifted by a few traced numbers, as `k * L` is."""
    if node.is_constant or not (depth and node.op.is_elementwise and node.op.built_in):
        return node.op is broadcast and not node.is_constant
    is_large = not is_static(node.type.shape) or node.type.size > _SMALL
    return is_large and any(_spreads_few_numbers(x, depth - 1) for x in node.operands)


def _closed_over(callbacks: Sequence[Callback]) -> list[Node]:
    """Each element that is closed over costs a sensitivity, so few numbers beat a large array."""
    found = list(dict.fromkeys(x for callback in callbacks for x in callback.closed))
    for node in found:
        if _spreads_few_numbers(node):
            found += [x for x in node.inputs if x not in found and not x.is_constant]
    found = [x for x in found if not _spreads_few_numbers(x)]
    return list(dict.fromkeys([*definers_in(tuple(x.type for x in found)), *found]))


def in_reals(x: Tensor) -> Tensor:
    """The real parts and then the imaginary ones, along the last axis."""
    return join([np.real(x), np.imag(x)], x.ndim - 1) if x.dtype.kind == "c" else x


def from_reals(x: Tensor, like: TensorType) -> Tensor:
    size = like.shape[0]
    return complex_(x[..., :size], x[..., size:]) if like.dtype.kind == "c" else x


class System:
    """An ODE's functions as bodies of (*closed, t, y), where all closed floats are float64."""

    def __init__(
        self,
        state: Tensor,
        rates: Callable[[Tensor, Tensor], Tensor],
        events: Sequence[Callable[[Tensor, Tensor], Tensor]] = (),
        *,
        is_stiff: bool,
    ) -> None:
        if not is_static(state._type.shape) or not state._type.size:
            raise TraceError("the state of an ODE must have a length that is fixed, and not 0")
        self.state, self._is_stiff = state, is_stiff
        self.callbacks = [Callback.traced(f, FLOAT, state._type) for f in (rates, *events)]
        outer = _closed_over(self.callbacks)
        self._t, self._y = new_variable("t", FLOAT), new_variable("y", state._type)
        self.closed: list[Tensor] = []
        self._variables: list[Node] = []
        moved = {x: self._close_over(x) for x in outer}
        self._plain, checked = [], []
        for callback in self.callbacks:
            given = moved | dict(zip(callback.arguments, (self._t, self._y), strict=True))
            result, *checks = substitute([*callback.results, *callback.checks], given)
            self._plain.append(result)
            checked.append(functools.reduce(_after_check, checks, result))
        self.rates, self.events = self._body(checked[0]), None
        if events:
            with Scope(isolated=True):
                self.events = self._body(flattened(list(map(Tensor, checked[1:])))._node)
        self._real_rates = self._in_reals(self._plain[0])
        self.jacobian = jacobian_of(self._real_rates) if is_stiff else None

    def _close_over(self, node: Node) -> Node:
        """Take an outer value, and give what stands for it in the bodies."""
        x, dtype = Tensor(node), node.type.dtype
        parts = [np.real(x), np.imag(x)] if dtype.kind == "c" else [x]
        parts = list(map(floats, parts)) if dtype.kind in "fc" else parts
        # Sizes stay as they are, so that the types of the other variables may mention them.
        is_size = node.symbol is not None
        variables = [node if is_size else new_variable("x", part._type) for part in parts]
        self.closed += parts
        self._variables += variables
        with Scope(isolated=True):
            whole = complex_(*map(Tensor, variables)) if variables[1:] else Tensor(variables[0])
            return cast_to(whole, dtype)._node

    def _body(self, output: Node) -> Body:
        return Body.of([*self._variables, self._t, self._y], [output])

    def _in_reals(self, output: Node) -> Body:
        if self.state.dtype.kind != "c":
            return self._body(output)
        (*closed, t, y), outputs = opened(self._body(output))
        real = new_variable("y", FLOAT.with_shape([2 * y.type.size]))
        with Scope(isolated=True):
            state = from_reals(Tensor(real), y.tensor_type)._node
            result = in_reals(Tensor(substitute(outputs, {y: state})[0]))._node
        return Body.of([*closed, t, real], [result])

    def event(self, number: int) -> Body:
        return self._in_reals(self._plain[1 + number])


def _after_check(result: Node, passed: Node) -> Node:
    with Scope(isolated=True):
        return np.where(Tensor(passed), Tensor(result), np.nan)._node


class Derivatives:
    """Gives the values that a solver found the derivatives of the true solution.

    After a failure it gives them NaN, by way of the times.
    """

    def __init__(
        self,
        system: System,
        span: Sequence[Tensor],
        tolerances: Sequence[Tensor],
        max_step: Tensor,
        breaks: Operand,
        succeeded: Tensor,
        evaluations: Tensor,
    ) -> None:
        self._system, self._succeeded = system, succeeded
        state = in_reals(system.state)
        rtol = np.maximum(np.min(tolerances[0]), 100 * np.finfo(float).eps)
        atol = tolerances[1] + filled(0, FLOAT.with_shape(system.state._type.shape))
        # A tangent starts at 0, where a purely relative tolerance could never be met.
        largest = np.max(np.abs(state))
        atol = np.where(atol > 0, atol, 1e-6 * rtol * np.where(largest > 0, largest, 1.0))
        copies = state._type.size // system.state._type.size
        length = span[1] - span[0]
        # Nor should it look much less often than the value's solve, which may have seen a pulse.
        steps = np.maximum(evaluations / (32 if current_session().is_native else 4), _FEWEST_STEPS)
        step = np.minimum(np.abs(length) / steps, max_step)
        self.problem = Problem(
            system.closed,
            span[0],
            state,
            setting(np.log(flattened([rtol, *[atol] * copies]))),
            setting(np.where(length < 0, -step, step)),
            setting(breaks),
            system._real_rates,
            system.jacobian,
            state._type.size,
        )

    def _valid(self, times: Tensor) -> Tensor:
        return times + np.where(self._succeeded, 0.0, np.nan)

    def states(self, found: Tensor, times: Tensor) -> Tensor:
        """`found` has a row for each time."""
        formula = self.problem.at(self._valid(times))
        return with_value(found, from_reals(formula, self._system.state._type))

    def solution(self, found: Tensor, times: Tensor) -> Tensor:
        """As `states`, for the result of the solve. The recheck sees the rates at its end."""
        states, problem = self.states(found, times), self.problem

        def last_rates() -> Tensor:
            last = np.sum(states[-1:], axis=0)
            is_reached = (np.sum(np.isfinite(times[-1:])) > 0) & np.all(np.isfinite(last))
            t = np.where(is_reached, np.sum(times[-1:]), problem.start)
            y = np.where(is_reached, in_reals(last), problem.state)
            return Tensor(problem.rates.inline([x._node for x in (*problem.closed, t, y)])[0])

        return with_sample(states, problem.rates, last_rates)

    def event_times(self, number: int, found: Tensor) -> Tensor:
        event = self._system.event(number)
        guesses = self._valid(stop_gradient(found))
        return with_value(found, self.problem.apply(ops.crossing, guesses, event=event))
