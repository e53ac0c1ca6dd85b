"""The errors that gradsmith raises, each pointing at the user's own line."""

from __future__ import annotations

import sys
import warnings
from types import FrameType
from typing import Any, NamedTuple

_LIBRARIES = frozenset(
    {"gradsmith", "numpy", "scipy", "sklearn", "sympy", "contextlib", "functools"}
)


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class BackwardLocation(Location):
    """The origin of code that computes the gradient of a line."""

    __slots__ = ()

    def __str__(self) -> str:
        return f"the gradient of {self.file}:{self.line}"


def user_frame() -> FrameType | None:
    """The innermost frame on the stack that belongs to the user."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            return frame
        frame = frame.f_back
    return None


def location_of(frame: FrameType | None) -> Location | None:
    return None if frame is None else Location(frame.f_code.co_filename, frame.f_lineno)


def user_location() -> Location | None:
    """The innermost line on the stack that belongs to the user."""
    return location_of(user_frame())


class GradsmithError(Exception):
    """The base of every error that gradsmith raises.

    Examples
    --------
    >>> issubclass(gs.TraceError, gs.GradsmithError)
    True
    """

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location or user_location()

    def __str__(self) -> str:
        return f"{self.message} (at {self.location})" if self.location else self.message

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.message, self.location)


class TraceError(GradsmithError):
    """Code that cannot be traced.

    Examples
    --------
    >>> gs.jit(lambda x: np.save("x.npy", x))(np.ones(2))
    Traceback (most recent call last):
    gradsmith.symbolic.errors.TraceError: numpy.save is not supported ...
    """


class ShapeError(GradsmithError, ValueError):
    """Shapes that do not fit.

    Examples
    --------
    >>> gs.jit(lambda x: x + np.ones(3))(np.ones(2))
    Traceback (most recent call last):
    gradsmith.symbolic.errors.ShapeError: operands could not be broadcast ...
    """


class MissingGradientError(GradsmithError):
    """A gradient must pass through an op that has no VJP rule.

    Examples
    --------
    >>> gs.grad(gs.define_op("cube", lambda x: x**3, elementwise=True))(2.0)
    Traceback (most recent call last):
    gradsmith.symbolic.errors.MissingGradientError: ...cube...
    """

    op: object = None  # the one that lacks a rule


class LimitError(GradsmithError):
    """A documented size limit is passed.

    Examples
    --------
    >>> def halve(x):
    ...     return halve(x / 2)
    >>> gs.jit(halve)(8.0)
    Traceback (most recent call last):
    gradsmith.symbolic.errors.LimitError: ...
    """


class AccuracyWarning(UserWarning):
    """A derivative is probably not what you mean. The message names the line and the way out.

    Examples
    --------
    >>> import warnings
    >>> def bisected_root(a, low=0.0, width=8.0):
    ...     for _ in range(40):
    ...         width /= 2
    ...         low = np.where((low + width) ** 2 < a, low + width, low)
    ...     return low
    >>> with warnings.catch_warnings(action="error", category=gs.AccuracyWarning):
    ...     gs.grad(bisected_root)(2.0)
    Traceback (most recent call last):
    gradsmith.symbolic.errors.AccuracyWarning: ...
    """


_SHOWN: dict[str, dict[Any, Any]] = {}  # for each file, what the warning filters have let through


class Concern(NamedTuple):
    """An `AccuracyWarning` that tracing found, to give whenever the compiled code is used."""

    message: str
    location: Location | None

    def warn(self) -> None:
        file, line = self.location or ("<unknown>", 0)
        text = f"{self.message} (at {self.location})" if self.location else self.message
        registry = _SHOWN.setdefault(file, {})
        warnings.warn_explicit(text, AccuracyWarning, file, line, registry=registry)
