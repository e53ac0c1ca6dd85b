"""Wide forms of the ops that move elements, add them up, or run along an axis.

A form takes the `Step` that applies an op, and the places of the result that are wanted.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradsmith.rewrite.wide.numbers import Wide
from gradsmith.rewrite.wide.values import Budget, Places, Plan, Value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ops.indexing import assign_out_, numpy_key

_LONG_SUM = 64  # terms


class Step(NamedTuple):
    """An op as one run applied it. `jitter`, if given, lets long sums keep most terms as floats.

    It gives a relative error for such a part, which differs between runs, so that they disagree
    if the part's rounding matters.
    """

    node: Node
    operands: Sequence[Value]
    attrs: dict[str, Any]
    shape: tuple[int, ...]
    mp: Any
    budget: Budget
    jitter: Callable[[np.dtype], Wide] | None


Form: TypeAlias = Callable[[Step, Places], Plan]


def only_moves(node: Node) -> bool:
    return node.op.function is not None and (node.op.moves >= Moves.COPY or node.op is assign_out_)


def moved(step: Step, stand_in: Callable[[Value], np.ndarray]) -> np.ndarray:
    """An op that `only_moves`, applied to stand-ins for its float operands."""
    arrays = [stand_in(x) if x.dtype.kind in "fc" else x.floats for x in step.operands]
    return np.asarray(step.node.op.function(*arrays, **step.attrs))  # type: ignore[misc]


def _move(step: Step, places: Places) -> Plan:
    sources = list(dict.fromkeys(x for x in step.operands if x.dtype.kind in "fc"))
    ends = np.cumsum([1, *[x.floats.size for x in sources]])  # 0 stands for a zero that it adds
    starts = dict(zip(sources, ends, strict=False))
    found = moved(step, lambda x: x.places() + starts[x]).flat[places]
    masks = [(found >= starts[x]) & (found < starts[x] + x.floats.size) for x in sources]
    needs = [(x, found[mask] - starts[x]) for x, mask in zip(sources, masks, strict=True)]
    return Plan(needs, functools.partial(merged, step.mp.zero, masks))


def merged(default: Wide, masks: Sequence[np.ndarray], *parts: Sequence[Wide]) -> list[Wide]:
    """A list with each part where its mask holds."""
    result = [default] * len(masks[0])
    for mask, part in zip(masks, parts, strict=True):
        for i, number in zip(np.flatnonzero(mask).tolist(), part, strict=True):
            result[i] = number
    return result


def _rows(x: Value, axes: Sequence[int], places: Places) -> Places:
    """For each place of a reduction over `axes`, a row with the places that it reads."""
    kept = [axis for axis in range(x.floats.ndim) if axis not in axes]
    length = math.prod(x.floats.shape[axis] for axis in axes)
    count = math.prod(x.floats.shape[axis] for axis in kept)
    return x.places().transpose([*kept, *axes]).reshape(count, length)[places]


def _sums(
    step: Step, factors: Sequence[tuple[Value, Places]], masks: Sequence[bool] = (False,)
) -> Plan:
    """For each row of the places, the sum of the products of the factors' elements there."""
    mp, shape = step.mp, factors[0][1].shape
    is_wide, rests = np.ones(shape, bool), [0] * shape[0]
    if step.jitter is not None and shape[1] > _LONG_SUM:
        terms = functools.reduce(np.multiply, [x.at(at) for x, at in factors])
        is_wide = ~np.isfinite(terms)
        for x, at in factors:
            if x.hot is not None:
                is_wide |= x.hot.flat[at.ravel()].reshape(shape)
        rest = np.where(is_wide, 0, terms).sum(1)
        is_wide[rest == 0] = True  # a relative error would not show what such a sum has lost
        rests = [mp.convert(x) * (1 + step.jitter(terms.dtype)) for x in rest.tolist()]
    for x, at in factors:  # exact zeros, of which a Jacobian's seeds have many
        if x.planner is None and all(y.hot is None for y, _ in factors):
            is_finite = np.isfinite(functools.reduce(np.multiply, [y.at(i) for y, i in factors]))
            is_wide &= (x.at(at) != 0) | ~is_finite
    counts = is_wide.sum(1)

    def product(pair: Sequence[Wide]) -> Wide:
        is_masked = any(mask and not x for mask, x in zip(masks, pair, strict=True))
        return 0 if is_masked else pair[0] * pair[1]

    def compute(*parts: list[Wide]) -> list[Wide]:
        terms = list(map(product, zip(*parts, strict=True))) if parts[1:] else parts[0]
        ends = np.cumsum(counts).tolist()
        return [
            mp.fsum([rest, *terms[end - count : end]])
            for rest, count, end in zip(rests, counts.tolist(), ends, strict=True)
        ]

    return Plan([(x, at[is_wide]) for x, at in factors], compute, int(counts.sum()))


