"""Capture: running a user's Python function on tensors, so that it leaves a graph.

`call_traced` is the way in. `convert/` rewrites each function's source as it is called, `runtime/`
is what the rewritten code calls, and `outside/` guards whatever it reads beyond its arguments.
`tracing` has what the transformations share.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any

from gradsmith.capture.outside.kept_values import refusing_writes
from gradsmith.capture.outside.libraries import is_users_class, is_users_function
from gradsmith.capture.outside.objects import same_objects
from gradsmith.capture.outside.reads import with_stand_ins
from gradsmith.capture.outside.recording import Recording, current_recording
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.trees import flatten_tree

__all__ = ["Recording", "call_body", "call_traced", "code_key"]


def call_traced(function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """Call a user's function so that its branches, loops and outside reads are traced too."""
    from gradsmith.capture.runtime.calls import callee
    from gradsmith.capture.runtime.library_calls import blame_missing_source
    from gradsmith.capture.runtime.library_tracing import name_package_call
    from gradsmith.capture.runtime.values import IN_TRACED_CALL

    recording = current_recording()
    leaves, structure = flatten_tree((tuple(args), dict(kwargs)))
    given = [recording.stand_in(leaf) for leaf in leaves]
    if not same_objects(given, leaves):
        args, kwargs = structure.build(given)
    token = IN_TRACED_CALL.set(True)
    try:
        return with_stand_ins(callee(recording.stand_in(function))(*args, **kwargs))
    except Exception as error:
        blame_missing_source(error)
        name_package_call(error)
        raise
    finally:
        IN_TRACED_CALL.reset(token)


def call_body(function: object, args: Sequence[object]) -> object:
    """`call_traced` for the body of a gs.cond or a loop, which must leave Python's state alone."""
    from gradsmith.capture.runtime.state import NO_VARIABLES, Snapshot

    if (scope := current_scope()) is not None:
        scope.is_explicit = True
    state = Snapshot([function], NO_VARIABLES)
    with refusing_writes("the body of a gs.cond, gs.scan or gs.while_loop", "return the new value"):
        result = call_traced(function, args, {})
    for place in state.changes():
        raise TraceError(
            f"the body of a gs.cond, gs.scan or gs.while_loop changes {place} outside it; return "
            "the new value instead"
        )
    return result


def code_key(value: object) -> object:
    """Equal for functions or objects that may share compilations, if the reader then agrees."""
    if isinstance(value, types.FunctionType):
        code = value.__code__
        return (code, code.co_filename) if is_users_function(value) else (code, id(value))
    if isinstance(value, types.MethodType):
        return code_key(value.__func__), type(value.__self__)
    if isinstance(value, functools.partial):
        return type(value), code_key(value.func)
    is_library_callable = callable(value) and not is_users_class(type(value))
    is_named = is_library_callable or isinstance(value, type | types.ModuleType)
    return (type(value), id(value)) if is_named else type(value)
