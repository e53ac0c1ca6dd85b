"""What transformations share: tracing a function on fresh variables, then substituting back."""

from __future__ import annotations

import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

import gradsmith.rewrite.rules  # a constant composite has a value only by its rule
import gradsmith.symbolic.scipy_api  # noqa: F401  (registers NumPy's calls)
from gradsmith.capture import accuracy_warnings
from gradsmith.capture.outside.kept_values import KeptValues
from gradsmith.capture.outside.objects import is_constant, is_float
from gradsmith.capture.outside.plain_objects import with_objects_opened
from gradsmith.symbolic.errors import Concern, Location, TraceError, user_location
from gradsmith.symbolic.ir.graph import substitute, topological_order
from gradsmith.symbolic.ir.leaves import known_zeros, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import Note, Rank, add_note, note_of
from gradsmith.symbolic.ir.types import Function, Type, carries_gradient
from gradsmith.symbolic.ops.control import check
from gradsmith.symbolic.ops.recheck_marks import derivative, varied
from gradsmith.symbolic.scipy_api.scipy_sparse import SparseMatrix
from gradsmith.symbolic.tracer.path_joins import is_numeric
from gradsmith.symbolic.tracer.paths import Comparison, PathChanged
from gradsmith.symbolic.tracer.scope import Scope, Storage, current_scope
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor, snapshot
from gradsmith.symbolic.trees import OPENED, Structure, flatten_tree, is_record

T = TypeVar("T")
Argnums = int | tuple[int, ...]
Pairs = tuple[tuple[Any, Any], ...]

# What each fresh variable is later replaced by, so that a derivation can speak of that instead.
STANDS_FOR: weakref.WeakKeyDictionary[Node, Node] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class Compilation:
    """What inner transformations tell the outermost one."""

    backend: str | None = None
    recheck: str | None = None
    # Arrays of which a private copy was written, so that no other argument may overlap them.
    overwritten: set[Storage] = dataclasses.field(default_factory=set)
    given: Callable[[], dict[Storage, Any]] = dict  # this call's value of each input so far
    present_value: Callable[[Node], np.ndarray | None] = lambda _: None  # see `Path.value`
    comparisons: Callable[[], Iterable[Comparison]] = tuple  # see `Path.comparisons`
    frozen: dict[Node, Any] = dataclasses.field(default_factory=dict)
    # By id: each private copy that a transformation made, and the tensor that it stands for.
    copies: dict[int, tuple[Tensor, Tensor]] = dataclasses.field(default_factory=dict)
    identities: dict[Pairs, bool] = dataclasses.field(default_factory=dict)
    concerns: dict[Concern, None] = dataclasses.field(default_factory=dict)
    assignments: dict[tuple[int, str], Location | None] = dataclasses.field(default_factory=dict)
    differentiated: list[Node] = dataclasses.field(default_factory=list)  # where, so far
    level: int = 0  # the highest of the derivatives in the function that is being traced

    def input_values(self) -> dict[Node, object]:
        return {storage.initial: value for storage, value in self.given().items()}

    def are_same_objects(self, pairs: Pairs) -> bool | None:
        """None unless all are floats or inputs. A call with another answer compiles again."""
        given = self.given()
        if not all(type(x) is float or x in given for pair in pairs for x in pair):
            return None
        answer = all(given.get(a, a) is given.get(b, b) for a, b in pairs)
        return self.identities.setdefault(pairs, answer)


COMPILATION: contextvars.ContextVar[Compilation | None] = contextvars.ContextVar(
    "compilation", default=None
)


def frozen_value(node: Node) -> np.ndarray | None:
    """This call's value of `node`, if it is an input. A call with another value compiles again."""
    compilation = COMPILATION.get()
    value = compilation.input_values().get(node) if compilation else None
    if compilation is None or value is None:
        return None
    return compilation.frozen.setdefault(node, np.array(value))


def note_assignment(owner: object, name: str) -> None:
    """Remember the line that sets an attribute, in case a derivative drops the new value."""
    compilation = COMPILATION.get()
    if compilation is not None and is_record(owner):
        compilation.assignments[id(owner), name] = user_location()


