"""Compiled kernels against NumPy and mpmath. Each test packs its ops into one function."""

import base64
import re
import zlib

import mpmath
import numpy as np
import pytest
import scipy.special

import gradsmith as gs
import gradsmith.rewrite.rules
from gradsmith.backends.native.functions.formulas import formula_for
from gradsmith.backends.native.planning.native_ops import is_native
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.op import BUILT_IN_OPS
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops import reductions, shape
from tests.backends.native.simulating import build

pytestmark = pytest.mark.native
VECTOR_FUNCTIONS = ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")
VECTOR_FUNCTIONS += ("log2", "log10", "sinh", "cosh", "arctan", "erf", "erfc")
PRECISE = {
    "log2": lambda x: mpmath.log(x, 2),
    "arctan": mpmath.atan,
    "erfc": lambda x: mpmath.erfc(max(min(x, 100), -100)),
}


def function_named(name):
    return vars(np).get(name) or getattr(scipy.special, name)


def awkward_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        tiny = np.finfo(dtype).smallest_subnormal
        return np.array(
            [0, -0.0, 0.1, -0.5, 1, -1, 2.5, -7, 1e30, tiny, np.inf, -np.inf, np.nan], dtype
        )
    limits = np.iinfo(dtype)
    small = np.array([0, 1, 2, -1, -3, 7, 70]).astype(dtype)
    return np.append(small, np.array([limits.min, limits.max], dtype))


def native_ops_on(x, y):
    """Every elementwise op that has a formula for these operands, and casts and reductions."""
    dtype = x.type.dtype
    nodes = [shape.cast.node(x, dtype=np.dtype(other)) for other in "?df" if other != dtype.char]
    nodes += [shape.cast.node(x, dtype=np.dtype("i2"))] if dtype.kind != "f" else []
    for name, op in BUILT_IN_OPS.items():
        if name == "cast" or not formula_for(name, [dtype], dtype):
            continue
        if name == "masked_multiply":
            nodes += [op.node(x, y, masks=m) for m in [(True, False), (False, True), (True, True)]]
        elif name.startswith(("betainc", "fdtr", "stdtr", "powm1")) and dtype == np.float32:
            continue  # SciPy's is less exact than the float64 one that kernels use
        elif name == "where":
            nodes.append(op.node(BUILT_IN_OPS["less"].node(x, y), x, y))
        elif name not in ("real", "conjugate", "accumulate") or dtype.kind == "f":
            nodes.append(
                op.node(
                    *[x, y, x, y][: getattr(op.function, "nin", 1 + (name not in ("real", "sinc")))]
                )
            )
    kinds = ("sum", "prod", "max", "min") + ("any", "all") * (dtype.kind == "b")
    nodes += [getattr(reductions, f"reduce_{kind}").node(x, axes=(1,)) for kind in kinds]
    nodes += [BUILT_IN_OPS[name].node(x, axis=0) for name in ("cumsum", "cumprod", "cummax")]
    searches = [BUILT_IN_OPS[name].node(y, axis=1) for name in ("argmax", "argmin")]
    return searches + sorted(
        filter(is_native, nodes), key=lambda node: (node.op.name, str(node.attrs))
    )


