"""What a gradient means: stops, missing rules, orders, identity and writes."""

import math

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import gradsmith as gs
from gradsmith.rewrite.session import Session

V = np.array([0.5, -1.5, 2.0])


def test_a_result_is_stopped_exactly_when_all_its_operands_are():
    x, frozen = gs.tensor("x", 3), gs.tensor("frozen", 3, stop_gradient=True)
    assert not (x * frozen).stop_gradient
    assert (frozen * frozen + 1).stop_gradient
    assert np.sin(gs.stop_gradient(x)).stop_gradient
    assert all(y.stop_gradient for y in (np.argmax(x), x > 0, x.astype(int), np.zeros_like(x)))
    assert gs.tensor("i", dtype=int).stop_gradient
    with pytest.raises(AttributeError):
        x.stop_gradient = True


def test_stopping_an_intermediate_cuts_that_path_alone():
    assert gs.grad(lambda x: gs.stop_gradient(x * x) * x + x)(3.0) == 10


def test_no_grad_set_is_a_stop_for_one_call():
    x = gs.tensor("x")
    square = x * x
    y = square * x
    cut, whole = gs.gradients(y, [x], no_grad_set={square}), gs.gradients(y, [x])
    assert gs.function([x], cut + whole)(2.0) == [4, 12]
    assert gs.gradients(y, [x], no_grad_set=[x]) == [None]


def test_no_backward_code_is_built_for_what_is_stopped():
    x, frozen = gs.tensor("x"), gs.tensor("frozen", stop_gradient=True)
    dx, dfrozen = gs.gradients(x * np.sin(frozen), [x, frozen])
    assert dfrozen is None
    assert "cos" not in gs.graph(dx).op_counts()
    assert "cos" in gs.graph(gs.gradients(np.sin(x), [x])).op_counts()


def test_targets_add_up_and_take_seeds():
    x = gs.tensor("x", 3)
    y = x * x
    twice, seeded = gs.gradients([y, y], [x]), gs.gradients([y, x], [x], [V, None])
    found = gs.function([x], twice + seeded + gs.gradients(y, [x], [V]))(V)
    assert_allclose(found, [4 * V, 2 * V * V + 1, 2 * V * V])


def test_what_has_no_gradient_is_pruned_in_silence():
    rank = gs.define_op("rank", np.floor, differentiable=False)
    f = lambda x: np.sum(x * rank(x) + np.zeros_like(x)) + np.argmax(x)
    assert_array_equal(gs.grad(f)(V), np.floor(V))


def test_a_gradient_not_written_raises_at_the_order_that_needs_it():
    airy = gs.define_op("slope", np.cos)
    wave = gs.define_op("wave", np.sin)
    gs.vjp_rule(wave)(lambda g, out, x: g * airy(x))
    assert gs.grad(wave)(1.0) == pytest.approx(math.cos(1))
    with pytest.raises(gs.MissingGradientError, match="slope"):
        gs.grad(gs.grad(wave))(1.0)
    x = gs.tensor("x")
    with pytest.raises(gs.MissingGradientError, match="slope"):
        gs.gradients(airy(x), [x])


def test_a_gradient_not_written_is_harmless_off_the_path_or_behind_a_stop():
    opaque = gs.define_op("opaque", np.cos)
    assert gs.grad(lambda x, y: x * opaque(y))(1.0, 0.0) == 1
    assert gs.grad(lambda x: x * gs.stop_gradient(opaque(x)))(0.0) == 1


def test_the_order_has_no_limit():
    f = lambda x: np.exp(2 * x) + np.sin(x)
    for _ in range(6):
        f = gs.grad(f)
    assert f(0.3) == pytest.approx(64 * math.exp(0.6) - math.sin(0.3))


def test_a_cast_gives_back_the_operands_dtype_and_sign_gives_zero():
    found = gs.grad(lambda x: np.sum(x.astype(np.float64) ** 2 + np.sign(x)))(V.astype("f4"))
    assert found.dtype == np.float32
    assert_array_equal(found, 2 * V)


