"""Ways to reach an outside object, and things to read from one. Any of them can be combined.

A route takes an object and gives a `Route`. A reading takes nothing and gives a `Reading`.
"""

import argparse
import collections
import concurrent.futures
import contextvars
import copy
import dataclasses
import enum
import functools
import io
import itertools
import logging
import math
import operator
import os
import queue
import string
import threading
import types
import typing
import weakref

import numpy as np
import pandas as pd

ROUTES, READINGS = {}, {}


class Route(typing.NamedTuple):
    handle: object
    follow: typing.Callable  # from the handle to the object
    redirect: typing.Callable  # makes the handle lead to another object


class Reading(typing.NamedTuple):
    subject: object
    read: typing.Callable  # from the subject and an array to an array
    change: typing.Callable  # takes a positive int, and changes what is read


class Box:
    def __init__(self, content=None):
        self.content = content


def route(function):
    ROUTES[function.__name__] = function
    return function


def reading(function):
    READINGS[function.__name__] = function
    return function


def setter(owner, name="content"):
    return functools.partial(setattr, owner, name)


def refiller(container, wrap):
    return lambda new: (container.clear(), container.update(wrap(new)))


def attribute_route(name, make):
    def build(target):
        holder = make()
        holder.content = target
        return Route(holder, lambda holder: holder.content, setter(holder))

    ROUTES[name] = build


class Slotted:
    __slots__ = ("content",)


attribute_route("attribute", Box)
attribute_route("slot", Slotted)
attribute_route("namespace", types.SimpleNamespace)
attribute_route("parsed_arguments", argparse.Namespace)
attribute_route("thread_local", threading.local)
attribute_route("class_attribute", lambda: type("Holder", (), {}))
attribute_route("function_attribute", lambda: lambda: None)
attribute_route("partial_attribute", lambda: functools.partial(abs))
attribute_route("module", lambda: types.ModuleType("settings_of_a_user"))
attribute_route("enum_attribute", lambda: enum.Enum("Kind", "A B", module=__name__).A)
attribute_route("attribute_of_a_logger", lambda: logging.Logger("log"))


def item_route(name, make, follow, show=lambda items: items):
    def build(target):
        items = make({"key": target})
        handle = show(items)
        return Route(handle, follow, functools.partial(items.__setitem__, "key"))

    ROUTES[name] = build


class Table(dict):
    pass


item_route("item", dict, lambda items: items["key"])
item_route("get", dict, lambda items: items.get("key"))
item_route("dict_subclass", Table, lambda items: dict(items)["key"])
item_route("keywords", dict, lambda items: (lambda key: key)(**items))
item_route("itemgetter", dict, lambda items: operator.itemgetter("key")(items))
item_route("chain_map", collections.ChainMap, lambda items: items["key"])
item_route("user_dict", collections.UserDict, lambda items: items.get("key"))
item_route("weak_values", weakref.WeakValueDictionary, lambda items: items["key"])
item_route("mapping_proxy", dict, lambda items: items["key"], types.MappingProxyType)
item_route("values_view", dict, lambda view: next(iter(view)), dict.values)
item_route("items_view", dict, lambda view: dict(view)["key"], dict.items)


def member_route(name, make, follow, show=lambda members: members):
    def build(target):
        members = make([target])
        return Route(show(members), follow, refiller(members, lambda new: make([new])))

    ROUTES[name] = build


def weak_keys(keys):
    return weakref.WeakKeyDictionary(dict.fromkeys(keys))


def pairs_as_keys(keys):
    return {(0, key): 1.0 for key in keys}


member_route("dict_key", dict.fromkeys, lambda keys: next(iter(keys)))
member_route("keys_view", dict.fromkeys, lambda view: [*view].pop(), dict.keys)
member_route("part_of_a_key", pairs_as_keys, lambda keys: [key for _, key in keys].pop())
member_route("set_member", set, lambda members: [*members].pop())
member_route("weak_set", weakref.WeakSet, lambda members: [*members].pop())
member_route("weak_keys", weak_keys, lambda keys: [*keys].pop())


def sequence_route(name, make, follow):
    def build(target):
        items = make([target])
        return Route(items, follow, functools.partial(items.__setitem__, 0))

    ROUTES[name] = build


