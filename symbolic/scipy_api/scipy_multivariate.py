"""The multivariate densities of scipy.stats, frozen or not. As in SciPy, they work in float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.numpy_api.arguments import (
    checked,
    checked_finite,
    in_float64,
    refuse_unless,
    scipy_is_at_least,
    static,
)
from gradsmith.symbolic.numpy_api.linalg import cholesky
from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops.elementwise import where
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.shape import embed_diagonal, filled, reshape_to, stop_gradient
from gradsmith.symbolic.scipy_api.scipy_linalg import solve_triangular
from gradsmith.symbolic.scipy_api.scipy_special import multigammaln
from gradsmith.symbolic.tracer.paths import followed_value, has_length_one
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor

Method = Callable[..., Tensor]
_METHODS: dict[str, Method] = {}  # with the arguments of the frozen distribution after the first
_LOG_TWO_PI = math.log(2 * math.pi)
_EPSILON = float(np.finfo(float).eps)
_NEGLIGIBLE = 1e6 * _EPSILON  # SciPy's bound for an eigenvalue, relative to the largest


def _real(value: Operand) -> Tensor:
    return in_float64(value, "a distribution of scipy.stats")


def _squeezed(x: Tensor) -> Tensor:
    return reshape_to(x, [dim for dim in x._type.shape if not has_length_one(dim)])


class Frozen:
    """A distribution whose parameters may be traced."""

    def __init__(self, name: str, /, *args: object, seed: object = None, **kwargs: object) -> None:
        self._name, self._args, self._kwargs = name, args, kwargs

    def __getattr__(self, method: str) -> Method:
        if method.startswith("_"):
            raise AttributeError(method)
        name = f"scipy.stats.{self._name}.{method}"
        refuse_unless(name in _METHODS, name)
        return lambda x: _METHODS[name](x, *self._args, **self._kwargs)


def _distribution(
    name: str, parameters: Callable[[Any], tuple[object, ...]], kind: str = "pdf"
) -> Callable[[Method], Method]:
    """Register a log density, the density itself, and their frozen forms.

    `parameters` reads the arguments from a frozen object of SciPy's own.
    """

    def register(log_density: Method) -> Method:
        @functools.wraps(log_density)
        def density(*args: object, **kwargs: object) -> Tensor:
            from gradsmith.symbolic.scipy_api.distributions.logarithms import exp_of

            return exp_of(log_density(*args, **kwargs))

        overloads(f"scipy.stats.{name}")(lambda *args, **kwargs: Frozen(name, *args, **kwargs))
        for method, function in ((kind, density), (f"log{kind}", log_density)):
            _METHODS[f"scipy.stats.{name}.{method}"] = function
            overloads(f"scipy.stats.{name}.{method}")(function)
            of_frozen = lambda frozen, x, function=function: function(x, *parameters(frozen))
            overloads(f"scipy.stats._multivariate.{name}_frozen.{method}")(of_frozen)
        return log_density

    return register


class _Distances(NamedTuple):
    """Of points from the centre of an elliptical distribution."""

    squares: Tensor  # of Mahalanobis's distances
    half_log_det: Tensor
    size: Dim
    rank: Dim
    is_outside: Tensor | None = None  # the span of a singular matrix


def _distances(x: Operand, mean: Operand | None, cov: Operand, allow_singular: bool) -> _Distances:
    x, cov = _real(x), checked_finite(_real(cov))
    rows_of_cov = cov._type.shape[0] if cov.ndim else 1
    size = rows_of_cov if mean is None else _real(mean)._type.size
    if cov.ndim < 2:
        cov = embed_diagonal(cov * filled(1, cov._type.with_shape([size])))
    if x.ndim == 0 or (x.ndim == 1 and size == 1):
        x = x[..., None]
    if cov._type.shape != (size, size) or (mean is not None and _real(mean).ndim > 1):
        raise ShapeError(f"the distribution needs a vector and a {size} by {size} matrix")
    deviations = x - (filled(0, cov._type.with_shape([size])) if mean is None else _real(mean))
    shape = deviations._type.shape[:-1]
    rows = reshape_to(deviations, (deviations[..., 0]._type.size, size))
    rank, cov = _with_rank(cov) if allow_singular else (size, cov)
    is_outside = None
    if rank == size:
        factor = cholesky(cov)
        whitened = solve_triangular(factor, rows.T, lower=True, check_finite=False)
        half_log_det = np.log(factor.diagonal()).sum()
    else:
        whitened, half_log_det, is_outside = _within_span(rows, cov, rank)
        is_outside = reshape_to(is_outside, shape)
    squares = reshape_to((whitened**2).sum(axis=0), shape)
    return _Distances(squares, half_log_det, size, rank, is_outside)


def _with_rank(cov: Tensor) -> tuple[Dim, Tensor]:
    """The rank in the present call, and the matrix behind the checks that this needs."""
    spectrum = np.linalg.eigvalsh(stop_gradient(cov))
    bound = _NEGLIGIBLE * abs(spectrum).max()
    message = "The input matrix must be symmetric positive semidefinite."
    is_kept = checked(spectrum, spectrum >= -bound, ValueError, message) > bound
    rank = followed_value(is_kept.sum())
    if rank is not None:
        return rank, cov
    message = "a singular matrix is not supported in a traced loop or branch, or under vmap"
    return cov._type.shape[0], checked(cov, is_kept, np.linalg.LinAlgError, message)


def _within_span(rows: Tensor, cov: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """The whitened rows, half the log pseudo-determinant, and which rows are off the span.

    In a fixed basis of the present span and null space, a matrix of this rank is B A^-1 B', where
    B is its first `rank` columns and A their top. That is smooth even where eigenvalues repeat.
    """
    cov = np.tril(cov) + np.tril(cov, -1).T
    spectrum, vectors = map(stop_gradient, np.linalg.eigh(stop_gradient(cov)))
    nullity = static(cov._type.shape[0], "allow_singular") - rank
    span, residuals = vectors[:, nullity:], stop_gradient(rows) @ vectors[:, :nullity]
    is_outside = ~(np.sqrt((residuals**2).sum(axis=1)) < 1e3 * _NEGLIGIBLE * spectrum[-1])
    # The columns are B A^-1, which are orthonormal here and stay well conditioned nearby.
    inner = span.T @ cov @ span
    basis = np.linalg.solve(inner, span.T @ cov).T
    gram, factor = basis.T @ basis, cholesky(inner)
    coordinates = np.linalg.solve(gram, basis.T @ rows.T)
    whitened = solve_triangular(factor, coordinates, lower=True, check_finite=False)
    return whitened, np.log(factor.diagonal() * cholesky(gram).diagonal()).sum(), is_outside


def _frozen_normal(frozen: Any) -> tuple[object, ...]:
    """SciPy uses the factor that it made at first, even if `cov` was since written to."""
    factor = frozen.cov_object.whiten(np.eye(frozen.dim))
    root = np.linalg.pinv(factor, rcond=_EPSILON)
    return frozen.mean, root.T @ root, bool(frozen.cov_object.rank < frozen.dim)


def _frozen_t(frozen: Any) -> tuple[object, ...]:
    root = np.linalg.pinv(frozen.shape_info.U, rcond=_EPSILON)
    return frozen.loc, root.T @ root, frozen.df, bool(frozen.shape_info.rank < frozen.dim)


def _normal(found: _Distances) -> Tensor:
    result = -0.5 * found.squares - (found.half_log_det + 0.5 * _LOG_TWO_PI * as_tensor(found.rank))
    return result if found.is_outside is None else where(found.is_outside, -np.inf, result)


@_distribution("multivariate_normal", _frozen_normal)
def multivariate_normal_logpdf(
    x: Operand, mean: Operand | None = None, cov: Operand = 1, allow_singular: bool = False
) -> Tensor:
    return _squeezed(_normal(_distances(x, mean, cov, allow_singular)))


@_distribution("multivariate_t", _frozen_t)
def multivariate_t_logpdf(
    x: Operand,
    loc: Operand | None = None,
    shape: Operand | None = 1,
    df: Operand | None = 1,
    allow_singular: bool = False,
) -> Tensor:
    found = _distances(x, loc, 1 if shape is None else shape, allow_singular)
    df, half = _real(1 if df is None else df), 0.5 * as_tensor(found.size)
    df = checked(df, df > 0, ValueError, "'df' must be greater than zero.")
    is_normal = df == np.inf
    df = where(is_normal, 1, df)
    peak = sp.gammaln(half) - sp.betaln(0.5 * df, half) - half * np.log(math.pi * df)
    density = peak - found.half_log_det - (0.5 * df + half) * np.log1p(found.squares / df)
    return _squeezed(where(is_normal, _normal(found._replace(is_outside=None)), density))


@overloads("scipy.stats.multivariate_t.logpdf")
def unfrozen_t_logpdf(
    x: Operand, loc: Operand | None = None, shape: Operand | None = 1, df: Operand | None = 1
) -> Tensor:
    """This one spelling has no `allow_singular`, and always allows it."""
    return multivariate_t_logpdf(x, loc, shape, df, allow_singular=True)


@_distribution("dirichlet", lambda frozen: (frozen.alpha,))
def dirichlet_logpdf(x: Operand, alpha: Operand) -> Tensor:
    x, alpha = _real(x), _real(alpha)
    alpha = checked(alpha, ~(alpha <= 0), ValueError, "All parameters must be greater than 0")
    if alpha.ndim != 1 or x.ndim not in (1, 2):
        raise ShapeError("dirichlet needs a vector alpha, and a vector x or a matrix of columns")
    if x._type.shape[0] + 1 == alpha._type.shape[0]:
        x = np.concatenate([x, 1 - x.sum(axis=0, keepdims=True)])
    if x._type.shape[0] != alpha._type.shape[0]:
        raise ShapeError("dirichlet needs as many entries in x as in alpha, or one fewer")
    powers = alpha - 1 if x.ndim == 1 else alpha[:, None] - 1
    for fails, message in (
        ((x < 0) | (x > 1), "Each entry in 'x' must be between zero and one."),
        ((x == 0) & (powers < 0), "Each entry in 'x' must be positive if its alpha is below one."),
        (abs(x.sum(axis=0) - 1) > 1e-9, "The input vector 'x' must lie within the normal simplex."),
    ):
        x = checked(x, ~fails, ValueError, message)
    norm = sp.gammaln(alpha).sum() - sp.gammaln(alpha.sum())
    return _squeezed(sp.xlogy(powers, x).sum(axis=0) - norm)


@_distribution("multinomial", lambda frozen: (frozen.n, frozen.p), "pmf")
def multinomial_logpmf(x: Operand, n: Operand, p: Operand) -> Tensor:
    tolerance = 10 * np.finfo(np.result_type(as_tensor(p).dtype, np.float32)).eps
    x, n, p = stop_gradient(_real(x)), np.trunc(_real(n)), _real(p)
    if not x.ndim or x._type.shape[-1] != p._type.shape[-1]:
        raise ShapeError("multinomial needs as many entries in the last axis of x as in that of p")
    is_off = abs(1 - p.sum(axis=-1, keepdims=True)) > tolerance
    if scipy_is_at_least("1.18.0"):
        p = p * where(is_off, np.nan, 1)
    else:
        # Off the simplex SciPy replaces the last probability by what the others leave. Along it
        # either gives the same slope, but only the given one does so accurately if it is tiny.
        rest = 1 - p[..., :-1].sum(axis=-1, keepdims=True)
        last = where(rest < 1e-6, p[..., -1:], with_value(p[..., -1:], rest))
        last = where(is_off, rest, last)
        p = np.concatenate([p[..., :-1], last], axis=-1)
    is_valid = ~((p < 0) | (p > 1)).any(axis=-1) & (n >= 0)
    is_outside = ((x < 0) | (x != np.trunc(x))).any(axis=-1) | (x.sum(axis=-1) != n)
    x = np.maximum(x, 0)
    inside = sp.gammaln(n + 1) + (sp.xlogy(x, p) - sp.gammaln(x + 1)).sum(axis=-1)
    return where(is_outside, -np.inf, inside) * where(is_valid, 1, np.nan)


def _wishart(x: Operand, df: Operand | None, scale: Operand | None, is_inverse: bool) -> Tensor:
    x, scale = _real(x), checked_finite(_real(1 if scale is None else scale))
    scale = scale if scale.ndim > 1 else embed_diagonal(np.atleast_1d(scale))
    size = static(scale._type.shape[0], "wishart")
    df = _real(size if df is None else df)
    if x.ndim < 2:
        x = x.reshape(1, 1, -1) if size == 1 else embed_diagonal(x * np.ones(size))
    stack = checked_finite(np.moveaxis(np.atleast_3d(x), -1, 0))
    if df.ndim or stack._type.shape[1:] != (size, size) or scale._type.shape != (size, size):
        raise ShapeError(f"the distribution needs a scalar df, and {size} by {size} matrices")
    message = "Degrees of freedom must be greater than the dimension of scale matrix minus 1."
    df = checked(df, ~(df <= size - 1), ValueError, message)
    root, roots = cholesky(scale), cholesky(stack)
    half_log_det = np.log(root.diagonal()).sum()
    half_log_dets = np.log(np.diagonal(roots, 0, 1, 2)).sum(axis=1)
    if is_inverse:
        trace = (np.linalg.solve(roots, root) ** 2).sum(axis=(1, 2))
        powers = df * half_log_det - (df + size + 1) * half_log_dets
    else:
        inverse = solve_triangular(root, np.eye(size), lower=True)
        trace = (stack * (inverse.T @ inverse)).sum(axis=(1, 2))
        powers = (df - size - 1) * half_log_dets - df * half_log_det
    norm = 0.5 * size * math.log(2) * df + multigammaln(0.5 * df, size)
    return _squeezed(powers - 0.5 * trace - norm)


def _frozen_wishart(frozen: Any) -> tuple[object, ...]:
    return frozen.df, frozen.C @ frozen.C.T


@_distribution("wishart", _frozen_wishart)
def wishart_logpdf(x: Operand, df: Operand | None = None, scale: Operand | None = None) -> Tensor:
    return _wishart(x, df, scale, is_inverse=False)


@_distribution("invwishart", _frozen_wishart)
def invwishart_logpdf(
    x: Operand, df: Operand | None = None, scale: Operand | None = None
) -> Tensor:
    return _wishart(x, df, scale, is_inverse=True)
