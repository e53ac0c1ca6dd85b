"""Calling compiled functions: arguments, results, options and the cache."""

import collections
import dataclasses
import inspect
import traceback
import warnings

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import gradsmith as gs

V = np.array([0.5, -1.5, 2.0])
M = np.arange(1.0, 7.0).reshape(2, 3)
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Layer:
    weights: np.ndarray
    name: str


def test_argnums_and_aux():
    f = lambda x, y: (x * y * y, {"sum": x + y, "note": "text"})
    aux = {"sum": 5, "note": "text"}
    assert gs.grad(f, has_aux=True)(2.0, 3.0) == (9, aux)
    assert gs.grad(f, -1, has_aux=True)(2.0, 3.0) == (12, aux)
    assert gs.value_and_grad(f, (1, 0), has_aux=True)(2.0, 3.0) == ((18, aux), (12, 9))
    with pytest.raises(TypeError, match="argument 2"):
        gs.grad(f, 2, has_aux=True)(2.0, 3.0)
    with pytest.raises(TypeError, match="pair"):
        gs.grad(lambda x: x, has_aux=True)(2.0)


def test_a_gradient_has_its_arguments_structure():
    def f(p, *, scale):
        layer, (a, b) = p["layer"], p["pair"]
        return scale * (layer.weights.sum() * a + b[0] * p["count"])

    p = {"layer": Layer(V.astype("f4"), "first"), "pair": Pair(2.0, [3.0, V]), "count": 4}
    g = gs.grad(f)(p, scale=10.0)
    assert (g["count"], g["layer"].name, type(g["pair"])) == (None, None, Pair)
    assert g["layer"].weights.dtype == np.float32
    assert_array_equal(g["layer"].weights, [20, 20, 20])
    assert (g["pair"].left, g["pair"].right[0]) == (10, 40)
    assert_array_equal(g["pair"].right[1], np.zeros(3))


def test_vjp_keeps_the_point_that_it_was_taken_at():
    x = V.copy()
    output, pullback = gs.vjp(lambda x, n, y: {"a": x * x * n, "b": y * x[0]}, x, 2, 3.0)
    x[:] = 0
    dx, dn, dy = pullback({"b": 1.0, "a": np.ones(3)})
    assert_allclose(output["a"], 2 * V * V)
    assert_allclose(dx, 4 * V + [3, 0, 0])
    assert (dn, dy) == (None, 0.5)
    with pytest.raises(gs.ShapeError):
        pullback({"b": 1.0, "a": np.ones(2)})


def test_a_pullback_keeps_the_outside_values_too():
    weights = V.copy()
    _, pullback = gs.vjp(lambda x: x * weights, V)
    weights[:] = 0
    assert_array_equal(pullback(np.ones(3))[0], V)
    assert_array_equal(gs.jit(pullback)(np.ones(3))[0], V)


def test_vjp_nests():
    slope = lambda x: gs.vjp(np.sin, x)[1](x)[0]
    assert gs.grad(slope)(1.0) == pytest.approx(np.cos(1) - np.sin(1))


def test_new_values_never_recompile_and_python_floats_stay_weak():
    f = gs.jit(lambda x, rate: x * rate)
    x = V.astype("f4")
    assert [f(x + i, i / 2).dtype for i in range(5)] == [np.float32] * 5
    assert f.cache_info()[:2] == (4, 1)
    assert f(x, np.float64(2)).dtype == np.float64


def test_an_int_that_keeps_changing_is_traced():
    f = gs.jit(lambda x, step, axis: x.sum(axis) * 0.9**step)
    for step in range(30):
        assert_allclose(f(M, step, 0), M.sum(0) * 0.9**step)
    assert f.cache_info().misses <= 3


def test_an_int_that_must_be_known_stays_compiled_in():
    f = gs.jit(lambda x, step, axis: x.sum(axis) + step)
    x = np.arange(24.0).reshape(1, 2, 3, 4)
    for step in range(16):
        assert_array_equal(f(x, step, step % 4), x.sum(step % 4) + step)
    assert f.cache_info().misses <= 6