def object_array(items):
    array = np.empty(1, object)
    array[0] = items[0]
    return array


sequence_route("deque", collections.deque, lambda items: items[-1])
sequence_route("user_list", collections.UserList, lambda items: items[0])
sequence_route("object_array", object_array, lambda items: items[0])
sequence_route("chain", list, lambda items: next(itertools.chain(items)))
sequence_route("sorted", list, lambda items: sorted(items, key=id).pop())


def boxed_route(name, make, follow):
    """A route by something that cannot change, held in a box that can."""

    def build(target):
        box = Box(make(target))
        return Route(box, lambda box: follow(box.content), lambda new: setter(box)(make(new)))

    ROUTES[name] = build


def dataclass_with(**options):
    field = dataclasses.field(**options)
    return dataclasses.make_dataclass("State", [("content", object, field)])


def named_tuple_with(default):
    return collections.namedtuple("State", "content", defaults=[default])


def finished(result):
    future = concurrent.futures.Future()
    future.set_result(result)
    return future


def content_of_new(kind):
    return kind().content


boxed_route("frozen_set", lambda x: frozenset([x]), lambda members: [*members].pop())
boxed_route("weak_reference", weakref.ref, lambda reference: reference())
boxed_route("weak_proxy", weakref.proxy, lambda proxy: proxy)
boxed_route("partial", lambda x: functools.partial(lambda y: y, x), lambda get: get())
boxed_route("default", lambda x: lambda y=x: y, lambda get: get())
boxed_route("cell", types.CellType, lambda cell: cell.cell_contents)
boxed_route("attrgetter", Box, lambda box: operator.attrgetter("content")(box))
boxed_route("mapped_getter", Box, lambda box: next(map(operator.attrgetter("content"), [box])))
boxed_route("methodcaller", lambda x: {0: x}, lambda d: operator.methodcaller("get", 0)(d))
boxed_route("reduce", Box, lambda box: functools.reduce(getattr, ["content"], box))
boxed_route("slot_wrapper", lambda x: (x,).__getitem__, lambda get: get(0))
boxed_route("future", finished, lambda future: future.result())
boxed_route("cell_of_a_series", lambda x: pd.Series([x]), lambda series: series[0])
boxed_route("python_ufunc", lambda x: np.frompyfunc(lambda _: x, 1, 1), lambda ufunc: ufunc(0))
copy.copy(Box(None))  # the first copy adds `__slotnames__` to the class, which is a change
boxed_route("shallow_copy", Box, lambda box: copy.copy(box).content)
boxed_route("dataclass_default", lambda x: dataclass_with(default=x), content_of_new)
boxed_route("factory", lambda x: dataclass_with(default_factory=lambda: x), content_of_new)
boxed_route(
    "factory_of_a_hidden_field",
    lambda x: dataclass_with(default_factory=lambda: x, init=False),
    content_of_new,
)
boxed_route("named_tuple_default", named_tuple_with, content_of_new)


@route
def by_property(target):
    class Holder:
        @property
        def content(self):
            return box.content

    box = Box(target)
    return Route(Holder, content_of_new, setter(box))


@route
def by_descriptor(target):
    class Stored(Box):
        def __get__(self, instance, kind):
            return self.content

    stored = Stored(target)
    return Route(type("Holder", (), {"content": stored}), content_of_new, setter(stored))


@route
def context_variable(target):
    variable = contextvars.ContextVar("current")
    variable.set(target)
    return Route(variable, lambda variable: variable.get(), variable.set)


@route
def cached_getter(target):
    hidden = [target]
    get = functools.lru_cache(lambda name: hidden[0])
    redirect = lambda new: (hidden.__setitem__(0, new), get.cache_clear())
    return Route(get, lambda get: get("default"), redirect)


@route
def singleton(target):
    class Single:
        instance = None

        def __new__(cls):
            if cls.instance is None:
                cls.instance = super().__new__(cls)
            return cls.instance

    Single().content = target
    return Route(Single, content_of_new, setter(Single()))


@route
def singleton_by_metaclass(target):
    instances = {}

    class Once(type):
        def __call__(cls):
            if cls not in instances:
                instances[cls] = super().__call__()
            return instances[cls]

    kind = Once("Single", (), {})
    kind().content = target
    return Route(kind, content_of_new, setter(kind()))


