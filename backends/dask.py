"""Running a function on each row chunk of Dask arrays, and adding up the results in a tree."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dask
import dask.array
import numpy as np
import scipy.sparse

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.trees import Structure, flatten_tree

_FAN_IN = 8


class _Call:
    """All of a call but its chunks. As one opaque task, Dask sends it to each worker once."""

    def __init__(self, function: Any, structure: Structure, leaves: Sequence[Any]) -> None:
        self.function = function
        self.structure = structure
        self.leaves = leaves


def is_chunked(value: Any) -> bool:
    return isinstance(value, dask.array.Array)


def reduce_over_rows(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, mean: bool
) -> Any:
    """The sum over the chunks of `function(*args, **kwargs)`, or its mean weighted by rows."""
    leaves, structure = flatten_tree((tuple(args), dict(kwargs)))
    places = [i for i, leaf in enumerate(leaves) if is_chunked(leaf)]
    arrays = _aligned([leaves[i] for i in places])
    rows = arrays[0].chunks[0]
    shared = _Call(function, structure, [None if is_chunked(x) else x for x in leaves])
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


def _aligned(arrays: Sequence[Any]) -> list[Any]:
    """The arrays with the same row chunks, and whole along every other axis."""
    arrays = [x.copy().compute_chunk_sizes() if np.isnan(x.shape).any() else x for x in arrays]
    if not all(x.ndim and x.shape[0] == arrays[0].shape[0] for x in arrays):
        shapes = ", ".join(str(x.shape) for x in arrays)
        raise ShapeError(f"the Dask arrays must have the same number of rows, not shapes {shapes}")
    # The widest array is the one whose chunks were sized to fit in memory.
    rows = max(arrays, key=lambda x: x.nbytes).chunks[0]
    return [x.rechunk((rows, *[-1] * (x.ndim - 1))) for x in arrays]


class _Part:
    def __init__(self, leaves: Sequence[Any], structure: Structure) -> None:
        self.leaves = leaves
        self.structure = structure


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic | scipy.sparse.sparray)


def _run_chunk(call: _Call, places: Sequence[int], weight: float | None, *chunks: Any) -> _Part:
    # Read-only, since other tasks share these arrays, and a retry needs them unchanged.
    given = {**dict(enumerate(call.leaves)), **dict(zip(places, chunks, strict=True))}
    args, kwargs = call.structure.build(map(_read_only, given.values()))
    leaves, structure = flatten_tree(call.function(*args, **kwargs))
    for leaf in leaves:
        if not _is_number(leaf) and not isinstance(leaf, str | bool | None):
            raise TypeError(f"data_parallel cannot add up results of type {type(leaf).__name__}")
    factor = 1 if weight is None else weight  # also turns booleans into counts
    return _Part([x * factor if _is_number(x) else x for x in leaves], structure)


def _read_only(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        leaf = leaf.view()
        leaf.flags.writeable = False
    return leaf


def _add(*parts: _Part) -> _Part:
    total = []
    for first, *rest in zip(*[part.leaves for part in parts], strict=True):
        if any(np.shape(other) != np.shape(first) for other in rest):
            raise ShapeError(
                "a result's shape depends on the chunk; data_parallel needs sums or means over rows"
            )
        total.append(sum(rest, first) if _is_number(first) else first)
    return _Part(total, parts[0].structure)
