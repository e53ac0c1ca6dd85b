"""An object that the function did not make is outside it, however it is reached."""

import abc
import collections
import contextvars
import dataclasses
import enum
import functools
import logging
import operator
import sys
import threading
import typing
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

import gradsmith as gs
from tests.capture.following import X, assert_sees


class Box:
    def __init__(self, content):
        self.content = content


class Settings:
    rate = 2.0


def as_a_dict_key(settings):
    amounts = {settings: 1.0}
    return lambda x: x * sum(s.rate * n for s, n in amounts.items())


def in_a_set(settings):
    members = {settings}
    return lambda x: x * sum(s.rate for s in members) * len(members)


def from_a_cached_function(settings):
    get = functools.cache(lambda: settings)
    return lambda x: x * get().rate


def by_a_weak_reference(settings):
    parent = weakref.ref(settings)
    return lambda x: x * parent().rate


def by_attrgetter(settings):
    return lambda x: x * operator.attrgetter("rate")(settings)


def from_a_context_variable(settings):
    current = contextvars.ContextVar("current", default=settings)
    return lambda x: x * current.get().rate


def from_a_default_factory(settings):
    @dataclasses.dataclass
    class State:
        rate: float = dataclasses.field(default_factory=lambda: settings.rate)

    return lambda x: x * State().rate


@pytest.mark.parametrize(
    "make",
    [
        as_a_dict_key,
        in_a_set,
        from_a_cached_function,
        by_a_weak_reference,
        by_attrgetter,
        from_a_context_variable,
        from_a_default_factory,
    ],
)
def test_a_new_float_is_used_without_compiling_again(make):
    settings = Settings()
    slope = gs.grad(make(settings))
    assert slope(1.0) == 2
    settings.rate, settings.unread = 3.0, "anything"
    assert slope(1.0) == 3
    assert slope.cache_info().misses == 1


def test_a_cached_number_lasts_until_its_cache_is_cleared():
    settings = Settings()
    rate = functools.cache(lambda power=1: settings.rate**power)
    slope = gs.grad(lambda x: x * rate(power=2))
    assert slope(1.0) == 4
    settings.rate = 3.0
    assert slope(1.0) == 4
    rate.cache_clear()
    assert slope(1.0) == 9


def test_a_cache_that_is_too_small_is_not_refilled_by_every_call():
    square = functools.lru_cache(maxsize=2)(lambda n: n * n)
    slope = gs.grad(lambda x: x * sum(square(n) for n in range(6)))
    assert slope(1.0) == 55
    misses = square.cache_info().misses
    assert slope(1.0) == 55
    assert square.cache_info().misses == misses


def test_a_singleton_may_be_made_by_the_first_call():
    class Single:
        instance, rate = None, 2.0

        def __new__(cls):
            if cls.instance is None:
                cls.instance = super().__new__(cls)
            return cls.instance

    def counts(x):
        Single().rate += 1
        return x

    assert_sees(
        lambda x: x * Single().rate,
        lambda: setattr(Single(), "rate", 3.0),
        lambda: setattr(Single, "instance", None),
    )
    with pytest.raises(gs.TraceError, match="outlives the call"):
        gs.jit(counts)(X)


def test_a_context_variable_may_be_set_for_a_while():
    scale = contextvars.ContextVar("scale")

    def f(x):
        outer = scale.get(1.0)
        token = scale.set(x * x)
        inner = scale.get()
        scale.reset(token)
        return outer * inner

    assert_sees(f, lambda: scale.set(2.0), lambda: scale.set(3.0), compilations=2)


def test_attributes_of_enumerations():
    class Planet(enum.Enum):
        EARTH = (5.0, [1.0])

        def __init__(self, mass, moons):
            self.mass = mass

    assert_sees(
        lambda x: x * Planet.EARTH.mass + Planet.EARTH.value[1][0],
        lambda: setattr(Planet.EARTH, "mass", 6.0),
        lambda: Planet.EARTH.value[1].__setitem__(0, 2.0),
        compilations=1,
    )


