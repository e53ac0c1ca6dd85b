"""Patterns: ops wired together over pattern variables. They are all that egglog matches.

A pattern says nothing of shapes, dtypes, attributes or the values of constants. Those are in the
*signature* of each matched node, which a rule's guards and its function look at.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence
from typing import NamedTuple

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.leaves import variable
from gradsmith.symbolic.ir.node import Node, make_node
from gradsmith.symbolic.ir.op import BUILT_IN_OPS, Op
from gradsmith.symbolic.ir.types import Type

_LEAVES = ("constant", "known_zeros")
_OPERATORS = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide"}


@functools.lru_cache(maxsize=4096)
def pattern_variable(position: int, kind: Type) -> Node:
    """The placeholder for a rule's operand."""
    return variable.node(name=f"x{position}", type=kind, stopped=False, serial=-1 - position)


def variable_position(node: Node) -> int | None:
    """Which pattern variable this is; None for any other node."""
    return -1 - node.attrs.serial if node.op is variable and node.attrs.serial < 0 else None


def op_signature(node: Node, label: int = 0) -> Node:
    """The same op on pattern variables. Nodes are hash-consed, so equal signatures are one."""
    variables = [pattern_variable(i, operand.type) for i, operand in enumerate(node.operands)]
    return make_node(node.op, tuple(variables), node.attrs, node.type, label)


def pattern_nodes(root: Node) -> list[Node]:
    """The nodes of a traced side of a rule, operands first, without what defines its sizes."""
    order: dict[Node, None] = {}
    stack = [root]
    while stack:
        waiting = [operand for operand in stack[-1].operands if operand not in order]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            order[stack.pop()] = None
    return list(order)


class Match:
    """The nodes that a pattern matched: `match[op]` lists those of one op, innermost first."""

    def __init__(self, nodes: Sequence[Node], variables: Sequence[Node]) -> None:
        self.root = nodes[-1]
        self.variables = variables
        self._nodes = nodes

    def __getitem__(self, op: Op) -> list[Node]:
        return [node for node in self._nodes if node.op is op]


class Term(NamedTuple):
    op: Op
    wires: tuple[int, ...]  # one an operand: an earlier term's number, or -1 - i for variable i


class Pattern(NamedTuple):
    terms: tuple[Term, ...]  # operands first
    root: int  # a wire

    @classmethod
    def of(cls, root: Node) -> Pattern:
        """The pattern of an expression that was traced on pattern variables."""
        wires: dict[Node, int] = {}
        terms: list[Term] = []
        for node in pattern_nodes(root):
            position = variable_position(node)
            if position is not None:
                wires[node] = -1 - position
            elif node.op is variable:
                raise TraceError(
                    "a rule or custom VJP uses a traced value that is not its argument"
                )
            else:
                wires[node] = len(terms)
                terms.append(Term(node.op, tuple([wires[operand] for operand in node.operands])))
        return cls(tuple(terms), wires[root])

    @classmethod
    def parse(cls, text: str, leading: Sequence[str]) -> Pattern:
        """The pattern of a text such as "sum(constant * x)", which names built-in ops.

        Variables are numbered with the `leading` names first, and the others in alphabetical order.
        """
        tree = ast.parse(text, mode="eval").body
        calls = {part.func for part in ast.walk(tree) if isinstance(part, ast.Call)}
        names = {x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and x not in calls}
        variables = [name for name in leading if name in names]
        variables += sorted(names - {*leading, *_LEAVES})
        terms: list[Term] = []

        def term(op_name: str, *operands: ast.expr) -> int:
            terms.append(Term(BUILT_IN_OPS[op_name], tuple(map(wire, operands))))
            return len(terms) - 1

        def wire(part: ast.expr) -> int:
            match part:
                case ast.Name(name):
                    return term(name) if name in _LEAVES else -1 - variables.index(name)
                case ast.Call(ast.Name(name), operands, []):
                    return term(name, *operands)
                case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                    return term(_OPERATORS[type(operator)], left, right)
                case ast.UnaryOp(ast.USub(), operand):
                    return term("negative", operand)
            raise ValueError(f"the pattern {text!r} cannot hold {ast.unparse(part)!r}")

        root = wire(tree)
        return cls(tuple(terms), root)

    def match(self, root: Node) -> Match | None:
        """What each term and variable stands for in `root`; None if it has another form."""
        nodes = {self.root: root}
        for number, (op, wires) in reversed(list(enumerate(self.terms))):
            node = nodes[number]
            if node.op is not op or len(node.operands) != len(wires):
                return None
            for wire, operand in zip(wires, node.operands, strict=True):
                if nodes.setdefault(wire, operand) is not operand:
                    return None
        variables = [nodes[wire] for wire in sorted(nodes, reverse=True) if wire < 0]
        return Match([nodes[number] for number in range(len(self.terms))], variables)