def _report(concerns: Iterable[Concern]) -> None:
    compilation = COMPILATION.get()
    for concern in concerns:
        if compilation is None:
            concern.warn()
        else:
            compilation.concerns[concern] = None


def is_tracing(*trees: object) -> bool:
    """Whether a call with these arguments builds a graph, instead of computing."""
    if current_scope() is not None:
        return True
    return any(isinstance(leaf, Tensor) for leaf in flatten_tree(trees)[0])


def like(model: Tensor, node: Node) -> Tensor:
    """A new tensor for `node` that promotes and is laid out as `model` is."""
    result = Tensor(node, model._form, row_major=model._row_major)
    is_dressed = model._dressing and node.type == model._type
    return model._dressing.put_on(result) if is_dressed else result


def private_copy(original: Tensor, node: Node) -> Tensor:
    """What a transformed function gets for `original`, so that its writes stay its own."""
    result, compilation = like(original, node), COMPILATION.get()
    if compilation is not None and node.type == original._type:
        compilation.copies[id(result)] = result, original_of(original)
    return result


def original_of(value: T) -> T | Tensor:
    compilation = COMPILATION.get()
    pair = compilation.copies.get(id(value)) if compilation else None
    return value if pair is None else pair[1]


def result_tensor(node: Node, form: Form | None = None) -> Tensor:
    """A tensor to hand to the user. In a symbolic graph it equals no other."""
    return snapshot(Tensor(node, form))


class Trace:
    """`function(stand_ins)`, traced in a nested scope on a fresh variable for each operand.

    `variables` are those variables, with the operands' types unless `types` gives others.
    `leaves` and `structure` are the result, and `outputs` has a node for each numeric leaf, by
    position. Writes to the stand-ins do not reach the operands.
    """

    def __init__(
        self,
        function: Callable[[list[Tensor]], object],
        operands: Sequence[object],
        types: Sequence[Type] | None = None,
    ) -> None:
        tensors = [as_tensor(operand) for operand in operands]
        self.operands = [tensor._node for tensor in tensors]
        kinds = types or [node.type for node in self.operands]
        self.variables = [new_variable("x", kind) for kind in kinds]
        self._given = dict(zip(self.variables, self.operands, strict=True))
        for stand_in, operand in self._given.items():
            if name := note_of(operand).name:
                add_note(stand_in, Note(None, name, Rank.ALIAS))
        with Scope(runs_once=True) as self.scope:
            if types is None:
                self.scope.bound = dict(zip(self.variables, self.operands, strict=True))
                STANDS_FOR.update(self._given)
            stand_ins = list(map(private_copy, tensors, self.variables))
            self.leaves, self.structure = flatten_tree(function(stand_ins))
            self.results = {i: as_tensor(x) for i, x in enumerate(self.leaves) if is_numeric(x)}
            self.outputs = {i: tensor._node for i, tensor in self.results.items()}
            self._kept = KeptValues(self.scope)
        for stand_in, operand in self._given.items():
            if not operand.operands:
                add_note(operand, note_of(stand_in))
        self._copies = list(zip(tensors, stand_ins, strict=True))
        note_private_writes(tensors, stand_ins)

    def substitute(
        self, nodes: Sequence[Node], more: Mapping[Node, Node] | None = None
    ) -> list[Node]:
        """`nodes`, computed from the operands, and with `more` replacements made too."""
        return substitute(nodes, {**self._given, **(more or {})})

    def finish(self, nodes: Sequence[Node]) -> list[Node]:
        """`substitute`, which also lets the function's checks and outer writes take effect."""
        writes = self.scope.writes
        if self.scope.parent is None and self.scope.effects.node is not self.scope.effects.initial:
            raise TraceError(
                "a function with run-time checks (assert, raise) cannot be applied to symbolic "
                "tensors; compile it with gs.jit instead"
            )
        originals = {copy._storage: x for x, copy in self._copies if not is_written(copy)}
        self._kept.move_out(self.substitute(self._kept.nodes), originals)
        found = self.substitute([*writes.values(), *nodes])
        for storage, node in zip(writes, found, strict=False):
            storage.rebind(node)
        Scope.take_effects((), self.scope.invalidated.items())
        return found[len(writes) :]

    def build(self, nodes: Sequence[Node], *, every: bool = False) -> Any:
        """The function's result, with these nodes for its arrays, or for `every` numeric leaf."""
        leaves = list(self.leaves)
        for (i, tensor), node in zip(self.results.items(), nodes, strict=True):
            if every or isinstance(leaves[i], Tensor | np.ndarray):
                leaves[i] = result_tensor(node, tensor._form)
        return self.structure.build(leaves)


