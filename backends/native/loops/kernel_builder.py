"""One kernel as it is being built: its parameters, names, memory and statements."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gradsmith.backends.common.comments import Quoter
from gradsmith.backends.common.module import Module
from gradsmith.backends.common.sizes import print_dim
from gradsmith.backends.native import ir
from gradsmith.backends.native.ir import Expr, Operand
from gradsmith.backends.native.loops.python import VOCABULARY
from gradsmith.backends.native.planning.native_ops import is_array, name_of
from gradsmith.backends.native.planning.plan import Plan
from gradsmith.symbolic.ir.dims import Dim, is_static
from gradsmith.symbolic.ir.graph import Body
from gradsmith.symbolic.ir.names import Names
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import Place
from gradsmith.symbolic.ir.types import TapeType, TensorType, Type

_STACK_BYTES = 400_000
_STACK_BYTES_EACH = 4096  # for a whole array; a tile may take more


class Value(NamedTuple):
    """A local variable of a kernel: a number, a tape's address, or a pointer to C-ordered data."""

    variable: Expr
    owned: bool = False  # it may be overwritten once nothing else reads it
    bases: frozenset[Expr] = frozenset()  # the memory that it may point to


def scalar_dtype(kind: Type) -> ir.DType:
    return ir.INT if isinstance(kind, TapeType) else kind.dtype


class Builder:
    """A kernel takes `operands`, the heap and thread count if it uses them, `sizes`, `buffers`."""

    def __init__(self) -> None:
        self.names = Module([*VOCABULARY, "filled", "heap", "threads"])
        self.quote = Quoter()
        self.operands: dict[Node, Expr] = {}
        self.sizes: dict[Any, Expr] = {}
        self.buffers: dict[Expr, TensorType] = {}
        self.sites: set[Expr] = set()  # memory of fixed size that serves one value
        self.prologue: list[ir.Statement] = []
        self.body: list[ir.Statement] = []
        self.uses_heap = self.uses_threads = self.has_fine_loops = False
        self._heap = ir.variable("heap", ir.INT, is_pointer=True)
        self._threads = ir.variable("threads", ir.INT)
        self.open_loops: list[Body] = []  # of the user's
        self._stack_bytes = 0

    def kernel(self, results: Sequence[Expr], *, is_brief: bool) -> ir.Kernel:
        inputs = [*self.operands.values(), *[self._heap] * self.uses_heap]
        inputs += [*[self._threads] * self.uses_threads, *self.sizes.values()]
        body = self.prologue + self.body
        return ir.Kernel(inputs, list(self.buffers), body, results, is_brief, self.has_fine_loops)

    def fresh(self, hint: str, dtype: ir.DType = ir.INT, *, is_pointer: bool = False) -> Expr:
        return ir.variable(self.names.fresh(hint.lstrip("_")), dtype, is_pointer=is_pointer)

    def like(self, hint: str, other: Expr) -> Expr:
        return self.fresh(hint, other.dtype, is_pointer=other.is_pointer)

    def counter(self, depth: int) -> Expr:
        """A nest's loop variable at this depth."""
        name = self.names.once(depth, lambda: self.names.fresh("ijkl"[min(depth, 3)]))
        return ir.variable(name, ir.INT)

    def add(self, statement: ir.Statement) -> None:
        self.body.append(statement)

    def mention(self, place: Place | None) -> None:
        """Say which line of the user's the next statements come from."""
        if text := self.quote(place):
            self.add(ir.Comment(text))

    def assign(self, target: Expr, value: Operand) -> None:
        self.add(ir.Assign([target], [ir.as_expr(value, target.dtype)]))

    def let(self, hint: str, value: Operand) -> Expr:
        """A new variable that holds the value."""
        value = ir.as_expr(value)
        self.assign(target := self.like(hint, value), value)
        return target

    @contextlib.contextmanager
    def into(self, body: list[ir.Statement]) -> Iterator[None]:
        outer, self.body = self.body, body
        yield
        self.body = outer

    def block(self, statement: ir.Block) -> contextlib.AbstractContextManager[None]:
        self.add(statement)
        return self.into(statement.body)

    def loop(
        self, counter: Expr, start: Operand, stop: Operand, **how: Any
    ) -> contextlib.AbstractContextManager[None]:
        return self.block(ir.Loop(counter, ir.as_expr(start), ir.as_expr(stop), **how))

    @contextlib.contextmanager
    def on_threads(self, counter: Expr, thread: Expr, count: Expr) -> Iterator[None]:
        """A loop that threads share. Each has its own copy of what goes on the stack in it."""
        self.uses_threads = True
        outer, self.prologue = self.prologue, []
        with self.block(ir.Shared(counter, count, self._threads, thread)):
            yield
            self.body[:0] = self.prologue
        self.prologue = outer

    def fail_if(
        self, condition: Expr, error: type[BaseException], message: str, *values: Expr
    ) -> None:
        with self.block(ir.If(condition)):
            self.add(ir.Fail(ir.Failure(error, message), values))

    def buffer(self, array: Expr, kind: TensorType) -> Expr:
        """Have the caller provide an array."""
        self.buffers[array] = kind
        return array

    def on_stack(self, array: Expr, kind: TensorType, most: int = _STACK_BYTES) -> bool:
        """Put an array on the stack, if it is small enough."""
        size = kind.size * kind.dtype.itemsize
        if not is_static(kind.shape) or size > min(most, _STACK_BYTES - self._stack_bytes):
            return False
        self._stack_bytes += size
        room = Expr("stack", kind.dtype, (), max(kind.size, 1), is_pointer=True)
        self.prologue.append(ir.Assign([array], [room]))
        return True

    def allocate(self, size: Operand) -> Expr:
        self.uses_heap = True
        return Expr("allocate", ir.INT, (self._heap, ir.as_expr(size)))

    def lasting(self, hint: str) -> Expr:
        """A variable that starts at 0, and keeps its value when a loop comes here again."""
        with self.into(self.prologue):
            return self.let(hint, 0)

    def reserve(self, size: Expr) -> Expr:
        """The address of `size` bytes, which serve again each time that a loop comes here."""
        address, capacity = self.lasting("address"), self.lasting("capacity")
        with self.block(ir.If(size > capacity)):
            self.assign(capacity, size + capacity)
            self.assign(address, self.allocate(capacity))
        return address


