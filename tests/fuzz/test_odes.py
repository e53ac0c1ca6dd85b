"""Every ODE model on both back ends and to second order, and the ODE ops to third order.

A seed is the number of a case, so `make test` runs only the first of each test.
"""

import itertools

import pytest

from tests.rewrite.test_orders import SOLVES, check_orders
from tests.solvers.ode.models import MODELS, check

CASES = list(itertools.product(["numpy", "native"], [1, 2], MODELS))


@pytest.mark.seeds(quick=1, long=len(CASES))
def test_a_model(seed):
    backend, order, name = CASES[seed % len(CASES)]
    check(name, backend, order)


@pytest.mark.seeds(quick=1, long=2 * len(SOLVES))
def test_an_op_to_order_three(seed):
    name, backend = SOLVES[seed // 2 % len(SOLVES)], ["numpy", "native"][seed % 2]
    check_orders([name], 3, backend)