def _sum(step: Step, places: Places) -> Plan:
    (x,) = step.operands
    return _sums(step, [(x, _rows(x, step.attrs["axes"], places))])


def _contract(step: Step, places: Places) -> Plan:
    (a, b), (left, right, out) = step.operands, step.attrs["subscripts"]
    lengths = dict(zip(left + right, a.floats.shape + b.floats.shape, strict=True))
    summed = [letter for letter in lengths if letter not in out]
    inner = [lengths[letter] for letter in summed]
    count = math.prod(inner)
    step.budget.spend(len(places) * count / 50, step.node)
    at = dict(zip(summed, np.indices(inner).reshape(len(inner), 1, count), strict=True))
    at |= zip(out, np.unravel_index(places[:, None], step.shape) if out else (), strict=True)

    def places_in(letters: Sequence[int]) -> Places:
        flat = np.zeros((len(places), count), int)
        for letter in letters:
            flat = flat * lengths[letter] + at[letter]
        return flat

    return _sums(step, [(a, places_in(left)), (b, places_in(right))], step.attrs["masks"])


def _add_at(step: Step, places: Places) -> Plan:
    target, source, *indices = step.operands
    landing = np.ravel(target.places()[numpy_key(step.attrs["key"], [x.floats for x in indices])])
    terms = np.flatnonzero(np.isin(landing, places))

    def compute(totals: list[Wide], numbers: list[Wide]) -> list[Wide]:
        for i, number in zip(np.searchsorted(places, landing[terms]), numbers, strict=True):
            totals[i] += number
        return totals

    return Plan([(target, places), (source, terms)], compute, len(terms))


def _extreme(step: Step, places: Places) -> Plan:
    """Only the elements that floats cannot tell from the extreme one are needed."""
    (x,), choose = step.operands, max if step.node.op.name == "max" else min
    rows = _rows(x, step.attrs["axes"], places)
    best = getattr(np, step.node.op.name)(x.at(rows), 1, keepdims=True)
    is_tied = (x.at(rows) == best) | np.isnan(x.at(rows))
    if step.jitter is not None:  # as for a long sum, the first few stand for a long tie
        is_tied &= is_tied.cumsum(1) <= _LONG_SUM
    ends = np.cumsum(is_tied.sum(1)).tolist()
    spans = list(zip([0, *ends], ends, strict=False))
    return Plan([(x, rows[is_tied])], lambda found: [choose(found[i:j]) for i, j in spans])


def _along_axes(step: Step, places: Places) -> Plan:
    """For an op that treats each line of its operands apart: the whole lines of those places."""
    name, first = step.node.op.name, step.operands[0]
    axes = step.attrs.get("axes", (step.attrs.get("axis", len(step.shape) - 1),))
    if name == "prod":
        lines, given = places, places
    else:
        every = _rows(Value(step.node, np.broadcast_to(0, step.shape)), axes, np.s_[:])
        lines = np.flatnonzero(np.isin(every, places).any(1))
        given = every[lines].ravel()
    needs = [(x, _rows(x, axes, lines)) for x in step.operands]
    length = math.prod(first.floats.shape[axis] for axis in axes)
    is_dense = name in _TRANSFORMS or name == "correlate"
    work = len(given) * length if is_dense else 2 * len(lines) * length

    def compute(*parts: list[Wide]) -> list[Wide]:
        arrays = [np.array(part, object).reshape(len(lines), -1) for part in parts]
        return [x for line in zip(*arrays, strict=True) for x in _ON_LINES[name](step, *line)]

    return Plan(needs, compute, work, given)