@pytest.mark.filterwarnings("ignore")  # SciPy's, of fractional counts and the like
@pytest.mark.parametrize(
    "dtype",
    ["float64", "float32", "bool", *[f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)]],
)
def test_every_formula_gives_numpys_result(dtype):
    values = np.tile(awkward_values(np.dtype(dtype)), 3 if dtype == "bool" else 1)
    arrays = np.meshgrid(values, values, indexing="ij")
    inputs = [new_variable(name, TensorType(arrays[0].shape, values.dtype)) for name in "xy"]
    outputs = native_ops_on(*inputs)
    with np.errstate(all="ignore"):
        expected = evaluate(outputs, dict(zip(inputs, arrays)))
    wrong = []
    for node, found, truth in zip(outputs, build(inputs, outputs, False)(*arrays), expected):
        assert found.dtype == truth.dtype
        if truth.dtype.kind == "f":
            limits = np.finfo(truth.dtype)
            close = np.isclose(
                found, truth, 8 * limits.eps, 8 * limits.smallest_subnormal, equal_nan=True
            )
        else:
            close = found == truth
        if not close.all():
            wrong.append(
                (
                    node.op.name,
                    *[x[~close][:3] for x in (*arrays, found, truth) if x.ndim == close.ndim],
                )
            )
    assert not wrong


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_vector_functions_are_within_four_ulp(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    every_exponent = rng.integers(0, 256, 400 * limits.bits // 8, np.uint8).view(dtype)
    hardest = 6381956970095103 * 2.0**797  # the float64 closest to a multiple of pi/2
    overflow, underflow = np.log(limits.max), np.log(limits.smallest_subnormal)
    edges = [overflow - 1e-4, underflow + 1, limits.max, limits.tiny, 3 * limits.smallest_subnormal]
    special = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan]
    near = [rng.normal(size=100), 1 + rng.normal(size=50) / 10, np.arange(1, 50) * np.pi / 2]
    with np.errstate(all="ignore"):
        x = np.concatenate([special, every_exponent, *near, edges, [hardest]]).astype(dtype)
    functions = [*map(function_named, VECTOR_FUNCTIONS)]
    run = gs.jit(lambda x: [f(x) for f in functions], backend="native", optimize="none")
    for name, found in zip(VECTOR_FUNCTIONS, run(x)):
        with np.errstate(all="ignore"):
            plain = function_named(name)(x)
        is_exact = ~np.isfinite(plain) | ~np.isfinite(x) | (x == 0)
        np.testing.assert_array_equal(found[is_exact], plain[is_exact], name)
        np.testing.assert_array_equal(np.signbit(found[:2]), np.signbit(plain[:2]), name)
        with mpmath.workprec(120):
            for argument, value in zip(x[~is_exact], found[~is_exact]):
                truth = (PRECISE.get(name) or getattr(mpmath, name))(mpmath.mpf(float(argument)))
                ulp = float(np.spacing(abs(dtype(float(truth)))))
                assert abs(float(value) - truth) <= 4 * ulp, (name, argument)


def test_powers_are_within_one_ulp_and_whole_ones_exact():
    rng, run = np.random.default_rng(0), gs.jit(np.power, backend="native")
    x, y = np.exp(rng.normal(size=300) * 2), rng.uniform(-100, 100, 300)
    with mpmath.workprec(120):
        for base, exponent, found in zip(x, y, run(x, y)):
            assert abs(float(found) - mpmath.mpf(base) ** exponent) <= np.spacing(found)
    x, y = rng.integers(-12, 13, 300), rng.integers(0, 14, 300)
    np.testing.assert_array_equal(run(x * 1.0, y * 1.0), x**y)


def pairwise(r):
    return np.sum(np.exp(-np.sum((r[:, None] - r) ** 2, axis=2)))


def narrow_regression(w):
    return np.sum(np.tanh(np.cos(np.arange(200_000.0)).reshape(-1, 10) @ w))


def filtered(x):
    return np.sum(np.convolve(x[20:], x[:20], "valid") ** 2)


@pytest.mark.parametrize(
    ("f", "shape"), [(pairwise, (400, 3)), (narrow_regression, 10), (filtered, 20_000)]
)
def test_sums_kept_in_another_order(f, shape):
    x, step = np.random.default_rng(0).normal(size=(2, *np.atleast_1d(shape)))
    run = gs.value_and_grad(f, backend="native")
    value, gradient = run(x)
    np.testing.assert_allclose(value, f(x), atol=1e-9)
    difference = (f(x + 1e-5 * step) - f(x - 1e-5 * step)) / 2e-5
    np.testing.assert_allclose(np.sum(gradient * step), difference, rtol=1e-6, atol=1e-7)
    assert "between the kernels" not in str(run.lower(x).explain())


def test_nests_are_written_in_vectors():
    source = gs.jit(lambda x: np.sum(np.tanh(x)), backend="native").lower(np.ones(8192)).source
    packed = re.findall(r"'([A-Za-z0-9+/=]{100,})'", source)[-1]
    text = zlib.decompress(base64.b64decode(packed)).decode()
    assert "@llvm.fmuladd.v" in text and "@tanh" not in text


def test_long_float32_sums_stay_accurate():
    x = np.full(5_000_000, 0.1, np.float32)
    total = gs.jit(lambda x: np.sum(x * x), backend="native")(x)
    assert total.dtype == np.float32
    np.testing.assert_allclose(total, np.sum(np.square(x, dtype=float)), rtol=1e-6)


def test_indices_from_data_are_checked():
    def picked(x, rows, columns):
        counts = np.zeros_like(x)
        np.add.at(counts, columns, 1.0)
        return np.sum(np.exp(x[rows])), counts

    run, x = gs.jit(picked, backend="native"), np.arange(5.0)
    rows, columns = np.arange(200_000) % 10 - 5, np.array([0, -5, 4])
    assert " in shared(" in run.lower(x, rows, columns).source
    for bad in (5, -6, 2**62):
        with pytest.raises(IndexError, match="out of bounds for axis 0 with size 5"):
            run(x, np.where(np.arange(200_000) % 70_000 == 69_999, bad, rows), columns)
        with pytest.raises(IndexError, match="out of bounds"):
            run(x, rows, np.array([0, bad, 1]))
    for found, truth in zip(run(x, rows, columns), picked(x, rows, columns)):
        np.testing.assert_allclose(found, truth)


def test_one_compilation_serves_every_named_size():
    x, w = gs.tensor("x", ("n", "m")), gs.tensor("w", ("m",))
    top = np.max(x * w, axis=0)
    loss = np.sum(np.tanh(x @ w)[1:] ** 2) + np.sum(np.concatenate([top, w])[: x.shape[1]])
    run = gs.function([x, w], [loss, *gs.gradients(loss, [w])], backend="native")
    for n, m in [(1, 1), (7, 3), (40_001, 9)]:
        a, b = np.random.default_rng(n).normal(size=(n, m)), np.linspace(0.1, 1, m)
        t = np.tanh(a @ b)[1:]
        value, gradient = run(a, b)
        np.testing.assert_allclose(value, t @ t + np.sum(np.max(a * b, axis=0)))
        np.testing.assert_allclose(gradient, (2 * t * (1 - t * t)) @ a[1:] + a.max(axis=0))
    with pytest.raises(ValueError, match="zero-size array"):
        run(np.ones((0, 2)), np.ones(2))


def test_other_ops_run_between_kernels_and_are_listed():
    def loss(a, b):
        return np.sum(np.exp(-np.sort(np.linalg.solve(a * a + np.eye(3), b))) * np.arange(3))

    a, b = np.random.default_rng(0).normal(size=(3, 3)), np.arange(3.0)
    run = gs.jit(loss, backend="native")
    np.testing.assert_allclose(run(a, b), loss(a, b))
    report = str(run.lower(a, b).explain())
    assert "between the kernels: 1 argsort." in report


@pytest.mark.parametrize("seed", range(12))
def test_matrix_products_of_awkward_sizes(seed):
    rng = np.random.default_rng(seed)
    dtype = (np.float64, np.float32, np.int64)[seed % 3]
    sizes = dict(zip("bijk", [rng.integers(1, 4), *rng.choice([5, 13, 16, 35, 67, 130], 3)]))
    cases = [
        ["".join(rng.permutation(list(letters))) for letters in case]
        for case in [("ij", "jk", "ik"), ("bij", "bjk", "bik"), ("bij", "bik", "jk")]
    ]
    arrays = [rng.integers(-9, 9, [sizes[x] for x in part]) for case in cases for part in case[:2]]

    def products(*x):
        specs = ["{},{}->{}".format(*case) for case in cases]
        return [np.einsum(spec, x[2 * n] + 1, x[2 * n + 1]) ** 2 for n, spec in enumerate(specs)]

    arrays = [x.astype(dtype) for x in arrays]
    run = gs.jit(products, backend="native")
    run.cache_clear()
    for found, truth in zip(run(*arrays), products(*arrays)):
        np.testing.assert_array_equal(found, truth, strict=True)


def test_products_stencils_and_sums_at_every_named_size():
    def results(x, y, w):
        hidden, edged = np.tanh(x @ w), y.copy()
        edged[1:] += y[:-1] * 2
        products = hidden.T @ x, hidden @ w.T, x.T @ y, np.sum((x[:, :, None] - w) ** 2, axis=1)
        lines = np.cumsum(y, 0), np.cumsum(y, 1), y.T * 2, y[::-1, ::2] + 1, np.sum(y * y, 0)
        return [*products, *lines, edged, np.sum(np.exp(y)), np.sum(y[y > 0]), np.any(y > 2, 1)]

    inputs = gs.tensor("x", ("n", 19)), gs.tensor("y", ("n", "m")), gs.tensor("w", (19, 37))
    run = gs.function(list(inputs), results(*inputs), backend="native")
    rng = np.random.default_rng(0)
    for n, m in [(0, 3), (3, 0), (1, 1), (2, 9), (7, 33), (65, 8), (131, 70), (3001, 5)]:
        arrays = [rng.normal(size=shape) for shape in [(n, 19), (n, m), (19, 37)]]
        for found, truth in zip(run(*arrays), results(*arrays), strict=True):
            np.testing.assert_allclose(found, truth, 1e-10, 1e-10, strict=True)
