"""Turns graph nodes into steps, one handler an op."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradsmith.backends.common.kernel_call import native
from gradsmith.backends.common.module import Module, tuple_of
from gradsmith.backends.common.schedule import schedule
from gradsmith.backends.common.sizes import print_dim, unbound_size
from gradsmith.backends.numpy.steps import INT64, MENTION, Block, Kind, Step, Value, is_weakable
from gradsmith.backends.numpy.style import hides_calls, tapes_that_only_loops_read
from gradsmith.symbolic.errors import Location
from gradsmith.symbolic.ir.dims import Dim, Shape, is_static
from gradsmith.symbolic.ir.graph import Body
from gradsmith.symbolic.ir.interpreter import quiet_value
from gradsmith.symbolic.ir.names import Names
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import BLANK, Note, note_of
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import INT, Function, TensorType, TupleType, Type
from gradsmith.symbolic.ops.assumed_sizes import assumed_size
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.shape import transpose

Handler = TypeVar("Handler", bound=Function)
# By op, or else by class of op: `handler(builder, node, *placed operands)` places the result.
HANDLERS: dict[Op | type, Function] = {}

LARGEST_CONSTANT = 1 << 25  # bytes; a larger array is computed by each call and not kept


def handles(*ops: Op | type) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


def real_axes(shape: Shape) -> tuple[int, ...]:
    return tuple([axis for axis, dim in enumerate(shape) if dim != 1])


class Placed(NamedTuple):
    """Where a node's numbers are. Transposes, broadcasts and unit axes change this alone.

    `axes` names the node's axis behind each of the value's own. The numbers repeat along the
    other axes, which include all those of length 1.
    """

    value: Value
    shape: Shape
    axes: tuple[int, ...]

    @classmethod
    def of(cls, value: Value, shape: Shape) -> Placed:
        """For a value in the standard form: no unit axes, and the others in order."""
        return cls(value, shape, real_axes(shape))

    @property
    def size(self) -> int:
        return assumed_size(self.lengths(self.axes))

    def lengths(self, axes: Sequence[int]) -> Shape:
        return tuple([self.shape[axis] for axis in axes])


def _is_kept(kind: Type) -> bool:
    if isinstance(kind, TupleType):
        return all(map(_is_kept, kind.items))
    is_known = isinstance(kind, TensorType) and is_static(kind.shape)
    return is_known and math.prod(kind.shape) * kind.dtype.itemsize <= LARGEST_CONSTANT


def _wanted_orders(order: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, tuple[int, ...]]:
    """For arrays that are read transposed, the order of axes in memory that suits the reader."""
    wanted: dict[Node, tuple[int, ...]] = {}
    settled = set(outputs)
    for node in reversed(order):
        for operand in node.operands:
            if operand not in settled and node.op is transpose:
                axes = wanted.get(node, range(node.type.ndim))
                wanted[operand] = tuple(node.attrs.axes[axis] for axis in axes)
            elif operand not in settled and node in wanted and isinstance(node.op, Elementwise):
                wanted[operand] = wanted[node]
            settled.add(operand)
    return wanted


def _form_of(source: Value, text: str, shape: Sequence[Dim]) -> Note:
    """The note of a view or conversion of `source`."""
    if source.literal is not None:
        return Note(None, filled_name(source))
    if ".T" in text or ".transpose(" in text:
        return Note(None, f"{source.note.name}_T")
    if ".reshape(" in text:
        return Note(None, f"{source.note.name}_{'reshaped' if shape[1:] else 'flat'}")
    return source.note


def filled_name(number: Value) -> str:
    """A name for an array that is this literal everywhere."""
    text = str(number.name).removesuffix(".0")
    return {"0": "zeros", "1": "ones"}.get(text, f"all_{text}" if text.isdigit() else "filled")


class Builder:
    def __init__(
        self, module: Module, sizes: dict[Dim, str], outputs: Sequence[Node], names: Names
    ) -> None:
        self.module = module
        self.names = names  # of the graph or body being written
        self.note = BLANK  # of the current node
        self.columns: dict[Value, tuple[Value, int, int]] = {}  # see `emit_control`
        self.packable: set[tuple[Node, int]] = set()
        self._hides_calls = hides_calls(outputs)
        self.np = module.np
        self.sizes = sizes
        self.in_c_order = set(outputs)  # any other order would cost these a copy
        self.values: list[Value] = []
        self.setup = Block(None)  # runs once, at import
        self.main = self.block = Block(self.setup)
        self.placed: dict[Node, Any] = {}  # a tuple of them for a node with several results
        self.reads: Counter[Node] = Counter()
        self.origin: Location | None = None
        self.hint: Sequence[int] = ()  # the order wanted for the current node, if not its own
        self.in_loop = False
        self.in_errstate = False
        self._literals: dict[tuple[np.dtype, str], Value] = {}

    # Walking the graph

    def run(self, outputs: Sequence[Node]) -> list[Placed]:
        """Add steps for `outputs` to the current block."""
        known, block, outer = self.placed, self.block, (self.reads, self.origin, self.note)
        order = schedule(outputs, known)
        wanted = _wanted_orders(order, outputs)
        self.in_c_order.update(x for node in order if node.op is native for x in node.operands)
        self.reads = Counter([*outputs, *[source for node in order for source in node.inputs]])
        self.packable |= tapes_that_only_loops_read(order, outputs)
        for node in order:
            operands = [known[operand] for operand in node.operands]
            self.note, self.hint = self.names[node], wanted.get(node, ())
            own = note_of(node).place
            self.origin = (own and own.location) or node.origin
            start = len(self.values)
            early = self._is_known_at_import(node, operands, block)
            self.block = self.setup if early else block
            handler = HANDLERS.get(node.op) or next(
                HANDLERS[kind] for kind in type(node.op).__mro__ if kind in HANDLERS
            )
            known[node] = placed = handler(self, node, *operands)
            if isinstance(placed, Placed):
                self._name(placed.value, start)
        self.block, (self.reads, self.origin, self.note) = block, outer
        return [known[node] for node in outputs]

    def _name(self, result: Value, start: int) -> None:
        """Name the current node's value, unless an earlier node made it and has a better name."""
        for value in (result, result.owner):
            is_better = self.note.rank > value.note.rank and value.name is None
            if value.number >= start or is_better or value.note is BLANK:
                value.note = self.note

    @property
    def calls_are_free(self) -> bool:
        """Whether a fraction of a microsecond more for this statement could never be measured."""
        return self._hides_calls and not self.in_loop

    def _is_known_at_import(self, node: Node, operands: Sequence[object], block: Block) -> bool:
        # Work in a body may never run, so there it must not be able to raise or warn.
        return (
            node.is_constant
            and _is_kept(node.type)
            and all(isinstance(x, Placed) and x.value.block is self.setup for x in operands)
            and (block is self.main or not operands or quiet_value(node) is not None)
        )

    @contextlib.contextmanager
    def entering(self, block: Block, *, repeats: bool = False) -> Iterator[None]:
        outer = self.block, self.placed, self.in_loop, self.in_errstate, self.names
        self.block = block
        self.in_loop |= repeats or block.repeats
        yield
        self.block, self.placed, self.in_loop, self.in_errstate, self.names = outer

    @contextlib.contextmanager
    def inside(
        self, block: Block, node: Node, body: Body, arguments: Sequence[Placed]
    ) -> Iterator[list[Placed]]:
        """Add a body's steps to `block`, and give its outputs while their sizes have meaning."""
        with self.entering(block):
            self.in_errstate |= bool(getattr(node.attrs, "errstate", ()))
            self.names = self.names.inside(node, body)
            self.placed = {
                parameter: self.retyped(x, getattr(parameter.type, "shape", ()))
                for parameter, x in zip(body.parameters, arguments, strict=True)
            }
            yield self.run(body.outputs)

    def retyped(self, x: Placed, shape: Shape) -> Placed:
        """`x` under another form of its shape, in which more axes may be known to be 1."""
        if 1 not in [shape[axis] for axis in x.axes]:
            return x._replace(shape=shape)
        source = x.value
        lengths = tuple(shape[axis] for axis in x.axes)
        # A step of its own, since it must not move ahead of what made the lengths equal.
        view = self.compute(f"{source}[...]", source.dtype, lengths, bases=(source,))
        axes = tuple(axis for axis in x.axes if shape[axis] != 1)
        return Placed(self.place(view, lengths).value, shape, axes)

    # Values and steps

    def value(self, dtype: np.dtype | None, shape: Sequence[Dim] = (), **facts: Any) -> Value:
        """A new value, by default of the current block. `facts` are fields of `Value`."""
        facts.setdefault("block", self.block)
        facts.setdefault("note", Note(None, self.note.name))
        value = Value(len(self.values), dtype=dtype, shape=tuple(shape), **facts)
        self.values.append(value)
        return value

    def mentioned(self, text: str) -> list[Value]:
        return [self.values[int(number)] for number in MENTION.findall(text)]

    def add(self, kind: Kind, results: Sequence[Value], text: str, **parts: Any) -> Step:
        mentions = dict.fromkeys(self.mentioned(text + (parts.get("into") or "")))
        reads = [value for value in mentions if value not in results]
        step = Step(kind, list(results), text, reads, self.origin, self.note.place, **parts)
        step.reads += step.takes
        if kind is Kind.STATEMENT:
            for result, taken in zip(results, step.takes, strict=False):
                result.replaces = taken
        self.block.steps.append(step)
        return step

    def compute(
        self, text: str, dtype: np.dtype | None, shape: Sequence[Dim] = (), **facts: Any
    ) -> Value:
        """The value of an expression: a new array, unless it is given `bases`."""
        result = self.value(dtype, shape, **facts)
        self.add(Kind.EXPRESSION, [result], text)
        return result

    def call(
        self, function: str, arguments: Sequence[object], dtype: np.dtype, shape: Sequence[Dim]
    ) -> Value:
        """The result of a function that takes `out`."""
        result, call = self.value(dtype, shape), f"{function}({', '.join(map(str, arguments))}"
        into = f"{call}, out={result})" if shape else None
        self.add(Kind.EXPRESSION, [result], f"{call})", call=call, into=into)
        return result

    def shared(self, text: str, dtype: np.dtype, shape: Sequence[Dim] = (), **facts: Any) -> Value:
        """Like `compute`, for what cannot fail: it is made once, and outside loops if it can be."""
        if sources := self.mentioned(text):
            facts.setdefault("note", _form_of(sources[0], text, shape))
        return self._once(text, shape, lambda: self.compute(text, dtype, shape, **facts))

    def _once(self, text: str, shape: Sequence[Dim], make: Callable[[], Value]) -> Value:
        homes = {value.block for value in self.mentioned(text)}
        block = target = self.block  # `block` looks outwards, and `target` follows out of loops
        while text not in block.shared:
            if block in homes or block.parent is None:
                is_static_data = block is self.setup and is_static(shape)
                if is_static_data and math.prod(shape) * 8 <= LARGEST_CONSTANT:
                    target = block
                current, self.block = self.block, target
                target.shared[text] = make()
                self.block = current
                return target.shared[text]
            if block.repeats:
                target = block.parent
            block = block.parent
        return block.shared[text]

    # Scalars and sizes

    def literal(self, number: np.generic) -> Value:
        text = self.module.number(number)
        if (number.dtype, text) not in self._literals:
            bounds = (int(number),) * 2 if number.dtype == np.int64 else INT64
            facts = {"name": text, "literal": number, "finite": bool(np.isfinite(number))}
            value = self.value(number.dtype, block=self.setup, weak=True, bounds=bounds, **facts)
            self._literals[number.dtype, text] = value
        return self._literals[number.dtype, text]

    def strong(self, value: Value) -> Value:
        """The value as NumPy's own type."""
        if not value.weak:
            return value
        if value.literal is not None and value.dtype == bool:
            text = self.module.scalar(value.literal)
            return self.value(value.dtype, name=text, literal=value.literal)
        text = f"{self.module.dtype(value.dtype)}({value})"
        return self.shared(text, value.dtype, literal=value.literal, finite=value.finite)

    def plain(self, value: Value) -> Value:
        """A scalar as a Python number, if one can hold it."""
        if value.weak or not is_weakable(value.dtype):
            return value
        convert = self.module.builtin(type(value.dtype.type().item()).__name__)
        return self.shared(f"{convert}({value})", value.dtype, weak=True, finite=value.finite)

    def dim(self, dim: Dim) -> str:
        return str(dim) if type(dim) is int else print_dim(dim, self._symbol, self.module)

    def _symbol(self, symbol: Any) -> str:
        if not hasattr(symbol, "definer"):
            if symbol not in self.sizes:
                raise unbound_size(symbol)
            name = self.sizes[symbol]
            if name not in self.main.shared:
                self.main.shared[name] = self.value(
                    INT.dtype, block=self.main, name=name, weak=True
                )
            return str(self.main.shared[name])
        if symbol.definer not in self.placed:
            self.run([symbol.definer])
        return str(self.plain(self.placed[symbol.definer].value))

    def shape(self, shape: Sequence[Dim]) -> str:
        """A shape as NumPy's constructors take it."""
        return self.dim(shape[0]) if len(shape) == 1 else tuple_of(map(self.dim, shape))

    # Arrays

    def view(self, text: str, base: Value, shape: Sequence[Dim], **facts: Any) -> Value:
        """A view that cannot fail; one without axes is a scalar of its own."""
        if shape:
            facts["bases"] = (base,)
            facts.setdefault("contiguous", base.contiguous and facts.get("whole", False))
        return self.shared(text, base.dtype, shape, finite=base.finite, **facts)

    def reshaped(self, value: Value, shape: Sequence[Dim]) -> Value:
        shape = tuple(shape)
        if is_static(shape) and shape in (value.shape, value.owner.shape):
            return value if shape == value.shape else value.owner
        source = value.owner if value.owner.contiguous else value
        text = f"{source}.reshape({', '.join(map(self.dim, shape))})"
        return self.view(text, source, shape, whole=True, contiguous=True)

    def suffix(self, x: Placed, order: Sequence[int]) -> str:
        """What follows the value to give it these axes, of length 1 where it lacks one."""
        moves = [x.axes.index(axis) for axis in order if axis in x.axes]
        text = ""
        if moves != sorted(moves):
            is_reversal = moves == sorted(moves, reverse=True)
            text = ".T" if is_reversal else f".transpose({', '.join(map(str, moves))})"
        if len(order) > len(moves):
            key = ", ".join(":" if axis in x.axes else "None" for axis in order)
            text += f"[{key.rstrip(':, ')}]"
        return text

    def arranged(self, x: Placed, order: Sequence[int]) -> Value:
        """A view with these axes, of length 1 where the array `x` lacks one."""
        suffix = self.suffix(x, order)
        if not suffix:
            return x.value
        shape = [x.shape[axis] if axis in x.axes else 1 for axis in order]
        return self.view(f"{x.value}{suffix}", x.value, shape, whole=suffix[0] == "[")

    def aligned(self, x: Placed, order: Sequence[int]) -> Value:
        """A value that NumPy broadcasts rightly against an array with these axes."""
        first = next((i for i, axis in enumerate(order) if axis in x.axes), len(order))
        return self.arranged(x, order[first:])

    def empty(self, dtype: np.dtype, shape: Shape) -> Value:
        result = self.value(dtype, shape)
        text = f"{self.np}.empty({self.shape(shape)}{self.dtype_argument(dtype)})"
        self.add(Kind.EXPRESSION, [result], text, into="")
        return result

    def dtype_argument(self, dtype: np.dtype) -> str:
        return "" if dtype == np.float64 else f", {self.module.dtype(dtype)}"

    def copy(self, x: Placed, order: Sequence[int]) -> Value:
        """A new array with these axes, which include all of the value's."""
        dtype, shape, source = x.value.dtype, x.lengths(order), self.aligned(x, order)
        note = Note(None, source.note.name if source.literal is None else filled_name(source))
        result = self.value(dtype, shape, finite=source.finite, note=note)
        into = f"{result}[...] = {source}" if x.axes else f"{result}.fill({source})"
        if len(order) == len(x.axes):
            text = f"{source}.copy()"
        elif source.is_zero:
            text = f"{self.np}.zeros({self.shape(shape)}{self.dtype_argument(dtype)})"
        else:
            text = f"{self.np}.full({self.shape(shape)}, {source}{self.dtype_argument(dtype)})"
        self.add(Kind.EXPRESSION, [result], text, into=into)
        return result

    def packed(self, x: Placed, order: Sequence[int]) -> Placed:
        """`x` in contiguous memory with these axes in this order, to be read only."""
        order = tuple(order)
        if order == x.axes and x.value.contiguous:
            return x
        shape = x.lengths(order)
        key = f"{x.value} from {x.axes} to {order} as {self.shape(shape)}"
        return Placed(self._once(key, shape, lambda: self.copy(x, order)), x.shape, order)

    def dense(self, x: Placed, needed: Sequence[int] | None = None) -> Placed:
        """`x` with memory along the `needed` axes: by default all that are not of length 1."""
        wanted = real_axes(x.shape) if needed is None else needed
        missing = [axis for axis in wanted if axis not in x.axes]
        if not missing:
            return x
        order = [*missing, *x.axes]
        return self.packed(x, sorted(order) if list(x.axes) == sorted(x.axes) else order)

    def full(self, x: Placed) -> Value:
        """The node's value as NumPy would have it: a scalar, or an array of its shape."""
        axes = range(len(x.shape))
        if not axes:
            return self.strong(x.value)
        return self.arranged(self.dense(x, None if x.axes else axes), axes)

    def place(self, value: Value, shape: Shape) -> Placed:
        """The inverse of `full`."""
        if 1 in shape:
            key = ", ".join("0" if dim == 1 else ":" for dim in shape).rstrip(":, ")
            kept = [dim for dim in shape if dim != 1]
            if kept and is_static(kept) and value.owner.shape == tuple(kept):
                value = value.owner
            else:
                value = self.view(f"{value}[{key}]", value, kept, whole=bool(kept))
        return Placed.of(value, shape)

    def owned(self, x: Placed, order: Sequence[int] | None = None) -> Value:
        """`x` as an array that the code may overwrite or give away; by default as `full`."""
        order = range(len(x.shape)) if order is None else order
        if not order:
            return x.value
        if not x.axes or any(axis not in x.axes and x.shape[axis] != 1 for axis in order):
            return self.copy(x, order)
        source = self.arranged(x, order)
        result = self.value(source.dtype, x.lengths(order), note=Note(None, x.value.note.name))
        self.add(Kind.OWN, [result], f"{source}.copy()", into=f"{result}[...] = {source}")
        return result
