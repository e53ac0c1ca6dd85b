"""Tails, kinks, singular points and discarded values. Zeros must be zeros."""

import re

import mpmath as mp
import numpy as np
import pytest
from scipy import special

import gradsmith as gs

INF, NAN = np.inf, np.nan
# `derivatives` compiles one piece of code for many functions.
pytestmark = pytest.mark.filterwarnings("ignore::gradsmith.RecompileWarning")


def derivatives(f, order):
    """One compiled function for the value and the derivatives of an elementwise `f`."""

    def all_orders(x):
        functions = [f]
        for _ in range(order):
            functions.append(gs.elementwise_grad(functions[-1]))
        return [function(x) for function in functions]

    return gs.jit(all_orders)


def exact(f, points, order):
    with mp.workdps(500):
        step = mp.mpf(10) ** -40
        return [[float(mp.diff(f, mp.mpf(x), n, h=step)) for x in points] for n in range(order + 1)]


def assert_close(found, expected, rtol=1e-11, atol=0):
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=atol)


def slope(f, *args):
    with np.errstate(all="ignore"):
        return gs.elementwise_grad(f)(*[np.array(x, float) for x in args])


def logistic(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log(1 + mp.exp(x))


def bump(x):
    return np.log1p(np.exp(-np.abs(x)))


TAILS = [-800, -45, -1, 1e-9, 0, 2, 45, 800]
OVERLOADS = {
    "sigmoid": (lambda x: 1 / (np.exp(-x) + 1), logistic),
    "sigmoid by exp(x)": (lambda x: np.exp(x) / (1 + np.exp(x)), logistic),
    "sigmoid by exp(-x)": (lambda x: np.exp(-x) / (1 + np.exp(-x)), lambda x: logistic(-x)),
    "sigmoid by a power": (lambda x: (1 + np.exp(-x)) ** -1, logistic),
    "sigmoid by tanh": (lambda x: 0.5 * (np.tanh(x / 2) + 1), logistic),
    "scaled sigmoid": (lambda x: 3 * np.exp(x) / (np.exp(x) + 1), lambda x: 3 * logistic(x)),
    "complement": (lambda x: 1 - special.expit(x), lambda x: logistic(-x)),
    "sigmoid in pieces": (
        lambda x: np.where(
            x >= 0, 1 / (1 + np.exp(-abs(x))), np.exp(-abs(x)) / (1 + np.exp(-abs(x)))
        ),
        logistic,
    ),
    "silu": (lambda x: x / (1 + np.exp(-x)), lambda x: x * logistic(x)),
    "softplus": (lambda x: np.log(np.exp(x) + 1), softplus),
    "softplus by logaddexp": (lambda x: np.logaddexp(0, x), softplus),
    "softplus in pieces": (lambda x: bump(x) + np.maximum(0, x), softplus),
    "softplus by a mask": (lambda x: x * (x > 0) + np.log(1 + np.exp(-abs(x))), softplus),
    "log sigmoid": (lambda x: np.log(1 / (1 + np.exp(-x))), lambda x: -softplus(-x)),
    "log sigmoid by softplus": (lambda x: x - np.log(1 + np.exp(x)), lambda x: -softplus(-x)),
    "log sigmoid in pieces": (lambda x: np.minimum(x, 0) - bump(x), lambda x: -softplus(-x)),
    "log complement": (lambda x: np.log(1 - 1 / (1 + np.exp(-x))), lambda x: -softplus(x)),
    "logaddexp": (lambda x: np.log(np.exp(2 * x) + np.exp(x)), lambda x: x + softplus(x)),
    "dose response": (lambda x: 2 / (1 + 10**x), lambda x: 2 / (1 + 10**x)),
    "share of two": (lambda x: np.exp(x) / (np.exp(2 * x) + np.exp(x)), lambda x: logistic(-x)),
    "logistic density": (
        lambda x: np.exp(-x) / (1 + np.exp(-x)) ** 2,
        lambda x: logistic(x) * logistic(-x),
    ),
    "tanh by exp": (lambda x: (np.exp(2 * x) - 1) / (np.exp(2 * x) + 1), mp.tanh),
    "tanh": (np.tanh, mp.tanh),
    "log cosh": (lambda x: np.log(np.cosh(x)), lambda x: mp.log(mp.cosh(x))),
    "soliton": (lambda x: 2 / np.cosh(x) ** 2, lambda x: 2 * mp.sech(x) ** 2),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", OVERLOADS)
def test_written_forms_are_accurate_in_the_tails_and_at_zero(name):
    f, truth = OVERLOADS[name]
    found = derivatives(f, 2)(np.array(TAILS, float))
    assert_close(found, exact(truth, TAILS, 2))


@pytest.mark.parametrize(
    ("f", "truth", "points"),
    [
        (lambda x: np.log(1 + x), mp.log1p, [1e-20, -0.5]),
        (lambda x: np.log(1 - x), lambda x: mp.log1p(-x), [1e-20, 0.5]),
        (lambda x: np.exp(x) - 1, mp.expm1, [1e-20, -50]),
        (lambda x: 1 - np.exp(-x), lambda x: -mp.expm1(-x), [1e-20, 50]),
        (lambda x: np.log(1 - np.exp(x)), lambda x: mp.log(-mp.expm1(x)), [-1e-20, -1, -50]),
        (lambda x: np.exp(-np.exp(x)), lambda x: mp.exp(-mp.exp(min(x, 9))), [1, 800]),
        (lambda x: x**3 / (np.exp(x) - 1), lambda x: x**3 / mp.expm1(x), [0.1, 500, 800]),
        (lambda x: 3 / np.cosh(x), lambda x: 3 * mp.sech(x), [1e-20, -500, 800]),
        (lambda x: np.log(np.exp(x) - 1), lambda x: mp.log(mp.expm1(x)), [1e-20, 50, 800]),
        (np.arcsin, mp.asin, [1e-20, 1 - 2**-40]),
        (np.arctanh, mp.atanh, [1e-20, 2**-40 - 1]),
        (np.arcsinh, mp.asinh, [1e-20, -1e200]),
        (gs.nn.softsign, lambda x: x / (1 + abs(x)), [-1e20, 3]),
        (special.log_ndtr, lambda x: mp.log(mp.ncdf(x)), [-1e6, -40, 0, 9]),
        (lambda x: special.betaln(x, 0.5), lambda x: mp.log(mp.beta(x, 0.5)), [2, 1e3, 1e12]),
    ],
)
def test_formulas_that_cancel_or_overflow(f, truth, points):
    with np.errstate(over="ignore"):
        found = derivatives(f, 2)(np.array(points, float))
    assert_close(found, exact(truth, points, 2), rtol=1e-9)


def test_cross_entropy_in_pieces_is_smooth_and_keeps_its_small_values():
    points = [0, 45]
    found = derivatives(lambda x: np.maximum(x, 0) - x * 1.0 + bump(x), 2)(np.array(points, float))
    expected = exact(lambda x: softplus(-x), points, 2)
    assert_close(found[0], expected[0])
    assert_close(found[1:], expected[1:], atol=1e-16)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_float32_tails():
    x = np.array([-200, -80, 0, 20, 80, 1e30], np.float32)
    found = derivatives(lambda x: np.log(1 + np.exp(x)), 2)(x)
    assert found[2].dtype == np.float32
    assert_close(found[1], special.expit(x.astype(float)).astype(np.float32), rtol=1e-5)
    assert_close(found[2][:5], np.float32(exact(softplus, x[:5].tolist(), 2)[2]), rtol=1e-5)


def shifted(x):
    return x - x.max(axis=1, keepdims=True)


def total(x):
    return np.exp(x).sum(axis=1, keepdims=True)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("f", "reference"),
    [
        (lambda x: np.log(total(x)), lambda x: special.logsumexp(x, 1, keepdims=True)),
        (lambda x: np.log(np.exp(x).sum(0)), lambda x: special.logsumexp(x, 0)),
        (lambda x: np.log(np.exp(x).mean()), lambda x: special.logsumexp(x, b=1 / x.size)),
        (lambda x: np.exp(x) / total(x), lambda x: special.softmax(x, 1)),
        (lambda x: np.exp(x) / np.exp(x).sum(1)[:, None], lambda x: special.softmax(x, 1)),
        (lambda x: np.exp(x) / np.exp(x).sum(), special.softmax),
        (lambda x: x - np.log(total(x)), lambda x: special.log_softmax(x, 1)),
        (
            lambda x: np.log(np.exp(shifted(x)) / total(shifted(x))),
            lambda x: special.log_softmax(x, 1),
        ),
        (
            lambda x: np.log((np.exp(x) / total(x))[np.arange(2), np.array([2, 0])]),
            lambda x: special.log_softmax(x, 1)[[0, 1], [2, 0]],
        ),
    ],
)
def test_softmax_as_written(f, reference):
    x = np.array([[1000.0, 1001.0, 0.0], [-900.0, -902.0, -901.0]])
    weights = np.random.default_rng(0).normal(size=np.shape(reference(x)))
    value, gradient = gs.value_and_grad(lambda x: np.sum(weights * f(x)))(x)
    steps = 1e-4 * np.eye(6).reshape(6, 2, 3)
    slopes = [np.sum(weights * (reference(x + h) - reference(x - h))) / 2e-4 for h in steps]
    assert_close(value, np.sum(weights * reference(x)))
    assert_close(gradient.ravel(), slopes, rtol=1e-6, atol=1e-8)


def test_a_sum_over_the_wrong_axis_is_not_a_softmax():
    def f(x):
        return np.exp(x) / np.exp(x).sum(axis=1), x - np.log(np.exp(x).sum(axis=1))

    x = np.arange(9.0).reshape(3, 3) ** 0.5
    assert_close(gs.jit(f)(x), f(x))


@pytest.mark.parametrize(
    "by_hand",
    [
        lambda x: x.max(1, keepdims=True) + np.log(total(shifted(x))),
        lambda x: np.log(np.exp(x - x.max(1)[:, None]).sum(1)) + x.max(1),
        lambda x: np.log(np.exp(shifted(x)).sum(1)) + x.max(1, keepdims=True)[:, 0],
        lambda x: x.max() + np.log(np.exp(x - x.max()).sum()),
    ],
)
def test_a_shift_by_the_maximum_has_no_gradient_code(by_hand):
    counts = gs.grad(lambda x: by_hand(x).sum()).lower(np.ones((4, 3))).graph.op_counts()
    assert counts["exp"] == counts["max"] == 1
    assert not {"where", "less", "equal"} & set(counts)


def test_logsumexp_of_infinities_and_of_nothing():
    f = gs.jit(lambda x: np.log(np.sum(np.exp(x), axis=1)))
    with np.errstate(all="ignore"):
        assert_close(
            f(np.array([[-INF, -INF], [INF, 0], [NAN, 0], [-INF, 2]])), [-INF, INF, NAN, 2]
        )
        assert_close(f(np.zeros((2, 0))), [-INF, -INF])


def test_impossible_paths_do_not_poison_logaddexp():
    def f(x):
        return np.logaddexp(np.logaddexp(x[0], x[1]), x[2])

    assert_close(slope(f, [-INF, -INF, 1]), [0, 0, 1])


# ---- composites


def test_derivatives_of_silu():
    found = derivatives(gs.nn.silu, 4)(np.array([0.0, 1.0, -710.0, 45.0]))
    assert_close([d[0] for d in found[1:]], [0.5, 0.5, 0, -0.5], atol=1e-15)
    assert_close(
        [d[1] for d in found[1:]], [0.92767051, 0.30236612, -0.30789882, -0.01779546], 3e-7
    )
    assert_close([found[1][2], found[2][3]], [-3.173686934e-306, -1.230882990e-18], 1e-9)


def symbolic_derivatives(f, shape, order, each=lambda y: y):
    x = gs.tensor("x", shape)
    results = [each(f(x))]
    for _ in range(order):
        results.append(gs.gradients(results[-1], [x])[0])
    return x, results


@pytest.mark.parametrize("shape", [(), (5,), (100_000,)])
def test_silu_and_two_derivatives_make_one_transcendental_call(shape):
    x, results = symbolic_derivatives(gs.nn.silu, shape, 2)
    for outputs in (results, gs.decompose(results)):
        source = gs.function([x], outputs).lower(np.ones(shape)).source
        assert len(re.findall(r"\b(?:exp|expit|expm1|tanh|cosh|log|log1p)\(", source)) == 1


def test_fifth_derivative_of_silu_is_short():
    x, results = symbolic_derivatives(gs.nn.silu, (4,), 5)
    f, points = gs.function([x], results[-1]), [-30, -1, 0.5, 40]
    assert sum(f.lower(np.ones(4)).graph.op_counts().values()) <= 60
    assert_close(f(np.array(points)), exact(lambda x: x * logistic(x), points, 5)[5])


@pytest.mark.parametrize(("f", "name"), [(gs.nn.silu, "silu"), (np.tanh, "tanh")])
def test_gradients_are_composites_too(f, name):
    _, (_, first, second) = symbolic_derivatives(f, (3,), 2)
    assert f"{name}_grad" in gs.graph([first]).op_counts()
    assert f"{name}_double_grad" in gs.graph([second]).op_counts()
    assert not any("grad" in op for op in gs.graph(gs.decompose([second])).op_counts())


@pytest.mark.parametrize("name", ["silu", "sigmoid", "softplus", "relu", "softsign"])
def test_decomposing_before_or_after_differentiating_agrees(name):
    points = np.array([-710, -45, -1, 0, 1, 45])
    found = []
    for each in (lambda y: y, lambda y: gs.decompose([y])[0]):
        x, results = symbolic_derivatives(getattr(gs.nn, name), (6,), 2, each)
        found.append(gs.function([x], gs.decompose(results))(points * 1.0))
    assert_close(*found, rtol=1e-9)


# ---- singular points


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_powers_at_zero():
    zeros, degrees = np.zeros(5), np.arange(5.0)
    expected = np.diag([1, 1, 2, 6, 24])
    assert_close(derivatives(lambda x: x**degrees, 4)(zeros), expected)
    assert_close(derivatives(lambda x: x**3 + x**0, 4)(0.0), [1, 0, 0, 6, 0])
    assert_close(slope(lambda p, x: x**p, [2, 0.5], [0, 0]), [0, 0])


def test_mixed_derivative_of_a_power_at_exponent_zero():
    assert_close(gs.grad(lambda p: gs.grad(lambda x: x**p)(4.0))(0.0), 0.25)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sqrt(np.sum(x**2)) ** 2,
        lambda x: np.sqrt(x @ x) * np.sqrt(x @ x),
        lambda x: np.hypot(x[0], x[1]) ** 2,
        lambda x: np.sum(np.abs(x) ** 2),
        lambda x: np.abs(x[0] + 1j * x[1]) ** 2,
    ],
)
def test_squared_length_has_curvature_at_zero(f):
    assert_close(gs.grad(lambda x: gs.grad(f)(x)[0])(np.zeros(2)), [2, 0])


