"""Roots, minima and integrals against SciPy and central differences. `make fuzz` does more."""

import numpy as np
import pytest

import gradsmith as gs
from tests.solvers import objectives
from tests.solvers.objectives import OBJECTIVES, POINT, differences

pytestmark = pytest.mark.filterwarnings("error")
DIRECTION = np.array([0.6, -0.4, 0.5])


def slope(f):
    return differences(lambda t: f(POINT + t * DIRECTION), np.zeros(1))[..., 0]


# The others repeat these calls with other arguments, and are left to tests/fuzz.
LEFT_OUT = (
    "implied_volatility", "robust_fits", "root_on_a_grid", "unconstrained_minima", "nested_roots",
    "fit_with_correlated_errors", "luminosity_distance", "friction_factor", "rate_of_return",
    "fit_within_bounds", "reversed_limits", "singular_end", "quantile_by_quadrature", "portfolio",
)  # fmt: skip
QUICK = [objective for objective in OBJECTIVES if objective.__name__ not in LEFT_OUT]


@pytest.mark.parametrize("objective", QUICK, ids=lambda f: f.__name__)
def test_value_and_gradient(objective):
    value, gradient = gs.value_and_grad(objective)(POINT)
    np.testing.assert_allclose(value, objective(POINT), rtol=1e-8)
    rtol = 3e-5 if objective in objectives.MINIMA else 1e-7
    np.testing.assert_allclose(gradient @ DIRECTION, slope(objective), rtol=rtol)


@pytest.mark.native
def test_forward_over_reverse_in_a_batch():
    def mixed(p):
        return objectives.system_in_full(p) * objectives.singular_end(p)

    def curvature(p):
        return gs.jvp(gs.grad(mixed), (p,), (DIRECTION,))[1] @ DIRECTION

    found = gs.vmap(curvature, backend="native")(np.stack([POINT, POINT]))
    h, step = 1e-3, 1e-3 * DIRECTION
    expected = (mixed(POINT + step) - 2 * mixed(POINT) + mixed(POINT - step)) / h**2
    np.testing.assert_allclose(found, [expected] * 2, rtol=1e-4)
