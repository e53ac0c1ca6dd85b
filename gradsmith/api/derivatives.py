"""`jit` and the reverse-mode transformations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np

from gradsmith.api.compiled import Compiled, compile_with
from gradsmith.api.symbolic_marks import as_one
from gradsmith.capture.outside.plain_objects import is_plain_object, with_objects_opened
from gradsmith.capture.outside.write_back import postponing_writes
from gradsmith.capture.tracebacks import hides_our_frames
from gradsmith.capture.tracing import (
    Argnums,
    ArgumentTrace,
    Function,
    is_float,
    is_tracing,
    positions_of,
    result_tensor,
)
from gradsmith.compiler.dispatch import Dispatcher
from gradsmith.compiler.generator_states import same_draws
from gradsmith.compiler.options import Keywords
from gradsmith.compiler.program import TracedCall
from gradsmith.compiler.rechecking import retracing
from gradsmith.compiler.signature import take_apart
from gradsmith.compiler.transformed import Interface
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.graph import substitute
from gradsmith.symbolic.ir.leaves import filled_node, known_zeros, new_variable, numeric_array
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.shape import cast_to, conform
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor
from gradsmith.symbolic.trees import LEAF, Structure, Tree, flatten_tree, leaves_like


def jit(f: Function, **keywords: Unpack[Keywords]) -> Compiled:
    """`f`, traced and compiled on its first call with each set of shapes and dtypes.

    Parameters
    ----------
    f : callable
        NumPy code. Its arguments and result may nest in tuples, lists, dicts and dataclasses.
    backend : {"numpy", "native"}
        What runs the code; see `set_defaults`. Every transformation takes these keywords.
    optimize : {"default", "none", "optimal"}
        "none" keeps the arithmetic as written; "optimal" extracts with an exact solver.
    rules : iterable of rules
        More identities, made with `rule`, for this function alone.
    debug_nans : bool
        Raise FloatingPointError at the op where a NaN in the result began. It is slow.
    dynamic : dict
        From an argument's name to an axis or axes, of which one compilation serves every length.
    recheck : {"auto", "always", "never"}
        When a derivative is evaluated again in wide arithmetic: at singular points, on every
        call, which also cures cancellation, or not at all.

    Examples
    --------
    >>> gs.jit(lambda x: x @ x)(np.ones(3))
    np.float64(3.0)
    """
    return compile_with(f, None, **keywords)


def grad(
    f: Function, argnums: Argnums = 0, *, has_aux: bool = False, **keywords: Unpack[Keywords]
) -> Compiled:
    """A function that gives the gradient of `f`, nested as the argument is.

    Parameters
    ----------
    f : callable
        Returns a real scalar.
    argnums : int or tuple of ints
        The position of the argument to differentiate. A tuple gives a tuple of gradients.
    has_aux : bool
        `f` returns `(scalar, aux)`, and the new function `(gradient, aux)`.
    **keywords
        As for `jit`.

    Examples
    --------
    >>> gs.grad(lambda x: np.sum(x**2))(np.array([1.0, 2.0]))
    array([2., 4.])
    """
    return compile_with(f, _grad, checked_argnums(argnums), bool(has_aux), **keywords)


def value_and_grad(
    f: Function, argnums: Argnums = 0, *, has_aux: bool = False, **keywords: Unpack[Keywords]
) -> Compiled:
    """A function that gives `(f's result, its gradient)`.

    Parameters
    ----------
    f, argnums, has_aux, **keywords
        As for `grad`. With `has_aux` the result is `((value, aux), gradient)`.

    Examples
    --------
    >>> gs.value_and_grad(lambda x: x**3)(2.0)
    (np.float64(8.0), np.float64(12.0))
    """
    return compile_with(f, _value_and_grad, checked_argnums(argnums), bool(has_aux), **keywords)


def elementwise_grad(f: Function, argnums: Argnums = 0, **keywords: Unpack[Keywords]) -> Compiled:
    """The gradient of the sum of `f`'s output: each element's slope, if `f` is elementwise.

    Parameters
    ----------
    f, argnums, **keywords
        As for `grad`, but `f` may return an array.

    Examples
    --------
    >>> gs.elementwise_grad(np.square)(np.array([1.0, 2.0]))
    array([2., 4.])
    """
    return compile_with(f, _elementwise_grad, checked_argnums(argnums), **keywords)


@hides_our_frames
def vjp(f: Function, *args: Tree, **keywords: Unpack[Keywords]) -> tuple[Any, Function]:
    """`(f(*args), pullback)`. `pullback(g)` gives the cotangent of each argument.

    Parameters
    ----------
    f : callable
    *args
        The point. The pullback keeps a copy of it.
    **keywords
        As for `jit`.

    Examples
    --------
    >>> out, pullback = gs.vjp(np.multiply, 2.0, 3.0)
    >>> pullback(1.0)
    (np.float64(3.0), np.float64(2.0))
    """
    if is_tracing(args):
        return compile_with(f, _vjp, **keywords)(*args)
    backward = compile_with(f, _pullback, **keywords)
    with same_draws(), postponing_writes():
        output = compile_with(f, _output, **keywords)(*args)
        outputs, structure = flatten_tree(output)
        if any(map(is_plain_object, outputs)):
            raise TypeError("vjp needs gs.register_tree for the class of an object that f returns")
        types = {i: (x.shape, x.dtype) for i, x in enumerate(outputs) if hasattr(x, "dtype")}
        # Copies of all that f read, so that the pullback belongs to this point whatever changes.
        dispatcher = Dispatcher(backward._target, backward._family)
        variant, inputs = dispatcher.match_surely(take_apart((output, *args), {}))
        kept = [np.array(x, order="K") for x in inputs[len(types) :]]

    def pullback(g: Tree) -> Tree:
        leaves = _matching(structure, g)
        given = [np.zeros(*kind) if leaves[i] is None else leaves[i] for i, kind in types.items()]
        if is_tracing(given):
            return _replay(variant.program.call, [*given, *kept])
        seeds = [_plain_cotangent(x, *kind) for x, kind in zip(given, types.values(), strict=True)]
        with retracing(None):  # the arguments may have changed since
            result = variant.code(*[x if x.ndim else x[()] for x in (*seeds, *kept)])
        call = variant.program.call
        return result[0] if call.written or call.stored else result

    return output, pullback


def _matching(structure: Structure, g: Tree) -> list[Any]:
    leaves = leaves_like(structure, with_objects_opened(g) if is_tracing() else g)
    if structure == LEAF and isinstance(g, list):
        return [g]
    if leaves is None:
        raise TypeError("the cotangent must have the structure of the function's output")
    return leaves


def _plain_cotangent(value: Operand, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    array = numeric_array(value)
    if array.shape != shape:
        raise ShapeError(f"a cotangent must have its output's shape {shape}, not {array.shape}")
    return array.astype(dtype, casting="same_kind" if dtype.kind == "f" else "unsafe", order="C")


def _replay(call: TracedCall, values: Sequence[Operand]) -> Tree:
    """The graph of a traced call, built again on other values of its inputs."""
    pairs = zip(call.inputs.values(), values, strict=True)
    nodes = [leaf for leaf in call.leaves if isinstance(leaf, Node)]
    found = iter(substitute(nodes, {node: as_cotangent(x, node) for node, x in pairs}))
    return call.structure.build(
        result_tensor(next(found)) if isinstance(leaf, Node) else leaf for leaf in call.leaves
    )


def checked_argnums(argnums: Any) -> Argnums:
    """`argnums` as an int or a tuple of ints."""
    is_sequence = isinstance(argnums, tuple | list | range)
    numbers = tuple(argnums) if is_sequence else (argnums,)
    if not numbers or not all(type(n) is int or isinstance(n, np.integer) for n in numbers):
        raise TypeError(f"argnums must be an int or a tuple of ints, not {argnums!r}")
    return tuple(map(int, numbers)) if is_sequence else int(numbers[0])


def float_arguments(args: Sequence[Tree]) -> list[int]:
    """The positions of those that hold a float. If none does, the first is there to be refused."""
    positions = [i for i, x in enumerate(args) if any(map(is_float, flatten_tree(x)[0]))]
    return positions or positions_of(0, len(args))


def _backward_pass(
    targets: Sequence[Node],
    seeds: Sequence[Node],
    sources: Sequence[Node],
    also: Sequence[Node] = (),
) -> tuple[list[Node], list[Node]]:
    """The stabilised (*targets, *also), and each source's cotangent, zero where none reaches it."""
    from gradsmith.rewrite.autodiff.differentiate import backpropagate

    values, found = backpropagate(targets, seeds, sources, also=also)
    pairs = zip(found, sources, strict=True)
    return values, [g or known_zeros.node(type=source.type) for g, source in pairs]


