"""Linear algebra, FFTs, distances and sparse products, against NumPy, SciPy and differences."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.fft
import scipy.linalg as sl
import scipy.sparse
import threadpoolctl
from numpy import linalg as nl
from scipy.spatial.distance import cdist, pdist

import gradsmith as gs

pytestmark = pytest.mark.filterwarnings("ignore::gradsmith.RecompileWarning")


def sample(*shapes, dtype=float, seed=0):
    rng = np.random.default_rng(seed)
    turn = 1j if np.dtype(dtype).kind == "c" else 0
    return [(rng.normal(size=s) + turn * rng.normal(size=s)).astype(dtype) for s in shapes]


def heavy(a):
    """Positive definite in either triangle, and not symmetric."""
    return a + 9 * np.eye(a.shape[-1], dtype=a.dtype)


def leaves(tree):
    return [x for item in tree for x in leaves(item)] if isinstance(tree, tuple | list) else [tree]


def projector(u):
    return u @ u.conj().mT


M, STACK, TALL, WIDE, V = (3, 3), (2, 3, 3), (4, 2), (2, 4), (3,)
ORDERS = (None, 0, 1, 3, 0.5, -1, np.inf, -np.inf)

# Each row is one compilation: a function, the shapes of its arguments, whether they may be complex.
SCIPY_TAKES_STACKS = np.lib.NumpyVersion(scipy.__version__) >= "1.16.0"
TABLE = {
    "solve": (
        lambda a, s, b, c: [nl.solve(x, y) for x in (a, s) for y in (b, c, c[0])],
        [M, STACK, V, (2, 3, 2)],
        True,
    ),
    "inverse": (
        lambda a, s: [f(x) for x in (a, s) for f in (nl.inv, nl.det, nl.slogdet)],
        [M, STACK],
        True,
    ),
    "wide stack": (
        lambda s, b: [
            nl.solve(heavy(s / 9), b),
            nl.slogdet(heavy(s / 9)),
            nl.inv(heavy(s / 9)),
            sl.solve_triangular(heavy(s), b) if SCIPY_TAKES_STACKS else b,
        ],
        [(2, 33, 33), (2, 33, 1)],
        False,
    ),
    "positive definite": (
        lambda a, b: (
            [f(heavy((a + a.T) / 4)) for f in (nl.inv, nl.slogdet)]
            + [nl.solve(heavy((a + a.T) / 4), b), nl.solve(a + a.T + 9 * np.eye(50)[::-1], b)]
        ),
        [(50, 50), (50,)],
        False,
    ),
    "vector norms": (
        lambda x: (
            [nl.norm(x, p, axis=1) for p in ORDERS]
            + [nl.norm(x), nl.vector_norm(x, axis=(0, 2), keepdims=True), sl.norm(x[0, 0])]
        ),
        [STACK],
        True,
    ),
    "matrix norms": (
        lambda x: (
            [nl.norm(x, p, (2, 0), True) for p in ("fro", "nuc", 1, -1, 2, -2, np.inf)]
            + [nl.matrix_norm(x), nl.cond(x), nl.cond(x, 1).real, nl.matrix_rank(x)]
        ),
        [STACK],
        True,
    ),
    "cholesky": (
        lambda a, s: [
            nl.cholesky(heavy(s)),
            nl.cholesky(heavy(a), upper=True),
            sl.cholesky(heavy(a)),
        ],
        [M, STACK],
        True,
    ),
    "cho_solve": (
        lambda a, b: (
            [sl.cho_solve(sl.cho_factor(heavy(a), lower=k), b) for k in (True, False)]
            + [np.triu(sl.cho_factor(heavy(a))[0])]
        ),
        [M, V],
        True,
    ),
    "triangular": (
        lambda a, b: [
            sl.solve_triangular(heavy(a), b, trans, lower, unit)
            for trans, lower, unit in [(0, True, False), ("T", False, True), ("C", True, False)]
        ],
        [M, (3, 2)],
        True,
    ),
    "scipy solve": (
        lambda a, b: (
            [sl.solve(heavy(a), b, assume_a=k) for k in ("gen", "sym", "her", "pos")]
            + [sl.inv(a), sl.det(a), sl.block_diag(a, b)]
        ),
        [M, V],
        True,
    ),
    "lu": (
        lambda a, b: [
            sl.lu_factor(a),
            sl.lu(a),
            *[sl.lu_solve(sl.lu_factor(a), b, t) for t in (0, 2)],
        ],
        [M, V],
        True,
    ),
    "banded": (lambda ab, b: sl.solve_banded((1, 2), ab, b), [(4, 5), (5,)], True),
    "eigh": (
        lambda a, s: [nl.eigh(s), nl.eigh(a, "U"), nl.eigvalsh(s), sl.eigvalsh(a)],
        [M, STACK],
        True,
    ),
    # The signs of SciPy's eigenvectors jump about.
    "scipy eigh": (lambda a: [sl.eigh(a)[0], sl.eigh(a)[1] ** 2], [M], True),
    "generalised eigh": (
        lambda a, b: [sl.eigh(a, heavy(b)), sl.eigh(a, eigvals_only=True, subset_by_index=[0, 1])],
        [M, M],
        False,
    ),
    "qr": (
        lambda t, w: [nl.qr(t), nl.qr(w), nl.qr(t, "r"), projector(sl.qr(t)[0][:, 2:])],
        [TALL, WIDE],
        True,
    ),
    "svd": (
        lambda t, s: [nl.svd(t, False), nl.svd(s), nl.svdvals(t), projector(sl.svd(t)[0][:, 2:])],
        [TALL, STACK],
        True,
    ),
    "wide svd": (lambda w: [nl.svd(w, False), projector(nl.svd(w).Vh[2:].T)], [WIDE], False),
    "least squares": (
        lambda t, w, b: [
            nl.pinv(t),
            sl.pinv(w),
            nl.pinv(t @ w, 1e-4),
            nl.lstsq(t, b),
            nl.lstsq(w, t[:2]),
            sl.lstsq(t, b)[0],
            np.real(sl.lstsq(t, b)[1]),  # a sum of squares, whose dtype varies with the release
        ],
        [TALL, WIDE, (4,)],
        True,
    ),
    "powers": (
        lambda a, s, b: (
            [nl.matrix_power(s, n) for n in (0, 1, 5, -2)]
            + [sl.expm(a), sl.expm(s), nl.multi_dot([b, a, a.T, b]), nl.trace(s), nl.outer(b, b)]
        ),
        [M, STACK, V],
        True,
    ),
    "fft": (
        lambda x: [
            np.fft.fft(x),
            np.fft.ifft(x, 6, 0, "ortho"),
            np.fft.fft2(x, norm="forward"),
            np.fft.ifftn(x, (2, 7), (1, 0)),
            np.fft.irfft(x),
            np.fft.irfft2(x, (3, 5)),
            np.fft.hfft(x),
            np.fft.fftshift(x),
            np.fft.ifftshift(x, 0),
            scipy.fft.fft(x, n=3, workers=1),
        ],
        [(3, 4)],
        True,
    ),
    "real fft": (
        lambda x: [np.fft.rfft(x), np.fft.rfft(x, axis=0), scipy.fft.rfftn(x), np.fft.ihfft(x)],
        [(3, 4)],
        False,
    ),
    "distances": (
        lambda a, b: (
            [cdist(a, b, m) for m in ("euclidean", "sqeuclidean", "cityblock", "chebyshev")]
            + [
                cdist(a, b, "cosine"),
                cdist(a, b, "correlation"),
                cdist(a, b, "minkowski", p=3),
                pdist(a),
            ]
        ),
        [M, (4, 3)],
        False,
    ),
}
ROWS = [(name, float) for name in TABLE] + [(name, complex) for name in TABLE if TABLE[name][2]]


def assert_same(found, expected, tolerance=1e-9):
    for x, y in zip(leaves(found), leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, strict=True)


def slope(function, args, directions, h=1e-4):
    at = lambda t: function(*[x + t * d for x, d in zip(args, directions)])
    return (8 * (at(h) - at(-h)) - at(2 * h) + at(-2 * h)) / (12 * h)


def along(gradients, directions):
    return sum(np.vdot(g, d).real for g, d in zip(gradients, directions))


@pytest.mark.parametrize(("name", "dtype"), ROWS)
def test_values_and_gradients(name, dtype):
    function, shapes, _ = TABLE[name]
    args, directions = sample(*shapes, dtype=dtype), sample(*shapes, dtype=dtype, seed=1)
    expected = leaves(function(*args))
    weights = sample(*map(np.shape, expected), dtype=complex, seed=2)

    def loss(*args):
        results = leaves(function(*args))
        return sum([np.sum(w * x).real for w, x in zip(weights, results)]), results

    (_, found), gradients = gs.value_and_grad(loss, tuple(range(len(args))), has_aux=True)(*args)
    assert_same(found, expected)
    assert along(gradients, directions) == pytest.approx(
        slope(lambda *a: loss(*a)[0], args, directions), rel=1e-6
    )


@pytest.mark.parametrize("name", ["solve", "inverse", "cholesky", "eigh", "powers", "fft", "lu"])
def test_single_precision_keeps_numpys_dtypes(name):
    function, shapes, _ = TABLE[name]
    args = sample(*shapes, dtype=np.float32)
    assert_same(gs.jit(function)(*args), function(*args), 1e-3)


def test_integers_and_empty_matrices():
    function = lambda a, b: [nl.solve(a, b), nl.inv(a), nl.slogdet(a), nl.det(a), nl.norm(a)]
    for args in [(np.array([[2, 1], [7, 3]]), np.array([1, 2])), (np.zeros((0, 0)), np.zeros(0))]:
        assert_same(gs.jit(function)(*args), function(*args))


def test_one_factorisation_serves_values_and_gradients():
    def loss(a, b):
        return b @ nl.solve(a, b) + nl.slogdet(a)[1] + np.sum(nl.inv(a)) + nl.det(a)

    counts = gs.value_and_grad(loss).lower(*sample((5, 5), (5,))).graph.op_counts()
    assert (counts["factorise"], counts["factored_inverse"]) == (1, 1)


def test_named_sizes():
    a, b = gs.tensor("a", ("n", "n")), gs.tensor("b", ("n",))
    loss = lambda a, b: (
        b @ nl.solve(a, b) + np.sum(nl.cholesky(a)) + nl.eigvalsh(a)[0] + abs(np.fft.rfft(b)).sum()
    )
    function = gs.function([a, b], gs.gradients(loss(a, b), [a, b]))
    for n in (1, 4, 5):
        args, directions = sample((n, n), (n,)), sample((n, n), (n,), seed=1)
        args[0] = heavy(args[0])
        assert along(function(*args), directions) == pytest.approx(slope(loss, args, directions))


@pytest.mark.parametrize(
    ("function", "a"),
    [
        (nl.inv, np.ones((2, 2))),
        (nl.inv, np.ones((3, 2, 2))),
        (nl.inv, np.ones((2, 3))),
        (nl.det, np.ones(3)),
        (nl.inv, 2 * np.ones((60, 60))),
        (lambda a: nl.solve(a, a[0]), np.ones((2, 2))),
        (lambda a: sl.solve_triangular(a, a[0]), np.diag([1.0, 0.0])),
        (nl.cholesky, -np.eye(2)),
    ],
)
def test_errors_are_numpys(function, a):
    for run in (function, gs.jit(function), gs.value_and_grad(lambda a: np.sum(function(a)))):
        with pytest.raises(nl.LinAlgError):
            run(a)


def test_scipy_checks_for_nan_unless_told_not_to():
    a = np.array([[1.0, np.nan], [0.0, 1.0]])
    with pytest.raises(ValueError, match="infs or NaNs"):
        gs.jit(lambda a: sl.solve_triangular(a, a[1], lower=True))(a)
    found = gs.jit(lambda a: sl.solve_triangular(a, a[1], lower=True, check_finite=False))(a)
    np.testing.assert_array_equal(found, [0, 1])


@pytest.mark.parametrize(
    "function",
    [
        lambda a: nl.qr(a, "raw"),
        lambda a: sl.qr(a, pivoting=True),
        lambda a: nl.svd(a, hermitian=True),
        lambda a: cdist(a, a, "hamming"),
    ],
)
def test_unsupported_arguments_are_refused(function):
    with pytest.raises(gs.TraceError):
        gs.jit(function)(np.eye(2))


def test_a_discarded_singular_matrix_leaves_no_trace():
    stack = np.array([2 * np.eye(2), np.ones((2, 2))])
    found = gs.grad(lambda s: nl.slogdet(s)[1][0])(stack)
    np.testing.assert_array_equal(found, [np.eye(2) / 2, np.zeros((2, 2))])


def test_a_discarded_system_of_nan_leaves_no_trace():
    stack, b = np.array([2 * np.eye(2), np.full((2, 2), np.nan)]), np.ones(2)
    pick = gs.grad(lambda b, i: np.sum(nl.solve(stack, b)[i]))
    np.testing.assert_array_equal(pick(b, 0), [0.5, 0.5])
    assert np.isnan(pick(b, 1)).all()


@pytest.mark.parametrize(("n", "rank"), [(1, 0), (3, 3), (3, 2), (3, 1), (4, 1), (10, 9)])
def test_det_at_singular_matrices_to_order_three(n, rank):
    u, v, direction = [np.round(2 * x) for x in sample((n, rank), (rank, n), (n, n))]
    along_line = lambda t: nl.det(u @ v + t * direction)
    circle = np.exp(2j * np.pi * np.arange(n + 4) / (n + 4))
    terms = np.fft.fft([along_line(t) for t in circle]).real / len(circle)
    derivative = along_line
    for order, factorial in enumerate((1, 2, 6), 1):
        derivative = gs.grad(derivative)
        assert derivative(0.0) == pytest.approx(terms[order] * factorial, rel=1e-6, abs=1e-8)


def test_norms_and_distances_at_zero():
    zero, rows = np.zeros(2), np.array([[0.0, 0.0], [3.0, 4.0]])
    np.testing.assert_array_equal(gs.grad(lambda x: nl.norm(x) + nl.norm(x, 3))(zero), zero)
    found = gs.grad(lambda x: np.sum(cdist(x, x)))(rows)
    np.testing.assert_allclose(found, [[-1.2, -1.6], [1.2, 1.6]])

    def smooth(t):
        r = nl.norm(t * np.array([3.0, 4.0]))
        return r**2 + (r / 5) ** 2 + 0.5 * r * r + np.exp(-np.square(r))

    assert gs.grad(gs.grad(smooth))(0.0) == pytest.approx(50 + 2 + 25 - 50)


FORMS_OF_A_ROOT = [
    lambda w, v: (v * np.sqrt(w)) @ v.conj().T,
    lambda w, v: v @ np.diag(w**0.5) @ v.conj().T,
    lambda w, v: v @ (np.exp(0.5 * np.log(w[:, None])) * v.T.conj()),
    lambda w, v: np.einsum("ik,k,jk->ij", v, w, v.conj() / np.sqrt(w)),
    lambda w, v: v @ (np.sqrt(w)[:, None] * (v.conj().T @ np.eye(3)[::-1])) @ np.eye(3)[::-1],
]


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("form", FORMS_OF_A_ROOT)
def test_matrix_functions_at_repeated_eigenvalues(form, dtype):
    probe, direction, turn = sample(M, M, M, dtype=dtype)
    loss = lambda a: np.sum(probe * form(*nl.eigh(a))).real
    q = nl.qr(turn)[0]
    for a in (4 * np.eye(3, dtype=dtype), (q * [2, 2, 5]) @ q.conj().T, heavy(turn)):
        found = along([gs.grad(loss)(a)], [direction])
        assert found == pytest.approx(slope(loss, [a], [direction]), rel=1e-7)


def test_matrix_function_of_a_stack_with_a_parameter():
    def loss(s, t):
        w, v = nl.eigh(s)
        weights = np.exp(t * (w - w.mean(-1, keepdims=True)))
        return np.sum(np.sin((v * weights[:, None, :]) @ v.mT + 1))

    args = [np.array([np.eye(3), np.diag([1.0, 1.0, 3.0])]), 0.7]
    directions = [*sample(STACK), 0.3]
    found = along(gs.grad(loss, (0, 1))(*args), directions)
    assert found == pytest.approx(slope(loss, args, directions), rel=1e-7)


def test_repeated_eigenvalues_show_only_where_they_matter():
    a = np.diag([1.0, 2.0, 2.0])
    with np.errstate(all="ignore"):
        assert not np.isfinite(gs.grad(lambda a: np.sum(nl.eigh(a)[1][:, 2]))(a)).all()
    lowest = lambda a: np.sum(nl.eigh(a)[1][:, 0]) ** 2 + np.sum(nl.eigvalsh(a) ** 2)
    directions = sample(M)
    assert along([gs.grad(lowest)(a)], directions) == pytest.approx(slope(lowest, [a], directions))


@pytest.mark.parametrize("kind", ["csr_array", "csc_matrix", "coo_array", "dia_matrix"])
def test_sparse_products(kind):
    dense, x, y = sample((3, 4), (4,), (2, 3))
    matrix = getattr(scipy.sparse, kind)(dense * (dense > 0))

    def loss(x, y):
        return np.sum(np.sin(matrix @ x)) + np.sum((y @ matrix) ** 2) + np.sum(matrix.T.dot(y.T))

    step, directions = gs.value_and_grad(loss, (0, 1)), sample((4,), (2, 3), seed=1)
    for _ in range(2):
        value, gradients = step(x, y)
        assert value == pytest.approx(loss(x, y))
        assert along(gradients, directions) == pytest.approx(slope(loss, [x, y], directions))
        matrix.data *= 2  # the next call must see this


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csc_matrix])
def test_sums_and_products_of_sparse_matrices(kind):
    dense, x = sample((4, 3), (3,))
    matrix = kind(dense * (dense > 0))

    def loss(x, rate):
        step = scipy.sparse.eye_array(3) - rate * (matrix.T @ matrix)
        return np.sum(np.sin(step @ x)) + np.sum(x @ (step + step.T / 2).toarray())

    args, directions = [x, 0.3], [*sample((3,), seed=1), 0.7]
    value, gradients = gs.value_and_grad(loss, (0, 1))(*args)
    assert value == pytest.approx(loss(*args))
    assert along(gradients, directions) == pytest.approx(slope(loss, args, directions))


def test_threads_leave_scipys_blas_as_it_was():
    a, b = sample((80, 80), (80,))
    solve = gs.jit(nl.solve)
    solve(a, b)
    before = threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(solve, itertools.repeat(a, 100), itertools.repeat(b)):
            np.testing.assert_allclose(found, nl.solve(a, b), rtol=1e-8)
    assert threadpoolctl.threadpool_info() == before


def _with_repeated_eigenvalue():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    return rotation @ np.diag([1.0, 1.0, 3.0]) @ rotation.T / 2


def test_time_evolution_at_a_repeated_eigenvalue():
    def amplitude(a):
        w, v = np.linalg.eigh(a + a.T)
        return abs((v * np.exp(-1j * w)) @ v.conj().T + 1)[0, 1]

    a, steps = _with_repeated_eigenvalue(), 1e-5 * np.eye(9).reshape(9, 3, 3)
    differences = [(amplitude(a + step) - amplitude(a - step)) / 2e-5 for step in steps]
    np.testing.assert_allclose(gs.grad(amplitude)(a).ravel(), differences, atol=1e-8)


@pytest.mark.parametrize(
    "vectors", [lambda a: np.linalg.eigh(a + a.T)[1], lambda a: np.linalg.svd(a)[0]]
)
def test_vectors_of_values_that_repeat_up_to_rounding_have_no_finite_gradient(vectors):
    with np.errstate(all="ignore"):
        slopes = gs.grad(lambda a: np.sum(vectors(a) ** 4))(_with_repeated_eigenvalue())
    assert not np.isfinite(slopes).all()


def test_solving_with_a_large_triangle():
    rng = np.random.default_rng(0)
    a, b = np.tril(rng.normal(size=(60, 60))) + 8 * np.diag(rng.choice([-1, 1], 60)), np.ones(60)
    f = lambda a: (np.linalg.solve(a, b), np.linalg.inv(a), *np.linalg.slogdet(a))
    for found, expected in zip(gs.jit(f)(a), f(a)):
        np.testing.assert_allclose(found, expected, atol=1e-14)
    slopes = gs.grad(lambda a: np.linalg.solve(a, b) @ b)(a)
    np.testing.assert_allclose(slopes, -np.outer(np.linalg.solve(a.T, b), np.linalg.solve(a, b)))
