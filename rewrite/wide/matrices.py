"""Wide forms of factorisations and solves, one matrix of a stack at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradsmith.rewrite.wide.arrays import Step
from gradsmith.rewrite.wide.numbers import FAILURES, Wide
from gradsmith.rewrite.wide.values import Places, Plan, Planner
from gradsmith.symbolic.ir.node import Node

_SINGLE_CLUSTER = 1e-5  # float32 spectra are closer than the root of its rounding too often


def _array(matrix: Any) -> np.ndarray:
    return np.array(matrix.tolist(), object)


def _inverse(mp: Any, a: np.ndarray) -> np.ndarray:
    return _array(mp.inverse(mp.matrix(a.tolist())))


def _det(mp: Any, a: np.ndarray) -> Wide:
    return mp.det(mp.matrix(a.tolist())) if a.size else mp.one


def _hermitian(mp: Any, a: np.ndarray, lower: bool) -> Any:
    half = np.tril(a, -1) if lower else np.triu(a, 1)
    return mp.matrix((half + half.T.conj() + np.diag([mp.re(x) for x in a.diagonal()])).tolist())


def _turns(mp: Any, vectors: np.ndarray, floats: np.ndarray, row: int | np.ndarray) -> np.ndarray:
    """For each column, the phase that makes its `row` real and has LAPACK's sign."""
    chosen = vectors[row, np.arange(vectors.shape[1])]
    turns = np.array([mp.conj(mp.sign(x)) or 1 for x in chosen], object)
    overlaps = (vectors * turns * floats.conj().astype(object)).sum(0)
    return turns * [-1 if mp.re(x) < 0 else 1 for x in overlaps]


def _eigh(mp: Any, floats: Any, a: np.ndarray, *, lower: bool, driver: str) -> Sequence[Any]:
    w, v = map(_array, mp.eigh(_hermitian(mp, a, lower)))
    return w, v * _turns(mp, v, floats[1], 0 if lower else -1)


