"""`try`, whose handlers are gone by the time that the traced operations run.

An operation that may raise what an open `try` catches is first *attempted*: a node runs it, only to
tell whether it fails, and the path follows that answer. If it fails in the present call, tracing
raises its error there and then, and Python does the rest.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradsmith.capture.runtime.values import real_value
from gradsmith.symbolic.errors import LimitError, TraceError
from gradsmith.symbolic.ir.dims import expressions_in, is_symbolic, symbols_of
from gradsmith.symbolic.ir.graph import bodies_of, with_nested
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import node_of
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves, Op
from gradsmith.symbolic.ir.types import INT, Array, Function, TensorType
from gradsmith.symbolic.ops.control import check
from gradsmith.symbolic.ops.shape import compares_shapes
from gradsmith.symbolic.tracer.paths import PathChanged
from gradsmith.symbolic.tracer.scope import Scope, current_scope, known_value
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor
from gradsmith.symbolic.trees import flatten_tree

Errors: TypeAlias = Sequence[type[BaseException]]

_WAY_OUT = "test for the condition with `if`, or put the `try` around the call of the compiled code"


class _Handlers:
    """The `try` blocks that are open in one trace. It is shown each new op."""

    def __init__(self) -> None:
        self.open: list[Callable[[], Errors]] = []

    def named(self) -> Errors:
        return [kind for kinds in self.open for kind in kinds()]

    def catching(self, errors: Errors) -> Errors:
        """Which of these exact classes some handler catches. `Exception` stands for any."""
        caught = [
            error if issubclass(error, kind) else kind
            for kind in self.named()
            for error in errors
            if issubclass(error, kind) or (error is Exception and issubclass(kind, error))
        ]
        return list(dict.fromkeys(caught))

    def __call__(self, node: Node) -> None:
        # The ops in a body were shown as they were made, unless a solver calls it.
        if not self.open or (bodies_of(node) and not node.op.raises):
            return
        errors = _errors_of(node)
        if _does_arithmetic(node):
            errors += self._arithmetic_errors()
        caught = self.catching(errors)
        if not caught:
            return
        dims = expressions_in(tuple(inner.attrs for inner in with_nested(node)))
        symbols = [x for dim in dims for x in symbols_of(dim)]
        sizes = [symbol for symbol in symbols if not hasattr(symbol, "definer")]

        def run(*values: Any) -> None:
            lengths = dict(zip(sizes, map(int, values[len(node.inputs) :]), strict=True))
            given = dict(zip(node.inputs, values, strict=False))
            if node.op is check and compares_shapes(node.attrs.failure.message):
                _refuse_to_broadcast(*values[1:])
            evaluate([node], given, lengths, by_reference=True)

        _attempt(node.op.name, run, [*node.inputs, *map(node_of, sizes)], caught)

    def _arithmetic_errors(self) -> list[type[BaseException]]:
        """Arithmetic fails only under settings that say so. A handler's name may hint at some."""
        named = self.named()
        if self.catching([RuntimeWarning]) and _sets_warnings_to_raise():
            raise TraceError(
                "a filter that turns warnings into errors acts only while tracing, so this `try` "
                "would catch nothing; use np.errstate(all='raise') and catch FloatingPointError"
            )
        errors: list[type[BaseException]] = []
        if "raise" in _traced_errstate().values() or {FloatingPointError, ArithmeticError} & {
            *named
        }:
            errors.append(FloatingPointError)
        if {RuntimeWarning, Warning} & {*named}:
            errors.append(RuntimeWarning)
        return errors


def _refuse_to_broadcast(holds: Array, *lengths: Array) -> None:
    """NumPy might not fail here, so raise past the attempt, which catches only `ShapeError`."""
    if not holds and 1 in lengths:
        raise ValueError(
            "a length that is known only at run time is 1 here, and such a length does not "
            "broadcast; take the element with [0]"
        )


def _errors_of(node: Node) -> list[type[BaseException]]:
    """What computing the node may raise, floating-point errors apart."""
    op = node.op
    if op is check:
        error = node.attrs.failure.error
        return [] if error is PathChanged else [error]
    has_unknown_size = is_symbolic((node.attrs, *[x.type for x in node.operands]))
    if op.raises is ValueError:
        return [ValueError] if has_unknown_size else []
    if op.raises is IndexError:
        indices = [x for x in node.operands[1:] if x.type.dtype.kind in "iu"]
        is_fixed = not has_unknown_size and all(x.is_constant for x in indices)
        return [] if is_fixed else [IndexError]
    return [op.raises] if op.raises else []