def test_equal_is_not_identical():
    assert gs.grad(lambda x: x * gs.grad(lambda y: x + y)(x))(1.0) == 1
    assert gs.grad(lambda x, y: x * y * y, (0, 1))(2.0, 2.0) == (4, 8)
    x = gs.tensor("x")
    a, b = x * 2, x * 2
    assert gs.function([x], gs.gradients(a + 3 * b, [a, b, x]))(1.0) == [1, 3, 8]


def test_a_function_applied_to_tensors_shares_no_identity_with_its_graph():
    x = gs.tensor("x")
    hidden = x * 2
    assert gs.gradients(gs.function([x], hidden * 3)(x), [hidden]) == [None]


@pytest.mark.parametrize(
    ("rule", "f"),
    [
        ("sin_vjp", lambda x: np.sin(x)),
        ("sin_vjp", lambda x: gs.cond(x > 0, lambda: np.sin(x), lambda: x)),
        ("cond_vjp", lambda x: gs.cond(x > 0, lambda: x * x, lambda: x)),
        ("assign_out__vjp", lambda x: gs.assign_out_(x, np.stack([x, x])[:1] * 2).sum()),
    ],
)
def test_a_gradient_fails_without_its_rule_in_egglog(rule, f):
    assert rule in {rule.name for rule in gs.rules()}
    with Session(without=frozenset({rule})), pytest.raises(gs.MissingGradientError):
        gs.grad(f)(1.0)
    assert gs.grad(f).lower(1.0).rules_fired[rule] >= 1


@pytest.mark.parametrize(
    ("f", "argument", "error", "words"),
    [
        (lambda x: np.linalg.qr(np.diag(x), "raw")[0].sum(), V, gs.TraceError, "qr.*define_op"),
        (lambda x: x * x, 3, TypeError, "pass a float"),
        (lambda x: x.sum(), np.arange(3), TypeError, "pass a float"),
        (lambda x: x * x, V, gs.ShapeError, r"scalar.*\(3,\)"),
        (lambda x: (x, x), 1.0, TypeError, "has_aux"),
        (lambda x: None, 1.0, TypeError, "NoneType"),
        (lambda x: x * 1j, 1.0, TypeError, "real output"),
        (lambda x: (x + x[:2]).sum(), V, gs.ShapeError, r"\(3,\) \(2,\).*test_semantics.py:\d+"),
    ],
)
def test_bad_input_gets_a_clear_error(f, argument, error, words):
    with pytest.raises(error, match=words):
        gs.grad(f)(argument)


def test_a_symbolic_tensor_has_no_value():
    x = gs.tensor("x")
    for use in (float, bool):
        with pytest.raises(gs.TraceError):
            use(x)


def test_a_traced_value_cannot_outlive_its_trace():
    kept = []
    op = gs.define_op(
        "leak", np.sin, elementwise=False, infer=lambda x: kept.append(x) or ((), float)
    )
    gs.jit(op)(1.0)
    with pytest.raises(gs.TraceError, match="after its trace ended"):
        kept[0] + 1


def overwrite(x, y, t):
    gs.assign_out_(x, t)
    return 3 * t


def read_then_overwrite(x, y, t):
    u = t**2
    gs.assign_out_(x, t)
    return 3 * t + u


def overwrite_twice(x, y, t):
    gs.assign_out_(x, t)
    gs.assign_out_(y, t)
    return 3 * t


def written_if(test, value):
    def program(x, y, t):
        def write():
            gs.assign_out_(value(x, t), t)

        gs.cond(test(x, y), write, lambda: None)
        return 3 * t

    return program


