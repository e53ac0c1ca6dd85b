"""`gs.function`: a symbolic graph as a compiled function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

import numpy as np

from gradsmith.api.compiled import Compiled
from gradsmith.api.symbolic_graphs import as_input, listed
from gradsmith.api.symbolic_marks import differentiations_behind, with_marks
from gradsmith.capture.tracebacks import hides_our_frames
from gradsmith.capture.tracing import STANDS_FOR, result_tensor
from gradsmith.compiler.cache import SHARED, Family, Variant, unshared_family
from gradsmith.compiler.call_tracing import result_leaf
from gradsmith.compiler.naming import Namer, signature_of
from gradsmith.compiler.options import Keywords, Options
from gradsmith.compiler.pipeline import compile_call
from gradsmith.compiler.program import TracedCall, require_inputs
from gradsmith.compiler.signature import Signature, Traced
from gradsmith.compiler.transformed import Transformed
from gradsmith.rewrite.session import Differentiation, current_session
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Dim, map_expressions, symbols_of
from gradsmith.symbolic.ir.graph import Body, bodies_of, rebuild, substitute, topological_order
from gradsmith.symbolic.ir.leaves import dim_of, new_variable, numeric_array, variable
from gradsmith.symbolic.ir.node import Node, make_node
from gradsmith.symbolic.ir.notes import inherit
from gradsmith.symbolic.ir.types import FLOAT, INT, Array, TensorType
from gradsmith.symbolic.ops.shape import cast_to, conform
from gradsmith.symbolic.tracer.tensor import Form, as_tensor, contains_tensor
from gradsmith.symbolic.trees import Tree, flatten_tree

if TYPE_CHECKING:
    import sympy

    from gradsmith.api.lowered import Lowered


@hides_our_frames
def function(inputs: Tree, outputs: Tree, **keywords: Unpack[Keywords]) -> Compiled:
    """Compile `outputs` as a function of `inputs`. One compilation serves every named size.

    Parameters
    ----------
    inputs : list of tensors
        The arguments, which are converted to these dtypes and never changed.
    outputs : tensor, or a nest of them
    **keywords
        As for `jit`.

    Examples
    --------
    >>> x = gs.tensor("x", ("n",))
    >>> gs.function([x], x.sum())([1, 2, 3])
    np.float64(6.0)
    """
    options = Options.checked(**keywords)
    if options.dynamic:
        raise TypeError("gs.function takes no dynamic=; name the sizes in its inputs' shapes")
    graph = _Graph([as_input(x) for x in listed(inputs)], outputs)
    return _CompiledGraph(Transformed(graph, (), options))


class _Graph:
    """Outputs and their inputs. Called on tensors, it gives a copy of itself built on them."""

    differentiations: Sequence[Differentiation] = ()  # by `gs.gradients`; a pickle has none

    def __init__(self, inputs: Sequence[Node], outputs: Tree) -> None:
        if len({node.identity for node in inputs}) < len(inputs):
            raise ValueError("a tensor is listed twice among the inputs")
        namer = Namer()
        self.inputs = {}
        for node in inputs:
            name = namer.fresh(node.attrs.name if node.op is variable else "x")
            self.inputs[name] = new_variable(name, node.type)
            if node.op is variable:
                STANDS_FOR[self.inputs[name]] = node
        leaves, self.structure = flatten_tree(outputs)
        leaves = [result_leaf(leaf) for leaf in leaves]
        nodes = [leaf for leaf in leaves if isinstance(leaf, Node)]
        self.differentiations = differentiations_behind(nodes)
        fed = {node.identity: x for node, x in zip(inputs, self.inputs.values(), strict=True)}
        nodes = with_marks(nodes, fed)
        cuts = {n: fed[n.identity] for n in topological_order(nodes) if n.identity in fed}
        nodes = substitute(nodes, cuts)
        require_inputs(nodes, self.inputs.values())
        # Without labels, so that a copy of this graph shares no tensor's identity with it.
        moved: dict[Node, Node] = {}
        for node in topological_order(nodes):
            moved[node] = rebuild(node, moved, label=0)
        remaining = (moved[node] for node in nodes)
        self.leaves = [next(remaining) if isinstance(x, Node) else x for x in leaves]
        self.__name__ = self.__qualname__ = "function"
        self.__signature__ = signature_of(self.inputs)

    def __getstate__(self) -> tuple[list[Node], dict[str, object]]:
        # With its operands listed before each node, pickle need not recurse on the depth.
        state = {name: x for name, x in vars(self).items() if name != "differentiations"}
        return topological_order(x for x in self.leaves if isinstance(x, Node)), state

    def __setstate__(self, state: tuple[list[Node], dict[str, object]]) -> None:
        vars(self).update(state[1])

    def as_traced_call(self) -> TracedCall:
        current_session().differentiations += self.differentiations
        # The arguments that need no conversion, and so take the quick way.
        forms = {FLOAT: Form.PYTHON, INT: Form.PYTHON}
        types = [node.tensor_type for node in self.inputs.values()]
        leaves = tuple(
            Traced(x, Form.ARRAY if x.shape else forms.get(x, Form.SCALAR)) for x in types
        )
        signature = Signature(flatten_tree((tuple(self.inputs), {}))[1], leaves)
        return TracedCall(signature, [*self.inputs], self.inputs, self.leaves, self.structure)

    def bind(self, args: Sequence[Tree], kwargs: dict[str, Tree]) -> Sequence[Tree]:
        if kwargs or len(args) != len(self.inputs):
            return self.__signature__.bind(*args, **kwargs).args
        return args

    def __call__(self, /, *args: Tree, **kwargs: Tree) -> Tree:
        given = [as_tensor(x) for x in self.bind(args, kwargs)]
        sizes = _solve_sizes(
            [x.tensor_type for x in self.inputs.values()], [x._type for x in given]
        )
        nodes = [*self.inputs.values(), *[x for x in self.leaves if isinstance(x, Node)]]
        nodes = _with_sizes(nodes, sizes) if sizes else nodes
        replacements = {}
        for (name, _), node, x in zip(self.inputs.items(), nodes, given, strict=False):
            _check_cast(name, x.dtype, node.type.dtype)
            replacements[node] = conform(cast_to(x, node.type.dtype), node.type.shape)._node
        results = iter(substitute(nodes[len(given) :], replacements))
        return self.structure.build(
            result_tensor(next(results)) if isinstance(x, Node) else x for x in self.leaves
        )


def _solve_sizes(declared: Sequence[TensorType], given: Sequence[TensorType]) -> dict[Dim, Dim]:
    """The value of each named size, from the first dimension that fixes it."""
    pairs = [p for a, b in zip(declared, given, strict=True) for p in zip(a.shape, b.shape)]  # noqa: B905
    sizes: dict[Dim, Dim] = {}
    for dim, have in sorted(pairs, key=lambda pair: len(symbols_of(pair[0]))):
        unknown = [symbol for symbol in symbols_of(dim) if symbol not in sizes]
        if len(unknown) == 1 and not isinstance(dim, int):
            dim = dim.xreplace(sizes)
            slope = dim.diff(unknown[0])
            size = (have - dim.xreplace({unknown[0]: 0})) / slope
            if not slope.is_Integer or size.is_integer is False or size.is_negative:
                raise ShapeError(f"an axis of length {have} does not fit the size {dim}")
            sizes[unknown[0]] = size
    return sizes


def _with_sizes(outputs: Sequence[Node], sizes: dict[Dim, Dim]) -> list[Node]:
    """`outputs` with other values for the named sizes."""
    moved: dict[Node, Node] = {}

    def resize(dim: sympy.Expr) -> Dim:
        own = {s: dim_of(moved[s.definer]) for s in symbols_of(dim) if hasattr(s, "definer")}
        return dim.xreplace({**sizes, **own})

    for node in topological_order(outputs):
        bodies = {}
        for name, body in bodies_of(node).items():
            nodes = _with_sizes([*body.parameters, *body.outputs], sizes)
            bodies[name] = Body(nodes[: len(body.parameters)], nodes[len(body.parameters) :])
        attrs = map_expressions(resize, node.attrs).replace(**bodies)
        operands = tuple(moved[operand] for operand in node.operands)
        kind = map_expressions(resize, node.type)
        origin = node.origin  # making the same node again may clear it
        moved[node] = make_node(node.op, operands, attrs, kind, node.label)
        moved[node].origin = origin
        inherit(moved[node], node)
    return [moved[node] for node in outputs]


def _check_cast(name: str, have: np.dtype, wanted: np.dtype) -> None:
    if not np.can_cast(have, wanted, "same_kind") and not (have.kind == "i" and wanted.kind == "u"):
        raise TypeError(f"{name} holds {wanted}, and {have} cannot be converted to that")


def _converted(value: object, name: str, kind: TensorType) -> Array:
    array = numeric_array(value)
    if array.dtype != kind.dtype:
        _check_cast(name, array.dtype, kind.dtype)
        array, given = array.astype(kind.dtype), array
        if kind.dtype.kind in "iu" and (array != given).any():
            raise OverflowError(
                f"{name} holds {kind.dtype}, and was given a number outside its range"
            )
    dims = zip(kind.shape, array.shape, strict=False)
    if array.ndim != kind.ndim or any(type(dim) is int and dim != have for dim, have in dims):
        raise ShapeError(f"{name} must have shape {kind.shape}, not {array.shape}")
    return array if array.ndim else array[()]


class _CompiledGraph(Compiled):
    """Has one compilation for a back end, whose signature the inputs state."""

    _function: _Graph

    def _new_family(self) -> Family:
        return unshared_family()  # gs.jit of the same graph compiles for each shape

    def _call_slowly(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Tree:
        graph = self._function
        args = tuple(graph.bind(args, kwargs))
        if contains_tensor(args):
            return self._target.inline(args, {})
        pairs = zip(args, graph.inputs.items(), strict=True)
        values = [_converted(value, name, node.tensor_type) for value, (name, node) in pairs]
        return self._only_variant().code(*values)

    def _lower(self, args: tuple[Tree, ...], kwargs: dict[str, Tree], bound: int) -> Lowered:
        from gradsmith.api.lowered import Lowered

        return Lowered(self._only_variant())

    def _only_variant(self) -> Variant:
        family = self._family
        found = family.current()
        if not found:
            with family.lock, SHARED.turn():
                found = family.current()
                if not found:
                    variant = compile_call(self._target, self._function.as_traced_call)
                    family.add(variant)
                    return variant
        family.hits += 1
        family.use(found[0])
        return found[0]
