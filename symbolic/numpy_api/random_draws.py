"""The methods of `Generator` and `RandomState`, on a state that is traced.

Location and scale are applied to a standard draw, as NumPy itself does, which gives them gradients.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Shape
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import constant_node
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.numpy_api.arguments import checked, in_float64
from gradsmith.symbolic.numpy_api.axes import on_axis, one_axis
from gradsmith.symbolic.ops.drawing import Kind, draw
from gradsmith.symbolic.ops.shape import broadcast_shapes, broadcast_to, cast_to, filled
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_dim, as_shape, as_tensor

# Each method's parameters, in order. Those before `size` broadcast; those after it are static.
_FLOATS = {
    "random": "size dtype out", "random_sample": "size", "standard_normal": "size dtype out",
    "standard_exponential": "size dtype method out", "standard_cauchy": "size",
    "standard_gamma": "shape size dtype out", "standard_t": "df size", "beta": "a b size",
    "chisquare": "df size", "f": "dfnum dfden size", "noncentral_chisquare": "df nonc size",
    "noncentral_f": "dfnum dfden nonc size", "pareto": "a size", "power": "a size",
    "weibull": "a size", "vonmises": "mu kappa size", "wald": "mean scale size",
    "triangular": "left mode right size", "normal": "loc scale size", "laplace": "loc scale size",
    "logistic": "loc scale size", "gumbel": "loc scale size", "lognormal": "mean sigma size",
    "exponential": "scale size", "rayleigh": "scale size", "gamma": "shape scale size",
    "uniform": "low high size", "dirichlet": "alpha size",
    "multivariate_normal": "mean cov size check_valid tol method",
}  # fmt: skip
_INTEGERS = {
    "integers": "low high size dtype endpoint", "randint": "low high size dtype",
    "binomial": "n p size", "negative_binomial": "n p size", "poisson": "lam size",
    "geometric": "p size", "zipf": "a size", "logseries": "p size",
    "hypergeometric": "ngood nbad nsample size", "multinomial": "n pvals size",
    "choice": "a size replace p axis shuffle", "permutation": "x axis", "shuffle": "x axis",
}  # fmt: skip
_SIGNATURES = {name: text.split() for name, text in (_FLOATS | _INTEGERS).items()}
_NOT_IN_RANDOM_STATE = frozenset({"out", "method", "axis", "shuffle"})
_SHAPE_AS_ARGUMENTS = {"rand": "random_sample", "randn": "standard_normal"}
_LOCATION_AND_SCALE = ("normal", "laplace", "logistic", "gumbel", "exponential", "rayleigh")
# The number of last axes that belong to one draw, and so do not broadcast.
_EVENT_AXES = {"alpha": 1, "pvals": 1, "cov": 2}

TRACED_METHODS = frozenset({*_SIGNATURES, *_SHAPE_AS_ARGUMENTS})


class Stream:
    """The draws from one generator. Each writes `state`, so it threads through control flow."""

    def __init__(self, kind: Kind, state: Tensor) -> None:
        self.kind, self.state = kind, state

    def call(self, method: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """What one of `TRACED_METHODS` returns."""
        if method in _SHAPE_AS_ARGUMENTS:
            method, args = _SHAPE_AS_ARGUMENTS[method], [args or None]
        given = self._bound(method, args, kwargs)
        out = given.pop("out", None)
        if out is not None:
            given.setdefault("size", out.shape)
        special: Function | None = getattr(self, f"_{method}", None)
        if special is not None:
            result = special(**given)
        elif method in _LOCATION_AND_SCALE:
            result = self._scaled(method, **given)
        else:
            result = self._standard(method, **given)
        if out is not None:
            np.copyto(out, result, casting="no")
            return out
        if result is None or result.ndim or method == "choice":
            return result
        return _as_number(method, result, given)

    def _bound(
        self, method: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> dict[str, Any]:
        names = _SIGNATURES[method]
        if self.kind[0] == "RandomState":
            names = [name for name in names if name not in _NOT_IN_RANDOM_STATE]
            names = [name for name in names if name != "dtype" or method == "randint"]
        if len(args) > len(names):
            raise TypeError(f"{method}() takes at most {len(names)} positional arguments")
        for name in kwargs:
            if name not in names[len(args) :]:
                raise TypeError(f"{method}() got an unexpected or repeated argument {name!r}")
        given = dict(zip(names, args, strict=False)) | dict(kwargs)
        return {name: value for name, value in given.items() if value is not None}

    def _draw(
        self, method: str, size: Shape, event: Shape, dtype: Any, given: Mapping[str, object]
    ) -> Tensor:
        options = {name: x for name, x in given.items() if type(x) in (bool, int, str)}
        operands = {name: as_tensor(x) for name, x in given.items() if name not in options}
        state, value = draw(
            self.state,
            *operands.values(),
            kind=self.kind,
            method=method,
            names=tuple(operands),
            options=tuple(options.items()),
            shape=(*size, *event),
            size_axes=len(size),
            dtype=np.dtype(dtype),
        )
        is_static = all(type(dim) is int for dim in value._type.shape)
        if is_static and all(x._node.is_constant for x in (self.state, *operands.values())):
            # The function has seeded the generator, so every call draws these numbers.
            known = evaluate([state._node, value._node])
            state, value = (Tensor(constant_node(x)) for x in known)
        self.state._store(state)
        return value

    def _standard(self, name: str, /, size: object = None, **given: Any) -> Tensor:
        """A draw that NumPy's own method makes from all of its parameters."""
        broadcasting = _SIGNATURES[name][: _SIGNATURES[name].index("size")]
        shapes: list[Shape] = []
        event: Shape = ()
        for key in broadcasting:
            shape = as_tensor(given.get(key, 0))._type.shape
            if key in _EVENT_AXES:
                shape, event = shape[: -_EVENT_AXES[key]], shape[-1:]
            shapes.append(shape)
        dtype = np.dtype(given.get("dtype", float if name in _FLOATS else int))
        if "dtype" in given:
            given["dtype"] = dtype.name
        return self._draw(name, _size(size, shapes), event, dtype, given)

    def _scaled(
        self, method: str, loc: Operand = 0.0, scale: Operand = 1.0, size: object = None
    ) -> Tensor:
        loc, scale = in_float64(loc, method), _not_negative(scale, "scale")
        shape = _size(size, [loc._type.shape, scale._type.shape])
        return _shifted(loc, scale, self._standard(method, shape))

    def _lognormal(self, mean: Operand = 0.0, sigma: Operand = 1.0, size: object = None) -> Tensor:
        return np.exp(self._scaled("normal", mean, _not_negative(sigma, "sigma"), size))

    def _gamma(self, shape: Operand, scale: Operand = 1.0, size: object = None) -> Tensor:
        scale = _not_negative(scale, "scale")
        size = _size(size, [as_tensor(shape)._type.shape, scale._type.shape])
        return _shifted(as_tensor(0.0), scale, self._standard("standard_gamma", size, shape=shape))

    def _uniform(self, low: Operand = 0.0, high: Operand = 1.0, size: object = None) -> Tensor:
        low = in_float64(low, "uniform")
        width = in_float64(high, "uniform") - low
        checked(width, np.isfinite(width), OverflowError, "high - low range exceeds valid bounds")
        if self.kind[0] == "Generator":
            _not_negative(width, "high - low")
        return _shifted(low, width, self._standard("uniform", _size(size, [width._type.shape])))

    def _multivariate_normal(
        self, mean: Operand, cov: Operand, size: object = (), **options: object
    ) -> Tensor:
        name = "multivariate_normal"
        mean, cov = in_float64(mean, name), in_float64(cov, name)
        if mean.ndim != 1 or cov.ndim != 2:
            raise ValueError("mean must be 1 dimensional, and cov 2 dimensional and square")
        size, event = as_shape(size), mean._type.shape
        if options.get("method") == "cholesky":
            noise = self._standard("standard_normal", (*size, *event))
            return mean + noise @ np.linalg.cholesky(cov).T
        given = {"mean": filled(0, mean._type), "cov": cov, **options}
        return mean + self._draw(name, size, event, float, given)

    def _permutation(self, x: Operand, axis: int = 0) -> Tensor:
        x = as_tensor(x)
        if not x.ndim:
            return self._draw("permutation", (), (as_dim(np.maximum(x, 0)),), int, {})
        axis = one_axis(axis, x.ndim)
        return x[on_axis(axis, self._draw("permutation", (), (x._type.shape[axis],), int, {}))]

    def _shuffle(self, x: Tensor, axis: int = 0) -> None:
        x[...] = self._permutation(x, axis)

    def _choice(self, a: Operand, size: object = None, axis: int = 0, **given: object) -> Tensor:
        a = as_tensor(a)
        count = as_tensor(a._type.shape[one_axis(axis, a.ndim)]) if a.ndim else a
        chosen = self._draw("choice", _size(size, []), (), int, {"a": count, **given})
        if a.ndim:
            return np.take(a, chosen, axis)
        return Tensor(chosen._node, Form.PYTHON if size is None else Form.ARRAY)


