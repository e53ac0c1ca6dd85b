"""`scipy.stats`: the Yeo-Johnson transform."""

from __future__ import annotations

import numpy as np

from gradsmith.symbolic.tracer.substitutes import substitutes
from gradsmith.symbolic.tracer.tensor import Tensor


@substitutes("scipy.stats._morestats._yeojohnson_transform")
def yeo_johnson(x: Tensor, lmbda: Tensor | float, xp: object = None) -> Tensor:
    """SciPy's own has branches round the powers 0 and 2, in which the power has no effect."""
    from scipy.special import boxcox1p

    is_negative = x < 0
    above = boxcox1p(np.where(is_negative, 0, x), lmbda)
    below = boxcox1p(np.where(is_negative, -x, 0), 2 - lmbda)
    return np.where(is_negative, -below, above)
