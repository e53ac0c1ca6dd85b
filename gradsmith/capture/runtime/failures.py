"""`raise`, `assert` and `np.errstate` on traced values, and messages that show them."""

from __future__ import annotations

import contextvars
import re
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradsmith.capture.outside.kept_values import kept_tensors
from gradsmith.capture.outside.libraries import is_users_function
from gradsmith.capture.outside.objects import is_traced
from gradsmith.capture.outside.reads import exposed
from gradsmith.capture.runtime.attempts import is_handled
from gradsmith.capture.runtime.values import Block, Truth, real_value, setting
from gradsmith.symbolic.errors import LimitError, TraceError
from gradsmith.symbolic.ir.leaves import new_serial
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.tracer.bodies import require, run_apart
from gradsmith.symbolic.tracer.scope import Scope, current_scope, known_value
from gradsmith.symbolic.tracer.tensor import Tensor
from gradsmith.symbolic.trees import flatten_tree

_RAISED = "_raised_by_traced_code"
_IN_MESSAGE = contextvars.ContextVar("in message", default=False)
_SHOWN: weakref.WeakKeyDictionary[Scope, dict[str, Node]] = weakref.WeakKeyDictionary()
_CHOICES: weakref.WeakKeyDictionary[Scope, dict[str, Mapping[int, str]]]
_CHOICES = weakref.WeakKeyDictionary()
_PERCENT_FIELD = re.compile(r"%%|%(\(\w+\))?[-+ #0-9.]*[a-zA-Z]")
_PLACEHOLDER = re.compile(r"<traced [^<>#]*#(\d+)(:[^<>{}]*)?>")


def _shown_so_far() -> dict[str, Node]:
    scope = current_scope()
    return _SHOWN.setdefault(scope.root, {}) if scope else {}


class _Shown:
    """A traced value in a string: a placeholder, which a run-time check fills in."""

    def __init__(self, value: Tensor) -> None:
        self._value = value

    def __format__(self, spec: str) -> str:
        number = str(new_serial())
        _shown_so_far()[number] = node = self._value._node
        return f"<traced {node.type} #{number}{':' if spec else ''}{spec}>"

    def __repr__(self) -> str:
        return format(self)


def shown_choice(key: Tensor, texts: Mapping[int, str]) -> str:
    """A placeholder for the text that an integer chooses at run time."""
    placeholder = format(_Shown(key))
    if scope := current_scope():
        _CHOICES.setdefault(scope.root, {})[placeholder] = texts
    return placeholder


def shown(value: Any) -> Any:
    """What to put in a string for `value`."""
    if type(value) in (list, tuple):
        return type(value)(map(shown, value))
    if type(value) is dict:
        return {key: shown(item) for key, item in value.items()}
    if not isinstance(value, Tensor):
        methods = ("__repr__", "__str__", "__format__")
        has_own_text = any(getattr(type(value), m) is not getattr(object, m) for m in methods)
        return exposed(value) if has_own_text and not _IN_MESSAGE.get() else value
    # Outside a message a string may be a key or a name, so it is exact wherever it can be.
    is_exact = not _IN_MESSAGE.get() and (
        (value.dtype.kind in "biu" and not value.ndim) or known_value(value._node) is not None
    )
    if is_exact or value._node.is_constant:
        return real_value(value, value._concrete("making a string", "use the number itself"))
    return _Shown(value)


def in_message(block: Callable[[], object]) -> object:
    """The result of code whose strings are only for people to read."""
    with setting(_IN_MESSAGE, True):
        return block()


def percent_formatted(template: str, values: object) -> str:
    """`template % values`, where some are traced."""
    leaves, structure = flatten_tree(values)
    leaves = list(map(shown, leaves))
    if not any(isinstance(leaf, _Shown) for leaf in leaves):
        return template % structure.build(leaves)
    as_strings = _PERCENT_FIELD.sub(lambda m: "%%" if m[0] == "%%" else f"%{m[1] or ''}s", template)
    return as_strings % structure.build(leaves)


