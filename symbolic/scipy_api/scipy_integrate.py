"""`scipy.integrate`: the trapezoidal rule."""

from __future__ import annotations

from gradsmith.symbolic.numpy_api.axes import one_axis
from gradsmith.symbolic.numpy_api.calculus import trapezia, trapezoid
from gradsmith.symbolic.numpy_api.registration import computes
from gradsmith.symbolic.ops import sequences
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Operand, Tensor


@computes("scipy.integrate.cumulative_trapezoid")
def cumulative_trapezoid(
    y: Tensor,
    x: Tensor | None = None,
    dx: Operand = 1.0,
    axis: int = -1,
    initial: int | None = None,
) -> Tensor:
    if initial not in (None, 0):
        raise ValueError("`initial` must be `None` or `0`.")
    if y._type.shape[one_axis(axis, y.ndim)] == 0:
        raise ValueError("At least one point is required along `axis`.")
    areas = trapezia(y, x, dx, axis).cumsum(axis)
    return areas if initial is None else sequences.padded(areas, one_axis(axis, y.ndim), 1, 0)


overloads("scipy.integrate.trapezoid")(trapezoid)
