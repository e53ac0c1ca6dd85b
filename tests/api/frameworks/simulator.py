"""The function that each framework is given, and what it should make of it."""

import importlib
import os

import numpy as np
import pytest

STATE, RATE, PICKS = np.array([0.3, 0.7, 1.1]), 0.4, np.array([2, 0])


def framework(name):
    """The library, which must be there where `make test` has installed it."""
    is_required = os.environ.get("FRAMEWORKS") == "required"
    return importlib.import_module(name) if is_required else pytest.importorskip(name)


def simulate(u, rate, picks, *, steps):
    for _ in range(steps):
        u -= rate * np.sin(u)
    return {"energy": np.sum(u**2), "picked": u[picks], "largest": np.argmax(u), "unit": "J"}


def loss(u, rate):
    found = simulate(u.copy(), rate, PICKS, steps=2)
    return found["energy"] + np.sum(found["picked"])


def gradient(u=STATE, rate=RATE):
    """For (*u, rate), by complex steps."""
    points = np.append(u, rate) + 1e-30j * np.eye(len(u) + 1)
    return np.array([loss(x[:-1], x[-1]).imag * 1e30 for x in points])


def second_for_rate():
    return (gradient(rate=RATE + 1e-6)[-1] - gradient(rate=RATE - 1e-6)[-1]) / 2e-6
