"""The call path: a function, generated for each signature, that tests a call and runs it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from gradsmith.capture import code_key
from gradsmith.capture.pandas_objects import Labelled
from gradsmith.compiler.dynamic_axes import declining_short_axes, dynamic_places
from gradsmith.compiler.generator_states import advancing_generators
from gradsmith.compiler.program import TracedCall
from gradsmith.compiler.signature import Leaf, Opaque, Static, Traced, Unread
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.types import Function, TensorType
from gradsmith.symbolic.tracer.paths import PathChanged
from gradsmith.symbolic.tracer.tensor import Form
from gradsmith.symbolic.trees import Structure, Tree, split_node

MISS = object()
Entry = Callable[[Function, tuple[Tree, ...], dict[str, Tree]], Tree]


class _Writer:
    """The lines of an entry. Users' values are globals of it, and never part of its text."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.globals: dict[str, Any] = {"__name__": __name__, "MISS": MISS}
        self.leaves: list[str] = []
        self._numbers = itertools.count()

    def constant(self, value: object) -> str:
        name = f"c{len(self.globals)}"
        self.globals[name] = value
        return name

    def miss_if(self, *tests: str) -> None:
        self.lines.append(f"if {' or '.join(tests)}: return MISS")

    def unpack(self, structure: Structure, name: str, *, check_kind: bool = True) -> None:
        kind = structure.kind
        if kind is None:
            self.leaves.append(name)
            return
        tests = [f"type({name}) is not {self.constant(kind)}"] if check_kind else []
        keys = self.constant(structure.keys)
        if structure.static is not None or not issubclass(kind, dict | tuple | list):
            items = f"v{next(self._numbers)}"
            if tests:
                self.miss_if(tests.pop())
            split = self.constant(functools.partial(_items, structure))
            self.lines.append(f"{items} = {split}({name})")
            test = f"{items} is None"
        elif issubclass(kind, dict):
            test = f"tuple({name}) != {keys}" if structure.keys else name
            items = f"{name}.values()"
        else:
            test, items = f"len({name}) != {len(structure.children)}", name
        self.miss_if(*tests, test)
        names = [f"v{next(self._numbers)}" for _ in structure.children]
        if names:
            self.lines.append(f"{', '.join(names)}, = {items}")
        for child, child_name in zip(structure.children, names, strict=True):
            self.unpack(child, child_name)

    def test(self, leaf: Leaf, name: str) -> None:
        if isinstance(leaf, Static):
            kind, value = self.constant(leaf.kind), self.constant(leaf.value)
            self.miss_if(f"type({name}) is not {kind}", f"{name} != {value}")
            if leaf.text:
                self.miss_if(f"repr({name}) != {self.constant(leaf.text)}")
        elif isinstance(leaf, Unread):
            self.miss_if(f"type({name}) is not {self.constant(leaf.kind)}")
        elif not isinstance(leaf, Traced):
            self.miss_if(f"{self.constant(code_key)}({name}) != {self.constant(leaf.key)}")
        elif leaf.labels is not None:
            kind, labels = self.constant(Labelled), self.constant(leaf.labels)
            self.miss_if(f"type({name}) is not {kind}", f"{name}.labels != {labels}")
            self.lines.append(f"{name} = {name}.array")
            self.test(leaf._replace(labels=None), name)
        elif leaf.form is Form.ARRAY:
            dtype = self.constant(leaf.type.dtype)
            self.miss_if(
                f"type({name}) is not {self.constant(np.ndarray)}",
                *_layout_tests(name, leaf),
                f"({name}.dtype is not {dtype} and {name}.dtype != {dtype})",
            )
        elif leaf.form is Form.SCALAR:
            # Equal dtypes can have different scalar types, such as long and long long.
            kind, dtype = self.constant(np.generic), self.constant(leaf.type.dtype)
            exact = f"type({name}) is {self.constant(leaf.type.dtype.type)}"
            self.miss_if(f"not ({exact} or isinstance({name}, {kind}) and {name}.dtype == {dtype})")
        else:
            kind = self.constant(type(leaf.type.dtype.type().item()))
            self.miss_if(f"type({name}) is not {kind}")

    def value(self, kind: TensorType, name: str) -> str:
        """The input as generated code takes it: a NumPy scalar where it has no axes."""
        return name if kind.shape else f"{self.constant(kind.dtype.type)}({name})"


