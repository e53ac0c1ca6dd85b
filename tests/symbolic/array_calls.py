"""NumPy calls to check, in rows of one line. Statements before a row's last `;` run first.

`x` and `y` are 3 by 4, `c` is 2 by 3 by 4, `m` is 3 by 3, `u` and `v` have lengths 4 and 7, and
`s` is a float. `h` is `x` in float32, `gaps` is `x` with three NaNs, and `k` is [2, 0, 2, 1].
"""

CALLS = {
    "sums": """
        np.sum(c), c.sum((0, -1)), np.sum(c, 1, keepdims=True), np.sum(x, ()), np.sum(s)
        np.sum(x, where=x > 0, initial=s), np.sum(h, 0, float), (x > 0).sum(), k.astype("i1").sum()
        np.mean(c, (0, 2)), x.mean(keepdims=True), np.mean(k), np.mean(x, 1, where=y > -1)
        np.mean(h, 0), np.mean(k.astype("f2")), np.sum([s, x[0, 0], 2.0])
        np.prod(c, (0, 2)), x.prod(), np.prod(x, 0, initial=2.0), np.prod(k + 1), x[:0].prod(0)
        np.max(c, (1, 2)), x.max(), np.min(x, -1, keepdims=True), x.min(0), np.amax(u), np.amin(u)
        np.max(x, 1, initial=0.3), np.min(x, where=x > 0, initial=s), x[:0].max(0, initial=1)
        np.ptp(x, 0), np.count_nonzero(x > 0, axis=1), np.count_nonzero(k)
        np.any(x > 1, 0), (x > 1).any(), np.all(k), (x > -1).all(1, keepdims=True)
        np.argmax(x), x.argmax(0), np.argmin(c, -2, keepdims=True), x.argmin(keepdims=True)
        out = x[0] * 1; np.sum(x, 0, out=out); out
    """,
    "accumulations": """
        np.cumsum(x), c.cumsum(1), np.cumsum(x > 0, 0), np.cumsum(h, -1, float)
        np.cumprod(v), x.cumprod(-1), np.cumprod(c, 0)
        np.cumulative_sum(x, axis=1, include_initial=True), np.cumulative_prod(u)
        np.add.reduce(c), np.multiply.reduce(c, (0, 1)), np.maximum.reduce(x, None, keepdims=True)
        np.logical_or.reduce(x > 1), np.bitwise_and.reduce(x > -1, 1), np.bitwise_xor.reduce(k)
        np.subtract.reduce(x, 1), np.hypot.reduce(x, None), np.divide.reduce(u, initial=s)
        np.logaddexp.reduce(x, 1), np.fmax.reduce(gaps), np.minimum.reduce(x, initial=0.0)
        np.add.accumulate(x), np.multiply.accumulate(x, 1), np.subtract.accumulate(x, -1)
        np.maximum.accumulate(v), np.minimum.accumulate(x, 1), np.logaddexp.accumulate(x, 1)
        np.logical_or.accumulate(v > 0), np.subtract.outer(x, u), np.less.outer(u, k)
        np.add.reduceat(x, k, 1), np.add.reduceat(v, [0, 2, 5]), np.maximum.reduceat(v, [0, 3])
    """,
    "statistics": """
        np.var(c, (0, 2)), x.var(ddof=1), np.std(x, 0, keepdims=True), x.std(), np.var(k), h.var(1)
        np.std(x, 1, where=y > -1), np.var(x, correction=1), np.var(u, mean=s), np.var(x + 1j * y)
        np.average(x), np.average(x, 1, u**2), np.average(x, weights=y**2, returned=True)
        np.average(c, (2, 1), y.T**2, keepdims=True), np.average(k, weights=k)
        np.cov(x), np.cov(x, y, bias=True), np.cov(x, rowvar=False, ddof=0), np.cov(u)
        np.cov(x, fweights=k + 1, aweights=u**2), np.corrcoef(x), np.corrcoef(u, x[0])
        np.bincount(k), np.bincount(k, u, minlength=5), np.histogram_bin_edges(v, 3)
        np.histogram(v, 3), np.histogram(x, [-1, 0, 0.5, 3], weights=y)
        np.histogram(x, 4, (-1, 1), density=True, weights=y**2)
        np.histogram2d(u, x[0], 2)
        np.histogram2d(u, k, [[-3, 0, 3], 3], density=True, weights=u**2)
    """,
    "missing data": """
        np.nansum(gaps, 0), np.nanprod(gaps, axis=1), np.nancumsum(gaps), np.nancumprod(gaps, 1)
        np.nanmean(gaps, 1), np.nanvar(gaps, ddof=1), np.nanstd(gaps, 1), np.nanmean(k)
        np.nanmax(gaps, 0), np.nanmin(gaps), np.nanargmax(gaps, 1), np.nanargmin(gaps)
        np.nanmedian(gaps, 1), np.nanmedian(gaps), np.nanpercentile(gaps, [10, 60], 1)
        np.nanquantile(gaps, 0.3, keepdims=True)
    """,
    "sorting": """
        np.sort(x), np.sort(c, None), np.sort(x, 0, stable=True), np.argsort(x, 0), u.argsort()
        x.sort(0); x
        np.partition(v, 3), np.partition(x, [0, 2], None), np.argpartition(v, -2), v.argpartition(1)
        v.partition(2); v
        np.lexsort((u, k)), np.searchsorted(np.sort(v), x), np.sort(k).searchsorted(2, "right")
        np.digitize(x, [-1, 0, 1]), np.digitize(k, [2, 1, 0], right=True)
        np.unique(k, True, True, True), np.unique(x), np.isin(k, [0, 1]), np.isin(3, k, invert=True)
        np.union1d(k, u), np.intersect1d(k, [2, 1, 5]), np.setdiff1d(k, [1])
        np.allclose(x, y), np.allclose(x, x), np.array_equal(x, x), np.array_equal(x, u)
    """,
    "quantiles": """
        np.median(v), np.median(x, 1), np.median(c, (0, 2), keepdims=True), np.median(k)
        np.quantile(x, 0.3), np.quantile(c, [0, 0.45, 1], 1), np.quantile(v, s), np.median(h)
        np.percentile(x, [[5, 50]], 0, keepdims=True), np.percentile(k, 40), np.percentile(h, 30)
        [np.quantile(k, 0.4, method=name) for name in ("lower", "higher", "nearest", "midpoint")]
        [np.quantile(v, [0, 0.3, 1], method=name) for name in ("hazen", "weibull", "inverted_cdf")]
    """,
    "products": """
        x @ u, m[0] @ x, u @ u, m @ c, np.matmul(c, y.T), c[:, None] @ c[None].mT, h @ k
        np.dot(x, u), m.dot(c), np.dot(s, h), np.dot(k, k), np.inner(c, x), np.vdot(x + 1j * y, y)
        np.outer(x, u), np.kron(x, m), np.kron(u, x), (x > 0) @ (u > 0)
        np.vecdot(c, u), np.vecdot(x, y, axis=0), np.matvec(c, u), np.vecmat(m[:2], c)
        np.tensordot(c, x), np.tensordot(c, x, ([2, 1], [1, 0])), np.tensordot(u, v, 0)
        np.cross(m, m[0]), np.cross(x, y, axis=0)
        m @= m; m
    """,
    "einsum": """
        np.einsum("ij,kj", x, y), np.einsum("bij,ij,j->bi", c, x, u, optimize=True)
        np.einsum("ii", m), np.einsum("ii->i", m), np.einsum("ji", x), np.einsum("ijk->kj", c)
        np.einsum("...j,...j->...", c, x[:1]), np.einsum("i...->...", c), np.einsum(",i", s, u)
        np.einsum("ii,ij,ik,k->j", m, x, y, u), np.einsum(x, [0, 1], y, [0, 1], [1])
        np.einsum("ij,ij->ij", x, y[:, :1]), np.einsum("aB,Ba", x, y.T), np.einsum("i,i", h[0], k)
        np.einsum("ii->i", m)[:] += x[:, 0]; m
    """,
    "diagonals": """
        np.trace(m), x.trace(1), np.trace(c, -1, 2, 1), np.diagonal(c, 1, 1, 2), x.diagonal(9)
        np.diag(x), np.diag(x, -1), np.diag(u), np.diag(u, 2), np.diag(u, -1), np.diagflat(m[:2])
        np.tril(c), np.tril(x, -1), np.triu(x, 1), np.triu(u), np.tril(x, k[3]), np.triu(x > 0)
        np.fill_diagonal(x, s); np.fill_diagonal(m, u[:2]); x, m
        m[np.diag_indices_from(m)], x[np.triu_indices_from(x, 1)], x[np.tril_indices_from(x)]
        m[np.diag_indices(k[0])], m[np.triu_indices(k[0])], x[np.tril_indices(3, k[3], 4)]
    """,
    "shapes": """
        np.reshape(c, (4, -1)), c.reshape(6, 4), x.reshape(2, 6, order="F"), x.T.reshape(-1)
        np.ravel(c), x.T.ravel(), x.ravel("F"), x.flatten(), x.flatten("F"), x[:, ::2].ravel()
        x.T, c.mT, np.transpose(c, (1, 2, 0)), c.transpose(2, 0, 1), c.transpose()
        np.swapaxes(c, 0, -1), c.swapaxes(1, 2), np.matrix_transpose(c)
        np.moveaxis(c, (0, 1), (-1, 0)), np.rollaxis(c, 2), np.squeeze(c[:1, :, :1]), x.squeeze()
        np.expand_dims(x, (0, -1)), np.atleast_1d(s), np.atleast_2d(u, x), np.atleast_3d(s, u, x, c)
        np.broadcast_to(u, (2, 4)), np.broadcast_arrays(x[:, :1], u)
        np.flip(c), np.flip(c, (0, 2)), np.flipud(x), np.fliplr(x)
        [np.rot90(x, n) for n in (1, 2, 3)]
        x.flat[::5] = u[:3]; x, x.flat[k], x.flat[-1]
        np.copy(x), x.copy(), x.astype(float), x.astype(float, copy=False), np.astype(3 * x, int)
        x.item(5), x.item(1, 2), h[:1, :1].item(), x[:2, :2].tolist(), (x > 0).astype("f2")
        np.shape(c), np.size(c), np.size(c, 1), np.ndim(c), h.itemsize, c.nbytes
        k.astype(np.result_type(h, 1.0)), np.iscomplexobj(x), np.isrealobj(x), np.can_cast(h, float)
        x.view(), np.asarray_chkfinite(x)
    """,
    "joins": """
        np.concatenate([x, y]), np.concatenate((x, m, h), -1), np.concatenate([x, k, s], None)
        np.concatenate([x]), np.concatenate(c), np.concatenate([[1.0], u], dtype=float)
        np.stack([x, y], 1), np.stack(c, -1), np.stack([s, 1]), np.hstack([u, s, 1])
        np.hstack([x, m])
        np.vstack([x, u]), np.dstack([x, y]), np.column_stack([u, x.T])
        np.append(x, s), np.append(x, y, 0), np.block([[m, x], [x.T, np.diag(u)]]), np.block([s, u])
        np.split(x, 2, 1), np.split(v, [2, -1]), np.array_split(v, 3), np.unstack(c, axis=1)
        np.hsplit(u, 2), np.vsplit(x, 3), np.dsplit(c, [1])
        np.r_[s, u, 0:3, 0:1:3j], np.c_[u, x.T]
    """,
    "repetition": """
        np.tile(u, 2), np.tile(x, (2, 1, 2)), np.tile(x, 1), np.resize(u, (2, 3))
        np.repeat(x, 2), x.repeat(2, 0), np.repeat(x, [1, 0, 2], 0), np.repeat(u, k)
        np.roll(x, 5), np.roll(x, (1, -1), (0, 1)), np.roll(v, k[0]), np.roll(x, 3, 0)
        np.meshgrid(u, v), np.meshgrid(u, v, k, indexing="ij", sparse=True)
        np.lib.stride_tricks.sliding_window_view(x, (2, 3))
        np.lib.stride_tricks.sliding_window_view(c.ravel(), 20, axis=0)
    """,
    "padding": """
        np.pad(x, 1), np.pad(x, ((1, 0), (2, 3)), constant_values=(s, 2)), np.pad(u, k[0])
        [np.pad(x, (1, 2), mode) for mode in ("edge", "wrap", "reflect", "symmetric")]
        [np.pad(u, (9, 6), mode) for mode in ("wrap", "reflect", "symmetric")]
        [np.pad(x, 1, mode, stat_length=2) for mode in ("maximum", "minimum", "mean", "median")]
        np.pad(x, 2, "linear_ramp", end_values=(1, s)), np.pad(k, 1, "mean")
    """,
    "selection": """
        np.where(x > 0, x, 0), np.where(x > 0), np.nonzero(c > 0), k.nonzero(), x[x > 0]
        np.flatnonzero(x > 0), np.argwhere(x > 0), np.unravel_index(np.argmax(c), c.shape)
        np.ravel_multi_index((k, k), (3, 4)), x[np.ix_(k, u > 0)]
        np.select([x > 1, x > 0], [y, x**2], s), np.choose(k, [u, s, 1]), k.choose(x)
        np.piecewise(x, [x < 0, x > 1], [lambda t: t**2, 1.5, np.sqrt])
        np.take(x, k), x.take([[0, -1]], 1), np.take(u, k * 3, mode="wrap")
        np.take(x, 9, 0, mode="clip")
        np.take_along_axis(x, np.argsort(y, 0)[:2], 0), np.extract(x > 0, y)
        np.compress(u > 0, x, 1), x.compress([True, False, True], 0)
        np.apply_along_axis(lambda t: np.outer(t, t[:2]), 1, c), np.apply_along_axis(np.sum, 0, x)
    """,
    "placement": """
        np.put_along_axis(x, np.argmax(y, 1, keepdims=True), s, 1); x
        np.put(x, k, u); y.put([1, 5, 7], u[:2]); x, y
        np.putmask(x, y > 0, u); np.place(y, y > 0, u); x, y
        np.maximum.at(u, k, v[:4]); np.minimum.at(x, (k, k), s); np.multiply.at(y, k, u); u, x, y
        np.multiply.at(u, np.tile(k, (3, 1)), x); np.negative.at(v, k); u, v
        np.maximum.at(x, np.s_[1:, ::2], s); j = +k; np.multiply.at(j, k, 1.5); x, j
        x[True], x[False], x[s > 0], u[0][s > 0], x[s < 0]
        x[s > 0] = u; y[s < 0] = u; m[True] = s; x, y, m
        np.copyto(x, y, where=y > 0); m.fill(s); np.add.at(u, k, v[:4]); x, m, u
        np.delete(v, 2), np.delete(x, k[0], 1), np.delete(x, [0, -1], 0), np.delete(v, k)
        np.delete(v, slice(1, None, 2)), np.delete(u, u > 0)
        np.insert(v, 0, s), np.insert(x, 1, u, 0), np.insert(x, -1, m[0], 1), np.insert(v, k, u)
        np.insert(u, 2, v), np.insert(x, [1], m, 1), np.insert(x, [1, 3], 0, 1)
    """,
    "calculus": """
        np.diff(x), np.diff(c, 2, 1), np.diff(u, prepend=s, append=v), np.diff(x > 0), np.diff(x, 0)
        np.ediff1d(x, s, [1.0]), np.unwrap(4 * v), np.unwrap(3 * x, axis=0, period=4)
        np.gradient(v), np.gradient(x, s), np.gradient(k), np.gradient(x, s, np.cumsum(u**2))
        np.gradient(x, axis=1, edge_order=2), np.gradient(u, np.cumsum(k + 1), edge_order=2)
        np.trapezoid(x), np.trapezoid(x, u), np.trapezoid(x, y, axis=0), np.trapezoid(h, dx=0.5)
        scipy.integrate.trapezoid(x, u), scipy.integrate.cumulative_trapezoid(x, u, initial=0)
        np.linspace(s, 2, 5), np.linspace(u, s, 3, False, True, axis=-1), np.linspace(0, s, 1)
        np.linspace(0, s, k[0] + 2), np.logspace(s, 1, 3, base=2), np.geomspace(s, 8, 4)
    """,
    "interpolation": """
        np.interp(x, np.sort(u), y[0]), np.interp(s, [0, 1, 2], m[0]), np.interp(u, [0], [s])
        np.interp(v, np.sort(u), k, left=s, right=2), np.interp(v, u, y[0], period=1.5)
        [np.convolve(a, b, mode) for a, b in [(v, u), (u, v)] for mode in ("full", "same", "valid")]
        [np.correlate(*ab, mode) for ab in [(v, u), (u, v)] for mode in ("full", "same", "valid")]
        [np.convolve(c.ravel(), v[1:], mode) for mode in ("full", "same", "valid")]
        np.correlate(x.ravel(), v + 1j * v[::-1]), np.convolve(k, [1, 2])
    """,
    "arranging": """
        scipy.linalg.toeplitz(u), scipy.linalg.toeplitz(u + 1j * k, v), scipy.linalg.hankel(k, v)
        scipy.linalg.circulant(u), scipy.spatial.distance.squareform(v[1:])
        scipy.spatial.distance.squareform((m - m.T) ** 2)
    """,
    "domains": """
        np.lib.scimath.sqrt(-abs(x)), np.lib.scimath.log(abs(x)), np.lib.scimath.log2(k + 1)
        np.lib.scimath.log10(-abs(s)), np.lib.scimath.logn(2, -abs(u)), np.lib.scimath.power(-2, u)
        np.lib.scimath.arcsin(np.sin(u) / 2), np.lib.scimath.arccos(2 + u**2)
        np.lib.scimath.arctanh(np.sin(u) / 2), np.roots(v), np.roots([1, s, -2]), np.roots(u + 1j)
    """,
    "polynomials": """
        np.polyval(u, x), np.polyval([1, 2], s), np.vander(u), np.vander(k, 3, increasing=True)
        np.polyadd(u, v), np.polysub(u, v), np.polyder(v, 2), np.polyint(u), np.poly(u)
        np.polyfit(u, x.T, 2), np.polyfit(u, y[0], 1, w=x[0])
        np.polynomial.polynomial.polyval(v, u), np.polynomial.polynomial.polyval(v, x)
        np.polynomial.chebyshev.chebval(x, u), np.polynomial.legendre.legval(x, u)
        np.polynomial.hermite.hermval(x, u), np.polynomial.hermite_e.hermeval(x, u)
    """,
    "creation": """
        a = np.zeros((2, 4)); a[0] = u; a, np.ones(3, int), np.zeros(()), np.zeros(k[0])
        a = np.empty(4, "f4"); a[:] = k; a, np.full((2, 4), u), np.full(2, s), np.full(2, 7)
        np.zeros_like(h), np.ones_like(x, int), np.full_like(x, s), np.full_like(k, 2.5, shape=2)
        a = np.empty_like(u); a[:] = s; a, np.zeros_like([1, 2]), np.ones_like(s)
        np.eye(3), np.eye(2, 4, 1, int), np.eye(k[0]), np.identity(2), np.tri(3, 2, -1)
        np.arange(4), np.arange(7, 1, -2), np.arange(0, 1, 0.3), np.arange(3, dtype=float)
        np.arange(k[0]), np.arange(1, 9, k[0]), np.arange(0, 2, s), np.arange(s, 3)
        np.array(x), np.array([[s, 1], [0, u[0]]]), np.array(s), np.array([u, k])
        np.array(u, ndmin=2)
        np.asarray(x), np.asarray(h, float), np.asanyarray([s]), np.array([1, 2])
        np.asarray(k, bool)
        np.ascontiguousarray(x), np.ascontiguousarray(s), np.fromiter((t * t for t in u), float)
        np.require(x, "f4", "CW"), np.require(x.T, None, "C") * 2, np.require([s], None, "O")
        [np.array(x, copy=mode) for mode in np._CopyMode], np.zeros_like(x, subok=False)
        np.ma.isMaskedArray(x), np.ma.is_masked(s), np.ma.getmask(x), np.ma.getmaskarray(x)
        np.ma.getdata(x), np.ma.filled(x, 0.0), np.real_if_close(x)
        np.asfortranarray(x * 2), len(np.array(["a", "bc"])), len(np.zeros(3, object))
    """,
}
