"""The top level of a generated module: its names, imports, helpers and constants."""

from __future__ import annotations

import ast
import builtins
import keyword
import re
import sys
import types
import unicodedata
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import numpy as np

from gradsmith.backends.common.routine import Line, Routine
from gradsmith.backends.common.source_copying import definition_of, outer_values, renamed
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Dim, is_expression
from gradsmith.symbolic.ir.leaves import Literal
from gradsmith.symbolic.ir.types import Array, Function
from gradsmith.symbolic.tracer.paths import PathChanged

DType: TypeAlias = np.dtype  # in `Module`, `np` is the name that the generated code has for NumPy
# An array with more elements is supplied by the caller instead of being written out.
_LARGEST_LITERAL = 64
# Without what a prompt or a notebook adds, so that the text is the same there.
BUILT_IN_NAMES = vars(builtins).keys() - {"_", "display", "get_ipython", "__IPYTHON__"}
_LIBRARIES = frozenset({"numpy", "scipy", "llvmlite", *sys.stdlib_module_names})


class Namespace:
    """Hands out distinct identifiers, none of them a keyword or one of Python's built-in names."""

    def __init__(self, used: Iterable[str]) -> None:
        self._used = set(used)
        self._counts: dict[str, int] = {}

    def fresh(self, hint: str, *, numbered: bool = False) -> str:
        """An identifier like `hint` that nothing else has."""
        hint = unicodedata.normalize("NFKC", hint)  # as Python does to identifiers
        stem = hint if hint.isidentifier() else re.sub(r"\W|^(?=\d)|^$", "_", hint, flags=re.ASCII)
        name = None if numbered else f"{stem}_" if _is_pythons(stem) else stem
        while name is None or name in self._used or _is_pythons(name):
            self._counts[stem] = count = self._counts.get(stem, 0) + 1
            name = f"{stem}{count}" if numbered else f"{stem}_{count + 1}"
        self._used.add(name)
        return name

    def release(self, name: str) -> None:
        self._used.discard(name)