def _others_product(step: Step, x: np.ndarray) -> np.ndarray:
    before, after = (np.cumprod(np.array([step.mp.one, *y[:-1]])) for y in (x, x[::-1]))
    return before * after[::-1]


def _recurrence(step: Step, factors: np.ndarray, terms: np.ndarray) -> list[Wide]:
    found = [terms[0]]
    for factor, term in zip(factors[1:], terms[1:], strict=True):
        found.append(term + (factor * found[-1] if factor and found[-1] else 0))
    return found


def _correlate(step: Step, signal: np.ndarray, weights: np.ndarray) -> list[Wide]:
    count = len(weights)
    return [step.mp.fdot(signal[i : i + count], weights) for i in range(step.shape[-1])]


def _fourier(step: Step, x: np.ndarray) -> list[Wide]:
    mp, name, norm = step.mp, step.node.op.name, step.attrs["norm"]
    n, is_inverse = step.attrs.get("n", len(x)), name.startswith("i")
    terms = [*x, *map(mp.conj, x[1 : n - len(x) + 1][::-1])]
    turns = [mp.expjpi(mp.mpf(2 * k if is_inverse else -2 * k) / n) for k in range(n)]
    scale = mp.sqrt(n) if norm == "ortho" else n if (norm == "backward") == is_inverse else 1
    found = [
        mp.fdot(terms, [turns[j * k % n] for j in range(n)]) / scale
        for k in range(step.shape[step.attrs["axis"]])
    ]
    return [z.real for z in found] if name == "irfft" else found


def _sparse_matmul(step: Step, places: Places) -> Plan:
    data, columns, starts, x = step.operands
    rows = np.searchsorted(starts.floats, data.places(), "right") - 1
    into, outof = (columns.floats, rows) if step.attrs["transposed"] else (rows, columns.floats)
    width = math.prod(step.shape[1:])
    step.budget.spend(len(places) * len(rows) / 200, step.node)
    owners, entries = np.nonzero(into == (places // width)[:, None])

    def compute(weights: list[Wide], numbers: list[Wide]) -> list[Wide]:
        totals = [step.mp.zero] * len(places)
        for i, weight, number in zip(owners, weights, numbers, strict=True):
            totals[i] += weight * number
        return totals

    read = outof[entries] * width + places[owners] % width
    return Plan([(data, entries), (x, read)], compute, len(entries))


def _order_statistic(step: Step, x: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    return np.sort(x)[[int(rank) for rank in ranks]]


_TRANSFORMS = ("fft", "ifft", "rfft", "irfft")
_ON_LINES: dict[str, Callable[..., Any]] = {
    "prod": lambda step, x: [step.mp.fprod(x)],
    "cumsum": lambda step, x: np.cumsum(x),
    "cumprod": lambda step, x: np.cumprod(x),
    "cummax": lambda step, x: np.maximum.accumulate(x),
    "cummin": lambda step, x: np.minimum.accumulate(x),
    "cumlogaddexp": lambda step, x: map(step.mp.log, np.cumsum([*map(step.mp.exp, x)])),
    "others_product": _others_product,
    "recurrence": _recurrence,
    "correlate": _correlate,
    "order_statistic": _order_statistic,
    **dict.fromkeys(_TRANSFORMS, _fourier),
}
_FORMS: dict[str, Form] = {
    "sum": _sum,
    "contract": _contract,
    "add_at": _add_at,
    "max": _extreme,
    "min": _extreme,
    "sparse_matmul": _sparse_matmul,
    **dict.fromkeys(_ON_LINES, _along_axes),
}


def array_form(node: Node) -> Form | None:
    if only_moves(node):
        return _move
    return _FORMS.get(node.op.name) if node.op.built_in else None
