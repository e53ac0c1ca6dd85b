"""Tracebacks of refusals that show the user's lines alone."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import ParamSpec, TypeVar

from gradsmith.symbolic.errors import LimitError, MissingGradientError, ShapeError, TraceError
from gradsmith.symbolic.tracer.scope import current_scope

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# Any other error may be our fault, and a report of it needs every frame.
_REFUSALS = (TraceError, ShapeError, MissingGradientError, LimitError)


def entries(error: BaseException) -> Iterator[TracebackType]:
    """The entries of the error's traceback, outermost first."""
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next


def causes(error: BaseException | None) -> list[BaseException]:
    """The error, and the chain of those that Python prints before it."""
    chain: list[BaseException] = []
    while error is not None and not any(error is seen for seen in chain):
        chain.append(error)
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return chain


def _is_ours(entry: TracebackType) -> bool:
    module = str(entry.tb_frame.f_globals.get("__name__"))
    is_plumbing = module.partition(".")[0] in ("gradsmith", "contextlib")
    return is_plumbing and module != "gradsmith.generated"


def _is_for_tracing(error: TraceError) -> bool:
    """Whether its class is one by which the parts of capture tell refusals apart."""
    return type(error).__module__.startswith("gradsmith.capture.")


def hide_our_frames(error: BaseException) -> None:
    """Take gradsmith's frames out of a refusal's traceback. A bare `raise` then adds none."""
    if not isinstance(error, _REFUSALS) or os.environ.get("GRADSMITH_TRACEBACK") == "full":
        return
    if current_scope() is None and isinstance(error, TraceError) and _is_for_tracing(error):
        error.__class__ = TraceError
    for link in causes(error):
        shown = None
        for entry in reversed([entry for entry in entries(link) if not _is_ours(entry)]):
            shown = TracebackType(shown, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        link.__traceback__ = shown


def hides_our_frames(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Apply `hide_our_frames` to what a public function raises."""

    @functools.wraps(function)
    def public(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            hide_our_frames(error)
            raise

    return public
