"""What a `for` can run over by position, so that its body is traced once; limits on the rest."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from gradsmith.capture.runtime.values import Int, as_held, as_number
from gradsmith.symbolic.errors import LimitError, TraceError
from gradsmith.symbolic.tracer.bodies import require
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor

T = TypeVar("T")

_LONG_LIST = 64  # floats; a longer list is run over as an array
MOST_ITERATIONS = 200_000  # of one Python loop that is run while tracing


class Counted:
    """A sequence as its length, traced or None for no end, and its item at each position.

    `live` is what Python itself would run over, which sees a list change on the way.
    """

    kind: type = range  # what the user's code takes it for

    def __init__(
        self, length: Any, at: Callable[[Int], object], live: Iterable[object] | None = None
    ) -> None:
        self.length, self.at, self.live = length, at, live

    def __iter__(self) -> Iterator[object]:
        if self.live is not None:
            return iter(self.live)
        return map(self.at, itertools.count() if self.length is None else range(len(self)))

    def __len__(self) -> int:
        if not isinstance(self.length, Tensor):
            return self.length
        way_out = (
            "only a `for` statement can make a number of iterations that depends on traced values"
        )
        return int(self.length._concrete("this range", way_out))

    def __reversed__(self) -> Counted:
        live = reversed(self.live) if isinstance(self.live, list) else None
        return Counted(self.length, lambda i: self.at(self.length - 1 - i), live)


def python_int(value: Any) -> Int:
    value = as_number(value)
    if not isinstance(value, Tensor):
        return operator.index(value)
    if value.ndim or value.dtype.kind not in "biu":
        raise TypeError(f"a {value._type} cannot be interpreted as an integer")
    return as_held(Tensor(value.astype(np.int64)._node, Form.PYTHON))


def _progression(length: Int | None, start: Int, step: Int) -> Counted:
    def at(i: Int) -> Int:
        i = i if type(step) is int and step == 1 else i * step
        return i if type(start) is int and start == 0 else i + start

    return Counted(length, at)


def traced_range(*bounds: Any) -> range | Counted:
    bounds = tuple(map(python_int, bounds))
    if not any(isinstance(bound, Tensor) for bound in bounds):
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if type(step) is int and abs(step) == 1:
        low, high = (stop, start) if step < 0 else (start, stop)
        span = stop if len(bounds) == 1 else high - low
    else:
        require(step != 0, ValueError, "range() arg 3 must not be zero")
        span = -((start - stop) // step)
    return _progression(python_int(np.maximum(span, 0)), start, step)


def as_counted(items: object) -> Counted | None:
    if isinstance(items, range):
        return _progression(len(items), items.start, items.step)
    if type(items) is Tensor and items.ndim:
        return Counted(python_int(items.shape[0]), lambda i: as_held(items[i]))
    if type(items) is list and len(items) > _LONG_LIST and {*map(type, items)} == {float}:
        return _as_table(items)
    return items if isinstance(items, Counted) else None


def _as_table(items: list[float]) -> Counted:
    before, table = list(items), as_tensor(np.array(items))

    def at(i: Int) -> float | Tensor:
        if len(items) != len(before) or any(map(operator.is_not, items, before)):
            raise TraceError("a traced loop changes the list that it runs over; use an array")
        return items[i] if type(i) is int else Tensor(table[i]._node, Form.PYTHON)

    return Counted(len(items), at, items)


def _enumerate(iterable: object, start: Int = 0) -> Counted | None:
    items = as_counted(iterable)
    if items is None:
        return None
    numbers = _progression(None, start, 1)
    live = None if items.live is None else zip(numbers, items, strict=False)
    return Counted(items.length, lambda i: (numbers.at(i), items.at(i)), live)


def _zip(*iterables: object, strict: bool = False) -> Counted | None:
    parts = [part for part in map(as_counted, iterables) if part is not None]
    lengths = [part.length for part in parts if part.length is not None]
    if len(parts) < len(iterables) or not lengths:
        return None
    if all(type(length) is int for length in lengths):
        if strict and len(set(lengths)) > 1:
            return None
        shortest = min(lengths)
    else:
        shortest = lengths[0]
        for length in lengths[1:]:
            if strict:
                require(length == lengths[0], ValueError, "zip() arguments differ in length")
            shortest = python_int(np.minimum(shortest, length))
    is_live = type(shortest) is int and any(part.live is not None for part in parts)
    live = zip(*parts, strict=strict) if is_live else None
    return Counted(shortest, lambda i: tuple(part.at(i) for part in parts), live)


def _reversed(sequence: object) -> Counted | None:
    items = as_counted(sequence)
    return None if items is None else items.__reversed__()


def _count(start: Int = 0, step: Int = 1) -> Counted | None:
    return _progression(None, start, step) if type(start) is type(step) is int else None


# In the head of a `for`, these give a `Counted` where they can, and else None.
COUNTED_FORMS: dict[type, Callable[..., Counted | None]] = {
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    itertools.count: _count,
}


def never_ends(cause: Exception | None = None) -> LimitError:
    reason = f". It could not be traced as a loop, because {cause}" if cause else ""
    return LimitError(
        f"a Python loop ran {MOST_ITERATIONS:,} iterations while being traced; see that it ends, "
        f"or use array operations, gs.scan or gs.while_loop{reason}"
    )


def limited(items: Iterable[T], cause: Exception | None = None) -> Iterator[T]:
    for iterations, item in enumerate(items):
        if iterations == MOST_ITERATIONS:
            raise never_ends(cause)
        yield item


def iterations() -> Iterator[int]:
    """The iterations that a `while` in a generator may make."""
    return limited(itertools.count())
