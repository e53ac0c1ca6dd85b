"""Every univariate distribution of the installed SciPy, at the shapes of SciPy's own tests."""

import numpy as np
from scipy import stats
from scipy.stats._distr_params import distcont, distdiscrete

SHAPES = {name: shapes for name, shapes in reversed(distcont + distdiscrete) if type(name) is str}
SHAPES["kappa4"] = (-0.1, 0.1)  # at 0, differences of SciPy's values are mostly rounding
TAILS = ("cdf", "sf", "logcdf", "logsf")
# These have no density with a gradient.
REFUSED = {
    "irwinhall", "ksone", "kstwo", "kstwobign", "landau", "levy_stable", "nchypergeom_fisher",
    "nchypergeom_wallenius", "nct", "studentized_range", "tukeylambda",
} & SHAPES.keys()  # fmt: skip
DENSITY_ONLY = {"gausshyper", "genhyperbolic", "geninvgauss", "norminvgauss"}
TRACED = sorted(SHAPES.keys() - REFUSED)


class Case:
    """A distribution as a function of one vector: its real shapes, then a shift, loc and scale."""

    def __init__(self, name):
        self.distribution, self.shapes = getattr(stats, name), SHAPES[name]
        self.is_discrete = isinstance(self.distribution, stats.rv_discrete)
        self.is_stacked = name == "poisson_binom"  # its one shape is a vector
        density = "pmf" if self.is_discrete else "pdf"
        self.methods = (density, f"log{density}", *(() if name in DENSITY_ONLY else TAILS))
        if self.is_stacked:
            self.shapes, self.real = self.shapes[0], range(len(self.shapes[0]))
        else:
            kinds = self.distribution._shape_info()
            self.real = [i for i, kind in enumerate(kinds) if not kind.integrality]
        placing = [] if self.is_discrete else [0.0, 0.2, 1.3]
        self.start = np.array([self.shapes[i] for i in self.real] + placing or [0.0], float)

    def arguments(self, theta):
        shapes = list(self.shapes)
        for place, i in enumerate(self.real):
            shapes[i] = theta[place]
        placing = {} if self.is_discrete else {"loc": theta[-2], "scale": theta[-1]}
        return [np.array(shapes)] if self.is_stacked else shapes, placing

    def points(self, quantiles=(0.2, 0.55, 0.9)):
        shapes, placing = self.arguments(self.start)
        x = self.distribution.ppf(quantiles, *shapes, **placing)
        return np.minimum(x, self.distribution.support(*shapes)[1] - 1) if self.is_discrete else x

    def table(self, theta, x):
        """A row for each method."""
        shapes, placing = self.arguments(theta)
        x = x if self.is_discrete else x + theta[-3]
        return np.array(
            [getattr(self.distribution, m)(x, *shapes, **placing) for m in self.methods]
        )


def differences(f, theta, step=1e-6):
    """Central ones, with the parameter along the last axis."""
    steps = step * np.eye(len(theta))
    return np.stack([(f(theta + h) - f(theta - h)) / (2 * step) for h in steps], axis=-1)
