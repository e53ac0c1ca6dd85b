"""A program as a module that runs by itself, with checks on its arguments."""

from __future__ import annotations

import ast
import base64
import hashlib
import itertools
import pickle
import sys
import textwrap
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gradsmith.compiler.loading import ModuleWriter
from gradsmith.compiler.naming import identifier
from gradsmith.compiler.program import Program
from gradsmith.compiler.signature import Leaf, Static, Traced
from gradsmith.symbolic.scipy_api.scipy_sparse import SparseMatrix
from gradsmith.symbolic.tracer.paths import PathChanged
from gradsmith.symbolic.trees import Structure, is_registered

FORMAT_VERSION = 1
_LARGEST_LITERAL, _LARGEST_LITERAL_SAVED = 1024, 16  # elements; a saved module has an .npz

# Each is written into a module when first needed. `$` stands for the program's prefix.
_HELPERS = {
    "checked": """\
def $checked(value, name, shape, dtype):
    array = $asarray(value)
    if hasattr(value, "mask") and hasattr(value, "filled") or type(value).__name__ == "matrix":
        raise TypeError(f"{name} must be a plain array")
    if array.shape != shape and (
        array.ndim != len(shape) or any(a not in (None, b) for a, b in zip(shape, array.shape))
    ):
        raise ShapeError(f"{name} must have shape {shape}, not {array.shape}")
    if array.dtype != dtype:
        if array.dtype.name != dtype:
            raise TypeError(f"{name} must have dtype {dtype}, not {array.dtype}")
        array = array.astype(dtype)
    return array if shape else array[()]""",
    "fixed": """\
def $fixed(value, name, text):
    if ascii(value) != text:
        raise ValueError(f"this code was made for {name} = {text}, not {value!r}")""",
    "items": """\
def $items(value, name, keys):
    if not hasattr(value, "__len__"):
        return [getattr(value, key) for key in keys]
    if len(value) != len(keys) or (isinstance(value, dict) and list(value) != list(keys)):
        raise ValueError(f"{name} must have the items {list(keys)}, in that order")
    return list(value.values() if isinstance(value, dict) else value)""",
    "compressed": """\
def $compressed(matrix):
    is_legacy = any(kind.__name__ == "spmatrix" for kind in type(matrix).mro())
    kind = matrix.format + ("_matrix" if is_legacy else "_array")
    by_columns = matrix.format == "csc"
    if matrix.format == "coo":
        return (matrix.data, matrix.row, matrix.col, matrix.shape), kind, "stored", False
    stored = matrix if by_columns else matrix.tocsr()
    layout = stored.data, stored.indices, stored.indptr, stored.shape, by_columns
    return layout, kind, "stored" if stored is matrix else "nonzero", by_columns""",
    "record": """\
def $record(kind, keys, items):
    if issubclass(kind, tuple):
        return kind._make(items)
    instance = kind.__new__(kind)
    for key, item in zip(keys, items):
        object.__setattr__(instance, key, item)
    return instance""",
    "apart": """\
def $apart(array, others):
    if any($shares_memory(array, other) for other in others):
        raise ValueError("an array that is written to shares memory with another; pass a copy")""",
    "same": """\
def $same(value, name, frozen):
    if not $array_equal(value, frozen, equal_nan=True):
        raise ValueError(f"this code was made for other values of {name}")""",
    "unpacked": """\
def $unpacked(text, shape, dtype):
    return $frombuffer($decompress($b64decode(text)), dtype).reshape(shape).copy()""",
    "loaded": """\
def $loaded(digest):
    path = $Path(__file__).with_suffix(".npz")
    with $load(path) as file:
        arrays = dict(file)
    if arrays["digest"] != digest:
        raise ImportError(f"{path} was not saved together with this module")
    return arrays""",
}
_IMPORTS = (
    "numpy.asarray",
    "numpy.shares_memory",
    "numpy.array_equal",
    "numpy.frombuffer",
    "numpy.load",
    "zlib.decompress",
    "base64.b64decode",
    "pathlib.Path",
)


