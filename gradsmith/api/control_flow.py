"""Explicit control flow, writes and stops, on tensors and on plain arrays alike."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from gradsmith.api.derivatives import jit
from gradsmith.capture import call_body, call_traced
from gradsmith.capture.tracing import Function, is_float, is_tracing, like
from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.leaves import node_of
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.tracer.bodies import branch, repeat
from gradsmith.symbolic.tracer.path_joins import is_numeric
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_dim, as_tensor
from gradsmith.symbolic.tracer.traced_ints import decided_by_ints
from gradsmith.symbolic.tracer.views import write
from gradsmith.symbolic.trees import Structure, Tree, flatten_tree

Destination = TypeVar("Destination", Tensor, np.ndarray)


def _call(function: Function, *args: Tree) -> Tree:
    return call_traced(function, args, {}) if is_tracing(args) else function(*args)


def stop_gradient(x: Tree) -> Any:
    """The value of `x`, with no gradient through it.

    Parameters
    ----------
    x : array, number, or a nest of them

    Examples
    --------
    >>> gs.grad(lambda x: x * gs.stop_gradient(x))(3.0)
    np.float64(3.0)
    """

    def stopped(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return like(leaf, (ops.stop_gradient(leaf) if is_float(leaf) else leaf)._node)
        return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf

    leaves, structure = flatten_tree(x)
    return structure.build(map(stopped, leaves))


def assign_out_(src: Operand, dst: Destination) -> Destination:
    """Write `src` into `dst` in place, and return `dst`.

    Parameters
    ----------
    src : array_like
        Broadcast to the shape of `dst`.
    dst : array or tensor

    Examples
    --------
    >>> gs.assign_out_(1.0, np.zeros(2))
    array([1., 1.])
    """
    if isinstance(dst, Tensor):
        write(dst, src)
    elif not isinstance(dst, np.ndarray):
        raise TypeError(f"cannot write into a {type(dst).__name__}; pass an array")
    elif is_tracing(src):
        raise TraceError(
            "a traced function cannot write into a plain NumPy array; make the array inside the "
            "function, for example with np.zeros_like"
        )
    else:
        dst[...] = src
    return dst


def cond(pred: Operand, true_fn: Function, false_fn: Function, *operands: Tree) -> Any:
    """`true_fn(*operands)` if `pred` holds, else `false_fn(*operands)`. Only that one runs.

    Parameters
    ----------
    pred : bool or boolean scalar
    true_fn, false_fn : callable
        Their results must nest alike.
    *operands
        Passed to the one that runs.

    Examples
    --------
    >>> gs.grad(lambda x: gs.cond(x > 0, np.square, np.negative, x))(3.0)
    np.float64(6.0)
    """
    pred = decided_by_ints(pred)
    if not isinstance(pred, Tensor):
        return _call(true_fn if pred else false_fn, *operands)
    return branch(pred, lambda: call_body(true_fn, operands), lambda: call_body(false_fn, operands))


def _own_state(init: Tree) -> Tree:
    """A loop's first state, in arrays that its body may write into."""
    leaves, structure = flatten_tree(init)
    return structure.build(as_tensor(x) if isinstance(x, np.ndarray) else x for x in leaves)


def while_loop(cond_fn: Function, body_fn: Function, init: Tree) -> Any:
    """The state after `state = body_fn(state)` has run from `init` while `cond_fn(state)` holds.

    Parameters
    ----------
    cond_fn, body_fn : callable
        Functions of the state.
    init : array, number, or a nest of them

    Examples
    --------
    >>> gs.grad(lambda x: gs.while_loop(lambda s: s < 10, lambda s: 2 * s, x))(3.0)
    np.float64(4.0)
    """
    state = _own_state(init) if is_tracing(init) else init
    go = _call(cond_fn, state)
    while not is_tracing(state, go):
        if not go:
            return state
        state = body_fn(state)
        go = cond_fn(state)

    def step(_: Tensor, state: Tree) -> tuple[Tree, Tree]:
        state = call_body(body_fn, [state])
        return state, _call(cond_fn, state)

    return repeat(step, _own_state(state), start=go)


