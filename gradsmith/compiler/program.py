"""One compilation: a call traced into a graph, lowered, and turned into code."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gradsmith.backends.common.routine import backend_named
from gradsmith.capture import Recording
from gradsmith.capture.outside.guards import same_numbers
from gradsmith.capture.pandas_objects import labelled
from gradsmith.capture.tracing import COMPILATION, Compilation, Function, Pairs, is_written
from gradsmith.compiler.naming import Namer, argument_names, identifier
from gradsmith.compiler.signature import Opaque, Signature, Traced, is_static_value
from gradsmith.symbolic.errors import Concern, TraceError
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.leaves import new_variable, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.tracer.lengths import with_fixed_lengths_as_fallback
from gradsmith.symbolic.tracer.path_joins import is_numeric
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor
from gradsmith.symbolic.tracer.traced_ints import (
    Input,
    TracedInts,
    decided_by_ints,
    is_computed_from_ints,
)
from gradsmith.symbolic.trees import Structure, flatten_tree

if TYPE_CHECKING:
    from gradsmith.backends.common.routine import Routine
    from gradsmith.compiler.int_promotion import Promotion
    from gradsmith.rewrite.lower import Lowering
    from gradsmith.rewrite.session import Session
    from gradsmith.symbolic.tracer.int_guard import IntGuard


@dataclasses.dataclass
class Traces:
    """A call as a graph."""

    signature: Signature
    parameters: list[str]  # the names of the positional and then the keyword arguments
    inputs: dict[str, Node]  # the traced leaves, then the captured values
    leaves: list[Any]  # of the result: nodes, and static values
    structure: Structure
    effects: Node | None = None
    written: dict[int, Node] = dataclasses.field(default_factory=dict)  # by position in `inputs`
    overwritten: list[int] = dataclasses.field(default_factory=list)
    captured: int = 0
    reader: Callable[[Any], Any] | None = None
    backend: str | None = None
    frozen: dict[int, Any] = dataclasses.field(default_factory=dict)  # inputs' values relied on
    outside_ints: dict[str, int] = dataclasses.field(default_factory=dict)
    # The answers that `is` gave, for pairs of inputs' positions or floats.
    identities: list[tuple[Pairs, bool]] = dataclasses.field(default_factory=list)
    int_guard: IntGuard | None = None
    concerns: tuple[Concern, ...] = ()

    def suits(self, inputs: Sequence[Any]) -> bool:
        """Whether what tracing relied on, beyond their types, holds for these inputs too."""

        def found(side: Any) -> Any:
            return inputs[side] if type(side) is int else side

        guard = self.int_guard
        if guard is not None and not guard.function()(*[inputs[i] for i in guard.positions]):
            return False
        return all(same_numbers(inputs[i], x) for i, x in self.frozen.items()) and all(
            all(found(a) is found(b) for a, b in pairs) is answer
            for pairs, answer in self.identities
        )

    def outputs(self) -> list[Node]:
        """The run-time checks, the nodes of the result, and then what was written."""
        candidates = (self.effects, *self.leaves, *self.written.values())
        return [node for node in candidates if isinstance(node, Node)]


def subject_of(function: Any, signature: Signature, values: Sequence[Any]) -> Any:
    """All that a call can read outside values from."""
    objects = [x for x, leaf in zip(values, signature.leaves, strict=True) if type(leaf) is Opaque]
    return (function, *objects) if objects else function


def input_values(signature: Signature, values: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
    """The value of each input of a program, from a call's leaves and what it reads outside."""
    pairs = zip(values, signature.leaves, strict=True)
    traced = [x.array if leaf.labels else x for x, leaf in pairs if isinstance(leaf, Traced)]
    return [*traced, *captured]


