"""Functions of a vector of 12 numbers that solve eigenproblems and matrix equations."""

import numpy as np
from scipy import linalg

SPIRAL = np.array([[1, -3, 0], [1, 2, 0], [0, 1, 5]])
STEPS = np.diag([1.0, 4.0, 8.0])
EYE = np.eye(3)


def parts(x):
    a = x[:9].reshape(3, 3) / 2
    return a, a + 0.3j * a.T**2, x[6:].reshape(3, 2)


def flat(*results):
    """All their numbers, and whether they are complex."""
    each = [[np.ravel(x).real, np.ravel(x).imag, [x.dtype.kind == "c"]] for x in results]
    return np.concatenate([part for three in each for part in three], dtype=float)


def spectra(x):
    a, z, _ = parts(x)
    return flat(
        *np.linalg.eig(SPIRAL + a),
        *np.linalg.eig(STEPS + a),
        np.linalg.eig(np.stack([SPIRAL + z, STEPS + z])).eigenvectors,
        np.linalg.eigvals(STEPS + a),
        *linalg.eig(STEPS + a),
        linalg.eigvals(SPIRAL + a, EYE + a.T / 4),
        abs(linalg.eig(SPIRAL + a, EYE + a.T / 4)[1]),
        linalg.eig(SPIRAL + z, right=False),
        *linalg.eig(SPIRAL + z, left=True),
        linalg.eig(STEPS + a, EYE + a.T / 4, True)[1] ** 2,
        np.roots(x[:4]),
    )


def roots_and_logarithms(x):
    a, z, _ = parts(x)
    matrices = [SPIRAL + a, SPIRAL + z, linalg.toeplitz(x[:3]) + 2 * EYE]
    return flat(*[function(m) for m in matrices for function in (linalg.sqrtm, linalg.logm)])


def linear_equations(x):
    a, z, b = parts(x)
    bands = x.reshape(3, 4) + np.array([[0], [0], [6]])
    return flat(
        linalg.solve_sylvester(SPIRAL + a, b[:2] + 1, b),
        linalg.solve_sylvester(SPIRAL + z, z[:2, :2], b + 0j),
        linalg.solve_continuous_lyapunov(a - SPIRAL, a),
        linalg.solve_continuous_lyapunov(z - SPIRAL, z.T),
        linalg.solve_discrete_lyapunov(a / 2, b @ b.T),
        linalg.solve_discrete_lyapunov(z / 2, z, method="bilinear"),
        linalg.solveh_banded(bands, x[:4]),
        linalg.solveh_banded(bands[::-1] * [[1], [1j], [1]], x[:8].reshape(4, 2), lower=True),
    )


def riccati_equations(x):
    a, z, b = parts(x)
    q, r, s = EYE + a @ a.T, np.diag(1 + x[:2]), b[::-1] / 10
    return flat(
        linalg.solve_continuous_are(a, b, q, r),
        linalg.solve_continuous_are(z, b * 1j, q, r, EYE + z / 4, s),
        linalg.solve_discrete_are(a + SPIRAL / 4, b[:, :1], q, x[0]),
        linalg.solve_discrete_are(z, b, q, r, s=s, balanced=False),
    )


OBJECTIVES = [spectra, roots_and_logarithms, linear_equations, riccati_equations]
