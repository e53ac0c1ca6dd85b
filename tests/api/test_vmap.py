"""vmap against a Python loop over the same NumPy function."""

import numpy as np
import pytest

import gradsmith as gs

RNG = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def looped(f, args, in_axes):
    size = next(np.shape(x)[axis] for x, axis in zip(args, in_axes) if axis is not None)
    examples = [
        [x if axis is None else np.take(x, i, axis) for x, axis in zip(args, in_axes)]
        for i in range(size)
    ]
    return np.stack([f(*example) for example in examples])


def check(f, *args, in_axes=None, reference=None):
    in_axes = in_axes or (0,) * len(args)
    expected = looped(reference or f, args, in_axes)
    np.testing.assert_allclose(gs.vmap(f, in_axes)(*args), expected, rtol=1e-11, strict=True)


def ops_of(f, *args):
    return f.lower(*args).graph.op_counts()


def structural(a, b):
    joined = np.concatenate([a.T.reshape(2, 6), np.broadcast_to(b[:1], (1, 6))])
    return joined.max(axis=0) * np.trace(a[:, :3]) + (a @ b).sum() + np.outer(b, b)[1, 2]


@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0), (2, -1)])
def test_structural_ops(in_axes):
    shapes = [[3, 4], [4]]
    for shape, axis in zip(shapes, in_axes):
        if axis is not None:
            shape.insert(axis % (len(shape) + 1), 5)
    args = [RNG.normal(size=shape) for shape in shapes]
    check(structural, *args, in_axes=in_axes)
    assert "scan" not in ops_of(gs.vmap(structural, in_axes), *args)


KEYS = {
    "first": lambda i: (i,),
    "middle": lambda i: (slice(1, None), i),
    "apart": lambda i: (i, slice(None), i),
    "apart from an int": lambda i: (1, slice(None, None, -1), i),
    "scalar": lambda i: (slice(None), i[0]),
}


@pytest.mark.parametrize("name", KEYS)
def test_reading_and_writing_with_batched_indices(name):
    def f(x, i):
        key = KEYS[name](i)
        y = x.copy()
        y[key] = 2 * x[key] + np.arange(x[key].size).reshape(x[key].shape)
        np.add.at(y, key, x[key])
        return y

    def every_way(x, i):
        ways = [((0, 0), x, i), ((0, None), x, i[0]), ((None, 0), x[0], i)]
        return [gs.vmap(f, in_axes)(*args) for in_axes, *args in ways]

    x, i = RNG.normal(size=(2, 3, 4, 5)), np.array([[2, 0, 2], [-1, 1, 0]])
    expected = looped(f, (x, i), (0, 0)), looped(f, (x, i[0]), (0, None))
    expected += (looped(f, (x[0], i), (None, 0)),)
    np.testing.assert_allclose(gs.jit(every_way)(x, i), expected)


def test_library_ops_stay_array_code():
    def f(a, b):
        spd = a @ a.T + np.eye(3)
        solved = np.linalg.solve(spd, b) + np.linalg.cholesky(spd)[:, 0]
        return np.cumsum(np.sort(solved)) * np.linalg.slogdet(spd)[1] + b[np.argmax(b)]

    args = RNG.normal(size=(4, 3, 3)), RNG.normal(size=(4, 3))
    check(f, *args)
    assert "scan" not in ops_of(gs.vmap(f), *args)


def test_nested_axes_and_keywords():
    def f(params, x, scale=1.0, shift=0.0):
        return {"y": params["w"] * x * scale + params["b"] + shift, "b": params["b"], "tag": "t"}

    params, x = {"w": RNG.normal(size=(2, 3)), "b": 1.5}, RNG.normal(size=(3, 2))
    mapped = gs.vmap(f, ({"b": None, "w": 1}, 0), {"y": -1, "b": None, "tag": None})
    result = mapped(params, x, scale=np.arange(3.0), shift=2.0)
    np.testing.assert_allclose(result["y"], params["w"] * x.T * np.arange(3.0) + 3.5)
    assert (result["b"], result["tag"]) == (1.5, "t")


