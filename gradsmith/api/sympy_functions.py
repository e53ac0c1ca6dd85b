"""To and from SymPy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import sympy

from gradsmith.api.compiled import Compiled, compile_with
from gradsmith.capture.tracebacks import hides_our_frames
from gradsmith.compiler.naming import Namer, signature_of
from gradsmith.compiler.options import Keywords
from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ir.dims import may_equal
from gradsmith.symbolic.sympy_bridge import formula
from gradsmith.symbolic.sympy_bridge.to_sympy import to_sympy as node_to_sympy
from gradsmith.symbolic.tracer.size_checks import require_equal_sizes
from gradsmith.symbolic.tracer.tensor import as_tensor
from gradsmith.symbolic.trees import flatten_tree

_FLOATING_POINT_MODULES = ("numpy", "scipy", "math", "cmath", "numexpr", "jax", "torch", "cupy")


@hides_our_frames
def from_sympy(expr: Any, values: Mapping[Any, Any] | None = None) -> Any:
    """A SymPy expression or matrix as a tensor, given a tensor or a number for each symbol."""
    return formula.from_sympy(expr, values or {})


@hides_our_frames
def to_sympy(tensor: Any) -> Any:
    """A tensor as a SymPy expression or matrix, with a symbol for each input."""
    leaves, structure = flatten_tree(tensor)
    return structure.build(x if x is None else node_to_sympy(as_tensor(x)._node) for x in leaves)


@hides_our_frames
def lambdify(
    args: Any,
    expr: Any,
    modules: Any = None,
    *,
    cse: Any = False,
    dummify: bool = False,
    docstring_limit: int | None = None,
    **keywords: Unpack[Keywords],
) -> Compiled:
    """As `sympy.lambdify`, but compiled and differentiable. Batch axes come last.

    Shared subexpressions are always computed once and names never matter, so `cse`, `dummify` and
    `docstring_limit` change nothing. Dictionaries in `modules` give functions by name.
    """
    return compile_with(_Lambdified(args, expr, _functions_in(modules)), None, **keywords)


def _functions_in(modules: Any) -> dict[str, Any]:
    functions: dict[str, Any] = {}
    for module in modules if isinstance(modules, list | tuple) else [modules]:
        if isinstance(module, Mapping):
            functions = {**module, **functions}
        elif module is not None:
            name = str(getattr(module, "__name__", module))
            if name.partition(".")[0] not in _FLOATING_POINT_MODULES:
                raise TraceError(
                    f"lambdify computes with NumPy's floats, and cannot use {name!r}; leave "
                    "`modules` out, or use sympy.lambdify"
                )
    return functions


def _is_nest(args: Any) -> bool:
    if isinstance(args, set | frozenset):
        raise TypeError("the arguments of lambdify need an order; pass a list, not a set")
    kinds = sympy.MatrixBase | sympy.Tuple | sympy.NDimArray
    return isinstance(args, kinds) or sympy.utilities.iterables.iterable(args)


class _Lambdified:
    """The formula as a function of tensors, which takes nested arguments apart."""

    def __init__(self, args: Any, expr: Any, functions: Mapping[str, Any]) -> None:
        symbols: list[Any] = []

        def layout(part: Any) -> Any:
            """None for a symbol, and a list for a sequence."""
            if _is_nest(part):
                return [layout(item) for item in part]
            symbols.append(sympy.Symbol(part) if isinstance(part, str) else part)
            return None

        listed = list(args) if _is_nest(args) else [args]
        self._layout = layout(listed)
        self._matrices = [x.shape if isinstance(x, sympy.MatrixBase) else None for x in listed]
        self._formula = formula.Formula(symbols, expr, functions)
        self.__name__ = self.__qualname__ = "lambdified"
        namer = Namer()
        names = [
            getattr(x, "name", x if isinstance(x, str) else f"arg{i}") for i, x in enumerate(listed)
        ]
        self.__signature__ = signature_of(map(namer.fresh, names))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self.__signature__.bind(*args, **kwargs).arguments
        values: list[Any] = []
        for (name, value), layout, shape in zip(
            given.items(), self._layout, self._matrices, strict=True
        ):
            if shape and np.shape(value)[:2] == shape:
                value = as_tensor(value).reshape(len(layout), *np.shape(value)[2:])
            values.extend(_unpacked(name, layout, value))
        return self._formula(values)


def _unpacked(name: str, layout: Sequence[Any] | None, value: Any) -> Iterator[Any]:
    if layout is None:
        yield value
        return
    shape = (len(value),) if isinstance(value, list | tuple) else as_tensor(value)._type.shape
    if not shape or not may_equal(shape[0], len(layout)):
        raise ShapeError(
            f"{name} must hold {len(layout)} values along its first axis, but has shape {shape}"
        )
    message = f"{name} has a first axis of shape {{}}, but must have {{}}"
    require_equal_sizes(shape[:1], (len(layout),), message, ShapeError)
    for i, part in enumerate(layout):
        yield from _unpacked(f"{name}[{i}]", part, value[i])
