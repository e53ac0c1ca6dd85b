"""What a `for` can run over by position, so that its body needs tracing only once."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gradsmith.capture.runtime.values import as_number, settled
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.tracer.bodies import require
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor

_LONG_LIST = 64  # floats; a longer list is run over as an array


class Counted:
    """A sequence as its length, traced or None for no end, and its item at each position.

    `live` is what Python itself would run over, which sees a list change on the way.
    """

    def __init__(
        self, length: Any, at: Callable[[Any], Any], live: Iterable[Any] | None = None
    ) -> None:
        self.length, self.at, self.live = length, at, live

    def __iter__(self) -> Iterator[Any]:
        if self.live is not None:
            return iter(self.live)
        return map(self.at, itertools.count() if self.length is None else range(len(self)))

    def __len__(self) -> int:
        way_out = (
            "only a `for` statement can make a number of iterations that depends on traced values"
        )
        length = self.length
        return (
            int(length._concrete("this range", way_out)) if isinstance(length, Tensor) else length
        )

    def __reversed__(self) -> Counted:
        live = reversed(self.live) if isinstance(self.live, list) else None
        return Counted(self.length, lambda i: self.at(self.length - 1 - i), live)


def python_int(value: Any) -> Any:
    value = as_number(value)
    if not isinstance(value, Tensor):
        return operator.index(value)
    if value.ndim or value.dtype.kind not in "biu":
        raise TypeError(f"a {value._type} cannot be interpreted as an integer")
    return settled(Tensor(value.astype(np.int64)._node, Form.PYTHON))


def _progression(length: Any, start: Any, step: Any) -> Counted:
    def at(i: Any) -> Any:
        i = i if type(step) is int and step == 1 else i * step
        return i if type(start) is int and start == 0 else i + start

    return Counted(length, at)


def traced_range(*bounds: Any) -> Any:
    bounds = tuple(map(python_int, bounds))
    if not any(isinstance(bound, Tensor) for bound in bounds):
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if type(step) is int and abs(step) == 1:
        span = start - stop if step < 0 else stop if len(bounds) == 1 else stop - start
    else:
        require(step != 0, ValueError, "range() arg 3 must not be zero")
        span = -((start - stop) // step)
    return _progression(python_int(np.maximum(span, 0)), start, step)


def as_counted(items: Any) -> Counted | None:
    if isinstance(items, range):
        return _progression(len(items), items.start, items.step)
    if type(items) is Tensor and items.ndim:
        return Counted(python_int(items.shape[0]), lambda i: settled(items[i]))
    if type(items) is list and len(items) > _LONG_LIST and {*map(type, items)} == {float}:
        return _as_table(items)
    return items if isinstance(items, Counted) else None


def _as_table(items: list[float]) -> Counted:
    before, table = list(items), as_tensor(np.array(items))

    def at(i: Any) -> Any:
        if len(items) != len(before) or any(map(operator.is_not, items, before)):
            raise TraceError("a traced loop changes the list that it runs over; use an array")
        return items[i] if type(i) is int else Tensor(table[i]._node, Form.PYTHON)

    return Counted(len(items), at, items)


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    items = as_counted(iterable)
    if items is None:
        return NotImplemented
    numbers = _progression(None, start, 1)
    live = None if items.live is None else zip(numbers, items, strict=False)
    return Counted(items.length, lambda i: (numbers.at(i), items.at(i)), live)


def _zip(*iterables: Any, strict: bool = False) -> Any:
    parts = [part for part in map(as_counted, iterables) if part is not None]
    lengths = [part.length for part in parts if part.length is not None]
    if len(parts) < len(iterables) or not lengths:
        return NotImplemented
    if all(type(length) is int for length in lengths):
        if strict and len(set(lengths)) > 1:
            return NotImplemented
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


def _reversed(sequence: Any) -> Any:
    items = as_counted(sequence)
    return NotImplemented if items is None else reversed(items)


def _count(start: Any = 0, step: Any = 1) -> Any:
    return _progression(None, start, step) if type(start) is type(step) is int else NotImplemented


# In the head of a `for`, these give a `Counted` where they can, and else NotImplemented.
OPEN_FORMS: dict[Any, Callable[..., Any]] = {
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    itertools.count: _count,
}
