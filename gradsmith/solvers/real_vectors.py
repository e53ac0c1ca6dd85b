"""Several arrays, real or complex, as one real vector."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, canonical
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.indexing import Span, along
from gradsmith.symbolic.ops.shape import cast_to, join, reshape_to
from gradsmith.symbolic.tracer.tensor import Tensor


def as_pairs(z: Tensor) -> Tensor:
    return np.stack([z.real, z.imag])


def from_pairs(pairs: Tensor) -> Tensor:
    return pairs[0] + 1j * pairs[1]


def _real_type(kind: TensorType) -> TensorType:
    return kind.with_shape((2, *kind.shape)) if kind.dtype.kind == "c" else kind


def real_size(kinds: Sequence[TensorType]) -> Dim:
    return canonical(sum(_real_type(kind).size for kind in kinds))


def flattened(values: Sequence[Tensor]) -> Tensor:
    parts = [as_pairs(x) if x.dtype.kind == "c" else x for x in values]
    return join([cast_to(x, np.float64).ravel() for x in parts], 0)


def unflattened(vector: Tensor, kinds: Sequence[TensorType]) -> list[Tensor]:
    found = []
    for i, kind in enumerate(kinds):
        real = _real_type(kind)
        part = reshape_to(along(vector, 0, Span(real_size(kinds[:i]), real.size)), real.shape)
        found.append(cast_to(from_pairs(part) if kind.dtype.kind == "c" else part, kind.dtype))
    return found