def _eig(mp: Any, floats: Any, a: np.ndarray, *metric: np.ndarray, library: str) -> Sequence[Any]:
    """The pairs in the order of the floats, with their length and phase."""
    a = _inverse(mp, metric[0]) @ a if metric else a
    values, vectors = mp.eig(mp.matrix(a.tolist()))
    order: list[int] = []
    for plain in floats[0].tolist():
        order.append(min((abs(x - plain), i) for i, x in enumerate(values) if i not in order)[1])
    w, v = np.array(values, object)[order], _array(vectors)[:, order]
    v = v / [mp.norm(column.tolist()) for column in v.T]
    v = v * _turns(mp, v, floats[1], abs(v).argmax(0))
    # mpmath iterates on complex numbers, which leaves a real pair with imaginary rounding errors.
    noise = mp.ldexp(1, -mp.prec // 2)
    is_real = np.array([abs(mp.im(x)) <= noise * abs(w).max() for x in w])
    is_real &= not any(map(mp.im, a.flat))
    return [np.where(is_real, np.frompyfunc(mp.re, 1, 1)(x), x) for x in (w, v)]


def _eigenpair_solve(mp: Any, _: Any, *operands: np.ndarray, transposed: bool) -> Sequence[Any]:
    a, b, w, v, sides = operands
    found = np.zeros(sides.shape, object)
    for j in np.flatnonzero((sides != 0).any(0)):
        border = v[:, j, None]
        matrix = np.block([[a - b * w[j], -b @ border], [border.conj().T, np.zeros((1, 1))]])
        found[:, j] = _inverse(mp, matrix.T if transposed else matrix) @ sides[:, j]
    return [found]


def _any_svd(mp: Any, a: np.ndarray) -> Sequence[np.ndarray]:
    if a.shape[0] < a.shape[1]:
        v, s, uh = _any_svd(mp, a.T)
        return uh.T, s, v.T
    return [*map(_array, mp.svd(mp.matrix(a.tolist())))]


def _svd(mp: Any, floats: Any, a: np.ndarray) -> Sequence[Any]:
    u, s, vh = _any_svd(mp, a)
    turns = _turns(mp, vh.T, floats[2].T, 0)
    return u / turns, s, vh * turns[:, None]


def _triangular(
    mp: Any, _: Any, a: np.ndarray, b: np.ndarray, *, lower: bool, transposed: bool, unit: bool
) -> Sequence[Any]:
    a = np.tril(a, -unit) if lower else np.triu(a, unit)
    a = a + unit * np.eye(len(a), dtype=int)
    return [_inverse(mp, a.T if transposed else a) @ b]


def _slogdet(mp: Any, _: Any, a: np.ndarray) -> Sequence[Any]:
    det = _det(mp, a)
    return mp.sign(det), mp.log(abs(det))


def _cofactor(mp: Any, _: Any, a: np.ndarray, *directions: np.ndarray) -> Sequence[Any]:
    """A determinant is linear in each row, so each direction replaces one row in turn."""
    n, result = len(a), np.zeros(a.shape, object)
    for i, *rows in itertools.permutations(range(n), 1 + len(directions)):
        changed = a.copy()
        for row, direction in zip(rows, directions, strict=True):
            changed[row] = direction[row]
        for j in range(n):
            result[i, j] += (-1) ** (i + j) * _det(mp, np.delete(np.delete(changed, i, 0), j, 1))
    return [result]


def _expm(mp: Any, _: Any, a: np.ndarray, *directions: np.ndarray) -> Sequence[Any]:
    n = len(a)
    for direction in directions:
        a = np.block([[a, np.kron(np.eye(len(a) // n, dtype=int), direction)], [0 * a, a]])
    return [_array(mp.expm(mp.matrix(a.tolist())))[:n, -n:]]


def _cholesky(mp: Any, _: Any, a: np.ndarray) -> Sequence[Any]:
    return [_array(mp.cholesky(_hermitian(mp, a, lower=True)))]


def _qr(mp: Any, floats: Any, a: np.ndarray) -> Sequence[Any]:
    r = _cholesky(mp, None, a.T.conj() @ a)[0].T.conj()
    r = r * np.where(floats[1].diagonal().real < 0, -1, 1)[:, None]
    return a @ _inverse(mp, r), r


def _pinv(mp: Any, _: Any, a: np.ndarray, cutoff: Wide) -> Sequence[Any]:
    u, s, vh = _any_svd(mp, a)
    inverses = [1 / x if x > cutoff * s[0, 0] else 0 for x in s.flat]
    return [(vh.T.conj() * inverses) @ u.T.conj()]


# Each takes the context, the float results and the operands. The numbers are its work, in n³.
_FORMS: dict[str, tuple[Callable[..., Sequence[Any]], int]] = {
    "eigh": (_eigh, 150),
    "svd": (_svd, 200),
    "eig": (_eig, 600),
    "eigenpair_solve": (_eigenpair_solve, 30),
    "solve": (lambda mp, _, a, b, transposed: [_inverse(mp, a.T if transposed else a) @ b], 8),
    "inv": (lambda mp, _, a, checked: [_inverse(mp, a)], 8),
    "solve_triangular": (_triangular, 8),
    "det": (lambda mp, _, a: [_det(mp, a)], 3),
    "slogdet": (_slogdet, 3),
    "cofactor": (_cofactor, 3),
    "cholesky": (_cholesky, 2),
    "qr": (_qr, 12),
    "pinv": (_pinv, 200),
    "expm": (_expm, 200),
}


def has_matrix_form(node: Node) -> bool:
    return node.op.built_in and node.op.name in _FORMS


def matrix_planners(step: Step, floats: Sequence[np.ndarray]) -> list[Planner]:
    """A planner for each result of an op that `has_matrix_form`, given their floats."""
    (function, work), mp = _FORMS[step.node.op.name], step.mp
    *batch, rows, columns = step.operands[0].floats.shape
    count, extra = math.prod(batch), len(step.operands) - 1
    work *= max(rows, columns) ** 3
    work *= {_cofactor: rows ** (2 + extra), _expm: 8**extra}.get(function, 1)
    work *= rows if function is _eigenpair_solve else 1
    done: dict[int, list[list[Wide]]] = {}

    def solved(number: int, parts: Sequence[list[Wide]], position: int) -> list[list[Wide]]:
        plain = [x.reshape(count, *x.shape[len(batch) :])[number] for x in floats]
        operands = [
            np.array(part, object).reshape(-1, *x.floats.shape[len(batch) :])[position]
            for x, part in zip(step.operands, parts, strict=True)
        ]
        try:
            if all(mp.isfinite(x) for operand in operands for x in operand.flat):
                found = function(mp, plain, *operands, **step.attrs)
                return [[*map(mp.convert, np.asarray(x, object).flat)] for x in found]
        except (*FAILURES, RuntimeError):  # singular, or no convergence
            pass
        return [[mp.nan] * x.size for x in plain]

    def planner(item: int) -> Planner:
        def plan(places: Places) -> Plan:
            size = floats[item].size // count
            numbers = np.unique(places // size)
            new = [i for i in numbers.tolist() if i not in done]
            needs = [(x, x.places().reshape(count, -1)[new]) for x in step.operands]

            def compute(*parts: list[Wide]) -> list[Wide]:
                for position, i in enumerate(new):
                    done[i] = done.get(i) or solved(i, parts, position)
                return [x for i in numbers.tolist() for x in done[i][item]]

            given = (numbers[:, None] * size + np.arange(size)).ravel()
            return Plan(needs, compute, work * len(new), given)

        return plan

    return [planner(item) for item in range(len(floats))]


def spectrum_item(node: Node) -> int | None:
    """Which result of `node` holds eigenvalues or singular values, if it gives vectors too."""
    return {"eigh": 0, "eig": 0, "svd": 1}.get(node.op.name) if node.op.built_in else None


def clusters(values: Any) -> Any:
    """For each value of spectra but the first, whether it meets an earlier one.

    They are arrays or tensors, and real ones are sorted.
    """
    largest = np.max(abs(values), axis=-1, keepdims=True, initial=0)
    share = math.sqrt(np.finfo(values.dtype).eps) if values.dtype.itemsize > 4 else _SINGLE_CLUSTER
    if values.dtype.kind == "c":
        gaps = abs(values[..., 1:, None] - values[..., None, :-1])
        return np.any(np.tril(gaps <= share * largest[..., None]), axis=-1)
    return abs(values[..., 1:] - values[..., :-1]) <= share * largest