def test_nested_maps_and_empty_batches():
    table = gs.vmap(gs.vmap(lambda a, b: a @ b, (None, 0)), (0, None))
    a, b = RNG.normal(size=(4, 3)), RNG.normal(size=(2, 3))
    np.testing.assert_allclose(table(a, b), a @ b.T)
    assert table(a[:0], b).shape == (0, 2)
    assert gs.vmap(root_or_square)(np.zeros(0)).shape == (0,)
    np.testing.assert_array_equal(gs.vmap(lambda x: 7.0)(a), np.full(4, 7.0))


def root_or_square(x):
    return gs.cond(x > 0, np.sqrt, lambda x: x * x, x)


@pytest.mark.parametrize("x", [[-2.0, 0.0, 4.0], [-1.0, -3.0, 0.0], [1.0, 9.0, 4.0]])
def test_an_untaken_branch_neither_warns_nor_invalidates_gradients(x):
    x = np.array(x)
    check(root_or_square, x)
    slope = [0.5 / np.sqrt(v) if v > 0 else 2 * v for v in x]
    np.testing.assert_allclose(gs.vmap(gs.grad(root_or_square))(x), slope)
    np.testing.assert_allclose(gs.elementwise_grad(gs.vmap(root_or_square))(x), slope)


def test_an_untaken_branch_does_not_raise():
    def f(i, a, table):
        found = gs.cond(i < 3, lambda: table[i], lambda: -1.0)
        return found + gs.cond(a[0, 0] != 0, lambda: np.linalg.inv(a)[0, 0], lambda: 0.0)

    a = np.array([0 * np.eye(2), 2 * np.eye(2), 4 * np.eye(2)])
    check(f, np.array([1, 99, 2]), a, np.arange(3.0), in_axes=(0, 0, None))


def test_a_shared_predicate_stays_one_branch():
    f = lambda flag, x: gs.cond(flag > 0, lambda: x * 2, lambda: np.ones(2))
    for flag in (1.0, -1.0):
        check(f, flag, RNG.normal(size=(3, 2)), in_axes=(None, 0))


def logs_until_small(x, w):
    return gs.while_loop(lambda s: s[0] > 1, lambda s: (np.log(s[0]) * w, s[1] + s[0]), (x, 0.0))[1]


def test_loops_of_different_lengths():
    x, w, step = np.array([-1.0, 2.0, 20.0, 1e6]), 0.9, 1e-30j

    def plain(x, w):
        total = 0.0
        while x.real > 1:
            x, total = np.log(x) * w, total + x
        return total

    check(logs_until_small, x, w, in_axes=(0, None), reference=plain)
    by_x = [np.imag(plain(v + step, w)) / step.imag for v in x]
    by_w = [np.imag(plain(v, w + step)) / step.imag for v in x]
    inside = gs.vmap(gs.grad(logs_until_small, (0, 1)), (0, None))(x, w)
    np.testing.assert_allclose(inside, [by_x, by_w], rtol=1e-11)
    outside = gs.grad(lambda x, w: gs.vmap(logs_until_small, (0, None))(x, w).sum(), (0, 1))(x, w)
    np.testing.assert_allclose(outside[0], by_x, rtol=1e-11)
    np.testing.assert_allclose(outside[1], sum(by_w), rtol=1e-11)
    grid = gs.vmap(gs.vmap(logs_until_small, (0, None)), (None, 0))(x, np.array([w, 0.5]))
    np.testing.assert_allclose(grid, [[plain(v, u) for v in x] for u in (w, 0.5)])


@pytest.mark.parametrize("size", [3, 40], ids=["lanes apart", "as arrays"])
def test_a_carry_becomes_batched_after_some_iterations(size):
    def f(x, rows):
        return gs.scan(lambda s, row: ((s[1], s[1] * row + x), s[0]), (1.0, 2.0), rows)[1]

    x, rows = RNG.normal(size=size), RNG.normal(size=5)
    check(f, x, rows, in_axes=(0, None))
    total = lambda x: gs.vmap(f, (0, None))(x, rows).sum()
    slopes = [np.sum(f(v + 1e-30j, rows)).imag / 1e-30 for v in x]
    np.testing.assert_allclose(gs.grad(total)(x), slopes)