def _importable_name(value: object) -> str | None:
    """The dotted name under which any process finds `value`, if there is one."""
    name = getattr(value, "__name__", None)
    if not isinstance(name, str) or identifier(name) != name:
        return None
    module = getattr(value, "__module__", None) or pickle.whichmodule(value, name)  # type: ignore[attr-defined]
    parts = module.split(".")
    is_private = parts[0] in ("__main__", "__mp_main__", "gradsmith")
    if is_private or not all(map(str.isidentifier, parts)):
        return None
    # The shortest path is the public one.
    for home in (".".join(parts[: i + 1]) for i in range(len(parts))):
        found = sys.modules.get(home)
        if getattr(found, "__spec__", None) and vars(found).get(name) is value:
            return f"{home}.{name}"
    return None


def _written_out(array: np.ndarray) -> str | None:
    """Nested lists of Python numbers that give the array's very bits, if there are any."""
    if array.dtype.char not in "?bhilqBHILQefdFD" or not array.dtype.isnative:
        return None
    parts = np.ravel([array.real, array.imag]) if array.dtype.kind == "c" else array.ravel()
    nans = parts[np.isnan(parts)]
    if nans.size and nans.tobytes() != np.full_like(nans, np.nan).tobytes():
        return None

    def text(x: object) -> str:
        if isinstance(x, list):
            return f"[{', '.join(map(text, x))}]"
        if isinstance(x, complex):
            return f"complex({text(x.real)}, {text(x.imag)})"
        return repr(x) if not isinstance(x, float) or np.isfinite(x) else f"float('{x}')"

    lines = textwrap.wrap(text(array.tolist()), 92, break_long_words=False, break_on_hyphens=False)
    return "".join(f"\n    {line}" for line in lines) if lines[1:] else lines[0]


