"""Finding a function's syntax tree, and proving that it is the one that was compiled."""

from __future__ import annotations
import __future__

import ast
import bisect
import copy
import dis
import functools
import inspect
import itertools
import linecache
import re
import sys
import tokenize
import types
import warnings
from collections.abc import Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import TypeAlias

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

_ANNOTATIONS = __future__.annotations.compiler_flag
_LONG_FILE = 1500  # lines; SciPy has a module of 13,000, which takes a quarter of a second to parse

# These depend on what surrounds the function, such as whether `np` was imported in the same cell.
_INCIDENTAL = ("PUSH_NULL", "NOP", "EXTENDED_ARG", "RESUME", "COPY_FREE_VARS", "MAKE_CELL")


def find_definition(code: CodeType, namespace: dict[str, object]) -> Definition | None:
    """A fresh tree that compiles to `code`, on its lines; None if there is none to be had."""
    for text in _texts(code, namespace):
        candidates = _definitions(text).get(code.co_name, [])
        for found in sorted(candidates, key=lambda d: abs(_first_line(d) - code.co_firstlineno)):
            definition = copy.deepcopy(found)
            ast.increment_lineno(definition, code.co_firstlineno - _first_line(found))
            if _compiles_to(definition, code):
                return definition
    return None


def _texts(code: CodeType, namespace: dict[str, object]) -> Iterator[str]:
    """Texts that may hold the code's source, likeliest first."""
    file = code.co_filename
    lines = linecache.getlines(file, namespace)
    if len(lines) > _LONG_FILE and code.co_name != "<lambda>":
        yield _block_at(lines[code.co_firstlineno - 1 :])
    yield "".join(lines)
    yield "".join(typed_lines(code))
    if file == "<string>":  # the program of `-c`, which may be joined to other options
        yield from (re.sub(r"^-[a-zA-Z]*?c", "", argument) for argument in sys.orig_argv[1:])
    linecache.checkcache(file)  # the module may have been edited and reloaded
    yield "".join(linecache.getlines(file, namespace))


def _block_at(lines: list[str]) -> str:
    """The definition that the lines start with, as a text of its own with the same columns."""
    try:
        block = "".join(inspect.getblock(lines))
    except (SyntaxError, tokenize.TokenError):
        return ""
    return f"if True:\n{block}" if block[:1].isspace() else block


