"""Declaring rules. The engine and the verifier both work from these declarations.

A rule is a name, the patterns that egglog matches, guards, and a Python function on tensors that
gives the right side. The engine traces that function on pattern variables, once for each
combination of types and attributes. A VJP's or a decomposition's pattern is just its op.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.rewrite.patterns import (
    Match,
    Pattern,
    op_signature,
    pattern_nodes,
    pattern_variable,
    variable_position,
)
from gradsmith.symbolic.errors import GradsmithError, ShapeError, TraceError
from gradsmith.symbolic.ir.graph import substitute, topological_order
from gradsmith.symbolic.ir.leaves import constant, fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.tuples import pack
from gradsmith.symbolic.ir.types import FLOAT, Function, Type
from gradsmith.symbolic.ops.shape import broadcast_to, cast_to
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor

Discards = bool | Callable[[Node], bool]
Guard = Callable[[Match], bool]
# What the functions of rules return.
Maybe = Tensor | None
Pair = tuple[Tensor, Tensor]
Cotangents = Sequence[Tensor | None]
Sides = tuple[Tensor | list[Tensor], Tensor]

BUILT_IN_RULES: dict[str, Rule] = {}
_HOMES = ("gradsmith.rewrite.", "gradsmith.solvers.")


class Declined(ValueError):
    """An equation's function gave None: it does not hold for these arguments."""


class Rule:
    """A named rewrite. `kind` is "vjp", "decomposition", "algebra" or "stability"."""

    def __init__(self, function: Function, kind: str, name: str | None = None) -> None:
        self.name: str = name or function.__name__
        self.kind = kind
        self._function = function
        self._built_in = (function.__module__ or "").startswith(_HOMES)
        if self._built_in and BUILT_IN_RULES.setdefault(self.name, self) is not self:
            raise ValueError(f"two built-in rules are named {self.name!r}")

    def __repr__(self) -> str:
        return f"<{self.kind} rule {self.name}>"

    def _parameters(self, skip: int = 0) -> list[str]:
        """The names of the function's positional parameters, after the first few."""
        parameters = inspect.signature(self._function).parameters.values()
        return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][skip:]

    def _fitted(self, value: Operand, kind: Type, what: str) -> Node:
        """A result of the rule's function, with the type that it must have."""
        if isinstance(value, Tensor) and value._type == kind:
            return value._node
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

    def __init__(
        self, function: Function, op: Op, discards: Discards = False, name: str | None = None
    ) -> None:
        super().__init__(function, "vjp", name)  # stored pickles pass () for no name
        self._op = op
        self._discards = discards if callable(discards) else lambda _: discards
        self._takes_request = "request" in inspect.signature(function).parameters and op.built_in

    def _run(self, *args: object, **kwargs: object) -> Any:
        return self._function(*args, **kwargs)

    def _apply(self, /, *operands: object) -> Any:
        """What a traced call of the thing that it differentiates gives."""
        return self._op(*operands)

    def _as_written(self) -> VjpRule:
        """The rule without what limits its order, for display."""
        return self

    def _operand_names(self) -> list[str]:
        return self._parameters(skip=2)

    def _governs(self, op: Op) -> bool:
        return op is self._op


class Decomposition(Rule):
    """`function(*operands, **attrs)`: the op's result, from other ops.

    One that does not keep the op's derivatives, at kinks too, is used only in lowering. The
    function of any but an op's first decomposition may return None where it does not apply.
    """

    def __init__(self, function: Function, op: Op, keeps_derivatives: bool) -> None:
        super().__init__(function, "decomposition")
        self._op = op
        self._keeps_derivatives = keeps_derivatives

    def _right_side(self, signature: Node) -> Node | None:
        with Scope(isolated=True):
            result = self._function(*map(Tensor, signature.operands), **dict(signature.attrs))
            if isinstance(result, tuple | list):
                pairs = zip(result, signature.item_types, strict=True)
                return pack.node(*[self._fitted(x, kind, "a result") for x, kind in pairs])
            return None if result is None else self._fitted(result, signature.type, "a result")

    def expand(self, node: Node) -> Node:
        """`node` decomposed, without the engine."""
        left = op_signature(node)
        right = self._right_side(left)
        assert right is not None
        return substitute([right], dict(zip(left.operands, node.operands, strict=True)))[0]


