"""Compressing a sparse Jacobian: lines that share no entry share a colour, and so one pass."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

UNUSED = -1


class Colouring(NamedTuple):
    """The colour of each row, for reverse mode, and of each column, for forward mode.

    An entry is read from reverse mode if its row has a colour, and else from forward mode.
    """

    rows: np.ndarray
    columns: np.ndarray


def _greedy(pattern: csr_array) -> np.ndarray:
    """The lowest colour for each row of a CSR array that no earlier row in its columns has."""
    taken = [0] * pattern.shape[1]  # for each column, a bit for each colour in it
    indices = pattern.indices.tolist()
    colours = []
    for start, end in itertools.pairwise(pattern.indptr.tolist()):
        columns = indices[start:end]
        seen = 0
        for column in columns:
            seen |= taken[column]
        lowest = ~seen & (seen + 1)
        for column in columns:
            taken[column] |= lowest
        colours.append(lowest.bit_length() - 1 if columns else UNUSED)
    return np.array(colours, np.int64)


def colour(pattern: csr_array, *, forward: bool = True, reverse: bool = True) -> Colouring:
    """A colouring of a CSR pattern in few colours, for the modes that are allowed.

    A full row needs a colour for each column, and a full column one for each row. Where there are
    both, reverse mode takes the fullest rows and forward mode the rest.
    """
    lengths = np.diff(pattern.indptr)
    fullest = np.argsort(-lengths, kind="stable")
    split_costs = np.arange(len(lengths) + 1) + np.pad(lengths[fullest], (0, 1))
    count = int(np.argmin(split_costs)) if reverse else 0
    rows, columns = (np.full(size, UNUSED) for size in pattern.shape)
    reverse_cost = np.bincount(pattern.indices).max(initial=0)
    if reverse and (not forward or reverse_cost <= split_costs[count]):
        return Colouring(_greedy(pattern), columns)
    rows[fullest[:count]] = _greedy(pattern[fullest[:count]])
    return Colouring(rows, _greedy(pattern[np.sort(fullest[count:])].T.tocsr()))
