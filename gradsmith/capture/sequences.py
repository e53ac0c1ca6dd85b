"""What a `for` can run over by position, so that its body needs tracing only once."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradsmith.capture.integers import COUNT_BITS
from gradsmith.capture.limits import LONGEST_LIST, limited
from gradsmith.capture.values import as_number, exposed, is_traced, settled
from gradsmith.symbolic.control import require
from gradsmith.symbolic.tensor import Form, Tensor, as_tensor

LONG_LIST = 64  # items; a longer list of numbers is run over, or built, as an array


class Counted:
    """A sequence as its length, traced or None for no end, and its item at each position."""

    def __init__(self, length: Any, at: Callable[[Any], Any]) -> None:
        self.length, self.at = length, at

    def __iter__(self) -> Iterator[Any]:
        return map(self.at, limited(itertools.count()) if self.length is None else range(len(self)))

    def __len__(self) -> int:
        way_out = "only a `for` statement can make a number of trips that depends on traced values"
        length = self.length
        return (
            int(length._concrete("this range", way_out)) if isinstance(length, Tensor) else length
        )

    def __reversed__(self) -> Counted:
        return Counted(self.length, lambda i: self.at(self.length - 1 - i))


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
    if type(items) in (list, tuple) and len(items) > LONG_LIST:
        known, traced = list(items), _as_table(items)
        if traced is not None:
            return Counted(len(known), lambda i: known[i] if type(i) is int else traced(i))
    return items if isinstance(items, Counted) else None


def _as_table(items: Sequence[Any]) -> Callable[[Tensor], Any] | None:
    """The item at a traced position, if all are Python numbers of one type, or tuples of such."""
    kinds = {*map(type, items)}
    if kinds == {tuple} and len({*map(len, items)}) == 1:
        columns = list(map(_as_table, zip(*items, strict=True)))
        return (lambda i: tuple(at(i) for at in columns if at)) if all(columns) else None
    if kinds == {float} or (kinds == {int} and max(map(abs, items)) < 2**COUNT_BITS):
        table = as_tensor(np.array(items))
        return lambda i: Tensor(table[i]._node, Form.PYTHON)
    return None


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    items = as_counted(iterable)
    if items is None:
        return NotImplemented
    numbers = _progression(None, start, 1)
    return Counted(items.length, lambda i: (numbers.at(i), items.at(i)))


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
    return Counted(shortest, lambda i: tuple(part.at(i) for part in parts))


def _reversed(sequence: Any) -> Any:
    items = as_counted(sequence)
    return NotImplemented if items is None else reversed(items)


def _count(start: Any = 0, step: Any = 1) -> Any:
    return _progression(None, start, step) if type(start) is type(step) is int else NotImplemented


def _tabulated(kind: Any, *args: Any, **kwargs: Any) -> Any:
    """An iterator over tuples, such as `np.ndindex`, if its arguments can be run over twice."""
    if is_traced((args, kwargs)) or not {*map(type, args)} <= {int, range, list, tuple}:
        return NotImplemented
    items = list(itertools.islice(kind(*exposed(args), **kwargs), LONGEST_LIST + 1))
    counted = as_counted(items) if len(items) <= LONGEST_LIST else None
    return NotImplemented if counted is None else counted


_OF_TUPLES = (
    np.ndindex,
    itertools.product,
    itertools.combinations,
    itertools.combinations_with_replacement,
    itertools.permutations,
)
# In the head of a `for`, these give a `Counted` where they can, and else NotImplemented.
OPEN_FORMS: dict[Any, Callable[..., Any]] = {
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    itertools.count: _count,
    **{kind: functools.partial(_tabulated, kind) for kind in _OF_TUPLES},
}