def _differentiated(
    f: Function, argnums: Argnums, check: Callable[[ArgumentTrace], None]
) -> Function:
    """A function that gives f's result and the gradient of the sum of its first leaf."""

    def run(*args: Tree, **kwargs: Tree) -> tuple[Tree, Tree]:
        trace = ArgumentTrace(f, args, kwargs, positions_of(argnums, len(args)))
        check(trace)
        target, *aux = trace.outputs.values()
        if target.type.dtype.kind == "c":
            raise TypeError(
                "a gradient needs a real output; return np.abs or .real of it, or use gs.vjp"
            )
        trace.check_meaning([target])
        if target.type.dtype.kind == "f":
            values, found = _backward_pass(
                [target], [filled_node(1, *target.tensor_type)], trace.sources, aux
            )
        else:
            values, found = [target, *aux], [known_zeros.node(type=x.type) for x in trace.sources]
        # Of an elementwise function, each slope belongs to one value.
        is_elementwise = all(x.type.shape == target.type.shape for x in trace.sources)
        trace.vary(trace.sources)
        found = trace.marked(found, values[0], target.type.ndim if is_elementwise else 0)
        nodes = trace.finish([*values, *found])
        tensors = [result_tensor(node) for node in nodes[len(values) :]]
        gradients = trace.per_argument(tensors, as_copies=True)
        gradient = tuple(gradients) if isinstance(argnums, tuple) else gradients[0]
        return trace.build(nodes[: len(values)]), gradient

    return run


