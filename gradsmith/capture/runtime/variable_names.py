"""Learning what the user calls each traced value."""

from __future__ import annotations

from gradsmith.symbolic.ir.notes import Rank, note_variable
from gradsmith.symbolic.tracer.tensor import Tensor


def named(names: tuple[str, ...], is_alias: bool, *values: object) -> None:
    """Note that these variables hold these values. It must not count as reading them."""
    for name, value in zip(names, values, strict=True):
        if issubclass(type(value), Tensor):  # `isinstance` could run a proxy's code
            tensor: Tensor = value  # type: ignore[assignment]
            storage = tensor._storage
            if tensor._views:
                if tensor._seen is None or tensor._seen[0] is not storage.node:
                    continue
                storage = tensor._seen[1]
            note_variable(storage.node, name, Rank.ALIAS if is_alias else Rank.ASSIGNED)
