"""Tracing a user's function into a callback, and calling a library's solver on callbacks."""

from __future__ import annotations

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.capture import call_traced
from gradsmith.capture.outside.kept_values import refusing_writes
from gradsmith.capture.runtime.comprehensions import note_solve
from gradsmith.capture.runtime.state import NO_VARIABLES, Snapshot
from gradsmith.rewrite.loops.parts import depending_on
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import definers_in
from gradsmith.symbolic.ir.graph import Body, topological_order
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Function, TensorType
from gradsmith.symbolic.ops.callbacks import Leaf, Path, Source, solver_call
from gradsmith.symbolic.ops.control import Failure, check
from gradsmith.symbolic.ops.shape import broadcast, cast_to, reshape_to
from gradsmith.symbolic.tracer import registry
from gradsmith.symbolic.tracer.scope import Scope, current_scope
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor
from gradsmith.symbolic.trees import flatten_tree

Arguments = dict[str, Any]
_WHO = "the function that a solver calls"
_WAY_OUT = "compute that from the solver's result instead"


def overloads_solver(*names: str) -> Callable[[Function], Function]:
    """Register `function(name, arguments)` as the traced form of calls that take functions.

    `arguments` are those that the user gave, by the names that SciPy has for them.
    """

    def register(function: Function) -> Function:
        def overload_of(name: str) -> Function:
            def overload(*args: object, **kwargs: object) -> object:
                bound = inspect.signature(pkgutil.resolve_name(name)).bind(*args, **kwargs)
                given = dict(bound.arguments)
                for parameter in bound.signature.parameters.values():
                    if parameter.kind is parameter.VAR_KEYWORD:
                        given |= given.pop(parameter.name, {})
                note_solve()
                return function(name, given)

            return overload

        for name in names:
            registry.overloads(name)(overload_of(name))
        registry.TAKE_FUNCTIONS.update(names)
        return function

    return register


def call_user(function: object, *args: object, **kwargs: object) -> Any:
    """Call a user's function inside `Callback.traced`. It must leave Python's state alone."""
    state = Snapshot([function, args, kwargs], NO_VARIABLES)
    try:
        with refusing_writes(_WHO, _WAY_OUT):
            result = call_traced(function, args, kwargs)
        for place in state.changes():
            raise TraceError(f"{_WHO} changes {place} outside it; {_WAY_OUT}")
    except TraceError:
        state.restore()
        raise
    return result


@contextlib.contextmanager
def _callback_scope() -> Iterator[Scope]:
    """A `try` around a solver attempts the whole solve, and so need not see the ops inside."""
    with Scope() as scope:
        scope.is_explicit = True
        handlers, scope.root.before_op = scope.root.before_op, None
        try:
            yield scope
        finally:
            scope.root.before_op = handlers


class Callback:
    """A function as a graph, from the variables `arguments` and the outer values `closed`.

    `checks` is the chain of its run-time checks, if it has any.
    """

    def __init__(
        self,
        arguments: Sequence[Node],
        results: Sequence[Node],
        closed: Sequence[Node],
        checks: Sequence[Node] = (),
    ) -> None:
        self.arguments, self.results, self.closed, self.checks = arguments, results, closed, checks

    @classmethod
    def of(
        cls, arguments: Sequence[Node], results: Sequence[Node], checks: Sequence[Node] = ()
    ) -> Callback:
        """All that the arguments do not change is closed over, and so is computed only once."""
        outputs = [*results, *checks]
        order = topological_order(outputs, stop=arguments)
        inside = depending_on(order, arguments)
        read = {*outputs}
        for node in reversed(order):
            if node in read and node not in arguments and (node in inside or _stays_inside(node)):
                inside.add(node)
                read.update(node.inputs)
        closed = [node for node in order if node in read and node not in inside]
        sizes = definers_in(tuple(node.type for node in (*arguments, *closed)))
        return cls(arguments, results, list(dict.fromkeys([*sizes, *closed])), checks)

    @classmethod
    def traced(cls, function: Function, *kinds: TensorType) -> Callback:
        """`function` of tensors of these types. It returns one value, or a tuple of them."""
        arguments = [new_variable("x", kind) for kind in kinds]
        with _callback_scope() as scope:
            found = function(*map(Tensor, arguments))
            results = [as_tensor(x)._node for x in (found if type(found) is tuple else [found])]
        if scope.writes.keys() - {scope.effects}:
            raise TraceError(
                f"{_WHO} writes into an array from outside it, or draws random numbers; make the "
                "array inside the function, and draw beforehand"
            )
        return cls.of(arguments, results, list(scope.writes.values()))

    def __call__(self, *values: Tensor) -> Any:
        """Its result at these values, as part of the graph around. Its checks are left out."""
        found = tuple(map(Tensor, self.body().inline([*self.closed, *[x._node for x in values]])))
        return found[0] if len(found) == 1 else found

    @property
    def result_type(self) -> TensorType:
        return self.results[0].tensor_type

    def body(self) -> Body:
        """A function of (*closed, *arguments), without the checks."""
        return Body.of([*self.closed, *self.arguments], self.results)

    def first(self) -> Callback:
        """The function that gives only the first result."""
        return Callback.of(self.arguments, self.results[:1])


