"""Derivatives that are zero, or lost, against their author's intent give an `AccuracyWarning`."""

import dataclasses
import functools
import inspect
import warnings

import numpy as np
import pytest

import gradsmith as gs

pytestmark = pytest.mark.filterwarnings("error::gradsmith.AccuracyWarning")


def by_tuple(a):
    low, high = 0.0, 10.0
    while high - low > 1e-13:
        middle = (low + high) / 2
        low, high = (low, middle) if middle * middle > a else (middle, high)
    return low


def by_if(a, steps=50):
    low, high = 0.0, 10.0
    for _ in range(steps):
        middle = (low + high) / 2
        if middle**2 - a > 0:
            high = middle
        else:
            low = middle
    return (low + high) / 2


def by_where(a):
    low, high = np.zeros(2), np.full(2, 10.0)
    for _ in range(40):
        middle = (low + high) / 2
        above = middle**2 > a * np.array([1.0, 2.0])
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return np.sum(low)


def by_signs(f, low, high):
    at_low = f(low)
    for _ in range(100):
        middle = (low + high) / 2
        value = f(middle)
        if abs(value) < 1e-12:
            return middle
        if np.sign(value) == np.sign(at_low):
            low, at_low = middle, value
        else:
            high = middle
    return middle


def by_halved_steps(a):
    x = 5.0
    for i in range(40):
        x -= np.sign(x * x - a) * 2.5 * 0.5**i
    return x


def golden_section(a):
    ratio, low, high = (5**0.5 - 1) / 2, 0.0, 10.0
    while abs(high - low) > 1e-9:
        left, right = high - ratio * (high - low), low + ratio * (high - low)
        if (left - a) ** 2 < (right - a) ** 2:
            high = right
        else:
            low = left
    return low


def by_stepping(a):
    x = 0.0
    while x * x < a:
        x += 0.01
    return x


def by_while_loop(a):
    def halve(ends):
        middle = (ends[0] + ends[1]) / 2
        return gs.cond(middle**2 > a, lambda: (ends[0], middle), lambda: (middle, ends[1]))

    return gs.while_loop(lambda ends: ends[1] - ends[0] > 1e-9, halve, (0.0, 10.0))[0]


def with_break(a):
    low, high = 0.0, 10.0
    while True:
        middle = (low + high) / 2
        if high - low < 1e-12:
            break
        low, high = (low, middle) if middle * middle > a else (middle, high)
    return middle


def carrying_the_target(a):
    def halve(state):
        low, high, target = state
        middle = (low + high) / 2
        above = middle**2 > target
        return np.where(above, low, middle), np.where(above, middle, high), abs(target)

    return gs.while_loop(lambda state: state[1] - state[0] > 1e-9, halve, (0.0, 10.0, a))[0]


SEARCHES = {
    "break": with_break,
    "carried target": carrying_the_target,
    "tuple": by_tuple,
    "if": by_if,
    "unrolled": lambda a: by_if(a, 4),
    "where": by_where,
    "helper": lambda a: np.exp(by_signs(lambda x: x * x - a, 0.0, 9.0)),
    "bracket from the argument": lambda a: by_signs(lambda x: x * x - a, 0.0, 1 + a),
    "under vmap": lambda a: gs.vmap(by_if)(a * np.ones(20)).sum(),
    "halved steps": by_halved_steps,
    "golden section": golden_section,
    "stepping": by_stepping,
    "while_loop": by_while_loop,
}


@pytest.mark.parametrize("f", SEARCHES.values(), ids=SEARCHES)
def test_a_search_warns(f):
    with pytest.warns(gs.AccuracyWarning, match="comparisons.*gs.implicit") as caught:
        gs.grad(f)(4.0)
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.parametrize(
    "derive",
    [
        lambda f: gs.jvp(f, (4.0,), (1.0,)),
        lambda f: gs.vjp(f, 4.0),
        lambda f: gs.jacobian(f)(4.0),
        lambda f: gs.hessian(f)(4.0),
        lambda f: gs.vmap(gs.grad(f))(np.array([2.0, 4.0])),
        lambda f: gs.grad(lambda a: (f(a), a), has_aux=True)(4.0),
        lambda f: gs.grad(f).lower(4.0),
    ],
)
def test_every_derivative_warns_and_names_the_loop(derive):
    line = inspect.getsourcelines(by_if)[1] + 2
    for _ in range(2):  # the second finds the first one's compilation
        with pytest.warns(gs.AccuracyWarning, match=f"py:{line}\\)") as caught:
            derive(by_if)
        assert {warning.lineno for warning in caught} == {line}


