"""Checking a rule against things that do not depend on it, from the declaration that runs."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator

import numpy as np

import gradsmith.rewrite.rules  # noqa: F401  (declares the built-in rules)
from gradsmith.rewrite.rule import Decomposition, Identity, Rule, VjpRule
from gradsmith.rewrite.session import Session
from gradsmith.rewrite.verify.derivative_trials import kept_derivative_trials, vjp_trials
from gradsmith.rewrite.verify.proof import prove
from gradsmith.rewrite.verify.rewrite_trials import (
    decomposition_trials,
    identity_derivative_trials,
    identity_trials,
)
from gradsmith.rewrite.verify.trials import Trial

_UNEXERCISED = "it did not apply to, or had no finite value on, any of the arrays tried"


@dataclasses.dataclass(frozen=True)
class Verdict:
    """`ok`: every trial passed. `proved`: SymPy also proved the rule's scalar identity.

    `counterexample` describes the first trial that failed, and `trials` counts those that ran.
    """

    ok: bool
    proved: bool
    counterexample: str | None
    trials: int

    def __bool__(self) -> bool:
        return self.ok


def _trials(rule: Rule) -> Iterator[Trial]:
    if isinstance(rule, VjpRule):
        yield from vjp_trials(rule)
    elif isinstance(rule, Decomposition):
        yield from decomposition_trials(rule)
        if rule._keeps_derivatives and rule._op.differentiable:
            yield from kept_derivative_trials(rule)
    elif isinstance(rule, Identity):
        yield from identity_trials(rule)
        yield from identity_derivative_trials(rule)


def verify(rule: Rule) -> Verdict:
    """Try a rule on many shapes, dtypes and extreme values, and try to prove it with SymPy.

    Parameters
    ----------
    rule : Rule
        A rule made by `gs.rule` or `gs.vjp_rule`, or listed by `gs.rules()`.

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
    count, refusal = 0, None
    with Session(optimize="none"), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            for trial in _trials(rule):
                count, refusal = count + trial.compared, refusal or trial.refusal
                if trial.failure:
                    return Verdict(False, False, trial.failure, count)
        except Exception as error:  # a rule that raises is a wrong rule
            return Verdict(False, False, f"{type(error).__name__}: {error}", count)
        if not count:
            return Verdict(
                False, False, f"no trial exercised the rule: {refusal or _UNEXERCISED}", 0
            )
        return Verdict(True, prove(rule), None, count)
