"""The code that reads outside values again before each call, and sees whether they still fit."""

from __future__ import annotations

import keyword
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

Path: TypeAlias = str  # the reader's variable that holds an outside value
Reader: TypeAlias = Callable[[Any], Sequence[Any] | None]

SUBJECT: Path = "subject"
_MOST_SPELLED_OUT = 8  # items that a guard compares one by one, since a call costs more


def same_numbers(value: Any, kept: Any) -> bool:
    """Whether two arrays or numbers of one type hold the same bits."""
    a, b = np.asarray(value), np.asarray(kept)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.size > 4096 and a.dtype.kind in "fiu" and a.itemsize <= 8:
        return bool((a.view(f"u{a.itemsize}") == b.view(f"u{a.itemsize}")).all())
    return a.tobytes() == b.tobytes()


def indistinguishable(value: Any, kept: Any) -> bool:
    """Stricter than `==`, which holds for 1 and True, 0.0 and -0.0, and all empty ranges."""
    if value is kept:
        return True
    if type(value) is not type(kept):
        return False
    if isinstance(value, float | complex | np.generic):
        return same_numbers(value, kept)
    if isinstance(value, range):
        return (value.start, value.stop, value.step) == (kept.start, kept.stop, kept.step)
    if isinstance(value, dict):
        return indistinguishable(list(value.items()), list(kept.items()))
    if isinstance(value, tuple | list | frozenset):
        return len(value) == len(kept) and (
            all(map(operator.is_, value, kept)) or all(map(indistinguishable, value, kept))
        )
    # Equal decimals and times can still differ in their digits or their zone.
    return bool(value == kept) and (isinstance(value, int | str) or repr(value) == repr(kept))


def _has_lookalikes(value: Any) -> bool:
    """Whether something that is equal to `value` may act differently."""
    if type(value) is float:
        return value.is_integer()
    equality: object = type(value).__eq__
    return type(value) not in (str, bytes) and equality is not object.__eq__


class Guards:
    """Straight-line source, in which every value from the user stands as a named constant."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
        self._steps: dict[str, Path] = {}
        self._constants: dict[int, str] = {}
        self._namespace: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._lines)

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
        if path != self._constants.get(id(value)):
            self.require(f"{path} is {{}}", value)

    def same_type(self, path: Path, value: Any) -> None:
        self.require(f"type({path}) is {{}}", type(value))

    def same_items(self, path: Path, items: list[Any]) -> None:
        """Guard a list of values that can be compared."""
        self.require(f"{path} == {{}}", items)
        doubtful = [i for i, item in enumerate(items) if _has_lookalikes(item)]
        if len(doubtful) == len(items) > _MOST_SPELLED_OUT:
            self.require(f"{{}}({path}, {{}})", indistinguishable, items)
        elif len(doubtful) > _MOST_SPELLED_OUT:
            pick = operator.itemgetter(*doubtful)
            self.require(f"{{}}({{}}({path}), {{}})", indistinguishable, pick, pick(items))
        elif doubtful:
            tests = " and ".join(f"{path}[{i}] is {self.constant(items[i])}" for i in doubtful)
            self.require(f"{tests} or {{}}({path}, {{}})", indistinguishable, items)

    def same_value(self, path: Path, value: Any) -> None:
        """Guard a value that can be compared, and that nobody will change."""
        if isinstance(value, np.ndarray):
            self.same_type(path, value)
            self.require(f"{{}}({path}, {{}})", same_numbers, value)
        elif isinstance(value, int | str | bytes | np.dtype):
            self.same_type(path, value)
            self.require(f"{path} == {{}}", value)
        elif isinstance(value, dict):
            self.require(f"{path} == {{}}", value)
            self.same_items(self.step(f"list({path}.values())"), list(value.values()))
        else:
            self.require(f"{path} is {{0}} or {{1}}({path}, {{0}})", value, indistinguishable)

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
