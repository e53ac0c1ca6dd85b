"""A formula as a flat list of NumPy calls, which no longer needs SymPy.

A large formula on scalars is mostly the same few calls over and over. Those that do not wait for
one another run as one call on arrays, which is quicker both to differentiate and to run.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradsmith.symbolic.ir.types import FLOAT, INT, Array, Function, Number
from gradsmith.symbolic.ops.indexing import OPERAND, add_at, index
from gradsmith.symbolic.ops.shape import cast_to, filled
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor

Value: TypeAlias = Tensor | Array | Number  # of a subexpression while a formula runs

_FEWEST_CALLS = 200  # a smaller formula stays as written, which reads better
_SMALLEST_GROUP = 8  # one call on arrays costs about as much as this many on scalars
_SHORT_SUM = 3


class Call(NamedTuple):
    """`function` of the values of earlier calls; without a function, the number `operands[0]`."""

    function: Function | None
    operands: tuple[Any, ...]


def total(*terms: Value) -> Value:
    return functools.reduce(operator.add, terms)


def scaled_product(coefficient: Value, *factors: Value) -> Value:
    if isinstance(coefficient, int) and abs(coefficient) == 1:
        product = functools.reduce(operator.mul, factors)
        return product if coefficient == 1 else -product
    return functools.reduce(operator.mul, factors, coefficient)


def _is_known_python_int(value: object) -> bool:
    if not isinstance(value, Tensor) or value._form is not Form.PYTHON:
        return False
    return value.dtype.kind == "i" and value._node.is_constant


def _evaluate(function: Function, operands: Sequence[Value]) -> Value:
    result = function(*operands)
    if _is_known_python_int(result):  # it must not wrap, as Python's would not
        estimate = function(*[x * 1.0 if _is_known_python_int(x) else x for x in operands])
        return estimate if abs(float(estimate)) >= 2.0**63 else result
    # Arithmetic on the formula's own numbers stays weak, so that it does not widen float32.
    return result.item() if isinstance(result, np.generic) else result


class CallList(NamedTuple):
    """Values are numbered with the inputs first, and then one for each call."""

    calls: tuple[Call, ...]
    on_scalars: bool  # every call works number by number

    def run(
        self, inputs: Sequence[Tensor], wanted: Sequence[Sequence[int]]
    ) -> list[list[Value] | Tensor]:
        """The values with these numbers. A list of scalars may come back as one vector."""
        is_large = self.on_scalars and len(self.calls) >= _FEWEST_CALLS
        types = {x._type for x in inputs}
        if is_large and FLOAT in types and types <= {FLOAT, INT}:
            grouped = _Grouped(self.calls, [cast_to(x, FLOAT.dtype) for x in inputs])
            return [grouped.collect(numbers) for numbers in wanted]
        values: list[Value] = list(inputs)
        for function, operands in self.calls:
            value = _evaluate(function, [values[i] for i in operands]) if function else operands[0]
            values.append(value)
        return [[values[i] for i in numbers] for numbers in wanted]


class _Place(NamedTuple):
    """A value is element `item` of the vector with number `source`, or is `item` itself."""

    source: int
    item: Any


_NUMBER, _SCALAR = -2, -1


class _Grouped:
    """Runs a call list in waves of calls that wait for no other, like calls as one on arrays."""

    def __init__(self, calls: Sequence[Call], inputs: Sequence[Tensor]) -> None:
        self.vectors: list[Tensor] = []
        self.places = dict(enumerate(self._input_places(inputs)))
        levels = [0] * len(inputs)
        waves: dict[int, dict[int, Call]] = {}
        for number, call in enumerate(calls, len(inputs)):
            levels.append(1 + max(levels[i] for i in call.operands) if call.function else 0)
            waves.setdefault(levels[-1], {})[number] = call
        for level in sorted(waves):
            self._run_wave(waves[level])

    def _input_places(self, inputs: Sequence[Tensor]) -> list[_Place]:
        """Inputs that were unpacked from a vector are read from that vector."""
        sources: dict[Any, int] = {}
        places = []
        for x in inputs:
            node = x._node
            key: Any = node.attrs.key if node.op is index and not node.label else ()
            if len(key) == 1 and type(key[0]) is int:
                vector = node.operands[0]
                if vector not in sources:
                    sources[vector] = len(self.vectors)
                    self.vectors.append(Tensor(vector))
                places.append(_Place(sources[vector], key[0]))
            else:
                places.append(_Place(_SCALAR, x))
        return places

    def _run_wave(self, calls: dict[int, Call]) -> None:
        groups: dict[Any, dict[int, list[_Place]]] = {}
        long_sums: dict[int, list[_Place]] = {}
        for number, (function, operands) in calls.items():
            if function is None:
                self.places[number] = _Place(_NUMBER, operands[0])
                continue
            places = [self.places[i] for i in operands]
            if function in (total, scaled_product):
                places.sort(key=lambda place: place.source)
            sources = tuple(place.source for place in places)
            if function is total and len(places) > _SHORT_SUM:
                long_sums[number] = places
            else:
                groups.setdefault((function, sources), {})[number] = places
        for (function, sources), members in groups.items():
            if len(members) < _SMALLEST_GROUP or max(sources) == _NUMBER:
                self._one_by_one(function, members)
            else:
                columns = zip(*members.values(), strict=True)
                self._store(members, function(*map(self._gathered, columns)))
        grouped = sum(place.source >= 0 for places in long_sums.values() for place in places)
        if grouped < _SMALLEST_GROUP:
            self._one_by_one(total, long_sums)
        else:
            self._store(long_sums, self._sums(list(long_sums.values())))

    def _one_by_one(self, function: Function, members: dict[int, list[_Place]]) -> None:
        for number, places in members.items():
            value = _evaluate(function, [self._scalar(place) for place in places])
            self.places[number] = _Place(_SCALAR if isinstance(value, Tensor) else _NUMBER, value)

    def _store(self, numbers: Iterable[int], vector: Tensor) -> None:
        self.places.update({n: _Place(len(self.vectors), i) for i, n in enumerate(numbers)})
        self.vectors.append(vector)

    def _scalar(self, place: _Place) -> Value:
        return place.item if place.source < 0 else self.vectors[place.source][place.item]

    def _gathered(self, places: Sequence[_Place]) -> Value:
        """The values, which have one source, as a vector or as the one number that they all are."""
        source, items = places[0].source, [place.item for place in places]
        if source == _NUMBER:
            return items[0] if len(set(items)) == 1 else np.array(items) * 1.0
        if source == _SCALAR:
            distinct = {item: i for i, item in enumerate(dict.fromkeys(items))}
            vector, items = as_tensor(list(distinct)), [distinct[item] for item in items]
        else:
            vector = self.vectors[source]
        if vector._type.shape == (len(items),) and items == list(range(len(items))):
            return vector
        return index(vector, np.array(items, np.int64), key=(OPERAND,))

    def _sums(self, sums: Sequence[Sequence[_Place]]) -> Tensor:
        by_source: dict[int, list[tuple[int, _Place]]] = {}
        for position, places in enumerate(sums):
            for place in places:
                by_source.setdefault(place.source, []).append((position, place))
        result = filled(0, FLOAT.with_shape([len(sums)]))
        for pairs in by_source.values():
            positions, places = zip(*pairs, strict=True)
            terms = self._gathered(places)
            if not isinstance(terms, Tensor):
                terms = np.broadcast_to(terms, len(places))
            terms = terms.astype(float, copy=False)
            result = add_at(result, terms, np.array(positions, np.int64), key=(OPERAND,))
        return result

    def collect(self, numbers: Sequence[int]) -> list[Value] | Tensor:
        places = [self.places[i] for i in numbers]
        scalars = [place.item for place in places if place.source < 0]
        kinds = {as_tensor(x).dtype.kind for x in [*self.vectors, *scalars]}
        if len(places) - len(scalars) < _SMALLEST_GROUP or not kinds <= set("if"):
            return [self._scalar(place) for place in places]
        return self._sums([[place] for place in places])
