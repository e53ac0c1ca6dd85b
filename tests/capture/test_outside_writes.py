"""Changes to outside objects are made after each call, as Python would have left them."""

import collections
import contextlib
import dataclasses
import functools
import pickle
import types

import numpy as np
import pytest

import gradsmith as gs

GRID = np.linspace(0.0, 1.0, 4)
POINTS = [np.array([0.7, 1.3, 0.4, 2.1]) * k for k in (1.0, -0.5, 2.0, 0.3, 1.5)]
BACKENDS = ["numpy", pytest.param("native", marks=pytest.mark.native)]
strict = False
total = 0.0


@pytest.fixture(autouse=True)
def _fresh_compilations():
    from gradsmith.compiler.cache import forget_all

    forget_all()


class Model:
    def __init__(self):
        self.weights, self.history, self.calls = np.zeros(4), [], 0

    def set_params(self, weights):
        self.weights = weights

    def loss(self):
        self.calls += 1
        self.last = np.sum(np.sin(self.weights * GRID))
        self.history.append(self.last)
        return self.last

    def objective(self, x):
        self.set_params(x)
        return self.loss()


def loss_at(x):
    return np.sum(np.sin(x * GRID))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_is_left_as_python_leaves_it_and_compiles_once(backend):
    model = Model()
    step = gs.value_and_grad(model.objective, backend=backend)
    for count, x in enumerate(POINTS, 1):
        value, gradient = step(x)
        np.testing.assert_allclose(gradient, GRID * np.cos(x * GRID))
        assert model.weights is x
        assert type(model.calls) is int
        assert model.calls == count
        assert type(model.last) is np.float64
        assert model.history[-1] is model.last
        assert np.isclose(model.last, value)
    np.testing.assert_allclose(model.history, list(map(loss_at, POINTS)))
    assert step.cache_info().misses == 1


