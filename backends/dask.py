"""Running a function on each row chunk of Dask arrays, and adding up the results in a tree."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import dask
import dask.array
import numpy as np
import scipy.sparse

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.trees import Structure, flatten_tree

_FAN_IN = 8


class _Flat:
    """A flattened tree. Dask does not look inside it, and so sends it to each worker once."""

    def __init__(self, leaves: Sequence[Any], structure: Structure) -> None:
        self.leaves = leaves
        self.structure = structure


def is_chunked(value: object) -> bool:
    return isinstance(value, dask.array.Array)


def reduce_over_rows(
    function: Function, args: Sequence[object], kwargs: Mapping[str, object], *, mean: bool
) -> object:
    """The sum over the chunks of `function(*args, **kwargs)`, or its mean weighted by rows."""
    leaves, structure = flatten_tree((tuple(args), dict(kwargs)))
    places = [i for i, leaf in enumerate(leaves) if is_chunked(leaf)]
    arrays = _aligned([leaves[i] for i in places])
    rows = arrays[0].chunks[0]
    shared = _Flat([function, *[None if is_chunked(x) else x for x in leaves]], structure)
    call = dask.delayed(shared, traverse=False)
    blocks = zip(*[array.to_delayed().ravel() for array in arrays], strict=True)
    parts = [
        dask.delayed(_run_chunk)(call, places, count / sum(rows) if mean else None, *chunks)
        for count, chunks in zip(rows, blocks, strict=True)
        if count
    ]
    if not parts:
        raise ShapeError("the Dask arrays have no rows")
    while len(parts) > 1:
        parts = [dask.delayed(_add)(*parts[i : i + _FAN_IN]) for i in range(0, len(parts), _FAN_IN)]
    total = parts[0].compute()
    return total.structure.build(total.leaves)


def _aligned(arrays: Sequence[dask.array.Array]) -> list[dask.array.Array]:
    """The arrays with the same row chunks, and whole along every other axis."""
    arrays = [x.copy().compute_chunk_sizes() if np.isnan(x.shape).any() else x for x in arrays]
    if not all(x.ndim and x.shape[0] == arrays[0].shape[0] for x in arrays):
        shapes = ", ".join(str(x.shape) for x in arrays)
        raise ShapeError(f"the Dask arrays must have the same number of rows, not shapes {shapes}")
    # The widest array is the one whose chunks were sized to fit in memory.
    rows = max(arrays, key=lambda x: x.nbytes).chunks[0]
    return [x.rechunk((rows, *[-1] * (x.ndim - 1))) for x in arrays]


def _is_number(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray | np.generic | scipy.sparse.sparray)


def _run_chunk(
    call: _Flat, places: Sequence[int], weight: float | None, *chunks: np.ndarray
) -> _Flat:
    function, *leaves = call.leaves
    for place, chunk in zip(places, chunks, strict=True):
        leaves[place] = chunk
    # Read-only, since other tasks share these arrays, and a retry needs them unchanged.
    args, kwargs = call.structure.build(map(_read_only, leaves))
    leaves, structure = flatten_tree(function(*args, **kwargs))
    for leaf in leaves:
        if not _is_number(leaf) and not isinstance(leaf, str | bool | None):
            raise TypeError(f"data_parallel cannot add up results of type {type(leaf).__name__}")
    factor = 1 if weight is None else weight  # also turns booleans into counts
    return _Flat([x * factor if _is_number(x) else x for x in leaves], structure)


def _read_only(leaf: Any) -> object:
    if isinstance(leaf, np.ndarray):
        leaf = leaf.view()
        leaf.flags.writeable = False
    return leaf


def _add(*parts: _Flat) -> _Flat:
    total = []
    for first, *rest in zip(*[part.leaves for part in parts], strict=True):
        if any(np.shape(other) != np.shape(first) for other in rest):
            raise ShapeError(
                "a result's shape depends on the chunk; data_parallel needs sums or means over rows"
            )
        total.append(sum(rest, first) if _is_number(first) else first)
    return _Flat(total, parts[0].structure)
