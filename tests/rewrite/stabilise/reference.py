"""Derivatives by mpmath, of models `model(m, p, *data)` that take their functions from `m`."""

import types

import mpmath
import numpy as np
import pytest
import scipy.special

import gradsmith as gs

BACKENDS = ["numpy", pytest.param("native", marks=pytest.mark.native)]


def _limited(function):
    """Far beyond the range of floats, a function's limit will do, and mpmath would need ages."""
    return lambda x: function(max(min(x, 10**6), -(10**6)))


_FUNCTIONS = {
    **{name: getattr(mpmath, name) for name in "log log1p log10 sqrt cbrt cos hypot".split()},
    **{name: _limited(getattr(mpmath, name)) for name in "exp expm1 sinh cosh tanh erfc".split()},
    "arctan": mpmath.atan,
    "abs": abs,
    "maximum": max,
    "expit": _limited(mpmath.sigmoid),
    "ndtr": _limited(mpmath.ncdf),
}
WIDE = types.SimpleNamespace(**{k: np.vectorize(f, otypes="O") for k, f in _FUNCTIONS.items()})
WIDE.norm = lambda x, axis=None: WIDE.sqrt(np.sum(x * x, axis))
WIDE.logsumexp = lambda x, axis=None: WIDE.log(np.sum(WIDE.exp(x), axis))
PLAIN = types.SimpleNamespace(
    **{name: getattr(np, name, None) or getattr(scipy.special, name) for name in _FUNCTIONS},
    norm=np.linalg.norm,
    logsumexp=scipy.special.logsumexp,
)


def _widened(data):
    """Zeros and infinities become numbers that are as good, and that mpmath can divide by."""
    extremes = {0: "1e-3000", np.inf: "1e3000", -np.inf: "-1e3000"}
    return np.vectorize(lambda x: mpmath.mpf(extremes.get(x, x)), otypes="O")(data)


def exact(model, p, *data):
    """The value, the gradient and the Hessian of the sum of the model."""
    with mpmath.workdps(150):
        data = list(map(_widened, data))

        def derivative(orders):
            def total(*point):
                return np.sum(model(WIDE, np.array(point), *data))

            point = [mpmath.mpf(float(x)) for x in p]
            return float(mpmath.diff(total, point, orders.tolist(), h=mpmath.mpf("1e-30")))

        units = np.eye(len(p), dtype=int)
        hessian = [[derivative(row + column) for column in units] for row in units]
        return derivative(0 * units[0]), list(map(derivative, units)), hessian


def check(model, points, *data, backend="numpy", dtype=float, rtol=1e-9, atol=1e-12):
    """Two orders and forward mode at each point, in one piece of code."""

    def total(p, *data):
        return np.sum(model(PLAIN, p, *data))

    def all_orders(p, *data):
        tangent = gs.jvp(lambda p: total(p, *data), (p,), (np.ones_like(p),))[1]
        return *gs.value_and_grad(total)(p, *data), gs.hessian(total)(p, *data), tangent

    compiled = gs.jit(all_orders, backend=backend, recheck="never")
    for p in np.array(points, dtype):
        with np.errstate(all="ignore"):
            found = compiled(p, *[x.astype(dtype) for x in data])
        value, gradient, hessian = exact(model, p, *data)
        expected = {"value": value, "gradient": gradient, "hessian": hessian, "jvp": sum(gradient)}
        for (name, truth), result in zip(expected.items(), found):
            np.testing.assert_allclose(result, truth, rtol, atol, err_msg=f"{name} at {p}")