def _require_array(trace: ArgumentTrace, structure: Structure | None = None) -> None:
    structure = structure or trace.structure
    if structure != LEAF or 0 not in trace.outputs:
        kind = structure.kind or type(trace.leaves[0])
        raise TypeError(
            f"the function must return a number, not a {kind.__name__}; to return more beside "
            "it, pass has_aux=True and return (value, aux)"
        )


@Interface(takes_argnums=True, result_parts=lambda *_: ("value", "grad"))
def _value_and_grad(f: Function, argnums: Argnums, has_aux: bool) -> Function:
    def check(trace: ArgumentTrace) -> None:
        structure = trace.structure
        if has_aux and (structure.kind not in (tuple, list) or len(structure.children) != 2):
            raise TypeError("with has_aux=True the function must return a pair: (value, aux)")
        _require_array(trace, structure.children[0] if has_aux else structure)
        shape = trace.outputs[0].type.shape
        if any(dim != 1 for dim in shape):
            raise NotScalarError(
                f"a gradient needs a scalar output, not one of shape {shape}; sum it, or use "
                "gs.elementwise_grad or gs.jacobian"
            )

    return _differentiated(f, argnums, check)


class NotScalarError(ShapeError, TypeError):
    """Also a TypeError, which is what autograd and JAX raise here."""


@Interface(takes_argnums=True, result_parts=lambda _, aux: ("grad", "aux") if aux else ("grad",))
def _grad(f: Function, argnums: Argnums, has_aux: bool) -> Function:
    both = _value_and_grad(f, argnums, has_aux)

    def run(*args: Tree, **kwargs: Tree) -> Tree:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return run


@Interface(takes_argnums=True, result_parts=lambda _: ("grad",))
def _elementwise_grad(f: Function, argnums: Argnums) -> Function:
    both = _differentiated(f, argnums, _require_array)
    return lambda *args, **kwargs: both(*args, **kwargs)[1]


def as_cotangent(value: Operand, node: Node) -> Node:
    """A user's cotangent for `node`, with its type."""
    tensor = as_tensor(value)
    if tensor.dtype.kind == "c" and node.type.dtype.kind != "c":
        raise TypeError("the cotangent of a real value must be real")
    return conform(cast_to(tensor, node.type.dtype), node.type.shape)._node


def _vjp(f: Function) -> Function:
    def run(*args: Tree) -> tuple[Tree, Function]:
        positions = float_arguments(args)
        trace = ArgumentTrace(f, args, {}, positions)
        targets = {i: x for i, x in trace.outputs.items() if x.type.dtype.kind in "fc"}
        trace.check_meaning([*targets.values()])
        trace.vary(trace.sources)
        # Keeps the operands, and what the function closed over, usable in an inner body.
        outer = [Tensor(node) for node in (*trace.operands, *trace.scope.captured)]
        results = dict(zip(trace.outputs, trace.finish([*trace.outputs.values()]), strict=True))

        def pullback(g: Tree) -> tuple[Tree, ...]:
            leaves = _matching(trace.structure, g)
            for tensor in outer:
                tensor._storage.read()
            given = {
                i: as_cotangent(leaves[i], results[i]) for i in targets if leaves[i] is not None
            }
            seeds = [new_variable("g", targets[i].type) for i in given]
            values, found = _backward_pass([targets[i] for i in given], seeds, trace.sources)
            found = trace.marked(found, as_one(values)) if values else found
            found = trace.substitute(found, dict(zip(seeds, given.values(), strict=True)))
            cotangents = trace.per_argument([*map(result_tensor, found)])
            trees = dict(zip(positions, cotangents, strict=True))
            return tuple(trees.get(i) for i in range(len(args)))

        return trace.build([*results.values()]), pullback

    return run


def _output(f: Function) -> Function:
    return lambda *args: _vjp(f)(*args)[0]


@Interface(leading_arguments=("g",))
def _pullback(f: Function) -> Function:
    return lambda g, *args: _vjp(f)(*args)[1](g)
