"""from_sympy, to_sympy and lambdify against SymPy's own evaluation."""

import pickle

import numpy as np
import pytest
import sympy as sp
from sympy.physics import mechanics
from sympy.physics.mechanics.models import n_link_pendulum_on_cart

import gradsmith as gs
from gradsmith.symbolic.sympy_bridge.function_table import ON_NUMBERS

RNG = np.random.default_rng(0)
x, y, z = sp.symbols("x y z")
A, B, v = sp.MatrixSymbol("A", 2, 2), sp.MatrixSymbol("B", 2, 2), sp.MatrixSymbol("v", 2, 1)


def exact(expression, values):
    return np.array(sp.Matrix(expression).xreplace(values).evalf(30), float)


def test_every_function_of_one_number():
    found = [getattr(sp, name, None) for name in ON_NUMBERS]
    functions = [
        f for f in found if isinstance(f, type(sp.sin)) and issubclass(f, sp.Expr) and 1 in f.nargs
    ]
    above_one = (sp.acosh, sp.acoth, sp.asec, sp.acsc)
    entries = sp.Matrix(
        [f(x + 1 if f in above_one else x) for f in functions if f is not sp.erfcinv]
    )
    assert len(entries) > 40
    np.testing.assert_allclose(gs.lambdify(x, entries)(0.3), exact(entries, {x: 0.3}), rtol=1e-12)


def test_values_and_derivatives():
    entries = sp.Matrix([
        x**y / (z * sp.sqrt(x)) - 3 / y**2, sp.Rational(2, 3) * x ** sp.Rational(-3, 2) + sp.pi,
        sp.atan2(x, y) * sp.Max(x, y, z), sp.log(x, 3) + 2**z, sp.besselj(1, x) * sp.beta(y, z),
        sp.Piecewise((sp.sqrt(-x), (x < 0) & (y > 0)), (x * z, sp.Ne(x, y)), (0, True)),
        sp.Sum(x**sp.Symbol("k"), (sp.Symbol("k"), 0, 3)), sp.Derivative(x**3 * y, x), sp.E,
    ])  # fmt: skip
    point = {x: 0.7, y: 1.3, z: 2.1}
    f = gs.lambdify([[x, y, z]], list(entries), modules="numpy", cse=True)
    values = np.array(list(point.values()))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(f(values), exact(entries.doit(), point)[:, 0], rtol=1e-12)
        expected = exact(entries.doit().jacobian([x, y, z]), point)
        np.testing.assert_allclose(gs.jacobian(f)(values), expected, rtol=1e-12)


def test_batch_axes_come_last_and_constants_broadcast():
    states = RNG.normal(size=(2, 5))
    matrix, (constant, plain) = gs.lambdify([(x, y), z], [sp.Matrix([[x * y, 1], [0, z]]), (2, y)])(
        states, 3.0
    )
    ones = np.ones(5)
    np.testing.assert_allclose(matrix, [[states.prod(0), ones], [0 * ones, 3 * ones]], strict=True)
    np.testing.assert_array_equal(constant, 2 * ones, strict=True)
    np.testing.assert_array_equal(plain, states[1])


def test_dtypes():
    assert gs.lambdify(x, sp.Matrix([sp.sqrt(2) * x, 1]))(np.ones(2, "f4")).dtype == "f4"
    np.testing.assert_allclose(gs.lambdify(x, x**-2 + x / 2)(np.array([1, 2])), [1.5, 1.25])
    assert gs.lambdify([x, y], x**y)(2, -1) == 0.5
    assert gs.lambdify(x, sp.exp(sp.I * x))(np.pi / 2) == pytest.approx(1j)
    assert np.isnan(gs.lambdify(x, sp.Piecewise((x, x > 0)))(-1.0))


def test_names_never_change_the_meaning():
    symbols = [*map(sp.Symbol, ["e", "lambda", "np", "x_{1}", "x_1", "pi", "sin"])]
    symbols += [sp.Dummy("e"), sp.Symbol("e", positive=True)]
    expression = sum(sp.sin(s) * (i + sp.E + sp.pi) for i, s in enumerate(symbols))
    values = RNG.uniform(size=len(symbols))
    expected = np.sin(values) @ (np.arange(len(values)) + np.e + np.pi)
    assert gs.lambdify(symbols, expression)(*values) == pytest.approx(expected)
    assert gs.lambdify([x, y], x - y)(y=1.0, x=5.0) == 4