@with_fixed_lengths_as_fallback
def trace_call(
    function: Any,
    traceable: Function,
    signature: Signature,
    values: Sequence[Any],
    skip: Sequence[str],
    promotion: Promotion,
) -> Traces:
    """Trace `traceable`, which is the user's `function` transformed, on a call's leaves.

    `skip` names the arguments that the transformations put before the function's own.
    """
    signature = promotion.applied_to(signature)
    changing = {key for key in promotion.ints if isinstance(key, str)}
    namer = Namer()
    parameters, names = argument_names(function, signature.structure, namer, skip)
    compilation = Compilation()
    token = COMPILATION.set(compilation)
    try:
        with Scope(isolated=True) as scope:
            scope.checks_sizes = True
            inputs: dict[str, Tensor] = {}
            arguments: dict[Node, Input] = {}
            given = list(values)
            for i, (name, leaf) in enumerate(zip(names, signature.leaves, strict=True)):
                if isinstance(leaf, Traced):
                    node = new_variable(name, leaf.type)
                    arguments[node] = Input(i, values[i]) if i in promotion.ints else Input()
                    given[i] = inputs[name] = Tensor(node, leaf.form, row_major=leaf.row_major)
                    if leaf.labels is not None:
                        given[i] = labelled(given[i], leaf.labels)
            args, kwargs = signature.structure.build(given)
            subject = subject_of(function, signature, values)

            storages = [x._storage for x in inputs.values()]
            passed = dict(zip(storages, input_values(signature, values, ()), strict=True))
            compilation.given = lambda: (
                passed | {x.tensor._storage: x.value for x in recording.inputs}
            )
            ints = TracedInts(
                lambda node: arguments.get(node) or _outside_input(node, recording, changing),
                unread=promotion.unread,
            )
            with (
                Recording(subject, changing) as recording,
                ints.watching(scope) if promotion.ints else contextlib.nullcontext(),
            ):
                leaves, structure = flatten_tree(traceable(*args, **kwargs))
                leaves = list(map(_as_if_compiled_in, leaves))
            _refuse_changed_containers((args, kwargs), given, signature.structure)
            inputs.update({namer.fresh(item.name): item.tensor for item in recording.inputs})
            arrays = {i: x for i, x in enumerate(inputs.values()) if x._form is Form.ARRAY}
            written = {i: x._node for i, x in arrays.items() if is_written(x)}
            position = {x._storage: i for i, x in enumerate(inputs.values())}
            variables = {name: x._storage.initial for name, x in inputs.items()}
            traces = Traces(
                signature,
                parameters,
                variables,
                [result_leaf(leaf) for leaf in leaves],
                structure,
                None if scope.effects.node is scope.effects.initial else scope.effects.node,
                written,
                [
                    i
                    for i, x in arrays.items()
                    if i in written or x._storage in compilation.overwritten
                ],
                len(recording.inputs),
                recording.reader(),
                compilation.backend,
                {
                    i: compilation.frozen[x]
                    for i, x in enumerate(variables.values())
                    if x in compilation.frozen
                },
                recording.ints,
                [
                    (tuple((position.get(a, a), position.get(b, b)) for a, b in pairs), answer)
                    for pairs, answer in compilation.identities.items()
                ],
                concerns=tuple(compilation.concerns),
            )
            if promotion.ints:
                traces.int_guard = ints.finish(list(variables.values()), traces.outputs())
            return traces
    finally:
        COMPILATION.reset(token)


def _outside_input(node: Node, recording: Recording, changing: Collection[str]) -> Input | None:
    for item in recording.inputs:
        if item.variable is node:
            is_int = item.name in changing and isinstance(item.value, int | np.integer)
            return Input(item.name, item.value) if is_int else Input(is_outside=True)
    return None


def _as_if_compiled_in(leaf: Any) -> Any:
    """A Python bool is returned as such only if it is known."""
    is_python = isinstance(leaf, Tensor) and leaf._form is Form.PYTHON
    if is_python and is_computed_from_ints(leaf) and leaf.dtype == bool:
        return decided_by_ints(leaf)
    return leaf


def _refuse_changed_containers(tree: Any, leaves: Sequence[Any], structure: Structure) -> None:
    now, structure_now = flatten_tree(tree)
    if structure_now != structure or any(a is not b for a, b in zip(now, leaves, strict=True)):
        raise TraceError(
            "the function changes a list, dict or dataclass that it was passed, which compiled "
            "code cannot do; return the new value, or write into the array (a[...] = value)"
        )


def result_leaf(leaf: Any) -> Any:
    if is_numeric(leaf) and type(leaf) is not bool:
        return as_tensor(leaf)._node
    if isinstance(leaf, str) and "<traced " in leaf:
        raise TraceError("text that shows a traced value cannot be returned; return the value")
    if not is_static_value(leaf):
        if hasattr(type(leaf), "free_symbols"):
            return as_tensor(leaf)._node
        what = type(leaf).__name__ + (f" of {leaf.dtype}" if isinstance(leaf, np.ndarray) else "")
        raise TraceError(
            f"a compiled function cannot return a {what}; return arrays and "
            "numbers, in tuples, lists, dicts, named tuples or dataclasses"
        )
    return leaf


@dataclasses.dataclass
class Program:
    """A traced call, lowered and emitted by a back end."""

    name: str
    traces: Traces
    session: Session
    lowering: Lowering
    routine: Routine
    backend: str
    prefix: str  # starts every name that the module adds around the routine


def require_inputs(outputs: Iterable[Node], inputs: Iterable[Node]) -> None:
    known = set(inputs)
    for node in topological_order(outputs):
        if node.op is variable and node not in known:
            raise TraceError(
                f"the result needs the symbolic tensor {node.attrs.name!r}; list it among the "
                "inputs of gs.function, or pass it as an argument"
            )


def build_program(
    name: str, traces: Traces, session: Session, backend_name: str, result_names: Sequence[str]
) -> Program:
    """Lower and emit. The routine's results line up with `traces.outputs()`."""
    from gradsmith.rewrite.lower import lower

    require_inputs(traces.outputs(), traces.inputs.values())
    backend = backend_named(backend_name)
    inputs = list(traces.inputs)
    namer = Namer([*inputs, *traces.parameters])
    name = namer.fresh(f"{name}_" if hasattr(builtins, identifier(name)) else name)
    prefix = "_gs_"
    while any(taken.startswith(prefix) for taken in namer.taken):
        prefix += "_"
    pairs = zip(result_names, traces.leaves, strict=True)
    labels = ["checked"] if traces.effects else []
    labels += [label for label, leaf in pairs if isinstance(leaf, Node)]
    labels += [f"new_{inputs[i]}" for i in traces.written]
    taken = sorted(namer.taken - set(inputs))
    lowering = lower(traces.outputs(), cost=backend.cost)
    named = [(namer.fresh(n), x) for n, x in zip(labels, lowering.outputs, strict=True)]
    with session.stage("emit"):
        routine = backend.emit(traces.inputs, named, taken)
    return Program(name, traces, session, lowering, routine, backend_name, prefix)