def typed_lines(code: CodeType) -> list[str]:
    """The input at Python's prompt that held the code, which only `inspect` finds in 3.14."""
    if not code.co_filename.startswith("<"):
        return []
    cells = tuple(CellType() for _ in code.co_freevars)
    try:
        return inspect.findsource(FunctionType(code, {"__name__": "__main__"}, closure=cells))[0]
    except OSError:
        return []


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[str, list[Definition]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return {}
    found: dict[str, list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            found.setdefault(getattr(node, "name", "<lambda>"), []).append(node)
    return found


def _first_line(definition: Definition) -> int:
    return min(node.lineno for node in [definition, *getattr(definition, "decorator_list", ())])


def enclosing_class(code: CodeType) -> str | None:
    """The name of the class whose private names the function's code mangles."""
    *parts, _ = code.co_qualname.split(".")
    pairs = itertools.pairwise([*parts, ""])
    classes = [part for part, after in pairs if part.isidentifier() and after != "<locals>"]
    return classes[-1] if classes else None


def compile_like(definition: Definition, code: CodeType, more_free: Sequence[str] = ()) -> CodeType:
    """`definition`, compiled in surroundings like those that `code` had."""
    owner = enclosing_class(code)
    free = ", ".join([*code.co_freevars, *more_free])
    text = f"def surroundings({free}):\n    pass"
    if owner:
        text = f"class {owner}:\n  {text}"
    module = ast.parse(text)
    parent = next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    if isinstance(definition, ast.Lambda):
        parent.body = [ast.copy_location(ast.Expr(definition), definition)]
    else:
        # Under another name, so that the function does not find itself in its surroundings.
        parent.body = [renamed := copy.copy(definition)]
        renamed.name = "_gs_function"
    with warnings.catch_warnings(action="ignore"):
        compiled = compile(module, code.co_filename, "exec", code.co_flags & _ANNOTATIONS, True)
    for _ in range(2 + bool(owner) + bool(getattr(definition, "type_params", ()))):
        compiled = [const for const in compiled.co_consts if isinstance(const, CodeType)][-1]
    return compiled.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def _compiles_to(definition: Definition, code: CodeType) -> bool:
    try:
        compiled = compile_like(definition, code)
    except SyntaxError:
        return False
    # pytest rewrites assert statements as it imports a module.
    rewritten = "@pytest_ar" in set(names_in(code))
    skipped: set[int] = set()
    for node in ast.walk(definition):
        if rewritten and isinstance(node, ast.Assert):
            skipped.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    if _has_columns(compiled) and _has_columns(code):
        return set(_placed_actions(compiled, skipped)) == set(_placed_actions(code, skipped))
    return list(_actions_in_order(compiled, skipped)) == list(_actions_in_order(code, skipped))


def _has_columns(code: CodeType) -> bool:
    """False for code that was compiled under `-X no_debug_ranges`."""
    return any(end for *_, end in code.co_positions())


def _actions_in_order(code: CodeType, skipped: set[int]) -> Iterator[tuple[object, ...]]:
    """What the code does. Without columns, only the order and the jumps show its structure."""
    steps = list(_significant(code, skipped))
    offsets = [step.offset for step in steps]
    if code.co_firstlineno not in skipped:
        yield _parameters(code)
    for step in steps:
        if isinstance(step.argval, CodeType):
            yield from _actions_in_order(step.argval, skipped)
        elif action := _action(step, code, skipped):
            target = bisect.bisect_left(offsets, step.argval) if step.opcode in dis.hasjrel else 0
            yield *action, target, step.arg if "CALL" in step.opname else 0


def _placed_actions(code: CodeType, skipped: set[int]) -> Iterator[tuple[object, ...]]:
    """What the code does at which place in its file."""
    if code.co_firstlineno not in skipped:
        yield _parameters(code)
    for step in _significant(code, skipped):
        at = step.positions or dis.Positions()
        if isinstance(step.argval, CodeType):
            yield from _placed_actions(step.argval, skipped)
        elif action := _action(step, code, skipped):
            if action[0] in ("attribute", "call"):  # a method call starts on another line
                yield *action, at.end_lineno, at.end_col_offset
            else:
                yield action if action[0] in ("keywords", "tuple", "jump") else (*action, *at)


def _parameters(code: CodeType) -> tuple[object, ...]:
    starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return names, code.co_posonlyargcount, code.co_argcount, starred


def _significant(code: CodeType, skipped: set[int]) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        is_skipped = getattr(step.positions, "lineno", 0) in skipped
        is_incidental = step.opname.startswith(_INCIDENTAL)
        if isinstance(step.argval, CodeType) or not (is_skipped or is_incidental):
            yield step


def _action(step: dis.Instruction, code: CodeType, skipped: set[int]) -> tuple[object, ...]:
    """An instruction, in terms that do not depend on what surrounds the function; or nothing."""
    value = step.argval
    if step.opname in ("LOAD_METHOD", "LOAD_ATTR"):
        return "attribute", value
    if step.opname == "KW_NAMES":
        return "keywords", code.co_consts[step.arg or 0]
    if step.opname == "LOAD_CONST" and isinstance(value, tuple):  # may be keywords
        return "tuple", repr(value)
    if "CALL" in step.opname:
        return ("call",)
    if step.opcode in dis.hasjrel:
        return () if skipped else ("jump", step.opname)
    if skipped and (value is None or step.opname.startswith("RETURN")):
        return ()
    # A nested class holds its own qualified name.
    is_own_name = isinstance(value, str) and value == code.co_qualname
    shown = sorted(map(repr, value)) if isinstance(value, frozenset) else value
    return step.opname, is_own_name or repr(shown)


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that the code, or code nested in it, names."""
    for inner in nested_code(code):
        yield from inner.co_names


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for const in code.co_consts:
        if isinstance(const, CodeType):
            yield from nested_code(const)


def global_names(code: types.CodeType) -> list[str]:
    steps = [step for inner in nested_code(code) for step in dis.get_instructions(inner)]
    return sorted({s.argval for s in steps if s.opname.endswith(("_GLOBAL", "LOAD_NAME"))})