def _layout_tests(name: str, leaf: Traced) -> list[str]:
    """Tests for a wrong shape or order. Generated code checks named sizes itself."""
    shape = leaf.type.shape
    if is_static(shape):
        tests = [f"{name}.shape != {shape}"]
    else:
        tests = [f"{name}.ndim != {len(shape)}"]
        tests += [f"{name}.shape[{i}] != {dim}" for i, dim in enumerate(shape) if type(dim) is int]
    if len(shape) > 1:
        tests.append(f"{'not ' if leaf.row_major else ''}{name}.flags.c_contiguous")
    return tests


def _items(structure: Structure, tree: Tree) -> Collection[Tree] | None:
    """What a tree holds at its top level; None unless that is built as `structure` is."""
    parts = split_node(tree)
    if parts is None or parts.keys != structure.keys or parts.static != structure.static:
        return None
    return parts.items if len(parts.items) == len(structure.children) else None


def make_entry(call: TracedCall, code: Function) -> Entry:
    """`entry(function, args, kwargs)`: the call's result, or MISS if it needs other code.

    `code` takes the traced leaves and then the captured values. It returns the result, and after
    it the new contents of the `written` inputs and the `stored` values, if any. No `overwritten`
    input may overlap another. Nothing outside changes unless `code` returns.
    """
    out = _Writer()
    signature, reader = call.signature, call.reader
    overwritten, written = call.overwritten, [i for i in call.written if i not in call.generators]
    dynamic = dynamic_places(signature)
    if dynamic:
        code = declining_short_axes(dynamic, code, follows_path=bool(call.followed))
    if call.generators:
        code = advancing_generators(call, code)
    for structure, name in zip(signature.structure.children, ("args", "kwargs"), strict=True):
        out.unpack(structure, name, check_kind=False)
    inputs, objects = [], []
    for leaf, name in zip(signature.leaves, out.leaves, strict=True):
        out.test(leaf, name)
        if isinstance(leaf, Traced):
            inputs.append((leaf.type, name))
        elif isinstance(leaf, Opaque):
            objects.append(name)
    subject = f"(function, {', '.join(objects)})" if objects else "function"
    if reader is not None:
        out.lines.append(f"captured = {out.constant(reader)}({subject})")
        out.miss_if("captured is None")
        captured = list(call.inputs.values())[len(inputs) :]
        inputs += [(node.tensor_type, f"captured[{i}]") for i, node in enumerate(captured)]
    names = [name for _, name in inputs]
    if call.frozen or call.identities:
        out.miss_if(f"not {out.constant(call.suits)}([{', '.join(names)}])")
    elif call.int_guard is not None:
        ints = ", ".join(names[i] for i in call.int_guard.positions)
        out.miss_if(f"not {out.constant(call.int_guard.function())}({ints})")
    out.lines += [f"{out.constant(concern.warn)}()" for concern in call.concerns]
    if overwritten:
        check = out.constant(_check_writes)
        out.lines.append(f"{check}([{', '.join(names)}], {overwritten}, {written})")
    running = f"{out.constant(code)}({', '.join(out.value(*pair) for pair in inputs)})"
    targets = "".join(f", {names[i]}[...]" for i in written)
    targets += ", *stored" if call.stored else ""
    running = f"result{targets} = {running}"
    if call.followed or dynamic:
        out.lines += [f"try: {running}", f"except {out.constant(PathChanged)}: return MISS"]
    else:
        out.lines.append(running)
    if call.write_back:
        given = f"{subject}, [{', '.join(names)}], {'stored' if call.stored else ()}, result"
        out.lines.append(f"{out.constant(call.write_back.apply)}({given})")
    out.lines.append("return result")
    exec("\n    ".join(["def entry(function, args, kwargs):", *out.lines]), out.globals)
    return out.globals.pop("entry")


def _check_writes(
    inputs: Sequence[np.ndarray], overwritten: Sequence[int], written: Sequence[int]
) -> None:
    """Refuse a call whose writes would fail, or would show through another argument."""
    for i in overwritten:
        for j, other in enumerate(inputs):
            if i != j and isinstance(other, np.ndarray) and np.shares_memory(inputs[i], other):
                raise TraceError(
                    "the function writes into an array that shares memory with another that it "
                    "reads; pass a .copy() of one of them"
                )
    if not all(inputs[i].flags.writeable for i in written):
        raise ValueError("assignment destination is read-only")