class Identity(Rule):
    """An algebra or stability rule. Its `function(match, *variables)` gives the right side.

    It applies where one of the patterns matches, every guard in `when` holds, and the function does
    not return None. `reorders` marks a rule that regroups floating-point arithmetic. After a
    `one_way` rule, no rule matches its left side again, which keeps the forms of a long product
    few.
    """

    def __init__(
        self,
        function: Function,
        kind: str,
        patterns: Sequence[str] = (),
        *,
        when: Sequence[Guard] = (),
        reorders: bool = False,
        one_way: bool = False,
    ) -> None:
        super().__init__(function, kind)
        self._texts = patterns
        self._guards = when
        self._reorders = reorders
        self._one_way = one_way

    @functools.cached_property
    def _patterns(self) -> list[Pattern]:
        names = self._parameters(skip=1)
        return [Pattern.parse(text, names) for text in self._texts]

    def _match(self, left: Node, number: int) -> Match | None:
        return self._patterns[number].match(left)

    def _replacement(self, match: Match, number: int) -> Maybe:
        return self._function(match, *map(Tensor, match.variables))

    def _right_side(self, left: Node, number: int) -> Node | None:
        """What replaces `left`, an instance of the pattern of this number."""
        match = self._match(left, number)
        if match is None or not all(guard(match) for guard in self._guards):
            return None
        with Scope(isolated=True):
            right = self._replacement(match, number)
            if right is None or (isinstance(right, Tensor) and right.dtype != left.type.dtype):
                return None
            return self._fitted(right, left.type, "a left side")


class Form(NamedTuple):
    """A left side of an equation, as it was traced on some arguments."""

    left: Node
    place: int  # among the left sides that the function returns
    arguments: list[Node]


class Equation(Identity):
    """An identity whose `function(*variables)` returns both sides, as a user's rule does.

    The left side, or each of a list of them, is the pattern. It must stand exactly, with the same
    constants and attributes.
    """

    @functools.cached_property
    def _arity(self) -> int:
        return len(inspect.signature(self._function).parameters)

    def _arguments(self, variables: Sequence[Node]) -> list[object]:
        return list(map(Tensor, variables))

    def _sides(self, variables: Sequence[Node]) -> tuple[list[Node], Maybe]:
        sides = self._function(*self._arguments(variables))
        if sides is None:
            raise Declined
        if not isinstance(sides, tuple) or len(sides) != 2:
            raise TraceError(f"the rule {self.name} must return a pair: (left side, right side)")
        lefts = sides[0] if isinstance(sides[0], list) else [sides[0]]
        return [as_tensor(left)._node for left in lefts], sides[1]

    def _probes(self) -> Iterator[list[Node]]:
        """Arguments on which to learn the left side, the best first."""
        for shape in ((), (3, 3), (3,)):
            yield [pattern_variable(i, FLOAT.with_shape(shape)) for i in range(self._arity)]

    def _is_pattern(self, left: Node, right: Node, variables: Sequence[Node]) -> bool:
        needed = set(topological_order([right])) & {x for x in variables if not x.is_constant}
        return bool(left.operands) and needed <= set(pattern_nodes(left))

    def _forms_on(self, probes: Iterable[list[Node]]) -> Iterator[list[Form]]:
        """The left sides on each of these arguments that the function accepts, which some must."""
        failure: Exception | None = None
        is_accepted = False
        for variables in probes:
            try:
                with Scope(isolated=True):
                    lefts, given = self._sides(variables)
                    right = as_tensor(0 if given is None else given)._node
            except (ValueError, IndexError) as error:
                failure = failure or error
                continue
            if all(self._is_pattern(left, right, variables) for left in lefts):
                is_accepted = True
                yield [Form(left, place, variables) for place, left in enumerate(lefts)]
        if is_accepted:
            return
        if isinstance(failure, Declined):
            raise TraceError(
                f"the rule {self.name} gave None for all that it was tried on, so its left side is "
                "unknown; give its condition as when="
            )
        raise TraceError(
            f"the left side of the rule {self.name} must be an op on tensors that uses every "
            f"argument that the right side uses{f' ({failure})' if failure else ''}"
        )

    @functools.cached_property
    def _forms(self) -> list[Form]:
        return next(self._forms_on(self._probes()))

    @functools.cached_property
    def _left_sides(self) -> list[Node]:
        return [form.left for form in self._forms]

    @functools.cached_property
    def _patterns(self) -> list[Pattern]:
        return list(map(Pattern.of, self._left_sides))

    def _match(self, left: Node, number: int) -> Match | None:
        if not _same_constants(left, self._left_sides[number]):
            return None
        return Match(pattern_nodes(left), self._variables_in(left))

    def _variables_in(self, left: Node) -> list[Node]:
        used = {variable_position(node): node for node in pattern_nodes(left)}
        return [used.get(i) or pattern_variable(i, left.type) for i in range(self._arity)]

    def _replacement(self, match: Match, number: int) -> Maybe:
        try:
            lefts, right = self._sides(match.variables)
        except (GradsmithError, ValueError, TypeError, IndexError):
            return None  # the rule's expressions do not take these types
        return right if lefts[number] is match.root else None


