"""Higher derivatives of scipy.special, a few functions a seed."""

import pytest

from tests.rewrite.test_orders import SPECIAL, check_orders
from tests.symbolic.special_cases import CASES, faults

GROUPS = 60


@pytest.mark.seeds(quick=1, long=2 * GROUPS)
def test_hessians_agree_with_mpmath(seed):
    names = list(CASES)[seed % GROUPS :: GROUPS]
    backend = "native" if seed // GROUPS % 2 else "numpy"
    assert faults({name: CASES[name] for name in names}, 2, backend) == []


@pytest.mark.native
@pytest.mark.seeds(quick=1, long=20)
def test_native_code_to_order_three(seed):
    check_orders(SPECIAL[seed % 20 :: 20], 3, "native")
