"""Writing syntax trees as text with holes, placed on the user's own line."""

from __future__ import annotations

import ast
from typing import Any

HOOKS = "_gs"  # the module of functions that converted code calls
OUTER = "_gs_outer"  # reads a global or a variable of the closure


def _filled(node: Any, at: ast.AST, holes: dict[str, Any]) -> Any:
    if isinstance(node, list):
        items = [_filled(item, at, holes) for item in node]
        return [x for item in items for x in (item if isinstance(item, list) else [item])]
    if not isinstance(node, ast.AST):
        return node
    inner = node.value if isinstance(node, ast.Expr) else node
    if isinstance(inner, ast.Name) and inner.id in holes:
        filling = holes[inner.id]
        if node is inner or isinstance(filling, list):
            return filling
    for field, value in ast.iter_fields(node):
        setattr(node, field, _filled(value, at, holes))
    return ast.copy_location(node, at)


def statements(text: str, at: ast.AST, **holes: Any) -> list[Any]:
    """The statements in `text`. A hole takes a tree, or a list of them that is spliced in."""
    return _filled(ast.parse(text).body, at, holes)


def expression(text: str, at: ast.AST, **holes: Any) -> Any:
    return _filled(ast.parse(text, mode="eval").body, at, holes)


def hook(name: str, at: ast.AST, *args: Any) -> ast.Call:
    """A call of a hook; arguments that are not trees are constants."""

    def placed(node: Any) -> Any:
        return ast.copy_location(node, at)

    function = placed(ast.Attribute(placed(ast.Name(HOOKS, ast.Load())), name, ast.Load()))
    # Python reports a method call on the attribute's last line, so keep that on the first.
    function.end_lineno, function.end_col_offset = function.lineno, function.col_offset
    trees: list[Any] = [
        arg if isinstance(arg, ast.AST) else placed(ast.Constant(arg)) for arg in args
    ]
    return placed(ast.Call(function, trees, []))
