"""Running a user's Python function on tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any


class Recording:
    """What one compilation read from outside its arguments."""

    def __init__(self, function: Any) -> None:
        self.inputs: list[Any] = []

    def __enter__(self) -> Recording:
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    def reader(self) -> Callable[[Any], list[Any] | None]:
        return lambda function: []


def call_traced(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return function(*args, **kwargs)


def code_key(function: Any) -> Any:
    return function
