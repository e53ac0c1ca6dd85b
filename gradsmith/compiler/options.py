"""The keywords that every transformation takes. `gs.jit` describes them."""

from __future__ import annotations

import dataclasses
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from gradsmith.rewrite.rule import Identity, Rule
from gradsmith.rewrite.session import Session, current_session

NATIVE = "native"  # the folder in `backends` that both of its names stand for
_BACKENDS = {"numpy": "numpy", "native": NATIVE, "numba": NATIVE}
_LEVELS = ("default", "none", "optimal")
_RECHECKS = ("auto", "always", "never")

DynamicAxes = tuple[tuple[str, tuple[int, ...]], ...]  # arguments' names, each with its axes


def _require_one_of(choices: tuple[str, ...], value: object, name: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")


def checked_backend(value: str, name: str = "backend") -> str:
    _require_one_of(tuple(_BACKENDS), value, name)
    return _BACKENDS[value]


def _checked_axes(dynamic: Any) -> DynamicAxes:
    try:
        return tuple(
            (str.__str__(name), tuple(map(operator.index, x if isinstance(x, Sequence) else [x])))
            for name, x in sorted(dynamic.items())
        )
    except (AttributeError, TypeError):
        raise TypeError(
            f'dynamic= maps names of arguments to an axis or axes, as {{"X": 0}}, not {dynamic!r}'
        ) from None


@dataclasses.dataclass
class Defaults:
    backend: str
    recheck: str = "auto"


DEFAULTS = Defaults(
    checked_backend(os.environ.get("GRADSMITH_BACKEND") or "numpy", "GRADSMITH_BACKEND")
)


class Keywords(TypedDict, total=False):
    backend: str | None
    optimize: str | None
    rules: Iterable[Rule]
    debug_nans: bool
    dynamic: Mapping[str, int | Sequence[int]] | None
    recheck: str | None


class Options(NamedTuple):
    """The keywords, checked. None leaves the choice to an inner function, or to the default."""

    backend: str | None = None
    optimize: str | None = None
    rules: tuple[Identity, ...] = ()
    debug_nans: bool = False
    dynamic: DynamicAxes = ()
    recheck: str | None = None

    @classmethod
    def checked(cls, **keywords: Any) -> Options:
        for name in keywords:
            if name not in cls._fields:
                raise TypeError(f"unexpected keyword {name!r}; the options are {cls._fields}")
        if keywords.get("backend") is not None:
            keywords["backend"] = checked_backend(keywords["backend"])
        if keywords.get("optimize") is not None:
            _require_one_of(_LEVELS, keywords["optimize"], "optimize")
        if keywords.get("recheck") is not None:
            _require_one_of(_RECHECKS, keywords["recheck"], "recheck")
        dynamic = keywords.get("dynamic")
        keywords["dynamic"] = () if dynamic is None else _checked_axes(dynamic)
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
        dynamic = tuple(sorted(dict(inner.dynamic + self.dynamic).items()))
        debug_nans, recheck = self.debug_nans or inner.debug_nans, self.recheck or inner.recheck
        return Options(backend, optimize, rules, debug_nans, dynamic, recheck)

    def session(self) -> Session:
        is_native = (self.backend or DEFAULTS.backend) == NATIVE
        return Session(self.optimize, self.rules, current_session().without, is_native)
