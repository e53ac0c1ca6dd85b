"""Turning `break`, `continue` and `return` into flags, so that every block runs to its end."""

from __future__ import annotations

import ast
import itertools
from typing import NamedTuple

from gradsmith.capture.convert.liveness import FUNCTIONS, blocks_of, contains
from gradsmith.capture.convert.syntax_templates import HOOKS, constant, expression, statements

RESULT = "_gs_result"
_RUNS = "_gs_runs"
_EXITS = "_gs_exits"


class _Flags(NamedTuple):
    loop_goes_on: str
    iteration_goes_on: str


def jumps_in(node: ast.AST) -> set[type]:
    """The kinds of jump by which control can leave a statement."""
    if isinstance(node, ast.Break | ast.Continue | ast.Return):
        return {type(node)}
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        return set()
    found = [{kind for inner in block for kind in jumps_in(inner)} for block in blocks_of(node)]
    if isinstance(node, ast.For | ast.While):
        found[0] &= {ast.Return}
    return set().union(*found)


def _always_leaves(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_leaves(last.body) and _always_leaves(last.orelse)
    return isinstance(last, ast.Break | ast.Continue | ast.Return | ast.Raise)


def _binds_on_some_paths(test: ast.expr) -> bool:
    """Whether a `:=` stands where an `and` or `or` may skip it."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _binds_on_some_paths(test.operand)
    return isinstance(test, ast.BoolOp) and (
        contains(test.values[1:], ast.NamedExpr) or _binds_on_some_paths(test.values[0])
    )


def _as_statements(test: ast.expr, flag: str) -> list[ast.stmt]:
    """Statements that leave the truth of `test` in `flag`. Only those can bind in a branch."""
    if not isinstance(test, ast.UnaryOp | ast.BoolOp) or not _binds_on_some_paths(test):
        return statements(f"{flag} = {HOOKS}.truth(TEST)", test, TEST=test)
    if isinstance(test, ast.UnaryOp):
        return _as_statements(test.operand, flag) + statements(f"{flag} = not {flag}", test)
    undecided = flag if isinstance(test.op, ast.And) else f"not {flag}"
    *firsts, steps = (_as_statements(value, flag) for value in test.values)
    for first in reversed(firsts):
        steps = first + statements(f"if {undecided}: REST", test, REST=steps)
    return steps


class JumpRemover:
    """Rewrites one function's body. `flag_of` then names the flag of each loop that can stop."""

    def __init__(self) -> None:
        self.flag_of: dict[ast.AST, str] = {}
        self._numbers = itertools.count()

    def function(self, body: list[ast.stmt]) -> list[ast.stmt]:
        last = body[-1]
        start, end = (body[:-1], [last]) if isinstance(last, ast.Return) else (body, [])
        if not any(map(jumps_in, start)):
            return self._block(start, []) + end
        return [
            *statements(f"{_RUNS}, {RESULT}, {_EXITS} = True, _gs.UNBOUND, _gs.Exits()", body[0]),
            *self._block(body, []),
            *statements(f"return {_EXITS}.result({RESULT})", last),
        ]

    def _block(self, block: list[ast.stmt], loops: list[_Flags]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for position, node in enumerate(block, 1):
            jumps, rest = jumps_in(node), block[position:]
            if jumps and rest and isinstance(node, ast.If):
                # What follows `if ...: return` is its `else`, which needs no flag.
                for arm, other in ((node.body, node.orelse), (node.orelse, node.body)):
                    if rest and _always_leaves(arm):
                        other += [] if _always_leaves(other) else rest
                        rest = []
            result += self._statement(node, loops)
            if jumps:
                return result + self._unless_jumped(rest, loops)
        return result

    def _unless_jumped(self, block: list[ast.stmt], loops: list[_Flags]) -> list[ast.stmt]:
        flag = loops[-1].iteration_goes_on if loops else _RUNS
        return block and statements(f"if {flag}: BODY", block[0], BODY=self._block(block, loops))

    def _statement(self, node: ast.stmt, loops: list[_Flags]) -> list[ast.stmt]:
        if isinstance(node, ast.Continue):
            return statements(f"{loops[-1].iteration_goes_on} = False", node)
        if isinstance(node, ast.Break):
            return statements(f"{' = '.join(loops[-1])} = False", node)
        if isinstance(node, ast.Return):
            flags = " = ".join([_RUNS, *itertools.chain(*loops)])
            value = node.value or constant(None, node)
            return statements(f"{RESULT} = {_EXITS}.add(VALUE); {flags} = False", node, VALUE=value)
        if isinstance(node, ast.For | ast.While):
            return self._loop(node, loops)
        if isinstance(node, ast.If) and _binds_on_some_paths(node.test):
            flag = f"_gs_holds{next(self._numbers)}"
            steps, node.test = _as_statements(node.test, flag), expression(flag, node.test)
            return steps + self._statement(node, loops)
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            skips_else = isinstance(node, ast.Try) and any(map(jumps_in, node.body))
            for block in blocks_of(node):
                guarded = skips_else and block is getattr(node, "orelse", None)
                block[:] = (self._unless_jumped if guarded else self._block)(block, loops)
        return [node]

    def _loop(self, node: ast.For | ast.While, loops: list[_Flags]) -> list[ast.stmt]:
        number = next(self._numbers)
        flags = _Flags(f"_gs_loops{number}", f"_gs_iteration{number}")
        after, node.orelse = node.orelse, []
        goes_on = flags.loop_goes_on
        if isinstance(node, ast.While) and contains([node.test], ast.NamedExpr):
            leave = "break"
            if after:  # `else` must run after this break, and after no other
                goes_on = f"_gs_ended{number}"
                leave = f"{goes_on} = True; break"
            node.body[:0] = statements(f"if not TEST: {leave}", node.test, TEST=node.test)
            node.test = constant(True, node.test)
        jumps = set().union(*map(jumps_in, node.body))
        node.body = self._block(node.body, [*loops, flags])
        # An iteration starts only if nothing has jumped; so it need not take these flags in.
        if ast.Return in jumps:
            outer = " = ".join([_RUNS, *itertools.chain(*loops)])
            node.body[:0] = statements(f"{outer} = True; {RESULT} = _gs.UNBOUND", node)
        if jumps:
            node.body[:0] = statements(f"{' = '.join(flags)} = True", node)
        if not jumps - {ast.Continue}:
            return [node, *self._block(after, loops)]
        self.flag_of[node] = flags.loop_goes_on
        start = statements(f"{goes_on} = False; {flags.loop_goes_on} = True", node)
        end = after and statements(f"if {goes_on}: BODY", after[0], BODY=self._block(after, loops))
        return [*start, node, *end]
