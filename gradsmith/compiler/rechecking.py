"""`recheck=`: the test at the end of generated code, and what runs when it fails."""

from __future__ import annotations

import cmath
import contextlib
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gradsmith.backends.common.routine import Line
from gradsmith.backends.numpy.runtime import all_finite
from gradsmith.compiler.program import Program, TracedCall
from gradsmith.symbolic.errors import Concern, Location, TraceError, user_location
from gradsmith.symbolic.ir.graph import all_nodes
from gradsmith.symbolic.ir.leaves import fill_value, filled_node
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ir.types import FLOAT, Function
from gradsmith.symbolic.ops.control import LOOPS
from gradsmith.symbolic.ops.elementwise import accumulate, add, multiply, subtract
from gradsmith.symbolic.ops.recheck_marks import derivative, varied
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.shape import cast
from gradsmith.symbolic.tracer.paths import PathChanged

if TYPE_CHECKING:
    from gradsmith.rewrite.recheck.regions import Region

# Traces the present call with these outcomes of its guards, and gives that trace's inputs.
Retrace = Callable[[Mapping[int, int]], tuple[TracedCall, Sequence[object]]]

_HITS: contextvars.ContextVar[list[float] | None] = contextvars.ContextVar("hits", default=None)
_RETRACE: contextvars.ContextVar[Retrace | None] = contextvars.ContextVar("retrace", default=None)
_IN_ENTRY: contextvars.ContextVar[bool] = contextvars.ContextVar("in entry", default=True)
# For small results `all_finite` is written out, since its call and NumPy's dispatch cost a third.
_LARGEST_INLINE_TEST = 1000
_SUMS = (add, subtract, accumulate, reduce_sum, derivative)
_VDOT = getattr(np.vdot, "__wrapped__", np.vdot)
_MOST_DEPARTURES = 8  # guards at which one side may leave the traced path


@contextlib.contextmanager
def _holding(name: contextvars.ContextVar[Any], value: Any) -> Iterator[Any]:
    token = name.set(value)
    try:
        yield value
    finally:
        name.reset(token)


def unchecked() -> contextlib.AbstractContextManager[list[float]]:
    """Code that runs inside gives its plain results, and adds its number of hits to this list."""
    return _holding(_HITS, [])


@contextlib.contextmanager
def retracing(retrace: Retrace | None) -> Iterator[None]:
    """Code that runs inside gets the paths beside its own in this way, or does without."""
    with _holding(_RETRACE, retrace), _holding(_IN_ENTRY, False):
        yield


def has_derivatives(call: TracedCall) -> bool:
    return any(node.op is derivative for node in all_nodes(call.outputs()))


def exposed_positions(call: TracedCall) -> list[int]:
    """Which of the call's outputs are derivatives."""
    outputs = call.outputs()
    return [outputs.index(node) for node in dict.fromkeys(outputs) if node.op is derivative]


def tested_positions(call: TracedCall) -> list[int]:
    """The derivatives to test for being finite. One that only scales and adds inputs is."""
    from gradsmith.rewrite.recheck.regions import unmarked_inputs, walk

    outputs = call.outputs()
    degrees = dict.fromkeys(call.inputs.values(), 1)  # of the nodes that are polynomials
    for node in walk(outputs, unmarked_inputs):
        fill, below = fill_value(node), [degrees.get(x, 2) for x in unmarked_inputs(node)]
        if fill is not None and np.isfinite(fill):
            degrees[node] = 0
        elif node.op is multiply:
            degrees[node] = sum(below)
        elif below and (node.op.moves or node.op in _SUMS):
            degrees[node] = max(below)
    return [i for i in exposed_positions(call) if degrees.get(outputs[i], 2) > 1]


def moved_inputs(call: TracedCall) -> list[int]:
    """The inputs at which derivatives are taken; none unless moving them moves every point."""
    inputs = list(call.inputs.values())
    sources: dict[tuple[int, Node], Node] = {}
    for point in [x for x in all_nodes(call.outputs()) if x.op is varied]:
        source = point
        while source.op.moves >= Moves.PERMUTATION:
            source = source.operands[0]
        key = point.attrs.level, source
        if source not in inputs or sources.setdefault(key, point) is not point:
            return []
    return sorted({inputs.index(source) for _, source in sources})


def fits_kernels(call: TracedCall, position: int) -> bool:
    return call.outputs()[position].type.dtype in (np.float32, np.float64)


