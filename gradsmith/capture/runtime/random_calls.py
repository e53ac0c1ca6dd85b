"""Calls of `np.random`: those that make a generator, and draws from one with no stand-in yet."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence

import numpy as np

from gradsmith.capture.outside import generators
from gradsmith.capture.outside.libraries import is_global_generator
from gradsmith.capture.outside.recording import Origin, Unusable, current_recording
from gradsmith.capture.runtime.hidden_draws import refuse_if_outside
from gradsmith.capture.runtime.values import as_held
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor, contains_tensor

_MADE_BY = {"default_rng": ("Generator", "PCG64"), "RandomState": ("RandomState", "MT19937")}
# The functions of `np.random` that are not bound methods of its generator.
_GLOBAL_METHODS = {"seed": "seed", "ranf": "random_sample", "sample": "random_sample"}


@functools.cache
def _unseeded(process: int) -> np.random.Generator:
    return np.random.default_rng()


def _entropy() -> np.random.Generator:
    """Serves every `default_rng()`, whose numbers cannot be told from any others."""
    return _unseeded(os.getpid())


def call_random(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """The result of a call of NumPy's random module; NotImplemented for any other."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    homes = (getattr(function, "__module__", None), type(owner).__module__)
    if not any(str(home).startswith("numpy.random") for home in homes):
        return NotImplemented
    recording = current_recording()
    if not recording.is_watching or current_scope() is None:
        return NotImplemented
    for given in (*args, *kwargs.values()):
        if isinstance(given, Unusable):  # an outside bit generator or seed sequence
            given()
    if name in _MADE_BY and len(args) + len(kwargs) <= 1 and set(kwargs) <= {"seed"}:
        return _new_generator(function, name, next(iter((*args, *kwargs.values())), None))
    if name in _GLOBAL_METHODS and function is getattr(np.random, name):
        owner, name = np.random.normal.__self__, _GLOBAL_METHODS[name]
    if is_global_generator(owner):
        owner = recording.adopt(owner, Origin(recording.guards.constant(owner), "np.random"))
    elif generators.kind_of(owner) and (origin := recording.origin(owner)):
        owner = recording.adopt(owner, origin)
    if not isinstance(owner, generators.TracedGenerator):
        refuse_if_outside(owner, function)
        return NotImplemented
    return as_held(getattr(owner, name)(*args, **kwargs))


def _new_generator(maker: Function, name: str, seed: object) -> object:
    recording = current_recording()
    if seed is None and name == "default_rng":
        return recording.adopt(_entropy(), Origin(recording.guards.step("{}()", _entropy), "rng"))
    if contains_tensor(seed) and not as_tensor(seed)._node.is_constant:
        made = generators.with_state(_MADE_BY[name], generators.state_from_seed(seed, name))
    elif contains_tensor(seed):
        known = np.asarray(as_tensor(seed))
        made = generators.from_seeded(maker(known if isinstance(seed, Tensor) else known.tolist()))
    elif isinstance(seed, int | np.integer | list | tuple):
        made = generators.from_seeded(maker(seed))
    elif isinstance(seed, np.random.Generator) and name == "default_rng":
        return seed
    else:
        return NotImplemented
    recording.generators.append(made)
    return made
