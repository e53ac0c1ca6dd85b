"""Peaks and windows that the quadrature of a value sees and that of a derivative may not."""

import numpy as np
import pytest
from scipy import integrate

import gradsmith as gs

pytestmark = pytest.mark.filterwarnings("error")
ROOT_PI = np.sqrt(np.pi)


def peak(x, width):
    return np.exp(-((x / width) ** 2))


# One node of the first rule meets the top of each peak, where the derivative is 0.
AREAS = {
    "finite": lambda w: integrate.quad(peak, -100, 100, (w,))[0],
    "infinite": lambda w: integrate.quad(lambda x: peak(x - 1, w / 50), 0, np.inf)[0] * 50,
    "beside a switch": lambda w: integrate.quad(lambda x: peak(x, w) * (x < 70), 100, -100)[0] * -1,
    "weighted": lambda w: integrate.quad(peak, -100, 100, (w,), weight="cos", wvar=1e-6)[0],
    "many parameters": lambda w: (
        lambda ws: integrate.quad(lambda x: np.mean(peak(x, ws)), -100, 100)[0]
    )(w * np.linspace(0.9, 1.1, 70)),
}


@pytest.mark.parametrize("name", AREAS)
def test_the_derivative_looks_where_the_value_did(name):
    found = gs.value_and_grad(AREAS[name])(0.2)
    np.testing.assert_allclose(found, [0.2 * ROOT_PI, ROOT_PI], rtol=1e-7)


def test_so_does_the_second():
    area = lambda p: integrate.quad(lambda x: np.exp(-p * x * x), -100, 100)[0]
    assert gs.hessian(area)(25.0) == pytest.approx(0.75 * ROOT_PI * 25**-2.5, rel=1e-7)


@pytest.mark.parametrize(
    ("shape", "area"),
    [(lambda x: (0.52 < x) & (x < 0.53), 0.01), (lambda x: peak(x - 0.537, 2e-3), 2e-3 * ROOT_PI)],
)
def test_a_feature_that_only_the_derivative_finds_warns(shape, area):
    def total(p, points):
        return integrate.quad(lambda x: 1 + p * shape(x), 0, 1, points=points)[0]

    assert total(2.0, None) == pytest.approx(1)
    with pytest.warns(gs.AccuracyWarning, match="so narrow.*`points`"):
        assert gs.grad(total)(2.0, None) == pytest.approx(area)
    assert gs.grad(total)(2.0, (0.52, 0.53, 0.55)) == pytest.approx(area)
