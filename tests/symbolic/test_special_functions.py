"""scipy.special: accuracy at hard points, the transformations, and SymPy's forms."""

import importlib.util
import pickle

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose
from scipy import special

import gradsmith as gs
from tests.symbolic.special_cases import CASES, faults

BACKENDS = ["numpy", pytest.param("native", marks=pytest.mark.native)]
P = np.array([1.7, 0.4])


def test_gradients_agree_with_mpmath_at_hard_points():
    """One call of each function. The others, and second derivatives, are in `tests/fuzz`."""
    last_of_each = {name.partition("-")[0]: name for name in CASES}.values()
    assert faults({name: CASES[name] for name in last_of_each}, 1) == []


def differences(f, x):
    steps = 1e-4 * np.eye(x.size)
    slopes = [8 * (f(x + h) - f(x - h)) - f(x + 2 * h) + f(x - 2 * h) for h in steps]
    return np.stack(slopes, -1) / 12e-4


def assorted(p):
    a, x = p
    total = 0.0
    for n in range(3):
        total += special.kve(a + n, x) * special.eval_legendre(n, x)
    return np.array(
        [
            total,
            special.betainc(a, 2.0, x) if x < 1 else special.yv(a, x),
            special.eval_genlaguerre(3, a, x) + special.zeta(a),
            special.voigt_profile(x, a, 0.3) + special.ellipj(a, x)[0],
        ]
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_jacobians_forward_mode_and_batches(backend):
    def everything(batch):
        forward = gs.jvp(assorted, (batch[0],), (np.ones(2),))[1]
        return gs.vmap(gs.jacobian(assorted))(batch), forward

    batch = np.array([P, [2.5, 0.9]])
    jacobians, forward = gs.jit(everything, backend=backend)(batch)
    expected = np.array([differences(assorted, p) for p in batch])
    assert_allclose(jacobians, expected, rtol=1e-8)
    assert_allclose(forward, expected[0].sum(axis=1), rtol=1e-8)


def test_a_saved_module_and_a_pickle_hold_the_kernels(tmp_path):
    def total(p):
        return np.sum(assorted(p)) + special.iv(-p[0], p[1]) + special.gammainc(*p)

    lowered = gs.grad(total).lower(P)
    lowered.save(tmp_path / "saved.py")
    assert "import gradsmith" not in (tmp_path / "saved.py").read_text()
    spec = importlib.util.spec_from_file_location("saved", tmp_path / "saved.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert_allclose(module.grad_total(P), differences(total, P), rtol=1e-8)

    a = gs.tensor("a")
    slope = gs.function([a], gs.gradients(special.kv(a, 0.8), [a])[0])
    assert_allclose(pickle.loads(pickle.dumps(slope))(1.5), 1.6413419363129373, rtol=1e-13)


def test_scipys_own_python_reaches_the_ops():
    kept = special.jacobi(3, 0.5, 1.5)

    def f(p):
        a, x = p
        polynomials = special.legendre(4)(x), special.hermite(3)(x), special.chebyt(5)(x), kept(x)
        return np.array([*polynomials, special.kvp(a, x), special.ivp(a, x, 2)])

    assert_allclose(gs.jacobian(f)(P), differences(f, P), rtol=1e-8)


def test_dtypes_and_broadcasting_are_scipys():
    def f(x, n):
        return [
            *(special.boxcox(x, 2), special.zeta(x + 1), special.zeta(3, x), *special.airye(x)),
            *(special.eval_legendre(n, x), special.eval_chebyu(2.0, x), special.expn(n, x)),
            *(special.spherical_jn(n, x), special.lambertw(x, n), special.stdtr(n + 1, x)),
            *(special.lpmv(1, n, x), special.eval_legendre(n, 1j * x), *special.sici(1j * x)),
        ]

    x, n = np.array([0.3, 0.9], np.float32), np.arange(3)[:, None]
    for found, expected in zip(gs.jit(f)(x, n), f(x, n), strict=True):
        assert_allclose(found, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda v: special.eval_legendre(v, 0.3), "degree"),
        (lambda v: special.lpmv(1, v, 0.3), "degree"),
        (lambda v: special.jv(v, 1j).real, "only on real"),
        (lambda a: special.hyp2f1(a, 1.5, 4.0, 0.3), "last argument"),
    ],
)
def test_missing_gradients_are_errors(f, message):
    with pytest.raises(gs.MissingGradientError, match=message):
        gs.grad(f)(2.0)


