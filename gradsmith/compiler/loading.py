"""A program as the text of a Python module, and that text as a running function."""

from __future__ import annotations

import collections
import hashlib
import linecache
import traceback
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

from gradsmith.backends.common.routine import Line
from gradsmith.compiler.program import Program
from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer.stand_ins import StandIn, made_real
from gradsmith.symbolic.trees import LEAF, Structure

_ORIGINS = "__origins__"


class Assembled(NamedTuple):
    """In a result, stands for `function(*args)` run on the computed arrays.

    `function` is the dotted name of something in NumPy or SciPy.
    """

    function: str
    args: tuple[object, ...]

    def _refuse(self, *_: object) -> NoReturn:
        raise TraceError(
            "a sparse result can only be returned; inside a traced function use sparse=False, "
            "gs.jvp or gs.hvp"
        )

    __matmul__ = __rmatmul__ = __mul__ = __rmul__ = __add__ = __neg__ = _refuse  # type: ignore[misc]

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()


class ModuleWriter:
    """Writes the module that runs in this process, which takes any object as a global."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.imports = list(program.routine.imports)
        self.definitions = list(program.routine.definitions)
        self.globals: dict[str, Any] = {}

    def value(self, value: object) -> str:
        """An expression for a static value."""
        if type(value) in (type(None), bool, int, str, bytes):
            return ascii(value)
        name = f"{self.program.prefix}{len(self.globals)}"
        self.globals[name] = value
        return name

    def imported(self, dotted: str) -> str:
        """An expression for something in a library, which no argument's name can shadow."""
        module, _, member = dotted.rpartition(".")
        name = self.program.prefix + member
        self.imports.append(f"from {module} import {member} as {name}")
        return name

    def record(self, structure: Structure, items: Sequence[str]) -> str:
        """An expression for a named tuple, a dataclass or another class that is a tree."""
        flat = structure._replace(children=(LEAF,) * len(items))
        return f"{self.value(flat.build)}([{', '.join(items)}])"

    def tree(self, structure: Structure, leaves: Iterator[object], results: Iterator[str]) -> str:
        if structure.kind is None:
            leaf = next(leaves)
            return next(results) if isinstance(leaf, Node) else self.value(leaf)
        if structure.kind is Assembled:
            function = self.imported(str(next(leaves)))
            return function + self.tree(structure.children[1], leaves, results)
        items = [self.tree(child, leaves, results) for child in structure.children]
        if issubclass(structure.kind, StandIn):
            return f"{self.value(made_real)}({self.record(structure, items)})"
        if structure.static is not None:
            return self.record(structure, items)
        if structure.kind is tuple:
            return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
        if structure.kind is list:
            return f"[{', '.join(items)}]"
        if not issubclass(structure.kind, dict):
            return self.record(structure, items)
        pairs = [f"{self.value(k)}: {item}" for k, item in zip(structure.keys, items, strict=True)]
        text = f"{{{', '.join(pairs)}}}"
        is_ordered = structure.kind is collections.OrderedDict
        return f"{self.imported('collections.OrderedDict')}({text})" if is_ordered else text

    def results(self) -> tuple[str, list[str]]:
        """Expressions for the result, each written input's new contents, and the stored values."""
        call = self.program.call
        results = iter(self.program.routine.results)
        if call.effects is not None:
            next(results)  # the run-time checks, which have no value
        return self.tree(call.structure, iter(call.leaves), results), list(results)

    def lines(self, parameters: str, before: Sequence[str], after: Sequence[str]) -> list[Line]:
        """The imports, the function, and then all that it needs."""
        body = [*map(Line, before), *self.program.routine.body, *map(Line, after)]
        rest = ""
        for previous, block in zip(["\n", *self.definitions], self.definitions, strict=False):
            is_short = "\n" not in previous and "\n" not in block
            rest += ("\n" if is_short else "\n\n\n") + block.strip("\n")
        imports = [*dict.fromkeys(self.imports), "", ""] if self.imports else []
        lines = [*imports, f"def {self.program.name}({parameters}):"]
        indented = [
            Line(f"    {part}".rstrip(), line.origin)
            for line in body
            for part in line.text.split("\n")
        ]
        return [*map(Line, lines), *indented, *map(Line, rest.split("\n")[1:])]


def load(program: Program) -> Function:
    """The program as a function of its inputs. It returns the result, and then what it wrote."""
    writer = ModuleWriter(program)
    result, written = writer.results()
    returned = f"return {', '.join([result, *written])}"
    lines = writer.lines(", ".join(program.call.inputs), [], [returned])
    text = "".join(f"{line.text}\n" for line in lines)
    digest = hashlib.blake2b(text.encode(), digest_size=4).hexdigest()
    file = f"<gradsmith {program.name} {digest}>"
    namespace = {
        "__name__": "gradsmith.generated",
        "ShapeError": ShapeError,
        _ORIGINS: {number: line.origin for number, line in enumerate(lines, 1) if line.origin},
        "__listing__": _Listing.of(file, text),
        **program.routine.arrays,
        **program.routine.functions,
        **writer.globals,
    }
    exec(compile(text, file, "exec"), namespace)
    return namespace.pop(program.name)


class _Listing:
    """Keeps a module's text in linecache, for tracebacks and debuggers, while its code lives."""

    _alive: ClassVar[weakref.WeakValueDictionary[str, _Listing]] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, file: str, text: str) -> _Listing:
        listing = cls._alive.get(file)
        if listing is None:
            listing = cls._alive[file] = cls()
            weakref.finalize(listing, linecache.cache.pop, file, None)
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        return listing


def add_users_line(error: BaseException) -> None:
    """If generated code raised `error`, add a note with the user's line behind it."""
    origin = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        origin = frame.f_globals.get(_ORIGINS, {}).get(line, origin)
    if origin is not None:
        note = f'Generated from File "{origin.file}", line {origin.line}'
        note += f"\n    {linecache.getline(*origin).strip()}".rstrip()
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
