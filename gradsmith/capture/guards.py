"""The code that reads outside values again before each call, and sees whether they still fit."""

from __future__ import annotations

import keyword
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

Path: TypeAlias = str  # the reader's variable that holds an outside value
Reader: TypeAlias = Callable[[Any], Sequence[Any] | None]

SUBJECT: Path = "subject"


def same_numbers(value: Any, kept: Any) -> bool:
    """Whether two arrays or numbers of one type hold the same bits."""
    a, b = np.asarray(value), np.asarray(kept)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.size > 4096 and a.dtype.kind in "fiu" and a.itemsize <= 8:
        return bool((a.view(f"u{a.itemsize}") == b.view(f"u{a.itemsize}")).all())
    return a.tobytes() == b.tobytes()


class Guards:
    """Straight-line source, in which every value from the user stands as a named constant."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
        self._steps: dict[str, Path] = {}
        self._constants: dict[int, str] = {}
        self._namespace: dict[str, Any] = {}

    def constant(self, value: Any) -> Path:
        name = self._constants.setdefault(id(value), f"k{len(self._constants)}")
        self._namespace[name] = value
        return name

    def step(self, template: str, *values: Any) -> Path:
        """The path to the result of an expression, with `values` at its `{}`."""
        text = self._text(template, values)
        if text not in self._steps:
            self._steps[text] = f"v{len(self._steps)}"
            self._lines[f"{self._steps[text]} = {text}"] = None
        return self._steps[text]

    def attribute(self, path: Path, name: str) -> Path:
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return self.step(f"{path}.{name}")
        return self.step(f"getattr({path}, {{}})", name)

    def item(self, path: Path, key: Any) -> Path:
        return self.step(f"{path}[{{}}]", key)

    def require(self, template: str, *values: Any) -> None:
        self._lines[f"if not ({self._text(template, values)}): return None"] = None

    def same_object(self, path: Path, value: Any) -> None:
        self.require(f"{path} is {{}}", value)

    def same_type(self, path: Path, value: Any) -> None:
        self.require(f"type({path}) is {{}}", type(value))

    def same_value(self, path: Path, value: Any) -> None:
        """Guard a value that can be compared, and that nobody will change."""
        self.same_type(path, value)
        if isinstance(value, float | complex | np.inexact | np.ndarray):
            self.require(f"{path} is {{0}} or {{1}}({path}, {{0}})", value, same_numbers)
        else:
            self.require(f"{path} == {{}}", value)

    def _text(self, template: str, values: Sequence[Any]) -> str:
        return template.format(*map(self.constant, values))

    def reader(self, results: Sequence[Path]) -> Reader:
        body = "\n        ".join([*self._lines, f"return [{', '.join(results)}]"])
        # Whatever goes wrong here goes wrong again, with its proper message, when tracing anew.
        source = (
            f"def read({SUBJECT}):\n    try:\n        {body}\n"
            "    except Exception:\n        return None"
        )
        namespace = {**self._namespace, "__name__": __name__}
        exec(compile(source, "<gradsmith guards>", "exec"), namespace)
        return namespace.pop("read")
