"""Rewriting statements so that each block of a branch or loop is a function that hooks can run."""

from __future__ import annotations

import ast
import copy
import dataclasses
from collections.abc import Iterable

from gradsmith.capture.convert.expressions import OPERATORS, ExpressionConverter, is_nested
from gradsmith.capture.convert.jumps import JumpRemover
from gradsmith.capture.convert.liveness import (
    Liveness,
    bound_in,
    contains,
    declared_in,
    own_nodes,
    parameters_of,
    read_by_closures,
)
from gradsmith.capture.convert.syntax_templates import (
    OUTER,
    constant,
    expression,
    hook,
    hook_statement,
    statements,
)

_REPORTING = ("print", "warn", "warning", "debug", "info", "error")

Converted = ast.stmt | list[ast.stmt]


@dataclasses.dataclass
class _Function:
    """What is known about a function whose blocks are being turned into functions."""

    live_after: dict[ast.AST, set[str]]
    flag_of: dict[ast.AST, str]
    read_by_closures: set[str]


def _changed_by(target: ast.expr) -> list[str]:
    """The variables that an assignment binds, or whose elements it sets."""
    if isinstance(target, ast.Tuple | ast.List):
        return [name for item in target.elts for name in _changed_by(item)]
    variable = target.value if isinstance(target, ast.Subscript) else target
    return [variable.id] if isinstance(variable, ast.Name) else []


