"""Finding a function's syntax tree, and proving that it is the one that was compiled."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import linecache
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, TypeAlias

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

_ANNOTATIONS = __future__.annotations.compiler_flag

# These depend on what surrounds the function, such as whether `np` was imported in the same cell.
_INCIDENTAL = ("PUSH_NULL", "NOP", "EXTENDED_ARG", "RESUME", "COPY_FREE_VARS", "MAKE_CELL")


def find_definition(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    """A fresh tree that compiles to `code`, on its lines; None if there is none to be had."""
    for text in _texts(code.co_filename, namespace):
        candidates = _definitions(text).get(code.co_name, [])
        for found in sorted(candidates, key=lambda d: abs(_first_line(d) - code.co_firstlineno)):
            definition = copy.deepcopy(found)
            ast.increment_lineno(definition, code.co_firstlineno - _first_line(found))
            if _compiles_to(definition, code):
                return definition
    return None


def _texts(file: str, namespace: dict[str, Any]) -> Iterator[str]:
    yield "".join(linecache.getlines(file, namespace))
    if file == "<string>" and "-c" in sys.orig_argv[:-1]:
        yield sys.orig_argv[sys.orig_argv.index("-c") + 1]
    linecache.checkcache(file)  # the module may have been edited and reloaded
    yield "".join(linecache.getlines(file, namespace))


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
    classes = [
        part
        for part, after in zip(parts, [*parts[1:], ""], strict=False)
        if part.isidentifier() and after != "<locals>"
    ]
    return classes[-1] if classes else None


def compile_like(definition: Definition, code: CodeType, more_free: Sequence[str] = ()) -> CodeType:
    """`definition`, compiled in surroundings like those that `code` had."""
    owner = enclosing_class(code)
    free = ", ".join([*code.co_freevars, *more_free])
    text = f"def surroundings({free}):\n    pass"
    if owner:
        text = f"class {owner}:\n  {text}"
    module = ast.parse(text)
    parent: Any = module.body[0]
    parent = parent.body[0] if owner else parent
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
    skipped = {
        line
        for node in ast.walk(definition)
        if rewritten and isinstance(node, ast.Assert)
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)
    }
    return set(_steps(compiled, skipped)) == set(_steps(code, skipped))


def _steps(code: CodeType, skipped: set[int]) -> Iterator[tuple[Any, ...]]:
    """What the code does at which place in its file."""
    count = code.co_argcount + code.co_kwonlyargcount
    if code.co_firstlineno not in skipped:
        yield code.co_varnames[:count]
    for step in dis.get_instructions(code):
        value, at = step.argval, step.positions
        if isinstance(value, CodeType):
            yield from _steps(value, skipped)
        elif at and at.lineno not in skipped and not step.opname.startswith(_INCIDENTAL):
            if step.opname in ("LOAD_METHOD", "LOAD_ATTR"):
                yield "attribute", value, at.end_lineno, at.end_col_offset
            elif step.opname == "KW_NAMES":
                yield "keywords", code.co_consts[step.arg or 0]
            elif step.opname == "LOAD_CONST" and isinstance(value, tuple):  # may be keywords
                yield "tuple", repr(value)
            elif "CALL" in step.opname:
                yield "call", at.end_lineno, at.end_col_offset
            elif step.opcode in dis.hasjrel:
                yield from () if skipped else [(step.opname,)]
            elif not (skipped and (value is None or step.opname.startswith("RETURN"))):
                # A nested class holds its own qualified name.
                is_own_name = isinstance(value, str) and value == code.co_qualname
                shown = sorted(map(repr, value)) if isinstance(value, frozenset) else value
                yield step.opname, is_own_name or repr(shown), *at


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that the code, or code nested in it, names."""
    for inner in nested_code(code):
        yield from inner.co_names


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for const in code.co_consts:
        if isinstance(const, CodeType):
            yield from nested_code(const)
