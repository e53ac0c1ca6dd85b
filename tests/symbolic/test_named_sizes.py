"""One compilation for a named size gives NumPy's answer at every size, 0 and 1 included."""

import numpy as np
import pytest
import sympy

import gradsmith as gs

# `x` is n by 3 and `v` has length n. Each family is compiled once.
CALLS = {
    "reductions": """
        x.sum(0); np.prod(x, 0); np.prod(x); np.mean(x, 1); x.max(0, initial=0); (v > 0).any()
        np.cumsum(x); np.cumprod(x, 0); np.maximum.accumulate(v); np.nansum(v); np.sort(x, 0)
        np.count_nonzero(v > 0); np.argsort(v); np.unique(v); np.logaddexp.reduce(v)
    """,
    "statistics": """
        np.mean(v); np.var(x, 0); np.std(v); np.median(x, 0); np.nanmean(x); np.median(x, 1)
        np.histogram(v, [-1, 0, 1], weights=v)[0]; np.bincount((v > 0) * 2); np.nanmedian(v)
    """,
    "products": """
        v @ x; x.T @ x; x @ x.T; np.outer(v, x); np.einsum("ni,n,nj->ij", x, v, x); np.kron(v, x)
        np.diag(v); np.diag(v, 1); np.trace(x); np.diag(x, -1); np.tril(x)
        np.triu(np.outer(v, v), 1)
        np.cross(x, x[::-1]); np.vander(v, 3); np.polyval([1, 2, 3], v); np.tensordot(x, x)
    """,
    "shapes": """
        x.reshape(-1); x.reshape(3, x.shape[0]); x.T.ravel(); x[:, None].squeeze(1); np.flip(x)
        np.broadcast_to(v, (2, v.size)); np.concatenate([v, x.ravel()]); np.stack([v, v], 1)
        np.column_stack([x, v]); np.append(v, 1); np.split(np.tile(v, 2), 2)[1] * v
        np.array_split(v, 2)[0]; np.repeat(x, 2, 0); np.roll(v, 2); np.pad(x, 1)
        np.meshgrid(v, v)[1]
    """,
    "selection": """
        x[v > 0]; np.where(v > 0)[0]; np.argwhere(x > 0); np.take_along_axis(x, x.argsort(0), 0)
        np.zeros_like(x) + x; np.full_like(v, 2) * v; np.select([v > 0], [v]); np.insert(v, 0, 1)
        np.diff(v); np.diff(x, 2, 0); np.trapezoid(v); np.trapezoid(x, v, axis=0); np.unwrap(4 * v)
        v[1:] - v[:-1]; v[::2]; v[-2:]; v[1:-1] * v[2:]; v[: v.shape[0] // 2]; v[::-2]
        x - x[:1]; v[-1:] * x.T; x[:1] * x[-1:]; np.subtract.accumulate(x); np.hypot.reduce(v)
    """,
    "sizes as numbers": """
        v.shape[0] * v; v / (v.size + 1); 1.0 / (x.size + 1) * v; v * (v.size / 2); v.size**0.5 * v
        v.size - v; (v.size > v) * v; v.astype("f4") * (v.size / 2); v.size % 2 + v
    """,
    "at least one": """
        x.max(0); np.argmin(x); np.ptp(v); np.quantile(x, [0.2, 1], 0); np.average(x, 0, v**2)
        np.interp(x, np.sort(v), v); np.delete(v, -1); np.resize(v, 4); x.reshape(x.shape[0], -1)
        np.pad(v, 2, "edge"); np.pad(v, 3, "reflect"); np.pad(x, 2, "wrap"); np.cov(x.T, ddof=0)
        np.convolve(v, [1, 2, 3]); np.convolve(v, [1, 2, 3, 4], "same"); np.convolve(v, v, "valid")
        np.correlate(v, [1, 2, 3, 4], "same"); np.correlate([1, 2, 3], v); np.histogram(v, 2)[0]
        np.apply_along_axis(lambda row: row[1:] * row[0], 1, x * v[:, None])
    """,
    "at least three": """
        np.gradient(v); np.gradient(x, np.cumsum(v**2), axis=0, edge_order=2); np.partition(v, 2)
        np.lib.stride_tricks.sliding_window_view(v, 3); np.corrcoef(x.T); np.var(v, ddof=1)
    """,
}
SMALLEST = {"at least one": 1, "at least three": 3}


def results(calls, x, v):
    return [eval(call, {"np": np, "x": x, "v": v}) for call in calls]


def total(values):
    return sum(np.sum(np.sin(value)) for value in values if np.result_type(value) == np.float64)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # means of nothing
@pytest.mark.parametrize("family", CALLS)
def test_one_compilation_serves_every_size(family):
    calls = CALLS[family].strip().replace("\n", ";").split(";")
    inputs = gs.tensor("x", ("n", 3)), gs.tensor("v", ("n",))
    outputs = results(calls, *inputs)
    compiled = gs.function(inputs, [*outputs, *gs.gradients(total(outputs), inputs, None)[1:]])
    rng = np.random.default_rng(3)
    for n in range(SMALLEST.get(family, 0), 7):
        x, v, step = rng.normal(size=(n, 3)), rng.normal(size=n), 1e-6 * rng.normal(size=n)
        *values, gradient = compiled(x, v)
        for call, got, expected in zip(calls, values, results(calls, x, v), strict=True):
            rtol = 1e-6 if got.dtype == np.float32 else 1e-10
            message = f"{call} at n = {n}"
            np.testing.assert_allclose(got, expected, rtol, 1e-12, strict=True, err_msg=message)
        if n:
            up, down = (total(results(calls, x, v + d)) for d in (step, -step))
            np.testing.assert_allclose(gradient @ step, (up - down) / 2, 1e-5, 1e-12)


def test_shapes_show_the_users_symbols():
    n, rows = sympy.Symbol("n"), sympy.Symbol("rows", integer=True, positive=True)
    x, y = gs.tensor("x", ("n", 3)), gs.tensor("y", (rows, 2 * n))
    assert x.shape == (n, 3)
    assert y.shape == (rows, 2 * n)
    assert np.concatenate([x, x[:, ::-1]]).ravel().shape == (6 * n,)
    assert (y @ np.vstack([x, x])).shape == (rows, 3)
    assert y.reshape(-1, n).shape == (2 * rows, n)
    assert x.size == 3 * n


@pytest.mark.parametrize(
    "call",
    [
        lambda v: np.split(v, 2)[0],
        lambda v: v.reshape(2, -1),
        lambda v: np.gradient(v[:1]),
        lambda v: np.max(v[3:]),
        lambda v: np.convolve(v[3:], v),
        lambda v: np.lib.stride_tricks.sliding_window_view(v, 4),
    ],
)
def test_a_size_that_numpy_refuses_is_refused_at_the_call(call):
    v = gs.tensor("v", ("n",))
    compiled = gs.function([v], call(v))
    for function in (call, compiled):
        with pytest.raises(ValueError):
            function(np.ones(3))


def test_an_integer_must_fit_its_input():
    k = gs.tensor("k", (), "uint8")
    double = gs.function([k], k * 2.0)
    assert double(200) == 400
    for outside in (-1, 256):
        with pytest.raises(OverflowError, match="k holds uint8"):
            double(outside)
