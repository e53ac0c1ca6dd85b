"""Writing a plan's steps into a kernel: groups, updates, checks, branches, loops and tapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradsmith.backends.common.module import tuple_of
from gradsmith.backends.numba.group_writer import GroupWriter
from gradsmith.backends.numba.nest_writer import NestWriter, Place
from gradsmith.backends.numba.nests import Tiling, ordered
from gradsmith.backends.numba.source import Scope, Value, tidy
from gradsmith.backends.numba.steps import Group, Plan, Step, plan_body
from gradsmith.backends.numba.support import LOOPS, is_array, largest_work, name_of
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.graph import Body
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import INT, TapeType, TensorType
from gradsmith.symbolic.ops.control import split_operands

_LARGEST_COPIED = 64  # elements of a carry that are copied, which lets registers hold them
_WORK_BETWEEN_SIGNALS = 30_000_000  # elements, after which Ctrl-C can end a `while`


class StepWriter:
    def __init__(self, scope: Scope, plan: Plan) -> None:
        self.scope, self.source, self.plan = scope, scope.source, plan
        self.tuples: dict[Node, Sequence[Value]] = {}

    def write(self, step: Step | Tiling) -> None:
        if not isinstance(step, Node):
            tiling = Tiling(self.plan, step) if isinstance(step, Group) else step
            GroupWriter(self.scope, self.plan.terms, tiling, self.source.chunks).write()
            return
        name = name_of(step)
        if name == "get":
            self.scope.values[step] = self.tuples[step.operands[0]][step.attrs.item]
        elif name == "check":
            self._check(step)
        elif name == "require_shape":
            self._require_shape(step)
            if step in self.plan.stored:
                self.write(Group([self.plan.terms.statement(step)], {}))
        elif name == "region":
            self.tuples[step] = self._owned_results(step.attrs.body, self._arguments(step))
        elif name == "cond":
            self._cond(step)
        elif name in LOOPS:
            self.tuples[step] = _LoopWriter(self, step).write()
        else:
            self._update(step)

    def may_overwrite(self, node: Node, position: int) -> bool:
        return position in self.plan.donated[node] and self.scope[node.operands[position]].owned

    def _update(self, node: Node) -> None:
        writes = self.plan.terms.writes(node)
        if self.may_overwrite(node, 0):
            value, writes = self.scope[node.operands[0]], writes[1:]
        else:
            value = self.scope.new_value(node)
        self.scope.values[node] = value
        for statement in writes:
            NestWriter(
                self.scope, ordered(statement), {node: Place.whole(value.name, node)}
            ).write()

    def _check(self, node: Node) -> None:
        effects, holds, *values = node.operands
        shown = [(self.scope[x].name, x.type.dtype) for x in values]
        with self.source.block(f"if not {self.scope[holds].name}"):
            self.source.fail(node.attrs.failure.error, node.attrs.failure.message, shown)
        self.scope.values[node] = self.scope[effects]

    def _require_shape(self, node: Node) -> None:
        shapes = [list(map(self.scope.dim, x.type.shape)) for x in (node.operands[0], node)]
        tests = [f"{have} != {want}" for have, want in zip(*shapes, strict=True) if have != want]
        fields = tuple_of(["{}"] * node.type.ndim)
        message = f"an array of shape {fields} met one of shape {fields}"
        with self.source.block(f"if {' or '.join(tests) or False}"):
            self.source.fail(ShapeError, message, [(x, INT.dtype) for x in shapes[0] + shapes[1]])

    def _arguments(self, node: Node) -> list[Value]:
        return [
            self.scope[x]._replace(owned=self.may_overwrite(node, position))
            for position, x in enumerate(node.operands)
        ]

    def write_body(self, body: Body, inner: Scope) -> list[Value]:
        """The body's outputs, once `inner` holds its parameters."""
        writer = StepWriter(inner, plan_body(body.outputs))
        for step in writer.plan.steps:
            if step not in writer.plan.outside:
                writer.write(step)
        return [inner[output] for output in body.outputs]

    def _owned_results(self, body: Body, arguments: Sequence[Value]) -> list[Value]:
        """The outputs of a body that runs once, each array in memory of its own."""
        inner = Scope(self.source, inside=True)
        inner.values.update(zip(body.parameters, arguments, strict=True))
        results = self.write_body(body, inner)
        for position, (node, value) in enumerate(zip(body.outputs, results, strict=True)):
            if is_array(node) and (not value.owned or node in body.outputs[:position]):
                results[position] = inner.new_array(node)
                inner.copy(results[position].name, value.name, node.tensor_type)
        return results

    def _cond(self, node: Node) -> None:
        arguments = self._arguments(node)
        names = [self.source.fresh("chosen", numbered=True) for _ in node.item_types]
        bases: list[frozenset[str]] = [frozenset()] * len(names)
        branches = {f"if {arguments[0].name}": node.attrs.if_true, "else": node.attrs.if_false}
        for head, body in branches.items():
            with self.source.block(head):
                for position, value in enumerate(self._owned_results(body, arguments)):
                    self.source.assign(names[position], value.name)
                    bases[position] |= value.bases
        self.tuples[node] = [Value(name, True, of) for name, of in zip(names, bases, strict=True)]


