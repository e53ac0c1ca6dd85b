"""Noticing that a library, called on known values, has drawn random numbers of its own.

Its result would be compiled in, and so repeat. A draw alone does not show that the result is
random, since many routines draw a starting point or a seed that makes no difference. So a call
that has drawn is made again, and its results are compared.
"""

from __future__ import annotations

import functools
import io
import pickle
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from gradsmith.capture.outside.generators import kind_of
from gradsmith.capture.outside.libraries import is_global_generator, package_of
from gradsmith.capture.outside.objects import bound_instance, instance_dict
from gradsmith.capture.outside.recording import current_recording
from gradsmith.symbolic.errors import TraceError, user_location
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops.drawing import set_state_words, state_words
from gradsmith.symbolic.tracer.public_names import public_name

# These are random only in their error, or in the signs of eigenvectors.
_ESTIMATING_MODULES = ("scipy.sparse.linalg", "scipy.linalg._matfuncs")
_ESTIMATING_METHODS = ("cdf", "logcdf")
_FEW_NUMBERS, _REPEATS_FOR_FEW, _REPEATS = 32, 12, 2  # a small result may repeat by chance
_TOLERANCE = 1e-8
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


class RandomResult(TraceError):
    """A refusal that tracing the source of `function` may cure."""

    function: object = None


class _Unseeded(threading.local):
    count = 0  # of the generators that this thread has made without a seed


_UNSEEDED = _Unseeded()


@functools.cache
def _count_unseeded_generators() -> None:
    """Such a generator leaves no sign but its request for entropy, which has no audit event."""
    home = np.random.bit_generator
    entropy = home.randbits

    def counted(bits: int) -> int:
        # `RandomState(seed)` and copies ask too, and then overwrite what they got.
        _UNSEEDED.count += "default_rng" in sys._getframe(1).f_code.co_names
        return entropy(bits)

    home.randbits = counted


class _Watch:
    """On unseeded generators, on `np.random`, and on those that outside objects hold."""

    def __init__(self, objects: Sequence[object]) -> None:
        _count_unseeded_generators()
        outside = filter(current_recording().origin, objects)
        held = [x for owner in outside for x in instance_dict(owner).values()]
        generators = filter(kind_of, [np.random.normal.__self__, *held])
        self._states = [(x, state_words(x)) for x in generators]
        self._unseeded = _UNSEEDED.count

    def has_drawn(self) -> bool:
        has_moved = any(state_words(x).tobytes() != words.tobytes() for x, words in self._states)
        return has_moved or _UNSEEDED.count != self._unseeded

    def refusal(self, function: Function) -> RandomResult:
        """Take back the draws, and give the error."""
        for generator, words in self._states:
            set_state_words(generator, words)
        error = RandomResult(
            f"{public_name(function)}() draws random numbers, which would repeat once compiled; "
            "give it a fixed seed, or call it outside and pass the result in"
        )
        error.function = function
        return error


def call_unless_random(
    function: Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """The call's result, or `RandomResult` if another call would give another."""
    if "numpy.random" not in sys.modules or not _may_draw(function):
        return function(*args, **kwargs)
    given = (function, bound_instance(function), *args, *kwargs.values())
    objects = list(filter(_may_hold_generator, given))
    watch = _Watch(objects)
    result = function(*args, **kwargs)
    if isinstance(result, types.GeneratorType):
        return _watched_items(function, result, objects)
    if not watch.has_drawn():
        return result
    if not _repeats(result, lambda: function(*args, **kwargs), (objects, args, kwargs)):
        raise watch.refusal(function)
    return result


def refuse_if_outside(value: object, function: Function) -> None:
    """For a real generator that is about to be used, and that an outside object may hold."""

    def refuse(_: object) -> None:
        raise TraceError(
            f"{public_name(function)}() draws random numbers from a generator inside a library's "
            "object, which would repeat once compiled; make that object in the function",
            location,
        )

    if kind_of(value):
        location = user_location()
        current_recording().if_outside(value, refuse)


def _may_draw(function: Function) -> bool:
    """Watching takes 0.2 ms, so it is spared the packages whose draws are all known by name."""
    owner = bound_instance(function)
    package = package_of(function if owner is None else owner)
    if package in ("numpy", "pandas", "gradsmith") or package in sys.stdlib_module_names:
        return False
    is_estimating = str(getattr(function, "__module__", "")).startswith(_ESTIMATING_MODULES)
    return not is_estimating and getattr(function, "__name__", None) not in _ESTIMATING_METHODS


def _may_hold_generator(value: object) -> bool:
    return not isinstance(value, _CODE) and hasattr(value, "__dict__")


def _watched_items(
    function: Function, items: Iterator[object], objects: Sequence[object]
) -> Iterator[object]:
    """The items of a Python generator, which draws only as it is advanced."""
    while True:
        watch = _Watch(objects)
        item = next(items, watch)
        if watch.has_drawn():
            raise watch.refusal(function)
        if item is watch:
            return
        yield item


def _repeats(result: object, call: Callable[[], object], given: object) -> bool:
    """Whether more calls give the same result, and leave what they are `given` as it is."""
    try:
        first = _numbers_in((result, given))
        is_small = sum(x.size for x in _numbers_in(result)) <= _FEW_NUMBERS
        others = range(_REPEATS_FOR_FEW if is_small else _REPEATS)
        return all(_agree(first, _numbers_in((call(), given))) for _ in others)
    except Exception:  # it cannot be looked into, or cannot be made twice
        return False


def _numbers_in(value: object) -> list[np.ndarray]:
    """Copies of all the numbers and strings in an object, in the order that pickle meets them."""
    found: list[np.ndarray] = []

    class Collector(pickle.Pickler):
        def persistent_id(self, part: object) -> object:
            if isinstance(part, np.ndarray | np.generic | int | float | complex | str):
                array = np.array(part)
                if array.dtype == object and isinstance(part, np.ndarray):
                    return None
                found.append(array)
                return ()
            return () if isinstance(part, _CODE) or is_global_generator(part) else None

    Collector(io.BytesIO()).dump(value)
    return found


def _agree(ones: Sequence[np.ndarray], others: Sequence[np.ndarray]) -> bool:
    return len(ones) == len(others) and all(map(_are_close, ones, others))


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype.kind not in "fc":
        return bool(np.array_equal(a, b))
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return bool(np.allclose(a, b, rtol=0, atol=_TOLERANCE * scale, equal_nan=True))
