"""The test, run before each call, that traced ints act as Python's would in that call.

It repeats, with Python's own numbers, the scalar arithmetic that depends on those ints alone. If
Python raises, or gives a result that a machine number cannot hold exactly, the call is refused.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.leaves import fill_value, size_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import FLOAT, TensorType

PythonNumber = bool | int | float

EXACT_INTS = 2**53  # smaller ones convert to floats, and compare with them, without rounding

_OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "floor_divide": "//",
    "remainder": "%", "power": "**", "left_shift": "<<", "right_shift": ">>", "bitwise_and": "&",
    "bitwise_or": "|", "bitwise_xor": "^", "less": "<", "less_equal": "<=", "greater": ">",
    "greater_equal": ">=", "equal": "==", "not_equal": "!=", "logical_and": "and",
    "logical_or": "or",
}  # fmt: skip
_MATH = (
    "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan "
    "arcsinh arccosh arctanh erf erfc gamma floor ceil trunc isnan isinf isfinite"
)
_FORMULAS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()},
    **{name: f"math.{name.replace('arc', 'a')}({{0}})" for name in _MATH.split()},
    "gammaln": "math.lgamma({0})",
    "reciprocal": "1 / {0}",
    "negative": "-{0}",
    "absolute": "abs({0})",
    "square": "{0} * {0}",
    "rint": "round({0})",
    "logical_not": "not {0}",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
    "where": "{1} if {0} else {2}",
    "cast": "{0}",
}
_CONVERTED = ("cast", "floor", "ceil", "trunc", "rint", "reciprocal")  # Python gives other types
_PYTHON_TYPES = {"b": "bool", "i": "int", "u": "int", "f": "float"}
# These keep Python from working for hours on a number that would be refused anyway.
_AFFORDABLE = {"power": "{1} < 64 or abs({0}) < 2", "left_shift": "{1} < 64"}
_SIZE_FUNCTIONS = {"Max": "max", "Min": "min", "floor": "math.floor", "ceiling": "math.ceil"}
_SIZE_OPERATORS = {"Add": " + ", "Mul": " * ", "Mod": " % ", "Pow": " ** "}
_ERRORS = (ArithmeticError, ValueError, TypeError)


class IntGuard(NamedTuple):
    """A finished test. It takes the inputs at `positions`."""

    positions: tuple[int, ...]
    parameters: tuple[str, ...]
    lines: tuple[str, ...]

    def source(self, name: str, *, with_imports: bool = False) -> str:
        """A function of that name. Without its own imports it needs `math` and `Fraction`."""
        imports = "    import math\n    from fractions import Fraction\n" if with_imports else ""
        body = "".join(f"        {line}\n" for line in (*self.lines, "return True"))
        errors = ", ".join(error.__name__ for error in _ERRORS)
        return (
            f"def {name}({', '.join(self.parameters)}):\n{imports}    try:\n{body}"
            f"    except ({errors}):\n        return False"
        )

    def function(self) -> Callable[..., bool]:
        return _loaded(self.source("holds"))


@functools.lru_cache(256)
def _loaded(source: str) -> Callable[..., bool]:
    functions: dict[str, Callable[..., bool]] = {}
    exec(source, {"__name__": __name__, "math": math, "Fraction": Fraction}, functions)
    return functions["holds"]


class GuardWriter:
    """Writes an `IntGuard`, and runs each line on the ints of the call that is being traced."""

    def __init__(self) -> None:
        self._inputs: dict[Node, str] = {}
        self.names: dict[Node, str] = {}  # of the nodes that the guard computes
        self._lines: dict[str, None] = {}
        self._values: dict[str, object] = {"math": math, "Fraction": Fraction}

    def __contains__(self, node: Node) -> bool:
        return node in self.names

    def text(self, node: Node) -> str | None:
        """The node in Python, if the guard computes it or it is a finite constant."""
        if node in self.names or not _is_plain_scalar(node):
            return self.names.get(node)
        value = fill_value(node)
        return f"({value.item()!r})" if value is not None and np.isfinite(value) else None

    def size_text(self, dim: Dim) -> str | None:
        """A dimension in Python, if the guard computes all the run-time integers in it."""
        if isinstance(dim, int) or dim.is_Integer:
            return f"({dim})"
        if dim.is_Rational:
            return f"Fraction({dim.p}, {dim.q})"
        if dim.is_Symbol:
            return self.text(dim.definer) if hasattr(dim, "definer") else None
        kind = type(dim).__name__
        parts = [text for part in dim.args if (text := self.size_text(part))]
        if len(parts) < len(dim.args):
            return None
        if kind in _SIZE_OPERATORS:
            return f"({_SIZE_OPERATORS[kind].join(parts)})"
        return f"{_SIZE_FUNCTIONS[kind]}({', '.join(parts)})" if kind in _SIZE_FUNCTIONS else None

    def add_input(self, node: Node, value: int) -> bool:
        """Add a traced int. Like the other additions, false if this very call fails the test."""
        name = self._inputs[node] = f"int{len(self._inputs)}"
        self._values[name] = value
        return self._assign(node, f"int({name})")

    def add_node(self, node: Node) -> bool:
        """Compute the node, if Python can from what the guard already has."""
        if not _is_plain_scalar(node):
            return True
        if node.op is size_value:
            size = self.size_text(node.attrs.size)
            return size is None or self._assign(node, f"int({size})")
        name, operands = node.op.name, [self.text(operand) for operand in node.operands]
        if name == "constant_power":
            exponent = node.attrs.exponent
            name = "power"
            operands.append(f"({int(exponent) if node.type.dtype.kind in 'iu' else exponent!r})")
        if not node.op.built_in or name not in _FORMULAS or None in operands:
            return True
        formula = _FORMULAS[name].format(*operands)
        kind = node.type.dtype.kind
        if name in _CONVERTED or kind == "b":
            formula = f"{_PYTHON_TYPES[kind]}({formula})"
        is_bounded = kind == "f" or name not in _AFFORDABLE
        if not (is_bounded or self.require(_AFFORDABLE[name].format(*operands))):
            return False
        if name == "power" and kind != "f" and not self.require(f"{operands[1]} >= 0"):
            return False
        return self._assign(node, formula)

    def _assign(self, node: Node, formula: str) -> bool:
        name = f"v{len(self.names)}"
        try:
            self._values[name] = self.value(formula)
        except _ERRORS:
            return False
        self.names[node] = name
        self._lines[f"{name} = {formula}"] = None
        dtype = node.type.dtype
        if dtype.kind == "f":
            return self.require(f"math.isfinite({name})")
        if dtype.kind == "b":
            return True
        limits = np.iinfo(dtype)
        low, high = max(limits.min, 1 - EXACT_INTS), min(limits.max, EXACT_INTS - 1)
        return self.require(f"{low} <= {name} <= {high}")

    def value(self, text: str) -> PythonNumber:
        return eval(text, self._values)

    def require(self, test: str) -> bool:
        line = f"if not ({test}): return False"
        try:
            holds = line in self._lines or bool(self.value(test))
        except _ERRORS:
            return False
        self._lines[line] = None
        return holds

    def finish(self, inputs: Sequence[Node]) -> IntGuard | None:
        if not self._inputs:
            return None
        positions = {node: i for i, node in enumerate(inputs)}
        taken = tuple(positions[node] for node in self._inputs)
        return IntGuard(taken, tuple(self._inputs.values()), tuple(self._lines))


def _is_plain_scalar(node: Node) -> bool:
    """Whether Python has a number for it."""
    kind = node.type
    is_scalar = isinstance(kind, TensorType) and not kind.shape
    return is_scalar and (kind == FLOAT or kind.dtype.kind in "biu")
