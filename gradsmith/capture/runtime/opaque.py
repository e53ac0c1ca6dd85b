"""Clear errors from code that capture cannot see into: compiled, or without source."""

from __future__ import annotations

import builtins
import types
from collections.abc import Callable, Mapping, Sequence

from gradsmith.capture.convert.conversion import lacks_source
from gradsmith.capture.outside.libraries import is_library
from gradsmith.capture.runtime.library_calls import call_for_real
from gradsmith.capture.runtime.values import is_traced
from gradsmith.capture.tracebacks import causes, entries
from gradsmith.symbolic.errors import GradsmithError, TraceError
from gradsmith.symbolic.tracer.public_names import public_name
from gradsmith.symbolic.tracer.tensor import Tensor

# These say nothing about the type of an argument.
_UNRELATED = (GradsmithError, LookupError, MemoryError, OSError, RecursionError, StopIteration,
              Warning)  # fmt: skip
# Like the built-ins, these take any object, and fail on a tensor as they would on its value.
_GENERIC = ("operator", "itertools", "functools", "collections")


def call_opaque(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """Call a library that may take tensors. If it does not, it gets real values or is refused."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if not (is_traced((args, kwargs)) and _rejects_tensors(function, error)):
            raise
    return call_for_real(function, args, kwargs)


def _rejects_tensors(function: object, error: Exception) -> bool:
    modules = [entry.tb_frame.f_globals.get("__name__") for entry in entries(error)][1:]
    is_from_callback = not all(map(is_library, modules))
    is_from_tensor = bool(modules) and str(modules[-1]).startswith("gradsmith.")
    is_unrelated = isinstance(error, _UNRELATED) or is_from_tensor
    if is_from_callback or (is_unrelated and not _needed_a_value(error)):
        return False
    home = public_name(function).partition(".")[0]
    return home not in _GENERIC and not hasattr(builtins, home)


def blame_missing_source(error: Exception) -> None:
    """Say so, if the error may come from a function that ran unconverted for lack of source."""
    codes = [entry.tb_frame.f_code for entry in entries(error)]
    unconverted = [code for code in codes if lacks_source(code)]
    if not unconverted:
        return
    advice = _advice(unconverted[-1])
    refusal = next(filter(_needed_a_value, causes(error)), None)
    if isinstance(refusal, TraceError) and advice not in refusal.message:
        refusal.message += f". {advice}"
        refusal.args = (refusal.message,)
    if isinstance(refusal, TraceError) and refusal is not error:
        raise refusal from None  # NumPy has put an error of its own in the way
    is_unexplained = isinstance(error, TypeError) and "Tensor" in str(error)
    if is_unexplained and advice not in getattr(error, "__notes__", ()):
        error.add_note(advice)


def _needed_a_value(error: BaseException) -> bool:
    codes = [entry.tb_frame.f_code for entry in entries(error)]
    return bool(codes) and codes[-1] is Tensor._concrete.__code__


def _advice(code: types.CodeType) -> str:
    return (
        f"The source of {code.co_name} was not found in {code.co_filename}, and without source "
        "only NumPy's own functions and operators are traced; define it in a file or a notebook, "
        "and reload a file that was edited"
    )