def _is_inline(tape: TapeType) -> bool:
    """Whether a tape holds its values themselves. Otherwise each slot has eight bytes."""
    return isinstance(tape.element, TensorType)


def _slot_bytes(tape: TapeType, kind: Any) -> Dim:
    return kind.size * kind.dtype.itemsize if _is_inline(tape) else 8


def _scalar_dtype(kind: Any) -> Any:
    return INT.dtype if isinstance(kind, TapeType) else kind.dtype


class _LoopWriter:
    def __init__(self, steps: StepWriter, node: Node) -> None:
        self.steps, self.node, self.outer, self.source = steps, node, steps.scope, steps.source
        self.inner = Scope(self.source, inside=True)
        self.body: Body = node.attrs.body
        self.count: int = node.attrs.carries
        self.iteration = self.source.fresh("iteration")
        self.tape_types = [
            kind for kind in node.item_types[1 + self.count :] if isinstance(kind, TapeType)
        ]
        self.tapes = [self.source.fresh("tape", numbered=True) for _ in self.tape_types]

    def write(self) -> list[Value]:
        source, node, attrs = self.source, self.node, self.node.attrs
        control, _, read, invariants = split_operands(node.operands, self.count, attrs.tapes)
        iteration, state, elements, fixed = split_operands(
            self.body.parameters, self.count, attrs.tapes
        )
        starts = [self._start(position) for position in range(1, 1 + self.count)]
        carries = [Value(x.name, True, frozenset([x.name])) for x in starts]
        values = self.inner.values
        values.update({iteration: Value(self.iteration), **dict(zip(state, carries, strict=True))})
        for parameter, x in zip(fixed, invariants, strict=True):
            values[parameter] = Value(self.outer[x].name)
        iterations, go = source.fresh("iterations"), source.fresh("go")
        is_counted = name_of(node) == "scan"
        head = (
            self._counted(iterations, control)
            if is_counted
            else self._open(iterations, go, control)
        )
        entry = len(source.lines)
        with source.block(head):
            if not is_counted:
                self._next_iteration(iterations)
            # Scalars first, since the sizes of the others may be among them.
            for parameter, x in sorted(
                zip(elements, read, strict=True), key=lambda p: is_array(p[0])
            ):
                values[parameter] = self._read(x, parameter)
            ends = self.steps.write_body(self.body, self.inner)
            self._record(ends[1 + self.count :])
            if not is_counted:
                source.assign(go, ends[0].name)
            swapped = self._carry(carries, ends[1 : 1 + self.count])
        for site in swapped.values():
            # An outer loop may run this one again, with other memory for the carry.
            source.prologue.append(f"{(home := source.fresh(f'{site}_home'))} = {site}")
            source.lines.insert(entry, f"{'    ' * source.depth}{site} = {home}")
        finals = [x._replace(bases=x.bases | {swapped.get(x.name, x.name)}) for x in starts]
        return [Value(iterations), *finals, *map(Value, self.tapes)]

    def _start(self, position: int) -> Value:
        """A variable for a carry, which holds its first value."""
        first = self.node.operands[position]
        value = self.outer[first]
        if is_array(first) and not self.steps.may_overwrite(self.node, position):
            results = (x for x in self.steps.plan.readers[self.node] if x.attrs.item == position)
            value = self.outer.new_array(first, self.outer.homes.get(next(results, self.node)))
            self.outer.copy(value.name, self.outer[first].name, first.tensor_type)
        name = self.source.fresh("carry", numbered=True)
        self.source.assign(name, value.name)
        return Value(name, True, value.bases)

    def _outer_slot_bytes(self) -> list[str]:
        return [self.outer.dim(_slot_bytes(kind, kind.element)) for kind in self.tape_types]

    def _counted(self, iterations: str, control: Node) -> str:
        source = self.source
        source.assign(iterations, source.call("max", self.outer[control].name, 0))
        for tape, size in zip(self.tapes, self._outer_slot_bytes(), strict=True):
            source.assign(tape, source.allocate(f"{size} * {iterations}"))
        bounds = (f"{iterations} - 1", -1, -1) if self.node.attrs.reverse else (iterations,)
        return f"for {self.iteration} in {source.call('range', *bounds)}"

    def _open(self, iterations: str, go: str, control: Node) -> str:
        self.capacity = self.source.fresh("capacity", numbered=True)
        for name in [iterations, *self.tapes, *[self.capacity] * bool(self.tapes)]:
            self.source.assign(name, "0")
        self.source.assign(go, self.outer[control].name)
        return f"while {go}"

    def _next_iteration(self, iterations: str) -> None:
        source = self.source
        source.assign(self.iteration, iterations)
        source.line(f"{iterations} += 1")
        period = _WORK_BETWEEN_SIGNALS // (64 + largest_work(self.node))
        with source.block(f"if {iterations} % {1 << period.bit_length()} == 0"):
            source.line(source.call("heed_signals"))
        if self.tapes:
            source.uses_heap = True
            with source.block(f"if {self.iteration} == {self.capacity}"):
                source.assign(self.capacity, f"2 * {self.capacity} + 4")
                for tape, size in zip(self.tapes, self._outer_slot_bytes(), strict=True):
                    sizes = f"{size} * {self.iteration}", f"{size} * {self.capacity}"
                    source.assign(tape, source.call("moved", "heap", tape, *sizes))

    def _slot(self, tape: str, kind: TapeType, element: Node) -> str:
        return f"{tape} + {self.inner.dim(_slot_bytes(kind, element.type))} * {self.iteration}"

    def _read(self, tape: Node, parameter: Node) -> Value:
        source, dtype = self.source, _scalar_dtype(parameter.type)
        assert isinstance(tape.type, TapeType)
        slot = self._slot(self.outer[tape].name, tape.type, parameter)
        if is_array(parameter) and not _is_inline(tape.type):
            slot = f"{source.pointer(slot, INT.dtype)}[0]"
        text = source.pointer(slot, dtype)
        name = source.name_for(parameter)
        source.assign(name, text if is_array(parameter) else source.read(f"{text}[0]", dtype))
        return Value(name)

    def _record(self, values: Sequence[Value]) -> None:
        source, nodes = self.source, self.body.outputs[1 + self.count :]
        for tape, kind, node, value in zip(self.tapes, self.tape_types, nodes, values, strict=True):
            slot, dtype = self._slot(tape, kind, node), _scalar_dtype(node.type)
            if not is_array(node):
                source.assign(f"{tidy(source.pointer(slot, dtype))}[0]", value.name)
                continue
            if not _is_inline(kind):
                slot = f"{tidy(source.pointer(slot, INT.dtype))}[0]"
                source.assign(
                    slot, source.allocate(self.inner.dim(node.type.size * dtype.itemsize))
                )
            self.inner.copy(source.pointer(slot, dtype), value.name, node.tensor_type)

    def _carry(self, carries: Sequence[Value], ends: list[Value]) -> dict[str, str]:
        """Move each result to its carry. Gives the memory that carries change places with."""
        nodes = self.body.outputs[1 : 1 + self.count]
        names = {carry.name for carry in carries}
        for position, (carry, end, node) in enumerate(zip(carries, ends, nodes, strict=True)):
            if is_array(node) and end.bases & names - {carry.name}:
                ends[position] = self.inner.new_array(node)
                self.inner.copy(ends[position].name, end.name, node.tensor_type)
        moves, swapped = {}, {}
        for carry, end, node in zip(carries, ends, nodes, strict=True):
            if end.name == carry.name:
                continue
            is_site = end.owned and end.name in self.source.sites
            if not is_array(node):
                moves[carry.name] = end.name
            elif is_site and node.type.size > _LARGEST_COPIED and nodes.count(node) == 1:
                moves |= {carry.name: end.name, end.name: carry.name}
                swapped[carry.name] = end.name
            else:
                self.inner.copy(carry.name, end.name, node.tensor_type)
        if moves:
            self.source.line(f"{', '.join(moves)} = {', '.join(moves.values())}")
        return swapped
