import numpy as np
import pytest

import gradsmith as gs
from tests.rewrite.singular_cases import CASES


@pytest.mark.filterwarnings("error::gradsmith.AccuracyWarning")
@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{case[1].__name__}")
def test_singular_case(case, backend):
    kind, derivative, args, order, expected = case
    recheck = "always" if kind == "cancel" else None
    for _ in range(order):
        derivative = gs.grad(derivative, backend=backend, recheck=recheck)
    with np.errstate(all="ignore"):
        found = np.asarray(derivative(*args))
    atol = 1e-14 * abs(expected).max()
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=atol, strict=True)
