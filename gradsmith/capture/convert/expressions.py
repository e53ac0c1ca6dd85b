"""Rewriting expressions so that names, calls and operators go through hooks."""

from __future__ import annotations

import ast
import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from gradsmith.capture.convert.liveness import bound_in, contains, parameters_of
from gradsmith.capture.convert.syntax_templates import HOOKS, OUTER, constant, expression, hook

OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and", ast.BitOr: "or",
    ast.BitXor: "xor", ast.LShift: "lshift", ast.RShift: "rshift", ast.USub: "neg", ast.UAdd: "pos",
    ast.Invert: "invert", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq",
    ast.NotEq: "ne", ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in",
}  # fmt: skip


def _must_stay_in_place(*nodes: ast.AST) -> bool:
    """Whether the expressions would mean something else inside a lambda."""
    return contains(nodes, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)


def is_nested(target: ast.expr) -> bool:
    """Whether an assignment to `target` unpacks items of what it unpacks."""
    return any(isinstance(part, ast.Tuple | ast.List) for part in getattr(target, "elts", ()))


def _filter_of_sum(call: ast.Call) -> ast.comprehension | None:
    """The last clause in `sum(term for ... if test)`; None for any other call."""
    match call:
        case ast.Call(ast.Name("sum"), [ast.GeneratorExp() | ast.ListComp() as terms], []):
            last = terms.generators[-1]
            return last if last.ifs and not _must_stay_in_place(terms.elt, *last.ifs) else None
    return None


