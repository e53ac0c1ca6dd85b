"""The code that reads outside values again before each call, and sees whether they still fit."""

from __future__ import annotations

import copy
import enum
import keyword
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradsmith.capture.outside.objects import is_constant

Path: TypeAlias = str  # the reader's variable that holds an outside value
Reader: TypeAlias = Callable[[Any], Sequence[Any] | None]

SUBJECT: Path = "subject"
_MOST_INLINED = 8  # items that a guard compares one by one, since a call costs more


def same_numbers(value: object, kept: object) -> bool:
    """Whether two arrays or numbers of one type hold the same bits."""
    a, b = np.asarray(value), np.asarray(kept)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.size > 4096 and a.dtype.kind in "fiu" and a.itemsize <= 8:
        return bool((a.view(f"u{a.itemsize}") == b.view(f"u{a.itemsize}")).all())
    return a.tobytes() == b.tobytes()


def indistinguishable(value: object, kept: Any) -> bool:
    """Stricter than `==`, which holds for 1 and True, 0.0 and -0.0, and all empty ranges."""
    if value is kept:
        return True
    kind = type(kept)
    if type(value) is not kind:
        return False
    if isinstance(value, float | complex | np.generic):
        return same_numbers(value, kept)
    if isinstance(value, range):
        return (value.start, value.stop, value.step) == (kept.start, kept.stop, kept.step)
    if isinstance(value, dict):
        return indistinguishable(list(value.items()), list(kept.items()))
    if isinstance(value, tuple | list | frozenset):
        if len(value) != len(kept):
            return False
        return all(map(operator.is_, value, kept)) or all(map(indistinguishable, value, kept))
    # Equal decimals and times can still differ in their digits or their zone.
    return bool(value == kept) and (isinstance(value, int | str) or repr(value) == repr(kept))


def _has_lookalikes(value: object) -> bool:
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

    def constant(self, value: object) -> Path:
        name = self._constants.setdefault(id(value), f"k{len(self._constants)}")
        self._namespace[name] = value
        return name

    def is_constant(self, path: Path) -> bool:
        return path in self._namespace

    def step(self, template: str, *values: object) -> Path:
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

    def item(self, path: Path, key: object) -> Path:
        return self.step(f"{path}[{{}}]", key)

    def cell(self, function: Path, position: int) -> Path:
        return self.step(f"{function}.__closure__[{position}].cell_contents")

    def require(self, template: str, *values: object) -> None:
        self._lines[f"if not ({self._text(template, values)}): return None"] = None

    def same_object(self, path: Path, value: object) -> None:
        if path != self._constants.get(id(value)):
            self.require(f"{path} is {{}}", value)

    def same_type(self, path: Path, value: object) -> None:
        self.require(f"type({path}) is {{}}", type(value))

    def same_items(self, path: Path, items: list[object]) -> None:
        """Guard a list of values that can be compared."""
        self.require(f"{path} == {{}}", items)
        doubtful = [i for i, item in enumerate(items) if _has_lookalikes(item)]
        if len(doubtful) == len(items) > _MOST_INLINED:
            self.require(f"{{}}({path}, {{}})", indistinguishable, items)
        elif len(doubtful) > _MOST_INLINED:
            pick = operator.itemgetter(*doubtful)
            self.require(f"{{}}({{}}({path}), {{}})", indistinguishable, pick, pick(items))
        elif doubtful:
            tests = " and ".join(f"{path}[{i}] is {self.constant(items[i])}" for i in doubtful)
            self.require(f"{tests} or {{}}({path}, {{}})", indistinguishable, items)

    def same_keys(self, path: Path, container: Iterable[object]) -> Iterator[tuple[object, Path]]:
        """Guard the keys of a dict or the members of a set, and give those that can change."""
        keys, path = list(container), self.step(f"list({path})")
        self.same_items(path, keys)
        return self._objects_among(keys, path)

    def _objects_among(self, keys: list[object], path: Path) -> Iterator[tuple[object, Path]]:
        for i, key in enumerate(keys):
            if is_constant(key):
                continue
            if type(key) is tuple or type(key) is frozenset:
                yield from self._objects_among(list(key), self.step(f"list({path}[{i}])"))
            else:
                yield key, self.constant(key) if isinstance(key, enum.Enum) else self.item(path, i)

    def same_value(self, path: Path, value: object) -> None:
        """Guard a value that can be compared, and that nobody will change."""
        if isinstance(value, np.ndarray):
            self.same_type(path, value)
            self.require(f"{{}}({path}, {{}})", same_numbers, value)
            if value.dtype.names:
                self.same_value(self.attribute(path, "dtype"), value.dtype)
        elif isinstance(value, int | str | bytes | np.dtype):
            self.same_type(path, value)
            # A dtype's fields can be renamed in place, and copies of an array share its dtype.
            kept = copy.deepcopy(value) if isinstance(value, np.dtype) else value
            self.require(f"{path} == {{}}", kept)
        elif isinstance(value, dict):
            self.require(f"{path} == {{}}", value)
            self.same_items(self.step(f"list({path}.values())"), list(value.values()))
        else:
            self.require(f"{path} is {{0}} or {{1}}({path}, {{0}})", value, indistinguishable)

    def _text(self, template: str, values: Sequence[object]) -> str:
        return template.format(*map(self.constant, values))

    def function(self, parameters: str, lines: Sequence[str]) -> Callable[..., None]:
        """A function of the subject and `parameters`, which finds the paths that `lines` use."""
        needed = set(re.findall(r"\w+", " ".join(lines)))
        steps = []
        for text, path in reversed(self._steps.items()):
            if path in needed:
                needed.update(re.findall(r"\w+", text))
                steps.append(f"{path} = {text}")
        body = "\n    ".join([*reversed(steps), *lines])
        return self._defined("write", f"def write({SUBJECT}, {parameters}):\n    {body}")

    def reader(self, results: Sequence[Path]) -> Reader:
        body = "\n        ".join([*self._lines, f"return [{', '.join(results)}]"])
        # Whatever goes wrong here goes wrong again, with its proper message, when tracing anew.
        source = (
            f"def read({SUBJECT}):\n    try:\n        {body}\n"
            "    except Exception:\n        return None"
        )
        return self._defined("read", source)

    def _defined(self, name: str, source: str) -> Callable[..., Any]:
        namespace = {**self._namespace, "__name__": __name__}
        exec(compile(source, "<gradsmith guards>", "exec"), namespace)
        return namespace.pop(name)