def test_python_branches_and_loops_nest():
    def f(x, count, table):
        for i in range(count):
            if x > 2:
                while x > 1.5:
                    x = np.log(x) + 0.3 * table[i]
            else:
                x = x * x + table[i]
        return x

    x, counts, table = np.array([0.3, 2.5, 40.0, -1.2]), np.array([0, 3, 2, 4]), RNG.uniform(size=4)
    check(f, x, counts, table, in_axes=(0, 0, None))
    up, down = (looped(f, (x + step, counts, table), (0, 0, None)) for step in (1e-6, -1e-6))
    slopes = gs.jacobian(gs.vmap(f, (0, 0, None)))(x, counts, table)
    np.testing.assert_allclose(slopes, np.diag((up - down) / 2e-6), rtol=1e-5)


def test_checks_report_the_example_that_fails():
    def f(x):
        if x < 0:
            raise ValueError(f"negative: {x}")
        return x + 1

    check(f, np.array([1.0, 2.0]))
    with pytest.raises(ValueError, match="negative"):
        gs.vmap(f)(np.array([1.0, -2.0]))


def test_custom_vjps_and_checkpoints_survive():
    clipped = gs.custom_vjp(lambda x, w: x * w, lambda g, out, x, w: (np.clip(g * w, -1, 1), g * x))
    mapped = gs.vmap(gs.checkpoint(clipped), (0, None))
    x = np.array([1.0, 2.0, 4.0])
    by_x, by_w = gs.grad(lambda x, w: mapped(x, w) @ np.array([0.1, 1, -1]), (0, 1))(x, 3.0)
    np.testing.assert_allclose(by_x, [0.3, 1, -1])
    np.testing.assert_allclose(by_w, -1.9)


def test_ops_of_users_and_data_dependent_sizes_run_example_by_example():
    flip = gs.define_op("flip", lambda x: x[::-1] * len(x), infer=lambda x: (x.shape, x.dtype))
    gs.vjp_rule(flip)(lambda g, out, x: flip(g))
    x = RNG.normal(size=(4, 3))
    np.testing.assert_allclose(gs.vmap(flip)(x), 3 * x[:, ::-1])
    np.testing.assert_allclose(gs.grad(lambda y: np.sum(gs.vmap(flip)(y) * x))(x), 3 * x[:, ::-1])
    positive = lambda x: np.sum(x[x > 0] ** 2)
    check(positive, x)
    np.testing.assert_allclose(gs.vmap(gs.grad(positive))(x), 2 * np.maximum(x, 0))
    with pytest.raises(gs.TraceError, match="shape that depends"):
        gs.vmap(lambda x: x[x > 0])(x)


def test_batches_of_a_size_known_only_at_run_time():
    x = np.array([4.0, -2.0, np.nan, 9.0])
    total = lambda x: np.sum(gs.vmap(root_or_square)(x[x == x]))
    value, slope = gs.value_and_grad(total)(x)
    np.testing.assert_allclose([value, *slope], [9, 0.25, -4, 0, 1 / 6])
    named = gs.tensor("x", ("n",))
    f = gs.function([named], gs.vmap(root_or_square)(named))
    for values in ([], [4.0], [4.0, -3.0]):
        np.testing.assert_allclose(f(np.array(values)), [2, 9][: len(values)])


def test_writes():
    def double(row):
        row *= 2
        return row.sum()

    x = np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(gs.vmap(double, 1)(x), [6, 10, 14])
    np.testing.assert_array_equal(x, 2 * np.arange(6.0).reshape(2, 3))
    with pytest.raises(gs.TraceError, match="all examples share"):
        gs.vmap(lambda row, total: np.add(total, row, out=total), (0, None))(x, np.zeros(3))


@pytest.mark.parametrize(
    ("options", "args", "error", "message"),
    [
        ({}, (np.ones(2), np.ones(3)), gs.ShapeError, "one length"),
        ({}, (np.ones(2), 1.0), gs.ShapeError, "use None"),
        ({"in_axes": None}, (np.ones(2), np.ones(2)), ValueError, "at least one"),
        ({"in_axes": (0,)}, (np.ones(2), np.ones(2)), ValueError, "does not match"),
        ({"in_axes": "a"}, (), TypeError, "ints and None"),
        ({"out_axes": 1}, (np.ones(2), np.ones(2)), gs.ShapeError, "out_axes"),
        ({"out_axes": None}, (np.ones(2), np.ones(2)), ValueError, "differs"),
    ],
)
def test_bad_axes(options, args, error, message):
    with pytest.raises(error, match=message):
        gs.vmap(lambda a, b: a + b, **options)(*args)
