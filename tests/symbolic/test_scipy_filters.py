"""scipy.signal, scipy.fft and scipy.ndimage. tests/fuzz/test_signals.py sweeps their options."""

import numpy as np
import pytest
from scipy import fft, ndimage, signal

import gradsmith as gs
from tests.symbolic.scipy_checks import check

RNG = np.random.default_rng(1)
IMAGE, KERNEL, SERIES = RNG.normal(size=(7, 6)), RNG.normal(size=(3, 4)), RNG.normal(size=40)
SOS = signal.butter(4, 0.3, output="sos")


def test_cascades_and_filters_that_run_both_ways():
    def f(sos, x, zi):
        sos = sos / sos[:, 3:4]
        return [
            *signal.sosfilt(sos, x.reshape(20, 2), 0, zi),
            signal.sosfiltfilt(sos, x, padtype="even", padlen=5),
            signal.sosfiltfilt(SOS, x.reshape(20, 2), 0),
            signal.filtfilt(sos[0, :3], sos[1, 3:], x),
        ]

    check(f, SOS, SERIES, RNG.normal(size=(2, 2, 2)))


def test_samples_after_those_that_are_used_may_be_nan():
    def f(p, x):
        return signal.lfilter(p, [1, -p[0]], x)[:30].sum()

    p, broken = np.array([0.4, 0.2]), np.where(np.arange(40) < 30, SERIES, np.nan)
    np.testing.assert_allclose(gs.grad(f)(p, broken), gs.grad(f)(p, SERIES))


def test_a_long_filter_is_no_python_loop():
    lowered = gs.grad(lambda a, x: signal.lfilter([1.0], a, x).sum()).lower(SOS[0, 3:], SERIES)
    assert "scipy.signal.lfilter" in lowered.source


def test_convolutions_and_transforms_over_some_axes():
    def f(image, kernel):
        return [
            signal.oaconvolve(image, kernel[:1], "same", axes=1),
            signal.correlate2d(image, kernel, "same", "fill", kernel[0, 0]),
            fft.dctn(image, norm="ortho"),
            fft.idstn(image, 3, s=[9]),
        ]

    check(f, IMAGE, KERNEL)


def test_filters_that_scipy_builds_of_others():
    def f(image):
        edges = [ndimage.sobel(image), ndimage.prewitt(image, 0), ndimage.laplace(image)]
        smooth = [ndimage.gaussian_laplace, ndimage.gaussian_gradient_magnitude]
        return [*edges, *(g(image, 1.0) for g in smooth), ndimage.uniform_filter(image, (5, 1))]

    check(f, IMAGE)


def test_one_compilation_serves_every_sigma():
    def f(sigma):
        return ndimage.gaussian_filter(IMAGE, (sigma, 0.7), (1, 0), mode="mirror")

    compiled = gs.jit(f)
    for sigma in (0.0, 0.4, 1.3, 3.1):
        np.testing.assert_allclose(compiled(sigma), f(sigma), atol=1e-13)
    assert compiled.cache_info().misses == 1
    check(lambda sigma: [f(sigma)], np.float64(1.3))


def test_tiny_weights_are_not_taken_for_zero_or_for_symmetric():
    def f(image, scale):
        return (ndimage.correlate1d(image, scale * SERIES[:5]) * IMAGE).sum()

    np.testing.assert_allclose(1e30 * gs.grad(f)(IMAGE, 1e-30), gs.grad(f)(IMAGE, 1.0))


def test_a_zero_weight_hides_a_nan_as_in_scipy():
    image, cross = np.where(IMAGE > 1, np.nan, IMAGE), np.array([[0, 1, 0], [1, 2, 1], [0, 1, 0]])
    check(lambda image: [ndimage.convolve(image, cross)], image)


def test_geometric_transforms():
    def f(image, matrix):
        return [
            ndimage.affine_transform(image, matrix[:2, :2], matrix[2, :2], mode="mirror"),
            ndimage.affine_transform(image, matrix[:2, :3], output_shape=(3, 4), order=1),
            ndimage.rotate(image, 100 * matrix[0, 0], reshape=False, order=2, mode="nearest"),
        ]

    check(f, IMAGE, KERNEL)


def test_a_right_angle_keeps_the_edges():
    def f(angle):
        return ndimage.rotate(IMAGE[1:], angle, reshape=False, order=1)

    np.testing.assert_allclose(gs.jit(f)(90.0), np.rot90(IMAGE[1:]), atol=1e-14)


def test_single_precision_stays_single():
    def f(image):
        b, a = np.float32([1, 2]), np.float32([2, 1])
        results = [ndimage.shift(image, 0.3), ndimage.gaussian_filter(image, 1), fft.dct(image, 1)]
        return [*results, signal.lfilter(b, a, image), signal.fftconvolve(image, image)]

    image = IMAGE.astype(np.float32)
    for found, expected in zip(gs.jit(f)(image), f(image)):
        np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


def test_integer_images_are_filtered_at_run_time():
    labels = RNG.integers(0, 9, (5, 5))

    def f(x, labels):
        moved = ndimage.shift(labels, x, order=0)
        return x * ndimage.convolve(moved, np.ones((2, 2), int)).sum()

    assert gs.grad(f)(1.2, labels) == pytest.approx(f(1.2, labels) / 1.2)


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda x: signal.lfilter([1.0], 0 * x[:2], x), ValueError),
        (lambda x: signal.sosfilt(x[:6], x), ValueError),
        (lambda x: signal.convolve(x.reshape(5, 8), x.reshape(8, 5), "valid"), ValueError),
        (lambda x: ndimage.shift(x, 1.0, mode="around"), RuntimeError),
        (lambda x: fft.dct(x, 5), ValueError),
    ],
)
def test_errors_are_scipys(f, error):
    for function in (f, gs.jit(f)):
        with pytest.raises(error):
            function(SERIES)


def test_a_filter_that_is_designed_from_a_traced_cutoff_is_real():
    def f(cutoff):
        b, a = signal.butter(2, cutoff)
        return [b, a, np.poly(cutoff * np.array([1j, -1j, 2])), np.poly(cutoff * np.array([1j, 2]))]

    check(f, np.float64(0.3))
