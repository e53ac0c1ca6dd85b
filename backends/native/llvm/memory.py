"""Loads and stores, of one element or of one for each lane."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gradsmith.backends.native.ir import BOOL, BYTE, DType
from gradsmith.backends.native.llvm.function import Function
from gradsmith.backends.native.llvm.registers import (
    Affine,
    Lazy,
    Value,
    as_affine,
    constant,
    suffix_of,
    type_of,
)

_UNALIGNED = constant(1, np.dtype(np.int32))
_LONGEST_SHUFFLED_STRIDE = 4


class Access(NamedTuple):
    """Lane `n` is at `pointer + n * step`; or `pointer` is a vector, and `step` is None."""

    pointer: Value
    step: int | None
    dtype: DType
    lanes: int
    mask: Value | int | None  # the lanes that take part, or how many of the first; None for all

    @property
    def stored(self) -> DType:
        return BYTE if self.dtype == BOOL else self.dtype


def access_to(
    f: Function, array: Value, dtype: DType, index: Lazy, mask: Value | int | None
) -> Access:
    stored, affine = BYTE if dtype == BOOL else dtype, as_affine(index)
    if affine is None:
        return Access(f.moved(array, stored, f.plain(index)), None, dtype, f.lanes, mask)
    for value, factor in affine.terms:
        part = value if factor == 1 else f.binary("mul", value, constant(factor))
        array = f.moved(array, stored, part)
    if affine.offset:
        array = f.moved(array, stored, constant(affine.offset))
    if affine.step == 0:
        return Access(array, 0, dtype, 1, None)
    return Access(array, affine.step, dtype, f.lanes, mask)


def load(f: Function, access: Access, *, is_unchanged: bool = False) -> Value:
    """If nothing in the nest writes the array, the load may leave loops and be shared."""
    pointer, step, _, lanes, mask = access
    dtype = access.stored
    if isinstance(mask, int):
        part = load(f, access._replace(lanes=mask, mask=None), is_unchanged=is_unchanged)
        return f.shuffled(
            [min(n, mask) for n in range(lanes)], part, Value("zeroinitializer", part.dtype, mask)
        )

    def read(text: str, count: int, *operands: Value) -> Value:
        return f.pure(text, dtype, count, *operands) if is_unchanged else f.here(text, dtype, count)

    def whole(start: Value, count: int) -> Value:
        return read(f"load {type_of(dtype, count)}, {start}, align 1", count, start)

    if mask:
        name, address = _masked_form(f, access, "load", "gather")
        args = address, _UNALIGNED, mask, Value("zeroinitializer", dtype, lanes)
        value = read(f.call(name, type_of(dtype, lanes), *args), lanes, *args)
    elif step in (0, 1):
        value = whole(pointer, lanes)
    elif step == -1:
        value = f.shuffled(range(lanes)[::-1], whole(_lane(f, access, lanes - 1), lanes))
    elif step and 0 < step <= _LONGEST_SHUFFLED_STRIDE and lanes > 2:
        # Whole vectors that cover the elements; the last one ends where they do.
        span = step * (lanes - 1) + 1
        value = whole(pointer, lanes)
        picks = [min(step * n, lanes - 1) for n in range(lanes)]
        for start in range(lanes, span, lanes):
            first = min(start, span - lanes)
            for n in range(lanes):
                if start <= step * n < start + lanes:
                    picks[n] = lanes + step * n - first
            value = f.shuffled(picks, value, whole(f.moved(pointer, dtype, constant(first)), lanes))
            picks = list(range(lanes))
    else:  # quicker than the gather instructions of most processors
        value = Value("poison", dtype, lanes)
        for n in range(lanes):
            item = whole(_lane(f, access, n), 1)
            value = f.pure(f"insertelement {value}, {item}, i32 {n}", dtype, lanes, value, item)
    return f.binary("icmp ne", value, constant(0, BYTE), BOOL) if access.dtype == BOOL else value


def store(f: Function, access: Access, value: Value) -> None:
    pointer, step, _, lanes, mask = access
    if isinstance(mask, int):
        part = f.shuffled(range(mask), value) if value.lanes > 1 else value
        store(f, access._replace(lanes=mask, mask=None), part)
        return
    value = f.widened(f.convert("zext", value, BYTE) if access.dtype == BOOL else value, lanes)
    if mask:
        name, address = _masked_form(f, access, "store", "scatter")
        f.line(f.call(name, "void", value, address, _UNALIGNED, mask))
    elif step in (0, 1):
        f.line(f"store {value}, {pointer}, align 1")
    elif step == -1:
        turned = f.shuffled(range(lanes)[::-1], value)
        f.line(f"store {turned}, {_lane(f, access, lanes - 1)}, align 1")
    else:
        for n in range(lanes):
            f.line(f"store {f.shuffled([n], value)}, {_lane(f, access, n)}, align 1")


def _lane(f: Function, access: Access, lane: int) -> Value:
    if access.step is None:
        return f.shuffled([lane], access.pointer)
    return f.moved(access.pointer, access.stored, constant(lane * access.step))


def _masked_form(f: Function, access: Access, together: str, apart: str) -> tuple[str, Value]:
    """The intrinsic for a masked access, and the pointer or pointers that it takes."""
    pointer, step = access.pointer, access.step
    if step not in (1, None):
        pointer = f.moved(pointer, access.stored, f.plain(Affine(step=step)))
    types = f"{suffix_of(access.stored, access.lanes)}.{suffix_of(pointer.dtype, pointer.lanes)}"
    return f"llvm.masked.{together if step == 1 else apart}.{types}", pointer
