"""Interpolants of traced knots, values and points, built inside or outside the function."""

import numpy as np
import pytest
from scipy import interpolate

import gradsmith as gs
from tests.symbolic.scipy_checks import check

RNG = np.random.default_rng(1)
X, TABLE = np.cumsum(0.3 + RNG.random(7)), RNG.normal(size=(7, 7))
Y, AT = TABLE[0], np.linspace(X[0] + 0.05, X[-1] - 0.05, 5)


def test_piecewise_polynomials():
    def f(x, y, at):
        cubic = interpolate.CubicSpline(x, y, bc_type=((1, at[0]), "natural"))
        return [
            cubic.derivative(2)(at),
            cubic.antiderivative(2)(at[1]),
            cubic.integrate(at[3], -1),
            interpolate.PchipInterpolator(x, y)(2 * at),
        ]

    check(f, X, Y, AT)


def test_a_flat_stretch_gives_pchip_a_finite_gradient():
    def f(ends):
        y = np.concatenate([ends[:1], np.ones(5), ends[1:]])
        return [interpolate.PchipInterpolator(X, y)(AT)]

    check(f, np.array([0.2, 3.0]))


def test_b_splines():
    def f(y, at):
        spline = interpolate.make_interp_spline(X, y, bc_type=([(1, at[0])], "clamped"))
        given = interpolate.BSpline(X, y[:4] + 1j * y[3:], 2, extrapolate=False)
        return [spline(at, 4), spline.derivative(2)(at), spline.integrate(0, at[2]), given(at)]

    check(f, Y, AT)


def test_interp1d():
    def f(rows, at):
        filled = {"bounds_error": False, "fill_value": (at[0], 1.0)}
        kinds = ("linear", "next", "zero", "cubic")
        return [interpolate.interp1d(X[::-1], rows, k, **filled)(1.2 * at - 0.4) for k in kinds]

    check(f, TABLE[:2], AT)


def test_grids():
    def f(x, table, at):
        grid = interpolate.RegularGridInterpolator((x[::-1], X), table, "linear", False, at[0])
        return [
            grid((1.1 * at[:, None], at)),
            grid([2, 3], "nearest"),
            interpolate.interpn((X,), table, at),
        ]

    check(f, X, TABLE, AT)


def test_a_cubic_grid_is_solved_exactly():
    def f(table):
        return [interpolate.RegularGridInterpolator((X, X), table, "cubic")((AT, AT), nu=(1, 0))]

    def exact(table):
        along_y = interpolate.make_interp_spline(X, table, axis=1)(AT)
        return np.diag(interpolate.make_interp_spline(X, along_y)(AT, 1))

    np.testing.assert_allclose(gs.jit(f)(TABLE)[0], exact(TABLE), 1e-11)


def test_interpolants_from_outside():
    curves = [interpolate.interp1d(X, Y, "quadratic"), interpolate.UnivariateSpline(X, Y, s=0.1)]
    grid = interpolate.RegularGridInterpolator((X, X), TABLE, "cubic")
    surface = interpolate.RectBivariateSpline(X, X, TABLE)

    def f(at):
        return [curves[0](at), curves[1](2 * at, ext=3), grid((at, 2.0)), surface.ev(at, 2 * at)]

    check(f, AT)


def test_a_change_to_an_interpolant_from_outside_is_seen():
    spline = interpolate.make_interp_spline(X, Y.copy())
    slope = gs.grad(lambda t: spline(t))
    before = slope(2.0)
    spline.c[:] *= 3
    assert slope(2.0) == pytest.approx(3 * before)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: interpolate.make_interp_spline(x, Y)(1.0), "increasing"),
        (lambda x: interpolate.make_interp_spline(X, x, bc_type="periodic")(1.0), "periodic"),
        (lambda x: interpolate.interpn((X,), Y, 2 * x).sum(), "out of bounds"),
    ],
)
def test_bad_values_raise_as_in_scipy(f, message):
    for function in (f, gs.grad(f)):
        with pytest.raises(ValueError, match=message):
            function(X[::-1].copy())


def test_fitpack_splines_that_interpolate():
    def f(x, y, at):
        tck = interpolate.splrep(x, y, k=2)
        spline = interpolate.InterpolatedUnivariateSpline(X, y, ext="const")
        return [
            tck[0],
            interpolate.splev(at, tck, der=1),
            spline(2 * at),
            spline.integral(-1, at[2]),
            interpolate.UnivariateSpline(X, y, k=1, s=0).derivative()(at),
        ]

    check(f, X, Y, AT)
    with pytest.raises(gs.TraceError, match="splrep|FITPACK"):
        gs.grad(lambda y: interpolate.splev(1.0, interpolate.splrep(X, y, s=0.1)))(Y)
