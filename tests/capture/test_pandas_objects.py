"""pandas objects give pandas' result, or an error that points to .to_numpy()."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs
from tests.capture.agreeing import assert_agrees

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
    [lambda a, b: a + b, lambda a, b: a @ b, lambda a, b: a[1:] - a[:-1], lambda a, b: a.rank()],
)
def test_what_needs_labels_is_refused(f):
    with pytest.raises(gs.TraceError, match="to_numpy"):
        gs.jit(f)(FRAME["a"], FRAME["a"][::-1])


def written_after_wrapping(w):
    y = 2 * w
    series = pd.Series(y, copy=True)
    y[0] = 0
    return series


MADE = [
    lambda w: pd.Series(w) ** 2,
    lambda w: pd.Series(data=[w[0], 1, w[2]], name="w").std(),
    lambda w: pd.Series(w[0], index=[5, 6, 7]) * FRAME["b"],
    lambda w: pd.Series(w, FRAME.index, "f8") - FRAME["a"],
    lambda w: pd.Series({"p": w[0], "q": 2}).var(),
    lambda w: pd.DataFrame(w).mean(),
    lambda w: pd.DataFrame(np.outer(w, w), columns=list("abc"))["b"],
    lambda w: pd.DataFrame([[w[0], 1.0], [w[1], w[2]]]).std(),
    lambda w: pd.DataFrame({"a": w, "b": w[0], "n": [1, 2, 3]}).sum(),
    lambda w: pd.DataFrame({"a": pd.Series(w) * 2, "b": np.sin(w)}).diff().sum(axis=1),
    lambda w: pd.Series(pd.Series(w)).mul(w).rsub(1).div(3).pow(2).abs(),
    lambda w: pd.Series(w).where(w > 0).cumsum().fillna(w[0]),
    lambda w: pd.Series(w).mask(pd.Series(w).lt(0)).cumprod(),
    lambda w: pd.Series(w).shift(-1).add(pd.Series(w).shift(0)).mean(),
    lambda w: pd.Series(w).shift(5).isna() * w + pd.Series(w).diff(2).notna(),
    lambda w: pd.Series(w).clip(lower=0) + pd.Series(w).clip(1, w[0] / 2),
    lambda w: pd.Series(w).shift().clip(np.nan, 1.0),
    written_after_wrapping,
]


@pytest.mark.parametrize("f", MADE)
def test_objects_made_of_traced_values(f):
    assert_allclose(gs.jit(f)(W), f(W))
    assert_agrees(lambda w: np.nansum(np.sin(np.asarray(f(w)))), (W,), (W[::-1] * 0.7,))


@pytest.mark.parametrize(
    "f",
    [
        lambda w: pd.Series(w) + FRAME["a"],
        lambda w: pd.Series(pd.Series(w), index=[2, 1, 0]),
        lambda w: pd.DataFrame({"a": pd.Series(w), "b": pd.Series(w, [2, 1, 0])}),
        lambda w: pd.DataFrame({"a": w, "b": FRAME["a"]}),
        lambda w: pd.DataFrame({"a": w, "b": w * 2}, columns=["b", "a"]),
        lambda w: pd.DataFrame([{"a": w[0]}, {"b": w[1]}]),
        lambda w: pd.Series(w, dtype=int),
        lambda w: pd.Series(w).add(1, fill_value=0),
        lambda w: pd.Series(w).add(FRAME["a"]),
    ],
)
def test_making_what_needs_labels_is_refused(f):
    with pytest.raises(gs.TraceError, match="to_numpy"):
        gs.jit(f)(W)
