import numpy as np
from scipy import stats

from tests.symbolic.scipy_checks import check


def test_yeo_johnson_at_the_powers_that_scipy_sets_apart():
    x = np.array([-1.5, 0.0, 0.3, 2.0])
    check(
        lambda x, powers: [stats.yeojohnson(x, powers[i]) for i in range(2)], x, np.array([0, 2.0])
    )
