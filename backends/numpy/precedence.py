"""Where an expression needs parentheses when it stands in for a name."""

from __future__ import annotations

import ast
import functools

ATOM, NEGATION = 14, 12
_LEVELS: dict[type, int] = {
    ast.IfExp: 1,
    ast.Or: 2,
    ast.And: 3,
    ast.Not: 4,
    ast.Compare: 5,
    ast.BitOr: 6,
    ast.BitAnd: 8,
    ast.Add: 10,
    ast.Sub: 10,
    ast.Mult: 11,
    ast.MatMult: 11,
    ast.Div: 11,
    ast.FloorDiv: 11,
    ast.Mod: 11,
    ast.USub: NEGATION,
    ast.Invert: NEGATION,
    ast.Pow: 13,
}
_GAP = "_gap_"


def _level(node: ast.AST) -> int:
    return _LEVELS.get(type(getattr(node, "op", node)), ATOM)


def _needed(parent: ast.AST, child: ast.AST) -> int:
    if isinstance(parent, ast.BinOp):
        binds_tighter = child is parent.right or isinstance(parent.op, ast.Pow)
        return _level(parent) + 1 if binds_tighter else _level(parent)
    if isinstance(parent, ast.UnaryOp | ast.BoolOp | ast.Compare | ast.IfExp):
        return _level(parent) + 1
    if isinstance(parent, ast.Attribute | ast.Subscript) and child is parent.value:
        return ATOM
    return 0


@functools.lru_cache(maxsize=4096)
def levels(pieces: tuple[str, ...]) -> tuple[int, list[int]]:
    """For code with gaps between its pieces: how tightly it binds, and how tightly each must."""
    text = "".join(f"{piece}{_GAP}{i}" for i, piece in enumerate(pieces[:-1])) + pieces[-1]
    needs = [0] * (len(pieces) - 1)
    if not needs and text in ("", "else:"):
        return ATOM, needs
    tree = ast.parse(f"{text} pass" if text.endswith(":") else text)
    for parent in ast.walk(tree):
        for child in ast.iter_child_nodes(parent):
            if isinstance(child, ast.Name) and child.id.startswith(_GAP):
                needs[int(child.id.removeprefix(_GAP))] = _needed(parent, child)
    whole = getattr(tree.body[0], "value", tree)
    return _level(whole), needs
