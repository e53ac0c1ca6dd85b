"""The implicit function theorem, which gives every root and minimum its derivatives.

If `residual(x, p) = 0`, then `dx = -inv(J) @ (d residual / dp) @ dp`, where `J` is the residual's
Jacobian in `x`. The rule reads the op's own result for `x`, so every order follows from the first.
It also tests what the theorem assumes, by the size of one Newton step from `x`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gradsmith.rewrite.autodiff.sweep import Pullback
from gradsmith.rewrite.batching.batch_arrays import ARRAY_RULES
from gradsmith.rewrite.batching.batch_graph import stacked
from gradsmith.rewrite.batching.lanes import Inside, Lanes, Value
from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.folding import is_known_zero
from gradsmith.rewrite.loops.parts import depending_on
from gradsmith.rewrite.rule import Cotangents, decomposition, vjp_rule
from gradsmith.rewrite.rules.examples import Example, tried_on_each
from gradsmith.solvers.body_derivatives import applied
from gradsmith.solvers.callbacks import Callback, call_solver
from gradsmith.solvers.doubts import doubted, located
from gradsmith.solvers.real_vectors import as_pairs, from_pairs
from gradsmith.solvers.residual_jacobians import jacobian_at
from gradsmith.solvers.small_unknowns import is_far_off
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import is_static, is_symbolic
from gradsmith.symbolic.ir.graph import Body, topological_order
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Array, Function
from gradsmith.symbolic.ops.shape import broadcast_to, cast_to, stop_gradient
from gradsmith.symbolic.ops.solving import like_first
from gradsmith.symbolic.tracer.tensor import Operand, Tensor

_SINGULAR, _NO_ROOT, _UNSTEADY, _ROUGH = 1, 2, 3, 4  # the numbers of the messages in `Wording`
_DRIFT_ALLOWED = 0.03  # of the Jacobian, between the solution and the true root


class Wording(NamedTuple):
    """How the warnings speak of a solution. One that `must_solve` and does not gives NaN."""

    matrix: str
    subject: str
    unsolved: str
    must_solve: bool = True
    is_minimum: bool = False

    def messages(self) -> tuple[str, ...]:
        return located(
            f"the {self.matrix} is singular or not finite at {self.subject}, so the derivative is "
            "NaN; fix or remove the unknowns that the problem does not determine",
            f"{self.subject} {self.unsolved}",
            f"the {self.matrix} changes within the error of {self.subject}, as where it is "
            "singular or has a jump, so the derivative is unreliable; solve to a tighter tolerance",
            f"{self.subject} has an unknown so small that it is mostly the solver's error, and the "
            "derivative may be too; tighten the absolute tolerance, or rescale the unknowns",
        )


def _nearest_root(
    solution: Array, tolerance: Array, floor: Array, *closed: Array, residual: Function, **_: object
) -> Array:
    import scipy.optimize

    def flat(x: Array) -> Array:
        return np.ravel(residual(*closed, x.reshape(solution.shape))[0])

    root = scipy.optimize.root(flat, np.ravel(solution), tol=1e-14).x
    return root.reshape(solution.shape)


# Takes (solution, tolerance, floor, *closed) and gives the solution, which is within the tolerance
# of a root of `residual(*closed, x)`. If it `is_diagonal`, each equation has only its own unknown.
implicit_root = Op("implicit_root", like_first, reference=_nearest_root)


def root_of(
    residual: Callback, solution: Tensor, tolerance: Operand, wording: Wording, floor: Operand = 0
) -> Tensor:
    """`solution`, with the derivatives of the root of `residual` that is within `tolerance`.

    An unknown whose root is no larger than `floor` needs no right digits, like one whose root is 0.
    """
    kind, found = solution._type, residual.result_type
    if is_static(kind.shape + found.shape) and found.size != kind.size:
        raise ShapeError(
            f"the residual has shape {found.shape}, but there must be one equation for each of "
            f"the unknowns, whose shape is {kind.shape}"
        )
    solution = stop_gradient(solution)
    if kind.dtype.kind == "c":  # as pairs of reals, since the residual need not be holomorphic
        pairs = as_pairs(solution)
        real = Callback.traced(lambda x: as_pairs(residual(from_pairs(x))), pairs._type)
        return from_pairs(root_of(real, pairs, tolerance, wording))
    if found != kind:
        given = residual
        residual = Callback.traced(lambda x: cast_to(given(x).reshape(x.shape), x.dtype), kind)
    body, limits = residual.body(), (tolerance, floor)
    return implicit_root(
        solution,
        *[stop_gradient(broadcast_to(cast_to(x, kind.dtype), kind.shape)) for x in limits],
        *map(Tensor, residual.closed),
        residual=body,
        is_diagonal=kind.size == 1 or _is_elementwise(body),
        messages=wording.messages(),
        must_solve=wording.must_solve,
        is_minimum=wording.is_minimum,
    )


def _is_elementwise(body: Body) -> bool:
    x = body.parameters[-1]
    return all(
        node is x or node.op.is_elementwise
        for node in depending_on(topological_order(body.outputs), [x])
    )


def _solved(function: Function, start: Tensor) -> Tensor:
    residual = Callback.traced(function, start._type)
    arguments, options = (residual, np.ones_like(start)), {"tol": 1e-14}
    x = call_solver("scipy.optimize.root", arguments, options, {("x",): start._type})["x",]
    return root_of(residual, x, 0.1, Wording("Jacobian", "the root", "is none"))


_EXAMPLES = [
    Example(lambda p: _solved(lambda x: x**3 + x - p, p), (2,), dtype=float),
    Example(
        lambda p, q: _solved(lambda x: 3 * x + np.sin(q * x[::-1]) / (1 + q * q) - p, p),
        (2,),
        (2,),
        dtype=float,
    ),
]


@tried_on_each(_EXAMPLES)
@vjp_rule(implicit_root)
def implicit_function_theorem(
    g: Tensor,
    x: Tensor,
    solution: Tensor,
    tolerance: Tensor,
    floor: Tensor,
    *closed: Tensor,
    residual: Body,
    is_diagonal: bool,
    messages: tuple[str, ...],
    must_solve: bool,
    is_minimum: bool,
    request: Request,
) -> Cotangents:
    pullback = Pullback(residual, [*request.wanted[3:], False], {0: request.masked[0]})
    wanted = [i for i, flag in enumerate(request.wanted[3:]) if flag]
    if not wanted or x._type.size == 0:
        return [None] * len(request.wanted)
    matrix = jacobian_at(residual, closed, x, is_diagonal=is_diagonal)

    def step_from(point: Tensor) -> Tensor:
        return matrix.solve(applied(residual, [*closed, point], [x._type])[0])

    step = step_from(x)
    is_root = matrix.throughout(np.abs(step) <= tolerance)
    step = np.where(is_root, step, 0)
    drift = matrix.relative_to(x - step) - 1
    is_rough = is_far_off(x, step, step_from, matrix, floor, is_minimum=is_minimum)
    doubt = np.where(is_rough, _ROUGH, 0)
    doubt = np.where(matrix.throughout(np.abs(drift) <= _DRIFT_ALLOWED), doubt, _UNSTEADY)
    doubt = np.where(matrix.is_regular, np.where(is_root, doubt, _NO_ROOT), _SINGULAR)
    is_usable = matrix.is_regular & is_root if must_solve else matrix.is_regular
    g = doubted(g, broadcast_to(doubt, x._type.shape), messages=messages)
    weights = matrix.solve_transposed(g * cast_to(np.where(is_usable, -1, np.nan), x.dtype))

    backward = Body.of([*residual.parameters, pullback.seeds[0]], pullback.cotangents(wanted))
    cotangents = applied(backward, [*closed, x, weights], [closed[i]._type for i in wanted])
    # A parameter that is only compared with `x` has the derivative 0, unless `x` is at that jump.
    steering = np.sum(g * cast_to(np.where(is_usable, 0, np.nan), x.dtype))
    found = {
        i: steering if is_known_zero(node) else cotangent
        for i, node, cotangent in zip(wanted, backward.outputs, cotangents, strict=True)
    }
    return [None, None, None, *map(found.get, range(len(closed)))]


@tried_on_each(_EXAMPLES)
@decomposition(implicit_root, keeps_derivatives=False)
def root_is_the_solution(solution: Tensor, *_: Tensor, **__: object) -> Tensor:
    return solution


def _batched(lanes: Lanes, *operands: Value, residual: Body, **attrs: object) -> Tensor | None:
    """Independent equations stay so. Systems are left to run in turn."""
    if not attrs["is_diagonal"] or is_symbolic(
        (lanes.size, *[x.type for x in residual.parameters])
    ):
        return None
    own, closed = operands[:3], operands[3:]
    flags = [*[x.batched for x in closed], True]
    inside = Inside(lanes, residual.parameters, flags)
    pairs = list(zip(residual.parameters, inside.values, strict=True))
    shared = [old if new.batched else new.node for old, new in pairs]
    batches = {old: new.node for old, new in pairs if new.batched}
    body = inside.close(inside.variables, stacked(residual.inline(shared), batches, lanes.size))
    given = [Tensor(x.node) for x in closed]
    return implicit_root(*map(lanes.full, own), *given, residual=body, **attrs)


ARRAY_RULES[implicit_root] = _batched
