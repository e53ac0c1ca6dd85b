"""Seeded random programs of views, writes, branches and loops."""

import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st
from programs import check_against_numpy, check_optimiser_keeps_finite, programs, quietly

import gradsmith as gs
from gradsmith.rewrite.session import Session


def placed(*values):
    return st.lists(st.tuples(st.integers(0, 17), st.sampled_from(values)), min_size=1, max_size=4)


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
@given(programs(), placed(0.0, -0.0, np.inf, -np.inf, np.nan))
def test_optimising_never_spoils_a_finite_result(source, special):
    check_optimiser_keeps_finite(source, special)


@seed(3)
@quietly(8)
@given(programs(), placed(1e308, -1e308, 1e200, -1e154, 1e-300))
def test_only_rules_that_reorder_may_overflow_on_huge_values(source, special):
    reordering = {rule.name for rule in gs.rules() if getattr(rule, "_reorders", False)}
    assert reordering
    with Session(without=frozenset(reordering)):
        check_optimiser_keeps_finite(source, special)