class ExpressionConverter(ast.NodeTransformer):
    def __init__(self, owner: str | None) -> None:
        self.owner = owner  # the class whose private names are mangled
        self.scopes: list[set[str]] = []  # the names bound by the converted code, outermost first
        self.first_parameter: str | None = None

    @contextlib.contextmanager
    def binding(self, names: set[str]) -> Iterator[None]:
        self.scopes.append(names)
        yield
        self.scopes.pop()

    def is_local(self, name: str) -> bool:
        return any(name in scope for scope in self.scopes)

    def mangled(self, name: str) -> str:
        if self.owner and name.startswith("__") and not name.endswith("__"):
            return f"_{self.owner.lstrip('_')}{name}"
        return name

    def later(self, node: ast.expr) -> ast.expr:
        return expression("lambda: VALUE", node, VALUE=node)

    def message(self, node: ast.expr) -> ast.expr:
        """An expression whose strings are only for people to read."""
        if _must_stay_in_place(node):
            return self.visit(node)
        return hook("in_message", node, self.later(self.visit(node)))

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and not _must_stay_in_place(*node.values[1:]):
            node.values = [self.test(value) for value in node.values]
            return self._short_circuit(node)
        return hook("truth", node, self.visit(node))

    def plain_test(self, node: ast.expr) -> ast.expr:
        return hook("decided", node, self.test(node))

    def indexed(self, node: ast.expr) -> ast.expr:
        """An expression that is only subscripted, so that its other items need not be watched."""
        result = self.visit(node)
        is_outer_name = isinstance(node, ast.Name) and not self.is_local(node.id)
        is_read = is_outer_name or isinstance(node, ast.Attribute | ast.Subscript)
        if is_read and isinstance(result, ast.Call):
            result.args.append(constant(True, node))
        return result

    def key(self, node: ast.expr) -> ast.expr:
        key = ast.Subscript(expression(f"{HOOKS}.KEY", node), self.visit(node), ast.Load())
        return ast.copy_location(key, node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if not isinstance(node.ctx, ast.Load) or node.id.startswith(HOOKS):
            return node
        if self.is_local(node.id):
            return hook("local", node, node)
        return expression(f"{OUTER}({self.mangled(node.id)!r})", node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if isinstance(node.value, ast.Name) and node.value.id.startswith(HOOKS):
            return node
        if isinstance(node.ctx, ast.Load):
            return hook("attribute", node, self.visit(node.value), self.mangled(node.attr))
        node.value = hook("Target", node, self.visit(node.value))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        if isinstance(node.ctx, ast.Load):
            return hook("item", node, self.indexed(node.value), self.key(node.slice))
        node.value = hook("Target", node, self.visit(node.value))
        node.slice = self.visit(node.slice)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        is_super = isinstance(node.func, ast.Name) and node.func.id == "super"
        if is_super and not node.args and self.first_parameter:
            return expression(f"super(__class__, {self.first_parameter})", node)
        last = _filter_of_sum(node)
        if last and last.ifs[1:]:
            last.ifs = [ast.copy_location(ast.BoolOp(ast.And(), last.ifs), last.ifs[0])]
        self.generic_visit(node)
        if last:
            self._sum_by_cases(node.func, node.args[0])
        # The hook only picks what to call, so the user's functions call each other directly.
        node.func = hook("callee", node.func, node.func)
        return node

    def _sum_by_cases(self, function: ast.expr, terms: Any) -> None:
        """Move a converted comprehension's last test into its terms, where it may be traced."""
        (test,) = terms.generators[-1].ifs.pop().args  # of the call of `decided`
        kept = hook("summands", test, copy.deepcopy(function), test, self.later(terms.elt))
        target = ast.copy_location(ast.Name("_gs_term", ast.Store()), test)
        terms.generators.append(ast.comprehension(target, kept, [], 0))
        terms.elt = expression("_gs_term", terms.elt)

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        node.value = self.visit(node.value)
        if isinstance(node.ctx, ast.Load):
            node.value = hook("iterated", node, node.value)
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.keyword:
        node.value = self.visit(node.value)
        if node.arg is None:
            node.value = hook("exposed", node, node.value)
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        self.generic_visit(node)
        for i, key in enumerate(node.keys):
            if key is None:
                node.values[i] = hook("exposed", node, node.values[i])
            elif not isinstance(key, ast.Constant):
                node.keys[i] = hook("plain", key, key)
        return node

    def visit_Set(self, node: ast.Set) -> ast.expr:
        self.generic_visit(node)
        node.elts = [x if isinstance(x, ast.Starred) else hook("plain", x, x) for x in node.elts]
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        return hook("binary", node, OPERATORS[type(node.op)], node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return hook("negation", node, self.test(node.operand))
        if isinstance(node.operand, ast.Constant):
            return node
        return hook("unary", node, OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        left, (op, *more), right = node.left, node.ops, node.comparators[0]
        is_variable = isinstance(left, ast.Name) and self.is_local(left.id)
        with_none = isinstance(right, ast.Constant) and right.value is None and not more
        if is_variable and with_none and isinstance(op, ast.Is | ast.IsNot):
            test = hook("is_none", node, left)
            return test if isinstance(op, ast.Is) else hook("negation", node, test)
        waits = not _must_stay_in_place(*node.comparators[1:])
        self.generic_visit(node)
        names = tuple(OPERATORS[type(op)] for op in node.ops)
        if not waits:
            return node
        rest = map(self.later, node.comparators[1:])
        return hook("compare", node, names, node.left, node.comparators[0], *rest)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        waits = not _must_stay_in_place(*node.values[1:])
        self.generic_visit(node)
        return self._short_circuit(node) if waits else node

    def _short_circuit(self, node: ast.BoolOp) -> ast.expr:
        *firsts, result = node.values
        is_and = isinstance(node.op, ast.And)
        for first in reversed(firsts):
            result = hook("short_circuit", node, is_and, first, self.later(result))
        return result

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        waits = not _must_stay_in_place(node.body, node.orelse)
        node.test = (self.test if waits else self.plain_test)(node.test)
        node.body, node.orelse = self.visit(node.body), self.visit(node.orelse)
        if not waits:
            return node
        return hook("choose", node, node.test, self.later(node.body), self.later(node.orelse))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        self.generic_visit(node)
        node.value = hook("shown", node.value, node.value)
        return node

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.expr:
        node.value = hook("iterated", node, self.visit(node.value))
        return node

    def visit_defaults(self, arguments: ast.arguments) -> None:
        arguments.defaults = [self.visit(value) for value in arguments.defaults]
        arguments.kw_defaults = [value and self.visit(value) for value in arguments.kw_defaults]

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        self.visit_defaults(node.args)
        with self.binding({*parameters_of(node.args), *bound_in([node.body])}):
            node.body = self.visit(node.body)
        return node

    def loop_items(self, node: ast.expr) -> ast.expr:
        """What a `for` runs over, with `zip` and its kin kept open to be traced as a loop."""
        if not isinstance(node, ast.Call):
            return self.visit(node)
        node.func = hook("loop_callee", node.func, self.visit(node.func))
        is_wrapper = ast.unparse(node.func).endswith(("'zip'))", "'enumerate'))", "'reversed'))"))
        node.args = [(self.loop_items if is_wrapper else self.visit)(arg) for arg in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:
        """One that may call a solver for each item becomes a function of what it runs over."""
        first, *others = node.generators
        is_plain = not (others or first.ifs or first.is_async or _must_stay_in_place(node))
        if not (is_plain and contains([node.elt], ast.Call)):
            return self._comprehension(node)
        items, first.iter = self.loop_items(first.iter), expression(f"{HOOKS}_items", first.iter)
        function = expression(f"lambda {HOOKS}_items: LIST", node, LIST=self._comprehension(node))
        return hook("listed", node, items, function)

    def _comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
    ) -> ast.expr:
        first = node.generators[0]
        first.iter = self.visit(first.iter)
        with self.binding(bound_in(generator.target for generator in node.generators)):
            for generator in node.generators:
                source = generator.iter if generator is first else self.visit(generator.iter)
                if isinstance(generator.target, ast.Tuple | ast.List):
                    nested = is_nested(generator.target)
                    generator.iter = hook("unpacked_items", source, source, nested)
                else:
                    generator.iter = hook("iterated", source, source)
                generator.ifs = [self.plain_test(test) for test in generator.ifs]
            for field in ("elt", "key", "value"):
                if hasattr(node, field):
                    value = self.visit(getattr(node, field))
                    is_hashed = field == "key" or isinstance(node, ast.SetComp)
                    setattr(node, field, hook("plain", value, value) if is_hashed else value)
        return node

    visit_SetComp = visit_DictComp = visit_GeneratorExp = _comprehension
