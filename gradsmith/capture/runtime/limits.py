"""Ending the Python loops that would run for ever while being traced."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from gradsmith.symbolic.errors import LimitError

MOST_ITERATIONS = 200_000  # of one Python loop that is run while tracing


def never_ends(cause: Exception | None = None) -> LimitError:
    reason = f". It could not be traced as a loop, because {cause}" if cause else ""
    return LimitError(
        f"a Python loop ran {MOST_ITERATIONS:,} iterations while being traced; see that it ends, "
        f"or use array operations, gs.scan or gs.while_loop{reason}"
    )


def limited(items: Iterable[Any]) -> Iterator[Any]:
    for iterations, item in enumerate(items):
        if iterations == MOST_ITERATIONS:
            raise never_ends()
        yield item


def iterations() -> Iterator[int]:
    """The iterations that a `while` in a generator may make."""
    yield from range(MOST_ITERATIONS)
    raise never_ends()
