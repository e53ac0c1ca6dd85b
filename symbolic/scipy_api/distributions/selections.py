"""SciPy's helpers that apply each of several functions to some of the elements.

Here each function gets all elements, with NaN for those that it does not serve.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops.elementwise import where
from gradsmith.symbolic.ops.shape import broadcast_shapes, broadcast_to, cast_to
from gradsmith.symbolic.scipy_api.distributions.methods import is_always
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor

Prepare = Callable[[Function], Function]


def _where_served(condition: Tensor, function: Function, operands: Sequence[Tensor]) -> Operand:
    if is_always(condition, False):
        return np.nan

    def masked(x: Tensor) -> Tensor:
        is_whole = broadcast_shapes(x._type.shape, condition._type.shape) == x._type.shape
        needs_mask = is_whole and x.dtype.kind == "f" and not is_always(condition, True)
        return where(condition, x, np.nan) if needs_mask else x

    shapes = [x._type.shape for x in operands]
    if condition._type.shape not in shapes:
        operands = np.broadcast_arrays(condition, *operands)[1:]
    return function(*map(masked, operands))


def _select(
    conditions: Sequence[Operand], functions: Sequence[Function], arrays: Any, default: Operand
) -> Tensor:
    """The last function whose condition holds."""
    operands = [as_tensor(x) for x in (arrays if isinstance(arrays, tuple | list) else [arrays])]
    masks = [cast_to(x, bool) for x in conditions]
    result = as_tensor(default)
    for mask, function in zip(masks, functions, strict=True):
        value = as_tensor(_where_served(mask, function, operands))
        if not is_always(mask, False):
            result = value if is_always(mask, True) else where(mask, value, result)
    shape = broadcast_shapes(*[x._type.shape for x in (result, *operands, *masks)])
    return broadcast_to(result, shape).copy()


def apply_where(
    traced: Prepare,
    cond: Operand,
    args: Any,
    f1: Function,
    f2: Function | None = None,
    *,
    fill_value: Operand | None = None,
    xp: object = None,
) -> Tensor:
    if f2 is None:
        return _select([cond], [traced(f1)], args, fill_value)
    holds, operands = cast_to(cond, bool), args if isinstance(args, tuple | list) else [args]
    otherwise = _where_served(~holds, traced(f2), [as_tensor(x) for x in operands])
    return _select([holds], [traced(f1)], args, otherwise)


def lazy_where(
    traced: Prepare,
    cond: Operand,
    arrays: Any,
    f: Function,
    fillvalue: Operand | None = None,
    f2: Function | None = None,
) -> Tensor:
    return apply_where(traced, cond, arrays, f, f2, fill_value=fillvalue)


def lazy_select(
    traced: Prepare,
    condlist: Sequence[Operand],
    choicelist: Sequence[Function],
    arrays: Any,
    default: Operand = 0,
) -> Tensor:
    return _select(condlist, [traced(f) for f in choicelist], arrays, default)


# By SciPy's names, which differ between its versions.
SELECTIONS: dict[str, Function] = {
    "apply_where": apply_where,
    "_lazywhere": lazy_where,
    "_lazyselect": lazy_select,
}
