import numpy as np
import pytest

import gradsmith as gs
from tests.rewrite.hard_cases import CASES


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{case[1].__name__}")
def test_hard_case(case, backend):
    _, derivative, args, order, expected = case
    for _ in range(order):
        derivative = gs.grad(derivative, backend=backend)
    with np.errstate(all="ignore"):
        found = np.asarray(derivative(*args))
    rtol = 1e-5 if expected.dtype == np.float32 else 1e-9
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=0, strict=True)
