"""Copying the source of our own functions into generated modules, which cannot import us."""

from __future__ import annotations

import ast
import builtins
import functools
import linecache
import sys
import types
from collections.abc import Mapping
from typing import Any

_Definition = ast.FunctionDef | ast.Lambda | ast.ClassDef


@functools.cache
def _definitions_in(module: str) -> list[_Definition]:
    namespace = vars(sys.modules[module])  # its loader has the source, also in a zip archive
    tree = ast.parse("".join(linecache.getlines(namespace.get("__file__", ""), namespace)))
    return [node for node in ast.walk(tree) if isinstance(node, _Definition)]


def _is_source_of(node: _Definition, code: types.CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name
    if not isinstance(node, ast.Lambda):
        return False
    body = node.body
    return (body.lineno, body.end_lineno, body.col_offset, body.end_col_offset) in set(
        code.co_positions()
    )


@functools.cache
def definition_of(value: Any) -> str | None:
    """The source of a plain function or class, without annotations; None if it cannot be had."""
    if isinstance(value, type):
        nodes = _definitions_in(value.__module__)
        found = [n for n in nodes if isinstance(n, ast.ClassDef) and n.name == value.__name__]
        if not found or found[0].decorator_list:
            return None
        return _without_types(found[0])
    if isinstance(value, types.FunctionType):
        nodes = _definitions_in(value.__globals__["__name__"])
        nodes = [n for n in nodes if n.lineno == value.__code__.co_firstlineno]
        if len(nodes) > 1:  # else no columns are needed, which `-X no_debug_ranges` leaves out
            nodes = [n for n in nodes if _is_source_of(n, value.__code__)]
        node = nodes[0] if nodes else None
        if isinstance(node, ast.Lambda):
            return f"def kernel({ast.unparse(node.args)}):\n    return {ast.unparse(node.body)}"
        return None if node is None else _without_types(node)
    return None


def _without_types(definition: _Definition) -> str:
    for node in ast.walk(definition):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.AnnAssign):
            node.annotation = ast.Name("object")
    return ast.unparse(definition)


@functools.cache
def outer_values(value: Any) -> dict[str, Any]:
    """What the names that a function or class takes from outside itself stand for."""
    nodes = list(ast.walk(ast.parse(definition_of(value) or "")))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    own = {node.id for node in names if not isinstance(node.ctx, ast.Load)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {node.name for node in nodes[2:] if isinstance(node, ast.FunctionDef)}
    own |= {n.asname or n.name.partition(".")[0] for n in nodes if isinstance(n, ast.alias)}
    outside = {**vars(builtins), **vars(sys.modules[value.__module__])}
    if getattr(value, "__closure__", None):
        cells = zip(value.__code__.co_freevars, value.__closure__, strict=True)
        outside.update({name: cell.cell_contents for name, cell in cells})
    return {n.id: outside[n.id] for n in names if n.id not in own and n.id in outside}


def renamed(definition: str, name: str, names: Mapping[str, str]) -> str:
    """The definition under another name, with other text for the names that it uses."""
    return _renamed(definition, name, tuple(names.items()))


@functools.lru_cache(maxsize=1024)
def _renamed(definition: str, name: str, pairs: tuple[tuple[str, str], ...]) -> str:
    tree: Any = ast.parse(definition)
    tree.body[0].name = name
    names = dict(pairs)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    return ast.unparse(tree)