def test_sinc_near_zero_at_every_order():
    points = [0, 1e-9, 0.3, 0.33, 0.7, 40.2]
    assert_close(derivatives(np.sinc, 4)(np.array(points)), exact(mp.sincpi, points, 4))


# ---- conventions and discarded values


@pytest.mark.parametrize(
    ("f", "points", "expected"),
    [
        (np.abs, [-2, 0, NAN], [-1, 0, NAN]),
        (gs.nn.relu, [-2, 0, 1e-320, INF, NAN], [0, 0, 1, 1, NAN]),
        (lambda x: np.maximum(x, 1), [0, 1, 2, NAN], [0, 0.5, 1, NAN]),
        (lambda x: np.minimum(x, x[::-1]), [INF, 1, 2, INF], [1, 2, 0, 1]),
        (lambda x: np.fmax(x, x[::-1]), [NAN, 1, 1, 0], [0, 1, 1, 2]),
        (lambda x: np.clip(x, 0, 1), [-1, 0, 0.5, 1, 2], [0, 0.5, 1, 0.5, 0]),
        (lambda x: np.hypot(x, 0), [0, -3], [0, -1]),
        (lambda x: np.sqrt(np.floor(x)) + np.sqrt(np.sign(x)) + np.sqrt(x.round(1)), [0], [0]),
        (lambda x: np.sqrt(np.clip(x, 0, 9)), [-1, 4], [0, 0.25]),
        (lambda x: np.sqrt(gs.nn.relu(x)), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: np.maximum(np.log(x), -5), [0, 2], [0, 0.5]),
        (lambda x: np.minimum(np.exp(x), 2), [800, 0], [0, 1]),
        (lambda x: np.nan_to_num(np.sqrt(x)), [-1, 4], [0, 0.25]),
        (lambda x: np.where(x > 0, np.tanh(np.sqrt(x)) * 0, x), [-1, 4], [1, 0]),
        (lambda x: np.divide(1, x, out=np.zeros_like(x), where=x != 0), [0, 2], [0, -0.25]),
        (lambda x: np.maximum(np.sqrt(x), 1), [-1, 4], [NAN, 0.25]),
        (lambda x: np.cos(np.sqrt(x)), [0], [-0.5]),
    ],
)
def test_conventions_and_discarded_values(f, points, expected):
    assert_close(slope(f, points), expected)


