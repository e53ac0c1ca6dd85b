"""Questions about an array's memory get NumPy's answer, or are refused."""

import itertools
import random

import numpy as np
import pytest

import gradsmith as gs

X = np.array([[0.7, 1.3, 0.4], [2.1, 0.2, 0.9]])
MAKERS = [
    lambda x: 2 * x, lambda x: -x[0], lambda x: np.sin(x.T), lambda x: x.T.copy(), lambda x: x,
    lambda x: x.astype(float, copy=False), lambda x: x.astype("f4"), lambda x: x @ x.T,
    lambda x: np.zeros((2, 3)), lambda x: np.array(x, order="F"), lambda x: np.array(x, ndmin=3),
    lambda x: np.stack([x, x], 1), lambda x: np.concatenate([x, x], None), lambda x: np.eye(2),
    lambda x: np.where(x > 1, x, 0), lambda x: np.tensordot(x, x, (0, 0)), lambda x: x[:, [0, 1]],
    lambda x: np.full_like(x.T, 2), lambda x: np.arange(6), lambda x: np.tile(x, 2),
    lambda x: np.add(x, 1, out=np.zeros((3, 3))[1:]), lambda x: np.copy(x[:, ::-1]),
    np.asarray, lambda x: np.asarray(x, "f4"), lambda x: np.asarray(x.T, order="C"),
]  # fmt: skip
VIEWS = [
    lambda y: y, lambda y: y[1:], lambda y: y[..., ::2], lambda y: y.T, lambda y: y.T.ravel(),
    lambda y: y.reshape(-1, 1), lambda y: y[...], np.squeeze, np.atleast_2d, np.real, np.imag,
    lambda y: np.broadcast_to(y, (2, *y.shape)), lambda y: np.require(y, None, "W"),
]  # fmt: skip
QUESTIONS = [
    lambda y, v: v.base is None, lambda y, v: v.base is y, lambda y, v: v.flags.owndata,
    lambda y, v: v.flags["C"], lambda y, v: v.flags.f_contiguous, lambda y, v: v.flags.writeable,
    lambda y, v: getattr(v, "base", None) is None, np.shares_memory, np.may_share_memory,
    lambda y, v: np.shares_memory(X, v),
]  # fmt: skip


def asking(make, is_locked, view, question):
    def f(x):
        y = make(x)
        if is_locked:
            y.flags.writeable = False
        return question(y, view(y))

    return f


@pytest.mark.seeds(quick=1, long=20)
def test_every_answer_is_numpys(seed):
    choices = list(itertools.product(MAKERS, [False, True], VIEWS, QUESTIONS))
    answered = 0
    for choice in random.Random(seed).sample(choices, 200):
        f = asking(*choice)
        try:
            answer = gs.jit(f)(X)
        except gs.TraceError:
            continue
        assert answer == f(X), choices.index(choice)
        answered += 1
    assert answered > 40
