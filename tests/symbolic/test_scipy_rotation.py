"""scipy.spatial.transform on traced values."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation, Slerp

import gradsmith as gs
from tests.symbolic.scipy_checks import check

RNG = np.random.default_rng(1)
VECTORS, POINTS = RNG.normal(size=(2, 4, 3))
SIZES = np.array([[3.0], [1.0], [0.01], [1e-9]])


def test_conversions_and_algebra():
    def f(vectors):
        r = Rotation.from_rotvec(SIZES * vectors)
        others = [Rotation.from_mrp(vectors), Rotation.from_quat(vectors.T), r * r[1].inv(), r**0.5]
        return [
            *(r.as_quat(True), r.as_matrix(), r.as_rotvec(True), r.as_mrp(), r[:3].magnitude()),
            *(r.apply(POINTS), r[0].apply(vectors, inverse=True), r.mean().as_matrix()),
            Rotation.concatenate(others).as_quat(),
        ]

    check(f, VECTORS)


def test_a_matrix_has_the_gradient_that_scipys_own_differences_give():
    exact = Rotation.from_rotvec(2 * VECTORS).as_matrix()
    matrices = np.concatenate([exact, 3 * exact + 0.4 * RNG.normal(size=exact.shape)])
    check(lambda m: [Rotation.from_matrix(m).as_quat()], matrices)


def test_rotations_from_outside_meet_traced_ones():
    fixed, times = Rotation.from_rotvec(POINTS), np.arange(4.0)
    path = Slerp(times, fixed)

    def f(vectors):
        r, at = Rotation.from_rotvec(vectors), 1.5 + np.tanh(vectors[0])
        results = [fixed * r, r * fixed[0], path(at), Slerp(times, r)(0.7)]
        aligned, error = Rotation.align_vectors(vectors, POINTS, times)
        return [*(x.as_quat() for x in results), fixed.apply(vectors), aligned.as_matrix(), error]

    check(f, VECTORS)


def test_rotations_pass_through_loops_and_branches_and_out():
    def f(vector):
        r = Rotation.identity()
        for i in range(20):
            r = r * Rotation.from_rotvec(vector / (1 + i))
        if vector[0] > 0:
            r = r.inv()
        assert isinstance(r, Rotation)
        return r

    for vector in (VECTORS[0], -VECTORS[0]):
        np.testing.assert_allclose(gs.jit(f)(vector).as_quat(), f(vector).as_quat())


def test_two_derivatives_at_the_zero_rotation():
    axis, point, weights = POINTS[:3]

    def f(t):
        r = Rotation.from_rotvec(t * axis)
        return weights @ (r.apply(point) + r.as_rotvec()) + r.magnitude() ** 2

    turned = np.cross(axis, point)
    expected = weights @ (turned + axis), weights @ np.cross(axis, turned) + 2 * axis @ axis
    np.testing.assert_allclose(gs.value_and_grad(gs.grad(f))(0.0), expected)


def test_a_zero_quaternion_raises():
    with pytest.raises(ValueError, match="zero norm"):
        gs.grad(lambda q: Rotation.from_quat(q).magnitude())(np.zeros(4))
