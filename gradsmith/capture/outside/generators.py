"""The stand-ins that traced code holds for NumPy's random generators."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.leaves import constant_node
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.numpy_api.random_draws import TRACED_METHODS, Stream
from gradsmith.symbolic.ops import drawing
from gradsmith.symbolic.ops.drawing import Kind, RandomSource
from gradsmith.symbolic.tracer.scope import Storage, current_scope, known_value
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor, contains_tensor, snapshot

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_SEED_INSIDE = "do that outside, or with a generator that the function makes from a fixed seed"


def bit_generator_of(generator: Any) -> np.random.BitGenerator:
    return generator._bit_generator


def kind_of(value: object) -> Kind | None:
    """None unless `value` is a generator whose whole state is known to us."""
    if type(value) is not np.random.Generator and type(value) is not np.random.RandomState:
        return None
    bits = type(bit_generator_of(value))
    is_known = bits.__name__ in _BIT_GENERATORS and bits is getattr(np.random, bits.__name__)
    return (type(value).__name__, bits.__name__) if is_known else None


class TracedGenerator:
    """A generator whose state is a tensor. Each subclass is also the real class, for libraries.

    `seeded` is the real one, if the function made it from a known seed. Its bit generator then lies
    underneath, and else a dummy does. Neither may be drawn from, unless the function asks for the
    former: from then on the real generator holds the state, and every draw is a constant.
    """

    def __init__(
        self, kind: Kind, make_state: Callable[[], Tensor], seeded: RandomSource | None = None
    ) -> None:
        self._real = seeded or drawing.new_generator(kind)
        getattr(np.random, kind[0]).__init__(self, bit_generator_of(self._real))
        self._kind, self._make_state = kind, make_state
        self._scope = current_scope() if seeded else None
        self._offspring: list[TracedGenerator] = []  # its copies, and what it has spawned
        self._is_handed_over = False
        self._first_words = drawing.state_words(self._real).tobytes()

    @functools.cached_property
    def _stream(self) -> Stream:
        return Stream(self._kind, self._make_state())

    def family(self) -> list[TracedGenerator]:
        return [self, *(x for child in self._offspring for x in child.family())]

    def refuse_bypass(self) -> None:
        for child in self._offspring:
            child.refuse_bypass()
        has_moved = drawing.state_words(self._real).tobytes() != self._first_words
        if has_moved and not self._is_handed_over:
            raise TraceError(
                "the function draws random numbers from the bit generator underneath a generator, "
                "which would repeat once compiled; call the generator's own methods"
            )

    def _call(self, method: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if current_scope() is None:
            raise TraceError(
                "a random generator from a traced function was used after its trace ended, or by "
                "a library call that runs later; draw the numbers in the function and pass those"
            )
        if not self._is_handed_over:
            return self._draw(method, args, kwargs)
        self._require_own_scope("a draw beside its bit generator")
        self._stream.state._store(Tensor(constant_node(drawing.state_words(self._real))))
        result = self._draw(method, args, kwargs)
        self._hand_over()
        return result

    def _draw(self, method: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        state, given = self._stream.state, [*args, *kwargs.values()]
        has_tensors = contains_tensor(given)
        if method == "seed" and self._kind[1] == "MT19937":
            state._store(_seeded_again(*args, **kwargs))
            return None
        if method == "seed":
            raise TraceError("seed() of this random generator cannot be traced; call it outside")
        is_traceable = method in TRACED_METHODS and _takes_arrays(method, given)
        if is_traceable and (has_tensors or not state._node.is_constant):
            return self._stream.call(method, args, kwargs)
        words = known_value(state._node)
        if words is None:
            what = f"{method}() of other things than numbers in an array"
            raise TraceError(
                f"a random generator's {what if method in TRACED_METHODS else method + '()'} "
                f"cannot be traced; {_SEED_INSIDE}"
            )
        out = kwargs.get("out")
        args, kwargs = list(map(_plain, args)), {name: _plain(x) for name, x in kwargs.items()}
        words, result = drawing.run_from_state(
            np.asarray(words), self._kind, lambda rng: getattr(rng, method)(*args, **kwargs)
        )
        state._store(Tensor(constant_node(words)))
        if isinstance(out, Tensor):
            out[...] = result
            return out
        return result

    def _require_own_scope(self, use: str) -> None:
        """The real generator changes only while tracing, so that must stand for once a call."""
        scope = current_scope()
        while scope is not None and scope is not self._scope and scope.runs_once:
            scope = scope.parent
        if scope is None or scope is not self._scope:
            raise TraceError(f"for this random generator, {use} cannot be traced; {_SEED_INSIDE}")

    def _hand_over(self) -> None:
        words = known_value(self._stream.state._node)
        if words is None:
            raise TraceError(
                "a random generator's bit_generator cannot be traced once its state depends on "
                "traced values; call the generator's own methods"
            )
        drawing.set_state_words(self._real, np.asarray(words))
        self._is_handed_over = True

    @property
    def _bit_generator(self) -> np.random.BitGenerator:
        """For its seed sequence, from which libraries spawn."""
        self._require_own_scope("spawning")
        return bit_generator_of(self._real)

    @property
    def bit_generator(self) -> np.random.BitGenerator:
        self._require_own_scope("bit_generator")
        if not self._is_handed_over:
            self._hand_over()
        return bit_generator_of(self._real)

    def __deepcopy__(self, memo: object) -> TracedGenerator:
        if self._is_handed_over:
            self._offspring.append(from_seeded(copy.deepcopy(self._real)))
        else:
            self._offspring.append(with_state(self._kind, snapshot(self._stream.state)))
        return self._offspring[-1]

    def __reduce__(self) -> NoReturn:
        raise TraceError("a traced random generator can only be copied by copy.deepcopy")

    def __repr__(self) -> str:
        return f"{self._kind[0]}({self._kind[1]})"

    __str__ = __repr__


def state_from_seed(seed: object, maker: str) -> Tensor:
    """The state of `np.random.<maker>(seed)`, for a seed that holds tensors."""
    words = as_tensor(seed)
    if words is seed and words._type.size == 1:
        words = words.reshape(())  # RandomState takes such an array, but no list, as a number
    if words.dtype.kind not in "biu":
        raise TypeError(f"a seed must be an integer, not {words._type}")
    return drawing.seeded_state(words, maker=maker)


def _seeded_again(seed: object = None) -> Tensor:
    if seed is None:
        raise TraceError("seed() needs a seed, or the random numbers would repeat once compiled")
    if contains_tensor(seed):
        return state_from_seed(seed, "RandomState")
    return Tensor(constant_node(drawing.state_words(np.random.RandomState(seed))))


@contextlib.contextmanager
def drawing_unless(skipped: Tensor | bool, generators: Sequence[TracedGenerator]) -> Iterator[None]:
    """Take back the draws of a block that is traced although Python may have `skipped` it."""
    before = dict(_states(generators))
    yield
    for storage, node in _states(generators) if skipped is not False else ():
        old = before.get(storage, storage.initial)
        if node is not old and not storage.has_ended:
            storage.write(np.where(skipped, Tensor(old), Tensor(node))._node)


def _states(generators: Sequence[TracedGenerator]) -> list[tuple[Storage, Node]]:
    everyone = [x for generator in generators for x in generator.family()]
    storages = [x._stream.state._storage for x in everyone if "_stream" in vars(x)]
    return [(storage, storage.node) for storage in storages]


def _plain(value: object) -> object:
    return np.asarray(value)[()] if isinstance(value, Tensor) else value


def _takes_arrays(method: str, given: Sequence[object]) -> bool:
    """Whether the population that a method picks from, if it has one, can be a tensor."""
    if method not in ("choice", "permutation", "shuffle") or not given:
        return True
    if method == "shuffle":
        return isinstance(given[0], Tensor)
    return contains_tensor(given[0]) or np.asarray(given[0]).dtype.kind in "biufc"


def _method(name: str) -> Function:
    def method(self: TracedGenerator, /, *args: object, **kwargs: object) -> object:
        return self._call(name, args, kwargs)

    method.__name__ = name
    return method


def _spawn(self: TracedGenerator, n_children: int) -> list[TracedGenerator]:
    children = [from_seeded(np.random.Generator(x)) for x in self._bit_generator.spawn(n_children)]
    self._offspring += children
    return children


@functools.cache
def _traced_class(name: str) -> type[TracedGenerator]:
    real = getattr(np.random, name)
    public = [key for key in vars(real) if not key.startswith("_") and callable(getattr(real, key))]
    members = {key: _spawn if key == "spawn" else _method(key) for key in public}
    return type(name, (TracedGenerator, real), {**members, "__module__": __name__})


def stand_in(kind: Kind, make_state: Callable[[], Tensor]) -> TracedGenerator:
    """A generator whose state is asked for only if it is drawn from."""
    return _traced_class(kind[0])(kind, make_state)


def with_state(kind: Kind, state: Tensor) -> TracedGenerator:
    return stand_in(kind, lambda: state)


def from_seeded(generator: RandomSource) -> TracedGenerator:
    """The stand-in for a generator that the function has just made, and that nothing else holds."""
    kind, state = kind_of(generator), Tensor(constant_node(drawing.state_words(generator)))
    assert kind is not None
    return _traced_class(kind[0])(kind, lambda: state, generator)


class GeneratorState:
    """The value of an input that is an outside generator's state. As an array, it is the words."""

    def __init__(self, generator: RandomSource) -> None:
        self.generator = generator

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        earlier = EARLIER_STATES.get({}).get(id(self.generator))
        return drawing.state_words(self.generator) if earlier is None else earlier


# While it is set, the first state that a call finds each generator in goes on standing for it.
EARLIER_STATES: contextvars.ContextVar[dict[int, np.ndarray]] = contextvars.ContextVar("states")