def _stays_inside(node: Node) -> bool:
    """Constants and broadcasts cost nothing, and only arrays can be passed to a callback."""
    return node.is_constant or node.op is broadcast or not isinstance(node.type, TensorType)


def in_double(value: Operand) -> Tensor:
    """The value in the precision that SciPy's solvers work in."""
    x = as_tensor(value)
    return cast_to(x, np.complex128 if x.dtype.kind == "c" else np.float64)


def extra_arguments(given: Arguments, *, any_sequence: bool = False) -> tuple[object, ...]:
    """Take `args` out. Some solvers unpack any sequence; the others only a tuple."""
    args = given.pop("args", ())
    return tuple(args) if any_sequence or isinstance(args, tuple) else (args,)


def numeric_callback(
    function: object,
    kinds: Sequence[TensorType],
    args: Sequence[object],
    kwargs: Mapping[str, object] | None = None,
    *,
    gives_several: bool = False,
    as_scalars: bool = False,
) -> Callback:
    """The user's function of arrays of these types, with its results in double precision."""

    def numbers(value: Operand) -> Tensor:
        x = in_double(value)
        if as_scalars and x._type.size != 1:
            raise ValueError(f"the function must return a scalar, not shape {x._type.shape}")
        return reshape_to(x, ()) if as_scalars else x

    def run(*xs: Tensor) -> object:
        found = call_user(function, *xs, *args, **(kwargs or {}))
        return tuple(map(numbers, found)) if gives_several else numbers(found)

    return Callback.traced(run, *kinds)


def keep_checks(callbacks: Iterable[Callback], result: Tensor) -> None:
    """If the callbacks have checks, let the solve that gives `result` run on every call.

    It would else be dropped where nothing reads it, as the gradient of an integral does not.
    """
    scope = current_scope()
    if scope is not None and any(callback.checks for callback in callbacks):
        has_run = np.all((result == result) | (result != result))
        failure = Failure(AssertionError, "the solver did not run")
        scope.effects.write(check(Tensor(scope.effects.read()), has_run, failure=failure)._node)


def call_solver(
    routine: str | Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    fields: Mapping[Path, TensorType],
    standing_for: Mapping[Node, Tensor] | None = None,
) -> dict[Path, Tensor]:
    """Parts of what `routine(*args, **kwargs)` returns at run time. No gradient can pass them.

    `routine` is a dotted name, or a function that back ends can copy, as an op's kernel is. The
    arguments may nest callbacks, tensors and constants in tuples, lists and dicts. In a rule,
    callbacks close over a body's parameters, and `standing_for` has the operand for each.
    """
    values, structure = flatten_tree((tuple(args), dict(kwargs)))
    callbacks = [x for x in values if isinstance(x, Callback)]
    closed = list(dict.fromkeys(x for callback in callbacks for x in callback.closed))
    operands = [standing_for[x] if standing_for else Tensor(x) for x in closed]
    bodies: dict[str, Body] = {}

    def leaf(value: object) -> Leaf:
        if isinstance(value, Callback):
            name = f"callback_{len(bodies)}"
            bodies[name] = Body.of([*closed, *value.arguments], [*value.results, *value.checks])
            return Leaf(Source.CALLBACK, name, len(value.results))
        if isinstance(value, Tensor | np.ndarray):
            operands.append(as_tensor(value))
            return Leaf(Source.OPERAND, len(operands) - 1)
        if not (value is None or isinstance(value, str | int | float | complex | np.generic)):
            raise TraceError(
                f"a solver in a traced function cannot take a {type(value).__name__} as an "
                "option; leave that option out"
            )
        return Leaf(Source.STATIC, (value, repr(value)))

    leaves = tuple(map(leaf, values))
    results = solver_call(
        *operands,
        routine=routine,
        call=structure,
        leaves=leaves,
        closed=len(closed),
        fields=tuple(fields),
        types=tuple(fields.values()),
        **bodies,
    )
    if standing_for is None:
        keep_checks(callbacks, results[0])
    return dict(zip(fields, results, strict=True))
