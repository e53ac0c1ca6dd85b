"""Writing a `scan` or a `while_loop`: its carries, and the tapes that it reads and records."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradsmith.backends.native import ir
from gradsmith.backends.native.ir import Expr
from gradsmith.backends.native.loops.kernel_builder import Scope, Value, scalar_dtype
from gradsmith.backends.native.planning.native_ops import is_array, largest_work, name_of
from gradsmith.backends.native.planning.plan import Plan
from gradsmith.symbolic.ir.dims import Dim, is_static
from gradsmith.symbolic.ir.graph import Body
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TapeType, TensorType, Type
from gradsmith.symbolic.ops.control import split_operands

_LARGEST_COPIED = 64  # elements of a carry that are copied, which lets registers hold them
_LARGEST_FINE = 64  # elements in each step of a loop
_WORK_BETWEEN_SIGNALS = 30_000_000  # elements, after which Ctrl-C can end a `while`


def _is_inline(tape: Type) -> bool:
    """Whether a tape holds its values themselves. Otherwise each slot has eight bytes."""
    return isinstance(tape, TapeType) and isinstance(tape.element, TensorType)


def _slot_bytes(tape: Type, kind: Type | None) -> Dim:
    return kind.size * kind.dtype.itemsize if kind and _is_inline(tape) else 8


class LoopWriter:
    def __init__(self, outer: Scope, plan: Plan, node: Node) -> None:
        self.outer, self.code, self.plan, self.node = outer, outer.code, plan, node
        self.body: Body = node.attrs.body
        self.inner = Scope(self.code, outer.names.inside(node, self.body), inside=True)
        self.count: int = node.attrs.carries
        self.step, self.steps = self.code.fresh("step"), self.code.fresh("steps")
        self.tape_types = [x for x in node.item_types[1 + self.count :] if isinstance(x, TapeType)]
        # Tapes that end with an outer loop's iteration leave their memory to the next one.
        around = self.code.open_loops[-1].outputs if self.code.open_loops else None
        self.reuses = around is not None and not any(isinstance(x.type, TapeType) for x in around)
        recorded = self.body.outputs[1 + self.count :]
        self.tapes = [self.code.fresh(f"{self.inner.name(x)}_tape") for x in recorded]
        self.slots: dict[Expr, Expr] = {}  # of the current iteration, by tape

    def write(self, write_body: Callable[[Body, Scope], list[Value]]) -> list[Value]:
        code, node, attrs = self.code, self.node, self.node.attrs
        control, _, read, invariants = split_operands(node.operands, self.count, attrs.tapes)
        step, state, elements, fixed = split_operands(self.body.parameters, self.count, attrs.tapes)
        starts = [self._start(position) for position in range(1, 1 + self.count)]
        carries = [Value(x.variable, True, frozenset([x.variable])) for x in starts]
        values = self.inner.values
        values.update({step: Value(self.step), **dict(zip(state, carries, strict=True))})
        for parameter, x in zip(fixed, invariants, strict=True):
            values[parameter] = Value(self.outer[x])
        loop = self._counted(control) if name_of(node) == "scan" else self._open(control)
        with code.into(loop.body):
            # Scalars first, since the sizes of the others may be among them.
            pairs = sorted(zip(elements, read, strict=True), key=lambda pair: is_array(pair[0]))
            for parameter, tape in pairs:
                values[parameter] = self._read(tape, parameter)
            self._compute_on_tapes()
            code.open_loops.append(self.body)
            ends = write_body(self.body, self.inner)
            code.open_loops.pop()
            self._record(ends[1 + self.count :])
            if isinstance(loop, ir.While):
                code.assign(loop.condition, ends[0].variable)
            swapped = self._carry(carries, ends[1 : 1 + self.count])
        for site in swapped.values():
            # An outer loop may run this one again, with other memory for the carry.
            with code.into(code.prologue):
                home = code.let(f"{site.detail}_home", site)
            code.assign(site, home)
        code.add(loop)
        code.has_fine_loops |= largest_work(node) <= _LARGEST_FINE
        finals = [x._replace(bases=x.bases | {swapped.get(x.variable, x.variable)}) for x in starts]
        return [Value(self.steps), *finals, *map(Value, self.tapes)]

    def _start(self, position: int) -> Value:
        """A variable for a carry, which holds its first value."""
        first = self.node.operands[position]
        value = self.outer.value(first)
        if is_array(first) and not self.outer.may_overwrite(self.plan, self.node, position):
            results = (x for x in self.plan.readers[self.node] if x.attrs.item == position)
            value = self.outer.new_array(first, self.outer.homes.get(next(results, self.node)))
            self.outer.copy(value.variable, self.outer[first], first.tensor_type)
        name = self.inner.name(self.body.parameters[position])
        return Value(self.code.let(name, value.variable), True, value.bases)

    def _outer_slot_bytes(self) -> list[Expr]:
        return [self.outer.dim(_slot_bytes(kind, kind.element)) for kind in self.tape_types]

    def _counted(self, control: Node) -> ir.Loop:
        code = self.code
        code.assign(self.steps, ir.apply("maximum", self.outer[control], 0))
        for tape, size in zip(self.tapes, self._outer_slot_bytes(), strict=True):
            code.assign(tape, (code.reserve if self.reuses else code.allocate)(size * self.steps))
        return ir.Loop(self.step, ir.as_expr(0), self.steps, is_reversed=self.node.attrs.reverse)

    def _open(self, control: Node) -> ir.While:
        code, capacity = self.code, self.code.fresh("capacity")
        code.assign(self.steps, 0)
        is_kept = self.reuses and all(size.whole is not None for size in self._outer_slot_bytes())
        with code.into(code.prologue if is_kept else code.body):
            for variable in [*self.tapes, *[capacity] * bool(self.tapes)]:
                code.assign(variable, 0)
        loop = ir.While(code.let("go", self.outer[control]))
        with code.into(loop.body):
            code.assign(self.step, self.steps)
            code.assign(self.steps, self.steps + 1)
            period = _WORK_BETWEEN_SIGNALS // (64 + largest_work(self.node))
            with code.block(ir.If((self.steps % (1 << period.bit_length())).equals(0))):
                code.add(ir.HeedSignals())
            if self.tapes:
                with code.block(ir.If(self.step.equals(capacity))):
                    self._grow_tapes(capacity)
        return loop

    def _grow_tapes(self, capacity: Expr) -> None:
        code = self.code
        code.assign(capacity, 2 * capacity + 4)
        for tape, size in zip(self.tapes, self._outer_slot_bytes(), strict=True):
            larger = code.let("larger", code.allocate(size * capacity))
            code.add(
                ir.Copy(ir.pointer(larger, ir.BYTE), ir.pointer(tape, ir.BYTE), size * self.step)
            )
            code.assign(tape, larger)

    def _slot(self, tape: Expr, kind: Type, element: Node) -> Expr:
        return tape + self.inner.dim(_slot_bytes(kind, element.type)) * self.step

    def _read(self, tape: Node, parameter: Node) -> Value:
        slot = self._slot(self.outer[tape], tape.type, parameter)
        if is_array(parameter) and not _is_inline(tape.type):
            slot = ir.pointer(slot, ir.INT)[0]
        data = ir.pointer(slot, scalar_dtype(parameter.type))
        variable = self.inner.variable_for(parameter)
        self.code.assign(variable, data if is_array(parameter) else data[0])
        return Value(variable)

    def _compute_on_tapes(self) -> None:
        """A large array that is recorded is best computed straight into its slot."""
        nodes = self.body.outputs[1 + self.count :]
        for tape, kind, node in zip(self.tapes, self.tape_types, nodes, strict=True):
            is_fixed = is_array(node) and _is_inline(kind) and is_static(node.type.shape)
            if is_fixed and node.operands and node.type.size > _LARGEST_COPIED:
                slot = ir.pointer(self._slot(tape, kind, node), node.type.dtype)
                self.slots[tape] = self.inner.homes[node] = self.code.let(
                    self.inner.name(node), slot
                )

    def _record(self, values: Sequence[Value]) -> None:
        code, nodes = self.code, self.body.outputs[1 + self.count :]
        for tape, kind, node, value in zip(self.tapes, self.tape_types, nodes, values, strict=True):
            slot, dtype = self._slot(tape, kind, node), scalar_dtype(node.type)
            if not is_array(node):
                code.assign(ir.pointer(slot, dtype)[0], value.variable)
                continue
            if value.variable is self.slots.get(tape):
                continue
            if not _is_inline(kind):
                slot = ir.pointer(slot, ir.INT)[0]
                code.assign(slot, code.allocate(self.inner.dim(node.type.size * dtype.itemsize)))
            self.inner.copy(ir.pointer(slot, dtype), value.variable, node.tensor_type)

    def _carry(self, carries: Sequence[Value], ends: list[Value]) -> dict[Expr, Expr]:
        """Move each result to its carry. Gives the memory that carries change places with."""
        nodes = self.body.outputs[1 : 1 + self.count]
        variables = [carry.variable for carry in carries]
        for position, (carry, value, node) in enumerate(zip(variables, ends, nodes, strict=True)):
            if is_array(node) and value.bases & set(variables) - {carry}:
                ends[position] = self.inner.new_array(node)
                self.inner.copy(ends[position].variable, value.variable, node.tensor_type)
        moves, swapped = {}, {}
        for carry, (end, is_owned, _), node in zip(variables, ends, nodes, strict=True):
            if end is carry:
                continue
            is_site = is_owned and end in self.code.sites
            if not is_array(node):
                moves[carry] = end
            elif is_site and node.type.size > _LARGEST_COPIED and nodes.count(node) == 1:
                moves |= {carry: end, end: carry}
                swapped[carry] = end
            else:
                self.inner.copy(carry, end, node.tensor_type)
        if moves:
            self.code.add(ir.Assign(list(moves), list(moves.values())))
        return swapped