def three_iterations(x, y, t):
    return gs.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * x), (0, 1.0))[1]


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (overwrite, [6, 3, 0]),
        (read_then_overwrite, [31, 3, 10]),
        (overwrite_twice, [15, 0, 3]),
        (written_if(np.less, lambda x, t: x**2), [12, 12, 0]),
        (written_if(np.greater, lambda x, t: x**2), [15, 0, 3]),
        (written_if(np.less, lambda x, t: 2 * t), [30, 0, 6]),
        (three_iterations, [8, 12, 0]),
    ],
)
def test_writes_in_symbolic_graphs(program, expected):
    x, y = gs.tensor("x"), gs.tensor("y")
    z = program(x, y, 1 * y)
    found = gs.function([x, y], [z, *gs.gradients(z, [x, y])])(2.0, 5.0)
    assert [0 if value is None else value for value in found] == expected
    assert program(2.0, 5.0, np.array(5.0)) == expected[0]


def test_an_input_that_was_written_stands_for_the_value_passed_in():
    x = gs.tensor("x", 3)
    gs.assign_out_(x * x, x)
    given = V.copy()
    value, gradient = gs.function([x], [x, *gs.gradients(x.sum(), [x])])(given)
    assert_allclose([value, gradient, given], [V * V, 2 * V, V])


def test_one_compilation_serves_every_named_size():
    x, w = gs.tensor("x", ("n", 3)), gs.tensor("w", (3,))
    y = np.sum(gs.nn.silu(x @ w))
    f = gs.function([x, w], [y, *gs.gradients(y, [w])])
    for n in (0, 1, 5):
        rows = np.linspace(-1, 1, 3 * n).reshape(n, 3)
        z = rows @ V
        s = scipy.special.expit(z)
        value, gradient = f(rows, w=V)
        assert_allclose([value, *gradient], [z @ s, *(s + z * s * (1 - s)) @ rows])
    assert f.cache_info().misses == 1
    rows = np.ones((2, 3))
    assert_allclose(gs.grad(lambda w: f(rows, w)[0])(V), f(rows, V)[1])
    for wrong in (np.ones((2, 4)), np.ones(3)):
        with pytest.raises(gs.ShapeError, match="x must have shape"):
            f(wrong, V)


def test_named_sizes_must_agree():
    a, b = gs.tensor("a", "n"), gs.tensor("b", "n")
    f = gs.function([a, b], a + b)
    assert_array_equal(f([1, 2], [3, 4]), [4.0, 6.0])
    with pytest.raises(gs.ShapeError):
        f(np.ones(3), np.ones(1))
    with pytest.raises(gs.ShapeError):
        gs.jit(f)(np.ones(3), np.ones(1))
    with pytest.raises(TypeError, match="complex"):
        f(V * 1j, V)
    with pytest.raises(gs.TraceError, match="'b'"):
        gs.function([a], a + b)


def test_an_intermediate_can_be_an_input():
    x = gs.tensor("x")
    hidden = np.exp(x)
    assert gs.function([hidden], hidden * 3)(2.0) == 6


def test_decompose_takes_only_and_keep():
    x = gs.tensor("x", 3)
    y = gs.nn.silu(x) + gs.nn.softmax(x)
    names = lambda **options: set(gs.graph(gs.decompose(y, **options)).op_counts())
    assert not names() & {"silu", "softmax"}
    assert names(only=["silu"]) & {"silu", "softmax"} == {"softmax"}
    assert "silu" in names(only=["silu"], keep=["silu"])
    assert_allclose(*gs.function([x], [y, *gs.decompose([y])])(V))
    with pytest.raises(ValueError, match="sillu"):
        names(keep=["sillu"])


def test_only_the_branch_taken_runs():
    calls = []
    noted = gs.define_op("noted", lambda x: calls.append(x) or x, elementwise=True)
    gs.vjp_rule(noted)(lambda g, out, x: g)
    f = gs.value_and_grad(lambda x: gs.cond(x > 0, lambda a: noted(a) ** 3, lambda a: -a, x))
    assert (f(-2.0), calls) == ((2, -1), [])
    assert f(2.0) == (8, 12)
    assert calls


