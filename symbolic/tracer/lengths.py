"""Which lengths differ between the paths through a branch or loop, to be joined at run time."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import ParamSpec, TypeVar

from gradsmith.symbolic.ir.dims import Dim, Shape, definers_in
from gradsmith.symbolic.ir.node import Node

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@dataclasses.dataclass
class _Attempt:
    may_vary: bool
    has_varied: bool = False
    joined_with_one: set[Node] = dataclasses.field(default_factory=set)


_ATTEMPT: contextvars.ContextVar[_Attempt | None] = contextvars.ContextVar("attempt", default=None)


def with_fixed_lengths_as_fallback(
    trace: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Where code cannot take a run-time length, as in `a, b = x[i : i + 2] if p else y`, trace it
    again with joins that require equal lengths and check them at run time.
    """

    @functools.wraps(trace)
    def tracing(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        first = _Attempt(may_vary=True)
        token = _ATTEMPT.set(first)
        try:
            return trace(*args, **kwargs)
        except Exception:
            if first.has_varied:
                _ATTEMPT.set(_Attempt(may_vary=False))
                with contextlib.suppress(Exception):  # the first error is the one to show
                    return trace(*args, **kwargs)
            raise
        finally:
            _ATTEMPT.reset(token)

    return tracing


def varying_axes(shapes: Sequence[Shape], outer: Container[Node]) -> list[int]:
    """The axes whose length depends on data and on the path. `outer` holds what no path makes."""
    attempt = _ATTEMPT.get() or _Attempt(may_vary=True)
    axes = []
    for axis, dims in enumerate(zip(*shapes, strict=True)):
        definers = definers_in(dims) if attempt.may_vary else ()
        if definers and (len(set(dims)) > 1 or any(node not in outer for node in definers)):
            axes.append(axis)
    attempt.has_varied |= bool(axes)
    return axes


def with_lengths(shape: Shape, lengths: Mapping[int, Dim]) -> Shape:
    return tuple(lengths.get(axis, dim) for axis, dim in enumerate(shape))


def note_join(length: Node, dims: Sequence[Dim]) -> None:
    """Record that `length` is whichever of `dims` the path gives."""
    attempt = _ATTEMPT.get()
    if attempt and any(dim == 1 or is_one_on_a_path(dim) for dim in dims):
        attempt.joined_with_one.add(length)


def is_one_on_a_path(dim: Dim) -> bool:
    """Whether `dim` is joined from a fixed length of 1, which code may count on to broadcast."""
    attempt = _ATTEMPT.get()
    return attempt is not None and getattr(dim, "definer", None) in attempt.joined_with_one
