"""Long loops that build or run over Python lists stay loops where that is exact."""

import itertools

import numpy as np
import pytest
from agreeing import assert_agrees, ops_of

import gradsmith as gs

P = np.array([0.9, 0.3])
N = 70


def step(y, p):
    return y + 0.05 * np.array([-p[0] * y[0] * y[1], p[0] * y[0] * y[1] - p[1] * y[1]])


def weighted(values):
    return np.sum(np.cos(np.arange(values.size)).reshape(values.shape) * values**2)


def appends_after(p):
    y = np.array([0.9, 0.1])
    states, times = [y], []
    for i in range(N):
        y = step(y, p)
        states.append(y)
        times.append(0.05 * i)
    return weighted(np.array(states)) + times[3] * y[0] + np.sum(times) * states[5][1]


def appends_before(p):
    y, states = np.array([0.9, 0.1]), []
    for _ in range(N):
        states.append(y)
        y = step(y, p)
    return weighted(np.stack(states, axis=1)) + weighted(np.vstack(states[10:]))


def reads_the_last(p):
    states = [np.array([0.9, 0.1])]
    for _ in range(N):
        states.append(step(states[-1], p))
    return weighted(np.asarray(states))


def appends_copies_twice(p):
    y, states = np.array([0.9, 0.1]), []
    for _ in range(N):
        y[:] = step(y, p)
        states.append(y.copy())
        states.append(2 * y)
    y[0] = 0.0
    return weighted(sum(states[::2][:3]) + states[-1]) + y[1]


def starts_from_an_int(p):
    total, sums = 0, []
    for i in range(N):
        sums.append(total)
        total = total + np.sin(i * p[0])
    return weighted(np.array(sums))


def appends_pairs(p):
    pairs = []
    for t in np.linspace(0, 1, N):
        pairs.append((t * p[0], np.sin(t * p)))
    return pairs[7][0] * pairs[-1][1][1]


def comprehends(p):
    table = np.array([np.sin(row * p) for row in np.linspace(0, 1, 2 * N).reshape(N, 2)])
    return sum(np.linalg.norm(table[i + 1] - table[i]) for i in range(N - 1))


def filters(p):
    return sum(v * v for v in np.sin(np.arange(N) * p[0]) if v > 0.25)


def runs_over_tuples(p):
    grid, total = np.outer(np.arange(12.0) * p[0], np.arange(12.0) + p[1]), 0.0
    for i, j in np.ndindex(grid.shape):
        total += np.sin(grid[i, j]) * (i - j)
    for k, (i, j) in enumerate(itertools.combinations(range(12), 2)):
        total += np.cos(grid[i, j] + k)
    return total


@pytest.mark.parametrize(
    "f",
    [
        appends_after,
        appends_before,
        reads_the_last,
        appends_copies_twice,
        starts_from_an_int,
        appends_pairs,
        comprehends,
        filters,
        runs_over_tuples,
    ],
)
def test_it_stays_a_loop(f):
    assert_agrees(f, (P,), (2 * P,))
    counts = ops_of(f, P)
    assert counts["scan"] and max(counts.values()) < N / 2


def appends_one_array(p):
    y, states = p * 1.0, []
    for _ in range(N):
        y *= 0.99
        states.append(y)
    return weighted(np.array(states))


def changes_it_next_trip(p):
    y, states = p * 1.0, []
    for _ in range(N):
        y[0] *= 0.5
        y = y + p
        states.append(y)
    return weighted(np.array(states))


def changes_it_at_once(p):
    states = []
    for i in range(N):
        y = p * i
        states.append(y)
        y[0] = 1.0
    return weighted(np.array(states))


def appends_views(p):
    table, rows = np.outer(np.arange(N), p), []
    for row in table:
        rows.append(row)
    table *= p
    return weighted(np.array(rows))


def reads_it_by_another_name(p):
    values = alias = [p[0]]
    for _ in range(N):
        values.append(p[1] * len(alias))
    return weighted(np.array(values))


def reads_it_in_a_helper(p):
    values = [p[0]]
    count = lambda: len(values)
    for _ in range(N):
        values.append(p[1] * count())
    return weighted(np.array(values))


def builds_sizes(p):
    sizes = [1 + i % 3 for i in range(N)]
    return np.sum(np.ones(sizes[5]).reshape(sizes[2], -1)) * p[0]


def binds_late(p):
    terms = [lambda: v for v in np.arange(N) * p[0]]
    return terms[1]()


@pytest.mark.parametrize(
    "f",
    [
        appends_one_array,
        changes_it_next_trip,
        changes_it_at_once,
        appends_views,
        reads_it_by_another_name,
        reads_it_in_a_helper,
        builds_sizes,
        binds_late,
    ],
)
def test_a_list_that_needs_its_real_items_gets_them(f):
    assert_agrees(f, (P,), optimize="none")


def test_a_write_to_the_last_item_by_its_other_name_is_refused():
    def f(p):
        y, states = p * 1.0, []
        for _ in range(N):
            y = step(y, p)
            states.append(y)
        y[0] = 0.0
        return weighted(np.array(states))

    with pytest.raises(gs.TraceError, match=r"\.copy\(\)"):
        gs.jit(f)(P)
