"""`vmap`: a function of one example, applied to a batch of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Unpack

import numpy as np

from gradsmith.api.compiled import Compiled, compile_with
from gradsmith.api.jacobians import refuse_sparse
from gradsmith.capture.outside.kept_values import refusing_writes
from gradsmith.capture.tracing import Function, Trace, is_written, result_tensor
from gradsmith.compiler.options import Keywords
from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ops.shape import common_dim, conform, inverse, permute, replaced, without
from gradsmith.symbolic.tracer.path_joins import is_numeric
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor
from gradsmith.symbolic.trees import Structure, Tree, flatten_tree


def vmap(
    f: Function, in_axes: Tree = 0, out_axes: Tree = 0, **keywords: Unpack[Keywords]
) -> Compiled:
    """`f` over a batch axis, as array code.

    Parameters
    ----------
    f : callable
        A function of one example. Arrays passed by keyword are mapped over their first axis.
    in_axes, out_axes : int, None, or a tuple with one for each argument or result
        The batch axis, or None for a value that all examples share. They may nest as values do.
    **keywords
        As for `jit`.

    Examples
    --------
    >>> gs.vmap(np.dot, in_axes=(0, None))(np.eye(2), np.array([3.0, 4.0]))
    array([3., 4.])
    """
    return compile_with(
        f, _vmap, _Axes.of(in_axes, "in_axes"), _Axes.of(out_axes, "out_axes"), **keywords
    )


class _Axes(NamedTuple):
    name: str
    leaves: tuple[int | None, ...]
    structure: Structure

    @classmethod
    def of(cls, axes: Tree, name: str) -> _Axes:
        leaves, structure = flatten_tree(axes)
        for axis in leaves:
            if not (axis is None or type(axis) is int or isinstance(axis, np.integer)):
                raise TypeError(f"{name} must hold ints and None, not {axis!r}")
        return cls(name, tuple(axis if axis is None else int(axis) for axis in leaves), structure)

    def for_leaves(self, structure: Structure) -> list[int | None]:
        """The axis of each leaf of a value, which may nest deeper than the axes do."""
        axes = dict(zip(self.structure.paths(), self.leaves, strict=True))

        def match(own: Structure, other: Structure, path: tuple[object, ...]) -> list[int | None]:
            if own.kind is None:
                return [axes[path]] * len(other.paths())
            keys = own.keys or range(len(own.children))
            children = dict(zip(keys, own.children, strict=True))
            order = (other.keys if own.keys else None) or range(len(other.children))
            if other.kind is None or set(keys) != set(order):
                raise ValueError(
                    f"{self.name}={self.structure.build(self.leaves)!r} does not match the "
                    "values that it is for; give one entry for each"
                )
            pairs = zip(order, other.children, strict=True)
            return [
                axis for key, child in pairs for axis in match(children[key], child, (*path, key))
            ]

        return match(self.structure, structure, ())


def _axis_first(ndim: int, axis: int, name: str) -> tuple[int, ...]:
    if not -ndim <= axis < ndim:
        raise ShapeError(
            f"{name} names axis {axis} of a value with {ndim} axes; pass arrays, and use None "
            "for a value that all examples share"
        )
    return (axis % ndim, *without(range(ndim), [axis % ndim]))


def _vmap(f: Function, in_axes: _Axes, out_axes: _Axes) -> Function:
    def run(*args: Tree, **kwargs: Tree) -> Tree:
        leaves, structure = flatten_tree((args, kwargs))
        axes = in_axes.for_leaves(structure.children[0])
        axes += [0 if is_numeric(x) and np.ndim(x) else None for x in leaves[len(axes) :]]
        orders = {
            i: _axis_first(np.ndim(leaf), axis, "in_axes")
            for i, (leaf, axis) in enumerate(zip(leaves, axes, strict=True))
            if axis is not None and (is_numeric(leaf) or hasattr(leaf, "shape"))
        }
        if not orders:
            raise ValueError("vmap needs at least one array to map over; in_axes leaves none")
        return _Mapping(f, leaves, structure, orders).result(out_axes)

    return run


class _Mapping:
    """A call traced on one example. `orders` has, for each mapped leaf, its axes, batch first."""

    def __init__(
        self,
        f: Function,
        leaves: list[object],
        structure: Structure,
        orders: dict[int, tuple[int, ...]],
    ) -> None:
        self.orders = orders
        self.arrays = {i: as_tensor(leaves[i]) for i in orders}
        batches = [permute(self.arrays[i], order) for i, order in orders.items()]
        sizes = [x._type.shape[0] for x in batches]
        self.size = common_dim(sizes)
        if self.size is None:
            raise ShapeError(f"vmap needs batch axes of one length, not {sizes}")
        self.batches = [conform(x, replaced(x._type.shape, 0, self.size))._node for x in batches]

        def call(stand_ins: Sequence[Tensor]) -> Tree:
            if scope := current_scope():
                scope.is_mapped = True
            examples = dict(zip(orders, stand_ins, strict=True))
            for example in stand_ins:
                example._form = Form.ARRAY if example.ndim else Form.SCALAR
            args, kwargs = structure.build(examples.get(i, x) for i, x in enumerate(leaves))
            with refusing_writes("the function under vmap", "return a value for each example"):
                result = f(*args, **kwargs)
            self.written = {i: x._node for i, x in examples.items() if is_written(x)}
            return result

        types = [node.type.with_shape(node.type.shape[1:]) for node in self.batches]
        self.trace = Trace(call, list(self.arrays.values()), types)
        refuse_sparse(self.trace.structure)

    def result(self, out_axes: _Axes) -> Tree:
        from gradsmith.rewrite.batching.batch_control import all_lanes
        from gradsmith.rewrite.batching.batch_graph import batch
        from gradsmith.rewrite.batching.blocks import batch_in_blocks
        from gradsmith.rewrite.batching.lanes import Lanes
        from gradsmith.rewrite.session import current_session

        trace, lanes = self.trace, Lanes(self.size)
        writes = trace.scope.writes
        if any(storage is not trace.scope.effects for storage in writes):
            raise TraceError(
                "the function under vmap writes into an array, or draws from a random generator, "
                "that all examples share; write into a .copy() and return it, or draw the whole "
                "batch outside vmap and map over that"
            )
        nodes = [*writes.values(), *self.written.values(), *trace.outputs.values()]
        run = batch_in_blocks if current_session().is_native else batch
        values = iter(run(nodes, dict(zip(trace.variables, self.batches, strict=True)), self.size))
        for storage in writes:
            writes[storage] = all_lanes(next(values))._node
        trace.finish([])
        for i in self.written:
            self.arrays[i]._store(permute(lanes.full(next(values)), inverse(self.orders[i])))
        leaves, axes = list(trace.leaves), out_axes.for_leaves(trace.structure)
        for i, value in zip(trace.outputs, values, strict=True):
            axis = axes[i]
            if axis is None and value.batched:
                raise ValueError("out_axes is None for a result that differs between examples")
            if axis is None:
                leaves[i] = result_tensor(value.node, trace.results[i]._form)
            else:
                full = lanes.full(value)
                order = inverse(_axis_first(full.ndim, axis, "out_axes"))
                leaves[i] = result_tensor(permute(full, order)._node)
        return trace.structure.build(leaves)
