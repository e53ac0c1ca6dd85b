"""A solver's message, which is one of a few texts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradsmith.solvers.results import TEXT, RunTimeText
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor


def chosen_text(number: Tensor, texts: Sequence[str], status: Tensor) -> RunTimeText:
    table = np.array([text.encode() for text in texts], f"S{TEXT.size}")
    return RunTimeText(as_tensor(table.view(np.uint8).reshape(-1, TEXT.size))[number], status)
