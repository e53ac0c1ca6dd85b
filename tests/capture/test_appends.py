"""Loops that append to lists stay loops, and the lists then behave as Python's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs
from tests.capture.agreeing import assert_agrees, ops_of

P = np.array([0.9, 0.3])
STEPS = 60
BACKENDS = ["numpy", pytest.param("native", marks=pytest.mark.native)]


def step(y, p):
    return y + 0.05 * np.sin(p * y[::-1] + 1)


def weighted(values):
    return np.sum(np.cos(np.arange(values.size)).reshape(values.shape) * values**2)


def simulate(p, steps=STEPS):
    y = np.array([0.9, 0.1])
    states = [y]
    for _ in range(steps):
        y = step(y, p)
        states.append(y)
    return states


def joins(p):
    states = simulate(p)
    total = weighted(np.array(states)) + weighted(np.stack(states[5:], axis=1))
    total += weighted(np.concatenate(states[::-2])) + weighted(np.vstack(states))
    return total + weighted(sum(states)) + states[7][0] * states[-1][1] * len(states)


def iterates(p):
    total = 0.0
    for y in simulate(p):
        total = 0.9 * total + y[0] * y[1]
    return total


def looks_back(p):
    states = [p, 1.1 * p]
    for i in range(1, STEPS):
        states.append(step(states[i], p) - 0.1 * states[-2] / len(states))
    return weighted(np.array(states))


def appends_pairs(p):
    t, y, log = 0, p[0], {"pairs": []}
    for _ in range(STEPS):
        log["pairs"].append((t, y))
        t, y = t + 0.1, np.sin(y * p[1] + t)
    return weighted(np.array(log["pairs"]))


def appends_every_tenth(p):
    y, states = p, []
    for i in range(STEPS):
        y = step(y, p)
        if i % 10 == 0:
            states.append(y)
    return weighted(np.array(states))


def grows_until_large(p):
    path = [p[0]]
    while path[-1] < 5:
        path.append(path[-1] * (1 + p[1]))
    return path[-1]


def stops_early(p):
    y, states = p, [p]
    while True:
        y = y + 0.1 * p
        if y[0] > 3.3 or len(states) > 100:
            break
        states.append(y)
    states.append(2 * y)
    total = weighted(np.stack(states[1:])) + states[-2][1] * len(states) + sum(states)[0]
    for state in states:
        total = total + state[0] ** 2
    return total * isinstance(states, list)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "f",
    [
        joins,
        iterates,
        looks_back,
        appends_pairs,
        appends_every_tenth,
        grows_until_large,
        stops_early,
    ],
)
def test_it_stays_a_loop(f, backend):
    assert_agrees(f, (P,), (1.7 * P,), backend=backend)
    assert max(ops_of(f, P).values()) < STEPS


def test_the_graph_does_not_grow_with_the_steps():
    def loss(p, steps):
        return np.sum(np.array(simulate(p, steps)) ** 2)

    assert ops_of(loss, P, 50) == ops_of(loss, P, 5000)


def halvings(p):
    path = [p[0]]
    while path[-1] > 0.1:
        path.append(path[-1] / 2)
    return path


@pytest.mark.parametrize("f", [simulate, halvings])
def test_the_list_can_be_returned(f):
    compiled = gs.jit(f)
    for p in (P, 3 * P):
        result = compiled(p)
        assert type(result) is list
        assert_allclose(result, f(p))


def test_a_write_to_the_last_item_by_its_other_name_shows_in_the_list():
    def f(p):
        y, states = p * 1.0, []
        for _ in range(40):
            y = y * p
            states.append(y)
        y[0] = 3.0
        return weighted(np.array(states))

    assert_agrees(f, (P,), optimize="none")


def test_a_list_of_traced_length_is_seen_by_its_other_name():
    def f(p):
        path = [p[0]]
        both = (path, 2)
        while path[-1] < 2:
            path.append(path[-1] * 1.5)
        return p[1] * len(both[0])

    assert_agrees(f, (P,), (1.7 * P,), compilations=2)


@pytest.mark.parametrize("join", [sum, lambda kept: np.sum(kept, axis=0), np.array])
def test_a_list_of_arrays_that_stays_empty_has_lost_their_shape(join):
    def f(p):
        kept = []
        for i in range(STEPS):
            if p[0] * i > 30:
                kept.append(p * i)
        return join(kept) + p[1]

    compiled = gs.jit(f)
    for p in (P, P / 10, 2 * P, P / 20):
        assert_allclose(compiled(p), f(p), strict=True)


def test_listed_ints_and_flags_that_no_input_decides_give_fixed_lengths():
    def f(x):
        sizes, flags, y = [], [], x
        for i in range(40):
            sizes.append(i % 3 + 1)
            flags.append(i == 3)
            y = np.sin(y)
        row = np.outer(x, y)[: sizes[0]].squeeze()
        return np.ones(sizes[3]) * row.sum(axis=0) * x[np.array(flags)[1:4]] * y

    xs = np.array([[0.3, 0.8, 0.6], [1.3, 0.2, 0.5]])
    np.testing.assert_allclose(gs.vmap(f)(xs), [f(x) for x in xs])
    assert gs.jit(f).lower(xs[0]).graph.op_counts()["sin"] < 4
