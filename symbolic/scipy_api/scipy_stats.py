"""Densities of scipy.stats, frozen or not. As in SciPy, they work in float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.numpy_api.arguments import checked_finite, in_float64, refuse_unless
from gradsmith.symbolic.numpy_api.linalg import cholesky
from gradsmith.symbolic.ops import library_kernels
from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops.elementwise import minimum, where
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.shape import embed_diagonal, filled, reshape_to
from gradsmith.symbolic.ops.ufuncs import exp, floor, log, log1p
from gradsmith.symbolic.scipy_api.scipy_linalg import solve_triangular
from gradsmith.symbolic.tracer.paths import followed_value, has_length_one
from gradsmith.symbolic.tracer.registry import OVERLOADS, overloads
from gradsmith.symbolic.tracer.tensor import Operand, Tensor

Method = Callable[..., Tensor]
_LARGEST_LOG = 700.0  # of a density, so that 0 times it is 0
_LOG_TWO_PI = math.log(2 * math.pi)


def _real(value: Operand) -> Tensor:
    return in_float64(value, "a distribution of scipy.stats")


def _valid(value: Operand, test: Callable[[Tensor], Tensor] = lambda x: x > 0) -> Tensor:
    """A parameter that is NaN where it fails the test, and so is its gradient."""
    value = _real(value)
    return value * where(test(value), 1, np.nan)


def _standard(x: Operand, loc: Operand, scale: Operand) -> Tensor:
    return (_real(x) - _real(loc)) / _valid(scale)


class _Density(NamedTuple):
    """exp(rest) * rising**i * (1 - falling)**j on the support, and 0 outside it."""

    is_outside: Tensor
    rest: Tensor
    rising: tuple[Tensor, Tensor] | None = None  # the exponent, then the operand
    falling: tuple[Tensor, Tensor] | None = None
    # The density by SciPy's kernel, where large parameters make its logarithm's terms cancel.
    accurate: Tensor | None = None

    def logarithm(self) -> Tensor:
        total = self.rest + sp.xlogy(*self.rising) if self.rising else self.rest
        if self.falling:
            total = total + sp.xlog1py(self.falling[0], -self.falling[1])
        return where(self.is_outside, -np.inf, total)

    def value(self) -> Tensor:
        """A power of 0 stays out of the logarithm, through which it would lose its slope."""
        powers = []
        factor: Tensor | int = 1
        for power, edge in ((self.rising, 0), (self.falling, 1)):
            if power:
                exponent, x = power
                factor = factor * where(x == edge, 1 - x if edge else x, 1) ** exponent
                power = exponent, where(x == edge, 1 - edge, x)
            powers.append(power)
        logarithm = self._replace(rising=powers[0], falling=powers[1]).logarithm()
        if self.rising:
            logarithm = where(factor == 0, minimum(logarithm, _LARGEST_LOG), logarithm)
        if self.accurate is None:
            return where(self.is_outside, 0, exp(logarithm) * factor)
        # Every derivative is a multiple of the density, so they gain its accuracy.
        is_usable = (factor == 1) & (self.accurate > 0) & (self.accurate < np.inf)
        better = where(is_usable, log(where(is_usable, self.accurate, 1)), logarithm)
        inside = exp(with_value(better, logarithm)) * factor
        return with_value(self.accurate, where(self.is_outside, 0, inside))


def _by_scipy(method: str, *operands: Tensor) -> Tensor:
    return library_kernels.density(*np.broadcast_arrays(*operands), of=method)


def _on_support(z: Tensor, is_outside: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
    """`z`, harmless outside the support, and where that is. With a NaN parameter it is nowhere."""
    for parameter in parameters:
        is_outside = is_outside & (parameter == parameter)
    return where(is_outside, 0.5, z), is_outside


class Frozen:
    """A distribution whose parameters may be traced."""

    def __init__(self, name: str, *args: object, **kwargs: object) -> None:
        self._name, self._args, self._kwargs = name, args, kwargs

    def __getattr__(self, method: str) -> Method:
        if method.startswith("_"):
            raise AttributeError(method)
        name = f"scipy.stats.{self._name}.{method}"
        refuse_unless(name in OVERLOADS, name)
        return lambda x: OVERLOADS[name](x, *self._args, **self._kwargs)


def _distribution(
    name: str, kind: str = "pdf"
) -> Callable[[Callable[..., Tensor | _Density]], Method]:
    """Register a log density, the density itself, and the call that freezes them."""

    def register(function: Callable[..., Tensor | _Density]) -> Method:
        @functools.wraps(function)
        def log_density(*args: object, **kwargs: object) -> Tensor:
            found = function(*args, **kwargs)
            return found.logarithm() if isinstance(found, _Density) else found

        @functools.wraps(function)
        def density(*args: object, **kwargs: object) -> Tensor:
            found = function(*args, **kwargs)
            return found.value() if isinstance(found, _Density) else exp(found)

        overloads(f"scipy.stats.{name}")(lambda *args, **kwargs: Frozen(name, *args, **kwargs))
        overloads(f"scipy.stats.{name}.{kind}")(density)
        return overloads(f"scipy.stats.{name}.log{kind}")(log_density)

    return register


def _method_of_frozen(method: str) -> Method:
    """The method of one of SciPy's own frozen distributions, whose parameters are plain."""

    def call(frozen: Any, x: Operand) -> Tensor:
        if not hasattr(frozen, "dist"):
            refuse_unless(not frozen.allow_singular, "multivariate_normal with allow_singular")
            # SciPy uses the factor that it made at first, even if `cov` was since written to.
            root = np.linalg.inv(frozen.cov_object.whiten(np.eye(frozen.dim)))
            return getattr(Frozen("multivariate_normal", frozen.mean, root.T @ root), method)(x)
        if not type(frozen.dist).__module__.startswith("scipy."):
            raise TraceError("a distribution of your own cannot be traced; write out its density")
        return getattr(Frozen(frozen.dist.name, *frozen.args, **frozen.kwds), method)(x)

    return call