TRANSFORMATIONS = {
    "jit": lambda f, x: gs.jit(f)(x),
    "hessian": lambda f, x: gs.hessian(f)(x),
    "sparse": lambda f, x: gs.hessian(f, sparse=True)(x).toarray(),
    "jvp": lambda f, x: gs.jvp(f, (x,), (GRID,))[1],
    "vjp": lambda f, x: gs.vjp(f, x)[1](1.0)[0],
    "hvp": lambda f, x: gs.hvp(f)(x, GRID),
    "checkpoint": lambda f, x: gs.grad(gs.checkpoint(f))(x),
    "inner grad": lambda f, x: gs.grad(lambda y: gs.grad(f)(y) @ y)(x),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_each_transformation_makes_the_changes_once(name):
    model, run = Model(), TRANSFORMATIONS[name]
    for x in POINTS[:3]:
        np.testing.assert_allclose(run(model.objective, x), run(loss_at, x), atol=1e-12)
        assert model.weights is x
    assert model.calls == 3
    np.testing.assert_allclose(model.history, list(map(loss_at, POINTS[:3])))


def test_a_pullback_belongs_to_the_state_before_the_call():
    state = types.SimpleNamespace(scale=2.0)

    def f(x):
        y = state.scale * x
        state.scale = state.scale * 10
        return y

    value, pullback = gs.vjp(f, 3.0)
    assert (value, *pullback(1.0), *pullback(1.0), state.scale) == (6.0, 2.0, 2.0, 20.0)


def test_a_value_stored_under_an_inner_derivative_can_be_differentiated_afterwards():
    model = Model()

    def f(x):
        gs.grad(model.objective)(2 * x)
        return model.last + model.weights[0]

    x = POINTS[0]
    np.testing.assert_allclose(gs.grad(f)(x), 2 * GRID * np.cos(2 * x * GRID) + [2, 0, 0, 0])


@contextlib.contextmanager
def strictly():
    global strict
    before, strict = strict, True
    try:
        yield
    finally:
        strict = before


class Strictly:
    def __enter__(self):
        global strict
        self.before, strict = strict, True

    def __exit__(self, *error):
        global strict
        strict = self.before


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("manager", [Strictly, strictly])
def test_a_global_that_is_set_and_restored(manager, backend):
    def f(x):
        with manager():
            inside = 2.0 if strict else 1.0
        return inside * (x @ x) + (5.0 if strict else 0.0) * x[0]

    np.testing.assert_allclose(gs.grad(f, backend=backend)(GRID), 4 * GRID)
    assert strict is False


def test_a_global_that_is_restored_is_no_change_under_vmap():
    def f(x):
        with Strictly():
            return x * (2.0 if strict else 1.0)

    np.testing.assert_allclose(gs.vmap(f)(GRID), 2 * GRID)


class Part:
    made = 0

    def __init__(self, size):
        Part.made += 1
        self.size, self.number = size, self.made


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_class_counts_its_instances(backend):
    start = Part.made
    slope = gs.grad(lambda x: Part(x).size ** 2 * Part(x).number, backend=backend)
    assert [slope(1.0) for _ in range(4)] == [2 * (start + n) for n in (2, 4, 6, 8)]
    assert (Part.made, slope.cache_info().misses) == (start + 8, 1)


def test_globals_and_closures(monkeypatch):
    monkeypatch.setitem(globals(), "total", 0.0)

    def make():
        calls = 0

        def f(x):
            global total
            nonlocal calls
            calls, total = calls + 1, total + float(x)
            return x * calls

        return gs.grad(f), lambda: calls

    (one, first), (other, second) = make(), make()
    assert [one(1.0), one(2.0), other(3.0), one(4.0)] == [1, 2, 1, 3]
    assert (first(), second(), total, type(total)) == (3, 1, 10.0, float)
    assert one.cache_info().misses == 1


def test_dicts_sets_and_deques():
    counts, seen = {"calls": 0, "old": 1}, set()
    curves, recent = collections.defaultdict(list), collections.deque(maxlen=2)

    def f(x):
        counts["calls"] += 1
        counts.pop("old", None)
        seen.add("f")
        curves["loss"].append(x * x)
        recent.append(x)
        return x * x

    slope = gs.grad(f)
    assert [slope(x) for x in (1.0, 2.0, 3.0, 4.0, 5.0)] == [2, 4, 6, 8, 10]
    assert (counts, seen, list(recent)) == ({"calls": 5}, {"f"}, [4.0, 5.0])
    assert curves == {"loss": [1, 4, 9, 16, 25]}
    assert slope.cache_info().misses == 2  # the first call adds keys


def test_a_log_may_be_measured_and_read_from_its_end():
    state = types.SimpleNamespace(log=[])

    def f(x):
        previous = state.log[-1] if state.log else 0.0
        state.log += [x + previous]
        return state.log[-1] * len(state.log)

    step = gs.value_and_grad(f)
    assert [step(1.0) for _ in range(6)] == [(n * n, n) for n in range(1, 7)]
    assert step.cache_info().misses == 2


@pytest.mark.parametrize("read", [sum, np.sum, lambda log: gs.flatten(log)[0].sum()])
def test_a_list_that_is_read_whole_is_right_too(read):
    log = [1.0]

    def f(x):
        log.append(x)
        return read(log)

    assert [gs.jit(f)(x) for x in (2.0, 3.0, 4.0)] == [3, 6, 10]


def test_aliasing_is_pythons():
    kept = types.SimpleNamespace(old=None, new=np.zeros(2), table=[1.0])

    def f(x):
        y = 2 * x
        kept.old, kept.new, kept.same = kept.new, y, [y, kept.table]
        kept.head, kept.square, kept.copy = y[:2], x.reshape(2, 2).T, y.copy()
        kept.part = Part(y)
        kept.part.owner = kept
        y[0] = 7.0
        return y

    for x in POINTS[:3]:
        before, result = kept.new, gs.jit(f)(x)
        assert kept.old is before
        assert kept.new is kept.same[0] is kept.part.size is result
        assert kept.same[1] is kept.table
        assert kept.part.owner is kept
        assert np.shares_memory(kept.head, result)
        assert np.shares_memory(kept.square, x)
        np.testing.assert_array_equal(kept.square, x.reshape(2, 2).T)
        assert (kept.head[0], kept.copy[0]) == (7.0, 2 * x[0])


def test_each_call_stores_objects_of_its_own():
    kept = []
    f = gs.jit(lambda x: kept.append((np.zeros(2), [], np.poly1d([1, 2]))))
    f(1.0), f(1.0)
    assert not any(a is b for a, b in zip(*kept, strict=True))
    assert not np.shares_memory(kept[0][0], kept[1][0])


@pytest.mark.parametrize("new", [lambda: types.SimpleNamespace(v=1.0), lambda: [1.0]])
def test_two_objects_that_become_one(new):
    pair = [new(), new()]

    def f(x):
        if isinstance(pair[0], list):
            pair[0][0] = x
            return pair[1][0]
        pair[0].v = x
        return pair[1].v

    assert gs.grad(f)(2.0) == 0
    pair[1] = pair[0]
    assert gs.grad(f)(2.0) == 1
    pair[1] = new()
    assert gs.grad(f)(2.0) == 0


class Slotted:
    __slots__ = ("w",)


class WithProperty:
    w = property(lambda self: self._w / 2, lambda self, w: setattr(self, "_w", 2 * w))


class WithSetattr:
    def __setattr__(self, name, value):
        super().__setattr__(name, value)


class WithGetattr:
    def __init__(self):
        vars(self)["table"] = {"w": 0.0}

    def __setattr__(self, name, value):
        self.table[name] = value

    def __getattr__(self, name):
        if name in self.table:
            return self.table[name]
        raise AttributeError(name)


class ThroughDict:
    def __setattr__(self, name, value):
        self.__dict__.update({name: value})


@dataclasses.dataclass
class Record:
    w: float = 0.0


@pytest.mark.parametrize(
    "kind", [Slotted, WithProperty, WithSetattr, WithGetattr, ThroughDict, Record]
)
def test_every_way_to_store_an_attribute(kind):
    owner = kind()

    def f(x):
        owner.w = 3 * x
        return owner.w**2

    for x in (1.0, 2.0, 3.0):
        assert (gs.grad(f)(x), owner.w) == (18 * x, 3 * x)


def test_a_cached_property_is_filled_and_cleared():
    class Square:
        @functools.cached_property
        def area(self):
            return self.side**2

    square = Square()

    def f(x):
        square.side = x
        area = square.area
        vars(square).pop("area")
        return area

    def once(x):
        square.side = x
        return square.area

    assert [gs.grad(once)(x) for x in (3.0, 4.0)] == [6, 0]
    assert square.area == 9
    with pytest.raises(gs.TraceError, match="vars"):
        gs.grad(f)(1.0)


def test_branches_and_loops_hand_on_what_they_set():
    state = types.SimpleNamespace(best=5.0, steps=0, notes=[], y=0.0)

    def f(x):
        state.y = x
        while state.y < 10:
            state.y, state.steps = state.y * x, state.steps + 1
        if x < state.best:
            state.best = x
        if x > 2.5:
            state.notes.append("large")
        return state.y

    assert [gs.grad(f)(x) for x in (3.0, 2.0, 4.0, 2.0)] == [27, 32, 8, 32]
    assert vars(state) == {"best": 2.0, "steps": 9, "notes": ["large"] * 2, "y": 16.0}


def test_a_random_draw_can_be_stored():
    state = types.SimpleNamespace(rng=np.random.default_rng(0), log=[])

    def f(x):
        state.used = state.rng
        state.log.append(x * state.rng.normal())
        return state.log[-1]

    slopes = [gs.grad(f)(2.0), gs.vjp(f, 2.0)[1](1.0)[0], gs.grad(f)(2.0)]
    np.testing.assert_allclose(slopes, np.random.default_rng(0).normal(size=3))
    np.testing.assert_allclose(state.log, 2 * np.array(slopes))
    assert state.used is state.rng


def test_under_errstate():
    model = Model()

    def f(x):
        with np.errstate(divide="ignore"):
            model.objective(x)
        return model.last

    np.testing.assert_allclose(gs.grad(f)(GRID), GRID * np.cos(GRID**2))
    assert model.history == [pytest.approx(loss_at(GRID))]


def assert_untouched(model):
    assert set(vars(model)) == {"weights", "history", "calls"}
    assert (type(model.weights), model.history, model.calls) == (np.ndarray, [], 0)


def test_a_call_that_raises_changes_nothing():
    model = Model()

    def f(x):
        value = model.objective(x)
        assert x[0] > 0
        return value

    with pytest.raises(gs.ShapeError):
        gs.grad(f)(np.ones(3))
    with pytest.raises(AssertionError):
        gs.grad(f)(-POINTS[0])
    gs.grad(f).lower(POINTS[0])
    assert_untouched(model)


@pytest.mark.parametrize(
    ("transformed", "message"),
    [
        (lambda f: lambda x: gs.vmap(f)(x[None]), "under vmap changes"),
        (lambda f: lambda x: gs.cond(x[0] > 0, f, f, x), "gs.cond"),
        (lambda f: lambda x: gs.scan(lambda c, y: (c + f(y), c), 0.0, x[None]), "gs.scan"),
        (lambda f: lambda x: np.vectorize(f, otypes=[float])(x), "cannot repeat"),
    ],
)
def test_code_that_does_not_run_exactly_once_is_refused(transformed, message):
    model = Model()
    with pytest.raises(gs.TraceError, match=message):
        gs.jit(transformed(model.objective))(POINTS[0])
    assert_untouched(model)


def test_changes_to_copies_of_arguments_are_not_dropped_in_silence():
    record, inner = Record(), gs.jit(lambda owner, x: setattr(owner, "w", x))
    with pytest.raises(gs.TraceError, match="changes record"):
        gs.jit(lambda x: inner(record, x))(1.0)
    with pytest.raises(gs.TraceError, match="that it was passed"):
        inner(record, 1.0)
    with pytest.warns(gs.AccuracyWarning, match="adds to a list"):
        assert gs.grad(lambda x, log: log.append(x) or x * x)(3.0, []) == 6


def test_data_parallel_is_refused():
    da, model = pytest.importorskip("dask.array"), Model()
    slope = gs.grad(lambda x, rows: model.objective(x) * rows.sum())
    with pytest.raises(gs.TraceError, match="each chunk"):
        gs.data_parallel(slope, reduce="sum")(GRID, da.ones(4, chunks=2))
    assert_untouched(model)


def test_a_call_that_takes_another_path_makes_its_changes_once():
    state = types.SimpleNamespace(calls=0, log=[])

    def f(x):
        state.calls += 1
        try:
            state.log.append("tried")
            return np.linalg.cholesky(np.diag(x)).sum()
        except np.linalg.LinAlgError:
            state.log.append("failed")
            return x.sum()

    for sign in (1, -1, 1, -1):
        gs.grad(f)(sign * POINTS[0])
    assert vars(state) == {"calls": 4, "log": ["tried", "tried", "failed"] * 2}


def test_code_without_source_leaves_no_tensor_behind():
    model, namespace = Model(), {}
    exec("def f(x, model):\n model.weights = x\n model.history.append(x)\n return x", namespace)
    with pytest.raises(gs.TraceError, match="cannot repeat"):
        gs.jit(namespace["f"])(GRID, model)
    assert_untouched(model)


@pytest.mark.parametrize("make", [lambda x: lambda: x, lambda x: f"{x}", lambda x: iter([x])])
def test_what_cannot_be_made_again_is_refused(make):
    kept = []
    with pytest.raises(gs.TraceError, match=r"stores .* in kept"):
        gs.jit(lambda x: kept.append(make(x)))(1.0)
    assert not kept


def test_it_can_be_pickled_with_its_state_but_not_saved(tmp_path):
    model = Model()
    slope = gs.grad(model.objective)
    with pytest.raises(gs.GradsmithError, match=r"cannot save: the function changes .*weights"):
        slope.lower(GRID).save(tmp_path / "slope.py")
    assert "def grad_objective" in slope.lower(GRID).source
    twin = pickle.loads(pickle.dumps(slope))
    twin(GRID)
    assert (twin.__wrapped__.__self__.calls, model.calls) == (1, 0)
