"""To and from SymPy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias, Unpack

import numpy as np
import sympy

from gradsmith.api.compiled import Compiled, compile_with
from gradsmith.capture.tracebacks import hides_our_frames
from gradsmith.compiler.naming import Namer, signature_of
from gradsmith.compiler.options import Keywords
from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ir.dims import may_equal
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.sympy_bridge import formula
from gradsmith.symbolic.sympy_bridge.to_sympy import to_sympy as node_to_sympy
from gradsmith.symbolic.tracer.size_checks import require_equal_sizes
from gradsmith.symbolic.tracer.tensor import Operand, as_tensor
from gradsmith.symbolic.trees import Tree, flatten_tree

_Layout: TypeAlias = "list[_Layout] | None"  # of an argument: None for a symbol
_FLOATING_POINT_MODULES = ("numpy", "scipy", "math", "cmath", "numexpr", "jax", "torch", "cupy")


@hides_our_frames
def from_sympy(expr: Tree, values: Mapping[sympy.Basic, Operand] | None = None) -> Any:
    """A SymPy expression or matrix as a tensor.

    Parameters
    ----------
    expr : SymPy expression or matrix
    values : dict
        A tensor or a number for each symbol.

    Examples
    --------
    >>> from sympy.abc import a
    >>> gs.grad(lambda x: gs.from_sympy(a**2, {a: x}))(3.0)
    np.float64(6.0)
    """
    return formula.from_sympy(expr, values or {})


@hides_our_frames
def to_sympy(tensor: Tree) -> Any:
    """A tensor as a SymPy expression or matrix, with a symbol for each input.

    Parameters
    ----------
    tensor : tensor, or a nest of them

    Examples
    --------
    >>> gs.to_sympy(np.sin(gs.tensor("x")))
    sin(x)
    """
    leaves, structure = flatten_tree(tensor)
    return structure.build(x if x is None else node_to_sympy(as_tensor(x)._node) for x in leaves)


@hides_our_frames
def lambdify(
    args: Tree,
    expr: Tree,
    modules: object = None,
    *,
    cse: object = False,
    dummify: bool = False,
    docstring_limit: int | None = None,
    **keywords: Unpack[Keywords],
) -> Compiled:
    """As `sympy.lambdify`, but compiled and differentiable. Batch axes come last.

    Parameters
    ----------
    args : symbol, or nested sequences of symbols
    expr : SymPy expression, matrix, or a nest of them
    modules : optional
        Dictionaries among them give functions by name.
    cse, dummify, docstring_limit
        Change nothing: shared subexpressions are always computed once, and names never matter.
    **keywords
        As for `jit`.

    Examples
    --------
    >>> from sympy.abc import a
    >>> gs.grad(gs.lambdify(a, a**2))(3.0)
    np.float64(6.0)
    """
    return compile_with(_Lambdified(args, expr, _functions_in(modules)), None, **keywords)


def _functions_in(modules: object) -> dict[str, Function]:
    functions: dict[str, Function] = {}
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


def _is_nest(args: Tree) -> bool:
    if isinstance(args, set | frozenset):
        raise TypeError("the arguments of lambdify need an order; pass a list, not a set")
    kinds = sympy.MatrixBase | sympy.Tuple | sympy.NDimArray
    return isinstance(args, kinds) or sympy.utilities.iterables.iterable(args)


class _Lambdified:
    """The formula as a function of tensors, which takes nested arguments apart."""

    def __init__(self, args: sympy.Basic, expr: Tree, functions: Mapping[str, Function]) -> None:
        symbols: list[Any] = []

        def layout(part: sympy.Basic | str) -> _Layout:
            if _is_nest(part):
                return [layout(item) for item in part]
            symbols.append(sympy.Symbol(part) if isinstance(part, str) else part)
            return None

        listed = list(args) if _is_nest(args) else [args]
        self._layout = list(map(layout, listed))
        self._matrices = [x.shape if isinstance(x, sympy.MatrixBase) else None for x in listed]
        self._formula = formula.Formula(symbols, expr, functions)
        self.__name__ = self.__qualname__ = "lambdified"
        namer = Namer()
        names = [
            getattr(x, "name", x if isinstance(x, str) else f"arg{i}") for i, x in enumerate(listed)
        ]
        self.__signature__ = signature_of(map(namer.fresh, names))

    def __call__(self, /, *args: Tree, **kwargs: Tree) -> Tree:
        given = self.__signature__.bind(*args, **kwargs).arguments
        values: list[Any] = []
        for (name, value), layout, shape in zip(
            given.items(), self._layout, self._matrices, strict=True
        ):
            if shape and np.shape(value)[:2] == shape:
                value = as_tensor(value).reshape(shape[0] * shape[1], *np.shape(value)[2:])
            values.extend(_unpacked(name, layout, value))
        return self._formula(values)


def _unpacked(name: str, layout: _Layout, value: Any) -> Iterator[Any]:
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