def test_ints_keep_their_meaning_when_they_keep_changing():
    def f(x, n):
        return np.ones(n).sum() * x**n + x[n % 3] + x[:n].sum() + n // 2

    compiled = gs.jit(f)
    for n in range(7):
        assert_allclose(compiled(V, n), f(V, n))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: x / 2**n,
        lambda x, n: x * {0: 1.0, 70: 2.0}.get(n, 3.0),
        lambda x, n: x * (n + 1 in {71}),
        lambda x, n: x * len(f"{n}"),
        lambda x, n: x * len(str(n)),
        lambda x, n: x * len(repr((n, {"k": n}))),
        lambda x, n: x * len(f"{[n]}"),
        lambda x, n: x * hash(n),
        lambda x, n: x * (type(n) is int),
    ],
)
def test_a_changing_int_is_not_traced_where_that_would_show(f):
    outside = gs.jit(lambda x: f(x, n))
    outside.cache_clear()
    for n in (0, 1, 2, 70):
        assert gs.jit(f)(1.0, n) == f(1.0, n)
        assert outside(1.0) == f(1.0, n)


@pytest.mark.parametrize("kind", [int, np.int64])
def test_an_outside_int_that_keeps_changing_is_traced(kind):
    rows = np.arange(60.0).reshape(20, 3)
    gradient = gs.grad(lambda w: np.sum(rows[i : i + 2] @ w) * 0.9**i)
    gradient.cache_clear()
    for i in map(kind, range(20)):
        assert_allclose(gradient(V), rows[i : i + 2].sum(0) * 0.9**i)
    assert gradient.cache_info().misses <= 3