def is_written(tensor: Tensor) -> bool:
    """Whether the tensor was written, or an array that may share its memory was."""
    storage = tensor._storage
    return storage.node is not storage.initial or storage.invalidated_at is not None


def note_private_writes(originals: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
    """Refuse a write to a copy whose original shares memory with another of the originals."""
    compilation = COMPILATION.get()
    overwritten = compilation.overwritten if compilation else set()
    for i, (original, copy) in enumerate(zip(originals, copies, strict=True)):
        if is_written(copy) or copy._storage in overwritten:
            memory = {original._storage, *(original._storage.links or ())}
            overwritten.update(memory)
            if any(x._storage in memory for j, x in enumerate(originals) if j != i):
                raise TraceError(
                    "the function writes into an argument that shares memory with another; "
                    "pass a .copy() of one of them"
                )


def positions_of(argnums: Argnums, count: int) -> list[int]:
    """The non-negative positions that `argnums` names among `count` positional arguments."""
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    for number in numbers:
        if not -count <= number < count:
            raise TypeError(
                f"argument {number} is to be differentiated, but the call has {count} positional "
                "argument(s); pass it by position"
            )
    return [number % count for number in numbers]


class ArgumentTrace(Trace):
    """A call traced for its derivatives with respect to the arguments at `positions`.

    `sources` lists the variables of their float leaves, argument by argument. Every array that
    the function gets is a private copy.
    """

    def __init__(
        self,
        function: Function,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        positions: Sequence[int],
    ) -> None:
        args = [with_objects_opened(x) if i in positions else x for i, x in enumerate(args)]
        trees = [flatten_tree(argument) for argument in (*args, dict(kwargs))]
        self.chosen: list[tuple[list[Any], Structure]] = [trees[i] for i in positions]
        self._described: list[accuracy_warnings.Source] = []
        for position, (leaves, structure) in zip(positions, self.chosen, strict=True):
            _check_differentiable(position, leaves, structure)
            floats = map(is_float, leaves)
            self._described += accuracy_warnings.sources_in(
                structure, floats, f"argument {position}"
            )
        places = [
            (i, j)
            for i, (leaves, _) in enumerate(trees)
            for j, leaf in enumerate(leaves)
            if is_float(leaf) and (i in positions or _varies(leaf))
        ]

        def call(stand_ins: list[Tensor]) -> object:
            given = dict(zip(places, stand_ins, strict=True))
            positional = []
            for i, (leaves, structure) in enumerate(trees):
                own = [given[i, j] if (i, j) in given else private(x) for j, x in enumerate(leaves)]
                positional.append(structure.build(own))
            keywords = positional.pop()
            before = accuracy_warnings.attributes_in((positional, keywords))
            lists = accuracy_warnings.lists_in((positional, keywords))
            result = function(*positional, **keywords)
            _report(accuracy_warnings.dropped_appends(lists, result))
            leaves, structure = flatten_tree(result)
            returned = leaves if structure.children else []  # not the value that is differentiated
            _report(accuracy_warnings.dropped_updates(before, compilation.assignments, returned))
            return result

        copies: list[tuple[Tensor, Tensor]] = []

        def private(leaf: object) -> object:
            if isinstance(leaf, Tensor):
                copies.append((leaf, private_copy(leaf, leaf._node)))
                return copies[-1][1]
            return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf

        compilation = COMPILATION.get() or Compilation()
        earlier = len(compilation.differentiated)
        beside, compilation.level = compilation.level, 0
        try:
            super().__init__(call, [trees[i][0][j] for i, j in places])
            self._level = compilation.level + 1
        finally:
            compilation.level = max(beside, compilation.level + 1)
        note_private_writes([pair[0] for pair in copies], [pair[1] for pair in copies])
        self._copies += copies
        variables = dict(zip(places, self.variables, strict=True))
        self.sources = [node for i in positions for (k, _), node in variables.items() if k == i]
        self._inner_points = compilation.differentiated[earlier:]
        pairs = zip(places, self.operands, strict=True)
        compilation.differentiated += [node for (i, _), node in pairs if i in positions]

    def vary(self, sources: Iterable[Node]) -> None:
        """Mark these sources as the point of the derivative, in all that is substituted later."""
        if self._has_marks:
            for number, source in enumerate(dict.fromkeys(sources)):
                self._given[source] = varied.node(
                    self._given[source], level=self._level, number=number
                )

    def marked(self, slopes: Sequence[Node], value: Node, axis: int = 0) -> list[Node]:
        """Derivatives of `value`, marked for the recheck. See `derivative` for `axis`."""
        effects = self.scope.writes.get(self.scope.effects)
        checks = [x for x in topological_order([effects] if effects else []) if x.op is check]
        is_followed = any(x.attrs.failure.error is PathChanged for x in checks)
        guards = [effects] if effects and is_followed else []
        if not (self._has_marks and carries_gradient(value.type)):
            return list(slopes)

        def mark(slope: Node) -> Node:
            node = derivative.node(slope, value, *guards, level=self._level, axis=axis)
            node.origin = node.origin or value.origin or user_location()
            return node

        return [x if x.op is known_zeros and not guards else mark(x) for x in slopes]

    @property
    def _has_marks(self) -> bool:
        """Only the trace of a call has them, and no symbolic graph or body of a rule."""
        return self.scope.root.isolated and self.scope.root.runs_once

    def check_meaning(self, targets: Sequence[Node], fixed: Container[Node] = ()) -> None:
        """Warn if a derivative of `targets` is not what it seems, for sources not held `fixed`."""
        pairs = zip(self.sources, self._described, strict=True)
        sources = {node: source for node, source in pairs if node not in fixed}
        _report(accuracy_warnings.misplaced_gradients(sources, targets, self._inner_points))
        if compilation := COMPILATION.get():
            results = [*targets, *self._inner_points]
            _report(
                accuracy_warnings.followed_searches(sources, results, compilation.comparisons())
            )

    def per_argument(self, values: Sequence[object], *, as_copies: bool = False) -> list[object]:
        """One value for each source, nested as the arguments are, with None at other leaves.

        With `as_copies`, a plain object keeps its ints, strings and the like.
        """
        remaining = iter(values)
        trees = []
        for leaves, structure in self.chosen:
            filled: list[object] = []
            for leaf, is_attribute in zip(leaves, _in_objects(structure), strict=True):
                is_kept = as_copies and is_attribute and (is_constant(leaf) or type(leaf) is Tensor)
                other = leaf if is_kept else None
                filled.append(next(remaining) if is_float(leaf) else other)
            trees.append(structure.build(filled))
        return trees


def _in_objects(structure: Structure, is_inside: bool = False) -> list[bool]:
    """For each leaf, whether a plain object holds it."""
    if structure.kind is None:
        return [is_inside]
    is_inside = is_inside or structure.static == OPENED
    return [found for child in structure.children for found in _in_objects(child, is_inside)]


def _holds_sparse(structure: Structure) -> bool:
    return structure.kind is SparseMatrix or any(map(_holds_sparse, structure.children))


def _varies(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and not leaf._node.is_constant


def _check_differentiable(position: int, leaves: Sequence[object], structure: Structure) -> None:
    if _holds_sparse(structure):
        raise TraceError(
            f"argument {position} holds a sparse matrix, which has no gradient here; pass "
            "it as an argument that is not differentiated, or use .toarray()"
        )
    if not any(map(is_float, leaves)):
        raise TypeError(
            f"argument {position} holds no float, so it has no gradient; pass a float "
            "(1.0, not 1) or an array of floats (x.astype(float)), alone or in tuples, "
            "lists, dicts or the attributes of an object"
        )
