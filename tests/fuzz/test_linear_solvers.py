"""The sparse and dense objectives under every transformation, on both back ends."""

import numpy as np
import pytest

from tests.solvers import dense_objectives, sparse_objectives
from tests.solvers.objective_checks import X, check_transformations

OBJECTIVES = [*sparse_objectives.OBJECTIVES, *dense_objectives.OBJECTIVES]
FIRST = OBJECTIVES.index(sparse_objectives.complex_entries)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
@pytest.mark.seeds(quick=1, long=len(OBJECTIVES))
def test_every_transformation(seed, backend):
    x = X + np.random.default_rng(seed).normal(size=X.shape) / 100
    check_transformations(OBJECTIVES[(FIRST + seed) % len(OBJECTIVES)], x, backend)
