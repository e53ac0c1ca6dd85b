"""The keywords that every transformation takes. `gs.jit` describes them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, TypedDict

from gradsmith.rewrite.rule import Identity, Rule
from gradsmith.rewrite.session import Session, current_session

_CHOICES = {"backend": ("numpy", "numba"), "optimize": ("default", "none", "optimal")}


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
        for name, value in keywords.items():
            if name not in cls._fields:
                raise TypeError(f"unexpected keyword {name!r}; the options are {cls._fields}")
            if name in _CHOICES and value is not None and value not in _CHOICES[name]:
                raise ValueError(f"{name} must be one of {_CHOICES[name]}, not {value!r}")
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
