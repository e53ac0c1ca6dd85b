"""Python's identity, ints, dispatch and mutable objects give Python's result, or an error."""

import argparse
import array
import collections
import dataclasses
import enum
import functools
import io
import multiprocessing
import queue
import runpy
import threading

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.stats

import gradsmith as gs
from tests.capture.agreeing import assert_agrees, ops_of

LONG = np.linspace(0.5, 2.0, 12)


class Cell:
    def __init__(self):
        self.age = 0.0


@pytest.mark.parametrize("box", [np.array, set, collections.deque, dict.fromkeys])
def test_objects_change_inside_any_container(box):
    def f(x):
        cells, total = box([Cell()]), 0.0
        for value in x:
            for cell in cells:
                cell.age += 1
                total += value * cell.age
        return total

    assert_agrees(f, (LONG,))


def test_a_branch_sets_an_attribute_of_a_librarys_object():
    def f(x):
        settings = argparse.Namespace(k=1.0)
        if x > 0:
            settings.k = 2.0
        return settings.k * x

    assert_agrees(f, (1.0,), (-1.0,))


def counting(counts):
    def advance():
        counts[0] += 1
        return counts[0]

    return advance


def rotating():
    table = collections.OrderedDict(a=1.0, b=2.0)
    return lambda: table.move_to_end(key := next(iter(table))) or table[key]


def stepping():
    solver = scipy.integrate.RK45(lambda t, y: -y, 0, [1.0], 100.0, max_step=0.1)
    return lambda: solver.step() or solver.y[0]


def reading():
    file = io.StringIO("\n".join("0123456789876"))
    return lambda: float(file.readline())


def queueing():
    waiting = queue.Queue()
    for i in range(12):
        waiting.put(float(i))
    return waiting.get_nowait


@pytest.mark.parametrize(
    "source",
    [
        lambda: counting(collections.UserDict({0: 0.0})),
        lambda: counting(array.array("d", [0.0])),
        rotating,
        stepping,
        reading,
        queueing,
    ],
)
def test_a_loop_advances_a_librarys_object_once_a_iteration(source):
    def f(x):
        advance, total = source(), 0.0
        for value in x:
            total += value * advance()
        return total

    assert_agrees(f, (LONG,))


@pytest.mark.parametrize(
    "table",
    [collections.UserDict({0: 1.0}), array.array("d", [1.0]), multiprocessing.RawArray("d", [1.0])],
)
def test_a_librarys_outside_container_is_seen_afresh(table):
    slope = gs.grad(lambda x: table[0] * x)
    assert slope(1.0) == 1.0
    table[0] = 2.0
    assert slope(1.0) == 2.0


def test_thread_local_and_inherited_attributes_are_seen_afresh():
    state = threading.local()
    state.k = 1.0

    class Base:
        k = 1.0

        def rate(self):
            return 1.0

    class Model(Base):
        def loss(self, x):
            return state.k * super().k * super().rate() * x

    slope = gs.grad(Model().loss)
    assert slope(1.0) == 1.0
    Base.k = 2.0
    assert slope(1.0) == 2.0
    Base.rate = lambda self: 3.0
    assert slope(1.0) == 6.0
    state.k = 5.0
    assert slope(1.0) == 30.0


def test_stepping_an_outside_solver_is_refused():
    solver = scipy.integrate.RK45(lambda t, y: -y, 0, [1.0], 100.0)
    with pytest.raises(gs.TraceError, match="outlives the call"):
        gs.jit(lambda x: solver.step() or x * solver.t)(1.0)


def test_is_between_arguments_follows_each_call(tmp_path):
    def kernel(scale, X, Y, cutoff=np.nan):
        return scale * (X @ Y + (0.5 if X is Y else 0.0)) * (1 if cutoff is np.nan else cutoff)

    X, Y = np.ones(2), np.ones(2)
    slope = gs.grad(kernel)
    assert [slope(1.0, *pair) for pair in [(X, X), (X, Y), (Y, Y), (Y, X)]] == [2.5, 2, 2.5, 2]
    assert slope.cache_info().misses == 2
    assert [slope(1.0, X, Y, cutoff) for cutoff in (3.0, np.nan, 4.0)] == [6, 2, 8]
    with pytest.raises(gs.GradsmithError, match="`is`"):
        slope.lower(1.0, X, Y).save(tmp_path / "kernel.py")


