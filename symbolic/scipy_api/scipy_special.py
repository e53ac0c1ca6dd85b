"""The functions of scipy.special that are not one op each."""

from __future__ import annotations

import math
import operator
import pkgutil
from collections.abc import Callable

import numpy as np

from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.numpy_api.arguments import checked, in_float64, inexact, refuse_unless
from gradsmith.symbolic.numpy_api.axes import AxisLike, kept_shape, some_axes
from gradsmith.symbolic.ops import activations as act
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.elementwise import overloads_ufunc, promotion_dtype
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.shape import cast_to, reshape_to, stop_gradient
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor


def _stands_for(name: str, function: Callable[..., Tensor]) -> None:
    """Register `function` as a ufunc of scipy.special, with that ufunc's dtypes."""
    resolve = sp.like_ufunc(name)

    @overloads_ufunc(f"scipy.special.{name}")
    def call(*operands: Operand) -> Tensor:
        dtype = resolve(*[promotion_dtype(as_tensor(x)) for x in operands])[-1]
        return function(*[cast_to(x, dtype) for x in operands])


def huber(delta: Tensor, residual: Tensor) -> Tensor:
    size = abs(residual)
    inside = ew.where(size <= delta, residual, 0)
    loss = ew.where(size <= delta, 0.5 * inside**2, delta * (size - 0.5 * delta))
    return ew.where(delta < 0, np.inf, loss)


def kl_div(x: Tensor, y: Tensor) -> Tensor:
    entropy = sp.rel_entr(x, y)
    divergence = entropy - x + y
    is_outside = (entropy == np.inf) & ((x < 0) | (y <= 0))
    return with_value(ew.where(is_outside, np.inf, divergence), divergence)


def _for_exp(value: Operand, call: str) -> Tensor:
    """The operand in the dtype of its exponential."""
    x = as_tensor(value)
    refuse_unless(x.dtype.kind != "c", f"scipy.special.{call} of complex numbers")
    return cast_to(x, np.exp.resolve_dtypes((x.dtype, None))[0])


_stands_for("expit", act.sigmoid)
_stands_for("log_expit", lambda x: -act.softplus(-x))
_stands_for("expm1", uf.expm1)
_stands_for("log1p", uf.log1p)
_stands_for("exp2", uf.exp2)
_stands_for("cbrt", uf.cbrt)
_stands_for("huber", huber)
_stands_for("kl_div", kl_div)
_stands_for("yn", lambda n, x: sp.yv(uf.trunc(n), x))
_stands_for("kn", lambda n, x: sp.kv(uf.trunc(n), x))


@overloads_ufunc("scipy.special.wofz")
def wofz(z: Operand) -> Tensor:
    """Faddeeva's function is erfcx(-iz)."""
    z = as_tensor(z)
    z = cast_to(z, pkgutil.resolve_name("scipy.special:wofz").resolve_dtypes((z.dtype, None))[-1])
    return sp.erfcx(uf.complex_(uf.imag(z), -ew.real(z)))


@overloads("scipy.special.softplus")
def softplus(x: Operand) -> Tensor:
    x = as_tensor(x)
    return act.softplus(_for_exp(inexact(x) if x.dtype == bool else x, "softplus"))


@overloads("scipy.special.polygamma")
def polygamma(n: Operand, x: Operand) -> Tensor:
    n, x = as_tensor(n), in_float64(x, "scipy.special.polygamma")
    refuse_unless(n.dtype.kind in "iu", "polygamma of an order that is not an integer")
    scale = ew.where(n < 0, np.nan, 2 * (n % 2) - 1.0) * sp.gamma(n + 1.0)
    return ew.where(n == 0, sp.psi(x), scale * sp.zeta(ew.maximum(n, 1) + 1, x))


@overloads("scipy.special.multigammaln")
def multigammaln(a: Operand, d: int) -> Tensor:
    a, d = as_tensor(a), operator.index(d)
    message = f"multigammaln needs a > 0.5 * (d - 1), which is {(d - 1) / 2}"
    a = checked(a, ~(a <= (d - 1) / 2), ValueError, message)
    total = sp.gammaln(a[..., None] - np.arange(d) / 2).sum(axis=-1)
    return total + d * (d - 1) / 4 * math.log(math.pi)


@overloads("scipy.special.factorial")
def factorial(n: Operand, exact: bool = False) -> Tensor:
    refuse_unless(not exact, "factorial with exact=True")
    n = in_float64(n, "scipy.special.factorial")
    return ew.where(n < 0, 0, sp.gamma(n + 1))


@overloads("scipy.special.comb")
def comb(N: Operand, k: Operand, *, exact: bool = False) -> Tensor:
    refuse_unless(not exact, "comb with exact=True")
    n, k = as_tensor(N), as_tensor(k)
    return ew.where((k <= n) & (k >= 0), sp.binom(n, k), 0)


def over_axes(op: Op, x: Operand, axis: AxisLike, *rest: Tensor) -> Tensor:
    """An op of the softmax kind, on any real operand and for any `axis` argument."""
    x = inexact(as_tensor(x))
    axes = () if not x.ndim and axis in (0, -1) else tuple(sorted(some_axes(axis, x.ndim)))
    if axes:
        return op(x, *rest, axes=axes)
    shape = x._type.shape
    return reshape_to(op(reshape_to(x, (1, *shape)), *rest, axes=(0,)), shape)


@overloads("scipy.special.softmax")
def softmax(x: Operand, axis: AxisLike = None) -> Tensor:
    return over_axes(act.softmax, _for_exp(x, "softmax"), axis)


@overloads("scipy.special.log_softmax")
def log_softmax(x: Operand, axis: AxisLike = None) -> Tensor:
    return over_axes(act.log_softmax, _for_exp(x, "log_softmax"), axis)


@overloads("scipy.special.logsumexp")
def logsumexp(
    a: Operand,
    axis: AxisLike = None,
    b: Operand | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    a = _for_exp(inexact(as_tensor(a)), "logsumexp")
    a = a if a.ndim else reshape_to(a, (1,))
    if b is None and not return_sign:
        result = over_axes(act.logsumexp, a, axis)
        return reshape_to(result, kept_shape(a, some_axes(axis, a.ndim))) if keepdims else result
    b = as_tensor(1 if b is None else b)
    # Any shift cancels; that of the terms with a weight keeps those in range.
    top = stop_gradient(ew.where(b == 0, -np.inf, a)).max(axis, keepdims=True, initial=-np.inf)
    top = ew.where(uf.isfinite(top), top, 0)
    is_dropped = (b == 0) & ~(a - top < np.log(np.finfo(a.dtype).max))
    powers = uf.exp(ew.where(is_dropped, -np.inf, a - top))
    terms = ew.masked_multiply(b, powers, masks=(True, False))  # which no rule shifts again
    total = terms.sum(axis=axis, keepdims=keepdims)
    result = uf.log(abs(total) if return_sign else total) + reshape_to(top, total._type.shape)
    return (result, uf.sign(total)) if return_sign else result