def by_recursion(a, low=0.0, high=10.0):
    middle = (low + high) / 2
    if high - low < 1e-4:
        return middle
    if middle * middle > a:
        return by_recursion(a, low, middle)
    return by_recursion(a, middle, high)


def test_a_search_whose_tests_are_followed_warns():
    with pytest.warns(gs.AccuracyWarning, match=r"argument 0\[1\] steers") as caught:
        gs.grad(lambda p: p[0] * by_recursion(p[1]))(np.array([2.0, 4.0]))
    assert [warning.lineno for warning in caught] == [inspect.getsourcelines(by_recursion)[1] + 4]
    slope = gs.grad(lambda a: gs.implicit(lambda x: x * x - a, by_recursion(a)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no root")
        assert slope(4.0) == pytest.approx(0.25, rel=1e-3)


def test_followed_tests_that_only_sort_values_do_not_warn():
    knots = np.geomspace(1e3, 1e-3, 12).tolist()
    assert gs.grad(lambda a: sum([knot for knot in knots if knot > a]))(2e-3) == 0


def test_a_search_by_copysign_warns():
    def root(a):
        x, step = 0.0, 2.0
        for _ in range(40):
            x, step = x + np.copysign(step, a - x * x), step / 2
        return x

    with pytest.warns(gs.AccuracyWarning, match="comparisons"):
        gs.grad(root)(2.0)


def test_the_warning_names_the_parameter():
    with pytest.warns(gs.AccuracyWarning, match=r"argument 0\[1\]"):
        gs.grad(lambda p: p[0] * by_if(p[1]))(np.array([2.0, 4.0]))
    with pytest.warns(gs.AccuracyWarning, match=r"argument 0\['area'\]"):
        gs.grad(lambda p: p["scale"] * by_if(p["area"]))({"scale": 2.0, "area": 4.0})


def test_a_search_inside_a_smooth_loop_is_named():
    def relax(rate, a):
        y = 1.0
        for i in range(12):
            y = rate * y + by_if(a + i)
        return y

    with pytest.warns(gs.AccuracyWarning, match="argument 1") as caught:
        gs.grad(relax, (0, 1))(0.5, 4.0)
    assert [warning.lineno for warning in caught] == [inspect.getsourcelines(by_if)[1] + 2]


def test_the_default_filter_shows_it_once():
    slope = gs.grad(by_if)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        slope(4.0), slope(5.0), slope(6.0)
    assert len(caught) == 1


def polished(a):
    x = by_if(a)
    return x - (x * x - a) / (2 * x)


def newton(a, tolerance):
    x = a
    while abs(x * x - a) > tolerance:
        x = (x + a / x) / 2
    return x


def above(x, threshold):
    total = 0.0
    for value in x:
        if value > threshold:
            total += value**2
        else:
            total += 1.0
    return total


def folded(x):
    for _ in range(12):
        x = 2 * x if x < 1 else x / 4
    return x


def test_the_way_out_is_right_and_silent():
    assert gs.grad(polished)(4.0) == pytest.approx(0.25)
    assert gs.grad(lambda a: gs.stop_gradient(by_if(a)))(4.0) == 0
    root = gs.custom_vjp(by_if, lambda g, out, a: (g / (2 * out),))
    assert gs.grad(root)(4.0) == pytest.approx(0.25)


def test_piecewise_code_does_not_warn():
    x = np.linspace(0, 1, 12)
    assert gs.grad(lambda a: 1.0 if a > 0 else 2.0)(1.0) == 0
    assert gs.grad(above, 1)(x, 0.5) == gs.grad(above, 1)(x[:5], 0.5) == 0
    assert gs.grad(newton, (0, 1))(4.0, 1e-12) == pytest.approx((0.25, 0))
    assert gs.grad(gs.grad(folded))(0.3) == gs.hessian(folded)(0.3) == 0
    assert gs.grad(lambda s, a: s * by_if(a))(1.0, 4.0) == pytest.approx(2)
    assert gs.jvp(lambda s, a: s * by_if(a), (1.0, 4.0), (1.0, None))[1] == pytest.approx(2)
    assert gs.jit(by_if)(4.0) == pytest.approx(2)


def by_series(a, tolerance):
    term, total, k = 1.0, 0.0, 0
    while term > tolerance:
        total, k = total + term, k + 1
        term *= a / k
    return np.log(total)


def by_residual(a, tolerance):
    x = np.zeros(2)
    for _ in range(100):
        residual = x - a
        if residual @ residual < tolerance**2:
            break
        x = x - 0.5 * residual
    return x[0]


def with_a_schedule(a, tolerance):
    x, rate = np.zeros(2), 0.9
    while np.linalg.norm(x - a) > tolerance:
        x, rate = x - rate * (x - a), 0.99 * rate
    return x[0]


@pytest.mark.parametrize("f", [by_series, by_residual, with_a_schedule])
def test_a_tolerance_does_not_warn(f):
    assert gs.grad(f, (0, 1))(2.0, 1e-12) == pytest.approx((1, 0))


def test_carries_that_keep_their_start_do_not_warn():
    def f(x):
        total, v = np.exp(x[1]), x[0]
        while v > x[0] - 2.5:
            total, v = 0.5 * total + 2 * np.exp(v), v - 1
        return np.log(total)

    gs.check_grads(f, (np.array([0.3, 0.7]),), order=1)


def test_looking_up_a_table_does_not_warn():
    table = np.linspace(0, 1, 12)

    def below(a):
        low, high = 0, 11
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if table[middle] > a else (middle, high)
        return table[low]

    def at_largest(x):
        best, position = -np.inf, 0
        for i in range(len(x)):
            if x[i] > best:
                best, position = x[i], i
        return table[position]

    assert gs.grad(below)(0.5) == 0
    assert not gs.grad(at_largest)(np.sin(5 * table)).any()


@dataclasses.dataclass
class Kernel:
    log_length: float

    def __post_init__(self):
        self.length = np.exp(self.log_length)

    @functools.cached_property
    def width(self):
        return 2 * np.exp(self.log_length)


@dataclasses.dataclass(frozen=True)
class Frozen:
    log_length: float
    length: float = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "length", np.exp(self.log_length))


@pytest.mark.parametrize("kind", [Kernel, Frozen])
def test_a_gradient_on_a_derived_attribute_warns(kind):
    with pytest.warns(gs.AccuracyWarning, match="length.*property") as caught:
        gs.grad(lambda p: p["kernel"].length ** 2)({"kernel": kind(0.5)})
    assert caught[0].lineno == inspect.getsourcelines(kind.__post_init__)[1] + 1


def test_a_derived_attribute_that_gets_no_gradient_does_not_warn():
    assert gs.grad(lambda k: k.width)(Kernel(0.0)).log_length == 2
    assert gs.grad(lambda x, k: x * k.length)(1.0, Kernel(0.0)) == 1
    assert gs.grad(lambda x: Kernel(x).length)(0.0) == 1


@dataclasses.dataclass
class Model:
    weights: np.ndarray
    mean: np.ndarray
    calls: int = 0

    def counts(self):
        self.calls += 1
        return np.sum(self.weights**2)

    def averages(self):
        self.mean += 0.1 * self.weights
        return np.sum(self.weights**2)

    def remembers(self):
        self.last = np.sum(self.weights**2)
        return self.last


@pytest.mark.parametrize(
    ("method", "name"),
    [(Model.counts, "calls"), (Model.averages, "mean"), (Model.remembers, "last")],
)
def test_a_dropped_update_warns(method, name):
    with pytest.warns(gs.AccuracyWarning, match=f"Model.{name}.*has_aux") as caught:
        gs.grad(method)(Model(np.ones(2), np.zeros(2)))
    assert caught[0].lineno == inspect.getsourcelines(method)[1] + 1


@pytest.mark.parametrize("method", [Model.counts, Model.averages])
def test_an_update_that_is_returned_does_not_warn(method):
    step = gs.grad(lambda model: (method(model), model), has_aux=True)
    _, after = step(Model(np.ones(2), np.zeros(2)))
    assert after.calls == 1 or after.mean[0] == 0.1