def _same_constants(left: Node, written: Node) -> bool:
    """A quick test that saves tracing an equation for a match with other constants."""
    if written.op is not constant:
        return all(map(_same_constants, left.operands, written.operands))
    wanted, have = fill_value(written), fill_value(left)
    if wanted is None or have is None:
        return wanted is have
    is_near = abs(complex(have) - complex(wanted)) <= 1e-3 * abs(complex(wanted))
    return is_near or not np.isfinite(wanted)


def on_reals(match: Match) -> bool:
    """A guard: the result is a real float, and no variable is complex."""
    is_complex = any(x.type.dtype.kind == "c" for x in match.variables)
    return match.root.type.dtype.kind == "f" and not is_complex


def vjp_rule(*ops: Op, discards: Discards = False) -> Callable[[Function], VjpRule]:
    """Declare the VJP of an op, or of several alike. Each rule is named after its op."""

    def declare(function: Function) -> VjpRule:
        for op in ops:
            op.vjp_rule = rule = VjpRule(function, op, discards, f"{op.name}_vjp")
        return rule

    return declare


def decomposition(op: Op, *, keeps_derivatives: bool = True) -> Callable[[Function], Decomposition]:
    """Declare one way to compute `op`. Lowering picks the cheapest of an op's ways."""

    def declare(function: Function) -> Decomposition:
        op.decompositions.append(rule := Decomposition(function, op, keeps_derivatives))
        return rule

    return declare


def algebra(
    *patterns: str, when: Sequence[Guard] = (), reorders: bool = False, one_way: bool = False
) -> Callable[[Function], Identity]:
    """Declare an identity, an `Equation` if it has no patterns. Lowering takes the cheaper side."""
    form = Identity if patterns else Equation
    return lambda f: form(f, "algebra", patterns, when=when, reorders=reorders, one_way=one_way)


def stability(*patterns: str, when: Sequence[Guard] = ()) -> Callable[[Function], Identity]:
    """Declare a more accurate form, which replaces the left side before differentiation."""
    form = Identity if patterns else Equation
    return lambda f: form(f, "stability", patterns, when=when, one_way=True)


def identities(kind: str) -> list[Identity]:
    return [r for r in BUILT_IN_RULES.values() if isinstance(r, Identity) and r.kind == kind]
