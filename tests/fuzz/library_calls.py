"""Every supported call, with its documented arguments. Each item of a row is tested alone.

`edge_values.py` makes the operands, whose names are one letter. `{a|b}` gives a call for each
alternative. `after(f, x, ...)` is a copy of `x` after `f` has written into it.
"""

import numpy as np
import scipy

CALLS = {
    "ufuncs of one operand": """
        np.{absolute|arccos|arccosh|arcsin|arcsinh|arctan|arctanh|cbrt|ceil|conjugate|cos}(g)
        np.{cosh|deg2rad|degrees|exp|exp2|expm1|fabs|floor|frexp|isfinite|isinf|isnan|log}(g)
        np.{log10|log1p|log2|logical_not|modf|negative|positive|rad2deg|radians|reciprocal}(g)
        np.{rint|sign|signbit|sin|sinh|spacing|sqrt|square|tan|tanh|trunc|invert|bitwise_count}(g)
        np.{fix|sinc|i0|real|imag|angle|isreal|iscomplex|isposinf|isneginf|nan_to_num|round}(g)
        np.angle(g, True), np.around(g, {2|-1}), np.nan_to_num(g, True, 1, 2, 3)
        np.sqrt(g, dtype=complex), np.negative(g, g.copy()), g ** {0|2|3|-1|0.5|-0.5|1.5|-2.0}
        g.{conj|conjugate}(), g.round(1), g.{real|imag}
    """,
    "ufuncs of two operands": """
        np.{add|subtract|multiply|divide|floor_divide|remainder|fmod|divmod|power}(g, h)
        np.{float_power|arctan2|copysign|heaviside|hypot|logaddexp|logaddexp2|nextafter}(g, h)
        np.{maximum|minimum|fmax|fmin|equal|not_equal|less|less_equal|greater|greater_equal}(g, h)
        np.{logical_and|logical_or|logical_xor|bitwise_and|bitwise_or|bitwise_xor|gcd|lcm}(g, h)
        np.{ldexp|left_shift|right_shift}(g, n), np.add(x, y, x.copy(), where=z)
        np.clip(g, {h|None|-1}, {j|1}), g.clip(0, None), np.isclose(g, h, {1e-05|2}, 0.5, True)
        np.allclose(x, {x|y}, equal_nan=True), np.array_equal(x, {x|y|u}, True)
    """,
    "reductions": """
        np.{sum|prod|mean|nansum|nanprod|nanmean}(x, 1, keepdims=True), x.{sum|prod|mean}()
        np.{max|min|amax|amin|nanmax|nanmin|ptp|any|all|count_nonzero}(x, 0, keepdims=True)
        np.{sum|prod|max|nanmin|nansum}(x, -1, initial=2, where=z), np.{mean|all}(x, where=z)
        np.{sum|mean|prod|cumsum|var}(x, 0, {float|np.float32}), x.{max|min|any|all}(1)
        np.{argmax|argmin|nanargmax|nanargmin}(x, {None|1}, keepdims=True), x.{argmax|argmin}()
        np.{cumsum|cumprod|nancumsum|nancumprod}(x, 1), x.{cumsum|cumprod}()
        np.{cumulative_sum|cumulative_prod}(x, axis=0, include_initial=True)
        np.{add|maximum|fmin|subtract|hypot|logaddexp|logical_or}.{reduce|accumulate}(x, 1)
        np.{add|minimum}.reduceat(v, [0, 4, 2]), np.subtract.outer(u, v), after(np.add.at, u, k, w)
    """,
    "what libraries ask": """
        np.lib.scimath.{sqrt|log|log2|log10|arccos|arcsin|arctanh}(g), np.real_if_close(g)
        np.lib.scimath.{logn|power}(g, h), np.require(x, {None|complex}, {"C"|"FW"})
        np.row_stack([x, u]), np.roots([1, 3, *np.tanh(u.real)])
        scipy.linalg.{toeplitz|hankel}(u, {None|v}), scipy.linalg.circulant(u)
        scipy.spatial.distance.squareform({v[1:]|v|P})
        scipy.spatial.distance.squareform(P, checks=False)
        np.ma.{isMaskedArray|is_masked|getmask|getmaskarray|getdata|filled}(x)
        after(np.{maximum|minimum|multiply}.at, u, k, w)
    """,
    "statistics": """
        np.{var|std|nanvar|nanstd}(x, 1, ddof={1|4}, keepdims=True), x.{var|std}()
        np.var(x, where=z, correction=1), np.std(u, mean=s), np.average(x, 1, {None|u}, True)
        np.cov({u|x}), np.cov(x, y, False, True), np.cov(x, ddof=2, fweights=k, aweights=abs(u))
        np.cov(x, fweights=abs(u)), np.cov(x, ddof=0.5), np.corrcoef(x), np.corrcoef(x, y, False)
        np.{median|nanmedian}({v|x}, -1, keepdims=True), np.{quantile|nanquantile}(x, p, 1)
        np.{percentile|nanpercentile}(v, {50|[0, 30, 100]}), np.quantile(v, {s|0|1})
        np.quantile(v, p, method={"lower"|"higher"|"nearest"|"midpoint"|"inverted_cdf"|"hazen"})
        np.quantile(v, p, method={"weibull"|"median_unbiased"|"interpolated_inverted_cdf"})
        np.bincount(k, {None|u}, 6), np.histogram(v, {3|e}), np.histogram(u, 3, (-1, 2), True, w)
        np.histogram_bin_edges(v, 4), np.histogram2d(u, w, {2|[e, 3]}, density=True)
    """,
    "sorting": """
        np.sort(x, {0|None}), np.argsort(x, -1, "stable"), x.argsort(stable=True)
        np.partition(v, 3)[3], v[np.argpartition(v, -2)[-2]], v[v.argpartition(1)[1]]
        after(lambda a: a.sort(0), x), after(lambda a: a.partition(2), v)[2], np.lexsort((u, k))
        np.searchsorted(e, v, {"left"|"right"}), e.searchsorted(s), np.digitize(v, e, {True|False})
        np.searchsorted(u, v, sorter=np.argsort(u)), np.digitize(v, e[::-1])
        np.unique(x, True, True, True), np.isin(x, v, False, {True|False})
        np.{union1d|intersect1d|setdiff1d}(u, v)
    """,
    "products": """
        np.{matmul|dot|inner|matvec|vecdot|kron|outer}(x, u), np.vecmat(b, x), x.dot(s)
        np.vdot(x, y), np.tensordot(c, x, {2|0|([1], [0])}), np.vecdot(x, y, axis=0)
        np.cross(v[:3], v[{4|5}:]), np.cross(x, y, axis=0), np.einsum("ij,kj", x, y)
        np.einsum({"ij->j"|"...i->..."}, x), np.einsum("ij,j,ij->i", x, u, y, optimize=True)
        np.trace(c, 1, 1, 2), x.trace(dtype=float), np.linalg.trace(c, offset=1)
        np.linalg.{matmul|vecdot}(x, u), np.linalg.outer({u|x}, v), np.linalg.cross(v[:2], v[5:])
        np.linalg.cross(x, y, axis=0), np.linalg.tensordot(x, y, axes=2)
        np.linalg.multi_dot([b, x, y.T]), np.linalg.matrix_power(A, {0|1|3|-2})
    """,
    "shapes": """
        np.reshape(c, (2, -1), "F"), x.reshape(-1, 1), np.ravel(c, "F"), x.{ravel|flatten}()
        np.transpose(c, (1, 2, 0)), c.transpose(2, 0, 1), np.swapaxes(c, 0, -1), c.swapaxes(1, 2)
        np.moveaxis(c, 0, -1), np.rollaxis(c, 2, 1), np.{|linalg.}matrix_transpose(c), c.{T|mT}
        np.squeeze(c[:1], 0), x.squeeze(), np.expand_dims(x, (0, -1)), np.broadcast_to(u, x.shape)
        np.{atleast_1d|atleast_2d|atleast_3d|broadcast_arrays}(s, u), np.flip(c, (0, 2))
        np.{flipud|fliplr|shape|size|ndim|iscomplexobj|isrealobj|copy}(x), np.rot90(c, -1, (1, 2))
        np.diagonal(c, 1, 2, 1), x.diagonal(-1), np.linalg.diagonal(c, offset=-1), x.flat[1]
        np.{diag|diagflat|tril|triu}({x|u}, -1), x.{itemsize|nbytes}, x.{copy|view|tolist}()
        x.item(0), np.astype(x, complex), x.astype(np.float32, "C", "same_kind", True, False)
        np.zeros(1, np.result_type(x, 1.0)), np.can_cast(x, np.float32, "same_kind")
    """,
    "joins": """
        np.concatenate([x, y], {1|None}), np.concatenate([u, k], dtype=np.float32)
        np.stack([x, y], -1), np.{hstack|vstack|dstack|column_stack}([u, w]), np.append(x, s)
        np.block([[x, y], [y, x]]), np.r_[s, u, 0:3], np.c_[u, w], np.unstack(c, axis=1)
        np.{split|array_split}(x, {2|[1, -1]}, 1), np.{hsplit|vsplit|dsplit}(c, [1])
        np.tile(x, (2, 1, 2)), np.repeat(x, k, 1), x.repeat(2), np.resize(u, (2, 3))
        np.roll(x, (1, -5), (0, 1)), np.meshgrid(u, v, indexing="ij", sparse=True)
        np.lib.stride_tricks.sliding_window_view(x, 2, -1), np.pad(x, (1, 2), constant_values=s)
        np.pad(x, (1, 5), {"edge"|"wrap"|"reflect"|"symmetric"|"linear_ramp"})
        np.pad(x, 1, {"maximum"|"minimum"|"mean"|"median"}, stat_length=2)
    """,
    "selection": """
        np.where(x, y, 0), np.{where|nonzero|flatnonzero|argwhere}({x|s}), x.nonzero()
        np.select([z, x > 0], [x, y], s), np.choose(k, [u, w], mode={"raise"|"wrap"|"clip"})
        k.choose([u, w, s, 1]), np.piecewise(x, [z], [lambda a: a * a, 1.5]), x.take(k, 1)
        np.take(x, k * 5 - 3, mode={"raise"|"wrap"|"clip"}), np.take_along_axis(u, k, 0)
        np.compress(u, x, 1), x.compress(b, 0), np.extract(x, y), np.delete(x, {k|-1}, 1)
        np.insert(x, {k|1}, s, 1), np.insert(u, 0, v), np.apply_along_axis(np.cumsum, 0, x)
        np.unravel_index(k, (2, 2)), np.ravel_multi_index((k, k), (3, 4), {"raise"|"clip"})
        np.ix_(k, u > 0), np.{diag_indices_from|tril_indices_from|triu_indices_from}(x)
        np.{diag_indices|tril_indices|triu_indices}(k.sum(), 2)
        after(np.put, x, k, v, "wrap"), after(lambda a: a.put(k, 1), v)
        after(np.{putmask|place}, x, z, u), after(np.put_along_axis, u, k, w, 0)
        after(np.fill_diagonal, x, {s|u}), after(np.copyto, x, u, "same_kind", z)
        after(lambda a: a.fill(s), x)
    """,
    "creation": """
        np.{zeros|ones}(k.sum(), int, "F"), np.empty(k.sum()).shape, np.empty_like(x).shape
        np.{zeros_like|ones_like}(x, float, shape=2), np.full(2, s), np.full_like(x, s, complex)
        np.{eye|tri}(k.sum(), 3, -1, int), np.identity(k.sum()), np.fromiter(u, complex, 1)
        np.arange(k.sum(), 2, {-2|0.75}), np.arange(0, 3, k.sum()), np.array([s, 1], ndmin=2)
        np.{asarray|asanyarray|ascontiguousarray|asfortranarray|asarray_chkfinite}(x, complex)
        np.linspace(s, r, {0|1|5}, {True|False}, True), np.linspace(u, s, 3, axis=-1)
        np.linspace(0, k, 4, dtype=int), np.logspace(s, r, 4, False, {2|u}), np.geomspace(s, r, 5)
        np.geomspace(abs(u), abs(s), 4, {True|False}, axis=1)
    """,
    "calculus": """
        np.diff(x, {0|1|2}, 0), np.diff(u, prepend=s, append=v), np.ediff1d(x, s, r)
        np.gradient(x), np.gradient(x, {s|e}, axis=1, edge_order={1|2})
        {np|scipy.integrate}.trapezoid(x, {u|None}, 0.5), np.trapz(x, y, axis=0)
        scipy.integrate.cumulative_trapezoid(x, {u|None}, 2, -1, 0)
        np.unwrap(v), np.unwrap(x, 3, 0, period=4), np.interp({v|e}, e, u), np.interp(v, e, u, s, r)
        np.interp(v, u, w, period={1.5|-2|0}), np.interp(v, [-np.inf, 0, 1, np.inf], v[:4])
        np.{convolve|correlate}(u, v, {"full"|"same"|"valid"}), np.convolve(v, v)
        np.convolve(v, [1, 2, 3], "same")
        np.polyval(u, x), np.vander(u, {None|0|3}, True), np.{polyadd|polysub}(u, v), np.poly(u)
        np.polyder(v, 2), np.polyint(u), np.polyfit(u, x.T, 1), np.polyfit(u, w, 0, w=e)
        np.polynomial.{polynomial.polyval|chebyshev.chebval|legendre.legval}(v, {u|x})
        np.polynomial.{hermite.hermval|hermite_e.hermeval}(u, x, False)
    """,
    "fourier": """
        {np|scipy}.fft.{fft|ifft|rfft|irfft|hfft|ihfft}(x, 5, 0, "ortho")
        {np|scipy}.fft.{fft2|ifft2|rfft2|irfft2}(c), {np|scipy}.fft.{fftshift|ifftshift}(x, 0)
        {np|scipy}.fft.{fftn|ifftn|rfftn|irfftn}(c, (3, -1), (0, 2), "forward")
        scipy.fft.fft(x, overwrite_x=False, workers=1), np.fft.irfft(u)
    """,
    "numpy.linalg": """
        np.linalg.{det|slogdet|inv}(A), np.linalg.solve(A, {b|B}), np.linalg.svdvals(W)
        np.linalg.cholesky({P|A}, upper={True|False}), np.linalg.eigvalsh(A, {"L"|"U"})
        rebuilt(*np.linalg.eigh(A, "U")), product(*np.linalg.qr({T|W}, {"reduced"|"complete"}))
        np.linalg.qr(T, "r"), product(*np.linalg.svd({T|W}, {True|False}))
        np.linalg.svd(W, compute_uv=False), np.linalg.pinv(W, {None|0.3|1|-1})
        np.linalg.pinv(T, rtol={None|0.3}), np.linalg.lstsq(T, t, {None|-1|0|0.3|1|2})
        np.linalg.lstsq(W, B), np.linalg.matrix_rank({W|u|s}), np.linalg.matrix_rank(W, {1.5|0})
        np.linalg.matrix_rank(T, rtol=0.3), np.linalg.cond(A, {None|-2|1|-1|np.inf|"fro"})
        np.linalg.norm(u, {None|0|1|3|-1|0.5|np.inf|-np.inf}), np.linalg.norm(c, keepdims=True)
        np.linalg.norm(x, {"fro"|"nuc"|1|-1|2|-2|np.inf}), np.linalg.norm(c, 1, (2, 0), True)
        np.linalg.vector_norm(c, axis=(0, 2), ord=3), np.linalg.matrix_norm(c, keepdims=True)
    """,
    "scipy.linalg": """
        scipy.linalg.{det|inv|expm|lu_factor|lu}(A), scipy.linalg.lu(A, True)
        scipy.linalg.{cholesky|cho_factor}(P, {True|False}), scipy.linalg.svdvals(W)
        scipy.linalg.cho_solve((A, {True|False}), B), scipy.linalg.solve(A, {b|B})
        scipy.linalg.lu_solve(scipy.linalg.lu_factor(P), b, {0|1|2})
        scipy.linalg.solve(P, B, True, assume_a={"sym"|"her"|"pos"}, transposed={True|False})
        scipy.linalg.solve(A, b, assume_a={"diagonal"|"upper triangular"|"sym"})
        scipy.linalg.solve_triangular(A, {b|B}, {0|"T"|2}, True), scipy.linalg.block_diag(x, u, s)
        scipy.linalg.solve_triangular(A, b, unit_diagonal=True), scipy.linalg.eigvalsh(A, {None|P})
        scipy.linalg.solve_banded((1, 1), x, u), rebuilt(*scipy.linalg.eigh(A, lower=False))
        scipy.linalg.eigh(A, eigvals_only=True, subset_by_index=(0, 1))
        product(*scipy.linalg.qr(T, mode={"full"|"economic"})), abs(scipy.linalg.qr(W, mode="r")[0])
        product(*scipy.linalg.svd(W, False)), scipy.linalg.pinv(T, rtol={None|0.3|-1})
        scipy.linalg.lstsq(T, {t|T}, {None|-1|0|1}), scipy.linalg.lstsq(W, b, 0.3)
        scipy.linalg.norm({u|x}, {None|2|1}), scipy.linalg.norm(x, "fro", check_finite=False)
        scipy.linalg.norm(u, check_finite=False), scipy.linalg.norm(x, axis=0, keepdims=True)
    """,
    "matrix equations": """
        np.linalg.{eig|eigvals}(A), scipy.linalg.eig(A), scipy.linalg.eigvals(A, {None|P})
        scipy.linalg.{sqrtm|logm}(P), scipy.linalg.solve_sylvester(A, P, Q)
        scipy.linalg.solve_{continuous|discrete}_lyapunov(A, P), scipy.linalg.solveh_banded(x, u)
        scipy.linalg.solve_{continuous|discrete}_are(A, P, Q + Q.conj().mT, P + P.conj().mT)
    """,
    "distances": """
        scipy.spatial.distance.cdist(x, y, {"euclidean"|"sqeuclidean"|"cityblock"|"chebyshev"})
        scipy.spatial.distance.cdist(x, {x|y}, {"cosine"|"correlation"})
        scipy.spatial.distance.cdist(x, y, "minkowski", p={1|3|0.5|np.inf})
        scipy.spatial.distance.pdist(x, {"euclidean"|"cosine"|"minkowski"})
    """,
    "scipy.special": """
        scipy.special.{cbrt|entr|erf|erfc|erfcinv|erfcx|erfi|erfinv|exp2|expit|expm1|gamma}(g)
        scipy.special.{gammaln|gammasgn|i0|i0e|i1|i1e|j0|j1|k0|k0e|k1|k1e|log1p|log_expit}(g)
        scipy.special.{log_ndtr|loggamma|ndtr|psi|rgamma|softplus|y0|y1|factorial|wofz}(g)
        scipy.special.{logit|ndtri}(p), scipy.special.betainc(g, h, p)
        scipy.special.{beta|betaln|binom|comb|gammainc|gammaincc|huber|kl_div|poch}(g, h)
        scipy.special.{rel_entr|xlog1py|xlogy}(g, h), scipy.special.multigammaln(u + 4, 3)
        scipy.special.{iv|ive|jv|kv|kve|yv|kn|yn}(n % 9 - 2, g)
        scipy.special.polygamma(n % 9 - 2, np.maximum(g, -99.5))
        scipy.special.{softmax|log_softmax|logsumexp}(x, {None|1})
        scipy.special.logsumexp(x, 0, y, True, {True|False})
    """,
    "scipy.special's families": """
        scipy.special.{airy|airye|cosm1|dawsn|ellipe|ellipk|ellipkm1|exp1|expi|exprel|fresnel}(g)
        scipy.special.{lambertw|ndtri_exp|shichi|sici|wrightomega|zeta|zetac}(g)
        scipy.special.{boxcox|boxcox1p|inv_boxcox|inv_boxcox1p|powm1|chdtr|chdtrc|pdtr|pdtrc}(g, h)
        scipy.special.{ellipeinc|ellipkinc|ellipj|elliprc|owens_t|stdtr}(g, h)
        scipy.special.zeta(g, np.maximum(h, -99.5))
        scipy.special.{chdtri|gammaincinv|gammainccinv|pdtri|stdtrit}(n % 9, p)
        scipy.special.{betaincc|betaincinv|betainccinv|fdtri|bdtr|bdtrc|nbdtr|nbdtrc}(n % 9, 9, p)
        scipy.special.{elliprd|elliprf|elliprg|fdtr|fdtrc|gdtr|gdtrc|voigt_profile}(p, 2, g)
        scipy.special.elliprj(p, 1, 2, g), scipy.special.lambertw(g, -1, 1e-3)
        scipy.special.spherical_{jn|yn|in|kn}(n % 9, g), scipy.special.spherical_jn(2, g, True)
        scipy.special.eval_{chebyc|chebys|chebyt|chebyu|hermite|hermitenorm|laguerre}(n % 9, g)
        scipy.special.eval_{legendre|sh_chebyt|sh_chebyu|sh_legendre}(n % 9, g)
        scipy.special.{eval_gegenbauer|eval_genlaguerre|hyp1f1|lpmv}(n % 9, 3, p)
        scipy.special.{eval_jacobi|eval_sh_jacobi|hyp2f1}(n % 9, 1.5, 2, p)
        scipy.special.{expn|hyp0f1}(n % 9, p)
    """,
    "scipy.ndimage": """
        scipy.ndimage.correlate1d(x, {u|v}, 0, mode={"reflect"|"mirror"|"nearest"|"wrap"}, origin=1)
        scipy.ndimage.uniform_filter1d(x, {1|2|5}, 1, {None|float}, "constant", 0.5)
    """,
    "scipy.stats": """
        scipy.stats.norm.{pdf|logpdf|cdf|logcdf|sf|logsf}(g, h, j), scipy.stats.norm.ppf(p, g, h)
        scipy.stats.expon.{pdf|logpdf}(g, h, j), scipy.stats.{t|gamma}.{pdf|logpdf}(g, h, 0.5, j)
        scipy.stats.beta.{pdf|logpdf}(p, g, h), scipy.stats.beta.pdf(0.5, n, n, 0.25, 0.5)
        scipy.stats.poisson.{pmf|logpmf}({n|h}, g, 1), scipy.stats.binom.{pmf|logpmf}(g, n, p, 1)
        scipy.stats.binom.pmf(n // 2, n, 0.5), scipy.stats.{norm|expon}(g, h).pdf(j)
        scipy.stats.{t|gamma}(g).logpdf(h), scipy.stats.beta(g, h).pdf(p)
        scipy.stats.poisson(g).pmf(n), scipy.stats.binom(n, p).logpmf(g)
        scipy.stats.multivariate_normal.{pdf|logpdf}(x.T, b, {P|2.0})
        scipy.stats.multivariate_normal(b, P).logpdf(x.T)
        scipy.stats.multivariate_normal.logpdf(x.T, b, 2 * np.eye(len(b)), True)
        scipy.stats.multivariate_t.{pdf|logpdf}(x.T, b, P, 3), scipy.stats.multivariate_t(b).pdf(b)
        scipy.stats.{wishart|invwishart}.{pdf|logpdf}(2.0, 9, np.eye(2) + (b[0] > 0))
        scipy.stats.{wishart|invwishart}(9, np.eye(2) + (b[0] > 0)).logpdf(2.0)
        scipy.stats.dirichlet.{pdf|logpdf}([0.25, 0.75], 1 + (b[[0, -1]] > 0))
        scipy.stats.dirichlet(1 + (b[[0, -1]] > 0)).logpdf([0.25])
        scipy.stats.multinomial.{pmf|logpmf}(1 + (x[..., None] > [0, 1]), 3, [0.25, 0.75])
        scipy.stats.multinomial(3 + (g > 0), [0.25, 0.75]).pmf([1, 2])
    """,
}

