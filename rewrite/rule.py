"""Declaring rules. The engine and the verifier both work from these declarations.

A rule is a Python function on tensors. The engine traces it on *holes*, typed placeholders, once
for each combination of types and attributes, and hands the traced structure to egglog.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import GradsmithError, ShapeError, TraceError
from gradsmith.symbolic.ir.graph import substitute, topological_order
from gradsmith.symbolic.ir.leaves import constant, fill_value, variable
from gradsmith.symbolic.ir.node import Node, make_node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.tuples import pack
from gradsmith.symbolic.ir.types import TensorType, Type
from gradsmith.symbolic.ops.shape import broadcast_to, cast_to
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor

Function = Callable[..., Any]
Discards = bool | Callable[[Node], bool]
BUILT_IN_RULES: dict[str, Rule] = {}


@functools.lru_cache(maxsize=4096)
def hole(position: int, kind: Type) -> Node:
    """The placeholder for a rule's operand."""
    return variable.node(name=f"x{position}", type=kind, stopped=False, serial=-1 - position)


def hole_position(node: Node) -> int | None:
    return -1 - node.attrs.serial if node.op is variable and node.attrs.serial < 0 else None


def op_signature(node: Node, label: int = 0) -> Node:
    """The same op on holes. Nodes are hash-consed, so this stands for a node's signature."""
    holes = tuple([hole(i, operand.type) for i, operand in enumerate(node.operands)])
    return make_node(node.op, holes, node.attrs, node.type, label)


class Example:
    """An expression that a rule applies to: `function` of float arrays with the given shapes.

    A shape is a tuple of ints, or a string with a letter an axis, such as "ij". The verifier
    tries several lengths for each letter, 0 and 1 among them, and both float widths. `dtype`
    fixes another dtype for the arrays.
    """

    def __init__(self, function: Function, *shapes: str | tuple[int, ...], dtype: Any = None):
        self.function = function
        self.shapes = shapes
        self.dtype = dtype

    @property
    def letters(self) -> list[str]:
        return sorted({letter for s in self.shapes if isinstance(s, str) for letter in s})

    def holes(self, sizes: Mapping[str, int] | None = None, dtype: Any = float) -> list[Node]:
        sizes = sizes or {letter: 2 + i for i, letter in enumerate(self.letters)}
        shapes = [tuple(sizes[a] for a in s) if isinstance(s, str) else s for s in self.shapes]
        return [hole(i, TensorType(s, np.dtype(self.dtype or dtype))) for i, s in enumerate(shapes)]

    def trace(self, holes: Sequence[Node]) -> Any:
        """The function's result on these holes: a node, or a tuple of them."""
        with Scope(isolated=True):
            result = self.function(*map(Tensor, holes))
            return tuple(x._node for x in result) if isinstance(result, tuple) else result._node


class Rule:
    """A named rewrite. `kind` is "vjp", "decomposition", "algebra" or "stability"."""

    def __init__(self, function: Function, kind: str, examples: Sequence[Example]) -> None:
        self.name: str = function.__name__
        self.kind = kind
        self._function = function
        self._examples = tuple(examples)
        self._built_in = (function.__module__ or "").startswith("gradsmith.rewrite.")
        if self._built_in and BUILT_IN_RULES.setdefault(self.name, self) is not self:
            raise ValueError(f"two built-in rules are named {self.name!r}")

    def __repr__(self) -> str:
        return f"<{self.kind} rule {self.name}>"

    def _repr_latex_(self) -> str:
        from gradsmith.explain.rule_notation import rule_latex

        return rule_latex(self)

    def _fitted(self, value: Any, kind: Type, what: str) -> Node:
        """A result of the rule's function, with the type that it must have."""
        if isinstance(value, Tensor) and value._type == kind:
            return value._node
        assert isinstance(kind, TensorType)
        try:
            return broadcast_to(cast_to(value, kind.dtype), kind.shape)._node
        except ShapeError:
            raise ShapeError(
                f"the rule {self.name} gave shape {as_tensor(value)._type.shape} for {what} "
                f"of shape {kind.shape}"
            ) from None


