"""The public methods of every univariate distribution, written around its private ones.

SciPy picks out the valid points and calls the private method on those. Here it gets all points,
with those outside the support moved inside, so shapes are static and nothing warns.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.numpy_api.arguments import in_float64, refuse_unless
from gradsmith.symbolic.ops.elementwise import where
from gradsmith.symbolic.ops.shape import (
    broadcast_shapes,
    broadcast_to,
    cast_to,
    reshape_to,
    stop_gradient,
)
from gradsmith.symbolic.ops.ufuncs import exp
from gradsmith.symbolic.scipy_api.distributions.logarithms import exp_of, log_of
from gradsmith.symbolic.scipy_api.distributions.standard_form import StandardForm, replaces
from gradsmith.symbolic.tracer.scope import known_value
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_tensor

# The values below and above the support.
_LIMITS = {"cdf": (0, 1), "sf": (1, 0), "logcdf": (-np.inf, 0), "logsf": (0, -np.inf)}


def _real(value: Operand) -> Tensor:
    return Tensor(in_float64(value, "a distribution of scipy.stats")._node, Form.ARRAY)


def is_always(x: Operand, value: float) -> bool:
    """Whether `x` is a constant that holds only this value."""
    node = as_tensor(x)._node
    return node.is_constant and bool(np.all(known_value(node) == value))


def _nan_unless(holds: Tensor, x: Tensor) -> Tensor:
    """A product, so that the gradient is NaN too."""
    if is_always(holds, True):
        return broadcast_to(x, broadcast_shapes(holds._type.shape, x._type.shape))
    return x * where(holds, 1, np.nan)


def _all_of(*conditions: Operand) -> Tensor:
    """Without those that always hold, which would only clutter the generated code."""
    kept = [x for x in conditions if np.ndim(x) or not is_always(x, True)]
    return as_tensor(functools.reduce(np.logical_and, kept) if kept else True)


def _anywhere_along(holds: Tensor, x: Tensor) -> Tensor:
    """For each element of `x`, whether `holds` anywhere that it is broadcast to."""
    holds = broadcast_to(holds, broadcast_shapes(holds._type.shape, x._type.shape))
    own = (1,) * (holds.ndim - x.ndim) + x._type.shape
    axes = tuple(i for i, dim in enumerate(own) if dim == 1)
    return reshape_to(holds.any(axes), x._type.shape) if axes else holds


class _Parameters:
    """The arguments of one call. Those that are invalid are NaN, which nothing warns of."""

    def __init__(self, form: StandardForm, shapes: Sequence[Any], loc: Any, scale: Any) -> None:
        self.form, self.loc, scale = form, _real(loc), _real(scale)
        self.scale = _nan_unless(scale > 0, scale)
        convert = _real if form.is_scipys else lambda x: Tensor(as_tensor(x)._node, Form.ARRAY)
        given = [convert(x) for x in shapes]
        self.is_valid = cast_to(form.argcheck(*given), bool)
        self.shapes = [
            _nan_unless(_anywhere_along(self.is_valid, x), x) if x.dtype.kind == "f" else x
            for x in given
        ]
        self.low, self.high = (stop_gradient(_real(x)) for x in self.support())

    @classmethod
    def parse(cls, form: StandardForm, *args: object, **kwargs: object) -> _Parameters:
        return cls(form, *form.distribution._parse_args(*args, **kwargs))

    def support(self) -> tuple[Operand, Operand]:
        return self.form.get_support(*self.shapes)

    def standardised(self, x: Operand) -> Tensor:
        z = _real(x) if is_always(self.loc, 0) and not self.loc.ndim else _real(x) - self.loc
        if self.form.is_discrete:
            return stop_gradient(z)
        return z if is_always(self.scale, 1) and not self.scale.ndim else z / self.scale

    def inner_point(self) -> Tensor:
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        low, high = where(has_low, self.low, 0), where(has_high, self.high, 0)
        if self.form.is_discrete:
            return where(has_low, low, high)
        half_line = where(has_low, low + 1, where(has_high, high - 1, 0.5))
        return where(has_low & has_high, 0.5 * (low + high), half_line)

    def evaluate(self, method: str, z: Tensor) -> Tensor:
        function = getattr(self.form, method)
        if self.form.is_scipys:
            shape = broadcast_shapes(*[x._type.shape for x in (z, *self.shapes)])
            return broadcast_to(_real(function(_real(z), *self.shapes)), shape)
        arrays = np.broadcast_arrays(z, *self.shapes)  # the user's code may count on flat arrays
        flat = [np.ravel(x).copy() for x in arrays]
        result = broadcast_to(_real(function(*flat)), flat[0]._type.shape)
        return reshape_to(result, arrays[0]._type.shape)

    def finished(self, result: Tensor, z: Tensor | None = None) -> Tensor:
        """The result, which is NaN for invalid parameters and wherever `z` is."""
        holds = _all_of(self.is_valid, True if z is None else z == z)
        result = _nan_unless(holds, result)
        if not np.isnan(bad := self.form.read("badvalue")):
            result = where(holds & (self.scale > 0), result, bad)
        return Tensor(result._node, Form.ARRAY if result.ndim else Form.SCALAR)


def _density(method: str, form: StandardForm, x: Operand, /, *args: Any, **kwargs: Any) -> Tensor:
    given = _Parameters.parse(form, *args, **kwargs)
    z, is_log = given.standardised(x), method.startswith("log")
    is_line = is_always(given.low, -np.inf) and is_always(given.high, np.inf)
    if form.is_discrete:
        is_inside = closed_support(form, z, *given.shapes) & form.nonzero(z, *given.shapes)
        is_inside = is_inside & ~np.isinf(z)
    elif is_line and form.is_scipys and form.read("_support_mask").__name__ == "_support_mask":
        return given.finished(_scaled_density(given, method, z))
    else:
        is_inside = form.support_mask(z, *given.shapes)
    is_inside = is_inside | (z != z)  # so that a NaN reaches the gradient too
    inside = _scaled_density(given, method, where(is_inside, z, given.inner_point()))
    return given.finished(where(is_inside, inside, -np.inf if is_log else 0), z)


def _scaled_density(given: _Parameters, method: str, z: Tensor) -> Tensor:
    density = given.evaluate(method, z)
    is_scaled = not is_always(given.scale, 1)
    if density._node.op is exp and not method.startswith("log"):
        # It stays an exponential, which the stability rules look for under a logarithm.
        logarithm = Tensor(density._node.operands[0])
        return exp_of(logarithm - np.log(given.scale) if is_scaled else logarithm)
    if not is_scaled:
        return density
    return density - np.log(given.scale) if method.startswith("log") else density / given.scale


def _tail(method: str, form: StandardForm, x: Operand, /, *args: Any, **kwargs: Any) -> Tensor:
    given = _Parameters.parse(form, *args, **kwargs)
    z, (below, above) = given.standardised(x), _LIMITS[method]
    is_below = (z < given.low) | (z == -np.inf) if form.is_discrete else z <= given.low
    is_outside = is_below | (z >= given.high)
    inside = given.evaluate(method, where(is_outside, given.inner_point(), z))
    return given.finished(where(is_outside, where(is_below, float(below), above), inside), z)


def _quantile(method: str, form: StandardForm, q: Operand, /, *args: Any, **kwargs: Any) -> Tensor:
    given, q = _Parameters.parse(form, *args, **kwargs), _real(q)
    is_end = (q == 0) | (q == 1)
    is_probability = (q >= 0) & (q <= 1)
    q_inside = where(is_end, 0.5, _nan_unless(is_probability, q))
    if form.is_discrete and form.is_scipys:  # a step function, which has no slope
        inside = form.by_scipy(method, q_inside, *given.shapes)
    else:
        inside = given.evaluate(method, q_inside)
    low, high = map(_real, given.support())
    ends = where(q == int(method == "isf"), low - 1 if form.is_discrete else low, high)
    z = _nan_unless(is_probability, where(is_end, ends, inside))
    return given.finished(z * given.scale + given.loc)


def support(form: StandardForm, /, *args: object, **kwargs: object) -> tuple[Tensor, ...]:
    given = _Parameters.parse(form, *args, **kwargs)
    return tuple(given.finished(end * given.scale + given.loc) for end in given.support())


def stats(form: StandardForm, /, *args: object, **kwargs: object) -> Tensor | tuple[Tensor, ...]:
    *parsed, moments = form.distribution._parse_args_stats(*args, **kwargs)
    given = _Parameters(form, *parsed)
    shape = broadcast_shapes((), *[x._type.shape for x in given.shapes])
    shapes = [broadcast_to(_real(x), shape or (1,)) for x in given.shapes]
    options = {"moments": moments} if form.distribution._stats_has_moments else {}
    found = dict(zip("mvsk", form.stats(*shapes, **options), strict=True))
    if found["m"] is None and ("m" in moments or found["v"] is None):
        found["m"] = form.munp(1, *shapes)
    if found["v"] is None and "v" in moments:
        mean = _real(found["m"])
        found["v"] = where(np.isinf(mean), np.inf, form.munp(2, *shapes) - mean**2)
    results = []
    for letter in (letter for letter in "mvsk" if letter in moments):
        refuse_unless(found[letter] is not None, f"the moment {letter!r} of this distribution")
        flat = broadcast_to(np.atleast_1d(_real(found[letter])), shape or (1,))
        value, loc, scale = np.broadcast_arrays(reshape_to(flat, shape), given.loc, given.scale)
        scaled = {"m": value * scale + loc, "v": value * scale * scale}
        results.append(given.finished(scaled.get(letter, value), scale))
    return results[0] if len(results) == 1 else tuple(results)


def entropy(form: StandardForm, /, *args: object, **kwargs: object) -> Tensor:
    given = _Parameters.parse(form, *args, **kwargs)
    of_scalars = form.entropy
    if any(x.ndim for x in given.shapes):
        of_scalars = form.traced(np.vectorize(of_scalars, otypes="d"))
    standard = _real(of_scalars(*[x[()] for x in given.shapes]))
    return given.finished(np.broadcast_arrays(standard + np.log(given.scale), given.loc)[0])


PUBLIC_METHODS: dict[str, Function] = {
    **{name: functools.partial(_density, name) for name in ("pdf", "logpdf", "pmf", "logpmf")},
    **{name: functools.partial(_tail, name) for name in _LIMITS},
    **{name: functools.partial(_quantile, name) for name in ("ppf", "isf")},
    "support": support,
    "stats": stats,
    "entropy": entropy,
}


def logarithm_of(method: str) -> Function:
    """The formula for `_logcdf`, say, from `_cdf`."""

    def logarithm(form: StandardForm, z: Tensor, *shapes: Tensor) -> Tensor:
        probability = _real(getattr(form, method)(z, *shapes))
        result = log_of(probability)
        return result if form.is_scipys else _nan_unless(~(probability < 0), result)

    return logarithm


replaces("rv_continuous._logpdf")(logarithm_of("pdf"))
replaces("rv_discrete._logpmf")(logarithm_of("pmf"))
replaces("rv_continuous._logcdf", "rv_discrete._logcdf")(logarithm_of("cdf"))
replaces("rv_continuous._logsf", "rv_discrete._logsf")(logarithm_of("sf"))


@replaces("rv_continuous._munp", "rv_continuous._entropy", "rv_discrete._munp")
@replaces("rv_discrete._entropy", "nbinom._entropy", "kappa4._stats")
@replaces("genextreme._stats")  # its slope is wrong at a shape of 0
def refuse_moment(form: StandardForm, *operands: object) -> None:
    refuse_unless(False, "a moment or entropy that SciPy finds numerically")


# SciPy's own masks sit under `np.errstate`, which would keep them apart from the rest of the graph.
@replaces("rv_continuous._support_mask")
def closed_support(form: StandardForm, z: Tensor, *shapes: Tensor) -> Tensor:
    low, high = form.get_support(*shapes)
    is_unbounded = is_always(high, np.inf)
    return z >= low if is_unbounded else (z >= low) & (z <= high)


@replaces("rv_continuous._open_support_mask")
def open_support(form: StandardForm, z: Tensor, *shapes: Tensor) -> Tensor:
    low, high = form.get_support(*shapes)
    return (z > low) & (z < high)
