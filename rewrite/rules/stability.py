"""Elementwise expressions that overflow, cancel or have a false kink, and their accurate forms.

A rule removes the form that it matched, so a larger pattern is written in terms of what the smaller
ones leave: `log(1 + exp(x))` becomes `log1p(exp(x))`, and only that becomes `softplus(x)`.
"""

from __future__ import annotations

import math

import numpy as np

from gradsmith.rewrite.patterns import Match
from gradsmith.rewrite.rule import Maybe, Sides, on_reals, stability
from gradsmith.rewrite.rules.examples import Example, tried_on, tried_on_each
from gradsmith.symbolic.ir.leaves import constant, fill_value
from gradsmith.symbolic.ops import activations as act
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.activations import sigmoid, softplus
from gradsmith.symbolic.ops.shape import broadcast, spread
from gradsmith.symbolic.ops.ufuncs import exp, expm1, log, log1p, tanh
from gradsmith.symbolic.tracer.tensor import Tensor


@stability(when=[on_reals])
def log_of_one_plus(x: Tensor) -> Sides:
    return log(1 + x), log1p(x)


@stability(when=[on_reals])
def log_of_one_minus(x: Tensor) -> Sides:
    return log(1 - x), log1p(-x)


@stability(when=[on_reals])
def exp_minus_one(x: Tensor) -> Sides:
    return [exp(x) - 1, -1 + exp(x)], expm1(x)


@stability(when=[on_reals])
def one_minus_exp(x: Tensor) -> Sides:
    return 1 - exp(x), 0 - expm1(x)  # a negation would give -0.0


@stability()
def log_of_one_minus_exp(x: Tensor) -> Sides:
    return log1p(-exp(x)), act.log1mexp(x)


@stability()
def inverse_softplus(x: Tensor) -> Sides:
    return log(expm1(x)), x + act.log1mexp(-x)


@stability()
def log_of_one_plus_exp(x: Tensor) -> Sides:
    return [log1p(exp(x)), uf.logaddexp(0, x), uf.logaddexp(x, 0)], softplus(x)


@tried_on_each([Example(lambda x, op=op: op(1 + exp(x)), "i") for op in (uf.log2, uf.log10)])
@stability("log2(constant + exp(x))", "log10(constant + exp(x))", when=[on_reals])
def softplus_in_another_base(match: Match, x: Tensor) -> Maybe:
    if fill_value(*match[constant]) != 1:
        return None
    return softplus(x) / math.log(2 if match.root.op is uf.log2 else 10)


@stability()
def log_of_two_exps(x: Tensor, y: Tensor) -> Sides:
    return log(exp(x) + exp(y)), uf.logaddexp(x, y)


@stability()
def log_of_three_exps(x: Tensor, y: Tensor, z: Tensor) -> Sides:
    return log(exp(x) + exp(y) + exp(z)), uf.logaddexp(uf.logaddexp(x, y), z)


@stability()
def log_of_one_plus_two_exps(x: Tensor, y: Tensor) -> Sides:
    return [log(1 + exp(x) + exp(y)), log1p(exp(x) + exp(y))], softplus(uf.logaddexp(x, y))


# ---- the sigmoid


@stability()
def double_negation(x: Tensor) -> Sides:
    return ew.negative(-x), x


@stability()
def over_one_plus_exp(x: Tensor, y: Tensor) -> Sides:
    return y / (1 + exp(x)), y * sigmoid(-x)


@tried_on(lambda x, y: y / spread(1 + exp(x), (0,), y._type.shape), "j", "ij")
@stability("y / broadcast(constant + exp(x))", when=[on_reals])
def over_broadcast_one_plus_exp(match: Match, x: Tensor, y: Tensor) -> Maybe:
    (repeated,) = match[broadcast]
    if repeated.operands[0] is not (1 + exp(x))._node:
        return None
    return y * broadcast(sigmoid(-x), **dict(repeated.attrs))


@stability()
def reciprocal_of_one_plus_exp(x: Tensor) -> Sides:
    return uf.reciprocal(1 + exp(x)), sigmoid(-x)


@stability()
def products_that_are_sigmoid(x: Tensor) -> Sides:
    return [1 * sigmoid(x), exp(x) * sigmoid(-x)], sigmoid(x)