def test_matrix_expressions():
    expressions = [
        x * A.T * B.inv() * v + 2 * v,
        A**2 - sp.Identity(2) + sp.hadamard_product(A, B) * sp.Trace(A),
        sp.Matrix([sp.Determinant(B) * A[0, 1] + (v.T * v)[0, 0]]),
        sp.BlockMatrix([[A, v], [v.T, sp.ZeroMatrix(1, 1)]])[1:, :2],
        A * sp.Matrix([x, 1]) + v.applyfunc(sp.sin),
    ]
    a, b, w = RNG.normal(size=(2, 2, 3)), RNG.normal(size=(2, 2)), RNG.normal(size=2)
    found = gs.lambdify([A, B, v, x], expressions)(a, b, w, 0.5)
    for k in range(3):
        values = {A: sp.Matrix(a[..., k]), B: sp.Matrix(b), v: sp.Matrix(w)}
        values = {s: sp.ImmutableMatrix(m) for s, m in values.items()} | {x: sp.Float(0.5)}
        for result, expression in zip(found, expressions):
            expected = exact(expression.xreplace(values).doit(), {})
            np.testing.assert_allclose(result[..., k], expected, atol=1e-12)


def test_matrices_of_symbolic_size():
    n = sp.Symbol("n", integer=True)
    m = sp.MatrixSymbol("m", n, n)
    t = gs.tensor("m", ("n", "n"))
    f = gs.function([t], gs.from_sympy(m * m.T + sp.Identity(n), {m: t}))
    for a in (RNG.normal(size=(2, 2)), RNG.normal(size=(3, 3))):
        np.testing.assert_allclose(f(a), a @ a.T + np.eye(len(a)))


def test_dynamic_symbols_indexed_symbols_and_supplied_functions():
    q, f, data = mechanics.dynamicsymbols("q"), sp.Function("f"), sp.IndexedBase("data")
    expression = f(q) * q.diff() ** 2 + data[1]
    function = gs.lambdify([q, q.diff(), data], expression, [{"f": np.tanh}, "numpy"])
    assert function(0.5, 3.0, np.arange(3.0)) == pytest.approx(9 * np.tanh(0.5) + 1)
    assert gs.grad(function, 1)(0.5, 3.0, np.arange(3.0)) == pytest.approx(6 * np.tanh(0.5))


def test_a_large_model_runs_as_a_few_array_ops():
    model = n_link_pendulum_on_cart(6)
    forcing, state = model.forcing_full, [*model.q, *model.u]
    others = [*mechanics.find_dynamicsymbols(forcing, state)]
    others += sorted(forcing.free_symbols - {mechanics.dynamicsymbols._t}, key=str)
    values = RNG.uniform(size=len(state)), RNG.uniform(size=len(others))
    f = gs.lambdify([state, others], forcing)
    reference = sp.lambdify([state, others], forcing, cse=True)
    np.testing.assert_allclose(f(*values), reference(*values), atol=1e-12)
    steps = 1e-30j * np.eye(len(state))
    expected = np.stack([reference(values[0] + step, values[1]).imag for step in steps], -1) / 1e-30
    np.testing.assert_allclose(gs.jacobian(f)(*values), expected, atol=1e-12)
    assert sum(f.lower(*values).graph.op_counts().values()) < 150
    flat = gs.lambdify([*state, *others], list(forcing))
    np.testing.assert_allclose(flat(*values[0], *values[1]), reference(*values)[:, 0], atol=1e-12)


def test_deep_expressions_with_shared_parts():
    expression, value = x, 0.3
    for _ in range(600):  # as a tree it would have 2**600 leaves
        parts = sp.sin(expression, evaluate=False), sp.cos(expression, evaluate=False)
        expression, value = sp.Add(*parts, evaluate=False), np.sin(value) + np.cos(value)
        hash(expression), expression.is_commutative
    t = gs.tensor("x")
    again = gs.to_sympy(gs.from_sympy(expression, {x: t}))
    assert gs.lambdify(x, again, optimize="none")(0.3) == pytest.approx(value)


def test_lambdified_functions_pickle_and_do_not_share_compilations():
    assert [gs.lambdify(x, x + k)(1.0) for k in (1, 2)] == [2, 3]
    assert pickle.loads(pickle.dumps(gs.lambdify(x, sp.sec(x) ** 3)))(0.0) == 1


