"""The first stage: running a call on tensors, to get its graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

import gradsmith.solvers  # noqa: F401  (arranges for their late loading)
from gradsmith.backends.common.module import BUILT_IN_NAMES
from gradsmith.capture import Recording
from gradsmith.capture.outside.generators import GeneratorState
from gradsmith.capture.outside.write_back import plan_write_back
from gradsmith.capture.pandas_objects import labelled
from gradsmith.capture.runtime.recorded_lists import with_unrolling_as_fallback
from gradsmith.capture.runtime.run_time_calls import with_run_time_calls
from gradsmith.capture.tracing import COMPILATION, Compilation, is_written
from gradsmith.compiler.int_promotion import IntTracer, Promotion
from gradsmith.compiler.naming import Namer, argument_names
from gradsmith.compiler.program import TracedCall
from gradsmith.compiler.signature import Arguments, Traced, is_static_value
from gradsmith.compiler.transformed import Transformed
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.notes import Note, Rank, add_note, note_of
from gradsmith.symbolic.tracer.lengths import with_fixed_lengths_as_fallback
from gradsmith.symbolic.tracer.path_joins import is_numeric
from gradsmith.symbolic.tracer.paths import CallFails, Path, with_pathless_calls_as_fallback
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor
from gradsmith.symbolic.trees import OPEN_OBJECTS, Structure, Tree, flatten_tree


@with_fixed_lengths_as_fallback
@with_unrolling_as_fallback
@with_run_time_calls
@with_pathless_calls_as_fallback
def trace_call(
    target: Transformed,
    arguments: Arguments,
    promotion: Promotion,
    corrections: Mapping[int, int] | None = None,
) -> TracedCall:
    """Call `target` with a variable in place of each array, float and promoted int."""
    arguments = arguments._replace(signature=promotion.applied_to(arguments.signature))
    signature = arguments.signature
    namer = Namer()
    parameters, names = argument_names(target.parameter_names(), signature.structure, namer)
    compilation, ints = Compilation(), IntTracer(promotion)
    token, objects_token = COMPILATION.set(compilation), OPEN_OBJECTS.set({})
    try:
        with Scope(isolated=True, runs_once=True) as scope:
            scope.checks_sizes = True
            path = Path(compilation.input_values, corrections or {})
            scope.follow_value, compilation.present_value = path.follow, path.value
            compilation.comparisons = path.comparisons
            inputs: dict[str, Tensor] = {}
            given = list(arguments.values)
            for i, (name, leaf) in enumerate(zip(names, signature.leaves, strict=True)):
                if isinstance(leaf, Traced):
                    node = new_variable(name, leaf.type)
                    add_note(node, Note(None, name, Rank.ALIAS))
                    ints.add_argument(node, i, given[i])
                    tensor = inputs[name] = Tensor(node, leaf.form, row_major=leaf.row_major)
                    given[i] = tensor if leaf.labels is None else labelled(tensor, leaf.labels)
            args, kwargs = signature.structure.build(given)
            storages = [x._storage for x in inputs.values()]
            passed = dict(zip(storages, arguments.traced_values(), strict=True))
            compilation.given = lambda: (
                passed | {x.tensor._storage: x.value for x in recording.inputs}
            )

            with (
                Recording(arguments.subject(target.function), promotion.outside) as recording,
                ints.watching(scope, recording),
            ):
                leaves, structure = flatten_tree(target.traceable()(*args, **kwargs))
                leaves = list(map(ints.as_if_compiled_in, leaves))
                _refuse_changed_containers((args, kwargs), given, signature.structure)
                write_back = plan_write_back(recording, inputs.values(), leaves)

            inputs = {_input_name(name, x, parameters, namer): x for name, x in inputs.items()}
            inputs.update({namer.fresh(item.name): item.tensor for item in recording.inputs})
            variables = {name: x._storage.initial for name, x in inputs.items()}
            results = list(map(result_leaf, leaves))
            call = TracedCall(signature, parameters, variables, results, structure)
            if scope.effects.node is not scope.effects.initial:
                call.effects = scope.effects.node
            call.captured, call.reader = len(recording.inputs), recording.reader()
            call.outside_ints, call.write_back = recording.ints, write_back
            call.changing = frozenset(recording.changing_labels())
            _note_inputs(call, list(inputs.values()), compilation)
            call.int_guard = ints.guard(call)
            call.backend, call.concerns = compilation.backend, tuple(compilation.concerns)
            call.followed, call.recheck = tuple(path.followed), compilation.recheck
            return call
    except CallFails as failure:
        raise failure.error from None
    finally:
        COMPILATION.reset(token)
        OPEN_OBJECTS.reset(objects_token)


def _input_name(name: str, tensor: Tensor, parameters: Sequence[str], namer: Namer) -> str:
    """A leaf of an argument takes the name that the function unpacks it into."""
    note = note_of(tensor._storage.initial)
    is_free = note.name not in namer.taken and note.name not in BUILT_IN_NAMES
    is_unpacked = name not in parameters and note.rank >= Rank.ASSIGNED
    return namer.fresh(note.name) if is_unpacked and is_free else name


def _note_inputs(call: TracedCall, inputs: Sequence[Tensor], compilation: Compilation) -> None:
    """Record which inputs the trace wrote into, took the value of, or compared with `is`."""
    given = compilation.given()
    for i, tensor in enumerate(inputs):
        storage = tensor._storage
        if tensor._form is Form.ARRAY:
            if is_written(tensor):
                call.written[i] = tensor._node
            if isinstance(given.get(storage), GeneratorState):
                call.generators.append(i)
            elif is_written(tensor) or storage in compilation.overwritten:
                call.overwritten.append(i)
        if storage.initial in compilation.frozen:
            call.frozen[i] = compilation.frozen[storage.initial]
    position = {tensor._storage: i for i, tensor in enumerate(inputs)}
    for pairs, answer in compilation.identities.items():
        by_position = tuple((position.get(a, a), position.get(b, b)) for a, b in pairs)
        call.identities.append((by_position, answer))


def _refuse_changed_containers(tree: Tree, leaves: Sequence[object], structure: Structure) -> None:
    now, structure_now = flatten_tree(tree)
    if structure_now != structure or any(a is not b for a, b in zip(now, leaves, strict=True)):
        raise TraceError(
            "the function changes a list, dict or dataclass that it was passed, which compiled "
            "code cannot do; return the new value, or write into the array (a[...] = value)"
        )


def result_leaf(leaf: object) -> object:
    """A leaf of a result as a node, or as it is if it is static."""
    if is_numeric(leaf) and type(leaf) is not bool:
        return as_tensor(leaf)._node
    if isinstance(leaf, str) and "<traced " in leaf:
        raise TraceError("text that shows a traced value cannot be returned; return the value")
    if is_static_value(leaf):
        return leaf
    if hasattr(type(leaf), "free_symbols"):
        return as_tensor(leaf)._node
    what = type(leaf).__name__ + (f" of {leaf.dtype}" if isinstance(leaf, np.ndarray) else "")
    raise TraceError(
        f"a compiled function cannot return a {what}; return arrays and "
        "numbers, in tuples, lists, dicts, dataclasses or classes given to gs.register_tree"
    )
