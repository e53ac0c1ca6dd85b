"""The text of one kernel as it is being written: its parameters, names, memory and lines."""

from __future__ import annotations

import ast
import contextlib
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.backends.common.module import Module, tuple_of
from gradsmith.backends.common.sizes import print_dim
from gradsmith.backends.numba.formulas import NUMBERS, formula_for
from gradsmith.backends.numba.runtime import (
    compiling,
    derived_math,
    heap,
    intrinsics,
    threads,
    vector_math,
)
from gradsmith.backends.numba.support import is_array, name_of
from gradsmith.symbolic.ir.dims import Dim, is_static
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import INT, TapeType, TensorType

_HELPERS = {
    name: value
    for part in (derived_math, heap, intrinsics, threads, vector_math)
    for name, value in vars(part).items()
    if getattr(value, "__module__", None) == part.__name__
}
_STACK_BYTES = 400_000
_STACK_BYTES_EACH = 4096  # for a whole array; a tile may take more


class Value(NamedTuple):
    """A local variable of a kernel: a number, a tape's address, or a pointer to C-ordered data."""

    name: str
    owned: bool = False  # it may be overwritten once nothing else reads it
    bases: frozenset[str] = frozenset()  # the memory that it may point to


def tidy(expression: str) -> str:
    """The expression without needless brackets."""
    return ast.unparse(ast.parse(expression, mode="eval"))


