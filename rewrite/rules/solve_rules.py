"""Solves, inverses, determinants and norms: their VJPs, and how they share a factorisation."""

from __future__ import annotations

import numpy as np

from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.rule import Pair, decomposition, vjp_rule
from gradsmith.rewrite.rules.examples import Example, tried_on, tried_on_each
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import solving as ops
from gradsmith.symbolic.ops.contraction import contract_by
from gradsmith.symbolic.ops.shape import cast_to, spread
from gradsmith.symbolic.ops.solving import (
    cofactor,
    det,
    each_transposed,
    inv,
    norm_root,
    slogdet,
    solve,
)
from gradsmith.symbolic.ops.ufuncs import sqrt
from gradsmith.symbolic.tracer.tensor import Tensor

_SMALL = 32  # the widest matrices whose stacks are left to NumPy's own loop


def regular(a: Tensor) -> Tensor:
    """A well-conditioned matrix for examples."""
    return np.tanh(a) + (a.shape[-1] + 1) * np.eye(a.shape[-1], dtype=a.dtype)[::-1]


def _square(function: Function) -> list[Example]:
    return [
        *[Example(lambda a: function(regular(a)), shape) for shape in ("ii", "bii")],
        Example(lambda a: function(regular(a)), "ii", dtype=complex),
    ]


_SOLVES = [
    Example(lambda a, b: solve(regular(a), b, transposed=False), "ii", "i"),
    Example(lambda a, b: solve(regular(a), b, transposed=True), "ii", "ij", dtype=complex),
    Example(lambda a, b: solve(regular(a), b, transposed=True), "bii", "bi"),
    Example(lambda a, b: solve(regular(a), b, transposed=False), "bii", "bij"),
]
_INVERSES = _square(lambda a: inv(a, checked=True))
_COFACTORS = [
    *_square(cofactor),
    Example(lambda u, v: cofactor(u @ v), (3, 2), (2, 3)),
    Example(cofactor, "bii", "bii"),
    Example(cofactor, (4, 4), (4, 4), (4, 4), dtype=complex),
]


def outer_sum(u: Tensor, v: Tensor, a: Tensor) -> Tensor:
    """`u @ v.T` for right-hand sides of `a`, which may be vectors."""
    batch, columns = tuple(range(a.ndim - 2)), "k"[: u.ndim - a.ndim + 1]
    return contract_by(u, (*batch, "i", *columns), v, (*batch, "j", *columns), (*batch, "i", "j"))


def _over_matrix(g: Tensor, a: Tensor) -> Tensor:
    return spread(cast_to(g, a.dtype), (a.ndim - 2, a.ndim - 1), a._type.shape)


@tried_on_each(_SOLVES)
@vjp_rule(solve)
def solve_vjp(
    g: Tensor, out: Tensor, a: Tensor, b: Tensor, *, transposed: bool, request: Request
) -> Pair:
    back = solve(a, g, transposed=not transposed)
    if request.masked[0]:  # a solve would spread NaN over the zeros of a discarded result
        is_finite = np.isfinite(a).all((-2, -1))
        is_finite = spread(is_finite, range(a.ndim - 2, b.ndim), b._type.shape)
        back = ew.where(is_finite, back, g * ew.where(is_finite, 0, np.nan))
    return outer_sum(out, -back, a) if transposed else outer_sum(-back, out, a), back


@tried_on_each(_INVERSES)
@vjp_rule(inv)
def inv_vjp(g: Tensor, out: Tensor, a: Tensor, *, checked: bool) -> Tensor:
    return -(each_transposed(out) @ g @ each_transposed(out))


@tried_on_each(_square(slogdet))
@vjp_rule(slogdet)
def slogdet_vjp(g: Pair, out: Pair, a: Tensor) -> Tensor:
    weight = g[1]
    if a.dtype.kind == "c":  # the sign is a phase, which turns with the matrix
        weight = weight + 1j * np.imag(g[0] * out[0])
    return _over_matrix(weight, a) * each_transposed(inv(a, checked=False))


@tried_on_each(_square(det))
@tried_on(lambda u, v: det(u @ v), (3, 2), (2, 3))
@vjp_rule(det)
def det_vjp(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    return _over_matrix(g, a) * cofactor(a)


@tried_on_each(_COFACTORS)
@vjp_rule(cofactor)
def cofactor_vjp(g: Tensor, out: Tensor, a: Tensor, *directions: Tensor) -> list[Tensor]:
    """The derivatives of `det` are symmetric in their directions, and `g` is one more."""
    others = [(*directions[:i], *directions[i + 1 :]) for i in range(len(directions))]
    return [cofactor(a, *rest, g) for rest in (directions, *others)]


def _is_stack_of_small(a: Tensor) -> bool:
    width = a._type.shape[-1]
    return a.ndim > 2 and (type(width) is not int or width <= _SMALL)


def _factors(a: Tensor) -> Pair:
    return ops.factorise(a, may_use_cholesky=True)


@tried_on_each(_SOLVES)
@decomposition(solve, keeps_derivatives=False)
def solve_by_factors(a: Tensor, b: Tensor, *, transposed: bool) -> Tensor:
    if _is_stack_of_small(a):
        return ops.stack_solve(a, b, transposed=transposed)
    factors, pivots = _factors(a)
    return ops.factored_solve(ops.unless_singular(factors), pivots, b, transposed=transposed)


@tried_on_each(_INVERSES)
@decomposition(inv, keeps_derivatives=False)
def inv_by_factors(a: Tensor, *, checked: bool) -> Tensor:
    if _is_stack_of_small(a):
        return ops.stack_inverse(a, checked=checked)
    factors, pivots = _factors(a)
    inverse = ops.factored_inverse(factors, pivots)
    return ops.unless_singular(inverse, factors) if checked else inverse


@tried_on_each(_square(slogdet))
@decomposition(slogdet, keeps_derivatives=False)
def slogdet_by_factors(a: Tensor) -> Pair:
    return ops.stack_slogdet(a) if _is_stack_of_small(a) else ops.factored_slogdet(*_factors(a))


@tried_on_each(_square(det))
@decomposition(det, keeps_derivatives=False)
def det_by_slogdet(a: Tensor) -> Tensor:
    sign, log = slogdet(a)
    return sign * np.exp(log)  # as NumPy computes it


@tried_on_each(_COFACTORS)
@decomposition(cofactor, keeps_derivatives=False)
def cofactor_by_inverse(a: Tensor, *directions: Tensor) -> Tensor:
    if directions:
        return ops.cofactor_derivative(a, *directions)
    return ops.cofactor_from_inverse(a, det(a), inv(a, checked=False))


@vjp_rule(norm_root)
def norm_root_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g / ew.where(ew.equal(out, 0), np.inf, 2 * out)


@decomposition(norm_root, keeps_derivatives=False)
def norm_root_is_sqrt(x: Tensor) -> Tensor:
    return sqrt(x)