_SERIALS = itertools.count()


@route
def registry_of_a_library(target):
    name = f"outside_state.{next(_SERIALS)}"
    box = logging.getLogger(name).box = Box(target)
    return Route(name, lambda name: logging.getLogger(name).box.content, setter(box))


@route
def attrs_of_a_frame(target):
    frame = pd.DataFrame({"a": [1.0]})
    frame.attrs["key"] = target
    return Route(frame, lambda f: f.attrs["key"], functools.partial(frame.attrs.__setitem__, "key"))


def content_reading(name, make, read):
    """A reading of the attribute `content`, which is `make(n)` after the change `n`."""

    def build():
        box = Box(make(0))
        return Reading(box, lambda box, x: read(box.content, x), lambda n: setter(box)(make(n)))

    READINGS[name] = build


def kind_of(value):
    return {bool: 2.0, int: 3.0, float: 5.0}[type(value)]


def first(items):
    return next(iter(items))


ONES = (1, True, 1.0)
content_reading("float", lambda n: n + 0.5, lambda rate, x: rate * x)
content_reading("int", lambda n: n + 2, lambda count, x: count * x)
content_reading("text", lambda n: "a" * n, lambda text, x: len(text) + x)
content_reading("array", lambda n: np.arange(3.0) + n, lambda weights, x: weights * x)
content_reading("function", lambda n: (np.sin, np.cos, np.exp)[n % 3], lambda f, x: f(x))
content_reading("type_of_a_key", lambda n: {ONES[n % 3]: 0}, lambda d, x: kind_of(first(d)) * x)
content_reading("type_of_a_member", lambda n: {ONES[n % 3]}, lambda s, x: kind_of(first(s)) * x)
content_reading(
    "type_inside_a_key", lambda n: {(ONES[n % 3],): 0}, lambda d, x: kind_of(first(d)[0]) * x
)
content_reading(
    "sign_of_a_key", lambda n: {(-1) ** n * 0.0: 0}, lambda d, x: math.copysign(2, first(d)) * x
)
content_reading(
    "sign_in_a_long_list",
    lambda n: [(-1) ** n * 0.0] * 70,
    lambda zeros, x: math.copysign(2, zeros[:][9]) * x,
)
content_reading("empty_range", lambda n: range(n, n), lambda span, x: span.start + x)
content_reading(
    "bound_of_a_deque", lambda n: collections.deque(maxlen=n + 1), lambda items, x: items.maxlen * x
)


@reading
def array_in_place():
    box = Box(np.ones(3))
    return Reading(box, lambda box, x: box.content * x, lambda n: box.content.fill(n + 1))


def library_reading(name, make, read, change):
    """A reading of a number from a library's object, which `change(subject, n)` alters in place."""

    def build():
        subject = make()
        return Reading(subject, lambda s, x: read(s) + x, functools.partial(change, subject))

    READINGS[name] = build


def set_variable(name, n):
    os.environ[name] = str(n)


def variable_name():
    return f"GRADSMITH_TEST_{next(_SERIALS)}"


def set_first(items, n):
    items[0] = n


def overloaded():
    return functools.singledispatch(lambda value: 0)


library_reading("environ", variable_name, lambda s: int(os.environ.get(s, "0")), set_variable)
library_reading("getenv", variable_name, lambda s: int(os.getenv(s, "0")), set_variable)
library_reading("queue", queue.SimpleQueue, lambda s: s.qsize(), lambda s, n: s.put(n))
library_reading("buffer", io.StringIO, lambda s: len(s.getvalue()), lambda s, n: s.write("a"))
library_reading(
    "lock",
    threading.Lock,
    lambda s: s.locked(),
    lambda s, n: s.release() if s.locked() else s.acquire(),
)
library_reading(
    "level_of_a_logger",
    lambda: logging.getLogger(variable_name()),
    lambda s: s.isEnabledFor(logging.INFO),
    lambda s, n: s.setLevel(logging.INFO if n % 2 else logging.ERROR),
)
library_reading(
    "string_template",
    lambda: string.Template("0"),
    lambda s: int(s.substitute()),
    lambda s, n: setattr(s, "template", str(n)),
)
library_reading(
    "overload", overloaded, lambda s: s("text"), lambda s, n: s.register(str, lambda value: n)
)
library_reading(
    "cached_array",
    lambda: functools.cache(lambda dtype: np.zeros(3, dtype)),
    lambda s: s(float),
    lambda s, n: s(float).fill(n),
)
library_reading(
    "fill_value",
    lambda: np.ma.masked_all(3),
    lambda s: s.filled(),
    lambda s, n: setattr(s, "fill_value", n),
)
library_reading(
    "categorical", lambda: pd.Categorical([0], range(7)), lambda s: int(s[0]), set_first
)
library_reading(
    "window",
    lambda: pd.Series([0.0]).rolling(1),
    lambda s: s.sum().iloc[0],
    lambda s, n: set_first(s.obj, n),
)
library_reading(
    "sign_in_a_series",
    lambda: pd.Series([0.0]),
    lambda s: math.copysign(1, s[0]),
    lambda s, n: set_first(s, (-1) ** n * 0.0),
)


