"""Where the derivative exists it is found, however the function is spelled."""

import os

import pytest

from tests.fuzz.respellings import verdict


@pytest.mark.seeds(quick=1, long=1)
def test_respelled_singular_cases(seed):
    count = 1000 if os.environ.get("FUZZ") == "long" else 24
    reports = {"right": [], "flagged": [], "wrong": []}
    for number in range(seed * count, (seed + 1) * count):
        outcome, report = verdict(number if count == 1000 else 7 * number)  # across all kinds
        reports[outcome].append(report)
    assert not reports["wrong"], "\n".join(reports["wrong"])
    assert len(reports["flagged"]) <= count // 100, "\n".join(reports["flagged"])
