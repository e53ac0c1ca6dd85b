"""Following the path that the present call takes, where a trace cannot serve every path.

A followed value is computed by the interpreter from this call's inputs, and a run-time check, its
*guard*, joins the chain of checks. The generated code has no effect until it ends, so a call that
fails a guard has simply not happened, and can be tried on other code or traced anew.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from gradsmith.symbolic.errors import Location, TraceError, user_location
from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import node_of, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.control import Failure
from gradsmith.symbolic.tracer.scope import current_scope, known_value
from gradsmith.symbolic.tracer.size_checks import add_check
from gradsmith.symbolic.tracer.tensor import Tensor
from gradsmith.symbolic.tracer.traced_ints import is_one, traced_ints

if TYPE_CHECKING:
    import sympy

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
# The user's lines at which an earlier attempt at this trace found that no path can be followed.
_PATHLESS: contextvars.ContextVar[frozenset[Location | None]]
_PATHLESS = contextvars.ContextVar("pathless", default=frozenset())


class PathChanged(ValueError):
    """Generated code met a call that takes another path than the one that was traced."""

    MESSAGE = "this code was made for another path: test {number} gives {{}}, not {expected}"

    def outcome(self) -> tuple[int, int]:
        """The number of the guard that failed, and the value that it found."""
        number, _, value = str(self).split()[-5:-2]
        return int(number), int(value.rstrip(","))


class CallFails(BaseException):
    """The present call raises `error` before the point that tracing has reached.

    It is no Exception, since the handlers around this point are not those around the failure.
    """

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class _PathWantedError(TraceError):
    """A call under vmap asks for a path, which the examples may not share."""


class Comparison(NamedTuple):
    sides: Sequence[Node]
    location: Location | None
    outcome: int
    margin: float  # between the sides, in the present call


class Path:
    """The path of one trace. `given` tells this call's value of each input so far.

    `corrections` has, by the guard's number, the values in which generated code has been seen to
    differ from the interpreter, as it may by rounding.
    """

    def __init__(
        self, given: Callable[[], Mapping[Node, object]], corrections: Mapping[int, int]
    ) -> None:
        self.followed: list[Location | None] = []  # the user's line behind each guard
        self._tests: list[tuple[Node, int]] = []  # what each guard tests, and the outcome
        self._given = given
        self._corrections = corrections
        self._values: dict[Node, Any] = {}
        self._sizes: dict[sympy.Symbol, int] = {}

    def follow(self, node: Node) -> int | None:
        """This call's value of a boolean or integer with one element, guarded from here on."""
        scope = current_scope()
        assert scope is not None
        found = self.value(node)
        if found is None:
            return None
        number = len(self.followed)
        self.followed.append(user_location())
        value = self._corrections.get(number, int(found.item()))
        self._tests.append((node, value))
        tensor = Tensor(node).reshape(())
        holds = (tensor if value else ~tensor) if tensor.dtype == bool else tensor == value
        failure = Failure(PathChanged, PathChanged.MESSAGE.format(number=number, expected=value))
        add_check(scope, holds, failure, [tensor.astype(np.int64)])
        return bool(value) if tensor.dtype == bool else value

    def comparisons(self) -> Iterator[Comparison]:
        """The followed tests so far that compare two floats."""
        for (node, outcome), location in zip(self._tests, self.followed, strict=True):
            while len(node.operands) == 1:
                node = node.operands[0]
            sides = [np.asarray(self._values.get(x)) for x in node.operands]
            if len(sides) == 2 and all(x.dtype.kind == "f" and x.size == 1 for x in sides):
                margin = abs(sides[0].item() - sides[1].item())
                yield Comparison(node.operands, location, outcome, margin)

    def value(self, node: Node) -> np.ndarray | None:
        """This call's value of a node, unguarded; None if it has not exactly one."""
        scope = current_scope()
        scopes = list(scope.outwards()) if scope else []
        if not (scopes and all(each.runs_once for each in scopes)):
            return None
        bound = {name: value for each in scopes for name, value in each.bound.items()}
        try:
            with np.errstate(all="ignore"):
                # The checks come first, since they may be what keeps the rest from failing. Under
                # vmap they can have no value here.
                with contextlib.suppress(PathChanged):  # a guard that was corrected
                    self._compute(scopes[0].effects.node, bound)
                is_computed = self._compute(node, bound)
        except (TraceError, PathChanged):  # an op without a kernel, or behind such a guard
            return None
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            raise CallFails(error) from None
        return np.asarray(self._values[node]) if is_computed else None

    def _compute(self, node: Node, bound: Mapping[Node, Node]) -> bool:
        values = self._values
        if not values:  # a named size is read from an input, without being computed from it
            self._take_inputs(self._given().items())
        order = topological_order([node], stop=values)
        free = [each for each in order if each.op is variable and each not in values]
        if not all(map(functools.partial(self._bind, bound), free)):
            return False
        known = {each: values[each] for each in order if each in values}
        values.update(zip(order, evaluate(order, known, self._sizes), strict=True))
        return True

    def _bind(self, bound: Mapping[Node, Node], name: Node) -> bool:
        """Give a variable its value, if it is an input or stands for one value."""
        if name in bound:
            if self._compute(bound[name], bound):
                self._values[name] = self._values[bound[name]]
        else:
            self._take_inputs(self._given().items())
        return name in self._values

    def _take_inputs(self, inputs: Iterable[tuple[Node, object]]) -> None:
        for node, value in inputs:
            array = np.asarray(value, node.type.dtype)
            self._values[node] = array if array.ndim else array[()]
            for dim, length in zip(node.type.shape, array.shape, strict=True):
                if type(dim) is not int:
                    self._sizes[dim] = length


