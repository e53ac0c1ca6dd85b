"""Symbolic dimensions in generated code: printing them, and binding and checking named sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from gradsmith.backends.common.module import Module, tuple_of
from gradsmith.backends.common.routine import Line
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Dim, is_static, symbols_of
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TensorType

if TYPE_CHECKING:
    import sympy


def print_dim(dim: Dim, symbol: Callable[[sympy.Symbol], str], module: Module) -> str:
    """Integer arithmetic for `dim`; `symbol` gives the name that holds each of its symbols."""

    def atom(part: sympy.Expr) -> str:
        text = whole(part)
        return text if part.is_Symbol or text.isdigit() else f"({text})"

    def whole(part: sympy.Expr) -> str:
        if type(part) is int or part.is_Integer:
            return str(part)
        if part.is_Symbol:
            return symbol(part)
        kind = type(part).__name__
        if kind == "ceiling":
            return f"-{atom(-part.args[0])}"
        if kind == "floor":
            return whole(part.args[0])
        top, bottom = part.as_numer_denom()
        if bottom != 1:
            return f"{atom(top)} // {atom(bottom)}"
        # Sorted as text, since SymPy's own order follows the serial numbers of its dummies.
        if part.is_Add:
            terms = [t if "//" not in t else f"({t})" for t in map(whole, part.args)]
            terms.sort(key=lambda t: (t.lstrip("-").isdigit(), t.startswith("-"), t))
            return " + ".join(terms).replace("+ -", "- ")
        if part.is_Mul:
            sign = "-" if part.could_extract_minus_sign() else ""
            factors = type(part).make_args(-part if sign else part)
            return sign + " * ".join(sorted(map(atom, factors)))
        if kind in ("Pow", "Mod"):
            return (" ** " if kind == "Pow" else " % ").join(map(atom, part.args))
        if kind in ("Max", "Min", "Abs"):
            return f"{module.builtin(kind.lower())}({', '.join(sorted(map(whole, part.args)))})"
        raise ShapeError(f"the size {dim} is not integer arithmetic")

    return whole(dim)


def _escaped(dim: Dim) -> str:
    """A size's name is any text of the user's, and goes into an f-string."""
    return str(dim).replace("{", "{{").replace("}", "}}")


def unbound_size(symbol: sympy.Symbol) -> ShapeError:
    return ShapeError(
        f"the size {symbol} cannot be read off the inputs' shapes; give some input an axis of "
        "that length"
    )


def bind_sizes(
    inputs: Mapping[str, Node], module: Module
) -> tuple[dict[sympy.Symbol, str], list[Line]]:
    """A local name for each named size, and the lines that read those off the inputs and check."""
    shapes = {
        name: node.type.shape
        for name, node in inputs.items()
        if isinstance(node.type, TensorType) and not is_static(node.type.shape)
    }
    names: dict[sympy.Symbol, str] = {}
    definers = {node.symbol: name for name, node in inputs.items() if node.symbol is not None}
    lines: list[str] = []

    def text(dim: Dim) -> str:
        return print_dim(dim, {**definers, **names}.__getitem__, module)

    def refuse(name: str, condition: str, detail: str = "") -> None:
        wanted = tuple_of(map(_escaped, shapes[name]))
        message = f"{name} must have shape {wanted}{detail}, not {{{name}.shape}}"
        lines.extend([f"if {condition}:", f"    raise {module.shape_error}(f{message!r})"])

    for name, shape in shapes.items():
        refuse(name, f"{name}.ndim != {len(shape)}")
    waiting = [(n, axis, dim) for n, shape in shapes.items() for axis, dim in enumerate(shape)]
    waiting.sort(key=lambda entry: not getattr(entry[2], "is_Symbol", False))
    settled = set()
    for _ in waiting:  # a size that one pass binds may leave another alone on an axis
        for name, axis, dim in waiting:
            if isinstance(dim, int):
                continue
            unknown = [s for s in symbols_of(dim) if s not in names and s not in definers]
            slope = dim.diff(unknown[0]) if len(unknown) == 1 else None
            if slope is not None and slope.is_Integer and slope != 0:
                offset = (dim - slope * unknown[0]).expand()
                length = f"{name}.shape[{axis}]"
                value = length if offset == 0 else f"({length} - ({text(offset)}))"
                names[unknown[0]] = size = module.fresh(unknown[0].name)
                lines.append(f"{size} = {value}" if slope == 1 else f"{size} = {value} // {slope}")
                if dim.is_Symbol:
                    settled.add((name, axis))
                else:
                    refuse(name, f"{size} < 0")
    for name, shape in shapes.items():
        symbols = dict.fromkeys(s for dim in shape for s in symbols_of(dim) if s not in definers)
        for symbol in symbols:
            if symbol not in names:
                raise unbound_size(symbol)
        if any((name, axis) not in settled for axis in range(len(shape))):
            known = ", ".join(f"{_escaped(symbol)} = {{{names[symbol]}}}" for symbol in symbols)
            refuse(name, f"{name}.shape != {tuple_of(map(text, shape))}", f" with {known}")
    return names, [Line(line) for line in lines]
