"""`gs.verify` as users call it, with SymPy's attempt at a proof, on every built-in rule."""

import pytest

import gradsmith as gs

SLICES = 100


@pytest.mark.seeds(quick=1, long=SLICES)
def test_a_proof_is_attempted_without_error(seed):
    verdicts = list(map(gs.verify, gs.rules()[seed % SLICES :: SLICES]))
    assert verdicts and all(verdicts)