class Converter(ExpressionConverter):
    def __init__(self, owner: str | None) -> None:
        super().__init__(owner)
        self.function: _Function | None = None  # None where blocks must stay as they are
        self.outliving: set[str] = set()  # declared global, or nonlocal beyond the converted code

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for node in body:
            for name in sorted(self._cannot_be_set(node) & self.outliving):
                result += statements(f"_gs.refuse_change({f'the variable {name}'!r})", node)
            converted = self.visit(node)
            result += converted if isinstance(converted, list) else [converted]
        return result

    def _cannot_be_set(self, node: ast.stmt) -> set[str]:
        """The names that a statement binds where no hook can stand in for the name."""
        if not self.outliving:
            return set()
        parts = list(own_nodes([node]))
        names = bound_in(part.target for part in parts if isinstance(part, ast.NamedExpr))
        if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef):
            names |= bound_in([node])
        if isinstance(node, ast.Match):
            names |= bound_in(case.pattern for case in node.cases)
        names |= {handler.name for handler in getattr(node, "handlers", ())}
        return names | set(filter(self.is_local, bound_in([node])))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_outer = node.id in self.outliving and not self.is_local(node.id)
        if isinstance(node.ctx, ast.Load) or not is_outer:
            return super().visit_Name(node)
        target = expression(self._outer_variable(node.id), node)
        assert isinstance(target, ast.Subscript)
        target.ctx = node.ctx
        return target

    def _outer_variable(self, name: str) -> str:
        return f"_gs.OuterVariables({OUTER})[{self.mangled(name)!r}]"

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        node.value = self.visit(node.value)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Converted:
        node.decorator_list = [hook("callee", x, self.visit(x)) for x in node.decorator_list]
        self.visit_defaults(node.args)
        node.returns = None
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        before = self.function, self.outliving, self.first_parameter
        parameters = parameters_of(node.args)
        self.first_parameter = parameters[0] if parameters else self.first_parameter
        nonlocals = declared_in(node.body, ast.Nonlocal)
        shared = set(filter(self.is_local, nonlocals))
        self.outliving = declared_in(node.body, ast.Global) | (nonlocals - shared)
        self.function = None
        if not contains(node.body, ast.Yield, ast.YieldFrom):
            jumps = JumpRemover()
            node.body = jumps.function(node.body)
            live = Liveness(node.body, shared, jumps.flag_of).after
            self.function = _Function(live, jumps.flag_of, read_by_closures(node.body))
        own = bound_in(node.body) - shared
        # An annotation makes a name local, so that the functions made of blocks can share it.
        start = [f"nonlocal {name}" for name in sorted(shared)]
        start += [f"{name}: None" for name in sorted(own - {*parameters})]
        with self.binding({*parameters, *own} - self.outliving):
            naming = self._naming(parameters, node, is_alias=True)
            node.body = statements("\n".join(start), node) + naming + self.block(node.body)
        self.function, self.outliving, self.first_parameter = before
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> Converted:
        before = self.function, self.owner
        node.bases = [self.visit(base) for base in node.bases]
        node.decorator_list = [self.visit(item) for item in node.decorator_list]
        self.function, self.owner = None, node.name
        body, node.body = node.body, []
        for statement in body:  # methods do not see the names of their class
            if isinstance(statement, ast.FunctionDef):
                decorators, statement.decorator_list = statement.decorator_list, []
                node.body += self.block([statement])
                with self.binding(bound_in(body)):
                    statement.decorator_list = [self.visit(item) for item in decorators]
            else:
                with self.binding(bound_in(body)):
                    node.body += self.block([statement])
        self.function, self.owner = before
        return node

    def _dropped(self, node: ast.stmt) -> Converted:
        return ast.copy_location(ast.Pass(), node)

    visit_Global = visit_Nonlocal = _dropped

    def _as_function(self, header: str, node: ast.stmt, body: list[ast.stmt]) -> list[ast.stmt]:
        shared = "".join(f"nonlocal {name}; " for name in sorted(bound_in(body)))
        return statements(f"def {header}: {shared}pass; BODY", node, BODY=self.block(body))

    def _variables(self, node: ast.stmt, *blocks: list[ast.stmt]) -> ast.expr:
        """The variables that the blocks bind: which are needed later, and which may be."""
        assert self.function is not None
        bound = set().union(*map(bound_in, blocks))
        needed = bound & self.function.live_after[node]
        cells = expression(f"lambda: [{', '.join(sorted(bound))}]", node)
        groups = (needed, bound & self.function.read_by_closures)
        # In the order of the source, so that renaming a variable changes nothing but names.
        inside = own_nodes(statement for block in blocks for statement in block)
        parts = [x for x in inside if isinstance(x, ast.Name)][::-1]
        order = dict.fromkeys([*[x.id for x in parts], *sorted(bound)])
        names = [tuple(self.mangled(x) for x in order if x in group) for group in groups]
        return hook("Variables", node, cells, *names)

    def visit_If(self, node: ast.If) -> Converted:
        if self.function is None:
            node.test = self.plain_test(node.test)
            node.body, node.orelse = self.block(node.body), self.block(node.orelse)
            return node
        at = node.test
        variables = self._variables(node, node.body, node.orelse)
        arms = [expression(name, at) for name in ("_gs_then", "_gs_else")]
        return [
            *self._as_function("_gs_then()", node, node.body),
            *self._as_function("_gs_else()", node, node.orelse),
            hook_statement(hook("run_if", at, self.test(at), *arms, variables)),
        ]

    def visit_While(self, node: ast.While) -> Converted:
        if self.function is None:
            counter = f"_gs_iterations{node.lineno}"
            test = self.plain_test(node.test)
            node.test = expression(f"{counter}.__next__() >= 0 and TEST", test, TEST=test)
            node.body, node.orelse = self.block(node.body), self.block(node.orelse)
            return [*statements(f"{counter} = _gs.iterations()", node), node]
        at = node.test
        return self._loop("run_while", "_gs_body()", node, at, self.later(self.test(at)))

    def visit_For(self, node: ast.For) -> Converted:
        if self.function is None:
            node.target = self.visit(node.target)
            node.iter = hook("iterated", node.iter, self.visit(node.iter))
            node.body, node.orelse = self.block(node.body), self.block(node.orelse)
            return node
        node.body[:0] = statements("TARGET = _gs_item", node.target, TARGET=node.target)
        return self._loop(
            "run_for", "_gs_body(_gs_item)", node, node.iter, self.loop_items(node.iter)
        )

    def _loop(
        self, name: str, header: str, node: ast.For | ast.While, at: ast.expr, head: ast.expr
    ) -> Converted:
        assert self.function is not None
        flag = expression(f"lambda: {self.function.flag_of.get(node, True)}", at)
        variables = self._variables(node, node.body)
        call = hook(name, at, head, expression("_gs_body", at), flag, variables)
        return [*self._as_function(header, node, node.body), hook_statement(call)]

    def visit_With(self, node: ast.With) -> Converted:
        if self.function is None:
            for item in node.items:
                item.context_expr = hook("exposed", node, self.visit(item.context_expr))
                item.optional_vars = item.optional_vars and self.visit(item.optional_vars)
            node.body = self.block(node.body)
            return node
        item, *others = node.items
        if others:
            node.body = [ast.copy_location(ast.With(others, node.body), node)]
            self.function.live_after[node.body[0]] = self.function.live_after[node]
        if item.optional_vars:
            node.body[:0] = statements("TARGET = _gs_item", node, TARGET=item.optional_vars)
        at = item.context_expr
        variables = self._variables(node, node.body)
        call = hook("run_with", at, self.visit(at), expression("_gs_body", at), variables)
        body = self._as_function("_gs_body(_gs_item)", node, node.body)
        return [*body, hook_statement(call)]

    def visit_Try(self, node: ast.Try) -> Converted:
        caught = []
        for handler in node.handlers:
            handler.type = handler.type and self.visit(handler.type)
            caught.append(handler.type or expression("BaseException", handler))
            handler.body = statements("_gs.pass_on_refusal()", handler) + self.block(handler.body)
        node.body, node.orelse = self.block(node.body), self.block(node.orelse)
        node.finalbody = self.block(node.finalbody)
        if caught:
            text = "with _gs.trying(lambda: [CAUGHT]): BODY"
            node.body = statements(text, node.handlers[0], CAUGHT=caught, BODY=node.body)
        return node

    visit_TryStar = visit_Try  # type: ignore[assignment]

    def visit_Match(self, node: ast.Match) -> Converted:
        node.subject = hook("plain", node.subject, self.visit(node.subject))
        for case in node.cases:
            case.guard = case.guard and self.plain_test(case.guard)
            case.body = self.block(case.body)
        # A pattern must keep its dotted names as they are, so they are read once more beforehand.
        reads = []
        for part in [part for case in node.cases for part in ast.walk(case.pattern)]:
            if isinstance(part, ast.MatchValue) and isinstance(part.value, ast.Attribute):
                name = self.visit(copy.deepcopy(part.value))
                reads.append(hook_statement(hook("plain", node, name)))
        return [*reads, node]

    def visit_Assert(self, node: ast.Assert) -> Converted:
        if not __debug__:
            return self._dropped(node)
        message = self.later(self.visit(node.msg)) if node.msg else None
        return hook_statement(hook("run_assert", node, self.test(node.test), message))

    def visit_Raise(self, node: ast.Raise) -> Converted:
        node.exc = node.exc and hook("raised", node, self.message(node.exc))
        node.cause = node.cause and self.visit(node.cause)
        return node

    def visit_Expr(self, node: ast.Expr) -> Converted:
        function = getattr(node.value, "func", None)
        name = getattr(function, "id", None) or getattr(function, "attr", None)
        node.value = (self.message if name in _REPORTING else self.visit)(node.value)
        return node

    def _naming(self, names: Iterable[str], at: ast.stmt, *, is_alias: bool) -> list[ast.stmt]:
        """A statement that tells the trace what these variables hold."""
        own = tuple(x for x in names if self.is_local(x) and not x.startswith("_gs"))
        values = [ast.copy_location(ast.Name(name, ast.Load()), at) for name in own]
        return [hook_statement(hook("named", at, own, is_alias, *values))] if own else []

    def visit_Assign(self, node: ast.Assign) -> Converted:
        names = [name for target in node.targets for name in _changed_by(target)]
        is_alias = type(node.value) is type(node.targets[0]) and all(
            isinstance(x, ast.Name) for x in getattr(node.value, "elts", [node.value])
        )
        self.generic_visit(node)
        if any(isinstance(target, ast.Tuple | ast.List) for target in node.targets):
            nested = any(map(is_nested, node.targets))
            node.value = hook("unpacked", node.value, node.value, nested)
        return [node, *self._naming(names, node, is_alias=is_alias)]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Converted:
        if self.function is None:
            node.annotation = constant(ast.unparse(node.annotation), node)
            node.target, node.value = self.visit(node.target), node.value and self.visit(node.value)
            return node
        if node.value is None:
            return self._dropped(node)
        return self.visit(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_AugAssign(self, node: ast.AugAssign) -> Converted:
        target, name = node.target, OPERATORS[type(node.op)]
        naming = self._naming(_changed_by(target), node, is_alias=False)
        fillings = {"VALUE": self.visit(node.value)}
        if isinstance(target, ast.Name) and target.id in self.outliving:
            start, place = "", self._outer_variable(target.id)
            old = f"{OUTER}({self.mangled(target.id)!r})"
        elif isinstance(target, ast.Name):
            start, place, old = "", target.id, f"_gs.local({target.id})"
        elif isinstance(target, ast.Attribute):
            fillings["OWNER"] = self.visit(target.value)
            start, place = "_gs_owner = OWNER; ", f"_gs.Target(_gs_owner).{target.attr}"
            old = f"_gs.attribute(_gs_owner, {self.mangled(target.attr)!r})"
        else:
            fillings.update(OWNER=self.visit(target.value), KEY=self.key(target.slice))
            start, place = "_gs_owner, _gs_key = OWNER, KEY; ", "_gs.Target(_gs_owner)[_gs_key]"
            old = "_gs.item(_gs_owner, _gs_key)"
        text = f"{start}{place} = _gs.in_place({name!r}, {old}, VALUE)"
        return statements(text, node, **fillings) + naming

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Converted:
        module = f"__import__({node.module or ''!r}, globals(), None, ['_'], {node.level})"
        again = [f"{a.asname or a.name} = _gs.attribute({module}, {a.name!r})" for a in node.names]
        return [node, *statements("\n".join(again), node)]
