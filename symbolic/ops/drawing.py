"""Random draws as pure ops, which take a generator's state as an array and give the next one.

So a draw that a backward pass computes again gives the same numbers, and no pass has to know that
draws are special. A generator's `kind` is the names of its class and of its bit generator's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeAlias

import numpy as np

from gradsmith.symbolic.ir.dims import Shape
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Array, TensorType, TupleType

Kind: TypeAlias = tuple[str, str]
RandomSource: TypeAlias = "np.random.Generator | np.random.RandomState"


def _state_of(generator: Any) -> dict[str, Any]:
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def _fields(state: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    for table in (state, state["state"]):
        for key, value in table.items():
            if not isinstance(value, str | dict):
                yield table, key, value


def _as_bytes(value: int | float | np.ndarray) -> bytes:
    return value.to_bytes(16, "little") if isinstance(value, int) else np.asarray(value).tobytes()


def state_words(generator: RandomSource) -> np.ndarray:
    """All of a generator's state as one array."""
    parts = [_as_bytes(value) for _, _, value in _fields(_state_of(generator))]
    return np.frombuffer(bytearray().join(parts), np.uint64)


def set_state_words(generator: RandomSource, words: np.ndarray) -> None:
    state, data, end = _state_of(generator), words.tobytes(), 0
    for table, key, old in _fields(state):
        start, end = end, end + len(_as_bytes(old))
        if isinstance(old, int):
            table[key] = int.from_bytes(data[start:end], "little")
        else:
            values = np.frombuffer(data[start:end], np.asarray(old).dtype).tolist()
            table[key] = values[0] if isinstance(old, float) else values
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def new_generator(kind: Kind) -> RandomSource:
    return getattr(np.random, kind[0])(getattr(np.random, kind[1])(0))


class _Spares:
    """Idle generators, each with its state, since making or setting one costs more than a draw."""

    by_kind: ClassVar[dict[Kind, list[tuple[RandomSource, bytes]]]] = {}


def run_from_state(
    words: np.ndarray, kind: Kind, use: Callable[[Any], Any]
) -> tuple[np.ndarray, Any]:
    """The state after `use` has had a generator in this state, and what it returned."""
    spares = _Spares.by_kind.setdefault(kind, [])
    try:
        generator, held = spares.pop()
    except IndexError:
        generator, held = new_generator(kind), b""
    if held != words.tobytes():
        set_state_words(generator, words)
    result = use(generator)
    words = state_words(generator)
    spares.append((generator, words.tobytes()))
    return words, result


def _draw(
    state: np.ndarray,
    *parameters: Array,
    kind: Kind,
    method: str,
    names: tuple[str, ...],
    options: tuple[tuple[str, Any], ...],
    shape: Shape,
    size_axes: int,
    dtype: np.dtype,
) -> tuple[np.ndarray, Array]:
    keywords = dict(options) | dict(zip(names, parameters, strict=True))
    if size_axes:
        keywords["size"] = shape[:size_axes]
    if method == "permutation":
        return run_from_state(state, kind, lambda rng: rng.permutation(shape[0]))
    state, value = run_from_state(state, kind, lambda rng: getattr(rng, method)(**keywords))
    return state, np.asarray(value, dtype)[()]


def _draw_type(
    state: TensorType, *_: TensorType, shape: Shape, dtype: np.dtype, **__: object
) -> TupleType:
    return TupleType((state, TensorType(shape, dtype)))


def _seeded_state(seed: Array, *, maker: str) -> np.ndarray:
    return state_words(getattr(np.random, maker)(np.asarray(seed).tolist()))


def _seeded_type(seed: TensorType, *, maker: str) -> TensorType:
    words = _seeded_state(np.int64(0), maker=maker)
    return TensorType(words.shape, words.dtype)


# Takes (state, *the parameters in `names`) and gives (state, value). The first `size_axes` axes of
# `shape` are the method's `size`. Differentiation refuses a parameter that needs a gradient.
draw = Op("draw", _draw_type, _draw, differentiable=False, foldable=False, raises=Exception)
# The state of `np.random.<maker>(seed)`.
seeded_state = Op(
    "seeded_state", _seeded_type, _seeded_state, differentiable=False, raises=Exception
)
