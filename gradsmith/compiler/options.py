"""The keywords that every transformation takes. `gs.jit` describes them."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, NamedTuple, TypedDict

from gradsmith.rewrite.rule import Identity, Rule
from gradsmith.rewrite.session import Session, current_session

NATIVE = "native"  # the folder in `backends` that both of its names stand for
_BACKENDS = {"numpy": "numpy", "native": NATIVE, "numba": NATIVE}
_LEVELS = ("default", "none", "optimal")


def _require_one_of(choices: tuple[str, ...], value: object, name: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")


def checked_backend(value: str, name: str = "backend") -> str:
    _require_one_of(tuple(_BACKENDS), value, name)
    return _BACKENDS[value]


@dataclasses.dataclass
class Defaults:
    backend: str


DEFAULTS = Defaults(
    checked_backend(os.environ.get("GRADSMITH_BACKEND") or "numpy", "GRADSMITH_BACKEND")
)


class Keywords(TypedDict, total=False):
    backend: str | None
    optimize: str | None
    rules: Iterable[Rule]
    debug_nans: bool


class Options(NamedTuple):
    """The keywords, checked. None leaves the choice to an inner function, or to the default."""

    backend: str | None = None
    optimize: str | None = None
    rules: tuple[Identity, ...] = ()
    debug_nans: bool = False

    @classmethod
    def checked(cls, **keywords: Any) -> Options:
        for name in keywords:
            if name not in cls._fields:
                raise TypeError(f"unexpected keyword {name!r}; the options are {cls._fields}")
        if keywords.get("backend") is not None:
            keywords["backend"] = checked_backend(keywords["backend"])
        if keywords.get("optimize") is not None:
            _require_one_of(_LEVELS, keywords["optimize"], "optimize")
        rules = keywords.pop("rules", None) or ()
        rules = tuple(rules) if isinstance(rules, Iterable) else (rules,)
        for rule in rules:
            if not isinstance(rule, Identity):
                raise TypeError(f"rules= takes rules made with @gs.rule, not {rule!r}")
        return cls(rules=rules, **keywords)

    def around(self, inner: Options) -> Options:
        """The options when transformations nest: the outer choices win, and rules add up."""
        rules = tuple(dict.fromkeys(self.rules + inner.rules))
        backend, optimize = self.backend or inner.backend, self.optimize or inner.optimize
        return Options(backend, optimize, rules, self.debug_nans or inner.debug_nans)

    def session(self) -> Session:
        return Session(self.optimize, self.rules, current_session().without)
