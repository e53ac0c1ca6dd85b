"""Finding the unknowns that are far off on their own scale, though within a solver's tolerance.

The Newton step is each unknown's error. At a root of 0 that is all of the unknown, and does no
harm, so an error counts only where the root can be told from 0.
"""

from __future__ import annotations

import numpy as np

from gradsmith.solvers.residual_jacobians import Jacobian
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer.tensor import Tensor

_ERROR_ALLOWED = 0.03  # of an unknown
_ERROR_AT_ZERO = 0.003  # beside unknowns so large that their tolerance allows more
_GAP = 1000  # the ratio of sizes that sets some unknowns apart from the rest
_FEW = 16  # unknowns, which may each have a unit of their own


def _largest(sizes: Tensor) -> Tensor:
    return np.max(sizes, initial=0) if sizes.ndim else sizes


def is_far_off(
    x: Tensor,
    step: Tensor,
    step_from: Function,
    matrix: Jacobian,
    floor: Tensor,
    *,
    is_minimum: bool,
) -> Tensor:
    """Which unknowns have a derivative that such an error may spoil."""
    # What curvature adds to the step. Whatever else fails to shrink along it is noise.
    bend, share = (step - matrix.solve(matrix.product(x - step, step))) / 2, 1 / np.pi
    noise = np.abs(step_from(x - share * step) - (1 - share) * step - share**2 * bend)
    root, error = np.abs(x - step - bend), np.abs(step)
    largest, rounding = _largest(root), 16 * float(np.finfo(x.dtype).eps)
    # A root may be rounding that was done beforehand, as in cos(pi / 2).
    zero = np.minimum(np.maximum(rounding * largest, _ERROR_ALLOWED * error), rounding)
    is_resolved = root > np.maximum(zero, floor) + np.abs(bend) / 10 + 1000 * noise
    is_plain = (error > _ERROR_AT_ZERO + floor + 30 * noise) & (largest > 100 * error)
    is_off = (is_resolved | is_plain) & (error > _ERROR_ALLOWED * root)
    if not x.ndim:
        return is_off
    if not is_minimum and is_static(x._type.shape) and x._type.size <= _FEW:
        return ~matrix.throughout(~is_off)
    # The tail of a field fades into the solver's error, and harms nothing. It leaves no gap.
    small = _largest(np.where(is_off, error, 0)) / _ERROR_ALLOWED
    return (root < small) & ~np.any((root >= small) & (root < _GAP * small))