def test_is_between_records_is_right_or_refused():
    @dataclasses.dataclass
    class Body:
        at: float

    def energy(bodies):
        return sum(a.at * b.at for a in bodies for b in bodies if a is not b)

    one, other = Body(2.0), Body(3.0)
    assert gs.grad(energy)([one, other]) == [Body(6.0), Body(4.0)]
    with pytest.raises(gs.TraceError, match="one object"):
        gs.grad(energy)([one, one])


def test_is_on_a_computed_number_is_refused():
    Mode = enum.IntEnum("Mode", "OFF ON")

    def f(x):
        mode = Mode.ON if x > 0 else Mode.OFF
        return 3 * x if mode is Mode.ON else x

    with pytest.raises(gs.TraceError, match="use `==`"):
        gs.jit(f)(1.0)


def series(term, count):
    def f(x):
        total = 0.0
        for n in range(1, count):
            total += x / term(n)
        return total

    return f


def test_ints_never_wrap():
    def congruential(x):
        state = 1
        for _ in range(30):
            state = state * 16807 % (2**61 - 1)
        return x * state / 2**61

    assert_agrees(congruential, (1.0,))
    assert_agrees(series(lambda n: n * 10**18 / 1e18, 30), (1.0,))
    assert_agrees(series(lambda n: n * n * n * n, 5000), (1.0,))
    for f in (
        series(lambda n: n * n * n * n, 100_000),
        series(lambda n: (n**3) ** 2, 3000),
        lambda x: int(x * 6e23) / 6e23,
    ):
        with pytest.raises(OverflowError, match="use a float"):
            gs.jit(f)(1.0)


