"""Sparse Jacobians: right for every value, and no fuller than the code makes them."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse

import gradsmith as gs
from gradsmith.rewrite.sparsity import dependence
from gradsmith.rewrite.sparsity.colouring import colour
from tests.api.test_jacobians import complex_step, rosenbrock

RNG = np.random.default_rng(0)


def stencil(x):
    u = x.reshape(3, 4)
    v = u.copy()
    v[1:-1, 1:-1] = u[:-2, 1:-1] * u[2:, 1:-1] + np.sin(u[1:-1, 2:])
    return v.T


def banded_product(x):
    return (np.eye(4) + 2 * np.eye(4, k=1)) @ x.reshape(4, 3) ** 2


DIFFERENCES = scipy.sparse.csr_array(np.eye(3, 6, 1) - np.eye(3, 6, 3))


def sparse_product(x):
    return DIFFERENCES @ x.reshape(6, 2) ** 2


def arrowhead(x):
    return np.concatenate([[x @ x], x[1:] * x[0]])


def gathered(x):
    y = np.zeros_like(x[:3])
    np.add.at(y, np.array([0, 2, 2]), x[np.array([5, 1, -1])] ** 3)
    return y


def row_by_row(x):
    u = x.reshape(3, 4)
    return np.cumsum(u, 1)[:, -1:] * u + np.einsum("ij,ij->i", u[:, :2], u[:, :2])[:, None]


def element_by_element(x):
    return gs.scan(lambda i, _: (i + 1, x[i] * x[i + 1]), 0, np.zeros(11))[1]


def spreading(x):
    return gs.scan(lambda u, _: (u * np.roll(u, 1), 0.0), x, np.zeros(3))[0]


@pytest.mark.parametrize(
    "f",
    [
        stencil,
        banded_product,
        sparse_product,
        arrowhead,
        gathered,
        row_by_row,
        element_by_element,
        spreading,
    ],
)
def test_the_pattern_is_exact(f):
    x = RNG.uniform(0.5, 1, 12)
    expected = complex_step(f, x).reshape(-1, 12)
    found = gs.jacobian(f, sparse=True)(x)
    assert isinstance(found, scipy.sparse.csr_array) and found.has_canonical_format
    np.testing.assert_allclose(found.toarray(), expected, rtol=1e-12)
    assert found.nnz == np.count_nonzero(expected)


def chosen_by_value(x):
    ends = gs.cond(x[0].real > 0, lambda: x[:2] ** 2, lambda: x[2:] ** 3)
    return np.concatenate([ends, np.where(x.real > 0, x, x[::-1] ** 2), x[np.argsort(x.real)][:1]])


def until_large(x):
    return gs.while_loop(lambda u: abs(u[0]) < 9, lambda u: 2 * u + np.roll(u, 1) ** 2, x)


@pytest.mark.parametrize("f", [chosen_by_value, until_large])
def test_one_pattern_serves_every_value(f):
    jacobian = gs.jacobian(f, sparse=True)
    for x in ([10.0, 0, 0, 0], [1.0, -2, 3, 0.5], [-0.1, 0.2, -0.3, 0.01]):
        np.testing.assert_allclose(jacobian(np.array(x)).toarray(), complex_step(f, np.array(x)))
    assert jacobian.cache_info().misses == 1


def test_a_loop_too_long_to_follow_keeps_independent_elements_apart(monkeypatch):
    monkeypatch.setattr(dependence, "MOST_ITERATIONS", 2)
    f = lambda x: gs.scan(lambda u, _: (np.sin(u), 0.0), x, np.zeros(5))[0]
    x = RNG.uniform(size=6)
    found = gs.jacobian(f, sparse=True)(x)
    np.testing.assert_allclose(found.toarray(), complex_step(f, x))
    assert found.nnz == 6


def test_index_arrays_from_outside_give_a_sparse_pattern_and_may_change():
    edges = np.array([[0, 1], [2, 5], [3, 4]])
    lengths = lambda x, ends: x[ends[:, 0]] * x[ends[:, 1]]
    from_argument = gs.jacobian(lengths, sparse=True)
    from_closure = gs.jacobian(lambda x: lengths(x, edges), sparse=True)
    x = RNG.uniform(size=6)
    for last in (4, 0):
        edges[-1, -1] = last
        for found in (from_argument(x, edges), from_closure(x)):
            np.testing.assert_allclose(
                found.toarray(), complex_step(lambda x: lengths(x, edges), x)
            )
            assert found.nnz == 6


def test_a_mask_from_outside_gives_a_sparse_pattern_and_may_change():
    def residuals(x, inner):
        r = x.copy()
        r[inner] = x[inner] ** 2 - np.roll(x, 1)[inner]
        return np.concatenate([r, x[~inner]])

    jacobian, x = gs.jacobian(residuals, sparse=True), RNG.uniform(size=5)
    for inner in (np.arange(5) > 0, np.arange(5) < 2):
        expected = complex_step(lambda x: residuals(x, inner), x)
        np.testing.assert_allclose(jacobian(x, inner).toarray(), expected)
        assert jacobian(x, inner).nnz == np.count_nonzero(expected)


def test_a_large_hessian():
    x, v = RNG.normal(size=(2, 20_000))
    hessian = gs.hessian(rosenbrock, sparse=True)
    first = hessian(x)
    first.data[:], first.indices[:], first.indptr[:] = 0, 0, 0  # a result is the caller's own
    found = hessian(x)
    assert found.nnz == 3 * len(x) - 2
    np.testing.assert_allclose(found @ v, scipy.optimize.rosen_hess_prod(x, v), atol=1e-9)


def test_blocks_for_nested_outputs_and_inputs():
    f = lambda a, b: (a * b[0], b**2)
    (aa, ab), (ba, bb) = gs.jacobian(f, (0, 1), sparse=True)(np.ones((1, 2), "f4"), np.full(3, 2.0))
    np.testing.assert_array_equal(aa.toarray(), 2 * np.eye(2, dtype="f4"), strict=True)
    np.testing.assert_array_equal(ab.toarray(), [[1, 0, 0], [1, 0, 0]])
    np.testing.assert_array_equal(bb.toarray(), 4 * np.eye(3))
    assert (ba.shape, ba.nnz) == ((3, 2), 0)


def test_few_colours_suffice():
    band = np.eye(50) + np.eye(50, k=1) + np.eye(50, k=-1)
    arrow = np.eye(50)
    arrow[0] = arrow[:, 0] = 1
    for matrix in (band, arrow):
        rows, columns = colour(scipy.sparse.csr_array(matrix))
        assert rows.max() + 1 + columns.max() + 1 == 3


def test_refusals(monkeypatch):
    monkeypatch.setattr(dependence, "MOST_ENTRIES", 50)
    with pytest.raises(gs.LimitError, match="gs.hvp"):
        gs.jacobian(lambda x: x / x.sum(), sparse=True)(np.ones(10))
    with pytest.raises(gs.TraceError, match="sparse=False"):
        gs.vmap(gs.jacobian(np.sin, sparse=True))(np.ones((2, 2)))
