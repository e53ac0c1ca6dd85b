"""Pickles written by commit b5316bf, on Python 3.11. Never write these files again.

Most hold a compiled function, its arguments, and the result that it gave then. Between them the
graphs hold every op that `gs.function` could store, the markers of the stability rules included.
"""

import pickle
import sys
import zipfile
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import gradsmith as gs

with zipfile.ZipFile(Path(__file__).with_name("format_1_pickles.zip")) as archive:
    STORED = {name: archive.read(name) for name in archive.namelist()}
CALLS = [name for name in STORED if name not in ("names", "errors", "cache_info")]


@pytest.mark.parametrize("name", CALLS)
def test_a_stored_function_gives_what_it_gave(name):
    if name.startswith("code_") and sys.version_info[:2] != (3, 11):
        with pytest.raises(gs.GradsmithError, match="bytecode of Python 3.11"):
            pickle.loads(STORED[name])
        return
    function, args, expected = pickle.loads(STORED[name])
    gs.tree_map(
        lambda found, stored: assert_allclose(found, stored, rtol=1e-7, atol=1e-9, strict=True),
        function(*args),
        expected,
    )


def test_stored_public_names_are_todays():
    stored = pickle.loads(STORED["names"])
    assert len(stored) > 30
    assert stored == {name: getattr(gs, name) for name in stored}


def test_stored_errors_and_counts_open():
    shape, trace, limit = pickle.loads(STORED["errors"])
    assert isinstance(shape, gs.ShapeError) and isinstance(limit, gs.LimitError)
    assert isinstance(trace, gs.TraceError) and str(trace) == "refused (at model.py:1)"
    assert pickle.loads(STORED["cache_info"]).misses == 0
