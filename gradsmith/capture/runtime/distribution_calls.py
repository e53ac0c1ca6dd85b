"""Calls of the univariate distributions of scipy.stats, of their subclasses and frozen forms."""

from __future__ import annotations

import functools
import pickle
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from gradsmith.capture.outside.libraries import is_users_class
from gradsmith.capture.outside.objects import class_member, is_traced
from gradsmith.capture.outside.recording import current_recording
from gradsmith.capture.pandas_objects import bare
from gradsmith.capture.runtime.library_tracing import call_through_source, source_of
from gradsmith.capture.runtime.run_time_calls import call_at_run_time
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer.registry import name_of

_INFRASTRUCTURE = "scipy.stats._distn_infrastructure"
_SELECTIONS = ("apply_where", "_lazywhere", "_lazyselect")
_DERIVED = ("mean", "var", "std", "median", "interval", "nnlf")  # from the other public methods


def call_distribution(
    function: Any, args: Sequence[object], kwargs: Mapping[str, object], hooks: types.ModuleType
) -> object:
    """The traced result, or NotImplemented for any other call and for one on plain values."""
    scipy = sys.modules.get(_INFRASTRUCTURE)
    if scipy is None:
        return NotImplemented
    if isinstance(function, scipy.rv_generic):
        function = types.MethodType(class_member(type(function), "__call__"), function)
    owner, has_tensors = getattr(function, "__self__", None), is_traced((args, kwargs))
    if isinstance(owner, scipy.rv_frozen) and isinstance(function, types.MethodType):
        has_tensors |= is_traced((owner.args, owner.kwds)) or is_users_class(type(owner.dist))
        source = source_of(function, hooks) if has_tensors else None
        return NotImplemented if source is None else source(*args, **kwargs)
    if isinstance(owner, scipy.rv_generic) and not isinstance(owner, scipy.rv_sample):
        is_open = has_tensors or is_users_class(type(owner))  # its attributes may be traced
        source = _method(function, scipy, hooks) if is_open else None
    elif isinstance(function, types.FunctionType) and function.__name__ in _SELECTIONS:
        source = _selection(function, hooks) if has_tensors else None
    else:
        return NotImplemented
    if source is None:
        return NotImplemented
    may_wait = has_tensors and _is_public(function) and not is_users_class(type(owner))
    later = functools.partial(_call_later, function, *bare((args, kwargs)))
    try:
        return call_through_source(function, source, args, kwargs, (), later if may_wait else None)
    except TraceError:
        if has_tensors:
            raise
        return NotImplemented


def _call_later(function: Function, args: Any, kwargs: Any, refusal: TraceError) -> object:
    try:
        return call_at_run_time(function, args, kwargs, refusal)
    except pickle.PicklingError:  # a distribution that has integrated numerically keeps a ufunc
        raise refusal from None


def _is_public(function: Function) -> bool:
    return isinstance(function, types.MethodType) and not function.__name__.startswith("_")


def _selection(function: types.FunctionType, hooks: types.ModuleType) -> Function | None:
    from gradsmith.symbolic.scipy_api.distributions.selections import SELECTIONS

    if not function.__module__.startswith("scipy."):
        return None
    return functools.partial(SELECTIONS[function.__name__], hooks.callee)


def _method(method: Any, scipy: types.ModuleType, hooks: types.ModuleType) -> Function | None:
    from gradsmith.symbolic.scipy_api.distributions import continuous, discrete  # noqa: F401
    from gradsmith.symbolic.scipy_api.distributions.methods import PUBLIC_METHODS
    from gradsmith.symbolic.scipy_api.distributions.standard_form import StandardForm, formula_for

    if not isinstance(method, types.MethodType):
        return None
    form, name = StandardForm(method.__self__, hooks.attribute, hooks.callee), method.__name__
    is_shared = method.__func__.__globals__.get("__name__") == _INFRASTRUCTURE
    if name in ("__call__", "freeze") and (is_shared or form.is_discrete):
        kind = scipy.rv_discrete_frozen if form.is_discrete else scipy.rv_continuous_frozen
        return functools.partial(_freeze, kind, form)
    if name in ("_ppf", "_isf"):
        name_of(sys.modules["scipy.optimize"].brentq)  # this loads the solvers, which invert a cdf
    formula = PUBLIC_METHODS.get(name) if is_shared else None
    formula = formula or formula_for(method.__self__, method.__func__)
    if formula is not None:
        return functools.partial(formula, form)
    return source_of(method, hooks) if name.startswith("_") or name in _DERIVED else None


def _freeze(kind: type, form: Any, /, *args: object, **kwargs: object) -> object:
    """SciPy's own frozen object, without the copy of the distribution that it would make."""
    frozen: Any = object.__new__(kind)
    current_recording().strangers.made.add(frozen)
    frozen.dist, frozen.args, frozen.kwds = form.distribution, args, kwargs
    shapes, _, _ = form.distribution._parse_args(*args, **kwargs)
    frozen.a, frozen.b = form.get_support(*shapes)
    return frozen