def test_while_loop_to_second_order():
    power = lambda x: gs.while_loop(lambda s: s < 100, lambda s: s * x, 1.0)
    assert [power(2.0), gs.grad(power)(2.0), gs.grad(gs.grad(power))(2.0)] == [128, 448, 1344]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("n", [0, 1, 4])
def test_scan_agrees_with_cumprod(n, reverse):
    def run(xs):
        step = lambda c, x: (c * x["a"], {"running": c * x["a"], "nothing": None})
        return gs.scan(step, 1.0, {"a": xs}, reverse=reverse)

    xs, order = np.linspace(1, 2, n), slice(None, None, -1 if reverse else 1)
    for last, ys in (run(xs), gs.jit(run)(xs)):
        assert last == pytest.approx(np.prod(xs))
        assert ys["nothing"] is None
        assert_allclose(ys["running"], np.cumprod(xs[order])[order])
    if n == 4:
        gs.check_grads(run, (xs,))


def test_scan_takes_a_length_and_named_sizes():
    doubled = lambda x: gs.scan(lambda c, _: (2 * c, c), x, None, length=3)[1]
    assert_array_equal(gs.jit(doubled)(V), [V, 2 * V, 4 * V])
    xs = gs.tensor("xs", "n")
    _, sums = gs.scan(lambda c, x: (c + x, c + x), 0.0, xs)
    assert_allclose(gs.function([xs], gs.gradients(sums, [xs])[0])(V), [3, 2, 1])
    with pytest.raises(gs.ShapeError):
        gs.scan(lambda c, x: (c, x), 0.0, (V, V[:2]))


def test_checkpoint_keeps_values_and_gradients():
    for f, slope in ((np.sin, np.cos(V)), (np.exp, np.exp(V))):
        assert_allclose(gs.checkpoint(f)(V), f(V))
        assert_allclose(gs.elementwise_grad(gs.checkpoint(f))(V), slope)


@pytest.mark.parametrize("view", [lambda x: x[:], lambda x: x.reshape(2), lambda x: x.T])
def test_a_view_of_the_whole_has_a_gradient_of_its_own(view):
    x = gs.tensor("x", (2,))
    a = view(x)
    y = np.sum(2 * a + 5 * x)
    found = [*gs.gradients(y, [a, x]), *gs.gradients(y, [x], no_grad_set=[a])]
    assert [g.tolist() for g in gs.function([x], found)(np.ones(2))] == [[2, 2], [7, 7], [5, 5]]


def test_decomposed_results_still_depend_on_each_other():
    x = gs.tensor("x")
    inner = gs.nn.silu(x)
    y, inner = gs.decompose([inner * inner, inner])
    assert_allclose(gs.function([x], gs.gradients(y, [inner])[0])(1.0), 2 / (1 + np.exp(-1)))


def test_decompose_knows_the_names_of_users_ops():
    y = gs.define_op("wave", np.sin)(gs.tensor("x"))
    assert gs.graph(gs.decompose(y, keep=["wave"])).op_counts() == {"wave": 1}


@pytest.mark.parametrize("holding", [lambda a: a, lambda a: iter([a]), lambda a: {a: 0}.keys()])
def test_no_grad_set_takes_one_tensor_or_any_iterable(holding):
    x = gs.tensor("x")
    a = 2 * x
    assert gs.function([x], gs.gradients(a + x, [x], no_grad_set=holding(a)))(3.0) == [1]


def test_a_size_of_none_points_to_names():
    with pytest.raises(TypeError, match="a name"):
        gs.tensor("x", (None, 3))


def test_an_intermediate_stays_an_input_when_the_graph_above_it_is_rewritten():
    x = gs.tensor("x")
    a = np.sin(np.log(1 + np.exp(x)) + gs.nn.silu(x))
    y = a * a * x
    outputs = [gs.decompose(y), *gs.gradients(y, [a])]
    assert gs.function([x, a], outputs)(2.0, 3.0) == [18, 12]