def followed_value(x: Tensor) -> int | None:
    """The bool or int that `x` holds in the present call. Any other value compiles again.

    None inside a merged branch or a loop op, or if `x` differs between the examples of a vmap. A
    caller then raises, so that the branch around it is followed, or the loop unrolled.
    """
    known = known_value(x._node)
    if known is not None:
        return known.item()
    scope = current_scope()
    return scope.root.follow_value(x._node) if scope else None


def ask_for_a_path(message: str) -> None:
    """Raise, so that the branches and loops around this call are followed, unless none can be."""
    scope = current_scope()
    scopes = list(scope.outwards()) if scope else []
    bodies = [each for each in scopes if not each.runs_once]
    is_possible = bodies and not any(body.is_explicit for body in bodies)
    if is_possible and user_location() not in _PATHLESS.get():
        raise (_PathWantedError if any(x.is_mapped for x in scopes) else TraceError)(message)


def with_pathless_calls_as_fallback(
    trace: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Where a call under vmap asks in vain, as in a `while`, trace again without its asking."""

    @functools.wraps(trace)
    def tracing(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        token = _PATHLESS.set(frozenset())
        try:
            while True:
                try:
                    return trace(*args, **kwargs)
                except _PathWantedError as error:
                    if error.location in _PATHLESS.get():
                        raise
                    _PATHLESS.set(_PATHLESS.get() | {error.location})
        finally:
            _PATHLESS.reset(token)

    return tracing


def has_length_one(dim: Dim) -> bool:
    """Whether a length is 1, for calls that then drop its axis. False if no path can tell."""
    scope, watcher = current_scope(), traced_ints()
    is_guarded = watcher is not None and watcher.guard.size_text(dim)
    if type(dim) is int or is_guarded or not (scope and scope.root.runs_once):
        return is_one(dim)
    answer = followed_value(Tensor(node_of(dim)) == 1)
    if answer is None:
        ask_for_a_path(
            "the number of axes here depends on whether a length is 1, which differs between "
            "iterations or examples; name the axis, as in squeeze(axis=0), or use reshape"
        )
    return bool(answer)
