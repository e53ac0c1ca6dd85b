"""Filters, resampling, splines and rotations with random shapes and options, against SciPy."""

import itertools

import numpy as np
import pytest
from scipy import fft, interpolate, ndimage, signal
from scipy.spatial.transform import Rotation

from tests.symbolic.scipy_checks import check

pytestmark = pytest.mark.seeds(quick=1, long=48)

MODES = ["reflect", "grid-mirror", "constant", "grid-constant"]
MODES += ["nearest", "mirror", "grid-wrap", "wrap"]
SEQUENCES = ["".join(s) for s in itertools.product("xyz", repeat=3) if s[0] != s[1] != s[2]]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def image_of(rng, rank):
    return rng.normal(size=[pick(rng, 1, 2, 3, 5, 8, 35 if rank < 3 else 4) for _ in range(rank)])


def test_resampling(seed):
    """48 seeds give each order in each mode. Whole and half coordinates test only values."""
    rng = np.random.default_rng(seed)
    image = image_of(rng, pick(rng, 1, 2, 2, 3))
    options = {"order": seed % 6, "mode": MODES[seed // 6 % 8], "prefilter": rng.random() < 0.7}
    sizes = np.array(image.shape)[:, None]
    points = sizes * np.hstack([rng.uniform(-n, n + 1, (image.ndim, 20)) for n in (0.2, 3)])
    ties, by_cell = np.rint(2 * points) / 2, rng.random() < 0.5 and "grid" in options["mode"]

    def f(image, points, cval):
        return [
            ndimage.map_coordinates(image, points, cval=cval, **options),
            ndimage.map_coordinates(image, ties, cval=cval, **options),
            ndimage.shift(image, points[:, 0] / 3, cval=cval, **options),
            ndimage.zoom(image, 1.7, cval=cval, grid_mode=by_cell, **options),
        ]

    check(f, image, points, np.float64(0.7))


def test_filters(seed):
    rng = np.random.default_rng(seed)
    image, mode = image_of(rng, pick(rng, 1, 2, 3)), MODES[seed % 8]
    kernel = rng.normal(size=[rng.integers(1, min(n, 4) + 1) for n in image.shape])
    origin = [int(rng.integers(-(n // 2), (n - 1) // 2 + 1)) for n in kernel.shape]
    part, unit = pick(rng, "full", "same", "valid"), pick(rng, 1, 1, 1 + 2j)
    method, order = pick(rng, "auto", "direct", "fft"), pick(rng, 1, -1)
    plane = {"mode": part, "boundary": pick(rng, "fill", "wrap", "symm"), "fillvalue": 0.5}

    def f(image, kernel):
        pair = [image * unit, kernel * unit][::order]
        results = [g(*pair, part, method) for g in (signal.convolve, signal.correlate)]
        results += [signal.fftconvolve(*pair, part)]
        if image.ndim == 2:
            results += [g(*pair, **plane) for g in (signal.convolve2d, signal.correlate2d)]
        for g in (ndimage.correlate, ndimage.convolve):
            results += [g(image * unit, kernel * unit, None, mode, 0.0, origin)]
        return [*results, ndimage.gaussian_filter(image, 1.2, seed % 3, mode=mode, cval=0.3)]

    check(f, image, kernel)


def test_difference_equations_and_cosine_transforms(seed):
    rng = np.random.default_rng(seed)
    x, unit = image_of(rng, pick(rng, 1, 2, 3)), pick(rng, 1, 1, 1 + 0.5j)
    b, a = rng.normal(size=rng.integers(1, 7)), np.r_[2, rng.normal(size=rng.integers(4)) / 2]
    axis = int(rng.integers(-x.ndim, x.ndim))
    shape = list(x.shape)
    shape[axis] = max(len(a), len(b)) - 1
    options = {
        "type": 1 + seed % 4,
        "n": pick(rng, 2, 5, max(x.shape[axis], 2)),
        "axis": axis,
        "norm": [None, "ortho", "forward"][seed // 4 % 3],
        "orthogonalize": pick(rng, None, True, False) if unit == 1 else None,
    }

    def f(b, a, x, zi):
        transforms = [g(x * unit, **options) for g in (fft.dct, fft.idct, fft.dst, fft.idst)]
        return [*signal.lfilter(b, a * unit, x, axis, zi), signal.lfilter(b, a, x), *transforms]

    check(f, b, a, x, rng.normal(size=shape))


def test_splines(seed):
    rng = np.random.default_rng(seed)
    kind = ["not-a-knot", "periodic", "natural", ("clamped", "natural")][seed % 4]
    degree = pick(rng, 1, 2, 3, 5) if seed % 4 < 2 else 3
    count, axis = int(rng.integers(degree + 1, 9)), pick(rng, 0, 1)
    x, nu = np.cumsum(0.5 + rng.random(count)), int(rng.integers(3))
    extrapolate = pick(rng, None, True, False, "periodic")

    def f(x, y, at):
        y = np.concatenate([y[:-1], y[:1]]) if kind == "periodic" else y
        y = y.T if axis else y
        splines = [
            interpolate.make_interp_spline(x, y, degree, bc_type=kind, axis=axis),
            interpolate.CubicSpline(x, y, axis, kind),
        ]
        values = [spline(at, nu, extrapolate) for spline in splines]
        return values + [spline.integrate(at[0, 0], at[1, 1], extrapolate) for spline in splines]

    y, at = rng.normal(size=(count, 2)), rng.uniform(-1, x[-1] + 1, (2, 3))
    if extrapolate is False:  # wholly beyond an end, SciPy's B-spline may give NaN for its stated 0
        at[0, 0] = x.mean()
    check(f, x, y, at)


@pytest.mark.filterwarnings("ignore:Gimbal lock")
def test_euler_angles(seed):
    rng = np.random.default_rng(seed)
    sequence = SEQUENCES[seed % 12].upper() if seed // 12 % 2 else SEQUENCES[seed % 12]
    locked = [0, np.pi] if sequence[0] == sequence[2] else [-np.pi / 2, np.pi / 2]

    def f(angles):
        at_lock = np.stack([angles[:2, 0] / 3, locked, angles[:2, 2] / 3], -1)
        rotations = [Rotation.from_euler(sequence, each) for each in (angles, at_lock)]
        return [rotations[0].as_quat(), *(r.as_euler(sequence) for r in rotations)]

    check(f, rng.uniform(-4, 4, (5, 3)))
