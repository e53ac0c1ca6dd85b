"""The logistic function and its kin.

Each slope is an op of its own, so no order of derivative falls back on `s * (1 - s)`, which is 0
in the upper tail. Lowering then chooses between two exponentials for all of them together:
`tail(x)`, which is accurate in both tails, and a capped exp(x), which takes fewer passes.
"""

from __future__ import annotations

import math

import numpy as np

from gradsmith.rewrite.rule import Sides, algebra, decomposition, vjp_rule
from gradsmith.rewrite.rules.arithmetic import gated
from gradsmith.rewrite.rules.examples import Example, tried_on_each
from gradsmith.symbolic.ops import activations as act
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.tracer.tensor import Tensor


def _capped(x: Tensor) -> Tensor:
    """`x`, cut off where the sigmoid has long been rounded to 1 and exp has not yet overflowed."""
    limits = np.finfo(x.dtype)
    return ew.minimum(x, int(min(8 - math.log(limits.eps), np.log(limits.max) - 1)))


@decomposition(act.tail)
def tail_by_cases(x: Tensor) -> Tensor:
    return uf.exp(ew.where(x > 0, -x, x))


@decomposition(act.tail, keeps_derivatives=False)
def tail_by_absolute(x: Tensor) -> Tensor:
    return uf.exp(-abs(x))


@algebra()
def absolute_is_even(x: Tensor) -> Sides:
    return abs(-x), abs(x)


@vjp_rule(act.sigmoid)
def sigmoid_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * act.sigmoid_grad(x)


@decomposition(act.sigmoid)
def sigmoid_by_cases(x: Tensor) -> Tensor:
    return ew.where(x > 0, 1 / (1 + act.tail(x)), act.tail(x) / (1 + act.tail(x)))


@decomposition(act.sigmoid, keeps_derivatives=False)
def sigmoid_without_select(x: Tensor) -> Tensor:
    return ew.maximum(act.tail(x), x > 0) / (1 + act.tail(x))


@decomposition(act.sigmoid, keeps_derivatives=False)
def sigmoid_by_capped_exp(x: Tensor) -> Tensor:
    return uf.exp(_capped(x)) / (1 + uf.exp(_capped(x)))


@vjp_rule(act.sigmoid_grad)
def sigmoid_grad_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * act.sigmoid_derivative(x, order=2)


@decomposition(act.sigmoid_grad)
def sigmoid_grad_by_tail(x: Tensor) -> Tensor:
    return act.tail(x) / (1 + act.tail(x)) ** 2


_ORDERS = [Example(lambda x, n=n: act.sigmoid_derivative(x, order=n), "i") for n in (2, 3)]


@tried_on_each(_ORDERS)
@vjp_rule(act.sigmoid_derivative)
def sigmoid_derivative_vjp(g: Tensor, out: Tensor, x: Tensor, *, order: int) -> Tensor:
    return g * act.sigmoid_derivative(x, order=order + 1)


@tried_on_each(_ORDERS)
@decomposition(act.sigmoid_derivative)
def sigmoid_derivative_by_polynomial(x: Tensor, *, order: int) -> Tensor:
    """A polynomial in the slope p, times t = 1 - 2 sigmoid(x) at even orders.

    The coefficients follow from p' = p t, t' = -2 p and t**2 = 1 - 4 p.
    """
    terms = [1]  # of p, p**2 and so on
    for n in range(2, order + 1):
        own = [k * c for k, c in enumerate(terms, 1)]
        carried = [-(4 * k + 2) * c for k, c in enumerate(terms, 1)]
        terms = [a + b for a, b in zip([*own, 0], [0, *carried], strict=True)] if n % 2 else own
    slope = act.sigmoid_grad(x)
    result = float(terms[-1]) * slope
    for term in reversed(terms[:-1]):
        result = (result + float(term)) * slope
    return result if order % 2 else result * uf.tanh(-0.5 * x)  # 1 - 2 sigmoid(x) cancels near 0


@vjp_rule(act.softplus)
def softplus_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * act.sigmoid(x)


@decomposition(act.softplus)
def softplus_by_cases(x: Tensor) -> Tensor:
    return ew.where(x > 0, x, 0) + uf.log1p(act.tail(x))


@decomposition(act.softplus, keeps_derivatives=False)
def softplus_without_select(x: Tensor) -> Tensor:
    return ew.maximum(x, 0) + uf.log1p(act.tail(x))


@decomposition(act.softplus, keeps_derivatives=False)
def softplus_by_capped_exp(x: Tensor) -> Tensor:
    return ew.maximum(uf.log1p(uf.exp(_capped(x))), x)


def _lost_beside_one(x: Tensor) -> Tensor:
    """The rounding error of 1 + x. With it, a log gives log1p, and faster than NumPy's own."""
    return x - ((1 + x) - 1)