def scan(
    f: Function, init: Tree, xs: Tree = None, length: Operand | None = None, reverse: bool = False
) -> Any:
    """`(last carry, stacked ys)` of `carry, y = f(carry, x)` over the first axis of `xs`.

    Parameters
    ----------
    f : callable
    init, xs : array or a nest of arrays
        The first carry, and what to loop over.
    length : int, optional
        The number of iterations, needed where `xs` is None.
    reverse : bool
        Start from the end of `xs`. The ys keep its order.

    Examples
    --------
    >>> gs.scan(lambda total, x: (total + x, total), 0.0, np.ones(3))
    (np.float64(3.0), array([0., 1., 2.]))
    """
    leaves, structure = flatten_tree(xs)
    arrays = [x for x in leaves if x is not None]
    if not all(is_numeric(x) and np.ndim(x) for x in arrays):
        raise ShapeError("scan needs arrays with at least one axis in xs; use np.array for a list")
    lengths = [x._type.shape[0] if isinstance(x, Tensor) else len(x) for x in arrays]
    if length is not None:
        lengths.append(as_dim(length))
    iterations = ops.common_dim(lengths) if lengths else None
    if iterations is None or (type(iterations) is int and iterations < 0):
        raise ShapeError(f"scan needs one number of iterations from xs or length, not {lengths}")
    if is_tracing(init, xs, length):
        return _traced_scan(f, init, leaves, structure, iterations, reverse)
    if iterations == 0:  # only tracing can tell the shapes of ys
        return jit(lambda init, xs: scan(f, init, xs, 0))(init, xs)
    carry, ys = init, []
    order = slice(None, None, -1 if reverse else 1)
    for i in range(iterations)[order]:
        carry, y = _pair(f(carry, structure.build(x if x is None else x[i] for x in leaves)))
        found, y_structure = flatten_tree(y)
        ys.append([x.copy() if isinstance(x, np.ndarray) else x for x in found])
    columns = zip(*ys[order], strict=True)
    return carry, y_structure.build(None if c[0] is None else np.stack(c) for c in columns)


def _pair(result: Tree) -> Sequence[Tree]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError("the function of a scan must return a pair: (carry, y)")
    return result


def _traced_scan(
    f: Function,
    init: Tree,
    leaves: list[Operand | None],
    structure: Structure,
    iterations: Dim,
    reverse: bool,
) -> tuple[Tree, Tree]:
    outer = current_scope()
    xs: list[Any] = [None if x is None else as_tensor(x) for x in leaves]
    xs = [x if x is None else ops.conform(x, (iterations, *x._type.shape[1:])) for x in xs]
    count = Tensor(node_of(iterations), Form.PYTHON)
    buffers: dict[tuple[int, TensorType], Tensor] = {}
    ys = None

    def buffer_for(position: int, y: Tensor) -> Tensor:
        # The type of y is known only inside the loop, but its buffer belongs outside.
        key = position, y._type
        if key not in buffers:
            buffers[key] = ops.filled(0, y._type.with_shape((iterations, *y._type.shape)))
            buffers[key]._storage.writer = outer
        return buffers[key]

    def row(x: Tensor, i: Tensor) -> Tensor:
        return x[i] if iterations != 0 else ops.filled(0, x._type.with_shape(x._type.shape[1:]))

    def step(iteration: Tensor, carry: Tree) -> tuple[Tree, bool]:
        nonlocal ys
        i = count - 1 - iteration if reverse else iteration
        rows = structure.build(x if x is None else row(x, i) for x in xs)
        carry, y = _pair(call_body(f, [carry, rows]))
        found, y_structure = flatten_tree(y)
        for position, leaf in enumerate(found):
            if leaf is not None:
                found[position] = buffer_for(position, as_tensor(leaf))
                if iterations != 0:
                    found[position][i] = leaf
        ys = y_structure.build(found)
        return carry, True

    return repeat(step, _own_state(init), iterations=count), ys


def checkpoint(f: Function) -> Function:
    """`f`, computed again in the backward pass instead of having its intermediates stored.

    Parameters
    ----------
    f : callable

    Examples
    --------
    >>> gs.grad(gs.checkpoint(np.square))(3.0)
    np.float64(6.0)
    """

    @functools.wraps(f, updated=())
    def run(*args: Tree, **kwargs: Tree) -> Tree:
        if not is_tracing(args, kwargs):
            return f(*args, **kwargs)
        from gradsmith.capture.runtime.failures import in_region

        return in_region(lambda: call_traced(f, args, kwargs))

    return run
