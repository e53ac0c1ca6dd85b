"""Functions of a matrix at and near repeated eigenvalues and singular values, with no recheck."""

import numpy as np
import numpy.linalg as nl
import pytest
import scipy.linalg

import gradsmith as gs
from gradsmith.compiler.rechecking import Rechecker

RNG = np.random.default_rng(0)
B, b = RNG.normal(size=(5, 5)), RNG.normal(size=5)
GAPS = [0, 1e-15, 1e-13, 1e-10, 1e-7, 1e-5, 1e-3, 0.1]


def H(x):
    return x.conj().T


def eigen_forms(a):
    w, v = nl.eigh(a)
    low, order = v[:, :2], np.argsort(w)[::-1]
    top, kept = v[:, order[:3]], w > 2
    inverse, shares = np.zeros_like(w), np.exp(-w)
    inverse[kept] = 1 / w[kept]
    shares /= shares.sum()
    return [
        (v * inverse) @ H(v) + (v * shares) @ H(v),
        v @ nl.inv(np.sqrt(np.diag(w))) @ H(v),
        low @ H(low),
        (v[:, -3:] * np.log(w[-3:])) @ H(v[:, -3:]),
        (v / w)[:, ::-1][:, :3] @ H(v[:, ::-1][:, :3]),
        top @ np.diag(np.sqrt(w)[order[:3]]) @ H(top),
        (v[:, kept] / w[kept]) @ H(v[:, kept]),
        (v * (w < 2)) @ (H(v) @ b),
        v @ np.diag([1.0, 1.0, 2.0, 2.0, 0.0]) @ H(v),
        v @ np.diag(np.exp(w / 3)) @ nl.inv(v),
        v @ (np.cos(nl.eigvalsh(a)) * nl.solve(v, b)),
        v[0] @ (np.exp(-1j * w) * v[3].conj()),
        np.trace(H(low) @ B @ low),
        np.sum(abs(H(v) @ b) ** 2 / w),
        nl.norm(H(low) @ B @ top),
        v @ np.diag(np.cos(w - 1) - 1) @ H(v),
    ]


def singular_forms(a):
    u, s, vh = nl.svd(a, full_matrices=False)
    full_u, _, full_vh = nl.svd(a)
    rows, columns = a.shape
    cut = s.copy()
    cut[2:] = 0
    return [
        u @ vh + (u * cut) @ vh,
        (u * np.maximum(s - 0.7, 0)) @ vh,
        u[:, :2] @ np.diag(s[:2]) @ vh[:2],
        full_u[:, :4] @ np.diag(np.tanh(s)) @ full_vh[:4],
        H(vh) @ (s / (s**2 + 0.1) * (H(u) @ b[:rows])),
        full_u[:, :2] @ H(full_u[:, :2]),
        H(vh[2:]) @ (np.log(s[2:, None]) * vh[2:]),
        np.sum(abs(B[:, :columns] @ H(vh[:2])) ** 2),
    ]


def total(forms):
    def each(a):
        parts = [np.ravel(x) for x in forms(a)]
        return np.stack([np.sum(x * np.exp(1j * np.arange(1, x.size + 1))).real for x in parts])

    return each


def normal(shape, dtype):
    return RNG.normal(size=shape) + (1j * RNG.normal(size=shape) if dtype is complex else 0)


def unitary(n, dtype):
    return nl.qr(normal((n, n), dtype))[0]


def assert_slopes(f, points, **options):
    """Each result of `f` against a central difference of fourth order."""
    weighted = gs.grad(lambda a, weights: f(a) @ weights, recheck="never", **options)
    for a in points:
        direction = normal(a.shape, complex if np.iscomplexobj(a) else float)
        rise = lambda h: f(a + h * direction) - f(a - h * direction)
        expected = (8 * rise(2e-4) - rise(4e-4)) / 24e-4
        found = [np.vdot(weighted(a, unit), direction).real for unit in np.eye(len(expected))]
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("dtype", [float, complex])
def test_functions_of_eigenvalues_as_gaps_close(dtype):
    q = unitary(5, dtype)
    points = [(q * [1, 1 + gap, 3, 3 + gap, 5]) @ H(q) for gap in GAPS]
    assert_slopes(total(eigen_forms), [*points, np.diag(np.array([1, 1, 3, 3, 5], dtype))])


