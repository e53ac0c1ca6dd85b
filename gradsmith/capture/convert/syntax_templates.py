"""Writing syntax trees as text with placeholders, placed on the user's own line."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

HOOKS = "_gs"  # the module of functions that converted code calls
OUTER = "_gs_outer"  # reads a global or a variable of the closure

Filling = ast.AST | Sequence[ast.AST]


def _filled(node: object, at: ast.AST, fillings: Mapping[str, Filling]) -> Any:
    if isinstance(node, list):
        items = [_filled(item, at, fillings) for item in node]
        return [x for item in items for x in (item if isinstance(item, list) else [item])]
    if not isinstance(node, ast.AST):
        return node
    inner = node.value if isinstance(node, ast.Expr) else node
    if isinstance(inner, ast.Name) and inner.id in fillings:
        filling = fillings[inner.id]
        if node is inner or isinstance(filling, list):
            return filling
    for field, value in ast.iter_fields(node):
        setattr(node, field, _filled(value, at, fillings))
    return ast.copy_location(node, at)


def statements(text: str, at: ast.AST, **fillings: Filling) -> list[ast.stmt]:
    """The statements in `text`. A placeholder takes a tree, or a list that is spliced in."""
    return _filled(ast.parse(text).body, at, fillings)


def expression(text: str, at: ast.AST, **fillings: Filling) -> ast.expr:
    return _filled(ast.parse(text, mode="eval").body, at, fillings)


def hook(name: str, at: ast.AST, *args: ast.expr | str | bool | tuple[str, ...] | None) -> ast.Call:
    """A call of a hook; arguments that are not trees are constants."""
    hooks = ast.copy_location(ast.Name(HOOKS, ast.Load()), at)
    function = ast.copy_location(ast.Attribute(hooks, name, ast.Load()), at)
    # Python reports a method call on the attribute's last line, so keep that on the first.
    function.end_lineno, function.end_col_offset = function.lineno, function.col_offset
    trees = [x if isinstance(x, ast.expr) else constant(x, at) for x in args]
    return ast.copy_location(ast.Call(function, trees, []), at)


def hook_statement(call: ast.Call) -> ast.stmt:
    return ast.copy_location(ast.Expr(call), call)


def constant(value: Any, at: ast.AST) -> ast.expr:
    return ast.copy_location(ast.Constant(value), at)
