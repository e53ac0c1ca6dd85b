"""pandas arguments give pandas' result, or an error that points to .to_numpy()."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs

FRAME = pd.DataFrame(
    {"a": [1.0, 2.0, 4.0], "b": [3.0, np.nan, 7.0], "n": [2, 0, 1]}, index=[5, 6, 7]
)
W = np.array([0.5, -1.0, 2.0])


def doubled_in_a_loop(df, w):
    column, total = df["a"], w[0]
    while total < 3:
        column, total = column * 2, total + 1
    return column.std()


@pytest.mark.parametrize(
    "f",
    [
        lambda df, w: (df["a"] * w).std(),
        lambda df, w: np.std(w * df.a),
        lambda df, w: np.mean((df["b"] - w[0] * df["a"]) ** 2),
        lambda df, w: np.log(df["b"]).sum(),
        lambda df, w: df.sum() * w,
        lambda df, w: df.mean(axis=1),
        lambda df, w: np.mean(df * w),
        lambda df, w: (df - df.mean()) / df.std(),
        lambda df, w: (df @ w).mean(),
        lambda df, w: (df[["n", "a"]] @ w[:2] - df["a"]).var(),
        lambda df, w: df[["n", "a"]]["a"] + len(df),
        lambda df, w: w[df["n"].to_numpy()],
        lambda df, w: np.sum(df["b"].values),
        lambda df, w: np.dot(df["a"], w),
        lambda df, w: np.where(df["a"] > 1, w, 0).std(),
        lambda df, w: np.asarray(df["a"]).std(),
        lambda df, w: sum(df["a"] * w),
        lambda df, w: (df["a"] if w[0] > 0 else df["b"]).std(),
        lambda df, w: gs.checkpoint(np.sin)(df["a"]).std(),
        doubled_in_a_loop,
    ],
)
def test_the_result_is_that_of_pandas(f):
    compiled = gs.jit(f)
    for frame in (FRAME, FRAME * 1):
        assert_allclose(compiled(frame, W), f(frame, W))


def test_gradients_through_and_for_pandas_objects():
    f = gs.grad(lambda w, s: (w * s).std(), (0, 1))
    plain = gs.grad(lambda w, s: (w * s).std(ddof=1), (0, 1))
    assert_allclose(f(W, FRAME["a"]), plain(W, FRAME["a"].to_numpy()))
    assert not np.allclose(f(W, FRAME["a"]), f(W, FRAME["a"].to_numpy()))


def test_columns_of_text_may_stand_beside_the_numbers():
    frame = FRAME.assign(name=list("xyz"))
    assert_allclose(gs.grad(lambda w, df: (w * df["a"]).sum())(W, frame), [1, 2, 4])
    with pytest.raises(gs.TraceError, match="to_numpy"):
        gs.jit(lambda w, df: df.sum())(W, frame)


@pytest.mark.parametrize(
    "f",
    [lambda a, b: a + b, lambda a, b: a @ b, lambda a, b: a[1:] - a[:-1], lambda a, b: a.cumsum()],
)
def test_what_needs_labels_is_refused(f):
    with pytest.raises(gs.TraceError, match="to_numpy"):
        gs.jit(f)(FRAME["a"], FRAME["a"][::-1])
