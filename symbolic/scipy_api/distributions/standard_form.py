"""A distribution without location and scale, and the formulas that replace its private methods."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.numpy_api.arguments import refuse_unless
from gradsmith.symbolic.ops import library_kernels
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor

Formula = TypeVar("Formula", bound=Function)

_FORMULAS: dict[tuple[str, str], Function] = {}  # by the names of SciPy's class and method
_RELIED_ON = {f"_{log}{name}" for log in ("", "log") for name in ("pdf", "pmf", "cdf", "sf")}


def replaces(*methods: str) -> Callable[[Formula], Formula]:
    """Register a formula for methods such as "beta._pdf". It gets a `StandardForm` first."""

    def register(formula: Formula) -> Formula:
        for method in methods:
            family, name = method.split(".")
            _FORMULAS[family if family.startswith("rv_") else f"{family}_gen", name] = formula
        return formula

    return register


def is_scipys(kind: type) -> bool:
    return kind.__module__.startswith("scipy.")


def _family_of(kind: type) -> type:
    return next(filter(is_scipys, kind.__mro__))


def formula_for(distribution: object, method: Function) -> Function | None:
    """What replaces this function of the distribution's class, if anything does."""
    kind, name = type(distribution), method.__name__
    # A family's formula may call other methods than SciPy's code does, which a subclass may change.
    added = {key for base in kind.__mro__[:-1] if not is_scipys(base) for key in vars(base)}
    is_changed = not added.isdisjoint(_RELIED_ON)
    for base in filter(is_scipys, kind.__mro__):
        is_own = not is_changed and (base is _family_of(kind) or name in vars(base))
        is_meant = is_own or base.__name__.startswith("rv_")
        is_same = getattr(base, name, None) is method
        if is_meant and is_same and (base.__name__, name) in _FORMULAS:
            return _FORMULAS[base.__name__, name]
    return None


class StandardForm:
    """Traced access to a distribution: `form.logpdf(z, *shapes)` calls its `_logpdf`.

    `read` gets an attribute and `traced` prepares a callable, both as converted code does.
    """

    def __init__(
        self,
        distribution: Any,
        read: Callable[[object, str], Any],
        traced: Callable[[Function], Function],
    ) -> None:
        self.distribution = distribution
        self.read = functools.partial(read, distribution)
        self.traced = traced
        self.is_scipys = is_scipys(type(distribution))
        self.is_discrete = hasattr(distribution, "pmf")

    def __getattr__(self, name: str) -> Function:
        return self.traced(self.read(f"_{name}"))

    def by_scipy(self, method: str, *operands: Operand) -> Tensor:
        """The value of a public method from SciPy itself, without derivatives."""
        family = _family_of(type(self.distribution)).__name__.removesuffix("_gen")
        # That one takes its shapes as one array.
        refuse_unless(family != "poisson_binom", f"scipy.stats.{family}.{method}")
        arrays = np.broadcast_arrays(*[as_tensor(x).astype(float) for x in operands])
        return library_kernels.density(*arrays, of=f"{family}.{method}")