def test_ends_of_the_domain_and_points_outside():
    ends = np.array([0.0, np.inf, -1.0, np.nan])

    def slopes(a):
        return [
            gs.jvp(lambda a, f=f: f(a, ends), (a,), (1.0,))[1]
            for f in (special.gammainc, lambda a, x: special.betainc(a, 2.0, np.minimum(x, 1)))
        ]

    assert_allclose(gs.jit(slopes)(1.5), [[0, 0, np.nan, np.nan]] * 2)


def test_sympys_forms():
    a, x = sp.symbols("a x")
    of_x = "Si Ci Shi Chi Ei li fresnels fresnelc airyai airybiprime LambertW elliptic_k elliptic_e"
    of_degree = "legendre chebyshevt chebyshevu laguerre hermite hermite_prob jn yn"
    forms = [
        *[getattr(sp, name)(x) for name in of_x.split()],
        *[getattr(sp, name)(3, x, evaluate=False) for name in of_degree.split()],
        *[f(4, a, x, evaluate=False) for f in (sp.gegenbauer, sp.assoc_laguerre)],
        *(sp.jacobi(3, a, 2, x, evaluate=False), sp.assoc_legendre(3, 2, x, evaluate=False)),
        *(sp.expint(1, x), sp.expint(3, x), sp.LambertW(-x / 2, -1), sp.zeta(a), sp.zeta(a, x)),
        *(sp.elliptic_f(a, x), sp.elliptic_e(a, x), sp.elliptic_pi(x / 2, a, x)),
        *(sp.betainc(a, 2, x / 2, x), sp.hyper([1, 2], [3.5], x), sp.rf(x, a)),
    ]
    values = lambda p: np.array([float(f.evalf(subs={a: p[0], x: p[1]})) for f in forms])
    function = gs.lambdify((a, x), sp.Matrix(forms))
    direction = np.array([1.0, 0.5])
    value, slope = gs.jvp(lambda p: function(*p)[:, 0], (P,), (direction,))
    assert_allclose(value, values(P), rtol=1e-12)
    expected = (values(P + 1e-6 * direction) - values(P - 1e-6 * direction)) / 2e-6
    assert_allclose(slope, expected, rtol=1e-7)
    with pytest.raises(gs.TraceError, match="integer"):
        gs.lambdify((a, x), sp.expint(a, x))(1.5, 0.4)


def test_to_sympy_writes_functions_and_their_derivatives():
    a, x = gs.tensor("a"), gs.tensor("x")
    symbols = sp.symbols("a x")
    assert gs.to_sympy(special.airy(x)[1]) == sp.airyaiprime(symbols[1])
    assert gs.to_sympy(special.ellipkinc(a, x)) == sp.elliptic_f(*symbols)
    slope = gs.to_sympy(gs.gradients(special.betainc(a, 3.0, x), [a])[0])
    found = slope.subs(dict(zip(symbols, (2.0, 0.4)))).evalf()
    assert_allclose(float(found), -0.24086937608755657, rtol=1e-12)
    others = lambda a, x: special.gammaincinv(a, x) + special.ellipj(a, x)[0] + special.boxcox(a, x)
    read_back = gs.lambdify(symbols, [slope, gs.to_sympy(others(a, x))])
    assert_allclose(read_back(2.0, 0.4), [float(found), others(2.0, 0.4)], rtol=1e-12)
