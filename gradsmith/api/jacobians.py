"""Forward mode, and matrices of derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from gradsmith.api.compiled import Compiled, compile_with
from gradsmith.api.derivatives import as_cotangent, checked_argnums, float_arguments, grad, vjp
from gradsmith.capture.outside.plain_objects import with_objects_opened
from gradsmith.capture.tracebacks import hides_our_frames
from gradsmith.capture.tracing import (
    Argnums,
    ArgumentTrace,
    Function,
    frozen_value,
    is_float,
    positions_of,
    result_tensor,
)
from gradsmith.compiler.loading import Assembled
from gradsmith.compiler.options import Keywords
from gradsmith.compiler.transformed import Interface
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import definers_in
from gradsmith.symbolic.ir.graph import topological_order, transform
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import constant_node, known_zeros, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import FLOAT, INT, carries_gradient
from gradsmith.symbolic.tracer.path_joins import is_numeric
from gradsmith.symbolic.tracer.tensor import as_tensor
from gradsmith.symbolic.trees import LEAF, Structure, Tree, flatten_tree, leaves_like


@hides_our_frames
def jvp(
    f: Function, primals: Sequence[Tree], tangents: Sequence[Tree], **keywords: Unpack[Keywords]
) -> tuple[Any, Any]:
    """`f(*primals)`, and its derivative along `tangents`.

    Parameters
    ----------
    f : callable
    primals, tangents : tuple
        One entry for each argument. A tangent of None stands for zero.
    **keywords
        As for `jit`.

    Examples
    --------
    >>> gs.jvp(np.square, (3.0,), (1.0,))
    (np.float64(9.0), np.float64(6.0))
    """
    if not all(isinstance(x, tuple | list) for x in (primals, tangents)):
        raise TypeError("primals and tangents must be tuples, one entry an argument: (x,), (v,)")
    if len(primals) != len(tangents):
        raise TypeError(f"{len(primals)} primal(s) need as many tangents, not {len(tangents)}")
    return compile_with(f, _jvp, **keywords)(*primals, *tangents)


def jacobian(
    f: Function, argnums: Argnums = 0, *, sparse: bool = False, **keywords: Unpack[Keywords]
) -> Compiled:
    """The derivative of each output for each input, of shape `output.shape + input.shape`.

    Parameters
    ----------
    f, argnums, **keywords
        As for `grad`, but `f` may return arrays.
    sparse : bool
        Give a SciPy CSR array of shape `(output.size, input.size)`.

    Examples
    --------
    >>> gs.jacobian(np.cumsum)(np.ones(2))
    array([[1., 0.],
           [1., 1.]])
    """
    return compile_with(f, _jacobian, checked_argnums(argnums), bool(sparse), **keywords)


def hessian(
    f: Function, argnums: Argnums = 0, *, sparse: bool = False, **keywords: Unpack[Keywords]
) -> Compiled:
    """The Jacobian of the Jacobian of `f`.

    Parameters
    ----------
    f, argnums, sparse, **keywords
        As for `jacobian`.

    Examples
    --------
    >>> gs.hessian(lambda x: x @ x, sparse=True)(np.ones(3)).diagonal()
    array([2., 2., 2.])
    """
    return compile_with(f, _hessian, checked_argnums(argnums), bool(sparse), **keywords)


def hvp(f: Function, **keywords: Unpack[Keywords]) -> Compiled:
    """A function of `(x, v, *args)`: the Hessian of `f(x, *args)` times `v`, as SciPy's `hessp`.

    Parameters
    ----------
    f, **keywords
        As for `grad`.

    Examples
    --------
    >>> gs.hvp(lambda x: x @ x)(np.ones(2), np.array([1.0, 3.0]))
    array([2., 6.])
    """
    return compile_with(f, _hvp, **keywords)


def refuse_sparse(structure: Structure) -> None:
    if structure.kind is Assembled:
        raise TraceError("a sparse result cannot be transformed further; use sparse=False inside")
    for child in structure.children:
        refuse_sparse(child)


def _as_target(node: Node) -> Node:
    """An integer or boolean output has the derivative zero."""
    if carries_gradient(node.type):
        return node
    return known_zeros.node(type=FLOAT.with_shape(node.type.shape))


def _per_output(trace: ArgumentTrace, values: Sequence[Tree]) -> Tree:
    """One value for each numeric output, nested as the result is, with None at other leaves."""
    found = dict(zip(trace.outputs, values, strict=True))
    return trace.structure.build(map(found.get, range(len(trace.leaves))))


def _jvp(f: Function) -> Function:
    def run(*both: Tree) -> tuple[Tree, Tree]:
        from gradsmith.rewrite.autodiff.forward_mode import Derivative

        args, tangents = both[: len(both) // 2], both[len(both) // 2 :]
        tangents = tuple(map(with_objects_opened, tangents))
        moving = zip(args, tangents, strict=True)
        args = tuple(x if v is None else with_objects_opened(x) for x, v in moving)
        trace = ArgumentTrace(f, args, {}, float_arguments(args))
        refuse_sparse(trace.structure)
        given = []
        for i, tangent in enumerate(tangents):
            leaves, structure = flatten_tree(args[i])
            found = [None] * len(leaves) if tangent is None else leaves_like(structure, tangent)
            if found is None:
                raise TypeError(f"tangent {i} must have the structure of argument {i}")
            for leaf, value in zip(leaves, found, strict=True):
                if is_float(leaf):
                    given.append(value)
                elif is_float(value):
                    raise TypeError(
                        f"argument {i} has a tangent where it holds no float; pass a float "
                        "(1.0, not 1), or None as the tangent"
                    )
        pairs = zip(trace.sources, given, strict=True)
        directions = {x: as_cotangent(value, x) for x, value in pairs if value is not None}
        outputs = list(trace.outputs.values())
        trace.check_meaning(outputs, fixed=set(trace.sources) - set(directions))
        derivative = Derivative(list(map(_as_target, outputs)), list(directions), also=outputs)
        inputs, pushed = derivative.pushforward()
        trace.vary(directions)
        slopes = zip(pushed, derivative.values, strict=False)
        pushed = [trace.marked([slope], y, y.type.ndim)[0] for slope, y in slopes]
        pushed = trace.substitute(pushed, dict(zip(inputs, directions.values(), strict=True)))
        values = trace.finish(derivative.values[len(outputs) :])
        return trace.build(values), _per_output(trace, list(map(result_tensor, pushed)))

    return run


def _with_vectors(result: Tree) -> Tree:
    """The result with each list of scalars in it as a vector."""
    leaves, structure = flatten_tree(result)
    remaining = iter(leaves)

    def rebuilt(part: Structure) -> Tree:
        if part.kind is None:
            return next(remaining)
        items = list(map(rebuilt, part.children))
        if part.kind is list and items and all(is_numeric(x) and not np.ndim(x) for x in items):
            return as_tensor(items)
        return part._replace(children=(LEAF,) * len(items)).build(items)

    refuse_sparse(structure)
    return rebuilt(structure)


def _with_indices_fixed(targets: Sequence[Node]) -> list[Node]:
    """The targets with this call's index arrays as constants, since an unknown index links all.

    Boolean masks count too if some size depends on data, as that of `x[mask]` does.
    """
    order = topological_order(targets)
    kinds = "iub" if any(definers_in(node.type) for node in order) else "iu"
    arrays = [x for x in order if x.op is variable and x.type.shape and x.type.dtype.kind in kinds]
    values = {x: frozen_value(x) for x in arrays}

    def settled(node: Node) -> Node:
        # Sizes that come from these arrays become ints.
        is_count = node.type == INT and node.is_constant and node.op is not get
        return constant_node(evaluate([node])[0]) if is_count else node

    return transform(
        targets, settled, {x: constant_node(v) for x, v in values.items() if v is not None}
    )


@Interface(takes_argnums=True)
def _jacobian(f: Function, argnums: Argnums, sparse: bool) -> Function:
    def run(*args: Tree, **kwargs: Tree) -> Tree:
        from gradsmith.rewrite.sparsity.jacobian_matrices import dense_jacobians, sparse_jacobians

        positions = positions_of(argnums, len(args))
        trace = ArgumentTrace(lambda *a, **k: _with_vectors(f(*a, **k)), args, kwargs, positions)
        targets = list(map(_as_target, trace.outputs.values()))
        if not targets:
            raise TypeError("the function returns no number or array, so it has no Jacobian")
        trace.check_meaning(targets)
        sources = list(dict.fromkeys(trace.sources))
        found: Sequence[Sequence[Any]]
        if sparse:
            found = sparse_jacobians(_with_indices_fixed(targets), sources)
        else:
            found = dense_jacobians(targets, sources)
        blocks: list[Any] = [row[sources.index(x)] for row in found for x in trace.sources]
        width, slopes = len(trace.sources), [block.data if sparse else block for block in blocks]
        trace.vary(sources)
        for i, target in zip(range(0, len(slopes), width), targets, strict=True):
            axis = 0 if sparse else target.type.ndim
            slopes[i : i + width] = trace.marked(slopes[i : i + width], target, axis)
        nodes = trace.finish(slopes)
        results: list[Any] = list(map(result_tensor, nodes))
        if sparse:
            results = [
                Assembled(
                    "scipy.sparse.csr_array", ((data, block.indices, block.indptr), block.shape)
                )
                for data, block in zip(results, blocks, strict=True)
            ]
        rows = [trace.per_argument(results[i : i + width]) for i in range(0, len(results), width)]
        return _per_output(trace, [tuple(r) if isinstance(argnums, tuple) else r[0] for r in rows])

    return run


@Interface(takes_argnums=True)
def _hessian(f: Function, argnums: Argnums, sparse: bool) -> Function:
    return _jacobian(_jacobian(f, argnums, False), argnums, sparse)


def _hvp(f: Function) -> Function:
    def run(x: Tree, v: Tree, /, *args: Tree, **kwargs: Tree) -> Tree:
        return vjp(lambda at: grad(f)(at, *args, **kwargs), x)[1](v)[0]

    return run
