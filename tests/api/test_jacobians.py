"""jvp, jacobian, hessian and hvp against complex steps and SciPy's formulas."""

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import scipy.special

import gradsmith as gs

RNG = np.random.default_rng(0)


def complex_step(f, x):
    steps = 1e-30j * np.eye(x.size).reshape(x.size, *x.shape)
    columns = np.stack([np.imag(f(x + step)) / 1e-30 for step in steps], -1)
    return columns.reshape(columns.shape[:-1] + x.shape)


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def tall(x):
    return np.outer(np.sin(x), np.arange(4.0) + x[0, 1]) / x.sum()


def wide(x):
    return np.exp(x @ x.T)[0] + np.linalg.solve(x[:, :2] + 3 * np.eye(2), x[:, 2])


def stepped(x):
    def step(state, row):
        turned = gs.cond(row[0].real > 0.5, lambda: state * row, lambda: np.sin(state))
        return turned + x[0], state @ row

    return gs.scan(step, x[1], np.concatenate([x, x * x, 1 - x, x / 2]))[1]


@pytest.mark.parametrize("f", [tall, wide, stepped])
def test_dense_sparse_and_directional_derivatives_agree_with_complex_steps(f):
    x, v = RNG.uniform(size=(2, 2, 3))
    expected = complex_step(f, x)
    np.testing.assert_allclose(gs.jacobian(f)(x), expected, atol=1e-12, strict=True)
    sparse = gs.jacobian(f, sparse=True)(x)
    np.testing.assert_allclose(sparse.toarray(), expected.reshape(-1, 6), atol=1e-12)
    value, tangent = gs.jvp(f, (x,), (v,))
    np.testing.assert_allclose(value, f(x))
    np.testing.assert_allclose(tangent, np.tensordot(expected, v, 2), atol=1e-12)


def test_nested_outputs_and_inputs():
    def f(params, scale):
        return {"pair": [params["w"][0] * scale, 2], "sum": params["w"].sum(), "name": "f"}

    found = gs.jacobian(f, (0, 1))({"w": np.array([2, 3], "f4"), "count": 1}, 5.0)
    assert found["name"] is None and found["pair"][0]["count"] is None
    expected = np.array([[5, 0], [0, 0]], "f4")
    np.testing.assert_array_equal(found["pair"][0]["w"], expected, strict=True)
    np.testing.assert_array_equal(found["pair"][1], [2.0, 0.0], strict=True)
    np.testing.assert_array_equal(found["sum"][0]["w"], [1, 1])
    (xx, xy), (yx, yy) = gs.hessian(lambda x, y: (x @ x) * y**2, (0, 1))(np.array([1.0, 2]), 3.0)
    np.testing.assert_allclose([*xx.ravel(), *xy, *yx, yy], [18, 0, 0, 18, 12, 24, 12, 24, 10])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("repeats", [1, 2], ids=["reverse", "forward"])
def test_an_infinite_or_undefined_slope_stays_in_its_own_entry(repeats, sparse):
    with np.errstate(all="ignore"):
        f = lambda x: np.concatenate([np.sqrt(x)] * repeats)
        found = gs.jacobian(f, sparse=sparse)(np.array([0.0, -1.0, 4.0]))
    expected = np.tile(np.diag([np.inf, np.nan, 0.25]), (repeats, 1))
    np.testing.assert_array_equal(found.toarray() if sparse else found, expected)


def test_forward_mode_discards_what_reverse_mode_does():
    def f(x):
        return np.where(x > 0, np.sqrt(x), 0.0) + np.sqrt(np.maximum(x * x - 9, 0.0))

    with np.errstate(all="ignore"):
        tangent = gs.jvp(f, (np.array([-1.0, 1.0, 5.0]),), (np.ones(3),))[1]
    np.testing.assert_allclose(tangent, [0, 0.5, 1.25 + 0.5 / np.sqrt(5)])


def newton_root(a):
    return gs.while_loop(lambda r: abs(r * r - a) > 1e-14, lambda r: (r + a / r) / 2, a)


