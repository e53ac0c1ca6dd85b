"""Functions of a vector of 12 numbers that go through `scipy.sparse`, as its users write them."""

import numpy as np
import scipy
from scipy import sparse
from scipy.sparse import linalg

ROWS = np.array([0, 1, 2, 3, 0, 1, 2, 3, 0, 2, 2, 3])
COLUMNS = np.array([0, 1, 2, 3, 1, 2, 3, 0, 1, 0, 2, 1])
DOMINANT = np.repeat([5.0, 0.0, 0.0], 4)
PATTERN = sparse.csr_array((1.0 + np.arange(12), (ROWS, COLUMNS)))
BY_COLUMNS = sparse.csc_matrix(PATTERN + 30 * sparse.eye_array(4))
UNSORTED = sparse.coo_array((1.0 + np.arange(12), (ROWS, COLUMNS)))
HAS_VECTORS = np.lib.NumpyVersion(scipy.__version__) >= "1.15.0"
FACTORS = linalg.splu(BY_COLUMNS[::-1].tocsc())


def matrix(x, kind="csr_array"):
    return getattr(sparse, kind)((x + DOMINANT, (ROWS, COLUMNS)), shape=(4, 4))


def flat(*results):
    """All their numbers, and their shapes and classes."""
    parts = []
    for result in results:
        if sparse.issparse(result):
            parts.append([sum(map(ord, type(result).__name__))])
            result = result.toarray()
        parts += [[isinstance(result, np.matrix)], np.shape(result), np.ravel(result)]
    return np.concatenate([np.asarray(part) * 1.0 for part in parts])


def constructors(x):
    indices, indptr = np.array([2, 0, 1, 1]), np.array([0, 2, 2, 4])
    return flat(
        sparse.coo_matrix((x, (ROWS, COLUMNS))),
        sparse.csc_array(([x[0], 2.0, x[1]], ([0, 1, 0], [2, 1, 2])), (2, 5)),
        sparse.csr_matrix((x[:4], indices, indptr)),
        sparse.csc_array((x[:4], indices, indptr), shape=(4, 3)),
        sparse.csr_array(x.reshape(3, 4)),
        sparse.coo_matrix(x),
        sparse.csc_matrix(matrix(x)),
        sparse.lil_array(matrix(x)),
        sparse.dia_array((x.reshape(3, 4), [-1, 0, 2]), shape=(4, 5)),
    )


def diagonals(x):
    return flat(
        sparse.diags(x),
        sparse.diags([x[:3], x[3:7], x[7:10]], [-1, 0, 1], format="csc"),
        sparse.diags([x[0], -2.0, x[1]], [-1, 0, 2], shape=(3, 5)),
        sparse.diags_array(x[:2], offsets=-2),
        sparse.diags_array(x.reshape(3, 4), offsets=[0, 1, -1], shape=(4, 4), format="lil"),
        sparse.spdiags(x.reshape(3, 4), [0, -1, 2], 4, 4),
        sparse.eye(3, 4, k=1) * x[0],
        x[1] * sparse.identity(2, format="csr"),
    )


def blocks(x):
    a, b = matrix(x), sparse.csr_matrix(x[:6].reshape(2, 3))
    return flat(
        sparse.kron(b, a, format="csr"),
        sparse.kron(sparse.eye(2), b, "csc"),
        sparse.kronsum(a, b @ b.T),
        sparse.bmat([[b, None], [np.ones((4, 3)), BY_COLUMNS]]),
        sparse.block_array([[a, a.T], [None, PATTERN]], format="csc"),
        sparse.block_diag([b, np.outer(x[:2], x[2:4]), b.T]),
        sparse.hstack([a, a]),
        sparse.vstack((b, b * 2, x[None, :3]), format="csr"),
        sparse.tril(a, -1),
        sparse.triu(b, format="csr"),
    )


def arithmetic(x):
    a, m, dense = matrix(x), matrix(x**2, "csc_matrix"), np.outer(x[:4], x[4:8])
    return flat(
        2 * a - a.T / x[0] + PATTERN,
        BY_COLUMNS - m,
        sum([a, a, -a.T]),
        a + dense,
        dense - m,
        a * dense,
        a * x[:4],
        a / (2 + x[:4, None]),
        a * a.T,
        m.multiply(PATTERN),
        PATTERN.multiply(dense),
        a**2,
        abs(-m).sqrt(),
        m.power(x[0]),
    )


def products(x):
    a, m, dense = matrix(x), matrix(x**2, "coo_matrix"), x.reshape(4, 3)
    return flat(
        a @ x[:4],
        x[:4] @ a,
        m * dense,
        dense.T * m,
        a.dot(dense),
        a.T @ a @ PATTERN,
        BY_COLUMNS * m,
        BY_COLUMNS.dot(m),
        m**2,
        (a @ a + a) @ x[4:8],
    )