def test_flags_and_subclasses():
    class Term:
        pass

    stop, kinds = threading.Event(), []
    assert_sees(
        lambda x: x * sum(kind.weight for kind in Term.__subclasses__()) + stop.is_set(),
        stop.set,
        lambda: kinds.append(type("Drag", (Term,), {"weight": 2.0})),
    )


def test_objects_that_a_library_makes_for_the_call_can_be_changed():
    @dataclasses.dataclass
    class State:
        position: object
        steps: int = 0

    start = State(X.copy())

    def f(x):
        state = dataclasses.replace(start, position=x)
        state.steps += 1
        state.position = state.position * state.steps
        return state.position + start.position

    assert_sees(f, lambda: setattr(start, "steps", 4))


def test_a_write_through_any_route_is_made():
    box = Box(0)
    reference, keys = weakref.ref(box), {box: 1}

    def through_a_reference(x):
        reference().content += 1
        return x

    def through_a_key(x):
        for key in keys:
            key.content += 1
        return x

    for f in (through_a_reference, through_a_key):
        gs.jit(f)(X), gs.jit(f)(X)
    assert box.content == 4


def test_special_methods_that_a_class_gains():
    class Term:
        rate = 2.0

    term = Term()
    assert_sees(
        lambda x: x * Term().rate + bool(term),
        lambda: setattr(Term, "__len__", lambda self: 0),
        lambda: setattr(Term, "__init__", lambda self: setattr(self, "rate", 3.0)),
    )


def test_lookups_that_a_class_defines():
    class Rates(dict):
        fallback = 2.0

        def __missing__(self, key):
            return self.fallback

    class Sized:
        size = 1.0

        def __class_getitem__(cls, key):
            return cls.size

    class Forwarding:
        target = 1.0

        def __getattribute__(self, name):
            return type(self).target if name == "value" else object.__getattribute__(self, name)

    assert_sees(
        lambda x: x * Rates()["drag"] + Sized[0] + Forwarding().value,
        lambda: setattr(Rates, "fallback", 3.0),
        lambda: setattr(Sized, "size", 3.0),
        lambda: setattr(Forwarding, "target", 3.0),
    )


def test_inherited_methods_of_a_new_object():
    class Rates(collections.abc.Mapping):
        rate = 2.0
        __iter__ = __len__ = None

        def __getitem__(self, key):
            return self.rate

    assert_sees(lambda x: x * Rates().get("drag"), lambda: setattr(Rates, "rate", 3.0))


def test_abstract_classes_and_protocols_gain_members():
    class Label(abc.ABC):  # noqa: B024
        pass

    @typing.runtime_checkable
    class Weighted(typing.Protocol):
        weight: float

    box = Box(0)
    assert_sees(
        lambda x: x + isinstance("a", Label) + issubclass(int, Label) + isinstance(box, Weighted),
        lambda: Label.register(str),
        lambda: Label.register(int),
        lambda: setattr(box, "weight", 1.0),
    )


def test_the_layout_of_an_array():
    box = Box(np.arange(12.0).reshape(3, 4)[:, :2])
    assert_sees(lambda x: x * box.content.base[-1], lambda: box.content.base.__setitem__(-1, 5.0))
    assert_sees(
        lambda x: x * box.content.flags.writeable, lambda: box.content.setflags(write=False)
    )
    assert_sees(
        lambda x: x * box.content.ravel("K")[1],
        lambda: setattr(box, "content", np.asfortranarray(box.content)),
    )


def test_a_sparse_matrix_that_is_a_dict():
    matrix = scipy.sparse.dok_array(np.eye(3))
    assert_sees(lambda x: matrix @ x, lambda: matrix.__setitem__((0, 1), 2.0))