def _does_arithmetic(node: Node) -> bool:
    is_test = isinstance(node.type, TensorType) and node.type.dtype == bool
    return node.op.moves is Moves.NO and not is_test


def _traced_errstate() -> dict[str, str]:
    """The settings of the np.errstate blocks that the function has entered."""
    scope = current_scope()
    settings: dict[str, str] = {}
    for each in reversed(list(scope.outwards()) if scope else []):
        for kind, action in each.errstate:
            kinds = np.geterr() if kind == "all" else [kind]
            settings |= dict.fromkeys(kinds, action)
    return settings


def _sets_warnings_to_raise() -> bool:
    scope = current_scope()
    before = {*map(id, scope.root.warning_filters)} if scope else set()
    added = [entry for entry in warnings.filters if id(entry) not in before]
    return any(
        action == "error" and issubclass(RuntimeWarning, kind) for action, _, kind, *_ in added
    )


class _Attempt:
    """A kernel that gives 0 if `run` succeeds, and else the number of its error, from 1."""

    def __init__(self, name: str, run: Function, caught: Errors) -> None:
        self.__name__ = f"the `try` around {name}"
        self.error: BaseException | None = None  # as met while tracing
        self._run, self._caught, self._errstate = run, tuple(caught), _traced_errstate()

    def __call__(self, *values: Array) -> int:
        try:
            with np.errstate(**self._errstate):
                self._run(*values)
        except self._caught as error:
            if current_scope() is not None:
                self.error = error
            return next(i for i, kind in enumerate(self._caught, 1) if isinstance(error, kind))
        return 0


def _attempt(name: str, run: Function, operands: Sequence[Node], caught: Errors) -> None:
    """Raise now what `run(*operands)` raises in the present call, and guard that outcome."""
    scope = current_scope()
    assert scope is not None
    if all(operand.is_constant for operand in operands):
        run(*evaluate(operands))
        return
    kernel = _Attempt(name, run, caught)
    op = Op(f"attempt_{name}", lambda *_: INT, kernel, differentiable=False, built_in=False)
    node = op.node(*[Tensor(operand)._node for operand in operands])
    outcome = scope.root.follow_value(node)
    if outcome is None:
        known = known_value(node)
        if known is None:
            raise TraceError(
                f"a `try` cannot catch what {name} raises inside vmap, gs.cond or a loop that "
                f"must stay one; {_WAY_OUT}"
            )
        outcome = int(known)
    if outcome:
        kind = caught[outcome - 1]
        # Only the generated code may have met the error, if it rounds otherwise.
        raise (
            kernel.error if isinstance(kernel.error, kind) else kind.__new__(kind, f"{name} failed")
        )


def _open_handlers() -> _Handlers | None:
    scope = current_scope()
    handlers = scope and scope.root.before_op
    return handlers if isinstance(handlers, _Handlers) and handlers.open else None


def is_handled(error: BaseException) -> bool:
    handlers = _open_handlers()
    return handlers is not None and isinstance(error, tuple(handlers.named()))


def attempt_on_numbers(function: Function, args: Sequence[object], errors: Errors) -> None:
    """Attempt Python's own arithmetic, which raises where the traced one gives infinity or NaN."""
    handlers = _open_handlers()
    caught = handlers.catching(errors) if handlers else ()
    if caught:
        tensors = list(map(as_tensor, args))

        def run(*values: Array) -> None:
            function(*map(real_value, tensors, values))

        _attempt(function.__name__.strip("_"), run, [x._node for x in tensors], caught)


@contextlib.contextmanager
def trying(handled: Callable[[], list[object]]) -> Iterator[None]:
    """Open while the body of a `try` is traced. `handled` gives the classes that it catches."""
    scope = current_scope()
    if scope is None:
        yield
        return
    root = scope.root
    if not isinstance(root.before_op, _Handlers):
        root.before_op = _Handlers()
    blocks = root.before_op.open
    kinds = functools.cache(lambda: flatten_tree(handled())[0])
    blocks.append(kinds)
    try:
        yield
    except Exception as error:
        _refuse_if_uncertain(error, root, kinds())
        raise
    finally:
        blocks.remove(kinds)  # a generator may end its block out of turn


def _refuse_if_uncertain(error: Exception, root: Scope, kinds: Errors) -> None:
    is_refusal = isinstance(error, TraceError | LimitError)
    if error is root.uncertain_error and isinstance(error, tuple(kinds)) and not is_refusal:
        raise TraceError(
            f"a `try` cannot catch this {type(error).__name__}, which comes out of a traced "
            f"branch, loop or transformation; {_WAY_OUT}"
        ) from error
