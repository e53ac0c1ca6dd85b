"""Symbolic graphs: their inputs, gradients and decomposition."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from gradsmith.api.derivatives import as_cotangent
from gradsmith.api.symbolic_marks import note_gradients
from gradsmith.capture.tracebacks import hides_our_frames
from gradsmith.capture.tracing import result_tensor
from gradsmith.compiler.interrupts import finishing_imports
from gradsmith.explain.notebook import add_list_display
from gradsmith.rewrite.session import current_session
from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.graph import Graph
from gradsmith.symbolic.ir.leaves import filled_node, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import BUILT_IN_OPS
from gradsmith.symbolic.ir.types import DTypeLike, TensorType
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_shape, as_tensor
from gradsmith.symbolic.trees import Tree, flatten_tree


def tensor(
    name: str,
    shape: Sequence[Dim | str] | Dim = (),
    dtype: DTypeLike = "float64",
    *,
    stop_gradient: bool = False,
) -> Tensor:
    """An input of a symbolic graph, which NumPy's functions then build.

    Parameters
    ----------
    name : str
    shape : tuple
        Each dimension is an int, a name or a SymPy expression.
    dtype : dtype
    stop_gradient : bool
        No gradient reaches it.

    Examples
    --------
    >>> gs.tensor("x", ("n", 2)).T.shape
    (2, n)
    """
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a string, not {name!r}")
    if isinstance(shape, tuple | list) and any(dim is None for dim in shape):
        raise TypeError(
            f"the shape {shape} holds None; give a size that varies a name, such as 'n'"
        )
    kind = TensorType(as_shape(shape), np.dtype(dtype).newbyteorder("="))
    if kind.dtype.kind not in "biufc":
        raise TypeError(f"a tensor holds numbers, not {kind.dtype}")
    if any(type(dim) is int and dim < 0 for dim in kind.shape):
        raise ShapeError(f"the shape {kind.shape} has a negative size; name a size that varies")
    add_list_display()  # here, since IPython or SymPy's printing may have started after our import
    return Tensor(new_variable(name, kind, stopped=bool(stop_gradient)), Form.ARRAY)


def listed(values: object) -> list[Any]:
    if isinstance(values, Tensor | np.ndarray | str | dict) or not isinstance(values, Iterable):
        return [values]
    return list(values)


def as_input(x: object) -> Node:
    """The node that a tensor named as an input stands for: for a `tensor`, the value passed in."""
    if not isinstance(x, Tensor):
        raise TypeError(f"an input must be a symbolic tensor, not a {type(x).__name__}")
    initial = x._storage.initial
    return initial if initial.op.name == "variable" and not x._views else x._node


@hides_our_frames
@finishing_imports()
def gradients(
    targets: Tree,
    inputs: Tree,
    target_gradients: Tree = None,
    *,
    no_grad_set: Iterable[Tensor] = (),
) -> list[Tensor | None]:
    """The gradient of the sum of `targets` for each input, or None where none reaches it.

    Parameters
    ----------
    targets, inputs : tensor or list of tensors
    target_gradients : list, optional
        The cotangent of each target, or None for ones.
    no_grad_set : iterable of tensors
        No gradient passes these.

    Examples
    --------
    >>> x = gs.tensor("x")
    >>> gs.function([x], gs.gradients(x**3, [x]))(2.0)
    [np.float64(12.0)]
    """
    from gradsmith.rewrite.autodiff.differentiate import backpropagate

    if current_scope() is not None:
        raise TraceError("gs.gradients is for symbolic graphs; inside a function use gs.grad")
    nodes = [as_tensor(target)._node for target in listed(targets)]
    given = [None] * len(nodes) if target_gradients is None else listed(target_gradients)
    if len(given) != len(nodes):
        raise ValueError(f"{len(nodes)} target(s) need as many target_gradients, not {len(given)}")
    pairs = [
        (node, filled_node(1, *node.tensor_type) if seed is None else as_cotangent(seed, node))
        for node, seed in zip(nodes, given, strict=True)
        if not node.stopped
    ]
    sources = [as_input(x) for x in listed(inputs)]
    stops = [as_input(x) for x in listed(() if no_grad_set is None else no_grad_set)]
    found: Sequence[Node | None] = [None] * len(sources)
    with current_session() as session:
        if pairs:
            _, found = backpropagate(
                [p[0] for p in pairs], [p[1] for p in pairs], sources, stops=stops
            )
    results = [None if node is None else result_tensor(node) for node in found]
    if slopes := [x._node for x in results if x is not None]:
        note_gradients(slopes, [node for node, _ in pairs], sources, session.differentiations[-1])
    return results


def graph(outputs: Tree) -> Graph:
    """The graph that computes `outputs`, as it was built. A notebook draws it.

    Parameters
    ----------
    outputs : tensor, or a nest of them

    Examples
    --------
    >>> gs.graph(np.sin(gs.tensor("x"))).op_counts()
    {'sin': 1}
    """
    return Graph(as_tensor(x)._node for x in flatten_tree(outputs)[0] if x is not None)


@hides_our_frames
@finishing_imports()
def decompose(
    outputs: Tree, *, only: Collection[str] | None = None, keep: Collection[str] = ()
) -> Any:
    """`outputs` with composite ops replaced by primitives.

    Parameters
    ----------
    outputs : tensor, or a nest of them
    only, keep : collections of op names
        Those to replace (by default all), and those to leave. `keep` wins.

    Examples
    --------
    >>> gs.graph(gs.decompose(gs.nn.silu(gs.tensor("x")), only=["silu"])).op_counts()
    {'sigmoid': 1, 'multiply': 1}
    """
    from gradsmith.rewrite.decompose import decompose as decomposed

    only, keep = (None if only is None else listed(only)), listed(keep)
    for name in (*(only or ()), *keep):
        if name not in BUILT_IN_OPS and name not in graph(outputs).op_counts():
            raise ValueError(f"there is no op named {name!r}; gs.graph(x).op_counts() lists names")
    leaves, structure = flatten_tree(outputs)
    nodes = iter(decomposed([as_tensor(x)._node for x in leaves if x is not None], only, keep))
    # Labels stay, so that one result can be differentiated for another.
    return structure.build(
        None if x is None else Tensor(next(nodes), as_tensor(x)._form) for x in leaves
    )
