"""First and second derivatives of scipy.special against mpmath: a few cases a seed."""

import pytest

from tests.symbolic.special_cases import CASES, faults

GROUPS = 60


@pytest.mark.seeds(quick=1, long=2 * GROUPS)
def test_hessians_agree_with_mpmath(seed):
    names = list(CASES)[seed % GROUPS :: GROUPS]
    backend = "native" if seed // GROUPS % 2 else "numpy"
    assert faults({name: CASES[name] for name in names}, 2, backend) == []
