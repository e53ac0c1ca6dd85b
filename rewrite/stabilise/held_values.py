"""Following a 0 or an infinity that no source moves, to see where it would spoil a gradient.

Data has no values yet, so each array of it is *supposed* to hold a 0, and the elements that depend
on that 0 are followed through the graph on numbers. A supposition matters if such an element passes
an infinite slope and is finite there or afterwards: the value is then good, and the chain rule
meets 0 * inf. This only finds the places; `fixed_elements` mends them.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.rewrite.autodiff.activity import active_loop_parameters, active_nodes
from gradsmith.rewrite.stabilise.bounds import bounds_in
from gradsmith.rewrite.stabilise.building import CONTROL, is_real, is_real_tape, repeated_in
from gradsmith.rewrite.stabilise.probing import (
    ORDINARY,
    Point,
    forgives_overflow,
    is_steep,
    value_at,
)
from gradsmith.rewrite.stabilise.signs import may_overflow
from gradsmith.symbolic.ir.graph import Body, bodies_of, topological_order
from gradsmith.symbolic.ir.leaves import constant, fill_value, parameter, size_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ops import activations as act
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.control import LOOPS
from gradsmith.symbolic.ops.holding import pin_grad
from gradsmith.symbolic.ops.recheck_marks import derivative
from gradsmith.symbolic.ops.reductions import reduce_max, reduce_min, reduce_prod
from gradsmith.symbolic.ops.sequences import cumlogaddexp, cumprod
from gradsmith.symbolic.ops.shape import broadcast, cast

_EXTREMES = (0.0, math.inf, -math.inf)
_MOST_STATES = 16  # of one node
# An overflow is followed through so many moving values, itself included. Each one costs a mask.
_LONGEST_OVERFLOW = 3
_OVERFLOWING = (uf.exp, uf.exp2, uf.expm1, uf.cosh, uf.sinh)
_LEVELLING = (act.logsumexp, act.logsumexp_grad, act.softmax, act.log_softmax, cumlogaddexp)
_KEEPING = (cast, ew.where, reduce_max, reduce_min, reduce_prod, cumprod)
_CLAMPING = (ew.maximum, ew.minimum, uf.fmax, uf.fmin)  # what these cut off is discarded already
SCALED_QUOTIENTS = (act.over_growth, act.over_exp_sum)  # the dividend is the first operand
OVERFLOW = -1  # in place of the operand that holds a node still


class State(NamedTuple):
    """Some elements of a node have this value, if those of `cause` have their supposed one."""

    site: Site
    node: Node
    cause: Node
    value: float
    overflowed: int = 0  # if it comes of an overflow: how many moving values it has met since


class Step(NamedTuple):
    """How a state leads to another; `probe` is the (node, point, operand) whose slope it passes."""

    before: State
    probe: tuple[Node, Point, int] | None = None

    @property
    def is_steep(self) -> bool:
        if self.probe is None:
            return False
        node, point, operand = self.probe
        if node.op is ew.masked_multiply and operand == 0 == point[0]:
            # A shift leaves out the terms of weight 0, so their exponentials may overflow.
            other = node.operands[1]
            return other.op is uf.exp and other.operands[0].op is act.shifted
        return (
            operand == 1 if node.op is pin_grad else is_steep(node.op, node.attrs, point, operand)
        )


class Hold(NamedTuple):
    """An operand whose `value` keeps the result from moving with the other operand."""

    operand: int
    value: float
    result: State
    point: Point = ()


def _holds_still(node: Node, operand: int, value: float) -> bool:
    if node.op in (ew.add, ew.subtract):
        return math.isinf(value)
    is_factor = node.op in (ew.multiply, ew.divide, ew.masked_multiply)
    return value in _EXTREMES and (
        is_factor or (node.op in (uf.power, *SCALED_QUOTIENTS) and operand == 0)
    )


class Flow:
    """The steps between all states of one graph, those inside its bodies included."""

    def __init__(self) -> None:
        self.steps: dict[State, set[Step]] = defaultdict(set)  # by the state that they lead to
        self.last_steps: set[Step] = set()  # to a finite value that is followed no further
        self.holds: set[Hold] = set()

    def _behind(self, states: Iterable[State]) -> set[State]:
        found = set(states)
        waiting = list(found)
        while waiting:
            for step in self.steps.get(waiting.pop(), ()):
                if step.before not in found:
                    found.add(step.before)
                    waiting.append(step.before)
        return found

    def harmful_holds(self) -> Iterator[Hold]:
        """Those where the value may be good and the cotangent of the other operand is not."""
        reached = [*self.steps, *[hold.result for hold in self.holds]]
        finite = [state for state in reached if math.isfinite(state.value)]
        good = self._behind([*finite, *[step.before for step in self.last_steps]])
        steps = [*self.last_steps, *[step for state in good for step in self.steps.get(state, ())]]
        spoilt = self._behind(step.before for step in steps if step.is_steep)
        for hold in self.holds:
            node = hold.result.node
            if hold.result in spoilt or (
                hold.result in good
                and math.isinf(hold.result.value)
                and (not hold.point or is_steep(node.op, node.attrs, hold.point, 1 - hold.operand))
            ):
                yield hold


class Site:
    """The graph to be differentiated, or a body where one of its nodes holds it."""

    def __init__(self, flow: Flow, outputs: Sequence[Node], sources: Collection[Node]) -> None:
        self.flow, self.outputs, self.sources = flow, outputs, sources
        self.order = topological_order(outputs)
        self.active = active_nodes(self.order, sources)
        self.inner: dict[Node, dict[str, Site]] = {}
        self._repeated: Collection[Node] = ()
        self._bounds = bounds_in(self.order, self.active)
        self._states: dict[Node, dict[State, None]] = defaultdict(dict)

    def follow(self) -> None:
        for node in self.order:
            if node.op in CONTROL:
                if node in self.active:
                    self._enter(node)
            elif node.op is get and is_real_tape(node):
                self._leave(node)
            elif is_real(node) and node not in self.sources:
                if node.op is get:
                    self._leave(node)
                elif isinstance(node.op, ew.Elementwise) and node.op is not ew.where:
                    self._compute(node)
                else:
                    self._pass_on(node)
                self._suppose(node)

    def _reach(self, state: State, steps: Iterable[Step] = ()) -> bool:
        """Note a state of this site. False if its node has too many to follow."""
        known = self._states[state.node]
        if state not in known and len(known) >= _MOST_STATES:
            return False
        known[state] = None
        if state.node in self.active:
            self.flow.steps[state].update(steps)
        return True

    def _copy(self, state: State, node: Node) -> State:
        copy = state._replace(site=self, node=node)
        self._reach(copy, [Step(state)])
        return copy

    def _suppose(self, node: Node) -> None:
        """The states that begin at this node."""
        values: Iterable[float] = ()
        if node.op is constant:
            array = node.attrs.value.array
            values = [x for x in _EXTREMES if np.any(array == x)]
        elif node in self.active:
            values = [0.0] if node.op is act.relu else []
            if self._overflows(node) and node not in self._repeated:
                self._reach(state := State(self, node, node, math.inf, overflowed=1))
                self.flow.holds.add(Hold(OVERFLOW, math.inf, state))
        elif node.op is not uf.exp and not any(x.op is size_value for x in node.operands):
            is_derived = node.op.moves >= Moves.VIEW or (
                node.op is parameter and self._states[node]
            )
            has_zero = any(state.value == 0 for state in self._states[node])
            values = [] if has_zero or (is_derived and self._states[node]) else [0.0]
            values = [] if node.op is broadcast else values
            values += [math.inf, -math.inf] if node in self._bounds else []
        for value in values:
            self._reach(State(self, node, node, value))

    def _overflows(self, node: Node) -> bool:
        if node.op is uf.power:
            return node.operands[0] not in self.active
        return node.op in _OVERFLOWING and may_overflow(node.operands[0])

    def _pass_on(self, node: Node) -> None:
        """An op that moves, adds up or multiplies elements keeps their zeros and infinities."""
        op = node.op
        is_move = op.moves or op in (cast, ew.where)
        if not (is_move or op.linear_in or op in (*_KEEPING, *_LEVELLING)):
            return
        for position, operand in enumerate(node.operands[: 1 if op is derivative else None]):
            for state in self._states.get(operand, ()):
                # One exponential for many elements is a scale, which nobody lets overflow.
                if state.overflowed and (op is broadcast or not is_move):
                    continue
                if op in _LEVELLING:
                    self.flow.last_steps.add(Step(state))
                elif is_move or state.value in _EXTREMES:
                    copy = self._copy(state, node)
                    is_factor = op is contract and node.operands[1 - position] in self.active
                    if is_factor and state.value == 0:
                        self.flow.holds.add(Hold(position, 0.0, copy))

    def _choices(self, operand: Node, cause: Node) -> list[tuple[float, State | None]]:
        """The values that an operand may have where `cause` has its supposed one."""
        states = self._states.get(operand, ())
        if own := [(state.value, state) for state in states if state.cause is cause]:
            return list(own)
        if (fill := fill_value(operand)) is not None:
            return [(float(fill), None)]
        zeros = [(0.0, state) for state in states if state.value == 0]
        return [*zeros, *[(x, None) for x in ORDINARY]]

    def _compute(self, node: Node) -> None:
        if not node.op.built_in or not all(map(is_real, node.operands)):
            return
        met = [state for x in node.operands for state in self._states.get(x, ())]
        for cause in dict.fromkeys(state.cause for state in met):
            for chosen in itertools.product(*[self._choices(x, cause) for x in node.operands]):
                point, states = zip(*chosen, strict=True)
                self._compute_at(node, cause, point, states)

    def _compute_at(
        self, node: Node, cause: Node, point: Point, states: Sequence[State | None]
    ) -> None:
        op, operands = node.op, node.operands
        given = [(i, state) for i, state in enumerate(states) if state]
        overflowed = max([state.overflowed for _, state in given], default=0)
        value = 0.0 if op is pin_grad and states[1] else value_at(op, node.attrs, point)
        if math.isnan(value) or (overflowed and not forgives_overflow(op, node.attrs, point)):
            return
        if op in _CLAMPING and math.isfinite(value) and any(map(math.isinf, point)):
            return
        steps = [Step(state, (node, point, i)) for i, state in given if operands[i] in self.active]
        free = [x for x, state in zip(operands, states, strict=True) if not state]
        is_exact = all(fill_value(x) is not None for x in free)
        meets = any(
            x in self.active and not (y and y.overflowed)
            for x, y in zip(operands, states, strict=True)
        )
        overflowed = overflowed + meets if overflowed and math.isinf(value) else 0
        if overflowed > _LONGEST_OVERFLOW:
            return
        result = State(self, node, cause, value, overflowed)
        if not ((is_exact or value in _EXTREMES) and self._reach(result, steps)):
            if math.isfinite(value):
                self.flow.last_steps.update(steps)
        elif node in self.active and not self.active.isdisjoint(free):
            holds = [Hold(i, x.value, result, point) for i, x in given]
            self.flow.holds.update(x for x in holds if _holds_still(node, x.operand, x.value))

    # ---- bodies

    def _enter(self, node: Node) -> None:
        flags = tuple(x in self.active for x in node.operands)
        is_loop = node.op in LOOPS
        if is_loop:
            flags = active_loop_parameters(node.attrs.body, node.attrs.carries, flags)
        sites = self.inner.setdefault(node, {})
        for name, body in bodies_of(node).items():
            if is_new := name not in sites:
                sources = set(itertools.compress(body.parameters, flags))
                sites[name] = Site(self.flow, body.outputs, sources)
                sites[name]._repeated = repeated_in(node, sites[name].order)
            site = sites[name]
            before = site._count(body)
            for outer, inner in zip(node.operands, body.parameters, strict=True):
                for state in self._states.get(outer, ()):
                    if not (is_loop and state.overflowed):
                        site._copy(state, inner)
            while is_new or site._count(body) > before:
                is_new, before = False, site._count(body)
                site.follow()
                for i in range(1, 1 + node.attrs.carries) if is_loop else ():
                    for state in list(site._states.get(body.outputs[i], ())):
                        if state.value in _EXTREMES and not state.overflowed:
                            site._copy(state, body.parameters[i])

    def _count(self, body: Body) -> int:
        return sum(len(self._states.get(x, ())) for x in body.parameters)

    def _leave(self, result: Node) -> None:
        for site in self.inner.get(result.operands[0], {}).values():
            for state in site._states.get(site.outputs[result.attrs.item], ()):
                self._copy(state, result)