def test_forward_mode_through_a_loop_runs_no_backward_pass():
    slope = lambda a: gs.jvp(newton_root, (a,), (1.0,))[1]
    assert slope(4.0) == pytest.approx(0.25)
    assert gs.jvp(slope, (4.0,), (1.0,))[1] == pytest.approx(-1 / 32)
    assert gs.grad(slope)(4.0) == pytest.approx(-1 / 32)
    counts = gs.jit(slope).lower(4.0).graph.op_counts()
    assert counts.get("scan", 0) + counts["while_loop"] <= 2


@pytest.mark.parametrize(
    "change",
    [lambda g: np.clip(g, -1, 1), np.sign, lambda g: g + 1, np.ones_like, lambda g: g * g],
    ids=["clip", "sign", "shift", "constant", "square"],
)
def test_forward_mode_refuses_a_backward_that_is_not_linear(change):
    op = gs.custom_vjp(lambda x: x * 1.0, lambda g, out, x: (change(g),))
    with pytest.raises(gs.MissingGradientError, match="linear in g"):
        gs.jvp(op, (np.ones(2),), (np.ones(2),))
    twice = lambda x: np.concatenate([op(x), op(x)])[:3]
    rows = [change(seed[:2] + np.append(seed[2], 0)) for seed in np.eye(3)]
    np.testing.assert_array_equal(gs.jacobian(twice)(np.ones(2)), rows)


def test_forward_mode_follows_a_linear_custom_backward():
    op = gs.custom_vjp(np.round, lambda g, out, x: (np.where(x > 0, 3 * g[::-1], 0.0) - g,))
    x, v = np.array([1.2, -0.3]), np.array([1.0, 10.0])
    np.testing.assert_allclose(gs.jvp(op, (x,), (v,))[1], [-1, -7])
    np.testing.assert_allclose(gs.jacobian(op, sparse=True)(x).toarray(), [[-1, 0], [3, -1]])


def test_a_custom_backward_beside_a_function_with_a_partial_rule():
    same = gs.custom_vjp(lambda x: x * 1.0, lambda g, out, x: (g,))
    slope = gs.jvp(lambda x: scipy.special.i0e(same(x)), (1.0,), (1.0,))[1]
    assert slope == pytest.approx(scipy.special.i1e(1) - scipy.special.i0e(1))


def test_complex_values():
    x, z = np.array([0.5, 1.0]), np.array([1 + 2j, 3j])
    np.testing.assert_allclose(
        gs.jacobian(lambda x: np.exp(1j * x))(x), np.diag(1j * np.exp(1j * x))
    )
    np.testing.assert_allclose(gs.jacobian(lambda z: abs(z) ** 2)(z), np.diag(2 * z))
    tangent = gs.jvp(lambda z: z * z + z.conj(), (z,), (z + 1,))[1]
    np.testing.assert_allclose(tangent, 2 * z * (z + 1) + (z + 1).conj())
    with pytest.raises(gs.TraceError, match="no single Jacobian"):
        gs.jacobian(lambda z: z * z)(z)


def test_second_derivatives_and_nesting():
    x, v = RNG.normal(size=(2, 5))
    expected = scipy.optimize.rosen_hess(x)
    np.testing.assert_allclose(gs.hessian(rosenbrock)(x), expected)
    np.testing.assert_allclose(gs.hvp(rosenbrock)(x, v), expected @ v)
    np.testing.assert_allclose(gs.jvp(gs.grad(rosenbrock), (x,), (v,))[1], expected @ v)
    np.testing.assert_allclose(gs.vmap(gs.hessian(rosenbrock))(np.stack([v, x]))[1], expected)
    third = gs.grad(lambda x: np.trace(gs.hessian(rosenbrock)(x)))(x)
    np.testing.assert_allclose(third, np.append(2400 * x[:-1], 0) - np.append(0, np.full(4, 400)))
    assert gs.jvp(lambda x: x * gs.jvp(lambda y: x + y, (x,), (1.0,))[1], (1.0,), (1.0,))[1] == 1