def test_a_discarded_value_has_no_effect_at_third_order():
    with np.errstate(all="ignore"):
        found = derivatives(lambda x: np.where(x > 0, x * np.log(x), x**3), 3)(
            np.array([-2.0, 0, 1])
        )
    assert_close(found, [[-8, 0, 0], [12, 0, 1], [-12, 0, 1], [6, 6, -1]])


# ---- what must not be rewritten


def test_arithmetic_keeps_numpys_result_at_special_values():
    def f(x):
        exact_forms = [x - x, x / x, 0 * x, (1e16 + x) - 1e16, np.floor(x / 49), np.sqrt(x * x)]
        inverses = [np.sqrt(x) ** 2, np.exp(np.log(x)), np.log(np.exp(x)), 1 / (1 - np.exp(x))]
        return [*exact_forms, *inverses, x**-3, x**1.5, x**-2.5, np.log(1 - x + 1e-20)]

    x = np.tile([0.0, -0.0, 1, -3, 49, 800, INF, -INF, NAN], 1000)
    with np.errstate(all="ignore"):
        assert_close(gs.jit(f)(x), f(x), rtol=1e-14)


def test_small_powers_become_products():
    lowered = gs.value_and_grad(lambda x: np.sum(x**-6 - x**3 + x**-1.5)).lower(np.ones(10_000))
    assert "power" not in lowered.graph.op_counts()