# Sums of products may be regrouped. Their error is judged against the largest result, and what an
# overflow gives is not promised.
REGROUPS = (
    r"dot|einsum|matmul|vec|inner|trap|conv|corr|cov|average|gradient|val\(|polyfit|linalg|fft"
    r"|softmax|logsumexp|multivariate|ndimage"
)
# The library factorises by the structure or triangle that it finds, so pivots round differently.
PICKS_A_FACTORISATION = r"scipy.linalg.(inv|solve|cho_factor)\(|.*cholesky"
# Errors by which the library gives up on a dtype. A value in their place does no harm.
NO_ANSWER = r"NotImplementedError|boolean subtract|out of bounds for uint|Unsupported data type"

ALL = "ordinary whole huge tiny mixed equal infinite nan"
# Patterns of cases, such as "np.sum(x) in f4 3x4", and the regimes that they are not run in.
NOT_COMPARED = [
    (REGROUPS, "mixed"),
    # LAPACK's iterations may never end, in the library's own call too.
    (r"svd|pinv|lstsq|polyfit|rank|cond|eig|expm\(|qr|linalg.norm.*(nuc|\b2\b)", "infinite nan"),
    (r"sqrtm|logm|sylvester|lyapunov|_are\(", "infinite nan huge tiny mixed whole equal"),
    (r"(sqrtm|logm|lyapunov|_are)\(.* in (\?|u1)|logm.* 0x4", ALL),  # SciPy computes in that dtype
    # The library overflows, wraps round or rounds on the way, and the result here is nearer.
    (r"gradient|unwrap|quantile.* in (i1|f2)|std.*mean=.* in [iu]|yn\(.* in i8", "huge tiny mixed"),
    (r"logsumexp.*y.* in [iu]", "equal"),
    (r"spherical_kn.* in f2", ALL),
    (r"spherical.* in f[24]", "huge tiny mixed"),
    (r"kl_div|(factorial|np.i0|stats).* in f[24]", "huge tiny mixed"),
    (r"stats.* in (\?|i1|u1)|softmax.* in (i1|u1)|np.fft.* in f2", ALL),
    # What the library makes of these is an accident of its arithmetic.
    (r"unwrap|multivariate|stats.(gamma|beta|poisson)|chebyshev'|p=np.inf", "infinite"),
    (r"chebyshev'|p=np.inf|clip.* in c", "nan"),
    (r"(quantile|average).* (0x4|3x0)|pinv.*rtol=None.* in [?iu]|\*\* 2 in \?", ALL),
    (r"x.dot\(s\)|gradient.* in c", "infinite nan"),
    (r"subset_by_index.* 0x4|scipy.fft.irfft2.* 1x1", ALL),
    (r"ndimage.correlate", "tiny nan"),  # it takes weights within 2e-16 for symmetric
    # The differences that docs/numerics.md lists.
    (r"scipy.linalg.lstsq\((a=)?T, (b=)?t", "whole equal"),
    (r"scipy.linalg.lstsq\((a=)?T, ((b=)?t.* in [?iu]|.* in c)", ALL),
    (r"(softmax|logsumexp|cov.*weights|histogram|bincount|geomspace).* (0x4|3x0)", ALL),
    (r"sylvester.* in \?", ALL),
    (r"assume_a='pos'.* 1x1|True, 'pos'.* 1x1", ALL),
]
# Where the library has changed, a compiled function behaves as its later versions do.
if np.lib.NumpyVersion(np.__version__) < "2.4.0":
    NOT_COMPARED += [
        (r"np.(where|nonzero)\((a=)?s\)", ALL),
        (r"quantile\((a=)?v, (q=)?[01]\)", "infinite"),
    ]
if np.lib.NumpyVersion(scipy.__version__) < "1.17.0":
    NOT_COMPARED += [
        (r"scipy.linalg.* (stacked|0x4|3x0)|'(diagonal|upper triangular)'", ALL),
        (r"special.yn\(|logsumexp.* in (\?|i1|u1)", ALL),
    ]
# NumPy 2.5 drops the cross product of 2-vectors, and interpolates nothing from no knots.
if np.lib.NumpyVersion(np.__version__) >= "2.5.0":
    NOT_COMPARED += [(r"np.cross.*v\[5:\]|interp\((x=)?e.* 3x0", ALL)]
