"""Explicit control flow, writes and stops, on tensors and on plain arrays alike."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gradsmith.capture import call_body, call_traced
from gradsmith.capture.tracing import Function, is_float, is_tracing, like
from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ir.leaves import node_of
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.tracer.bodies import branch, repeat, run_apart
from gradsmith.symbolic.tracer.path_joins import is_numeric
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_dim, as_tensor
from gradsmith.symbolic.tracer.traced_ints import decided_by_ints
from gradsmith.symbolic.tracer.views import write
from gradsmith.symbolic.trees import Structure, flatten_tree


def _call(function: Function, *args: Any) -> Any:
    return call_traced(function, args, {}) if is_tracing(args) else function(*args)


def stop_gradient(x: Any) -> Any:
    """The value of `x`, which may be nested, with no gradient through it."""

    def stopped(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return like(leaf, (ops.stop_gradient(leaf) if is_float(leaf) else leaf)._node)
        return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf

    leaves, structure = flatten_tree(x)
    return structure.build(map(stopped, leaves))


def assign_out_(src: Any, dst: Any) -> Any:
    """Write `src` into `dst` in place, and return `dst`."""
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


def cond(pred: Any, true_fn: Function, false_fn: Function, *operands: Any) -> Any:
    """`true_fn(*operands)` if `pred` holds, else `false_fn(*operands)`. Only that one runs."""
    pred = decided_by_ints(pred)
    if not isinstance(pred, Tensor):
        return _call(true_fn if pred else false_fn, *operands)
    return branch(pred, lambda: call_body(true_fn, operands), lambda: call_body(false_fn, operands))


def _own_state(init: Any) -> Any:
    """A loop's first state, in arrays that its body may write into."""
    leaves, structure = flatten_tree(init)
    return structure.build(as_tensor(x) if isinstance(x, np.ndarray) else x for x in leaves)


def while_loop(cond_fn: Function, body_fn: Function, init: Any) -> Any:
    """The state after `state = body_fn(state)` has run from `init` while `cond_fn(state)` holds."""
    state = _own_state(init) if is_tracing(init) else init
    go = _call(cond_fn, state)
    while not is_tracing(state, go):
        if not go:
            return state
        state = body_fn(state)
        go = cond_fn(state)

    def step(_: Tensor, state: Any) -> tuple[Any, Any]:
        state = call_body(body_fn, [state])
        return state, _call(cond_fn, state)

    return repeat(step, _own_state(state), start=go)


def scan(f: Function, init: Any, xs: Any = None, length: Any = None, reverse: bool = False) -> Any:
    """`(last carry, stacked ys)` of `carry, y = f(carry, x)` over the first axis of `xs`."""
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
        from gradsmith.api.derivatives import jit

        return jit(lambda init, xs: scan(f, init, xs, 0))(init, xs)
    carry, ys = init, []
    order = slice(None, None, -1 if reverse else 1)
    for i in range(iterations)[order]:
        carry, y = _pair(f(carry, structure.build(x if x is None else x[i] for x in leaves)))
        found, y_structure = flatten_tree(y)
        ys.append([x.copy() if isinstance(x, np.ndarray) else x for x in found])
    columns = zip(*ys[order], strict=True)
    return carry, y_structure.build(None if c[0] is None else np.stack(c) for c in columns)


def _pair(result: Any) -> Any:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError("the function of a scan must return a pair: (carry, y)")
    return result


def _traced_scan(
    f: Function, init: Any, leaves: list[Any], structure: Structure, iterations: Any, reverse: bool
) -> Any:
    outer = current_scope()
    xs: list[Any] = [None if x is None else as_tensor(x) for x in leaves]
    xs = [x if x is None else ops.conform(x, (iterations, *x._type.shape[1:])) for x in xs]
    count = Tensor(node_of(iterations), Form.PYTHON)
    buffers: dict[Any, Tensor] = {}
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

    def step(iteration: Tensor, carry: Any) -> tuple[Any, bool]:
        nonlocal ys
        i = count - 1 - iteration if reverse else iteration
        carry, y = _pair(
            call_body(f, [carry, structure.build(x if x is None else row(x, i) for x in xs)])
        )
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
    """`f`, computed again in the backward pass instead of having its intermediates stored."""

    @functools.wraps(f, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if not is_tracing(args, kwargs):
            return f(*args, **kwargs)
        return run_apart(lambda: call_traced(f, args, kwargs))

    return run
