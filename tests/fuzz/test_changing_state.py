"""Random chains of outside objects, changed between calls, against the plain function."""

import os
import random
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs
from tests.fuzz.outside_state import READINGS, ROUTES, Box

X = np.array([1.0, -2.0, 3.0])
CALLS = 4


@pytest.fixture(autouse=True)
def restored_environment():
    with mock.patch.dict(os.environ):
        yield


class Chain:
    """Routes that lead one through another to the subject of a reading."""

    def __init__(self, route_names, reading_name):
        self.names = route_names, reading_name
        self.rest = Chain(route_names[1:], reading_name) if route_names else None
        if self.rest is None:
            self.reading = READINGS[reading_name]()
            self.handle, self.read = self.reading.subject, self.reading.read
            return
        # The box suits every route, since it can be hashed and weakly referred to.
        self.boxes = [Box(self.rest.handle)]
        self.route = ROUTES[route_names[0]](self.boxes[0])
        follow, read_rest = self.route.follow, self.rest.read
        self.handle = self.route.handle
        self.read = lambda handle, x: read_rest(follow(handle).content, x)

    def change(self, depth, n):
        """Replace all beyond this many routes, and change what is read at the end."""
        if self.rest is None:
            self.reading.change(n)
            return
        if depth == 0:
            self.rest = Chain(*self.rest.names)
            self.boxes.append(Box(self.rest.handle))
            self.route.redirect(self.boxes[-1])
        self.rest.change(depth - 1, n)


def from_a_closure(read, handle):
    return lambda x: read(handle, x), ()


def from_a_default(read, handle):
    return lambda x, handle=handle: read(handle, x), ()


def from_an_argument(read, handle):
    return lambda x, box: read(box.content, x), (Box(handle),)


def in_a_branch(read, handle):
    return lambda x: read(handle, x) if x[0] > 0 else x, ()


def in_a_loop(read, handle):
    def f(x):
        total = np.zeros(3)
        for _ in range(10):
            total = total + read(handle, x)
        return total

    return f, ()


USES = [from_a_closure, from_a_default, from_an_argument, in_a_branch, in_a_loop]


@pytest.mark.seeds(quick=60, long=1000)
def test_every_call_sees_the_state_of_its_moment(seed):
    rng = random.Random(seed)
    routes = rng.choices(sorted(ROUTES), k=rng.randint(1, 3))
    chain = Chain(routes, rng.choice(sorted(READINGS)))
    use = rng.choice(USES)
    f, args = use(chain.read, chain.handle)
    compiled = gs.jit(f, optimize="none")
    compiled.cache_clear()
    history = [use.__name__, chain.names]
    for _ in range(CALLS):
        assert_allclose(compiled(X, *args), f(X, *args), err_msg=str(history))
        misses = compiled.cache_info().misses
        compiled(X, *args)
        assert compiled.cache_info().misses == misses, history
        history.append((rng.randint(0, 2 * len(routes)), rng.randint(1, 6)))
        chain.change(*history[-1])


def assert_follows(f, *changes):
    compiled = gs.jit(f, optimize="none")
    compiled.cache_clear()
    assert_allclose(compiled(X), f(X))
    for change in changes:
        before = f(X)
        change()
        assert not np.array_equal(f(X), before)
        assert_allclose(compiled(X), f(X))


def without_source(read, handle):
    return eval("lambda x: read(handle, x)", {"read": read, "handle": handle}), ()


# Only tracing can tell what a library's registry is asked for.
ROUTES_ALONE = [(name, from_a_closure) for name in ROUTES]
ROUTES_ALONE += [(name, without_source) for name in ROUTES if name != "registry_of_a_library"]


@pytest.mark.parametrize(("name", "use"), ROUTES_ALONE)
def test_each_route_alone(name, use):
    first, second = Box(2.0), Box(5.0)
    handle, follow, redirect = ROUTES[name](first)
    assert_follows(
        use(lambda handle, x: follow(handle).content * x, handle)[0],
        lambda: setattr(first, "content", 3.0),
        lambda: redirect(second),
        lambda: setattr(second, "content", 7.0),
    )


@pytest.mark.parametrize("use", [from_a_closure, without_source])
@pytest.mark.parametrize("name", READINGS)
def test_each_reading_alone(name, use):
    subject, read, change = READINGS[name]()
    assert_follows(use(read, subject)[0], lambda: change(1), lambda: change(2))