@pytest.mark.parametrize(
    ("f", "error"),
    [(lambda n: 7 // n, ZeroDivisionError), (lambda n: np.int8(1) + (200 - 50 * n), OverflowError)],
)
def test_a_changing_int_still_raises_as_in_python(f, error):
    for n in (2, 3, 4):
        assert gs.jit(f)(n) == f(n)
    with pytest.raises(error):
        gs.jit(f)(0)


def test_bools_strings_none_and_slices_are_static():
    f = gs.jit(
        lambda x, how: (
            x * 2 if how is True else x[how] if isinstance(how, slice) else x + len(str(how))
        )
    )
    found = [f(V, how)[0] for how in (True, 1, "abc", None, slice(1, 2), slice(2, 3))]
    assert found == [1, 1.5, 3.5, 4.5, -1.5, 2]


def test_the_tenth_compilation_warns_and_names_the_change():
    f = gs.jit(lambda signal: signal.sum())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for n in range(9):
            f(np.ones(n))
    with pytest.warns(gs.RecompileWarning, match=r"signal changed from float64\[8\] to float64\[9"):
        assert f(np.ones(9)) == 9


@pytest.mark.filterwarnings("ignore::gradsmith.RecompileWarning")
def test_the_cache_is_shared_bounded_and_can_be_cleared():
    f = lambda x: x
    for _ in range(3):
        gs.grad(f)(1.0)
    assert gs.grad(f).cache_info()[:2] == (2, 1)
    assert gs.grad(f, optimize="none").cache_info().misses == 0
    compiled = gs.jit(f)
    for n in range(compiled.cache_info().maxsize + 3):
        compiled(np.ones(n))
    assert compiled.cache_info().currsize == compiled.cache_info().maxsize
    compiled.cache_clear()
    assert compiled.cache_info()[:2] == (0, 0)


def test_closures_over_one_code_are_told_apart():
    def scaled(factor, function):
        return lambda x: factor * function(x)

    assert [
        gs.grad(scaled(k, f))(0.0) for k, f in ((2.0, np.sin), (3.0, np.sin), (3.0, np.cos))
    ] == [2, 3, 0]


def test_a_compiled_function_keeps_its_name_and_binds_as_a_method():
    class Model:
        def __init__(self, w):
            self.w = w

        @gs.jit
        def predict(self, x, shift=0.0):
            """Predicts."""
            return x @ self.w + shift

    assert (Model.predict.__name__, Model.predict.__doc__) == ("predict", "Predicts.")
    assert str(inspect.signature(Model(V).predict)) == "(x, shift=0.0)"
    model = Model(V.copy())
    assert_allclose(model.predict(M), M @ V)
    model.w *= 2
    assert_allclose(model.predict(M, shift=1.0), 2 * M @ V + 1)
    assert_allclose(Model(-V).predict(M), -M @ V)
    assert_allclose(gs.grad(model.predict)(V), 2 * V)
    lowered, module = model.predict.lower(M), {}
    exec(lowered.source, module)
    assert_allclose(module[lowered.name](M), 2 * M @ V)


def test_results_are_new_arrays():
    f = gs.jit(lambda x: (x, x.T, x[0], x * 2, x * 2, np.broadcast_to(x, (2, 2, 3))))
    arrays = [M, *f(M), *f(M)]
    assert all(type(a) is np.ndarray and a.flags.writeable for a in arrays)
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
    assert type(gs.grad(lambda x: x * x)(2.0)) is np.float64


def update(x, y):
    x[1:] *= y[:-1]
    return x.sum()


def test_jit_writes_into_arguments_and_derivatives_do_not():
    x = V.copy()
    assert_allclose(gs.grad(update, 1)(x, V), [-1.5, 2, 0])
    gs.grad(update)(x, V)
    assert_array_equal(x, V)
    for x in (V.copy(), V.astype(">f8"), np.repeat(V, 2)[::2]):
        assert gs.jit(update)(x, V) == -3.25
        assert_array_equal(x, [0.5, -0.75, -3])
    with pytest.raises(ValueError, match="read-only"):
        gs.jit(update)(np.broadcast_to(V, 3), V.copy())


@pytest.mark.parametrize(
    "f",
    [
        gs.jit(update),
        gs.grad(update),
        gs.grad(update, 1),
        gs.jit(lambda x, y: gs.grad(update)(x, x)),
    ],
)
def test_overlapping_arguments_are_refused_when_one_is_written(f):
    x = np.arange(4.0)
    with pytest.raises(gs.TraceError, match="shares memory"):
        f(x[1:], x[:-1])
    assert_array_equal(x, np.arange(4))


def test_changing_a_container_is_refused():
    def f(p):
        p["w"] = p["w"] * 2

    with pytest.raises(gs.TraceError):
        gs.jit(f)({"w": V})


def memory_mapped(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r")


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x, _: np.asfortranarray(x),
        lambda x, _: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x, _: np.flip(np.flip(x).copy()),
        lambda x, _: np.broadcast_to(x, x.shape),
        lambda x, _: x.astype(">f8"),
        memory_mapped,
    ],
)
def test_odd_arrays_give_the_same_result(disguise, tmp_path):
    f = gs.value_and_grad(lambda a, w: np.sum((a @ w) ** 2) + a.reshape(-1)[1])
    value, gradient = f(disguise(M, tmp_path), V)
    assert value == pytest.approx(np.sum((M @ V) ** 2) + 2)
    assert type(gradient) is np.ndarray
    assert_allclose(gradient, 2 * np.outer(M @ V, V) + (M == 2))


def test_empty_and_zero_dimensional_arrays():
    f = gs.value_and_grad(lambda x: np.sum(x * x))
    assert f(np.array(3.0)) == (9, 6)
    value, gradient = f(np.ones((0, 2)))
    assert (value, gradient.shape) == (0, (0, 2))
    x = np.array(1.0)
    gs.jit(lambda x: gs.assign_out_(x + 1, x))(x)
    assert x == 2


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("make", [np.ma.array, np.matrix, lambda x: x.astype(object), memoryview])
def test_arrays_with_other_arithmetic_are_refused(make):
    f = gs.jit(lambda x: x * x)
    f(M)
    with pytest.raises(gs.TraceError):
        f(make(M))


def test_options_are_checked_and_nest():
    f = lambda x: np.log(1 + np.exp(x))
    for keywords, error in (
        ({"backend": "gpu"}, ValueError),
        ({"optimise": "none"}, TypeError),
        ({"rules": [f]}, TypeError),
    ):
        with pytest.raises(error):
            gs.jit(f, **keywords)
    as_written = gs.jit(f, optimize="none")
    with np.errstate(over="ignore"):
        assert gs.jit(as_written)(1000.0) == gs.jit(lambda x: as_written(x))(1000.0) == np.inf
    assert gs.jit(as_written, optimize="default")(1000.0) == 1000
    assert gs.jit(lambda x: as_written(x), optimize="default")(1000.0) == 1000


@pytest.mark.parametrize("indices", [[0, 7], [7]])
def test_a_traceback_shows_the_generated_line_and_the_users(indices):
    def pick(x, i):
        y = x * 2
        return y[i] + 1

    with pytest.raises(IndexError) as caught:
        gs.jit(pick)(V, np.array(indices))
    frames = traceback.extract_tb(caught.tb)
    assert any(frame.filename.startswith("<gradsmith pick") and frame.line for frame in frames)
    assert "return y[i] + 1" in caught.value.__notes__[0]


def test_flatten_and_tree_map():
    tree = {"w": M.astype("f4"), "rest": Pair(2.0, 7), "none": None}
    vector, unflatten = gs.flatten(tree)
    assert_array_equal(vector, [1, 2, 3, 4, 5, 6, 2])
    back = unflatten(vector * 2)
    assert (back["w"].dtype, back["rest"], back["none"]) == (np.float32, (4, 7), None)
    loss = lambda p: p["w"].sum() * p["rest"].left
    gradient = gs.grad(loss)(tree)
    assert_array_equal(gs.grad(lambda v: loss(unflatten(v)))(vector), gs.flatten(gradient)[0])
    assert_array_equal(gs.jit(lambda t: gs.flatten(t)[0])(tree), vector)
    assert gs.tree_map(lambda p, g: p - g, tree, gradient)["rest"] == (-19, 7)
    with pytest.raises(gs.ShapeError):
        unflatten(V)
    with pytest.raises(ValueError, match="same nesting"):
        gs.tree_map(max, tree, {"w": 1})


def test_check_grads_finds_the_order_that_is_wrong():
    f = lambda p, x: (np.tanh(p["w"] @ x), np.abs(x * (1 + 2j)))
    gs.check_grads(f, ({"w": M.astype("f4") / 9, "n": 1}, V), order=2)
    first_only = gs.custom_vjp(np.sin, lambda g, out, x: (g * np.cos(gs.stop_gradient(x)),))
    gs.check_grads(first_only, (V,), order=1)
    with pytest.raises(AssertionError, match="order 2"):
        gs.check_grads(first_only, (V,))
    for wrong in (lambda g, out, x: (1.001 * g * np.cos(x),), lambda g, out, x: (g * np.nan,)):
        with pytest.raises(AssertionError, match="order 1 for argument 0"):
            gs.check_grads(gs.custom_vjp(np.sin, wrong), (V,))


@pytest.mark.parametrize("kind", ["csr_array", "csc_matrix", "coo_array"])
def test_a_sparse_matrix_is_an_argument_like_any_other(kind):
    f = gs.grad(lambda w, a: np.sum((a @ w) ** 2))
    f.cache_clear()
    for rows in range(1, 5):
        dense = np.eye(rows, 3) * rows
        matrix, twice = (getattr(scipy.sparse, kind)(x) for x in (dense, 2 * dense))
        lowered, module = f.lower(V, matrix), {}
        exec(lowered.source, module)
        assert_allclose(
            [f(V, matrix), module[lowered.name](V, twice) / 4], [2 * dense.T @ dense @ V] * 2
        )
    with pytest.raises(gs.TraceError, match="sparse"):
        gs.grad(lambda a: np.sum(a @ V))(matrix)


@pytest.mark.parametrize("use", [lambda j, x: j @ x, lambda j, x: j.toarray(), lambda j, x: j * 2])
def test_a_sparse_result_can_only_be_returned(use):
    with pytest.raises(gs.TraceError, match="only be returned"):
        gs.jit(lambda x: use(gs.jacobian(np.sin, sparse=True)(x), x))(V)