@stability()
def scaled_exp_over_one_plus_exp(x: Tensor, y: Tensor) -> Sides:
    return y * exp(x) * sigmoid(-x), y * sigmoid(x)


@stability()
def complement_of_sigmoid(x: Tensor) -> Sides:
    return [1 - sigmoid(x), exp(-x) * sigmoid(x)], sigmoid(-x)


@stability()
def logistic_density(x: Tensor) -> Sides:
    return exp(x) * sigmoid(-x) ** 2, act.sigmoid_grad(x)


@stability()
def mirrored_logistic_density(x: Tensor) -> Sides:
    return exp(-x) * sigmoid(x) ** 2, act.sigmoid_grad(x)


@stability()
def over_squared_one_plus_exp(x: Tensor, y: Tensor) -> Sides:
    return y / (1 + exp(x)) ** 2, y * sigmoid(-x) ** 2


@tried_on(lambda x, y: y / (1 + 10**x), "i", "i")
@stability("y / (constant + power(constant, x))", when=[on_reals])
def over_one_plus_power(match: Match, x: Tensor, y: Tensor) -> Maybe:
    """The logistic curve in another base, as in a dose-response model."""
    one, base = map(fill_value, match[constant])
    if one != 1 or base is None or not 1 < base < np.inf:
        return None
    return y * sigmoid(-np.log(base) * x)


@stability()
def share_of_two_exps(x: Tensor, y: Tensor) -> Sides:
    return exp(x) / (exp(x) + exp(y)), sigmoid(x - y)


@stability()
def gated_by_own_sigmoid(x: Tensor) -> Sides:
    return x * sigmoid(x), act.silu(x)


@stability()
def log_of_sigmoid(x: Tensor) -> Sides:
    return [log(sigmoid(x)), x - softplus(x)], -softplus(-x)


@stability()
def log_of_complement_of_sigmoid(x: Tensor) -> Sides:
    return log1p(-sigmoid(x)), -softplus(x)


@stability()
def softplus_less_its_operand(x: Tensor) -> Sides:
    return softplus(x) - x, softplus(-x)


@stability(when=[on_reals])
def tanh_by_exp(x: Tensor) -> Sides:
    return (exp(x) - exp(-x)) / (exp(x) + exp(-x)), tanh(x)


@stability()
def half_angle_tanh_by_exp(x: Tensor) -> Sides:
    return expm1(x) * sigmoid(-x), tanh(0.5 * x)


@stability()
def one_plus_tanh(x: Tensor) -> Sides:
    return 1 + tanh(x), 2 * sigmoid(2 * x)


@stability()
def one_minus_tanh(x: Tensor) -> Sides:
    return 1 - tanh(x), 2 * sigmoid(-2 * x)


@stability()
def half_plus_half_tanh(x: Tensor) -> Sides:
    return 0.5 + 0.5 * tanh(x), sigmoid(2 * x)


@stability()
def one_minus_tanh_squared(x: Tensor) -> Sides:
    return [1 - tanh(x) ** 2, 1 - tanh(x) * tanh(x)], act.tanh_grad(x)


@stability()
def log_of_one_minus_tanh_squared(x: Tensor) -> Sides:
    forms = [log1p(-(tanh(x) ** 2)), log1p(-(tanh(x) * tanh(x))), log(act.tanh_grad(x))]
    return forms, -2 * act.log_cosh(x)


@stability()
def over_cosh_squared(x: Tensor, y: Tensor) -> Sides:
    return y / uf.cosh(x) ** 2, y * act.tanh_grad(x)


@stability()
def log_of_cosh(x: Tensor) -> Sides:
    return log(uf.cosh(x)), act.log_cosh(x)


@stability()
def exp_of_minus_exp(x: Tensor) -> Sides:
    return exp(-exp(x)), act.gompertz(x)


# ---- smooth functions written in pieces, whose conventions at the joint give false derivatives


def _ramps(x: Tensor) -> list[Tensor]:
    selected = [ew.where(x > 0, x, 0), ew.where(x >= 0, x, 0), x * (x > 0)]
    halved = [(x + abs(x)) / 2, 0.5 * (x + abs(x))]
    return [ew.maximum(x, 0), ew.maximum(0, x), act.relu(x), *selected, *halved]


