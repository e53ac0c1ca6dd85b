"""Copying the source of our own functions into generated modules, which cannot import us."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import sys
import textwrap
import types
from collections.abc import Callable


@functools.cache
def definition_of(value: Callable[..., object]) -> str | None:
    """The source of a plain `def` or `class`, without annotations; None for anything else."""
    if not isinstance(value, type | types.FunctionType) or value.__name__ == "<lambda>":
        return None
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(value))).body
    except OSError:  # installed as bytecode alone
        return None
    if getattr(definition, "decorator_list", None):
        return None
    for node in ast.walk(definition):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.AnnAssign):
            node.annotation = ast.Name("object")
    return ast.unparse(definition)


@functools.cache
def outer_values(value: Callable[..., object]) -> dict[str, object]:
    """What the names that a function or class takes from outside itself stand for."""
    nodes = list(ast.walk(ast.parse(definition_of(value) or "")))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    own = {node.id for node in names if not isinstance(node.ctx, ast.Load)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {node.name for node in nodes[2:] if isinstance(node, ast.FunctionDef)}
    own |= {n.asname or n.name.partition(".")[0] for n in nodes if isinstance(n, ast.alias)}
    outside = {**vars(builtins), **vars(sys.modules[value.__module__])}
    if isinstance(value, types.FunctionType) and value.__closure__:
        outside.update(inspect.getclosurevars(value).nonlocals)
    return {n.id: outside[n.id] for n in names if n.id not in own and n.id in outside}


@functools.lru_cache(maxsize=1024)
def renamed(definition: str, name: str, pairs: tuple[tuple[str, str], ...]) -> str:
    """The definition under another name, with other text for the names that it uses."""
    (tree,) = ast.parse(definition).body
    assert isinstance(tree, ast.FunctionDef | ast.ClassDef)
    tree.name = name
    names = dict(pairs)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    return ast.unparse(tree)
