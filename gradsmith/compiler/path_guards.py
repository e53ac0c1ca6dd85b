"""Telling whether a call takes the path that a compilation followed."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from gradsmith.compiler.cache import Variant
from gradsmith.compiler.rechecking import unchecked
from gradsmith.symbolic.tracer.paths import PathChanged


def departure(variant: Variant, inputs: Sequence[object]) -> PathChanged | None:
    """The guard at which a call leaves the variant's path, if it does. This has no effect."""
    call = variant.program.call
    if not call.followed:
        return None
    pairs = zip(inputs, call.inputs.values(), strict=True)
    arrays = [np.asarray(value, node.type.dtype) for value, node in pairs]
    # Guards run before what follows them, so any other error is this call's own.
    with contextlib.suppress(Exception), unchecked():
        try:
            variant.code(*[array if array.ndim else array[()] for array in arrays])
        except PathChanged as changed:
            return changed
    return None