def _bump(x: Tensor) -> Tensor:
    return softplus(-abs(x))


@stability()
def softplus_in_pieces(x: Tensor) -> Sides:
    return [ramp + _bump(x) for ramp in _ramps(x)], softplus(x)


@stability()
def cross_entropy_in_pieces(x: Tensor, y: Tensor) -> Sides:
    """softplus(x) - y would cancel. These pieces are both taken from the left at 0, so they fit."""
    return [ramp - y + _bump(x) for ramp in _ramps(x)], act.relu(x) - y + log1p(act.tail(x))


@stability()
def mirrored_softplus_in_pieces(x: Tensor) -> Sides:
    return [ew.maximum(-x, 0) + _bump(x), ew.maximum(0, -x) + _bump(x)], softplus(-x)


@stability()
def shifted_softplus_in_pieces(x: Tensor, y: Tensor) -> Sides:
    return ew.maximum(x, 0) + y + _bump(x), act.relu(x) + y + log1p(act.tail(x))


@stability()
def log_sigmoid_in_pieces(x: Tensor) -> Sides:
    return [ew.minimum(x, 0) - _bump(x), ew.minimum(0, x) - _bump(x)], -softplus(-x)


@stability()
def logaddexp_in_pieces(x: Tensor, y: Tensor) -> Sides:
    return [ew.maximum(x, y) + _bump(x - y), ew.maximum(y, x) + _bump(x - y)], uf.logaddexp(x, y)


@stability()
def logaddexp_by_extremes(x: Tensor, y: Tensor) -> Sides:
    top = ew.maximum(x, y)
    return top + softplus(ew.minimum(x, y) - top), uf.logaddexp(x, y)


@stability()
def log_cosh_in_pieces(x: Tensor) -> Sides:
    bumps = [softplus(-2 * abs(x)), softplus(-(2 * abs(x)))]
    return [abs(x) + bump for bump in bumps], uf.logaddexp(x, -x)


@stability()
def sigmoid_in_pieces(x: Tensor) -> Sides:
    high, low = sigmoid(abs(x)), sigmoid(-abs(x))
    pieces = [ew.where(x > 0, high, low), ew.where(x >= 0, high, low), ew.where(x < 0, low, high)]
    return [*pieces, exp(ew.minimum(x, 0)) * high], sigmoid(x)


@stability(
    *[f"{op}(absolute(x))" for op in ("cos", "cosh", "log_cosh", "sigmoid_grad", "tanh_grad")],
    "sigmoid_grad(-absolute(x))",
    when=[on_reals],
)
def even_function_of_magnitude(match: Match, x: Tensor) -> Tensor:
    return match.root.op(x)


@stability()
def squared_magnitude(x: Tensor) -> Sides:
    square = ew.real(x) ** 2 + uf.imag(x) ** 2 if uf.is_complex(x) else x**2
    return [abs(x) ** 2, abs(x) * abs(x)], square


@tried_on(lambda x: abs(x) ** 4, "i")
@stability("constant_power(absolute(x))", when=[on_reals])
def even_power_of_magnitude(match: Match, x: Tensor) -> Maybe:
    exponent = match.root.attrs.exponent
    return uf.raised(x, exponent) if exponent % 2 == 0 else None


@stability()
def squared_hypot(x: Tensor, y: Tensor) -> Sides:
    return [uf.hypot(x, y) ** 2, uf.hypot(x, y) * uf.hypot(x, y)], x**2 + y**2


def _unless_negative(x: Tensor) -> Tensor:
    """What sqrt(x)**2 is, with a slope at 0 too. The sum turns -0.0 into 0.0."""
    return (x + 0) * ew.where(x < 0, x.dtype.type(np.nan), 1)


@stability(when=[on_reals])
def squared_root(x: Tensor) -> Sides:
    squares = [uf.sqrt(x) ** 2, uf.sqrt(x) * uf.sqrt(x)]
    return squares, _unless_negative(x)


@tried_on_each([Example(lambda x, p=p: uf.sqrt(x) ** p, "i") for p in (3, 4)])
@stability("constant_power(sqrt(x))", when=[on_reals])
def higher_power_of_root(match: Match, x: Tensor) -> Maybe:
    half = match.root.attrs.exponent / 2
    return uf.raised(_unless_negative(x), half) if half > 1 else None