def overwritten(x):
    y = np.log(x)
    y[0] = 5.0
    return y


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.log(x)[1:],
        lambda x: np.log(x)[[2, 1]],
        lambda x: np.log(x)[x > 0],
        lambda x: np.sum(np.log(x), where=x > 0),
        lambda x: np.nansum(np.log(x) + 0 * np.sqrt(x - 0.5)),
        overwritten,
    ],
)
def test_every_way_to_discard_an_infinite_slope(f):
    assert_close(slope(f, [0, 1, 2]), [0, 1, 0.5])
    assert_close(slope(gs.elementwise_grad(f), [0, 1, 2]), [0, -1, -0.25])


# ---- every order


def ufuncs_named(module, names):
    return [getattr(module, name) for name in names.split()]


@pytest.mark.parametrize(
    ("functions", "order"),
    [
        (ufuncs_named(np, "exp exp2 expm1 log log2 log10 log1p sqrt cbrt reciprocal deg2rad"), 3),
        (ufuncs_named(np, "sin cos tan sinh cosh arcsin arccos arctan arcsinh arctanh"), 3),
        (
            [
                lambda x, f=f: f(x, 1 + x**2)
                for f in ufuncs_named(np, "power hypot arctan2 logaddexp logaddexp2 maximum fmod")
            ],
            3,
        ),
        (ufuncs_named(special, "gamma rgamma gammaln erf erfi erfcx erfinv ndtr ndtri logit"), 3),
        (ufuncs_named(special, "j0 y0 i0 k0 i1e k1e log_ndtr entr"), 3),
        ([np.tanh, np.sqrt, np.sin, special.expit, gs.nn.silu, gs.nn.softplus], 6),
    ],
)
def test_each_derivative_is_the_slope_of_the_last(functions, order):
    def f(x):
        return np.stack([function(row) for function, row in zip(functions, x)])

    step = 1e-5
    x = np.tile([0.6 - step, 0.6, 0.6 + step], (len(functions), 1))
    found = np.array(derivatives(f, order)(x))
    assert_close(found[1:, :, 1], (found[:-1, :, 2] - found[:-1, :, 0]) / (2 * step), 1e-6, 1e-8)