def test_index_arithmetic_needs_no_check():
    assert "check" not in ops_of(series(lambda n: (2 * n + 1) * n // 2 + n**2, 5000), 1.0)


def test_a_cached_property_follows_its_fields():
    @dataclasses.dataclass
    class Square:
        side: float

        @functools.cached_property
        def area(self):
            return self.side**2

    square = Square(2.0)
    assert square.area == 4.0
    assert gs.grad(lambda s: s.side * s.area)(square).side == 12.0


@pytest.mark.parametrize(
    "f",
    [
        lambda x: min(((v * v, v) for v in x), default=(0.0, 0.0))[1],
        lambda x: x[max((abs(v), i) for i, v in enumerate(x))[1]],
        lambda x: max(zip(np.sign(x), x * x))[1],
        lambda x: sorted((v * v for v in x), reverse=True)[0],
        lambda x: np.array(sorted(x, key=np.sign, reverse=True)) @ [1.0, 2.0, 4.0],
        lambda x: sum(x[i] for i in np.flatnonzero(LONG < 0.7)) * np.iterable(x),
    ],
)
def test_built_ins_on_tuples_keys_and_iterators(f):
    assert_agrees(f, (np.array([3.0, -1.0, 2.0]),), (np.array([-0.5, 1.0, 4.0]),))


def test_dispatch_sees_the_real_type():
    @functools.singledispatch
    def size(value):
        return 0.0

    size.register(np.ndarray, lambda value: value @ value)

    class Model:
        @functools.singledispatchmethod
        def loss(self, value):
            return 0.0

        @loss.register
        def _(self, value: float):
            return value**3

    assert_agrees(lambda x: size(x) + Model().loss(x[0]) * (x.__class__ is np.ndarray), (LONG,))


def test_adding_a_series_in_place_gives_a_series():
    def f(x, s):
        y = np.ones(3)
        y += s * x
        return y.std() + y.sum()

    assert_agrees(f, (1.0, pd.Series([1.0, np.nan, 4.0])))
    with pytest.raises(gs.TraceError, match="to_numpy"):
        gs.jit(lambda s: 4.0 in s)(pd.Series([4.0]))


def test_an_exception_with_its_own_arguments_can_be_caught():
    class DivergedError(Exception):
        def __init__(self, *, step):
            super().__init__(f"at step {step}")
            self.step = step

    def f(x):
        if x > 1:
            raise DivergedError(step=3)
        return x

    assert gs.jit(f)(0.5) == 0.5
    with pytest.raises(DivergedError, match=r"^at step 3") as caught:
        gs.jit(f)(2.0)
    assert caught.value.step == 3


def test_text_that_shows_a_traced_value_is_not_returned():
    with pytest.raises(gs.TraceError, match="return the value"):
        gs.jit(lambda x: f"loss {x:.2f}")(1.0)


def test_a_differentiated_argument_may_come_by_keyword():
    f = lambda a, b, c=1.0: a * b**2 * c
    assert gs.grad(f, (0, 1))(b=3.0, c=2.0, a=5.0) == (18.0, 60.0)
    assert gs.hessian(f, 1)(5.0, b=3.0) == 10.0
    with pytest.raises(TypeError, match="argument 2"):
        gs.grad(f, 2)(a=1.0, b=2.0)


def test_a_saved_module_needs_its_dict_in_the_same_order(tmp_path):
    lowered = gs.jit(lambda p: np.array([*p.values()]) @ [1.0, 2.0]).lower({"a": 1.0, "b": 3.0})
    saved = runpy.run_path(lowered.save(tmp_path / "weighted.py"))[lowered.name]
    assert saved({"a": 2.0, "b": 3.0}) == 8.0
    with pytest.raises(ValueError, match="in that order"):
        saved({"b": 3.0, "a": 2.0})


def test_an_assignment_after_and_or_or():
    def f(x):
        n, error = 0, x
        while n < 20 and (error := abs(x) / 2**n) > 1e-2:
            n += 1
        if not (x > 2 or (gap := x * x) > 1):
            return error * gap
        return error

    assert_agrees(f, (0.5,), (-1.5,), (3.0,), (2e4,))


def test_an_int_argument_that_is_raised_to_a_power_stays_exact():
    f = gs.jit(lambda x, n: x * n**2)
    assert [f(1.0, n) for n in (1, 2, 3, 10**10)] == [1, 4, 9, 1e20]


def extends(items, i):
    if i < 3:
        items.append(0.25)


def extends_at_the_end(items, i):
    if i == 69:
        items.append(4.0)


def shortens(items, i):
    items.pop()


def overwrites_one(items, i):
    items[40] = 7.0


def overwrites_the_next(items, i):
    items[(i + 1) % 70] = 0.5 * items[i]


@pytest.mark.parametrize(
    "change", [extends, extends_at_the_end, shortens, overwrites_one, overwrites_the_next]
)
def test_a_loop_sees_changes_to_the_long_list_that_it_runs_over(change):
    def f(x):
        items, i, total = [0.1 * k for k in range(70)], 0, 0.0
        for item in items:
            total += item * x
            change(items, i)
            i += 1
        items = [0.2 * k for k in range(70)]
        for i, (item, weight) in enumerate(zip(items, range(100), strict=False)):
            total += item * weight * x
            change(items, i)
        items = [0.3 * k for k in range(70)]
        for i, item in enumerate(reversed(items)):
            total += item * i * x
            change(items, i)
        return total

    assert_agrees(f, (1.5,))


def test_a_loop_that_only_reads_its_long_list_stays_a_loop():
    def f(x):
        times, total = [0.1 * k for k in range(70)], 0.0
        for i, t in enumerate(times):
            total += np.sin(x * (t - times[i - 1]))
        return total

    assert_agrees(f, (1.5,))
    assert ops_of(f, 1.5)["sin"] == 1


def test_a_branch_may_use_a_frozen_distribution_and_write_to_a_log():
    def f(x):
        prior, log = scipy.stats.norm(0.5, 2.0), io.StringIO()
        log.write("start")
        if x > 0:
            log.write("positive")
            return prior.logpdf(x)
        return prior.logpdf(2 * x)

    assert_agrees(f, (1.5,), (-1.5,))


def test_max_over_tuples_whose_known_items_decide():
    def f(x):
        return max([(1, "low", x), (3, "high", x**3), (2, "middle", x**2)])[2]

    assert_agrees(f, (1.5,))


def test_max_over_tuples_whose_traced_items_decide():
    def f(x):
        return max([(x, "a"), (x**2, "b")])[0]

    assert_agrees(f, (1.5,), (0.5,), (2.0,), compilations=2)
    with pytest.raises(gs.TraceError, match="argmax"):
        gs.vmap(f)(np.array([1.5, 0.5]))
