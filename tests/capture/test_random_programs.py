"""Seeded random programs of views, writes, branches and loops."""

import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st
from programs import check_against_numpy, check_optimiser_keeps_finite, programs, quietly

SPECIAL = st.lists(
    st.tuples(st.integers(0, 17), st.sampled_from([0.0, -0.0, np.inf, -np.inf, np.nan])),
    min_size=1,
    max_size=4,
)


@pytest.mark.parametrize(
    ("backend", "count"), [("numpy", 15), pytest.param("numba", 2, marks=pytest.mark.numba)]
)
def test_values_match_numpy_and_gradients_match_differences(backend, count):
    compiled = []

    @seed(1)
    @quietly(count)
    @given(programs())
    def run(source):
        compiled.append(check_against_numpy(source, backend))

    run()
    assert sum(compiled) > count / 2


@seed(2)
@quietly(6)
@given(programs(), SPECIAL)
def test_optimising_never_spoils_a_finite_result(source, special):
    check_optimiser_keeps_finite(source, special)