class StandaloneWriter(ModuleWriter):
    """`arrays` are what goes in the .npz when `beside`; `missing` is what no text can stand for."""

    def __init__(
        self, program: Program, constants: Iterable[np.ndarray], bound: int, *, beside: bool
    ) -> None:
        super().__init__(program)
        self._beside = beside
        self._top: dict[str, str] = {}
        self._kinds: dict[type, str] = {}
        self.arrays: dict[str, object] = {}
        self.missing: list[str] = []
        self._numbers = itertools.count()
        self._originals: list[str] = []  # each input as the caller holds it, before conversion
        self._locals: list[str] = []  # what the function needs of its checks, beside the inputs
        self.text = self._write(iter(constants), bound)

    def helper(self, name: str) -> str:
        text = _HELPERS[name]
        for dotted in _IMPORTS:
            if f"${dotted.rpartition('.')[2]}(" in text:
                self.imported(dotted)
        self._top.setdefault(name, text.replace("$", self.program.prefix))
        return self.program.prefix + name

    def _global(self, expression: str) -> str:
        name = f"{self.program.prefix}{len(self._top)}"
        self._top[name] = f"{name} = {expression}"
        return name

    def value(self, value: object) -> str:
        try:
            if type(ast.literal_eval(ascii(value))) is type(value):
                return ascii(value)
        except (ValueError, SyntaxError):
            pass
        if value is PathChanged:
            return "ValueError"
        if isinstance(value, np.dtype):
            return f"{self.imported('numpy.dtype')}({value.str!a})"
        dotted = _importable_name(value)
        if dotted is not None:
            return self.imported(dotted)
        self.missing.append(getattr(value, "__name__", None) or f"a {type(value).__name__}")
        return self._global(f"None  # set this to {str(self.missing[-1])!a}, which has no import")

    def record(self, structure: Structure, items: Sequence[str]) -> str:
        if issubclass(structure.kind, dict) and not is_registered(structure.kind):
            pairs = zip(map(self.value, structure.keys), items, strict=True)
            return f"{{{', '.join(f'{key}: {item}' for key, item in pairs)}}}"
        if structure.static is not None:
            self.missing.append(f"the class {structure.kind.__name__}")
        kind = self._kinds.get(structure.kind)
        keys = ascii(structure.keys)
        if kind is None:  # not among the arguments, so a look-alike is the best there is
            if issubclass(structure.kind, tuple):
                name = identifier(structure.kind.__name__)
                maker = self.imported("collections.namedtuple")
                kind = self._global(f"{maker}({name!a}, {keys}, rename=True)")
            else:
                kind = self.imported("types.SimpleNamespace")
            self._kinds[structure.kind] = kind
        return f"{self.helper('record')}({kind}, {keys}, [{', '.join(items)}])"

    def _array(self, array: np.ndarray) -> str:
        is_short = 0 < array.size <= (_LARGEST_LITERAL_SAVED if self._beside else _LARGEST_LITERAL)
        if is_short and (listed := _written_out(array)):
            return f"{self.imported('numpy.asarray')}({listed}, {array.dtype.name!r})"
        if self._beside:
            key = f"array{len(self.arrays)}"
            self.arrays[key] = array
            return f"{self.program.prefix}arrays[{key!r}]"
        text = base64.b64encode(zlib.compress(array.tobytes(), 1)).decode()
        return f"{self.helper('unpacked')}({text!r}, {array.shape}, {array.dtype.str!r})"

    def _unpack(
        self, structure: Structure, name: str, label: str, leaves: Iterator[tuple[Leaf, str]]
    ) -> Iterator[str]:
        """Lines that take apart and check the argument in the local `name`."""
        if structure.kind is None:
            leaf, target = next(leaves)
            if isinstance(leaf, Static):
                yield f"{self.helper('fixed')}({name}, {label!a}, {ascii(leaf.value)!a})"
            elif isinstance(leaf, Traced):
                if leaf.labels is not None:
                    self.missing.append("a pandas argument (pass .to_numpy())")
                shape = tuple(dim if type(dim) is int else None for dim in leaf.type.shape)
                self._originals.append(name)
                if len(self._originals) - 1 in self.program.call.overwritten:
                    self._originals[-1] = f"{self.program.prefix}given_{target}"
                    self._locals.append(self._originals[-1])
                    yield f"{self._originals[-1]} = {name}"
                checked = self.helper("checked")
                yield f"{target} = {checked}({name}, {label!a}, {shape}, {leaf.type.dtype.name!r})"
            return
        if is_registered(structure.kind):
            self.missing.append(f"the class {structure.kind.__name__}")
        if structure.kind is SparseMatrix:
            yield f"{name} = {self.helper('compressed')}({name})"
        elif structure.kind not in (tuple, list) and not issubclass(structure.kind, dict):
            kind = self._kinds[structure.kind] = f"{self.program.prefix}kind{len(self._kinds)}"
            self._locals.append(kind)
            yield f"{kind} = {name}.__class__"
        keys = structure.keys or tuple(range(len(structure.children)))
        items = f"{self.program.prefix}items{next(self._numbers)}"
        shown = f"[{', '.join(map(self.value, keys))}]"
        yield f"{items} = {self.helper('items')}({name}, {label!a}, {shown})"
        for i, (key, child) in enumerate(zip(keys, structure.children, strict=True)):
            part = f"{label}[{key!r}]" if isinstance(key, str | int) else f"{label}[...]"
            yield from self._unpack(child, f"{items}[{i}]", part, leaves)

    def _write(self, constants: Iterator[np.ndarray], bound: int) -> str:
        program, call = self.program, self.program.call
        args, kwargs = call.signature.structure.children
        inputs = iter(call.inputs)
        leaves = ((x, next(inputs) if isinstance(x, Traced) else "") for x in call.signature.leaves)
        parameters = call.parameters[bound : len(args.children)]
        keywords = call.parameters[len(args.children) :]
        before = []
        if keywords == list(kwargs.keys):
            parameters += ["*", *keywords] if keywords else []
        else:
            parameters.append(f"**{program.prefix}keywords")
            items = f"{self.helper('items')}({program.prefix}keywords, 'keywords', {kwargs.keys!a})"
            before.append(f"{', '.join(keywords)}, = {items}")
        children = (*args.children, *kwargs.children)
        for position, (name, child) in enumerate(zip(call.parameters, children, strict=True)):
            if position >= bound:
                before += self._unpack(child, name, name, leaves)
                continue
            for _, (leaf, target) in zip(child.paths(), leaves, strict=False):
                if isinstance(leaf, Traced):
                    before.append(self._constant_input(target, next(constants)))
        for name, value in zip(inputs, constants, strict=True):
            before.append(self._constant_input(name, value))
        if call.generators:  # their states are constants here
            before.append('raise RuntimeError("this code must be given a generator\'s state")')
        before += self._guards()
        result, written = self.results()
        if call.structure.kind is tuple and call.structure.children[1:]:
            result = result[1:-1]  # without its brackets
        after = [
            f"{self._originals[i]}[...] = {x}" for i, x in zip(call.written, written, strict=False)
        ]
        supplied = [f"{name} = {self._array(x)}" for name, x in program.routine.arrays.items()]
        supplied += [f"{name} = {self.value(x)}" for name, x in program.routine.functions.items()]
        checks, accepting = self._accepting(parameters, before)
        self.definitions = [*checks, *self._preamble(), *supplied, *self.definitions]
        lines = self.lines(", ".join(parameters), accepting, [*after, f"return {result}"])
        header = (
            f'"""{program.name}: generated code, for the shapes and dtypes that it checks."""\n\n'
        )
        return header + "".join(f"{line.text}\n" for line in lines)

    def _accepting(
        self, parameters: Sequence[str], checks: Sequence[str]
    ) -> tuple[list[str], list[str]]:
        """The checks of the arguments as a function of their own, and the line that calls it."""
        if not checks:
            return [], []
        name = f"{self.program.prefix}check_arguments"
        given = ", ".join(x.lstrip("*") for x in parameters if x != "*")
        found = ", ".join([*self.program.call.inputs, *self._locals])
        definition = "\n    ".join([f"def {name}({given}):", *checks, f"return {found}".strip()])
        return [definition], [f"{found} = {name}({given})".removeprefix(" = ")]

    def _guards(self) -> Iterator[str]:
        """Lines that refuse the values for which a call would have been compiled again."""
        call = self.program.call
        inputs = list(call.inputs)
        for i, value in call.frozen.items():
            kept = self._global(self._array(value))
            yield f"{self.helper('same')}({inputs[i]}, {inputs[i]!a}, {kept})"
        if call.int_guard is not None:
            name = f"{self.program.prefix}ints_suit"
            self.definitions.append(call.int_guard.source(name, with_imports=True))
            ints = ", ".join(inputs[i] for i in call.int_guard.positions)
            yield f"if not {name}({ints}):"
            yield f"    raise ValueError({'this code was made for other values of ' + ints!a})"
        for i in call.overwritten:
            apart = self.helper("apart")
            others = ", ".join(x for j, x in enumerate(self._originals) if j != i)
            if others:
                yield f"{apart}({self._originals[i]}, [{others}])"

    def _constant_input(self, name: str, value: np.ndarray) -> str:
        """The line that gives an input the value that it had when the function was lowered."""
        self._originals.append(self._global(self._array(value)))
        return f"{name} = {self._originals[-1]}{'' if value.ndim else '[()]'}"

    def _preamble(self) -> list[str]:
        blocks = [
            f"__format_version__ = {FORMAT_VERSION}",
            'class ShapeError(ValueError):\n    """Shapes that do not fit."""',
        ]
        if self.arrays:
            digest = hashlib.blake2b(digest_size=8)
            for array in map(np.asarray, self.arrays.values()):
                digest.update(f"{array.shape}{array.dtype}".encode() + array.tobytes())
            self.arrays.update(digest=digest.hexdigest(), format_version=FORMAT_VERSION)
            loading = (
                f"{self.program.prefix}arrays = {self.helper('loaded')}({digest.hexdigest()!r})"
            )
            blocks += [self._top.pop("loaded"), loading]
        return [*blocks, *self._top.values()]
