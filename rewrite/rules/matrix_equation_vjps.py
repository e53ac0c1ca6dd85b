"""VJPs of eigenproblems without symmetry, of matrix equations, and of `sqrtm` and `logm`."""

from __future__ import annotations

import numpy as np

from gradsmith.rewrite.rule import Cotangents, Pair, decomposition, vjp_rule
from gradsmith.rewrite.rules.examples import Example, tried_on, tried_on_each
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import matrix_equations as ops
from gradsmith.symbolic.ops.eigenpair_systems import eigenpair_solve
from gradsmith.symbolic.ops.shape import arange, broadcast_to, cast_to, join, stop_gradient
from gradsmith.symbolic.ops.solving import (
    adjoint,
    conjugated,
    each_transposed,
    identity_like,
    solve,
)
from gradsmith.symbolic.tracer.tensor import Tensor

_SPIRAL = np.array([[1, -3, 0], [1, 2, 0], [0, 1, 5]], np.float32)  # it has a complex pair


def _near(centre: np.ndarray, a: Tensor) -> Tensor:
    return centre + np.sin(a.real) / 10 + (a - a.real) / (10 + 10 * abs(a))


def _for(operand: Tensor, cotangent: Tensor) -> Tensor:
    return cotangent if operand.dtype.kind == "c" else ew.real(cotangent)


def _eigen_examples(op: Function) -> list[Example]:
    def generalised(a: Tensor, b: Tensor) -> Tensor:
        return op(_near(_SPIRAL, a), _near(np.eye(3, dtype=np.float32), b), library="scipy")

    return [
        Example(lambda a: op(_near(_SPIRAL, a), library="numpy"), (2, 3, 3)),
        Example(generalised, (3, 3), (3, 3)),
    ]


def without_fixed_phases(g: Tensor, v: Tensor) -> Tensor:
    """The cotangent of complex eigenvectors before each is turned to a real largest element."""
    along = (g * v).sum(-2, keepdims=True)
    places = arange(length=v._type.shape[-2])[:, None]
    is_largest = places == abs(stop_gradient(v).real).argmax(-2)[..., None, :]
    largest = ew.where(is_largest, v.real, 0).sum(-2, keepdims=True)
    return g - (along - ew.real(along)) / largest * is_largest


@tried_on_each(_eigen_examples(ops.eig))
@vjp_rule(ops.eig)
def eig_vjp(g: Pair, out: Pair, a: Tensor, *metric: Tensor, library: str) -> Cotangents:
    (w, v), b = out, metric[0] if metric else broadcast_to(identity_like(a), a._type.shape)
    sides = join([without_fixed_phases(g[1], v), g[0][..., None, :]], a.ndim - 2)
    pencil = [cast_to(x, w.dtype) for x in (a, b)]
    weights = eigenpair_solve(*pencil, w, v, sides, transposed=True)[..., :-1, :]
    factors = [-weights, weights * w[..., None, :]][: 1 + len(metric)]
    return [_for(a, x @ each_transposed(v)) for x in factors]


def _bordered_example(*, transposed: bool) -> Example:
    def function(a: Tensor, b: Tensor, sides: Tensor) -> Tensor:
        pencil = _near(_SPIRAL, a), _near(np.eye(3), b)
        pairs = ops.eig(*pencil, library="scipy")
        a, b, sides = (cast_to(x, complex) for x in (*pencil, sides))
        return eigenpair_solve(a, b, *pairs, sides, transposed=transposed)

    return Example(function, (3, 3), (3, 3), (4, 3), dtype=float)


@tried_on_each([_bordered_example(transposed=True), _bordered_example(transposed=False)])
@vjp_rule(eigenpair_solve)
def eigenpair_solve_vjp(g: Tensor, out: Tensor, *operands: Tensor, transposed: bool) -> Cotangents:
    """As for any solve, each pair's matrix gets an outer product."""
    a, b, w, v, _ = operands
    back = eigenpair_solve(a, b, w, v, g, transposed=not transposed)
    left, right = (out, back) if transposed else (back, out)
    p, q = left[..., :-1, :], right[..., :-1, :]
    for_border = p * right[..., -1:, :]
    return (
        -p @ each_transposed(q),
        (p * w[..., None, :]) @ each_transposed(q) + for_border @ each_transposed(v),
        (p * (b @ q)).sum(-2),
        each_transposed(b) @ for_border - conjugated(left[..., -1:, :] * q),
        back,
    )