def reductions(x):
    a, m = matrix(x)[:3], matrix(x, "coo_matrix")
    degrees = np.asarray(m.sum(axis=1)).ravel()
    return flat(
        np.sum(np.abs(a)),
        a.sum(0),
        a.mean(axis=-1),
        m.sum(0),
        m.sum(1).A1,
        1 / np.sqrt(m.sum(1)),
        m.sum(1).T * m.todense(),
        sparse.diags(degrees) - m,
        a.diagonal(),
        a.diagonal(2),
        m.diagonal(-1),
        m.trace(),
        a.reshape((2, 6)),
        linalg.norm(m),
        linalg.norm(m, 1),
    )


def stored_arrays(x):
    coo, a = matrix(x, "coo_array"), matrix(x)
    c, banded = a.tocsc(), sparse.diags(x[:4] * [1, 0, 1, 1]).tocsr()
    return flat(
        *(coo.data, coo.row, coo.col, coo.nnz),
        *(a.data, a.indices, a.indptr, a.nnz),
        *(c.data, c.indices, c.indptr, c.tocoo().data, c.T.data),
        *(banded.data, banded.indices, banded.indptr),
        *sparse.find(a),
        *a.nonzero(),
        sparse.coo_array((UNSORTED.data * x, (UNSORTED.row, UNSORTED.col))),
    )


def subscripts(x):
    a, m, some = matrix(x), matrix(x, "csc_matrix"), np.array([3, 0, 3])
    return flat(
        a[0, 1],
        m[-1, 2],
        a[1:],
        m[::-2, 1:-1],
        m[2],
        m[:, 1],
        a[some][:, [0, -1]],
        a[np.ix_(some, some)],
        m[some[:, None], some],
        a[some, some],
        m[some, [1, 1, 0]],
        a[x[:4] > 0.5],
        m[1, some],
        a[np.argsort(x[:4])],
        PATTERN[:, np.argmax(x[:4])].toarray() if HAS_VECTORS else BY_COLUMNS[np.argmax(x[:4])],
    )


def assembly(x):
    k, d = sparse.lil_matrix((7, 7)), sparse.dok_array((3, 3))
    for e in range(6):
        k[e, e] += x[e]
        k[e + 1, e + 1] += x[e]
        k[e, e + 1] = k[e + 1, e] = -x[e]
    k[0, :] = 0
    k[0, 0] = 1
    k[np.ix_([2, 4], [2, 4])] += np.outer(x[6:8], x[8:10])
    d[0, 1], d[-1, -1] = x[0], 2.0
    return flat(k.tocsr(), d.tocsc(), linalg.spsolve(k.tocsr(), x[:7]))


def writes(x):
    a, b, c, d = matrix(x).tolil(), PATTERN.copy(), matrix(x), sparse.eye(4, format="lil")
    a[[0, 3], :] = 0
    a[[0, 3, 0], [0, 3, 0]] = x[:3]
    a[:, 1] = x[4:8]
    a[:2, 2:] = matrix(x)[:2, :2]
    b.data = x[: b.nnz] ** 2
    b.data[0] = 7
    same = c
    c.data *= 2
    c *= x[0]
    c.setdiag(x[:2])
    d.setdiag(x[0], 1)
    e = total = sparse.lil_array((4, 4))
    total += c
    total -= PATTERN
    return flat(a, b, same, d, e)


def direct_solves(x):
    a, sides = matrix(x, "csc_array"), x.reshape(4, 3)
    lu = linalg.splu(a, permc_spec="NATURAL", options={"SymmetricMode": True})
    return flat(
        linalg.spsolve(a, x[:4]),
        linalg.spsolve(matrix(x) @ a, sides),
        linalg.spsolve(a, sides[:, :1]),
        linalg.spsolve(BY_COLUMNS, x[:4]),
        lu.solve(sides),
        lu.solve(x[:4], "T"),
        linalg.factorized(a)(np.ones(4)),
        FACTORS.solve(x[:4]),
        FACTORS.solve(sides, trans="T"),
        linalg.spsolve_triangular(sparse.tril(a, format="csr"), x[:4]),
        linalg.spsolve_triangular(sparse.triu(a, format="csr"), sides, False, unit_diagonal=True),
    )


def complex_entries(x):
    a = matrix(x, "csc_array") + 1j * sparse.diags_array(x[:3], offsets=1)
    b = x[:4] - 2j * x[4:8]
    lu = linalg.splu(a)
    found = flat(linalg.spsolve(a, b), lu.solve(b, "H"), lu.solve(b, "T"), a.conj().T @ b, a.imag)
    return np.concatenate([found.real, found.imag])


