"""The sizes that passes and back ends assume where a choice must be made before they are known."""

from __future__ import annotations

import math
from collections.abc import Iterable

from gradsmith.symbolic.ir.dims import Dim, definers_in

# Of an axis with a named size. It steers speed alone.
ASSUMED_LENGTH = 1000


def assumed_length(dim: Dim) -> int:
    """A length computed at run time is mostly that of a part, so it must rank below a whole."""
    if isinstance(dim, int):
        return dim
    return round(math.sqrt(ASSUMED_LENGTH)) if definers_in(dim) else ASSUMED_LENGTH


def assumed_size(shape: Iterable[Dim]) -> int:
    return math.prod(map(assumed_length, shape))