@tried_on_each(_eigen_examples(ops.eigvals))
@decomposition(ops.eigvals)
def eigvals_by_eig(*matrices: Tensor, library: str) -> Tensor:
    return ops.eig(*matrices, library=library)[0]


def _sylvester_example(a: Tensor, b: Tensor, q: Tensor) -> Tensor:
    return ops.sylvester(_near(_SPIRAL, a), _near(_SPIRAL[:2, :2], b), q)


@tried_on(_sylvester_example, (2, 3, 3), (2, 2, 2), (2, 3, 2))
@vjp_rule(ops.sylvester)
def sylvester_vjp(g: Tensor, out: Tensor, a: Tensor, b: Tensor, q: Tensor) -> Cotangents:
    back = ops.sylvester(each_transposed(a), each_transposed(b), g)
    return -back @ each_transposed(out), -each_transposed(out) @ back, back


@tried_on(lambda a, q: ops.stein(_near(_SPIRAL / 8, a), q, method=None), (3, 3), (3, 3))
@vjp_rule(ops.stein)
def stein_vjp(g: Tensor, out: Tensor, a: Tensor, q: Tensor, *, method: str | None) -> Cotangents:
    back = ops.stein(each_transposed(a), g, method=method)
    on_left = back @ conjugated(a) @ each_transposed(out)
    return on_left + conjugated(each_transposed(back) @ a @ out), back


def _hermitian_part(x: Tensor) -> Tensor:
    return (x + adjoint(x)) / 2


def _riccati_example(*, discrete: bool) -> Example:
    def function(*operands: Tensor) -> Tensor:
        eye = np.eye(3, dtype=np.float32)
        centres = _SPIRAL / 4, _SPIRAL[:, :2], 2 * eye, eye[1:, 1:], 0 * eye[:, :2]
        return ops.riccati(*map(_near, centres, operands), discrete=discrete, balanced=True)

    return Example(function, (3, 3), (3, 2), (3, 3), (2, 2), (3, 2))


@tried_on_each([_riccati_example(discrete=True), _riccati_example(discrete=False)])
@vjp_rule(ops.riccati)
def riccati_vjp(
    g: Tensor, out: Tensor, *operands: Tensor, discrete: bool, balanced: bool
) -> Cotangents:
    """The gain is optimal, so only the closed loop's Lyapunov equation has to be differentiated."""
    a, b, _, r, s = operands
    r, reach, ascent = _hermitian_part(r), adjoint(b) @ out, _hermitian_part(conjugated(g))
    if discrete:
        gain = solve(r + reach @ b, reach @ a + adjoint(s), transposed=False)
        closed = a - b @ gain
        back = ops.stein(closed, ascent, method=None)
        for_a = 2 * out @ closed @ back
    else:
        gain = solve(r, reach + adjoint(s), transposed=False)
        closed = a - b @ gain
        back = ops.sylvester(closed, adjoint(closed), -ascent)
        for_a = 2 * out @ back
    spread = back @ adjoint(gain)
    ascents = for_a, -for_a @ adjoint(gain), back, gain @ spread, -2 * spread
    return list(map(conjugated, ascents))


@tried_on(lambda a: ops.sqrtm(_near(_SPIRAL, a)), (3, 3))
@vjp_rule(ops.sqrtm)
def sqrtm_vjp(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    return _for(a, ops.sylvester(each_transposed(out), each_transposed(out), g))


@tried_on(lambda a: ops.logm(_near(_SPIRAL, a)), (3, 3))
@tried_on(lambda a, step: ops.logm(_near(_SPIRAL, a), step), (3, 3), (3, 3), dtype=complex)
@vjp_rule(ops.logm)
def logm_vjp(g: Tensor, out: Tensor, a: Tensor, *directions: Tensor) -> Cotangents:
    """As for `expm`, these are derivatives of a trace, and so symmetric in their directions."""

    def along(*steps: Tensor) -> Tensor:
        return each_transposed(ops.logm(a, *steps, each_transposed(g)))

    others = [along(*directions[:i], *directions[i + 1 :]) for i in range(len(directions))]
    return [_for(a, along(*directions)), *others]