class Source:
    """A kernel takes `operands`, then `sizes`, then `buffers`."""

    def __init__(self, module: Module, hints: dict[Node, str]) -> None:
        self.module = module
        self._hints = hints
        self._names = Module([*_HELPERS, "np", "math", "ticket", "is_caller", "heap"])
        self.operands: dict[Node, str] = {}
        self.sizes: dict[Any, str] = {}
        self.buffers: dict[str, TensorType] = {}
        self.sites: set[str] = set()  # memory of fixed size that serves one value
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.depth = 0
        self.uses_heap = False
        self.is_brief = False  # too quick to be worth giving up the interpreter's lock for
        self.chunks: Dim = 1
        self._stack_bytes = 0
        self._failures: list[str] = []
        self._reports: dict[tuple[int, np.dtype[Any]], str] = {}

    def fresh(self, hint: str, *, numbered: bool = False) -> str:
        return self._names.fresh(hint, numbered=numbered)

    def variable(self, depth: int) -> str:
        """The name of a nest's loop variable at this depth."""
        return self._names.once(depth, lambda: self.fresh("ijkl"[min(depth, 3)]))

    def name_for(self, node: Node) -> str:
        hint = self._hints.get(node)
        # The module gives a helper a suffix when the user has its name, so keep clear of those.
        if hint and not {hint, hint.rpartition("_")[0]} & {*_HELPERS, "np", "math", "builtins"}:
            return self.fresh(hint)
        stem = "tape" if isinstance(node.type, TapeType) else "a" if is_array(node) else "s"
        return self.fresh(stem, numbered=True)

    def helper(self, name: str) -> str:
        """How to reach a function of the runtime, a library or one of Python's own names."""
        if name in ("np", "math"):
            return self.module.np if name == "np" else self.module.library(name)
        return self.module.helper(_HELPERS[name]) if name in _HELPERS else self.module.builtin(name)

    def call(self, name: str, *args: object) -> str:
        return f"{self.helper(name)}({', '.join(map(str, args))})"

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def assign(self, target: str, expression: str) -> None:
        self.line(f"{target} = {tidy(expression)}")

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self.depth += 1
        before = len(self.lines)
        yield
        if len(self.lines) == before:
            self.line("pass")
        self.depth -= 1

    def loop(self, variable: str, low: object, high: object) -> Any:
        bounds = [high] if str(low) == "0" else [low, high]
        return self.block(f"for {variable} in {tidy(self.call('range', *bounds))}")

    def element_type(self, dtype: np.dtype[Any]) -> str:
        return f"{self.module.np}.{'uint8' if dtype.kind == 'b' else dtype.name}"

    def number(self, value: Any) -> str:
        text = repr(bool(value)) if value.dtype.kind == "b" else self.module.number(value)
        is_plain = value.dtype in (np.float64, np.int64, bool)
        return f"({text})" if is_plain else f"{self.element_type(value.dtype)}({text})"

    def read(self, place: str, dtype: np.dtype[Any]) -> str:
        return f"({place} != 0)" if dtype.kind == "b" else place

    def apply(
        self, name: str, operands: Sequence[str], dtypes: list[Any], result: Any, *, alone: bool
    ) -> str:
        """An op on scalars. Operands and result are safe to put inside other expressions."""
        formula = formula_for(name, dtypes, result)
        assert formula is not None
        text = (alone and formula.alone) or formula.text
        fields = {
            field: self.number(dtypes[-1].type(NUMBERS[field]))
            if field in NUMBERS
            else self.helper(field)
            for _, field, _, _ in string.Formatter().parse(text)
            if field and not field.isdigit()
        }
        # Numba widens the results of integer arithmetic.
        narrow = self.element_type(result) if result.kind in "iu" and result != np.int64 else ""
        return f"{narrow}({text.format(*operands, **fields)})"

    def buffer(self, name: str, kind: TensorType) -> str:
        """An array that the caller provides."""
        self.buffers[name] = kind
        return name

    def on_stack(self, name: str, kind: TensorType, most: int = _STACK_BYTES) -> bool:
        """Put an array on the stack, if it is small enough."""
        size = kind.size * kind.dtype.itemsize
        if not is_static(kind.shape) or size > min(most, _STACK_BYTES - self._stack_bytes):
            return False
        self._stack_bytes += size
        room = self.call("stack", max(kind.size, 1), self.element_type(kind.dtype))
        self.prologue.append(f"{name} = {room}")
        return True

    def allocate(self, size: str) -> str:
        self.uses_heap = True
        return self.call("allocate", "heap", size)

    def pointer(self, address: str, dtype: np.dtype[Any]) -> str:
        return self.call("pointer", address, self.element_type(dtype))

    def fail(self, error: type, message: str, values: Sequence[tuple[str, Any]] = ()) -> None:
        """Raise `error(message.format(*values))`. Kernels hold no objects, so the caller does."""
        shown = []
        for position, (text, dtype) in enumerate(values):
            if (position, dtype) not in self._reports:
                name = self.fresh("report", numbered=True)
                self._reports[position, dtype] = self.buffer(name, TensorType((1,), dtype))
            shown.append(f"{self._reports[position, dtype]}[0]")
            self.line(f"{shown[-1]} = {text}")
        self.line(f"raise {self.helper('AssertionError')}({len(self._failures)})")
        self._failures.append(f"{self.module.value(error)}({message!r}.format({', '.join(shown)}))")

    def define(self, scalars: Sequence[str], dim: Callable[[Dim], str]) -> str:
        """Add the kernel to the module, and give the name of the function that runs it.

        That returns the buffers, then the `scalars`.
        """
        chunks = dim(self.chunks)
        kinds: dict[str, Any] = {name: node.type for node, name in self.operands.items()}
        kinds |= {"heap": INT.with_shape([1])} if self.uses_heap else {}
        kinds |= dict.fromkeys(self.sizes.values(), INT) | self.buffers
        arguments = ", ".join(kinds)
        name = self._module_name("kernel")
        if self.chunks == 1:
            ending = [f"return {tuple_of(scalars)}"] if scalars else []
            call = f"{name}({arguments})"
            scalars = [self.fresh("result", numbered=True) for _ in scalars]
            call = f"{tuple_of(scalars)} = {call}" if scalars else call
        else:
            ending, call = [], self.call("run_chunks", name, chunks, arguments)
            kinds = {"ticket": INT.with_shape([4]), "is_caller": INT.with_dtype(bool), **kinds}
        arrays = [x for x, kind in kinds.items() if isinstance(kind, TensorType) and kind.shape]
        start = [f"{array} = {self.call('data', array)}" for array in arrays]
        signature = "".join(f"{_numba_type(kind)}, " for kind in kinds.values())
        options = ", nogil=False" * self.is_brief
        head = f'@{self.module.helper(compiling.kernel)}("{signature.rstrip()}"{options})\n'
        body = [*start, *self.prologue, *self.lines, *ending]
        self.module.definitions.append(head + _function(name, ", ".join(kinds), body))

        steps = [call]
        if self._failures:
            steps = ["try:", f"    {call}", f"except {self.helper('AssertionError')} as failure:"]
            for number, error in enumerate(self._failures):
                steps += [
                    f"    if failure.args[0] == {number}:",
                    f"        raise {error} from None",
                ]
        runner = self._module_name("fused")
        steps.append(f"return {tuple_of([*self.buffers, *scalars])}")
        self.module.definitions.append(_function(runner, arguments, steps))
        return runner

    def _module_name(self, stem: str) -> str:
        """A new name that no parameter hides."""
        names = iter(lambda: self.module.fresh(stem, numbered=True), None)
        return next(name for name in names if name not in self._hints.values())