def test_to_sympy_of_scalars():
    positive = sp.Symbol("p", positive=True)
    expression = sp.exp(-(x**2) / 2) * sp.log(positive) + sp.pi * x / 3
    t, p = gs.tensor("x"), gs.tensor("p")
    tensor = gs.from_sympy(expression, {x: t, positive: p})
    found = gs.to_sympy([tensor, *gs.gradients(tensor, [t])])
    for result, expected in zip(found, [expression, expression.diff(x)]):
        assert sp.simplify(result - expected) == 0
    assert gs.to_sympy(gs.nn.silu(t)).equals(x / (1 + sp.exp(-x)))
    chosen = gs.to_sympy(gs.cond(t > 1, lambda: t * t, lambda: np.where(t < 0, 0.0, t)))
    assert [chosen.subs(x, k) for k in (-1, 1, 3)] == [0, 1, 9]


def test_to_sympy_of_arrays():
    a, b, w = gs.tensor("A", (2, 2)), gs.tensor("B", (2, 2)), gs.tensor("v", (2,))
    assert gs.to_sympy(2 * a.T @ np.linalg.solve(b, w) - w) == 2 * A.T * B.inv() * v - v
    assert gs.to_sympy(np.trace(a @ b)) == sp.Trace(A * B)
    (slope,) = gs.gradients(np.sum(np.sin(a @ w)) + w[1] ** 2, [w])
    total = sum(sp.sin(entry) for entry in (A * v).as_explicit()) + v[1, 0] ** 2
    assert (gs.to_sympy(slope) - sp.Matrix([total.diff(v[i, 0]) for i in (0, 1)])).is_zero_matrix
    powers = v.as_explicit().applyfunc(sp.exp)
    assert gs.to_sympy(gs.nn.softmax(w)) == powers / sum(powers)
    assert gs.to_sympy(gs.nn.logsumexp(w)) == sp.log(sum(powers))


def test_to_sympy_with_named_sizes():
    data, w = gs.tensor("X", ("n", 2)), gs.tensor("v", (2,))
    found = gs.to_sympy(np.sum(np.exp(data @ w) * data.sum(1)))
    (matrix,) = [symbol for symbol in found.atoms(sp.MatrixSymbol) if symbol.name == "X"]
    a, b = RNG.normal(size=(3, 2)), RNG.normal(size=2)
    values = {matrix: sp.ImmutableMatrix(a), v: sp.ImmutableMatrix(b), matrix.rows: sp.Integer(3)}
    assert float(found.xreplace(values).doit()) == pytest.approx(np.exp(a @ b) @ a.sum(1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gs.lambdify(x, x + y), gs.TraceError, "uses y"),
        (lambda: gs.lambdify([x, x], x), gs.TraceError, "twice"),
        (lambda: gs.lambdify(x, sp.mathieus(1, 2, x)), gs.TraceError, "mathieus"),
        (lambda: gs.lambdify(x, x, "mpmath"), gs.TraceError, "mpmath"),
        (lambda: gs.lambdify({x, y}, x), TypeError, "order"),
        (lambda: gs.lambdify([[x, y]], x)(np.ones(3)), gs.ShapeError, "2 values"),
        (lambda: gs.lambdify(A, A**sp.S.Half)(np.ones(A.shape)), gs.TraceError, "whole exponent"),
        (lambda: gs.lambdify([A], A)(np.ones((3, 3))), gs.ShapeError, "matrix A"),
        (lambda: gs.to_sympy(gs.tensor("x") + gs.tensor("x")), gs.TraceError, "two inputs"),
        (lambda: gs.to_sympy(np.sort(gs.tensor("x", (2,)))), gs.TraceError, "cannot express"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "expression",
    [sp.loggamma(x).diff(x, 2), sp.erfi(x), sp.binomial(x, 3), (-1) ** sp.Rational(1, 3) * x],
)
def test_less_usual_functions(expression):
    assert gs.lambdify(x, expression)(1.3) == pytest.approx(
        complex(expression.subs(x, 1.3).evalf())
    )


def test_a_sum_of_truth_values_is_a_disjunction():
    t = gs.tensor("x")
    assert gs.to_sympy((t > 1) + (t < -1)) == (x > 1) | (x < -1)


def test_python_ints_do_not_wrap():
    f = gs.lambdify((x, y), x * y**3 + 10**12 * y)
    for n in (1, 2, 3, 4, 299792458):
        assert f(1.0, n) == pytest.approx(n**3 + 10**12 * n)
        assert gs.grad(f)(1.0, n) == pytest.approx(n**3)


def test_a_convolution_is_written_as_its_sums_of_products():
    a, b = sp.symbols("a b")
    x = np.stack([gs.tensor("a", ()), gs.tensor("b", ())])
    assert list(gs.to_sympy(np.convolve(x, x))) == [a**2, 2 * a * b, b**2]
