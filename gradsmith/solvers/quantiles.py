"""Quantiles of scipy.stats that have no closed form: SciPy's values, as roots of the cdf."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradsmith.solvers.callbacks import Callback
from gradsmith.solvers.implicit import Wording, root_of
from gradsmith.symbolic.scipy_api.distributions.standard_form import StandardForm, replaces
from gradsmith.symbolic.tracer.tensor import Tensor

_WORDING = Wording("density", "the quantile", "that SciPy found is not accurate")
# Their own quantiles come from compiled searches, or pick out elements.
_UNTRACEABLE = (
    "cosine",
    "genexpon",
    "invgauss",
    "ncf",
    "ncx2",
    "rice",
    "skewnorm",
    "truncnorm",
    "wald",
)


def _inverse(function: Callable[..., Tensor], found: Tensor, y: Tensor, *shapes: Tensor) -> Tensor:
    """`found`, at which `function` gives `y`."""
    residual = Callback.traced(lambda x: function(x, *shapes) - y, found._type)
    return root_of(residual, found, 1e-6 * (1 + np.abs(found)), _WORDING)


@replaces("rv_continuous._ppf", *[f"{family}._ppf" for family in _UNTRACEABLE])
def ppf(form: StandardForm, q: Tensor, *shapes: Tensor) -> Tensor:
    if not form.is_scipys:
        return form.ppfvec(q, *shapes)
    return _inverse(form.cdf, form.by_scipy("ppf", q, *shapes), q, *shapes)


@replaces(*[f"{family}._isf" for family in _UNTRACEABLE])
def isf(form: StandardForm, q: Tensor, *shapes: Tensor) -> Tensor:
    return _inverse(form.sf, form.by_scipy("isf", q, *shapes), q, *shapes)
