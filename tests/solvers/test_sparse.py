"""Sparse matrices and their solvers, against SciPy and central differences."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse import linalg

import gradsmith as gs
from benchmarks.science_workloads import conduction, grid_edges
from tests.solvers import sparse_objectives
from tests.solvers.objective_checks import X, assert_slope, check_first_order
from tests.solvers.sparse_objectives import BY_COLUMNS, PATTERN, laplacian, matrix


@pytest.mark.parametrize("objective", sparse_objectives.OBJECTIVES)
def test_values_and_gradients(objective):
    check_first_order(objective)


def on_a_graph(weights, rows, columns, kept):
    a = sparse.coo_array((weights, (rows, columns))).tocsr()
    block = (a @ a.T)[kept][:, kept] + sparse.eye_array(len(kept))
    return np.sum(linalg.spsolve(block, np.arange(len(kept))) ** 2) + a.shape[0] * a.nnz


def test_other_indices_give_other_results():
    step, rng = gs.value_and_grad(on_a_graph), np.random.default_rng(0)
    for size in (4, 4, 5):
        rows, columns = np.hstack([rng.integers(0, size, (2, 11)), [[size - 1]] * 2])
        rest = rows, columns, rng.integers(-size, size, 3)
        assert_slope(step(X, *rest), lambda x, rest=rest: on_a_graph(x, *rest))
    assert step.cache_info().misses == 2
    with pytest.raises(ValueError, match="negative"):
        step(X, rows, columns - 1, rest[2])
    with pytest.raises(IndexError):
        step(X, rows, columns, rest[2] + 10)


def test_an_entry_that_is_zero_keeps_its_gradient():
    def total(x):
        a = sparse.csr_array(x.reshape(3, 4))[:, :3] + sparse.diags_array(3 + x[:3])
        return a.nnz * 0 + linalg.spsolve(a, np.ones(3)).sum()

    x = X * (np.arange(12) % 2)
    assert_slope(gs.value_and_grad(total)(x), total, x)


def one_solve(x):
    return linalg.spsolve(matrix(x), x[:4])


def same_matrix_each_time(x):
    u = x[:4]
    for _ in range(50):
        u = np.sin(u) + linalg.spsolve(matrix(x), u)
    return u


@pytest.mark.parametrize("f", [one_solve, same_matrix_each_time, sparse_objectives.time_steps])
def test_a_matrix_is_factorised_once(f, monkeypatch):
    calls, splu = [], linalg.splu
    run = {}
    lowered = gs.hvp(lambda x: np.sum(f(x) ** 2)).lower(X, X)
    exec(lowered.source, run)
    monkeypatch.setattr(linalg, "splu", lambda a: calls.append(a) or splu(a))
    run[lowered.name](X, X)
    assert len(calls) == 1


def test_nothing_becomes_dense():
    side = 80
    args = np.full(side**2, 0.5), grid_edges(side), np.ones(side**2)
    tracemalloc.start()
    try:
        gs.grad(conduction)(*args)
        assert tracemalloc.get_traced_memory()[1] < side**4  # an eighth of one dense matrix
    finally:
        tracemalloc.stop()


def test_singular_matrices_are_reported_as_scipy_does():
    ones = np.ones(3)
    solved = gs.grad(lambda d: linalg.spsolve(sparse.diags(d, format="csc"), ones).sum())
    with pytest.warns(linalg.MatrixRankWarning):
        assert np.isnan(solved(np.arange(3.0))).all()
    factored = gs.grad(lambda d: linalg.splu(sparse.diags(d, format="csc")).solve(ones).sum())
    assert_allclose(factored(2 * ones), -ones / 4)
    with pytest.raises(RuntimeError, match="exactly singular"):
        factored(np.arange(3.0))


def test_outside_factors_may_be_replaced():
    held = [linalg.splu(BY_COLUMNS)]
    slope = gs.grad(lambda b: held[0].solve(b).sum())
    for scale in (1, 2):
        held[0] = linalg.splu(scale * BY_COLUMNS)
        assert_allclose(slope(X[:4]), held[0].solve(np.ones(4), "T"))


def test_a_sparse_result_is_scipys():
    def results(x):
        edited = sparse.lil_array((2, 2))
        edited[0, 1] = x[0]
        return matrix(x, "csc_matrix") @ PATTERN - PATTERN, edited, matrix(x, "coo_matrix").sum(0)

    for found, expected in zip(gs.jit(results)(X), results(X)):
        assert type(found) is type(expected)
        assert abs(found - expected).max() < 1e-12


def test_a_function_can_be_pickled_and_saved():
    def loss(x, a):
        return linalg.spsolve(matrix(x) + a, x[:4]).sum()

    lowered, module = gs.value_and_grad(loss).lower(X, PATTERN.tocoo()), {}
    exec(lowered.source, module)
    other = (2 * PATTERN.T).tocoo()
    for run in (module[lowered.name], pickle.loads(pickle.dumps(gs.value_and_grad(loss)))):
        assert_slope(run(X, other), lambda x: loss(x, other))


def writes_into_an_outside_matrix(x):
    PATTERN[0, 0] = x[0]
    return x.sum()


def writes_behind_a_transpose(x):
    a = matrix(x)
    view = a.T
    a.data[0] = 1
    return view.sum()


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (writes_into_an_outside_matrix, r"change a \.copy"),
        (writes_behind_a_transpose, "share memory"),
        (lambda x: linalg.splu(matrix(x, "csc_array")).U.diagonal().sum(), "only .solve"),
        (lambda x: linalg.spilu(matrix(x, "csc_array")).solve(x[:4]).sum(), "incomplete"),
        (lambda x: matrix(x).max(), "`.max` of a sparse matrix"),
        (lambda x: np.cumsum(matrix(x, "csr_matrix").sum(0))[0, -1], "np.matrix"),
        (lambda x: linalg.eigsh(linalg.aslinearoperator(laplacian(x)))[0][0], "LinearOperator"),
    ],
)
def test_refusals_name_their_cause(f, cause):
    with pytest.raises(gs.GradsmithError, match=cause):
        gs.grad(f)(X)


def ring(weights):
    """With equal weights, its eigenvalues come in pairs after the first."""
    at = np.arange(12)
    links = sparse.coo_array((weights, (at, (at + 1) % 12)))
    return sparse.diags_array(3 + weights + np.roll(weights, 1)) - links - links.T


def test_only_the_vector_of_a_repeated_eigenvalue_has_no_gradient():
    def corner(weights, which):
        return linalg.eigsh(ring(weights), 2, sigma=0)[1][0, which] ** 2

    slope, equal = gs.value_and_grad(corner), np.ones(12)
    assert np.isnan(slope(equal, np.array(1))[1]).all()  # its twin is not among the two
    assert_slope(slope(equal, np.array(0)), lambda x: corner(x, 0), equal)


def iterated(density, edges, most):
    i, j = edges
    links = sparse.coo_array((density[i] * density[j], (i, j)), (9, 9))
    k = (sparse.diags_array(links.sum(0) + links.sum(1)) - links - links.T).tocsc()[1:, 1:]
    ilu = linalg.spilu(k + sparse.eye_array(8, format="csc"), drop_tol=0.3)
    inverse = linalg.LinearOperator(k.shape, ilu.solve)
    u, info = linalg.bicgstab(k, np.ones(8), rtol=1e-12, maxiter=most, M=inverse)
    return u @ u, info


def test_an_iteration_that_stops_early_gives_no_gradient():
    step, x, edges = gs.value_and_grad(iterated, has_aux=True), X[:9], grid_edges(3)
    (value, info), gradient = step(x, edges, 100)
    assert info == 0
    assert_slope((value, gradient), lambda x: iterated(x, edges, 100)[0], x)
    with pytest.warns(gs.AccuracyWarning, match="bicgstab did not converge"):
        (value, info), gradient = step(x, edges, 1)
    assert_allclose((value, info), iterated(x, edges, 1))
    assert np.isnan(gradient).all()


def test_a_preconditioner_is_factorised_once(monkeypatch):
    calls, spilu, run, args = [], linalg.spilu, {}, (X[:9], grid_edges(3), 100)
    lowered = gs.value_and_grad(iterated, has_aux=True).lower(*args)
    exec(lowered.source, run)
    monkeypatch.setattr(linalg, "spilu", lambda a, **k: calls.append(a) or spilu(a, **k))
    run[lowered.name](*args)
    assert len(calls) == 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_edge_arguments_give_scipys_values():
    def f(a):
        twice = sparse.coo_array((a[0], ([0, 0], [1, 1])))
        unsolved = linalg.cg(a @ a.T, a[0], a[1], maxiter=0)[0]
        return sparse.csr_array(a).multiply(1 / a).toarray(), twice.astype(int).sum(), unsolved

    a = np.array([[0.6, 0.7], [0.0, 2.0]])
    for found, expected in zip(gs.jit(f)(a), f(a), strict=True):
        np.testing.assert_allclose(found, expected)
