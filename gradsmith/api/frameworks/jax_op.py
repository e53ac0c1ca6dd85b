"""A compiled function as a JAX primitive.

Its JVP is the primitive again, with a function that is linear in its first operands. The transpose
of that is the pullback, so reverse mode never compiles or runs forward mode.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradsmith.api.compiled import Compiled
from gradsmith.api.frameworks.array_functions import ArrayFunction, OutsideState, Positions
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.trees import Tree

_primitive = Primitive("gradsmith")
_primitive.multiple_results = True


class _Spec(NamedTuple):
    function: ArrayFunction
    types: tuple[TensorType, ...]  # of the results
    outside: OutsideState
    # If it is a pushforward: of what, and for which operands and results.
    derivative_of: tuple[ArrayFunction, Positions, Positions] | None = None


def call(compiled: Compiled, /, *args: Tree, **kwargs: Tree) -> Tree:
    function, operands = ArrayFunction.of_call(
        compiled, (args, kwargs), lambda leaf: isinstance(leaf, jax.Array)
    )
    results = function.static_results(list(map(_type_of, operands)))
    types = tuple(x.with_dtype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in results.types)
    return results.build(_primitive.bind(*operands, spec=_Spec(function, types, results.outside)))


def _type_of(x: Any) -> TensorType:
    return TensorType(x.shape, np.dtype(x.dtype))


def _on_host(spec: _Spec, *operands: jax.Array) -> list[np.ndarray]:
    spec.outside.require_unchanged()
    pairs = zip(spec.function(*operands), spec.types, strict=True)
    return [x.astype(kind.dtype, copy=False) for x, kind in pairs]


def _eagerly(*operands: jax.Array, spec: _Spec) -> list[jax.Array]:
    return list(map(jnp.asarray, _on_host(spec, *operands)))


def _by_callback(*operands: jax.Array, spec: _Spec) -> list[jax.Array]:
    shapes = [jax.ShapeDtypeStruct(*kind) for kind in spec.types]
    return jax.pure_callback(functools.partial(_on_host, spec), shapes, *operands)


def _abstractly(*_: object, spec: _Spec) -> list[Any]:
    return [jax.core.ShapedArray(*kind) for kind in spec.types]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, spec: _Spec) -> tuple[Any, Any]:
    outputs = _primitive.bind(*primals, spec=spec)
    moving = {i: x for i, x in enumerate(tangents) if type(x) is not ad.Zero}
    moving = {i: x for i, x in moving.items() if x.dtype != jax.dtypes.float0}
    results = tuple(i for i, kind in enumerate(spec.types) if kind.dtype.kind in "fc")
    found = {}
    if moving and results:
        linear = _Spec(
            spec.function.pushforward(tuple(moving), results),
            tuple(spec.types[i] for i in results),
            spec.outside,
            (spec.function, tuple(moving), results),
        )
        pushed = _primitive.bind(*moving.values(), *primals, spec=linear)
        found = dict(zip(results, pushed, strict=True))
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]
    return outputs, [found.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *operands: Any, spec: _Spec) -> list[Any]:
    function, moving, results = spec.derivative_of or (spec.function, (), ())
    primals = operands[len(moving) :]
    if any(map(ad.is_undefined_primal, primals)):
        raise TypeError(f"{function.name} is not known to be linear; use jax.vjp")
    wanted = [i for i in range(len(moving)) if ad.is_undefined_primal(operands[i])]
    given = {i: g for i, g in zip(results, cotangents, strict=True) if type(g) is not ad.Zero}
    found = {}
    if given:
        pullback = _Spec(
            function.pullback(tuple(moving[i] for i in wanted), tuple(given)),
            tuple(_type_of(operands[i].aval) for i in wanted),
            spec.outside,
        )
        # JAX's cotangents are plain transposes, and ours their conjugates.
        pulled = _primitive.bind(*map(jnp.conj, given.values()), *primals, spec=pullback)
        found = dict(zip(wanted, map(jnp.conj, pulled), strict=True))
    return [found.get(i) for i in range(len(operands))]


def _batched(
    operands: Sequence[Any], axes: Sequence[int | None], *, spec: _Spec
) -> tuple[list[Any], list[int]]:
    mapped = {i: jnp.moveaxis(operands[i], x, 0) for i, x in enumerate(axes) if x is not None}

    def one(rows: dict[int, Any]) -> list[Any]:
        return _primitive.bind(*[rows.get(i, x) for i, x in enumerate(operands)], spec=spec)

    return jax.lax.map(one, mapped), [0] * len(spec.types)


_primitive.def_impl(_eagerly)
_primitive.def_abstract_eval(_abstractly)
mlir.register_lowering(_primitive, mlir.lower_fun(_by_callback), cacheable=False)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batched
