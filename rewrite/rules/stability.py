"""Identities of special functions, whose written forms overflow, cancel or have a false kink.

A rule removes the form that it matched, so a larger pattern is written in terms of what the smaller
ones leave: `log(1 + exp(x))` becomes `log1p(exp(x))`, and only that becomes `softplus(x)`. The
rules run again on what the analyses of `rewrite/stabilise/` leave, which is where a quotient by
`1 + exp(x)` becomes a sigmoid.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from gradsmith.rewrite.patterns import Match
from gradsmith.rewrite.rule import Maybe, Sides, on_reals, stability
from gradsmith.rewrite.rules.examples import tried_on
from gradsmith.symbolic.ir.leaves import constant, fill_value
from gradsmith.symbolic.ops import activations as act
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.activations import sigmoid, softplus
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.special import exprel
from gradsmith.symbolic.ops.ufuncs import exp, expm1, log, log1p, tanh
from gradsmith.symbolic.tracer.tensor import Tensor


@tried_on(lambda x: log(1 + x), "i")
@tried_on(lambda x: log(1 - x), "i")
@tried_on(lambda x: uf.log2(1 + x), "i")
@tried_on(lambda x: uf.log10(1 + x), "i")
@stability(
    "log(constant + x)",
    "log(constant - x)",
    "log2(constant + x)",
    "log10(constant + x)",
    when=[on_reals],
)
def log_of_one_plus(match: Match, x: Tensor) -> Maybe:
    if fill_value(*match[constant]) != 1:
        return None
    result = log1p(-x if match[ew.subtract] else x)
    return result if match[log] else result / math.log(2 if match[uf.log2] else 10)


@tried_on(lambda x: exp(x) - 1, "i")
@tried_on(lambda x: -1 + exp(x), "i")
@tried_on(lambda x: 1 - exp(x), "i")
@stability("exp(x) - constant", "constant + exp(x)", "constant - exp(x)", when=[on_reals])
def exp_minus_one(match: Match, x: Tensor) -> Maybe:
    if fill_value(*match[constant]) != (-1 if match[ew.add] else 1):
        return None
    is_mirrored = bool(match[ew.subtract]) and match.root.operands[0].op is constant
    return 0 - expm1(x) if is_mirrored else expm1(x)  # a negation would give -0.0


@stability("a * exp(x) - a", "a - a * exp(x)", when=[on_reals])
def multiple_of_exp_minus_one(match: Match, x: Tensor, a: Tensor) -> Tensor:
    return a * (expm1(x) if match.root.operands[0].operands else 0 - expm1(x))


@stability()
def log_of_one_minus_exp(x: Tensor) -> Sides:
    return log1p(-exp(x)), act.log1mexp(x)


@stability()
def inverse_softplus(x: Tensor) -> Sides:
    return log(expm1(x)), x + act.log1mexp(-x)


@stability()
def log_of_one_plus_exp(x: Tensor) -> Sides:
    return [log1p(exp(x)), uf.logaddexp(0, x), uf.logaddexp(x, 0)], softplus(x)


# ---- quotients whose hole at 0 is filled in. Near it, the slope of the quotient cancels.


def _filled_in(x: Tensor, top: Callable[[Tensor], Tensor]) -> list[Tensor]:
    is_zero, is_not = ew.equal(x, 0), ew.not_equal(x, 0)
    safe = ew.where(is_zero, 1, x)
    quotients = [top(x) / x, top(x) / safe, top(safe) / safe]
    return [*[ew.where(is_zero, 1, y) for y in quotients], ew.where(is_not, quotients[0], 1)]


def _quotient_or_one(top: Tensor, x: Tensor) -> Tensor:
    return ew.masked_divide(top, x) + ew.equal(x, 0)


@stability(when=[on_reals])
def sinc_by_cases(x: Tensor) -> Sides:
    return _filled_in(x, uf.sin), with_value(_quotient_or_one(uf.sin(x), x), uf.sinc(x / math.pi))


@stability(when=[on_reals])
def exprel_by_cases(x: Tensor) -> Sides:
    return _filled_in(x, expm1), with_value(_quotient_or_one(expm1(x), x), exprel(x))


@stability(when=[on_reals])
def mirrored_exprel_by_cases(x: Tensor) -> Sides:
    value = _quotient_or_one(-expm1(-x), x)
    return _filled_in(x, lambda y: 0 - expm1(-y)), with_value(value, exprel(-x))


# ---- the sigmoid


@stability()
def double_negation(x: Tensor) -> Sides:
    return ew.negative(-x), x


@stability()
def complement_of_sigmoid(x: Tensor) -> Sides:
    return [1 - sigmoid(x), exp(-x) * sigmoid(x)], sigmoid(-x)


@stability()
def odds_times_complement(x: Tensor) -> Sides:
    return exp(x) * sigmoid(-x), sigmoid(x)


@stability()
def slope_of_sigmoid(x: Tensor) -> Sides:
    return sigmoid(x) * sigmoid(-x), act.sigmoid_grad(x)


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


@stability(when=[on_reals])
def half_angle_tanh_by_exp(x: Tensor) -> Sides:
    return [expm1(x) / (1 + exp(x)), expm1(x) * sigmoid(-x)], tanh(0.5 * x)


@tried_on(lambda x: 1 + tanh(x), "i")
@tried_on(lambda x: 1 - tanh(x), "i")
@tried_on(lambda x: 0.5 + 0.5 * tanh(x), "i")
@tried_on(lambda x: 3 - 3 * tanh(x), "i")
@stability(
    *[f"constant {sign} {scale}tanh(x)" for sign in "+-" for scale in ("", "constant * ")],
    when=[on_reals],
)
def shifted_tanh_is_sigmoid(match: Match, x: Tensor) -> Maybe:
    shift, scale, *_ = [*map(fill_value, match[constant]), 1]
    if not (shift and scale and abs(shift) == abs(scale) < 1e30):
        return None
    rising = sigmoid((2 if (shift == scale) == bool(match[ew.add]) else -2) * x)
    return rising if shift == 0.5 else 2 * shift * rising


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
def softplus_less_a_term_in_pieces(x: Tensor, y: Tensor) -> Sides:
    """softplus(x) - y would cancel. These pieces are both taken from the left at 0, so they fit."""
    return [ramp - y + _bump(x) for ramp in _ramps(x)], act.relu(x) - y + log1p(act.tail(x))


@stability()
def softplus_plus_a_term_in_pieces(x: Tensor, y: Tensor) -> Sides:
    return ew.maximum(x, 0) + y + _bump(x), act.relu(x) + y + log1p(act.tail(x))


@stability()
def mirrored_softplus_in_pieces(x: Tensor) -> Sides:
    return [ew.maximum(-x, 0) + _bump(x), ew.maximum(0, -x) + _bump(x)], softplus(-x)


@stability()
def log_sigmoid_in_pieces(x: Tensor) -> Sides:
    return [ew.minimum(x, 0) - _bump(x), ew.minimum(0, x) - _bump(x)], -softplus(-x)


@stability()
def logaddexp_in_pieces(x: Tensor, y: Tensor) -> Sides:
    top = ew.maximum(x, y)
    forms = [top + _bump(x - y), ew.maximum(y, x) + _bump(x - y)]
    return [*forms, top + softplus(ew.minimum(x, y) - top)], uf.logaddexp(x, y)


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