def test_what_the_process_holds(monkeypatch):
    thread, name = threading.current_thread(), f"{__name__}.verbose"
    monkeypatch.setattr(thread, "rate", 2.0, raising=False)
    logging.getLogger(name).setLevel(logging.ERROR)
    assert_sees(
        lambda x: (
            x * threading.current_thread().rate
            + len(sys.argv)
            + logging.getLogger(name).isEnabledFor(logging.INFO)
        ),
        lambda: setattr(thread, "rate", 3.0),
        lambda: monkeypatch.setattr(sys, "argv", [*sys.argv, "more"]),
        lambda: logging.getLogger(name).setLevel(logging.INFO),
    )


def test_a_callable_that_is_iterated_over():
    box = Box(2)
    read = lambda: box.content
    assert_sees(lambda x: x * next(iter(read, None)), lambda: setattr(box, "content", 3))


def test_the_tasks_of_an_executor_are_traced():
    settings = Settings()

    def f(x):
        with ThreadPoolExecutor(2) as pool:
            first = pool.submit(lambda: settings.rate * x)
            return first.result() + sum(pool.map(lambda n: n * settings.rate, range(3)))

    assert_sees(f, lambda: setattr(settings, "rate", 3.0), compilations=1)


def test_a_thread_is_refused():
    settings = Settings()

    def f(x):
        found = []
        thread = threading.Thread(target=lambda: found.append(settings.rate))
        thread.start()
        thread.join()
        return x * found[0]

    with pytest.raises(gs.TraceError, match="another thread"):
        gs.jit(f)(X)


@pytest.mark.parametrize(
    "scale",
    [
        lambda field: field.metadata["scale"],
        lambda field: field.metadata.get("scale", 1.0),
        lambda field: sum(field.metadata.values()),
    ],
)
def test_the_metadata_of_a_dataclass_field(scale):
    metadata = {"scale": 2.0}

    @dataclasses.dataclass
    class Body:
        mass: float = dataclasses.field(default=1.0, metadata=metadata)

    assert_sees(
        lambda x: x * sum(scale(field) for field in dataclasses.fields(Body())),
        lambda: metadata.update(scale=3.0),
    )


@pytest.mark.parametrize(
    "reader",
    [
        lambda table: lambda x: x * table["a"][0],
        lambda table: lambda x, kind=table.dtype: x + kind.names.index("a"),
        lambda table: lambda x, kinds=(table.dtype,): x + kinds[0].names.index("a"),
    ],
)
def test_the_fields_of_a_dtype_renamed_in_place(reader):
    table = np.array([(2.0, 3.0)], [("a", float), ("b", float)])
    assert_sees(reader(table), lambda: setattr(table.dtype, "names", ("b", "a")))


class Worker(threading.Thread):
    def run(self):
        self.rate = Settings.rate


@pytest.mark.parametrize(
    "start", [lambda worker: worker.start(), lambda worker: threading.Thread.start(worker)]
)
def test_a_thread_with_its_own_run_method_is_refused(start):
    def f(x):
        worker = Worker()
        start(worker)
        worker.join()
        return x * worker.rate

    with pytest.raises(gs.TraceError, match="another thread"):
        gs.jit(f)(X)


def test_a_callback_runs_only_in_a_copy_of_the_current_context():
    settings, earlier = Settings(), contextvars.copy_context()
    read = lambda: settings.rate
    for context in (contextvars.Context, lambda: earlier):
        with pytest.raises(gs.TraceError, match="copy_context"):
            gs.jit(lambda x: x * context().run(read))(X)
    assert_sees(
        lambda x: x * contextvars.copy_context().run(read), lambda: setattr(settings, "rate", 3.0)
    )


def test_a_librarys_object_may_override_a_default_of_its_class():
    p = np.polynomial.Polynomial([1.0, 2.0, 3.0])
    assert_sees(lambda x: p(x), lambda: setattr(p, "domain", np.array([0.0, 3.0])))


def test_a_property_that_is_read_after_a_write_may_be_replaced():
    class Model:
        scaled = property(lambda self: 2 * self.last)

        def __call__(self, x):
            self.last = x
            return self.scaled

    assert_sees(Model(), lambda: setattr(Model, "scaled", property(lambda self: 7 * self.last)))
