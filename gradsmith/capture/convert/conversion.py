"""The converted form of a user's function, made once for each code object."""

from __future__ import annotations

import ast
import sys
import threading
import types
import weakref
from typing import NamedTuple

from gradsmith.capture.convert.source import compile_like, enclosing_class, find_definition
from gradsmith.capture.convert.statements import Converter
from gradsmith.capture.convert.syntax_templates import HOOKS, OUTER
from gradsmith.symbolic.ir.types import Function


class _Conversion(NamedTuple):
    code: types.CodeType
    literal_defaults: bool


# By identity, since code objects from different files can be equal.
_CONVERTED: dict[int, _Conversion | None] = {}
_DEEPEST_TREE = 20_000  # a long sum, as SymPy prints one, is as deep as it is long
_LARGE_STACK = 32 * 2**20
_MARK = "<converted by gradsmith>"


def is_converted(function: types.FunctionType) -> bool:
    return function.__code__.co_consts[-1:] == (_MARK,)


def lacks_source(code: types.CodeType) -> bool:
    """Whether the code was to be converted, and its source could not be had."""
    return id(code) in _CONVERTED and _CONVERTED[id(code)] is None


def _marked(code: types.CodeType, owner: str = "") -> types.CodeType:
    # A traceback should name the user's function, not the block of it that was running.
    name = owner if code.co_name.startswith(HOOKS) else code.co_name
    consts = [_marked(c, name) if isinstance(c, types.CodeType) else c for c in code.co_consts]
    return code.replace(co_name=name, co_consts=(*consts, _MARK))


def _convert(function: types.FunctionType) -> _Conversion | None:
    code = function.__code__
    definition = find_definition(code, function.__globals__)
    if definition is None:
        return None
    defaults = [*definition.args.defaults, *filter(None, definition.args.kw_defaults)]
    literal = all(isinstance(getattr(x, "operand", x), ast.Constant) for x in defaults)
    # Decorators have run already, and the values of defaults come from the function object.
    definition.args.defaults = []
    definition.args.kw_defaults = [None] * len(definition.args.kwonlyargs)
    if isinstance(definition, ast.FunctionDef):
        definition.decorator_list = []
    definition = Converter(enclosing_class(code)).visit(definition)
    return _Conversion(_marked(compile_like(definition, code, (HOOKS, OUTER))), literal)


def _convert_on_large_stack(function: types.FunctionType) -> _Conversion | None:
    """Python's compiler recurses in C, and a thread's stack may be as small as 128 KiB."""
    if threading.current_thread() is threading.main_thread():
        return _convert(function)
    from concurrent.futures import Future

    outcome: Future[_Conversion | None] = Future()

    def convert() -> None:
        try:
            outcome.set_result(_convert(function))
        except BaseException as error:
            outcome.set_exception(error)

    usual_size = threading.stack_size(_LARGE_STACK)
    try:
        threading.Thread(target=convert, name="gradsmith-conversion").start()
    finally:
        threading.stack_size(usual_size)
    return outcome.result()


def converted(
    function: types.FunctionType, hooks: types.ModuleType, outer: Function
) -> types.FunctionType | None:
    """The function with hooks in its code and no defaults; None if its source cannot be had."""
    key = id(function.__code__)
    if key not in _CONVERTED:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _DEEPEST_TREE))
        try:
            _CONVERTED[key] = _convert_on_large_stack(function)
        finally:
            sys.setrecursionlimit(limit)
        weakref.finalize(function.__code__, _CONVERTED.pop, key, None).atexit = False
    conversion = _CONVERTED[key]
    if conversion is None:
        return None
    code = conversion.code
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells |= {HOOKS: types.CellType(hooks), OUTER: types.CellType(outer)}
    closure = tuple(cells[name] for name in code.co_freevars)
    result = types.FunctionType(code, function.__globals__, function.__name__, None, closure)
    result.__qualname__ = function.__qualname__
    return result


def literal_defaults(function: types.FunctionType) -> bool:
    """Whether the defaults of a function that was converted are all written out in its source."""
    conversion = _CONVERTED[id(function.__code__)]
    return conversion is not None and conversion.literal_defaults
