"""Ending the Python loops that would run for ever while being traced."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from gradsmith.symbolic.errors import LimitError

MOST_TRIPS = 200_000  # of one Python loop that is run while tracing


def never_ends(cause: Exception | None = None) -> LimitError:
    reason = f". It could not be traced as a loop, because {cause}" if cause else ""
    return LimitError(
        f"a Python loop ran {MOST_TRIPS:,} trips while being traced; see that it ends, or use "
        f"array operations, gs.scan or gs.while_loop{reason}"
    )


def limited(items: Iterable[Any]) -> Iterator[Any]:
    for trips, item in enumerate(items):
        if trips == MOST_TRIPS:
            raise never_ends()
        yield item


def trips() -> Iterator[int]:
    """The trips that a `while` in a generator may make."""
    yield from range(MOST_TRIPS)
    raise never_ends()