def test_sizes_that_depend_on_data_and_get_rewritten():
    x = np.array([1.0, -2.0, 3.0])
    large = lambda x: x[np.log(1 + np.exp(x)) > 1] ** 2
    np.testing.assert_allclose(gs.jvp(large, (x,), (x,))[1], [2, 18])
    np.testing.assert_allclose(gs.jacobian(large)(x), [[2, 0, 0], [0, 0, 6]])
    inner = gs.jit(lambda x: gs.jacobian(np.square)(large(x)))
    np.testing.assert_allclose(inner(x), np.diag([2, 18]))
    np.testing.assert_allclose(gs.jacobian(lambda step: np.arange(0, 2, step))(0.7), [0, 1, 2])


def test_named_sizes_and_empty_arrays():
    x = gs.tensor("x", ("n",))
    f = gs.function([x], gs.jacobian(lambda x: x * x.sum())(x))
    for values in (np.zeros(0), np.ones(1), np.arange(3.0)):
        np.testing.assert_allclose(f(values), values[:, None] + values.sum() * np.eye(len(values)))
    assert gs.jacobian(np.sin)(np.zeros(0)).shape == (0, 0)
    assert gs.jacobian(lambda x: x[:0], sparse=True)(np.ones(2)).shape == (0, 2)


@pytest.mark.parametrize(
    ("primals", "tangents", "error", "message"),
    [
        (np.ones(2), np.ones(2), TypeError, "tuples"),
        ((1.0,), (1.0, 2.0), TypeError, "as many"),
        ((np.ones(2),), (np.ones(3),), gs.ShapeError, "shape"),
        (({"a": 1.0},), ({"b": 1.0},), TypeError, "structure"),
        ((1,), (1.0,), TypeError, "float"),
    ],
)
def test_bad_tangents(primals, tangents, error, message):
    with pytest.raises(error, match=message):
        gs.jvp(lambda x: x, primals, tangents)


def test_scipy_takes_the_results():
    start, slope = np.array([-1.2, 1.0, 0.5]), gs.grad(rosenbrock)
    for method, second in [
        ("trust-exact", {"hess": gs.hessian(rosenbrock)}),
        ("trust-constr", {"hess": gs.hessian(rosenbrock, sparse=True)}),
        ("trust-constr", {"hessp": gs.hvp(rosenbrock)}),
    ]:
        found = scipy.optimize.minimize(rosenbrock, start, jac=slope, method=method, **second)
        np.testing.assert_allclose(found.x, 1, atol=1e-4)

    t = np.linspace(0, 1, 20)
    residuals = lambda b, y: b[0] * np.exp(-b[1] * t) - y
    fit = scipy.optimize.least_squares(
        residuals, [1, 1], gs.jacobian(residuals), args=(2 * np.exp(-3 * t),)
    )
    np.testing.assert_allclose(fit.x, [2, 3])

    stiff = lambda t, y: [-1000 * y[0] + y[1], -y[1]]
    for sparse in (False, True):
        jac = gs.jacobian(stiff, 1, sparse=sparse)
        end = scipy.integrate.solve_ivp(stiff, (0, 1), [1, 1], "Radau", jac=jac, rtol=1e-8).y[:, -1]
        np.testing.assert_allclose(end, np.exp(-1) * np.array([1 / 999, 1]), rtol=1e-5)


def test_the_hessian_of_a_scalar_recursion_in_a_buffer():
    def likelihood(p, r):
        h = np.ones_like(r)
        for t in range(1, len(r)):
            h[t] = p[0] + p[1] * r[t - 1] ** 2 + p[2] * h[t - 1]
        return np.sum(np.log(h) + r**2 / h)

    p, r = np.array([0.1, 0.2, 0.7]), np.sin(np.arange(40.0))
    steps = 1e-4 * np.eye(3)
    expected = [
        [
            sum(a * b * likelihood(p + a * u + b * v, r) for a in (1, -1) for b in (1, -1))
            for v in steps
        ]
        for u in steps
    ]
    np.testing.assert_allclose(gs.hessian(likelihood)(p, r), np.array(expected) / 4e-8, rtol=1e-4)