@decomposition(act.softplus, keeps_derivatives=False)
def softplus_by_log_of_tail(x: Tensor) -> Tensor:
    # The logarithm's slope is between a half and 1 here, so the error needs no scaling.
    return ew.maximum(x, 0) + (uf.log(1 + act.tail(x)) + _lost_beside_one(act.tail(x)))


@decomposition(act.softplus, keeps_derivatives=False)
def softplus_by_log_of_capped_exp(x: Tensor) -> Tensor:
    grown = uf.exp(_capped(x))
    return ew.maximum(uf.log(1 + grown) + _lost_beside_one(grown) / (1 + grown), x)


@vjp_rule(act.log1mexp)
def log1mexp_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g * uf.exp(x) / (0 - uf.expm1(x))


@decomposition(act.log1mexp)
def log1mexp_by_cases(x: Tensor) -> Tensor:
    is_near = x > -1
    near, far = ew.where(is_near, x, -1), ew.where(is_near, -1, x)
    return ew.where(is_near, uf.log(-uf.expm1(near)), uf.log1p(-uf.exp(far)))


@vjp_rule(act.log_cosh)
def log_cosh_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * uf.tanh(x)


@decomposition(act.log_cosh, keeps_derivatives=False)
def log_cosh_is_linear_far_out(x: Tensor) -> Tensor:
    near = _capped(abs(x))
    return uf.log1p(2 * uf.sinh(0.5 * near) ** 2) + (abs(x) - near)


@vjp_rule(act.silu)
def silu_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * act.silu_grad(x)


@decomposition(act.silu)
def silu_is_gated(x: Tensor) -> Tensor:
    return x * act.sigmoid(x)


@vjp_rule(act.silu_grad)
def silu_grad_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * act.silu_double_grad(x)


@decomposition(act.silu_grad)
def silu_grad_by_product_rule(x: Tensor) -> Tensor:
    return act.sigmoid(x) + x * act.sigmoid_grad(x)


@decomposition(act.silu_grad, keeps_derivatives=False)
def silu_grad_by_capped_exp(x: Tensor) -> Tensor:
    return act.sigmoid(x) * (1 + _capped(x) / (1 + uf.exp(_capped(x))))


@vjp_rule(act.silu_double_grad)
def silu_double_grad_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * (3 * act.sigmoid_derivative(x, order=2) + x * act.sigmoid_derivative(x, order=3))


@decomposition(act.silu_double_grad)
def silu_double_grad_by_product_rule(x: Tensor) -> Tensor:
    return act.sigmoid_grad(x) * (2 + x * (1 - 2 * act.sigmoid(x)))


@vjp_rule(uf.tanh)
def tanh_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    if uf.is_complex(x):
        return g / uf.cosh(x) / uf.cosh(x)
    return g * act.tanh_grad(x)  # 1 - out**2 cancels to zero in the tails


@vjp_rule(act.tanh_grad)
def tanh_grad_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * act.tanh_double_grad(x)


@decomposition(act.tanh_grad)
def tanh_grad_is_sigmoid_grad(x: Tensor) -> Tensor:
    return 4 * act.sigmoid_grad(2 * x)


@decomposition(act.tanh_grad, keeps_derivatives=False)
def tanh_grad_by_exp(x: Tensor) -> Tensor:
    decay = uf.exp(-abs(x))
    return (decay / (0.5 + 0.5 * decay**2)) ** 2


@decomposition(act.tanh_double_grad)
def tanh_double_grad_is_product(x: Tensor) -> Tensor:
    return -2 * uf.tanh(x) * act.tanh_grad(x)


@vjp_rule(act.relu, discards=True)
def relu_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return gated(g, act.relu_grad(x))


@decomposition(act.relu)
def relu_by_cases(x: Tensor) -> Tensor:
    return gated(x, act.relu_grad(x))


@decomposition(act.relu, keeps_derivatives=False)
def relu_is_maximum(x: Tensor) -> Tensor:
    return ew.maximum(x, 0)


@decomposition(act.relu_grad)
def relu_grad_by_rounding(x: Tensor) -> Tensor:
    return uf.ceil(ew.minimum(ew.maximum(x, 0), 1))  # unlike x > 0, this keeps a NaN


@decomposition(act.leaky_relu)
def leaky_relu_by_cases(x: Tensor, slope: Tensor) -> Tensor:
    return ew.where(x > 0, x, slope * x)


@decomposition(act.elu)
def elu_by_cases(x: Tensor, alpha: Tensor) -> Tensor:
    return ew.where(x > 0, x, alpha * uf.expm1(ew.where(x > 0, 0, x)))


@vjp_rule(act.softsign)
def softsign_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g / (1 + abs(x)) / (1 + abs(x))  # the quotient rule cancels in the tails


@decomposition(act.softsign)
def softsign_is_quotient(x: Tensor) -> Tensor:
    return x / (1 + abs(x))
