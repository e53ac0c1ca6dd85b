"""Every root, minimum and integral of the solvers' tests, under each transformation."""

import numpy as np
import pytest

import gradsmith as gs
from tests.solvers.objectives import OBJECTIVES, POINT, differences


def agree(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.max(np.abs(expected)))


def check_gradient(f, backend):
    value, gradient = gs.value_and_grad(f, backend=backend)(POINT)
    np.testing.assert_allclose(value, f(POINT), rtol=1e-8)
    agree(gradient, differences(f, POINT))


def check_hessian(f, backend):
    agree(gs.hessian(f, backend=backend)(POINT), differences(gs.grad(f), POINT))


def check_jvp(f, backend):
    direction = np.array([0.6, -0.4, 0.5])
    agree(gs.jvp(f, (POINT,), (direction,), backend=backend)[1], differences(f, POINT) @ direction)


def check_batch(f, backend):
    if f.__name__ == "integral_in_full":  # the length of its result is a path, which vmap refuses
        with pytest.raises(gs.TraceError):
            gs.vmap(f, backend=backend)(POINT[None])
        return
    points = np.stack([POINT, 1.01 * POINT])
    found = gs.grad(lambda ps: np.sum(gs.vmap(f)(ps)), backend=backend)(points)
    agree(found, [differences(f, p) for p in points])


CHECKS = [check_batch, check_jvp, check_hessian, check_gradient]


@pytest.mark.native
@pytest.mark.filterwarnings("error::gradsmith.AccuracyWarning")
@pytest.mark.filterwarnings("ignore::gradsmith.RecompileWarning")
@pytest.mark.seeds(quick=1, long=len(CHECKS) * len(OBJECTIVES))
def test_a_transformation(seed):
    rounds, number = divmod(seed, len(OBJECTIVES))
    backend = ("numpy", "native")[(number + rounds // len(CHECKS)) % 2]
    CHECKS[rounds % len(CHECKS)](OBJECTIVES[number], backend)