@pytest.mark.parametrize(("shape", "dtype"), [((4, 5), float), ((5, 4), complex)])
def test_functions_of_singular_values_as_gaps_close(shape, dtype):
    u, v = (unitary(n, dtype)[:, :4] for n in shape)
    points = [(u * [3 + gap, 3, 1 + gap, 1]) @ H(v) for gap in GAPS]
    assert_slopes(
        total(singular_forms), [*points, np.eye(*shape, dtype=dtype) * [3, 3, 1, 1, 0][: shape[1]]]
    )


@pytest.mark.native
def test_matrices_of_low_rank_natively():
    def forms(a):
        u, s, vh = scipy.linalg.svd(a, full_matrices=False)
        return [(u * s) @ vh, (u[:, :2] * s[:2]) @ vh[:2], (u * (s**2 / (1 + s**2))) @ u.T]

    exact = np.eye(5, 4) * [2, 2, 0, 0]
    points = [exact, unitary(5, float) @ exact @ unitary(4, float)]
    assert_slopes(total(forms), points, backend="native")


def test_the_best_rotation():
    def rotation(a):
        u, _, vh = nl.svd(a)
        flip = np.eye(3)
        flip[2, 2] = nl.det(u @ vh)
        return [u @ np.diag([1.0, 1.0, np.sign(nl.det(u) * nl.det(vh))]) @ vh, u @ flip @ vh]

    assert_slopes(
        total(rotation), [np.eye(3), np.diag([2.0, 2.0, 1e-3]), np.diag([2.0, 2.0, -1.0])]
    )


def test_stacks_and_named_sizes():
    def projected(a):
        v = nl.eigh(a)[1]
        u, s, vh = nl.svd(a)
        return [v[..., :2] @ v[..., :2].mT, (u * np.sqrt(s)[..., None, :]) @ vh]

    stack = np.array([np.diag([1.0, 1, 3, 3]), np.diag([2.0, 2, 5, 6])])
    assert_slopes(total(projected), [stack])
    loss = lambda a: np.sum(np.sin(sum(projected(a)) + np.arange(4)))
    batched = gs.vmap(gs.grad(loss, recheck="never"), recheck="never")(stack)
    np.testing.assert_allclose(batched, gs.grad(loss, dynamic={"a": 0})(stack), atol=1e-12)


def test_a_projector_that_splits_a_tie_has_no_finite_gradient():
    def split(a):
        v = nl.eigh(a)[1][:, :2]
        return np.sum(B[:3, :3] * (v @ v.T))

    q, gradient = unitary(3, float), gs.grad(split, recheck="never")
    with np.errstate(all="ignore"):
        assert not np.isfinite(gradient(np.diag([1.0, 2, 2]))).all()
        assert not np.isfinite(gradient((q * [1, 2, 2]) @ q.T)).all()


def test_eigenvalues_in_disguise_are_not_taken_for_constant_weights():
    def rebuilt(a):
        w, v = nl.eigh(a)
        return ((v * np.interp(w, [0, 10], [0, 10])) @ v.T)[1, 0]

    with np.errstate(all="ignore"):
        found = gs.grad(rebuilt, recheck="never")(np.eye(2))[1, 0]
    assert found == 1 or not np.isfinite(found)


def test_values_stay_as_written_and_second_derivatives_agree():
    def residual(a):
        return np.sum((a @ nl.svd(a)[2][2:].T) ** 2)

    flat = RNG.normal(size=(5, 2)) @ RNG.normal(size=(2, 4))
    assert 0 <= gs.value_and_grad(residual, recheck="never")(flat)[0] < 1e-28
    gs.check_grads(lambda a: np.sum(np.sin(singular_forms(a)[2])), (B[:, :4],), order=2)


def test_a_tall_basis_is_not_squared():
    def fitted(a, y):
        u = nl.svd(a, full_matrices=False)[0]
        return np.sum((u.T @ y) ** 2)

    a, y = RNG.normal(size=(200_000, 2)), RNG.normal(size=200_000)
    x = nl.lstsq(a, y)[0]
    np.testing.assert_allclose(gs.grad(fitted)(a, y), 2 * np.outer(y - a @ x, x), atol=1e-12)


def test_a_recognised_form_never_reaches_the_recheck(monkeypatch):
    monkeypatch.delattr(Rechecker, "_rechecked")

    def projected(a):
        v = nl.eigh(a)[1][:, :2]
        return (v @ v.T)[2, 0]

    assert gs.grad(projected)(np.diag([1.0, 1.0, 3.0]))[2, 0] == -0.5