class VjpRule(Rule):
    """`function(g, out, *operands, **attrs)`: the cotangent of each operand, or None.

    For an op with several results, `g` and `out` are tuples. A function with a keyword-only
    parameter `request` also gets the sweep's `Request`. `discards` says that some elements of the
    operands may have no effect on the result, so zeros in their cotangents mark discarded values.
    """

    def __init__(self, function: Function, op: Op, discards: Discards, examples: Sequence[Example]):
        super().__init__(function, "vjp", examples)
        self._op = op
        self._discards = discards if callable(discards) else lambda _: discards
        self._takes_request = "request" in inspect.signature(function).parameters and op.built_in

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


class Decomposition(Rule):
    """`function(*operands, **attrs)`: the op's result, from other ops.

    One that does not keep the op's derivatives, at kinks too, is used only in lowering. The
    function of any but an op's first decomposition may return None where it does not apply.
    """

    def __init__(
        self, function: Function, op: Op, keeps_derivatives: bool, examples: Sequence[Example]
    ) -> None:
        super().__init__(function, "decomposition", examples)
        self._op = op
        self._keeps_derivatives = keeps_derivatives

    def _right_side(self, left: Node) -> Node | None:
        """What replaces `left`, the op on holes."""
        with Scope(isolated=True):
            result = self._function(*map(Tensor, left.operands), **dict(left.attrs))
            if isinstance(result, tuple | list):
                pairs = zip(result, left.type.items, strict=True)
                return pack.node(*[self._fitted(x, kind, "a result") for x, kind in pairs])
            return None if result is None else self._fitted(result, left.type, "a result")

    def expand(self, node: Node) -> Node:
        """`node` decomposed, for the interpreter."""
        left = op_signature(node)
        right = self._right_side(left)
        assert right is not None
        return substitute([right], dict(zip(left.operands, node.operands, strict=True)))[0]


class Found:
    """The nodes that a pattern matched: `found[op]` lists those of one op, innermost first."""

    def __init__(self, root: Node, pattern: Node) -> None:
        self.root = root
        # By the pattern's nodes, since two of those may match one node, as in 2 * (2 * x).
        order = pattern_nodes(pattern)
        matched = {pattern: root}
        for node in reversed(order):
            matched.update(zip(node.operands, matched[node].operands, strict=True))
        self._nodes = [matched[node] for node in order]

    def __getitem__(self, op: Op) -> list[Node]:
        return [node for node in self._nodes if node.op is op]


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


