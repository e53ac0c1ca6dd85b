"""Functions with kinks and steps, and the parts of complex numbers."""

from __future__ import annotations

import numpy as np

from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.patterns import Match
from gradsmith.rewrite.rule import Maybe, Pair, algebra, decomposition, on_reals, vjp_rule
from gradsmith.rewrite.rules.arithmetic import gated
from gradsmith.rewrite.rules.examples import Example, tried_on, tried_on_each
from gradsmith.symbolic.ir.leaves import constant, fill_value
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.activations import relu_grad
from gradsmith.symbolic.ops.shape import zero_cotangent
from gradsmith.symbolic.ops.special import gammasgn
from gradsmith.symbolic.ops.ufuncs import indicator, share_of_larger
from gradsmith.symbolic.tracer.tensor import Tensor


def _flat(x: Tensor) -> Tensor:
    return zero_cotangent(x._type)


def _shared(g: Tensor, first: Tensor, second: Tensor, request: Request) -> Pair:
    return gated(g, first), gated(g, 1 - first if request.wanted[0] else second)


@vjp_rule(ew.maximum, discards=True)
def maximum_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor, *, request: Request) -> Pair:
    return _shared(g, share_of_larger(x, y), share_of_larger(y, x), request)


@vjp_rule(ew.minimum, discards=True)
def minimum_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor, *, request: Request) -> Pair:
    return _shared(g, share_of_larger(y, x), share_of_larger(x, y), request)


@vjp_rule(uf.fmax, uf.fmin, discards=True)
def extreme_ignoring_nan_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    ties = ew.where(uf.isnan(out), np.nan, indicator(x == out, x) + (y == out))
    return gated(g, (x == out) / ties), gated(g, (y == out) / ties)


@vjp_rule(share_of_larger, ew.floor_divide)
def binary_step_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    return _flat(x), _flat(y)


@decomposition(share_of_larger)
def share_of_larger_by_comparisons(x: Tensor, y: Tensor) -> Tensor:
    is_ordered = (x >= y) | (x < y)
    return ew.where(is_ordered, 0.5 * (indicator(x > y, x) + (x >= y)), np.nan)


@tried_on_each([Example(lambda x, c=c: share_of_larger(x, c), "i") for c in (0, 1)])
@algebra("share_of_larger(x, constant)", "share_of_larger(constant, x)", when=[on_reals])
def share_against_a_bound_by_sign(match: Match, x: Tensor) -> Maybe:
    """The difference from a moderate constant neither overflows nor meets inf - inf."""
    bound = fill_value(match[constant][0])
    if bound is None or not abs(bound) < np.sqrt(np.finfo(x.dtype).max) / 16:
        return None
    half = -0.5 if match.root.operands[0].op is constant else 0.5
    return 0.5 + half * uf.sign(x - bound if bound else x)


@vjp_rule(uf.absolute)
def absolute_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * (ew.conjugate(uf.sign(x)) if uf.is_complex(x) else uf.sign(x))


@vjp_rule(uf.sign)
def sign_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    if not uf.is_complex(x):
        return _flat(x)
    return ew.where(x == 0, _flat(x), 1j * uf.imag(g * out) / ew.where(x == 0, 1, x))


@vjp_rule(uf.copysign)
def copysign_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    return g * (uf.sign(x) * uf.sign(out)), _flat(y)


@vjp_rule(uf.heaviside, discards=True)
def heaviside_vjp(g: Tensor, out: Tensor, x: Tensor, at_zero: Tensor) -> Pair:
    return _flat(x), ew.where(x == 0, g, _flat(g))


@vjp_rule(uf.floor, uf.ceil, uf.trunc, uf.rint, relu_grad, gammasgn)
def step_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return _flat(x)


@tried_on(lambda x: uf.round_(x, decimals=1), "i")
@vjp_rule(uf.round_)
def round_vjp(g: Tensor, out: Tensor, x: Tensor, *, decimals: int) -> Tensor:
    return _flat(x)


@vjp_rule(uf.remainder)
def remainder_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    return g, -g * (x // y)


@vjp_rule(uf.fmod)
def fmod_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    return g, -g * uf.rint((x - out) / y)  # trunc(x / y) is off by one where the quotient rounds up


@vjp_rule(uf.fraction)
def fraction_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g


@vjp_rule(uf.nextafter)
def nextafter_vjp(g: Tensor, out: Tensor, x: Tensor, toward: Tensor) -> Pair:
    return g, _flat(toward)


@tried_on(lambda x: uf.ldexp(x, 3), "i")
@vjp_rule(uf.ldexp)
def ldexp_vjp(g: Tensor, out: Tensor, x: Tensor, n: Tensor) -> tuple[Tensor, None]:
    return uf.ldexp(g, n), None


@tried_on(uf.imag, "i", dtype=complex)
@vjp_rule(uf.imag)
def imag_vjp(g: Tensor, out: Tensor, z: Tensor) -> Tensor:
    return uf.complex_(0, -g)


@vjp_rule(uf.complex_)
def complex_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    return ew.real(g), -uf.imag(g)