def with_finite_tests(hits: Sequence[Node], slopes: Sequence[Node]) -> Node:
    """The number of hits, if they are counted, as a float: NaN unless the slopes are finite."""
    total = cast.node(hits[0], dtype=FLOAT.dtype) if hits else None
    for slope in slopes:
        zero = multiply.node(slope, filled_node(0, *slope.tensor_type))
        if slope.type.shape:
            zero = reduce_sum.node(zero, axes=tuple(range(slope.type.ndim)))
        if zero.type != FLOAT:
            zero = cast.node(zero, dtype=FLOAT.dtype)
        total = add.node(total, zero) if total else zero
    assert total is not None
    return total


def with_recheck(program: Program, rechecker: Rechecker, tested: Sequence[int]) -> Program:
    """The program, ending with the test. Its result after the call's outputs counts the hits.

    `tested` are the positions of the results that it has yet to test for being finite.
    """
    routine, prefix, outputs = program.routine, program.prefix, program.call.outputs()
    results, alarms = routine.results[: len(outputs)], routine.results[len(outputs) :]
    tests = ["True"] if rechecker.always else list(alarms)
    for i in tested:
        name, kind = results[i], outputs[i].tensor_type
        if type(kind.size) is not int or kind.size > _LARGEST_INLINE_TEST:
            tests.append(f"not {prefix}all_finite({name})")
        else:
            number = f"{prefix}vdot({name}, {name})" if kind.shape else name
            tests.append(f"not {prefix}isfinite({number})")
    listed = ", ".join(results)
    given = f"[{', '.join(program.call.inputs)}], [{listed}], {alarms[0] if alarms else 0}"
    lines = [f"if {' or '.join(tests)}:", f"    [{listed}] = {prefix}recheck({given})"]
    own: dict[str, Function] = {
        "recheck": rechecker,
        "all_finite": all_finite,
        "vdot": _VDOT,
        "isfinite": cmath.isfinite,
    }
    routine = dataclasses.replace(
        routine,
        body=[*routine.body, *map(Line, lines)],
        results=results,
        functions=routine.functions | {prefix + name: x for name, x in own.items()},
    )
    return dataclasses.replace(program, routine=routine)


class Rechecker:
    """From a call's inputs, its plain results and its number of hits, to the right results."""

    code: weakref.ref[Function]  # the generated function, which holds this

    def __init__(self, call: TracedCall, mode: str) -> None:
        self._call, self.always = call, mode == "always"
        self._outputs, self._exposed = call.outputs(), exposed_positions(call)

    def __call__(self, inputs: list[Any], results: list[Any], hits: float) -> list[Any]:
        probe = _HITS.get()
        if probe is not None:
            probe.append(hits)
            return results
        with np.errstate(all="ignore"):
            if not self.always and self._is_needless(inputs, results, hits):
                return results
            return self._rechecked(inputs, results)

    @functools.cached_property
    def _only_region(self) -> Region | None:
        """The call's derivative, if it has just one and returns that as it is."""
        from gradsmith.rewrite.recheck.regions import outermost

        regions = list(dict.fromkeys(outermost(self._outputs)[1].values()))
        is_only = len(regions) == 1 and set(regions[0].marks) <= set(self._outputs)
        return regions[0] if is_only else None

    @functools.cached_property
    def _points(self) -> list[int]:
        return moved_inputs(self._call)

    @functools.cached_property
    def _looped_value(self) -> int | None:
        """The position of the differentiated value among the results, if it comes of a loop."""
        value = self._only_region.values[0] if self._only_region else None
        has_loops = value in self._outputs and any(x.op in LOOPS for x in all_nodes(self._outputs))
        return self._outputs.index(value) if value and has_loops else None

    def _is_needless(self, inputs: list[Any], results: list[Any], hits: float) -> bool:
        from gradsmith.rewrite.recheck.hidden_zeros import LASTING

        if all(all_finite(results[i]) or np.isfinite(results[i]).all() for i in self._exposed):
            return not hits or (hits < LASTING and self._hits_nearby(inputs) == hits)
        # A loop is slow to interpret, so a function that is NaN there is taken at its word.
        return self._looped_value is not None and np.isnan(results[self._looped_value]).all()

    def _hits_nearby(self, inputs: list[Any]) -> float | None:
        """Hits that stay when the point moves, as on a distance matrix's diagonal, are none."""
        if not self._points:
            return None
        nearby = list(inputs)
        for i in self._points:
            x = inputs[i]
            nearby[i] = x + _steps(i, x.shape, x.dtype) * (abs(x) + (x == 0))
        with contextlib.suppress(Exception), unchecked() as hits:  # it may leave the domain
            self.code()(*nearby)  # type: ignore[misc]
            return hits[0] if hits else None
        return None

    def _rechecked(self, inputs: list[Any], results: list[Any]) -> list[Any]:
        from gradsmith.rewrite.recheck import limits
        from gradsmith.rewrite.recheck.sides import SolverFailed
        from gradsmith.rewrite.wide.values import Budget, Unavailable

        frame, sizes = _frame(self._call, inputs)
        machine = limits.Recheck(Budget(limits.BUDGET), sizes, always=self.always)
        machine.only = self._only_region
        machine.has_met_nans = not all(np.isfinite(x).all() for x in results)
        if self._call.followed:
            if _IN_ENTRY.get():  # the dispatcher can trace the call again, and an entry cannot
                raise PathChanged
            machine.other_path = _OtherPaths(self._call, _RETRACE.get(), machine)
        try:
            found = machine.run(self._outputs, frame)
        except (limits.NothingToMend, SolverFailed):
            return results
        except Unavailable as failure:
            _warn(failure.cause, failure.line)
            return results
        except Exception as error:  # compiled code leaves out what no result needs
            _warn(f"computing the function raises {error!r}", None)
            return results
        if machine.failure:
            _warn(machine.failure.cause, machine.failure.line)
        if not machine.has_changed:
            return results
        return [
            new if new.shape else new[()] for new in (np.array(x.floats, order="C") for x in found)
        ]