def raised(error: BaseException | type[BaseException]) -> BaseException:
    """Mark the exception of a `raise`, so that a traced branch can put it off until run time."""
    error = error() if isinstance(error, type) else error
    if isinstance(error, BaseException):
        setattr(error, _RAISED, True)
    return error


def can_be_deferred(error: BaseException) -> bool:
    """Whether the error is the program's own, to be raised only if its branch is taken."""
    return hasattr(error, _RAISED) or type(error) in (IndexError, ZeroDivisionError)


def require_or_raise(holds: Truth, error: BaseException) -> None:
    scope = current_scope()
    if scope is not None and error is scope.root.uncertain_error and is_handled(error):
        raise error  # its handler needs the state that it was raised in, so the path is followed
    with setting(_IN_MESSAGE, True):
        text = " ".join(str(shown(part)) for part in error.args)
    _require(holds, _made_from_message(error), text)


def _require(holds: Truth, kind: type[BaseException], text: str) -> None:
    """A check whose message is `text` with its placeholders filled in."""
    scope = current_scope()
    choices = _CHOICES.get(scope.root, {}) if scope else {}
    for match in _PLACEHOLDER.finditer(text):
        if match[0] in choices:
            key = Tensor(_shown_so_far()[match[1]])
            for value, chosen in choices[match[0]].items():
                _require(holds | (key != value), kind, text.replace(match[0], chosen))
            return
    values: list[Tensor] = []

    def field(match: re.Match[str]) -> str:
        node = _shown_so_far().get(match[1])
        if node is None:
            return match[0]
        values.append(Tensor(node))
        return f"{{{match[2] or ''}}}"

    message = _PLACEHOLDER.sub(field, text.replace("{", "{{").replace("}", "}}"))
    if scope is not None and not scope.root.may_raise:
        raise TraceError("a VJP rule cannot assert or raise on traced values; check in the op's fn")
    require(holds, kind, message, *values)


def _made_from_message(error: BaseException) -> type[BaseException]:
    """The error's class, or a subclass of it if its own `__init__` wants more than a message."""
    kind = type(error)
    if not is_users_function(kind.__init__):
        return kind
    members = {name: value for name, value in vars(error).items() if not is_traced(value)}
    members |= {"__init__": BaseException.__init__, "__str__": BaseException.__str__}
    return type(kind.__name__, (kind,), members | {"__module__": kind.__module__})


def pass_on_refusal() -> None:
    """Keep a user's handler from swallowing what we could not trace."""
    if isinstance(sys.exception(), TraceError | LimitError):
        raise  # noqa: PLE0704


def under_errstate(manager: np.errstate, block: Block, held: Block = list) -> object:
    """The result of `block`, whose traced work will run under these settings too.

    `held` gives the other tensors that outlive the block.
    """
    given = {k: getattr(manager, f"_{k}") for k in ("all", "divide", "invalid", "over", "under")}
    settings = tuple((kind, action) for kind, action in given.items() if action is not None)
    if any(action in ("call", "log") for _, action in settings):
        raise TraceError("np.errstate cannot call back from compiled code; use 'raise' or 'warn'")
    with np.errstate(**dict(settings)):
        return in_region(block, held, settings)


def in_region(block: Block, held: Block = list, errstate: tuple[tuple[str, str], ...] = ()) -> Any:
    """`run_apart`, except that an error which a `try` awaits ends the region and then goes on."""
    failed: list[Exception] = []

    def run() -> tuple[object, object]:
        try:
            return block(), (held(), kept_tensors())
        except Exception as error:
            if isinstance(error, TraceError | LimitError) or not is_handled(error):
                raise
            failed.append(error)  # what the block has done so far stands
            return None, (held(), kept_tensors())

    result, _ = run_apart(run, errstate)
    if failed:
        raise failed.pop()
    return result
