"""`scipy.interpolate`: the compiled routine under piecewise polynomials such as `CubicSpline`."""

from __future__ import annotations

import math
import operator

import numpy as np

from gradsmith.symbolic.numpy_api.arguments import static
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor
from gradsmith.symbolic.tracer.views import write_out


@overloads("scipy.interpolate._ppoly.evaluate")
def evaluate(c: Operand, x: Operand, xp: Operand, dx: int, extrapolate: bool, out: Tensor) -> None:
    """Derivative `dx` at `xp` of the pieces with coefficients `c`, between the breakpoints `x`."""
    c, x, xp, dx = as_tensor(c), as_tensor(x), as_tensor(xp), operator.index(dx)
    if dx < 0:
        raise ValueError("Order of derivative cannot be negative")
    direction = np.where(x[-1] >= x[0], 1.0, -1.0)
    piece = np.searchsorted(direction * x[1:-1], direction * xp, side="right")
    offset, coefficients = (xp - x[piece])[:, None], c[:, piece]
    degree = static(c._type.shape[0], "a piecewise polynomial") - 1
    result = np.zeros_like(coefficients[0])
    for power in range(degree, dx - 1, -1):
        result = result * offset + math.perm(power, dx) * coefficients[degree - power]
    is_inside = (direction * xp >= direction * x[0]) & (direction * xp <= direction * x[-1])
    has_value = ~np.isnan(xp) if extrapolate else is_inside
    write_out(np.where(has_value[:, None], result, np.nan), out)