class Scope:
    """The variables that hold a graph's nodes: the kernel's own graph, or a body `inside` it."""

    def __init__(self, code: Builder, names: Names, *, inside: bool) -> None:
        self.code = code
        self.names = names
        self.inside = inside
        self.values: dict[Node, Value] = {}
        self.homes: dict[Node, Expr] = {}  # the buffers that some arrays must be in

    def name(self, node: Node) -> str:
        return self.names[node].name

    def variable_for(self, node: Node) -> Expr:
        return self.code.fresh(self.name(node), scalar_dtype(node.type), is_pointer=is_array(node))

    def value(self, node: Node) -> Value:
        if node not in self.values:
            assert not self.inside or name_of(node) == "constant"
            operands = self.code.operands
            if node not in operands:
                operands[node] = self.variable_for(node)
                self.code.uses_heap |= isinstance(node.type, TapeType)  # keeps the tape alive
            self.values[node] = Value(operands[node])
        return self.values[node]

    def __getitem__(self, node: Node) -> Expr:
        return self.value(node).variable

    def may_overwrite(self, plan: Plan, node: Node, position: int) -> bool:
        """Whether the node may write into one of its operands."""
        return position in plan.donated[node] and self.value(node.operands[position]).owned

    def dim(self, dim: Dim) -> Expr:
        if isinstance(dim, int):
            return ir.as_expr(dim)
        names: dict[str, Any] = {
            "min": lambda *sizes: functools.reduce(functools.partial(ir.apply, "minimum"), sizes),
            "max": lambda *sizes: functools.reduce(functools.partial(ir.apply, "maximum"), sizes),
        }

        def symbol(size: Any) -> str:
            found = self._size(size)
            names[found.detail] = ir.cast(found, ir.INT)
            return found.detail

        # Sizes are defined as Python's integer arithmetic, which on variables builds an Expr.
        return ir.as_expr(eval(print_dim(dim, symbol, self.code.names), names))

    def _size(self, symbol: Any) -> Expr:
        if hasattr(symbol, "definer"):
            return self[symbol.definer]
        if symbol not in self.code.sizes:
            name = self.code.names.fresh(f"size_{symbol.name}")
            self.code.sizes[symbol] = ir.variable(name, ir.INT)
        return self.code.sizes[symbol]

    def new_value(self, node: Node) -> Value:
        """Where to compute a node."""
        if is_array(node):
            return self.new_array(node, self.homes.get(node))
        return Value(self.variable_for(node))

    def new_array(self, like: Node, home: Expr | None = None) -> Value:
        array = home or self.room(self.variable_for(like), like.tensor_type, _STACK_BYTES_EACH)
        return Value(array, True, frozenset([array]))

    def room(self, array: Expr, kind: TensorType, most_on_stack: int = _STACK_BYTES) -> Expr:
        """Give the variable memory of its own for an array."""
        code = self.code
        if code.on_stack(array, kind, most_on_stack):
            pass
        elif is_static(kind.shape) or not self.inside:
            code.buffer(array, kind)
        else:
            address = code.reserve(kind.dtype.itemsize * self.dim(kind.size))
            code.assign(array, ir.pointer(address, kind.dtype))
            return array
        code.sites.add(array)
        return array

    def scratch(self, hint: str, dtype: ir.DType, size: Dim) -> Expr:
        """Memory for a routine's own use."""
        array = self.code.fresh(hint, dtype, is_pointer=True)
        return self.room(array, TensorType((size,), dtype), _STACK_BYTES_EACH)

    def copy(self, target: Expr, source: Expr, kind: TensorType) -> None:
        self.code.add(ir.Copy(target, source, self.dim(kind.size)))
