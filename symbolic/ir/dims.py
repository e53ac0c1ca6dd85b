"""Dimensions: ints, or SymPy expressions over named sizes and run-time integers.

A named size is bound by the shapes of a call's arguments. A run-time integer is a symbol that
stands for a scalar node, its *definer*. SymPy is imported only when one of them is made.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import sympy

    from gradsmith.symbolic.ir.node import Node

Dim: TypeAlias = "int | sympy.Expr"
Shape: TypeAlias = tuple[Dim, ...]


def is_expression(value: object) -> bool:
    """Whether `value` is a SymPy expression, decided without importing SymPy."""
    return hasattr(type(value), "free_symbols")


def is_static(shape: Iterable[Dim]) -> bool:
    return all(type(dim) is int for dim in shape)


# A size is known by its name alone. This holds the symbol that a user last gave for each.
_USERS_SYMBOLS: dict[sympy.Symbol, sympy.Symbol] = {}


def named_size(name: str | sympy.Symbol) -> sympy.Symbol:
    """The size that a user calls by this name, or by this SymPy symbol."""
    import sympy

    size = sympy.Symbol(getattr(name, "name", name), integer=True, nonnegative=True)
    if name != size or size not in _USERS_SYMBOLS:
        _USERS_SYMBOLS[size] = sympy.Symbol(name) if isinstance(name, str) else name
    return size


def argument_size(argument: str, axis: int) -> sympy.Symbol:
    """The size of an axis that `dynamic=` names."""
    return named_size(f"{argument}.shape[{axis}]")


def has_argument_size(dim: Dim) -> bool:
    return any(".shape[" in symbol.name for symbol in symbols_of(dim))


def is_size_symbol(symbol: sympy.Symbol) -> bool:
    """Whether a SymPy symbol stands for a size, as `.shape` shows it."""
    return symbol in _USERS_SYMBOLS or symbol in _USERS_SYMBOLS.values()


def as_declared(dim: Dim) -> Dim:
    """`dim` in the user's own symbols."""
    return dim if isinstance(dim, int) else dim.xreplace(_USERS_SYMBOLS)


def is_whole(expression: Dim) -> bool:
    """Whether arithmetic on sizes gives an integer, as `n // 2` does and `1 / n` does not."""
    if isinstance(expression, int) or expression.is_integer:
        return True
    name = type(expression).__name__
    if name in ("Add", "Mul", "Max", "Min", "Mod"):
        return all(map(is_whole, expression.args))
    return name in ("floor", "ceiling")


@functools.cache
def _run_time_symbol() -> type[sympy.Dummy]:
    import sympy

    return type("RunTimeSize", (sympy.Dummy,), {"__slots__": ("definer",)})


def run_time_size(definer: Node) -> sympy.Dummy:
    """The symbol for the value of `definer`, an int64 scalar that is never negative."""
    if definer.symbol is None:
        definer.symbol = _run_time_symbol()("size", integer=True, nonnegative=True)
        definer.symbol.definer = definer
    return definer.symbol


def symbols_of(dim: Dim) -> list[sympy.Symbol]:
    """The symbols in `dim`, in an order that is the same on every run."""
    if isinstance(dim, int):
        return []
    return sorted(dim.free_symbols, key=lambda s: (s.name, getattr(s, "dummy_index", 0)))


def canonical(dim: Dim) -> Dim:
    """`dim` in the one form that equal dimensions share, an int where it is one."""
    if isinstance(dim, int) or not is_expression(dim):
        return int(dim)
    expanded = dim.expand()
    return int(expanded) if expanded.is_Integer else expanded


def dim_max(a: Dim, b: Dim) -> Dim:
    if is_static((a, b)):
        return max(a, b)
    import sympy

    return canonical(sympy.Max(a, b))


def dim_min(a: Dim, b: Dim) -> Dim:
    if is_static((a, b)):
        return min(a, b)
    import sympy

    return canonical(sympy.Min(a, b))


def product(shape: Iterable[Dim]) -> Dim:
    return canonical(math.prod(shape))


def exact_quotient(a: Dim, b: Dim) -> Dim:
    """`a // b`, with common factors cancelled."""
    if is_static((a, b)):
        return a // b
    import sympy

    return canonical(sympy.floor(sympy.cancel(a / b)))


@functools.lru_cache(256)
def is_one_or_none(dim: Dim) -> bool:
    """Whether `dim` looks like the length of `x[:1]`, which is 1 unless `x` is empty."""
    if isinstance(dim, int) or definers_in(dim):
        return dim == 1
    return all(dim.xreplace(dict.fromkeys(dim.free_symbols, n)) == 1 for n in (100, 10**9))


def may_equal(a: Dim, b: Dim) -> bool:
    """False only where the two differ whatever their symbols hold."""
    difference = canonical(a - b)
    return type(difference) is not int or difference == 0


def expressions_in(value: object) -> Iterator[sympy.Expr]:
    """The symbolic dimensions inside nested tuples, such as a type or an attribute."""
    if isinstance(value, tuple):
        for item in value:
            if type(item) is not int:
                yield from expressions_in(item)
    elif is_expression(value):
        yield value


def is_symbolic(value: object) -> bool:
    return next(expressions_in(value), None) is not None


def map_expressions(change: Callable[[sympy.Expr], Dim], value: Any) -> Any:
    """`value` with `change` applied to each symbolic dimension inside it."""
    if isinstance(value, tuple):
        items = [map_expressions(change, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return canonical(change(value)) if is_expression(value) else value


def definers_in(value: object) -> tuple[Node, ...]:
    """The nodes behind the run-time integers inside `value`."""
    found = (
        symbol.definer
        for dim in expressions_in(value)
        for symbol in symbols_of(dim)
        if hasattr(symbol, "definer")
    )
    return tuple(dict.fromkeys(found))