def rate_reading(name, read, on_class, **members):
    """A reading of `rate`, which starts as an attribute of the class."""

    def build():
        kind = type("Settings", (), {"rate": 1, **members})
        subject = kind()
        return Reading(
            subject, read, lambda n: setattr(kind if on_class else subject, "rate", n + 1)
        )

    READINGS[f"{name}_{'on_the_class' if on_class else 'shadowed'}"] = build


def written_into(subject, x):
    y = x.copy()
    y[:] = subject
    return x * y


def matched(subject, x):
    match 2:
        case subject.rate:
            return 2 * x
    return x


def as_pair(self):
    return iter([0, self.rate])


def unpacked_within(subject, x):
    _, (_, rate) = 0, subject
    return rate * x


def as_array(self, dtype=None, copy=None):
    return np.full(3, float(self.rate))


for on_class in (True, False):
    add = functools.partial(rate_reading, on_class=on_class)
    add("rate", lambda s, x: s.rate * x)
    add("match", matched)
    add("template", lambda s, x: float("{0.rate}".format(s)) * x)  # noqa: UP030, UP032
    add("name_as_text", lambda s, x: object.__getattribute__(s, "rate") * x)
    add("str", lambda s, x: float(f"{s}") * x, __str__=lambda s: str(s.rate))
    add("float", lambda s, x: math.sqrt(s) * x, __float__=lambda s: float(s.rate))
    add("index", lambda s, x: len(range(s)) + x, __index__=lambda s: s.rate % 3)
    add("list_index", lambda s, x: [2.0, 3.0, 5.0][s] * x, __index__=lambda s: s.rate % 3)
    add("equality", lambda s, x: [s].count(2) + x, __eq__=lambda s, n: s.rate == n, __hash__=None)
    add("iteration", lambda s, x: extended(s)[0] * x, __iter__=lambda s: iter([s.rate]))
    add("keyword_template", lambda s, x: float("{s.rate}".format(s=s)) * x)  # noqa: UP032
    add("unpacked", lambda s, x: sum(b for _, b in [s]) * x, __iter__=as_pair)
    add("unpacked_within", unpacked_within, __iter__=as_pair)
    add("pair_for_a_dict", lambda s, x: dict([s])[0] * x, __iter__=as_pair)
    add("array_operand", lambda s, x: x * s, __array__=as_array)
    add("array_argument", lambda s, x: x.dot(s) * x, __array__=as_array)
    add("array_written", written_into, __array__=as_array)


def extended(items):
    found = []
    found.extend(items)
    return found


@reading
def presence():
    box = Box()
    change = lambda n: setattr(box, "extra", n) if n % 2 else vars(box).pop("extra", None)
    return Reading(box, lambda box, x: getattr(box, "extra", 0) + x, change)


def identity_reading(name, read):
    def build():
        chosen = Box()
        box = Box((chosen, [Box()]))
        change = lambda n: box.content[1].__setitem__(0, chosen if n % 2 else Box())
        return Reading(box, lambda box, x: read(*box.content) + x, change)

    READINGS[name] = build


identity_reading("in_a_list", lambda chosen, items: chosen in items)
identity_reading("count_in_a_list", lambda chosen, items: items.count(chosen))
identity_reading("equal_lists", lambda chosen, items: [chosen] == items)
identity_reading("equal_ids", lambda chosen, items: id(chosen) == id(items[0]))