class Identity(Rule):
    """An algebra or stability rule, in one of two forms.

    Without examples, `function(*operands)` returns both sides, and the rule applies wherever the
    left one stands exactly. The left side may be a list of spellings.

    With examples, each gives a pattern of ops, in which attributes and constants match anything.
    `function(found, *operands)` returns the right side, or None where the rule does not apply.

    `reorders` marks a rule that regroups floating-point arithmetic. After a `one_way` rule, no
    rule matches its left side again, which keeps the forms of a long product few. A `fallback`
    stability rule sees only what the others have left.
    """

    def __init__(
        self,
        function: Function,
        kind: str,
        reorders: bool,
        examples: Sequence[Example],
        one_way: bool = False,
        fallback: bool = False,
    ) -> None:
        super().__init__(function, kind, examples)
        self._reorders = reorders
        self._one_way = one_way
        self._fallback = fallback
        self._compiled: Any = None  # the engine's form of the patterns

    def _sides(self, holes: Sequence[Node]) -> tuple[list[Node], Tensor]:
        sides = self._function(*map(Tensor, holes))
        if not isinstance(sides, tuple) or len(sides) != 2:
            raise TraceError(f"the rule {self.name} must return a pair: (left side, right side)")
        lefts = sides[0] if isinstance(sides[0], list) else [sides[0]]
        return [as_tensor(left)._node for left in lefts], sides[1]

    @functools.cached_property
    def _patterns(self) -> list[Node]:
        """The left sides, on holes of some type that they accept."""
        if self._examples:
            return [example.trace(example.holes()) for example in self._examples]
        count = len(inspect.signature(self._function).parameters)
        failure: Exception | None = None
        for shape in ((), (3, 3), (3,)):
            holes = [hole(i, TensorType(shape, np.dtype(float))) for i in range(count)]
            try:
                with Scope(isolated=True):
                    lefts, right = self._sides(holes)
                    needed = set(topological_order([as_tensor(right)._node])) & set(holes)
            except (ValueError, IndexError) as error:
                failure = failure or error
                continue
            if all(left.operands and needed <= set(pattern_nodes(left)) for left in lefts):
                return lefts
        raise TraceError(
            f"the left side of the rule {self.name} must be an op on tensors that uses every "
            f"argument that the right side uses{f' ({failure})' if failure else ''}"
        )

    def _right_side(self, left: Node, pattern: int = 0) -> Node | None:
        """What replaces `left`, a match of one of the patterns, on holes."""
        known = {hole_position(node): node for node in pattern_nodes(left)}
        with Scope(isolated=True):
            if self._examples:
                count = len(self._examples[pattern].shapes)
                right = self._function(
                    Found(left, self._patterns[pattern]), *[Tensor(known[i]) for i in range(count)]
                )
            elif _same_constants(left, self._patterns[pattern]):
                count = len(inspect.signature(self._function).parameters)
                try:
                    lefts, right = self._sides(
                        [known.get(i) or hole(i, left.type) for i in range(count)]
                    )
                except (GradsmithError, ValueError, TypeError, IndexError):
                    return None  # the rule's expressions do not take these types
                if lefts[pattern] is not left:
                    return None
            else:
                return None
            if right is None or (isinstance(right, Tensor) and right.dtype != left.type.dtype):
                return None
            return self._fitted(right, left.type, "a left side")


def _same_constants(left: Node, pattern: Node) -> bool:
    """A quick test that saves tracing a rule for a match with other constants."""
    if pattern.op is constant:
        wanted, have = fill_value(pattern), fill_value(left)
        if wanted is None or have is None:
            return wanted is have
        return bool(
            abs(complex(have) - complex(wanted)) <= 1e-3 * abs(wanted) or not np.isfinite(wanted)
        )
    return all(map(_same_constants, left.operands, pattern.operands))


def vjp_rule(
    op: Op, *, discards: Discards = False, examples: Sequence[Example] = ()
) -> Callable[[Function], VjpRule]:
    """Declare the VJP of `op`. An op that is not elementwise needs `examples` to be verified on."""

    def declare(function: Function) -> VjpRule:
        op.vjp_rule = VjpRule(function, op, discards, examples)
        return op.vjp_rule

    return declare


def decomposition(
    op: Op, *, keeps_derivatives: bool = True, examples: Sequence[Example] = ()
) -> Callable[[Function], Decomposition]:
    """Declare one way to compute `op`. Lowering picks the cheapest of an op's ways."""

    def declare(function: Function) -> Decomposition:
        op.decompositions.append(Decomposition(function, op, keeps_derivatives, examples))
        return op.decompositions[-1]

    return declare


def algebra(
    *examples: Example, reorders: bool = False, one_way: bool = False
) -> Callable[[Function], Identity]:
    """Declare an identity that lowering may use in either form, whichever is cheaper."""
    return lambda function: Identity(function, "algebra", reorders, examples, one_way)


def stability(*examples: Example, fallback: bool = False) -> Callable[[Function], Identity]:
    """Declare a more accurate form, which replaces the left side before differentiation."""
    return lambda function: Identity(
        function, "stability", False, examples, one_way=True, fallback=fallback
    )


def identities(kind: str) -> list[Identity]:
    return [r for r in BUILT_IN_RULES.values() if isinstance(r, Identity) and r.kind == kind]