for _kind, _methods in {
    "_distn_infrastructure.rv_frozen": "cdf logcdf sf logsf ppf",
    "_distn_infrastructure.rv_continuous_frozen": "pdf logpdf",
    "_distn_infrastructure.rv_discrete_frozen": "pmf logpmf",
    "_multivariate.multivariate_normal_frozen": "pdf logpdf",
}.items():
    for _method in _methods.split():
        overloads(f"scipy.stats.{_kind}.{_method}")(_method_of_frozen(_method))


@_distribution("norm")
def norm_logpdf(x: Operand, loc: Operand = 0, scale: Operand = 1) -> Tensor:
    return -0.5 * _standard(x, loc, scale) ** 2 - (0.5 * _LOG_TWO_PI + log(_valid(scale)))


def _normal_tail(function: Method, side: int) -> Method:
    return lambda x, loc=0, scale=1: function(side * (_real(x) - _real(loc)) / _valid(scale))


overloads("scipy.stats.norm.cdf")(_normal_tail(sp.ndtr, 1))
overloads("scipy.stats.norm.sf")(_normal_tail(sp.ndtr, -1))
overloads("scipy.stats.norm.logcdf")(_normal_tail(sp.log_ndtr, 1))
overloads("scipy.stats.norm.logsf")(_normal_tail(sp.log_ndtr, -1))


@overloads("scipy.stats.norm.ppf")
def norm_ppf(q: Operand, loc: Operand = 0, scale: Operand = 1) -> Tensor:
    return sp.ndtri(_real(q)) * _valid(scale) + _real(loc)


@_distribution("t")
def t_logpdf(x: Operand, df: Operand, loc: Operand = 0, scale: Operand = 1) -> Tensor:
    df = _valid(df)
    is_normal = df == np.inf
    df = where(is_normal, 1, df)
    peak = log(sp.poch(0.5 * df, 0.5)) - 0.5 * log(math.pi * df) - log(_valid(scale))
    density = peak - 0.5 * (df + 1) * log1p(_standard(x, loc, scale) ** 2 / df)
    return where(is_normal, norm_logpdf(x, loc, scale), density)


