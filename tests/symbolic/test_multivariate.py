"""The multivariate densities of scipy.stats."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import gradsmith as gs
from tests.symbolic.test_scipy_functions import X, check

POINTS = np.random.default_rng(0).normal(size=(4, 3))
SCATTER = POINTS.T @ POINTS
COUNTS = np.array([[1, 0, 4], [2, 2, 1]])


def test_dirichlet_and_multinomial():
    prior, dice = stats.dirichlet([1.0, 2.0, 0.5]), stats.multinomial(5, [0.2, 0.3, 0.5])

    def f(p):
        shares = special.softmax(p)
        columns = np.stack([shares, shares[::-1]], axis=1)
        return [
            *(stats.dirichlet.logpdf(columns, alpha=3 * p), stats.dirichlet(p).pdf(shares[:2])),
            *(prior.logpdf(shares), dice.logpmf(COUNTS + (p > 1))),
            stats.multinomial.logpmf(COUNTS, 5, shares),
            stats.multinomial(n=[5, 6], p=columns.T).pmf(COUNTS),
        ]

    check(f, X)
    with pytest.raises(ValueError, match="simplex"):
        gs.jit(lambda x: stats.dirichlet.logpdf(x, X))(X)


def test_a_rare_last_class_keeps_its_slope():
    logits = np.array([0.0, 1.0, -60.0])
    slopes = gs.grad(lambda z: stats.multinomial.logpmf(COUNTS[0], 5, special.softmax(z)))(logits)
    assert_allclose(slopes, COUNTS[0] - 5 * special.softmax(logits))


def test_student_and_wishart():
    cloud, prior = stats.multivariate_t(X, SCATTER, 4), stats.invwishart(5, SCATTER)

    def f(p):
        matrix = np.outer(p, p) + np.diag(p)
        return [
            stats.multivariate_t.logpdf(POINTS, p, matrix, df=9 * p[0]),
            stats.multivariate_t(shape=matrix, df=np.inf).pdf(p),
            stats.wishart.logpdf(np.dstack([matrix, SCATTER]), 3 + p[1], matrix + 1),
            stats.invwishart(df=3 + p[1], scale=matrix).logpdf(matrix + SCATTER),
            *(stats.wishart.pdf(p, 2, p[0]), cloud.logpdf(p), prior.logpdf(matrix)),
        ]

    check(f, X)


def test_a_singular_normal_density_lives_on_the_span_of_its_covariance():
    flat = stats.multivariate_normal(cov=POINTS[:2].T @ POINTS[:2], allow_singular=True)

    def f(p):
        root = np.stack([p, p**2 - 1], axis=1)
        inside = POINTS[:, :2] @ root.T + p
        return [
            stats.multivariate_normal.logpdf(inside, p, root @ root.T, allow_singular=True),
            stats.multivariate_normal(p, root @ root.T, True).pdf(POINTS),
            stats.multivariate_normal.logpdf([p[1], 1, 0], [0, 0, 0], [p[0], p[0], 0], True),
            flat.logpdf(p[:2] @ POINTS[:2]),
        ]

    check(f, X)


def test_the_rank_may_change_between_calls():
    f = lambda v: stats.multivariate_normal.logpdf([1.0, 0.0], [0, 0], v, allow_singular=True)
    compiled, regular = gs.jit(f), np.array([[2.0, 3.0], [1.0, 0.5]])
    for variances in ([2.0, 3.0], [2.0, 0.0], [0.0, 3.0]):
        assert_allclose(compiled(np.array(variances)), f(variances))
    assert_allclose(gs.vmap(f)(regular), [f(row) for row in regular])
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        gs.vmap(f)(regular * [1, 0])