def _function(name: str, parameters: str, body: Sequence[str]) -> str:
    return "\n    ".join([f"def {name}({parameters}):", *body])


def _numba_type(kind: TensorType | TapeType) -> str:
    if isinstance(kind, TapeType):
        return "int64"
    scalar = "boolean" if kind.dtype.kind == "b" else kind.dtype.name
    return f"{scalar}[{':, ' * (kind.ndim - 1)}::1]" if kind.shape else scalar


class Scope:
    """The variables that hold a graph's nodes: the kernel's own graph, or a body `inside` it."""

    def __init__(self, source: Source, *, inside: bool) -> None:
        self.source = source
        self.inside = inside
        self.values: dict[Node, Value] = {}
        self.homes: dict[Node, str] = {}  # the buffers that some arrays must be in

    def __getitem__(self, node: Node) -> Value:
        if node not in self.values:
            assert not self.inside or name_of(node) == "constant"
            operands = self.source.operands
            if node not in operands:
                operands[node] = self.source.name_for(node)
                self.source.uses_heap |= isinstance(node.type, TapeType)  # keeps the tape alive
            self.values[node] = Value(operands[node])
        return self.values[node]

    def dim(self, dim: Dim) -> str:
        def symbol(size: Any) -> str:
            if hasattr(size, "definer"):
                return self[size.definer].name
            if size not in self.source.sizes:
                self.source.sizes[size] = self.source.fresh(f"size_{size.name}")
            return self.source.sizes[size]

        text = print_dim(dim, symbol, self.source.module)
        return text if text.isidentifier() or text.isdigit() else f"({text})"

    def new_value(self, node: Node) -> Value:
        """Where to compute a node."""
        if is_array(node):
            return self.new_array(node, self.homes.get(node))
        return Value(self.source.name_for(node))

    def new_array(self, like: Node, home: str | None = None) -> Value:
        name = home or self.room(self.source.name_for(like), like.tensor_type, _STACK_BYTES_EACH)
        return Value(name, True, frozenset([name]))

    def room(self, name: str, kind: TensorType, most_on_stack: int = _STACK_BYTES) -> str:
        """Give `name` memory of its own for an array."""
        source = self.source
        if source.on_stack(name, kind, most_on_stack):
            pass
        elif is_static(kind.shape) or not self.inside:
            source.buffer(name, kind)
        else:
            size, capacity = self.dim(kind.size), source.fresh("capacity", numbered=True)
            source.prologue.append(f"{name}, {capacity} = {source.pointer('0', kind.dtype)}, 0")
            with source.block(f"if {size} > {capacity}"):
                source.assign(capacity, f"{size} + {capacity}")
                address = source.allocate(f"{kind.dtype.itemsize} * {capacity}")
                source.assign(name, source.pointer(address, kind.dtype))
            return name
        source.sites.add(name)
        return name

    def copy(self, target: str, value: str, kind: TensorType) -> None:
        self.source.line(tidy(self.source.call("copy", target, value, self.dim(kind.size))))