def _size(size: object, shapes: Sequence[Shape]) -> Shape:
    """The shape of the draws, for a `size` argument and parameters of these shapes."""
    if size is None:
        return broadcast_shapes((), *shapes)
    shape = as_shape(size)
    if any(type(dim) is int and dim < 0 for dim in shape):
        raise ValueError("negative dimensions are not allowed")
    if len(broadcast_shapes(shape, *shapes)) > len(shape):
        raise ShapeError(f"parameters of shapes {shapes} do not broadcast to size {shape}")
    return shape


def _not_negative(value: Operand, name: str) -> Tensor:
    x = in_float64(value, "a random draw")
    return checked(x, np.logical_not(x < 0), ValueError, f"{name} < 0")


def _shifted(loc: Tensor, scale: Tensor, noise: Tensor) -> Tensor:
    shape = noise._type.shape
    if scale._node is not constant_node(1.0):
        noise = broadcast_to(scale, shape) * noise
    return noise if loc._node is constant_node(0.0) else broadcast_to(loc, shape) + noise


def _as_number(method: str, value: Tensor, given: Mapping[str, object]) -> Tensor:
    """A single draw, as the kind of object that NumPy returns."""
    if "size" in given:
        return Tensor(value._node, Form.ARRAY)
    dtype = given.get("dtype", np.int64 if method == "integers" else int)
    if method in ("integers", "randint") and dtype is not int and dtype is not bool:
        return Tensor(value._node, Form.SCALAR)
    return Tensor((cast_to(value, np.float64) if method in _FLOATS else value)._node, Form.PYTHON)
