"""The ops of ODEs. Two give values, as SciPy does. The others define their derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.solvers.ode import integrating, runs, switch_search
from gradsmith.symbolic.ir.graph import Body, all_nodes
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import FLOAT, TensorType, TupleType
from gradsmith.symbolic.ops.routines import CallsBack
from gradsmith.symbolic.tracer.tensor import Tensor

OWN_OPERANDS = 5  # of a problem, after those that its bodies close over


class Problem(NamedTuple):
    """A real initial-value problem. Its bodies take (*closed, t, y).

    The state is `block` numbers, and then any tangents of those. `jacobian` takes the first block
    alone and gives the entries of its Jacobian; a problem that is not stiff has none.
    """

    closed: Sequence[Tensor]
    start: Tensor
    state: Tensor
    accuracy: Tensor  # the logarithms of rtol and of each atol, which may then be any numbers
    longest_step: Tensor  # negative if time runs backwards
    breaks: Tensor  # times that no step may cross
    rates: Body
    jacobian: Body | None
    block: int

    @classmethod
    def of(cls, operands: Sequence[Tensor], attrs: dict[str, Any]) -> tuple[Problem, list[Tensor]]:
        """The problem of one of the ops below, and the op's remaining operands."""
        closed, rest = operands[: attrs["closed"]], list(operands[attrs["closed"] :])
        start, state, accuracy, step, breaks = rest[:OWN_OPERANDS]
        bodies = attrs["rates"], attrs["jacobian"], attrs["block"]
        return cls(closed, start, state, accuracy, step, breaks, *bodies), rest[OWN_OPERANDS:]

    def with_operands(self, operands: Sequence[Tensor]) -> tuple[Problem, list[Tensor]]:
        return self.of(operands, self._asdict() | {"closed": len(self.closed)})

    @property
    def operands(self) -> list[Tensor]:
        own = self.start, self.state, self.accuracy, self.longest_step, self.breaks
        return [*self.closed, *own]

    @property
    def size(self) -> int:
        return self.state._type.shape[0]

    def apply(self, op: Op, *more: Tensor, smooth: bool = False, **attrs: object) -> Any:
        """`smooth` promises that the rates do not jump on the way; those of tangents still may."""
        bodies = [self.rates, *[x for x in attrs.values() if isinstance(x, Body)]]
        return op(
            *self.operands,
            *more,
            closed=len(self.closed),
            rates=self.rates,
            jacobian=self.jacobian,
            block=self.block,
            nested=any(map(holds_solver, bodies)),
            smooth=smooth,
            **attrs,
        )

    def at(self, times: Tensor) -> Tensor:
        """The solution, with a row for each time."""
        return self.apply(flow, times)


def holds_solver(body: Body) -> bool:
    return any(isinstance(node.op, CallsBack) for node in all_nodes(body.outputs))


def _stated(*_: TensorType, types: tuple[TensorType, ...], **__: object) -> TupleType:
    return TupleType(types)


def _rows(*operands: TensorType, closed: int, **_: object) -> TensorType:
    return FLOAT.with_shape((*operands[-1].shape, *operands[closed + 1].shape))


def _flat_cotangents(*operands: TensorType, closed: int, **_: object) -> TensorType:
    return FLOAT.with_shape([operands[closed + 1].size + operands[-1].size])


def _converged(*operands: Any, closed: int, event: Any, **attrs: Any) -> np.ndarray:
    """`crossing` by the secant method."""
    solve = flow.function
    assert solve is not None

    def distance(times: np.ndarray) -> np.ndarray:
        states = solve(*operands[:-1], times, closed=closed, **attrs)
        pairs = zip(times, states, strict=True)
        return np.array([event(*operands[:closed], t, y)[0] for t, y in pairs])

    times = operands[-1]
    for _ in range(2):
        here, ahead = np.split(distance(np.append(times, times + 1e-7)), 2)
        times = times - 1e-7 * here / (ahead - here)
    return times


# Takes a problem's operands and times in any order. Its kernel is not the user's method.
flow = CallsBack("ode_flow", _rows, integrating.ode_solution)
# Takes those of `flow`, the cotangent of its result, and a typical size for each element of the
# `wanted` closed operands. Gives the cotangents of the state and of those, in one vector.
adjoint = CallsBack("ode_adjoint", _flat_cotangents, integrating.ode_cotangents)
# Takes those of `flow`, with times near those at which `event` is 0, and gives the latter.
crossing = Op(
    "ode_crossing", lambda *operands, **_: operands[-1], reference=_converged, foldable=False
)

# Takes those of `flow`, and gives the number of smooth pieces up to the last time, or 0 if the
# rates never jump, and a table. A row has a piece's end, the number and the level of the switch
# that ends it, and the switches' modes, with NaN for those that cause no jump.
pieces = CallsBack("ode_pieces", _stated, switch_search.ode_pieces, differentiable=False)

# Gives (counts, values at `times`, *tapes). The tapes hold a row [t, *y] for each step if it
# `keeps_steps`, and for each occurrence of each event; and then the dense output if it has a
# `degree`. The counts are the status, nfev, njev, nlu, the times reached, and each tape's length.
solve_ivp_run = CallsBack("solve_ivp", _stated, runs.run_solve_ivp, differentiable=False)
# Gives (values, the status that has its message, *parts of its report).
odeint_run = CallsBack("odeint", _stated, runs.run_odeint, differentiable=False)
# Takes a tape of `solve_ivp_run`, and gives it as an array.
tape_rows = CallsBack(
    "tape_rows",
    lambda tape, *, closed, shape: tape.element.with_shape(shape),
    runs.stacked_rows,
    differentiable=False,
)