def time_steps(x):
    step = linalg.factorized((sparse.eye_array(4) + 0.01 * matrix(x)).tocsc())
    u = x[:4]
    for _ in range(60):
        if u[0] > 0.1:
            u = step(u)
        u = u + 0.01 * np.sin(u)
    return u


def newton_steps(x):
    a, u = matrix(x), np.zeros(4)
    for _ in range(40):
        slopes = a + sparse.diags_array(3 * u**2)
        u = u - 0.1 * linalg.spsolve(slopes, a @ u + u**3 - x[:4])
    return u


def chosen_matrix(x):
    a = matrix(x) if x[0] > x[1] else matrix(x**2)
    for i in range(40):
        a = a * (1 + 0.001 * x[i % 3])
    return a @ x[:4]


def laplacian(x):
    """Symmetric and positive definite."""
    return sparse.diags([-x[1:], 2 + x + x**2, -x[1:]], [-1, 0, 1], format="csr")


def conjugate_gradients(x):
    a = laplacian(x)
    u, info = linalg.cg(a, x, rtol=1e-12, M=sparse.diags(1 / a.diagonal()))
    if info != 0:
        raise RuntimeError("no convergence")
    ilu = linalg.spilu((a + sparse.eye(12, k=2)).tocsc(), drop_tol=0.3)
    inverse = linalg.LinearOperator(a.shape, ilu.solve)
    v, _ = linalg.gmres(a + sparse.eye(12, k=2), u, x, rtol=0, atol=1e-12, restart=5, M=inverse)
    return v


def other_iterations(x):
    a, b = laplacian(x), x[::-1]
    skewed = a + sparse.diags(x[3:], 3) / 2
    return flat(
        *linalg.minres(a, b, rtol=1e-13, shift=x[0] / 9),
        linalg.bicgstab(skewed.toarray(), b[:, None], rtol=1e-12)[0],
        linalg.bicg(skewed, b, rtol=1e-12, M=np.diag(x))[0],
        linalg.qmr(skewed, b, rtol=1e-12)[0],
        linalg.cgs(skewed, b, rtol=1e-12)[0],
        linalg.lgmres(skewed, b, rtol=1e-12, inner_m=8)[0],
        linalg.gcrotmk(skewed, b, rtol=1e-12)[0],
        linalg.tfqmr(skewed, b, rtol=1e-12)[0],
        abs(linalg.gmres(a + 1j * skewed.T, b, rtol=1e-12)[0]),
    )


class Convolution(linalg.LinearOperator):
    def __init__(self, weights):
        super().__init__(float, (12, 12))
        self.weights = weights

    def _matvec(self, u):
        return 4 * u + np.convolve(u, self.weights, "same")


def matrix_free(x):
    def stencil(u):
        return (3 + x) * u - x[0] * (np.roll(u, 1) + np.roll(u, -1))

    a = linalg.LinearOperator((12, 12), matvec=stencil, rmatvec=stencil, dtype=float)
    both = 2 * a.T @ a + linalg.aslinearoperator(laplacian(x))
    return flat(
        linalg.cg(a, np.ones(12), rtol=1e-12)[0],
        linalg.cg(both, a @ x, rtol=1e-12)[0],
        Convolution(x[:3]) @ x,
        Convolution(x[:3]).matvec(np.ones(12)),
        linalg.gmres(Convolution(x[:3]), x, rtol=1e-12)[0],
    )


def vibrations(x):
    k, m = laplacian(x), sparse.diags(1 + x[::-1])
    w, v = linalg.eigsh(k, 3, m, sigma=0)
    return flat(w, v**2, v[0] * v[1], linalg.eigsh(k, k=2, which="SA")[1] ** 2)


def spectra(x):
    k = laplacian(x) - 3.5 * sparse.eye(12)
    twisted = k + 1j * sparse.diags([x[2:], -x[2:]], [2, -2])
    w, v = linalg.eigsh(twisted, 2, which="LA")
    values = [
        linalg.eigsh(k, 3, which=which, return_eigenvectors=False)
        for which in ("LM", "SM", "LA", "SA", "BE")
    ]
    near = linalg.eigsh(k.toarray(), 3, sigma=x[0], return_eigenvectors=False)
    return flat(*values, near, np.sort(w), abs(v).sum(1))


OBJECTIVES = [
    constructors, diagonals, blocks, arithmetic, products, reductions, stored_arrays, subscripts,
    assembly, writes, direct_solves, complex_entries, time_steps, newton_steps, chosen_matrix,
    conjugate_gradients, other_iterations, matrix_free, vibrations, spectra,
]  # fmt: skip
