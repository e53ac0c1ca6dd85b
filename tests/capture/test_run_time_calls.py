"""An unsupported call runs at run time, unless a gradient needs it or it has effects."""

import bisect
import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, spatial, special, stats
from sklearn.cluster import KMeans

import gradsmith as gs
from tests.capture.agreeing import assert_agrees, ops_of

X = np.array([0.7, 1.3, 0.4, 2.1])
OTHER = np.array([1.6, 0.2, 1.25, 0.8])
TREE = spatial.KDTree(X[:, None])


def unused_result(x):
    square = x.reshape(2, 2)
    energy, _poles = np.sum(square @ square), linalg.schur(square, check_finite=False)
    return energy


def nearest_point(x):
    _, nearest = spatial.cKDTree(x[:, None]).query([1.2])
    return x[nearest] ** 2


def nearest_in_an_outside_tree(x):
    return np.sum(x * X[TREE.query(x[:, None])[1]])


def bisected(x):
    return x[bisect.bisect([0.1, 1.0, 2.0], x[0])] ** 2


def python_number(x):
    return x[1] ** 2 * 2.0 ** math.frexp(x[0])[1]


def through_a_sort(x):
    return x[np.argsort(special.itairy(x)[0])] @ np.arange(4.0)


def field_of_a_result(x):
    return x[0] ** 2 * stats.spearmanr(gs.stop_gradient(x), X).statistic


def in_a_loop(x):
    total = 0.0
    for i in range(20):
        total += x[bisect.bisect([0.1, 1.0, 2.0], x[0] * i / 13)] ** 2
    return total


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
@pytest.mark.parametrize(
    "f",
    [
        unused_result, nearest_point, nearest_in_an_outside_tree, bisected, python_number,
        through_a_sort, field_of_a_result, in_a_loop,
    ],
)  # fmt: skip
def test_a_call_that_needs_no_gradient_runs(f, backend):
    assert_agrees(f, (X,), (OTHER,), backend=backend)


def test_an_unused_call_is_dropped():
    assert ops_of(unused_result, X) == ops_of(
        lambda x: np.sum(x.reshape(2, 2) @ x.reshape(2, 2)), X
    )
    rotation = np.array([0.0, -1.0, 1.0, 0.0])  # its eigenvalues have another dtype
    assert_agrees(unused_result, (X,), (rotation,))


def test_a_loop_stays_a_loop():
    assert "scan" in ops_of(in_a_loop, X)


def test_operands_without_a_gradient():
    assert_agrees(lambda x, t: x @ special.itairy(t)[0], (X, OTHER), (OTHER, X))
    slope = gs.grad(lambda x: x @ special.itairy(gs.stop_gradient(x))[0])
    assert_allclose(slope(X), special.itairy(X)[0])


@pytest.mark.parametrize(
    "attempt",
    [
        lambda f: gs.grad(f)(X),
        lambda f: gs.jvp(f, (X,), (X,)),
        lambda f: gs.hessian(f)(X),
        lambda f: gs.jacobian(f, sparse=True)(X),
        lambda f: gs.grad(gs.checkpoint(f))(X),
        lambda f: gs.vmap(gs.grad(f))(np.stack([X, OTHER])),
    ],
)
def test_a_float_that_a_gradient_needs_is_refused(attempt):
    def f(x):
        return x[0] + spatial.cKDTree(x[:, None]).query([1.2])[0]

    with pytest.raises(gs.TraceError, match=r"cKDTree\.query is not supported .* need a gradient"):
        attempt(f)


def test_a_gradient_on_a_path_not_taken_is_no_obstacle():
    slope = gs.grad(lambda x: special.itairy(x)[0] if x > 5 else x**2)
    assert slope(2.0) == 4
    with pytest.raises(gs.TraceError, match="itairy"):
        slope(6.0)


def hull_size(x):
    return x[0, 0] ** 2 * len(spatial.ConvexHull(x).vertices)


def neighbour_counts(x):
    rows = spatial.KDTree(x).query_ball_point(x, 1.1)
    return sum(np.sum(x[row] ** 2) for row in rows)


@pytest.mark.parametrize("f", [hull_size, neighbour_counts])
def test_a_result_of_another_size_compiles_again(f):
    square = np.array([[1.0, 1.0], [2.0, 1.0], [1.0, 2.0], [2.0, 2.0]])
    triangle = np.array([[1.0, 1.0], [2.0, 1.0], [1.0, 2.0], [1.2, 1.2]])
    assert_agrees(f, (square,), (triangle,), (square + 0.1,), compilations=2)


def test_sizes_cannot_differ_between_examples():
    def count(x):
        return len(spatial.KDTree(x[:, None]).query_pairs(0.9, output_type="ndarray"))

    with pytest.raises(gs.ShapeError, match="another shape"):
        gs.vmap(count)(np.stack([X, X / 10]))


def test_its_error_can_be_caught():
    def f(x):
        try:
            return x[spatial.cKDTree(x[:, None]).query([1.2])[1]]
        except ValueError:
            return x[0]

    compiled = gs.jit(f)
    with_nan = np.append(X[:3], np.nan)
    assert [compiled(x) for x in (X, with_nan, X)] == [1.3, 0.7, 1.3]


def test_a_file_is_not_written(tmp_path):
    path = str(tmp_path / "x.npy")
    with pytest.raises(gs.TraceError, match=r"numpy\.save"):
        gs.jit(lambda x: np.save(path, x))(X)
    assert not list(tmp_path.iterdir())


def test_a_call_that_changes_its_object_is_refused():
    model = KMeans(2, random_state=0)
    with pytest.raises(gs.TraceError):
        gs.jit(lambda x: model.fit_predict(x[:, None]))(X)
    assert not hasattr(model, "labels_")


def test_pickles_work_and_saving_is_refused(tmp_path):
    slope = gs.grad(nearest_point)
    assert_array_equal(slope(X), [0, 2.6, 0, 0])
    assert_array_equal(pickle.loads(pickle.dumps(slope))(OTHER), [0, 0, 2.5, 0])
    with pytest.raises(gs.GradsmithError, match="query at run time"):
        slope.lower(X).save(tmp_path / "slope.py")


def test_an_internal_routine_is_not_tried_on_made_up_indices():
    """The one behind `kendalltau` never returns if a rank is 0."""

    def weighted(x):
        return x[0] * stats.kendalltau(gs.stop_gradient(x), X).statistic

    assert_allclose(gs.grad(weighted)(OTHER), [weighted(OTHER) / OTHER[0], 0, 0, 0])
