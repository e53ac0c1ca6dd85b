"""One step of a Runge-Kutta method, as traceable NumPy.

A stepper's `memory` is a tuple of arrays that one step leaves for the next.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from gradsmith.solvers.ode.loops import loop
from gradsmith.symbolic.ir.types import Array
from gradsmith.symbolic.ops.solving import inv
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor

Field = Callable[[Tensor, Tensor], Tensor]
Memory = tuple[Tensor, ...]
Slopes = Tensor | list[Tensor]


class Tolerances(NamedTuple):
    rtol: Tensor
    atol: Tensor
    block: int  # each so many states, a solution or one tangent, must meet them by themselves

    def scale(self, y: Tensor, other: Tensor | None = None) -> Tensor:
        size = np.abs(y) if other is None else np.maximum(np.abs(y), np.abs(other))
        return self.atol + size * self.rtol

    def mean_square(self, x: Tensor) -> Tensor:
        """That of the block in which it is largest."""
        return np.max(np.sum(np.reshape(x * x, (-1, self.block)), axis=1)) * (1 / self.block)

    def norm(self, x: Tensor) -> Tensor:
        return np.sqrt(self.mean_square(x))


class Attempt(NamedTuple):
    state: Tensor
    error: Tensor  # 1 is the most that is allowed
    memory: Memory
    evaluations: Tensor | int
    interpolant: Callable[[Tensor], Tensor]  # the state at a share of the step


Attempting = Callable[[Tensor], Attempt]  # of a step of this length


class Stepper(Protocol):
    order: int  # of its error estimate

    def first_memory(self, slope: Tensor) -> Memory: ...

    def steps_from(self, t: Tensor, y: Tensor, memory: Memory) -> Attempting: ...


def _zeros(*shape: int) -> Tensor:
    return as_tensor(np.zeros(shape))


def _combined(weights: np.ndarray, slopes: Slopes) -> Tensor:
    if isinstance(slopes, Tensor):
        return weights @ slopes
    return functools.reduce(np.add, [w * k for w, k in zip(weights, slopes, strict=False) if w])


def _polynomial(first: Tensor, coefficients: Sequence[Tensor], x: Tensor) -> Tensor:
    return first + functools.reduce(lambda total, c: (total + c) * x, coefficients[::-1], 0.0)


class Explicit:
    """An embedded pair whose last stage is the next step's first, from SciPy's class of a name.

    Its stages are written out if it `unrolls`, which is quicker for a small state.
    """

    def __init__(self, name: str, rates: Field, tolerances: Tolerances, *, unrolls: bool) -> None:
        import scipy.integrate

        self._method = method = getattr(scipy.integrate, name)
        self.order = method.error_estimator_order
        self._weights = np.zeros((method.n_stages, method.n_stages + 1))
        self._weights[:-1, : method.A.shape[1]], self._weights[-1, :-1] = method.A[1:], method.B
        self._nodes = np.append(method.C[1:], 1.0)
        self._rates, self._tolerances, self._unrolls = rates, tolerances, unrolls

    def first_memory(self, slope: Tensor) -> Memory:
        return (slope,)

    def steps_from(self, t: Tensor, y: Tensor, memory: Memory) -> Attempting:
        return functools.partial(self._attempt, t, y, memory[0])

    def _stages(
        self, t: Tensor, y: Tensor, h: Tensor, known: Slopes, nodes: Array, weights: Array
    ) -> tuple[Tensor, Slopes]:
        """The last stage's state, and the known slopes followed by those of these stages."""
        if self._unrolls:
            listed = list(known)
            for node, row in zip(nodes, weights, strict=True):
                # The latest slope comes in last, so that the rest need not wait for it.
                state = y + h * _combined(row, listed[:-1]) if listed[1:] else y
                state = state + h * row[len(listed) - 1] * listed[-1]
                listed.append(self._rates(t + node * h, state))
            return state, listed
        first, slopes = len(known), _zeros(len(known) + len(nodes), *y._type.shape)
        slopes[:first] = known

        def stage(i: Tensor, carried: tuple[Tensor, Tensor]) -> tuple[Memory, bool]:
            slopes = carried[1]
            state = y + h * (as_tensor(weights)[i] @ slopes)
            slopes[first + i] = self._rates(t + as_tensor(nodes)[i] * h, state)
            return (state, slopes), True

        return loop(stage, (y, slopes), len(nodes)).state

    def _attempt(self, t: Tensor, y: Tensor, slope: Tensor, h: Tensor) -> Attempt:
        method, tolerances = self._method, self._tolerances
        state, slopes = self._stages(t, y, h, [slope], self._nodes, self._weights)
        weights = h / tolerances.scale(y, state)

        def by_powers(x: Tensor) -> Tensor:
            return _polynomial(y, [h * _combined(column, slopes) for column in method.P.T], x)

        def by_more_stages(x: Tensor) -> Tensor:
            """Hairer, Norsett and Wanner, II.6: the factors are x and 1 - x in turn."""
            _, more = self._stages(t, y, h, slopes, method.C_EXTRA, method.A_EXTRA)
            change, total = state - y, 0.0
            terms = [change, h * slope - change, 2 * change - h * (slope + slopes[-1])]
            terms += [h * _combined(row, more) for row in method.D]
            for i in reversed(range(len(terms))):
                total = (total + terms[i]) * (1 - x if i % 2 else x)
            return y + total

        if not hasattr(method, "E5"):
            error, interpolant = tolerances.norm(weights * _combined(method.E, slopes)), by_powers
        else:  # in DOP853 two estimates, of orders 5 and 3, make one of order 7
            fine, coarse = (
                tolerances.mean_square(weights * _combined(row, slopes))
                for row in (method.E5, method.E3)
            )
            error = fine / np.sqrt(fine + 0.01 * coarse + 1e-300)
            interpolant = by_more_stages
        return Attempt(state, error, (np.copy(slopes[-1]),), method.n_stages, interpolant)


