"""Which names a piece of source binds and reads, and which of them are needed later."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and all inside them, without the insides of functions and classes."""
    stack = list(nodes)
    while stack:
        node = stack.pop()
        yield node
        if isinstance(node, ast.comprehension):
            stack += [node.iter, *node.ifs]
        elif not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            stack += ast.iter_child_nodes(node)


def contains(nodes: Iterable[ast.AST], *kinds: type) -> bool:
    return any(isinstance(node, kinds) for node in own_nodes(nodes))


def bound_in(nodes: Iterable[ast.AST]) -> set[str]:
    names: set[str | None] = set()
    for node in own_nodes(nodes):
        if isinstance(node, ast.Name):
            names.add(None if isinstance(node.ctx, ast.Load) else node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.MatchMapping):
            names.add(node.rest)
        else:
            names.add(getattr(node, "name", None))
    return {name for name in names if name}


def declared_in(body: Sequence[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in own_nodes(body) if isinstance(node, kind) for name in node.names}


def parameters_of(arguments: ast.arguments) -> list[str]:
    named = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
    return [argument.arg for argument in (*named, arguments.vararg, arguments.kwarg) if argument]


def read_in(node: ast.AST) -> set[str]:
    """The names from outside `node` whose values it may need."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    if isinstance(node, FUNCTIONS):
        body = node.body if isinstance(node.body, list) else [node.body]
        shared = declared_in(body, ast.Nonlocal)
        inside = set().union(*map(read_in, body)) - bound_in(body) - {*parameters_of(node.args)}
        header = [node.args, *getattr(node, "decorator_list", ())]
        return inside.union(shared, *map(read_in, header))
    names = set().union(*map(read_in, ast.iter_child_nodes(node)))
    if isinstance(node, COMPREHENSIONS):
        names -= bound_in(generator.target for generator in node.generators)
        return names | read_in(node.generators[0].iter)
    if isinstance(node, ast.AugAssign):
        return names | bound_in([node.target])
    return names


def read_by_closures(body: Sequence[ast.stmt]) -> set[str]:
    """The names that nested functions may read at any later time."""
    lazy = (*FUNCTIONS, ast.ClassDef, ast.GeneratorExp)
    return set().union(*[read_in(node) for node in own_nodes(body) if isinstance(node, lazy)])


class Liveness:
    """For each compound statement of a body without jumps, the names that are needed after it.

    For a loop these include the ones that its next iteration needs.
    """

    def __init__(
        self, body: Sequence[ast.stmt], shared: set[str], flag_of: dict[ast.AST, str]
    ) -> None:
        """`shared` names are always live; `flag_of` has what each loop reads between iterations."""
        self._flag_of = flag_of
        self.after: dict[ast.AST, set[str]] = {}
        self._block(body, set(), shared)

    def _block(self, body: Sequence[ast.stmt], live: set[str], always: set[str]) -> set[str]:
        for statement in reversed(body):
            live = self._statement(statement, live | always, always)
        return live | always

    def _statement(self, node: ast.stmt, live: set[str], always: set[str]) -> set[str]:
        self.after[node] = live
        if isinstance(node, ast.If):
            arms = [self._block(arm, live, always) for arm in (node.body, node.orelse)]
            return read_in(node.test).union(*arms)
        if isinstance(node, ast.For | ast.While):
            head = node.target if isinstance(node, ast.For) else node.test
            targets = bound_in([head]) if isinstance(node, ast.For) else set()
            live = live | read_in(head) | {self._flag_of.get(node, "")}
            live = live | (self._block(node.body, live, always) - targets)
            self.after[node] = live
            self._block(node.body, live, always)
            return live | read_in(node.iter) if isinstance(node, ast.For) else live
        if isinstance(node, ast.With):
            inside = self._block(node.body, live, always) - bound_in(node.items)
            return inside.union(*map(read_in, node.items))
        if isinstance(node, ast.Try | ast.TryStar | ast.Match):
            live = live | read_in(node)  # control may leave these at any point
            for block in blocks_of(node):
                self._block(block, live, live)
            return live
        is_annotated = isinstance(node, ast.AnnAssign) and node.value is not None
        is_sure = is_annotated or isinstance(node, ast.Assign | ast.FunctionDef)
        ended = bound_in(getattr(node, "targets", [node])) if is_sure else set()
        return (live - ended) | read_in(node)


def blocks_of(node: ast.AST) -> list[list[ast.stmt]]:
    """The lists of statements directly inside a statement."""
    parts = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    fields = ("body", "orelse", "finalbody")
    return [getattr(part, field) for part in parts for field in fields if hasattr(part, field)]