@_distribution("expon")
def expon_density(x: Operand, loc: Operand = 0, scale: Operand = 1) -> _Density:
    z = _standard(x, loc, scale)
    z, is_outside = _on_support(z, z < 0)
    return _Density(is_outside, -z - log(_valid(scale)))


@_distribution("gamma")
def gamma_density(x: Operand, a: Operand, loc: Operand = 0, scale: Operand = 1) -> _Density:
    z, a = _standard(x, loc, scale), _valid(a)
    z, is_outside = _on_support(z, z < 0, a)
    return _Density(is_outside, -z - (sp.gammaln(a) + log(_valid(scale))), (a - 1, z))


@_distribution("beta")
def beta_density(
    x: Operand, a: Operand, b: Operand, loc: Operand = 0, scale: Operand = 1
) -> _Density:
    z, a, b = _standard(x, loc, scale), _valid(a), _valid(b)
    accurate = _by_scipy("beta.pdf", z, a, b) / _valid(scale)
    z, is_outside = _on_support(z, (z < 0) | (z > 1), a, b)
    rest = -(sp.betaln(a, b) + log(_valid(scale)))
    return _Density(is_outside, rest, (a - 1, z), (b - 1, z), accurate)


def _is_no_count(k: Tensor) -> Tensor:
    return (k < 0) | (floor(k) < k)


@_distribution("poisson", "pmf")
def poisson_density(k: Operand, mu: Operand, loc: Operand = 0) -> _Density:
    k, mu = _real(k) - _real(loc), _valid(mu, lambda mu: mu >= 0)
    k, is_outside = _on_support(k, _is_no_count(k), mu)
    return _Density(is_outside, -sp.gammaln(k + 1) - mu, (k, mu))


@_distribution("binom", "pmf")
def binom_density(k: Operand, n: Operand, p: Operand, loc: Operand = 0) -> _Density:
    k = _real(k) - _real(loc)
    n, p = _valid(n, lambda n: ~_is_no_count(n)), _valid(p, lambda p: (p >= 0) & (p <= 1))
    accurate = _by_scipy("binom.pmf", k, n, p)
    k, is_outside = _on_support(k, _is_no_count(k) | (k > n), n, p)
    ways = sp.gammaln(n + 1) - (sp.gammaln(k + 1) + sp.gammaln(n - k + 1))
    return _Density(is_outside, ways, (k, p), (n - k, p), accurate)


@_distribution("multivariate_normal")
def multivariate_normal_logpdf(
    x: Operand, mean: Operand | None = None, cov: Operand = 1, allow_singular: bool = False
) -> Tensor:
    x, cov = _real(x), checked_finite(_real(cov))
    rows_of_cov = cov._type.shape[0] if cov.ndim else 1
    size = rows_of_cov if mean is None else _real(mean)._type.size
    if cov.ndim < 2:
        cov = embed_diagonal(cov * filled(1, cov._type.with_shape([size])))
    if x.ndim == 0 or (x.ndim == 1 and size == 1):
        x = x[..., None]
    if cov._type.shape != (size, size) or (mean is not None and _real(mean).ndim > 1):
        raise ShapeError(f"multivariate_normal needs a mean vector and a {size} by {size} cov")
    if allow_singular:
        # The density is the usual one unless SciPy finds an eigenvalue negligible.
        spectrum = np.linalg.eigvalsh(cov)
        is_regular = followed_value(spectrum[0] > 1e6 * np.finfo(float).eps * spectrum[-1])
        refuse_unless(is_regular, "multivariate_normal with a cov that may be singular")
    deviations = x - (filled(0, cov._type.with_shape([size])) if mean is None else _real(mean))
    rows = reshape_to(deviations, (deviations[..., 0]._type.size, size))
    factor = cholesky(cov)
    whitened = solve_triangular(factor, rows.T, lower=True, check_finite=False)
    norm = (log(factor.diagonal()) + 0.5 * _LOG_TWO_PI).sum()
    result = -0.5 * (whitened**2).sum(axis=0) - norm
    return reshape_to(
        result, [dim for dim in deviations._type.shape[:-1] if not has_length_one(dim)]
    )