class Module(Namespace):
    """The names, imports and definitions at the top level of the generated code."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._reserved = set(reserved)
        super().__init__(self._reserved)
        self._tables: dict[str, tuple[int, dict[str, None]]] = {}
        self._known: dict[Hashable, str] = {}
        self.imports: list[str] = []
        self.definitions: list[str] = []
        self.arrays: dict[str, np.ndarray] = {}
        self.functions: dict[str, Function] = {}
        self.notes: list[str] = []

    def routine(self, body: list[Line], results: list[str]) -> Routine:
        imports = sorted(self.imports, key=lambda line: (line.startswith("from"), line))
        return Routine(
            imports, self.definitions, body, results, self.arrays, self.functions, self.notes
        )

    def local_names(self) -> Namespace:
        """Names for one function, which hide none that the module has so far."""
        return Namespace(self._used)

    def once(self, key: Hashable, make: Callable[[], str]) -> str:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def define(self, hint: str, expression: str) -> str:
        """The name of a global that holds `expression`."""

        def make() -> str:
            name = self.fresh(hint)
            self.definitions.append(f"{name} = {expression}")
            return name

        return self.once(("define", expression), make)

    def zero_dimensional(self, number: str, dtype: DType) -> str:
        """An expression for a 0-d array, made once, that shows its number."""
        table = self.once(("table", dtype), lambda: self.fresh(f"F{8 * dtype.itemsize}"))
        if table not in self._tables:
            self._tables[table] = len(self.definitions), {}
            self.definitions.append("")
        position, numbers = self._tables[table]
        numbers[number] = None
        self.definitions[position] = (
            "# On small arrays, NumPy is quicker with a 0-d array than with a Python number.\n"
            f"{table} = {{x: {self.np}.array(x, {self.dtype(dtype)}) for x in {tuple_of(numbers)}}}"
        )
        return f"{table}[{number}]"

    @property
    def np(self) -> str:
        return self._known.get("numpy") or self.library("numpy")

    def library(self, module: str) -> str:
        """The name of an imported module."""

        def make() -> str:
            package, _, last = module.rpartition(".")
            name = self.fresh("np" if module == "numpy" else last)
            line = f"from {package} import {last}" if package else f"import {module}"
            self.imports.append(line if name == last else f"{line} as {name}")
            return name

        return self.once(module, make)

    def builtin(self, name: str) -> str:
        """How to reach one of Python's built-in names."""
        return f"{self.library('builtins')}.{name}" if name in self._reserved else name

    @property
    def shape_error(self) -> str:
        """The caller supplies this class under its own name, which an argument may hide."""
        name = "ShapeError"
        return self.define(name, name) if name in self._reserved else name

    def dotted(self, path: str) -> str:
        """How to reach something like "scipy.special.erf"."""
        first, _, rest = path.partition(".")
        if first == "numpy":
            return f"{self.np}.{rest}"
        module, _, name = path.rpartition(".")
        return self.builtin(name) if first == "builtins" else f"{self.library(module)}.{name}"

    def supplied(self, value: Any, hint: str) -> str:
        """The name of a global that the caller fills with `value`."""

        def make() -> str:
            name = self.fresh(hint)
            table = self.arrays if isinstance(value, np.ndarray) else self.functions
            table[name] = value
            return name

        return self.once(("supplied", id(value)), make)

    def helper(self, function: Function, hint: str = "kernel") -> str:
        """The name of a copy of one of our functions or classes, made with all that it uses."""
        if function in self._known:
            return self._known[function]
        definition = definition_of(function)
        if definition is None:
            return self.supplied(function, hint)
        name = self._known[function] = self.fresh(function.__name__.lstrip("_"))
        names = [(old, self._outer(old, value)) for old, value in outer_values(function).items()]
        self.definitions.append(renamed(definition, name, tuple(names)))
        return name

    def _outer(self, name: str, value: object) -> str:
        if isinstance(value, types.ModuleType) and value.__name__ == "scipy":
            # Copied code may reach subpackages through it, and SciPy loads those on demand.
            return self.library("scipy")
        text = self.value(value, hint=name)
        is_short = isinstance(ast.parse(text, mode="eval").body, ast.Name | ast.Attribute)
        return text if is_short else self.define(name.lstrip("_"), text)

    def dtype(self, dtype: DType) -> str:
        return f"{self.np}.{'bool_' if dtype.kind == 'b' else dtype.type.__name__}"

    def number(self, value: Array) -> str:
        """The Python number that equals a NumPy scalar."""
        if value.dtype.kind == "c":
            parts = f"{self.number(value.real)}, {self.number(value.imag)}"
            return f"{self.builtin('complex')}({parts})"
        if value.dtype.kind != "f":
            return repr(value.item())
        if not np.isfinite(value):
            return f"{'-' if value < 0 else ''}{self.np}.{'nan' if np.isnan(value) else 'inf'}"
        if value.dtype.itemsize > 8:
            return f"{self.dtype(value.dtype)}({str(value)!r})"
        short = float(str(value))
        return repr(short if value.dtype.type(short) == value else float(value))

    def scalar(self, value: Array) -> str:
        """An expression for a NumPy scalar."""
        if value.dtype.kind == "b":
            return f"{self.np}.{bool(value)}_"
        if value.dtype.kind == "c" and value.dtype.itemsize > 16:
            return f"{self.supplied(np.array(value), 'CONSTANT')}[()]"
        return f"{self.dtype(value.dtype)}({self.number(value)})"

    def array(self, literal: Literal, hint: str = "CONSTANT") -> str:
        """The name of a global that holds a constant array."""

        def make() -> str:
            array = literal.array
            if not 0 < array.size <= _LARGEST_LITERAL or array.dtype.char in "gG":
                return self.supplied(array, hint)
            return self.define(hint, self._listed(array))

        return self.once(literal, make)

    def _listed(self, array: Array) -> str:
        def nested(part: Array) -> str:
            return f"[{', '.join(map(nested, part))}]" if part.ndim else self.number(part[()])

        return f"{self.np}.array({nested(array)}, {self.dtype(array.dtype)})"

    def value(self, value: Any, dim: Callable[[Dim], str] = str, hint: str = "value") -> str:
        """An expression for an attribute, or for anything that a kernel refers to."""

        def each(items: Iterable[object]) -> list[str]:
            return [self.value(item, dim, hint) for item in items]

        if value is None or value is ... or type(value) in (bool, int, str, bytes):
            return repr(value)
        if type(value) in (float, complex):
            return self.number(np.asarray(value)[()])
        if is_expression(value):
            return dim(value)
        if isinstance(value, np.generic) and value.dtype.kind in "biufc":
            return self.scalar(value)
        if isinstance(value, np.dtype):
            return f"{self.np}.dtype({self.dtype(value)})"
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return self.array(Literal(value))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return f"{self.value(type(value), hint='Record')}({', '.join(each(value))})"
        if isinstance(value, tuple):
            return tuple_of(each(value))
        if type(value) is list:
            return f"[{', '.join(each(value))}]"
        if type(value) is dict:
            pairs = zip(each(value), each(value.values()), strict=True)
            return "{" + ", ".join(f"{key}: {item}" for key, item in pairs) + "}"
        if isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] in _LIBRARIES:
            return self.library(value.__name__)
        return self._named(value, hint)

    def _named(self, value: Any, hint: str) -> str:
        """A function or class: imported if a library's, copied if ours, or else supplied."""
        if value is ShapeError:
            return self.shape_error
        if value is PathChanged:  # the caller must be able to catch it
            return self.supplied(value, hint)
        name = getattr(value, "__name__", "")
        home = getattr(value, "__module__", None) or ""
        if home.partition(".")[0] == "gradsmith" and name:
            return self.helper(value, hint)
        for module in ("builtins", "numpy", "numpy.linalg", "scipy.special", home):
            is_there = getattr(sys.modules.get(module), "__dict__", {}).get(name) is value
            if is_there and module.partition(".")[0] in _LIBRARIES:
                return self.dotted(f"{module}.{name}")
        return self.supplied(value, hint)


def _is_pythons(name: str) -> bool:
    return keyword.iskeyword(name) or name in BUILT_IN_NAMES or name == "ShapeError"


def tuple_of(items: Iterable[str]) -> str:
    items = list(items)
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
