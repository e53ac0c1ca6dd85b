"""Checking a rule against things that do not depend on it, from the declaration that runs."""

from __future__ import annotations

import dataclasses
import functools
import html
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

import gradsmith.rewrite.rules  # noqa: F401  (declares the built-in rules)
from gradsmith.rewrite.rule import Decomposition, Equation, Identity, Rule, VjpRule
from gradsmith.rewrite.session import Session
from gradsmith.rewrite.verify.derivative_trials import kept_derivative_trials, vjp_trials
from gradsmith.rewrite.verify.points import Operands, checked_points
from gradsmith.rewrite.verify.proof import prove
from gradsmith.rewrite.verify.rewrite_trials import (
    decomposition_trials,
    identity_derivative_trials,
    identity_trials,
)
from gradsmith.rewrite.verify.trials import Trial

_UNEXERCISED = "it did not apply to, or had no finite value on, any of the arrays tried"


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
    """`ok`: every trial passed. `proved`: SymPy also proved the rule's scalar identity.

    `counterexample` describes the first trial that failed, and `trials` counts those that ran.
    """

    ok: bool
    proved: bool
    counterexample: str | None
    trials: int
    rule: Rule | None = dataclasses.field(default=None, compare=False)

    def __bool__(self) -> bool:
        return self.ok

    def _summary(self) -> str:
        name = self.rule.name if self.rule else "the rule"
        if not self.ok:
            return f"{name} failed verification"
        return f"{name} passed {self.trials} trials{', and SymPy proved it' * self.proved}"

    def _named_counterexample(self) -> str:
        """With the names that the rule's function gives its operands."""
        names = _operand_names(self.rule) if self.rule else []
        by_position = {f"x{i}": name for i, name in enumerate(names)}
        text = self.counterexample or ""
        return re.sub(r"\bx\d+\b", lambda found: by_position.get(found[0], found[0]), text)

    def __repr__(self) -> str:
        return self._summary() + ("" if self.ok else f":\n  {self._named_counterexample()}")

    def _repr_html_(self) -> str:
        summary = html.escape(self._summary())
        if self.ok:
            return f"<p>\u2713 {summary}</p>"
        example = html.escape(self._named_counterexample())
        return f'<p><b>\u2717 {summary}</b></p><pre style="white-space:pre-wrap">{example}</pre>'


def _operand_names(rule: Rule) -> list[str]:
    if isinstance(rule, VjpRule):
        return rule._operand_names()
    return rule._parameters() if isinstance(rule, Equation | Decomposition) else []


def _trials(rule: Rule, at: Sequence[Operands] | None) -> Iterator[Trial]:
    if isinstance(rule, VjpRule):
        yield from vjp_trials(rule, at)
    elif isinstance(rule, Decomposition):
        yield from decomposition_trials(rule, at)
        if rule._keeps_derivatives and rule._op.differentiable and at is None:
            yield from kept_derivative_trials(rule)
    elif isinstance(rule, Identity):
        yield from identity_trials(rule, at)
        yield from identity_derivative_trials(rule, at)


def verify(rule: Rule, at: Iterable[object] | None = None) -> Verdict:
    """Try a rule on many shapes, dtypes and extreme values, and try to prove it with SymPy.

    Parameters
    ----------
    rule : Rule
        A rule made by `gs.rule` or `gs.vjp_rule`, or listed by `gs.rules()`.
    at : list of tuples, optional
        Operands, one tuple a point. The rule is then tried at and near those alone.

    Returns
    -------
    Verdict
        `ok` is true if every trial passed, and `proved` if SymPy also proved the scalar identity.
        `counterexample` describes the first trial that failed, and `trials` counts those that ran.

    Examples
    --------
    >>> @gs.rule
    ... def cosine_is_even(x):
    ...     return np.cos(-x), np.cos(x)
    >>> gs.verify(cosine_is_even).ok
    True
    >>> @gs.rule
    ... def root_of_square(x):  # wrong for negative x
    ...     return np.sqrt(x * x), x
    >>> gs.verify(root_of_square).ok
    False
    """
    if not isinstance(rule, Rule):
        raise TypeError(
            f"verify takes a rule, made by @gs.rule or @gs.vjp_rule or listed by gs.rules(), not "
            f"{type(rule).__name__}; check a function's gradient with gs.check_grads"
        )
    points = None if at is None else checked_points(at)
    verdict = functools.partial(Verdict, rule=rule)
    count, refusal = 0, None
    with Session(optimize="none"), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            for trial in _trials(rule, points):
                count, refusal = count + trial.compared, refusal or trial.refusal
                if trial.failure:
                    return verdict(False, False, trial.failure, count)
        except Exception as error:  # a rule that raises is a wrong rule
            return verdict(False, False, f"{type(error).__name__}: {error}", count)
        if not count:
            return verdict(
                False, False, f"no trial exercised the rule: {refusal or _UNEXERCISED}", 0
            )
        # A proof for some values of the constants would be none of the rule.
        is_general = points is None and not getattr(rule, "_constants", ())
        return verdict(True, is_general and prove(rule), None, count)