class _Collocation(NamedTuple):
    """Radau IIA with three stages. The stages' changes of state, Z, solve `inverse @ Z = h F`."""

    nodes: np.ndarray
    inverse: np.ndarray  # of its Butcher matrix
    polynomial: np.ndarray  # from Z to the coefficients of the first three powers
    basis: np.ndarray  # in which `inverse` has a block of one and a block of two
    blocks: np.ndarray
    errors: np.ndarray


@functools.cache
def _radau() -> _Collocation:
    root = np.sqrt(6)
    nodes, powers = np.array([(4 - root) / 10, (4 + root) / 10, 1]), np.arange(1, 4)
    polynomial = np.linalg.inv(nodes[:, None] ** powers)
    inverse = (powers * nodes[:, None] ** (powers - 1)) @ polynomial
    values, vectors = np.linalg.eig(inverse)
    real, turning = vectors[:, np.argmin(abs(values.imag))], vectors[:, np.argmax(values.imag)]
    basis = np.column_stack([real.real, turning.real, turning.imag])
    errors = np.array([-13 - 7 * root, -13 + 7 * root, -1]) / 3  # Hairer and Wanner, IV.8
    blocks = np.linalg.solve(basis, inverse @ basis)
    return _Collocation(nodes, inverse, polynomial, basis, blocks, errors)


class Radau:
    """Radau IIA of order 5. Newton's method treats each block of states as if it were the first."""

    order = 3
    _MOST_ITERATIONS = 7
    _FAILED = 10.0  # the error of a step on which Newton's method fails, which then halves

    def __init__(self, rates: Field, jacobian: Field, tolerances: Tolerances) -> None:
        self._rates, self._jacobian, self._tolerances = rates, jacobian, tolerances

    def first_memory(self, slope: Tensor) -> Memory:
        return _zeros(3, *slope._type.shape), as_tensor(np.float64(np.inf))

    def steps_from(self, t: Tensor, y: Tensor, memory: Memory) -> Attempting:
        jacobian = self._jacobian(t, y[: self._tolerances.block])
        jacobian = np.where(np.isfinite(jacobian), jacobian, 0.0)
        return functools.partial(self._attempt, t, y, self._rates(t, y), jacobian, memory)

    def _attempt(
        self, t: Tensor, y: Tensor, slope: Tensor, jacobian: Tensor, memory: Memory, h: Tensor
    ) -> Attempt:
        method, tolerances, n = _radau(), self._tolerances, self._tolerances.block
        single = inv(method.blocks[0, 0] / h * np.eye(n) - jacobian, checked=False)
        twice = np.reshape(np.eye(2)[:, None, :, None] * jacobian[:, None], (2 * n, 2 * n))
        double = inv(np.kron(method.blocks[1:, 1:], np.eye(n)) / h - twice, checked=False)

        def solved(residuals: Tensor) -> Tensor:
            parts = np.reshape(np.linalg.inv(method.basis) @ residuals, (3, -1, n))
            pair = np.einsum("aibj,bkj->aki", np.reshape(double, (2, n, 2, n)), parts[1:])
            found = np.concatenate([(parts[0] @ single.T)[None], pair])
            return method.basis @ np.reshape(found, (3, -1))

        # The last step's polynomial, carried on, is the first guess.
        ahead = 1 + method.nodes * (h / memory[1])
        guess = (np.stack([ahead, ahead**2, ahead * ahead**2], axis=1) - 1) @ memory[0]
        changes, has_converged, iterations = self._newton(t, y, h, guess, solved)
        state = y + changes[2]
        defect = np.reshape(slope + method.errors @ changes / h, (-1, n))
        error = tolerances.norm(np.ravel(defect @ single.T) / tolerances.scale(y, state))
        error = np.where(has_converged, error, self._FAILED)
        powers = method.polynomial @ changes
        interpolant = functools.partial(_polynomial, y, list(powers))
        return Attempt(state, error, (powers, h), 3 * iterations + 1, interpolant)

    def _newton(
        self, t: Tensor, y: Tensor, h: Tensor, guess: Tensor, solved: Callable[[Tensor], Tensor]
    ) -> Any:
        method, tolerances = _radau(), self._tolerances
        weights, nodes = 1 / tolerances.scale(y), as_tensor(method.nodes)
        rtol = np.min(tolerances.rtol)
        enough = np.maximum(10 * np.finfo(float).eps / rtol, np.minimum(0.03, np.sqrt(rtol)))

        def iterate(i: Tensor, carried: tuple[Any, ...]) -> tuple[tuple[Any, ...], Tensor]:
            changes = carried[0]

            def stage(k: Tensor, slopes: Tensor) -> tuple[Tensor, bool]:
                slopes[k] = self._rates(t + nodes[k] * h, y + changes[k])
                return slopes, True

            slopes = loop(stage, _zeros(3, *y._type.shape), 3).state
            step = solved(slopes - method.inverse @ changes / h)
            size, before = tolerances.norm(step * weights), carried[3]
            # What is left of a geometric series. A tangent's second step may exceed its first.
            is_done = (size < enough) | (size * size < enough * (before - size))
            goes_on = ~is_done & (i + 1 < self._MOST_ITERATIONS) & ((i < 2) | (size < before))
            return (changes + step, is_done, i + 1, size), goes_on

        return loop(iterate, (guess, False, 0, 0.0), True).state[:3]