@functools.lru_cache(maxsize=8)
def _steps(seed: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Unrelated relative steps, which even squared are not lost in rounding."""
    sizes = 1 + np.random.default_rng(seed).random(shape)
    return np.asarray(np.finfo(dtype).eps ** (1 / 3) * sizes, dtype)


def _frame(call: TracedCall, inputs: Sequence[Any]) -> tuple[dict[Node, Any], dict[Any, int]]:
    from gradsmith.rewrite.wide.values import Value

    pairs = zip(call.inputs.values(), inputs, strict=True)
    frame = {node: Value(node, np.asarray(x, node.type.dtype)) for node, x in pairs}
    sizes = {
        dim: length
        for node, value in frame.items()
        for dim, length in zip(node.type.shape, value.floats.shape, strict=True)
        if type(dim) is not int
    }
    return frame, sizes


class _OtherPaths:
    """The same derivative on the path that a side takes, which differs at some guards."""

    def __init__(self, call: TracedCall, retrace: Retrace | None, owner: Any) -> None:
        self._call, self._retrace, self._owner = call, retrace, owner
        self._traced: dict[object, tuple[TracedCall, Sequence[object]]] = {}

    def __call__(self, region: Region, departures: list[PathChanged]) -> tuple[Region, Any]:
        from gradsmith.rewrite.recheck.regions import Region
        from gradsmith.rewrite.recheck.sides import PathLeft
        from gradsmith.rewrite.wide.machine import Machine

        outcomes: dict[int, int] = {}
        for number, value in map(PathChanged.outcome, departures):
            outcomes = {i: x for i, x in outcomes.items() if i < number} | {number: value}
        key = tuple(outcomes.items())
        if self._retrace is None or len(departures) > _MOST_DEPARTURES:
            raise PathLeft(region.marks[0])
        try:
            self._traced[key] = self._traced.get(key) or self._retrace(outcomes)
        except TraceError:
            raise PathLeft(region.marks[0]) from None
        call, inputs = self._traced[key]
        own, theirs = (_marks(x, region.level) for x in (self._call, call))
        if len(own) != len(theirs) or not set(region.marks) <= set(own):
            raise PathLeft(region.marks[0])
        other = Region.of([theirs[own.index(mark)] for mark in region.marks])
        frame, sizes = _frame(call, inputs)
        found = Machine(self._owner.budget, sizes).run(other.entries, frame)
        return other, dict(zip(other.entries, found, strict=True))


def _marks(call: TracedCall, level: int) -> list[Node]:
    from gradsmith.rewrite.recheck.regions import walk

    order = walk(call.outputs(), lambda node: node.inputs[::-1])
    return [x for x in order if x.op is derivative and x.attrs.level == level]


def _warn(cause: str, line: Location | None) -> None:
    Concern(
        f"this derivative may be at a singular point, and is not rechecked since {cause}; move "
        'off the point, write the function without it, or pass recheck="never"',
        line or user_location(),
    ).warn()
