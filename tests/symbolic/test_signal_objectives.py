"""Fits as their users write them, under each transformation and on both back ends."""

import runpy

import numpy as np
import pytest
from scipy import fft, interpolate, ndimage, signal
from scipy.spatial.transform import Rotation

import gradsmith as gs
from tests.symbolic.scipy_checks import slope

RNG = np.random.default_rng(2)
IMAGE, SERIES, CLOUD = RNG.normal(size=(9, 8)), RNG.normal(size=30), RNG.normal(size=(5, 3))
KNOTS, START = np.linspace(0, 3, 6), np.array([0.83, 0.37, 0.61])


def calibration_curve(p):
    curve = interpolate.interp1d(KNOTS, np.exp(-p[0] * KNOTS), "cubic")
    table = interpolate.RegularGridInterpolator((p[1] + KNOTS, KNOTS), IMAGE[:6, :6])
    return table((1 + curve(p[2] + CLOUD[:, 0] ** 2 / 4), p[0]))


def system_identification(p):
    response = signal.sosfilt([[p[0], 1, 0.5, 1, -p[1], p[2] / 2]], SERIES * p[1])
    return fft.dct(response, norm="ortho")[:6]


def deblurring(p):
    moved = ndimage.shift(IMAGE * p[2], p[:2], mode="mirror")
    blurred = ndimage.gaussian_filter(moved, (p[0], 0), radius=2)
    return signal.convolve2d(blurred, np.outer(p, p), "valid").sum(0)


def pose_estimation(p):
    camera = Rotation.from_rotvec(p) * Rotation.from_euler("z", p[0])
    seen = camera.apply(CLOUD) + np.array([0, 0, 8])
    return seen[:, 0] / seen[:, 2]


each_model = pytest.mark.parametrize(
    "residuals", [calibration_curve, system_identification, deblurring, pose_estimation]
)


def jacobian_by_differences(f, p):
    return np.stack([slope(f, (p,), 0, unit) for unit in np.eye(len(p))], -1)


@each_model
@pytest.mark.native
def test_jacobians_of_a_batch(residuals):
    starts = np.stack([START, 1.1 * START])
    expected = [jacobian_by_differences(residuals, p) for p in starts]
    found = gs.vmap(gs.jacobian(residuals), backend="native")(starts)
    np.testing.assert_allclose(found, expected, 1e-6, 1e-7)


@each_model
def test_forward_over_reverse_in_a_saved_module(residuals, tmp_path):
    def cost(p):
        return np.sum(np.sin(residuals(p)))

    def curvature(p, v):
        return gs.jvp(gs.grad(cost), (p,), (v,))[1] @ v

    v, h = np.array([0.3, -0.5, 0.4]), 1e-4
    gs.jit(curvature).lower(START, v).save(tmp_path / "saved.py")
    found = runpy.run_path(str(tmp_path / "saved.py"))["curvature"](START, v)
    expected = (cost(START + h * v) - 2 * cost(START) + cost(START - h * v)) / h**2
    np.testing.assert_allclose(found, expected, 1e-5, 1e-6)
