"""An interpreter that computes in floats, and again in wide numbers where floats will not do.

Those places are the ties of comparisons, results that are not finite although their operands are,
and whatever is computed from a wide element that came out very large or very small. Each of them
asks for the elements behind it, and no others are ever made wide.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.rewrite.wide.arrays import Step, array_form, merged, moved, only_moves
from gradsmith.rewrite.wide.matrices import (
    clusters,
    has_matrix_form,
    matrix_planners,
    spectrum_item,
)
from gradsmith.rewrite.wide.numbers import Numbers, Wide, WideFunction
from gradsmith.rewrite.wide.suspects import is_off_by_rounding, suspect_elements
from gradsmith.rewrite.wide.values import (
    Budget,
    NoWideForm,
    Places,
    Plan,
    Planner,
    Value,
    wide_elements,
)
from gradsmith.symbolic.ir.dims import map_expressions
from gradsmith.symbolic.ir.graph import Body, bodies_of, topological_order
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get, pack, results_of
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.control import LOOPS, cond, custom_vjp, region, scan
from gradsmith.symbolic.ops.elementwise import Elementwise, where
from gradsmith.symbolic.ops.factorising import basis
from gradsmith.symbolic.ops.library_kernels import eigenvectors
from gradsmith.symbolic.ops.recheck_marks import derivative, rounding_level
from gradsmith.symbolic.ops.shape import cast, stop_gradient

Frame = dict[Node, Any]  # a `Value` for each array, and a list for a tape or several results
_CONVENTIONS = (basis, eigenvectors)  # these fix a frame or signs, and any will do
STEP = 10  # what running one op on floats counts in the budget
ELEMENTS = 200  # and it counts 1 more for each so many of its elements


class Machine:
    """Runs graphs. Without `numbers` it stays in floats, and only notes that they did not do.

    `singular` is the first node where they did not. `extreme` is the binary exponent beyond which
    a wide result is hot. `off_by_rounding` says that floats met a zero or a tie which exact
    arithmetic misses.
    """

    def __init__(
        self, budget: Budget, sizes: Mapping[Any, int], numbers: Numbers | None = None
    ) -> None:
        self.budget, self.sizes, self.numbers = budget, sizes, numbers
        self.singular: Node | None = None
        self.extreme = 45
        self.off_by_rounding = False
        self.is_lazy = False  # if set, only tests are wide, and what `wide` asks for
        self.jitter: Callable[[np.dtype], Wide] | None = None  # see `Step`
        self.near_zero: Wide = None  # stands for an exact zero at a pole, if set
        self._orders: dict[Sequence[Node], list[Node]] = {}
        self._expansions: dict[Node, Node] = {}

    def run(self, outputs: Sequence[Node], frame: Frame) -> list[Any]:
        """The values of `outputs`. `frame` holds those that are given, and gets all the others."""
        self._evaluate(self.order(outputs, frame), frame)
        return [frame[node] for node in outputs]

    def order(self, outputs: Sequence[Node], frame: Frame) -> list[Node]:
        return topological_order(outputs, stop=frame)

    def wide(self, value: Value, places: Places) -> list[Wide]:
        assert self.numbers is not None
        return wide_elements(value, places, self.numbers, self.budget)

    def refine(self, value: Value, chosen: np.ndarray) -> None:
        """Replace the chosen floats by their wide values, rounded."""
        places = np.flatnonzero(chosen)
        if not places.size:
            return
        self.singular = self.singular or value.node
        if self.numbers is None:
            return
        self.budget.spend(len(places), value.node)
        found, mag = self.wide(value, places), self.numbers.mp.mag
        plain, value.floats = value.floats, np.array(value.floats, order="C")
        value.floats.flat[places] = list(map(self.numbers.rounded, found))
        value.is_overruled |= value.dtype == bool and not np.array_equal(plain, value.floats)
        is_hot = [self.extreme < abs(mag(x)) < math.inf for x in found]
        if any(is_hot):
            value.hot = np.zeros(value.floats.shape, bool)
            value.hot.flat[places] = is_hot

    def _evaluate(self, order: Iterable[Node], frame: Frame) -> None:
        for node in order:
            if node not in frame:
                frame[node] = self.value_of(node, frame)

    def _call(self, node: Node, body: Body, *arguments: object) -> list[Any]:
        frame = {p: _as_value(p, x) for p, x in zip(body.parameters, arguments, strict=True)}
        if body.outputs not in self._orders:
            self._orders[body.outputs] = self.order(body.outputs, frame)
        self.budget.spend(STEP, node)
        self._evaluate(self._orders[body.outputs], frame)
        return [frame[x] for x in body.outputs]

    def _attrs(self, node: Node, frame: Frame) -> dict[str, Any]:
        def length(dim: Any) -> Any:
            known = {s: int(frame[s.definer]) for s in dim.free_symbols if hasattr(s, "definer")}
            return dim.xreplace({**self.sizes, **known})

        return dict(map_expressions(length, node.attrs)) if node.attrs else {}

    def value_of(self, node: Node, frame: Frame) -> Any:
        op = node.op
        if op is derivative:
            return frame[node.operands[0]]
        operands = [frame[x] for x in node.operands]
        if op is get or op is pack:
            return operands[0][node.attrs.item] if op is get else operands
        if op is region or op is custom_vjp:
            return self._call(node, node.attrs.body, *operands)
        if op is cond or op in LOOPS:
            if op is scan:
                self.budget.spend(STEP * max(int(operands[0]), 0), node)
            calls = {k: functools.partial(self._call, node, x) for k, x in bodies_of(node).items()}
            found = op.function(*operands, **dict(node.attrs) | calls)  # type: ignore[misc]
            return [_as_value(node, x) for x in found]
        has_formula = isinstance(op, Elementwise) and op.formula is not None
        if op.decompositions and not (has_formula or has_matrix_form(node) or array_form(node)):
            if node not in self._expansions:
                self._expansions[node] = op.decompositions[0].expand(node)
            return self.run([self._expansions[node]], frame)[0]
        is_overruled = any(x.is_overruled for x in operands)
        if is_overruled and bodies_of(node):
            # A solver would take the branch for beside the point, on floats that are still at it.
            raise NoWideForm(node)
        attrs = self._attrs(node, frame)
        floats = self._floats(node, operands, attrs, frame)
        is_single = isinstance(node.type, TensorType)
        arrays = [np.asarray(x) for x in ([floats] if is_single else floats)]
        self.budget.spend(
            STEP + max(x.size for x in (*arrays, *_floats(operands))) / ELEMENTS, node
        )
        moves = any(x.moves for x in operands)
        results = [Value(node, x, moves=moves) for x in arrays]
        for value in results:
            value.is_overruled = is_overruled and value.dtype.kind in "biu"
        if node.op is stop_gradient or all(x.is_stopped for x in operands if x.moves):
            for value in results:
                value.is_stopped = True
        if operands and any(x.dtype.kind in "fc" for x in (*operands, *results)):
            mp = self.numbers and self.numbers.mp
            step = Step(node, operands, attrs, arrays[0].shape, mp, self.budget, self.jitter)
            self._widen(step, results)
        return results[0] if is_single else results

    def _floats(
        self, node: Node, operands: list[Value], attrs: dict[str, Any], frame: Frame
    ) -> Any:
        kernel = node.op.function
        if kernel is None or bodies_of(node):
            given = {x: frame[x].floats[()] for x in node.inputs}
            pay = lambda *_: self.budget.spend(STEP, node)  # a solver calls its bodies many times
            found = evaluate(results_of(node), given, self.sizes, watch=pay)
            return found[0] if isinstance(node.type, TensorType) else found
        found = kernel(*[x.floats[()] for x in operands], **attrs)
        return np.asarray(found, node.type.dtype) if isinstance(node.type, TensorType) else found

    def _widen(self, step: Step, results: list[Value]) -> None:
        """Give the results their wide forms, and use those where floats will not do."""
        node, operands, result = step.node, step.operands, results[0]
        is_hot = any(x.hot is not None for x in operands)
        if node.op is rounding_level and self.numbers:
            return self._shrink(result, operands[0])
        if only_moves(node) or node.op is where:
            if result.dtype.kind in "fc":
                form = _where if node.op is where else array_form(node)
                assert form is not None
                result.planner = functools.partial(form, step)
                result.hot = moved(step, _hot_mask) if is_hot else None
            return None
        if node.op is cast or (isinstance(node.op, Elementwise) and node.op.formula is not None):
            if result.dtype.kind in "fcb":
                result.planner = functools.partial(self._elementwise, step, result.floats)
                if not self.is_lazy:
                    self.refine(result, suspect_elements(node, operands, result.floats))
                elif result.dtype == bool:
                    self.refine(result, np.ones(step.shape, bool))
            return None
        if has_matrix_form(node):
            planners = matrix_planners(step, [x.floats for x in results])
        elif (form := array_form(node)) and result.dtype.kind in "fc":
            planners = [functools.partial(form, step)]
        else:
            return _without_form(node, results, is_hot)
        for value, planner in zip(results, planners, strict=True):
            value.planner = planner
        if not self.is_lazy:
            self._refine_arrays(step, results, is_hot)
        return None

    def _refine_arrays(self, step: Step, results: list[Value], is_hot: bool) -> None:
        node, operands = step.node, step.operands
        if has_matrix_form(node):
            batch, item = operands[0].floats.shape[:-2], spectrum_item(node)
            chosen = np.zeros(batch, bool)
            for x in operands:
                chosen |= _hot_mask(x).reshape(*batch, -1).any(-1) if x.floats.size else False
            if item is not None and operands[0].moves:
                chosen |= clusters(results[item].floats).any(-1)
            masks = [
                np.broadcast_to(chosen.reshape(batch + (1,) * (x.ndim - len(batch))), x.shape)
                for x in _floats(results)
            ]
            if item is not None and chosen.any():
                self.extreme = -1  # a gap can have any size, so all that follows is hot
            for value, mask in zip(results, masks, strict=True):
                self.refine(value, mask)
        elif is_hot:
            self.refine(results[0], _reached(step))

    def _shrink(self, result: Value, threshold: Value) -> None:
        assert self.numbers is not None
        scale = self.numbers.mp.ldexp(1, -self.numbers.mp.prec // 2)
        result.floats = np.zeros_like(result.floats)
        result.planner = lambda at: Plan([(threshold, at)], lambda xs: [x * scale for x in xs])

    def _elementwise(self, step: Step, floats: np.ndarray, places: Places) -> Plan:
        node, numbers = step.node, self.numbers
        assert numbers is not None
        function, work = (_cast(node, step.mp), 1) if node.op is cast else numbers.form_of(node)
        plain = floats.flat[places]

        def compute(*parts: list[Wide]) -> list[Wide]:
            with numbers.paying(lambda amount: self.budget.spend(amount, node)):
                found = list(map(function, *parts))
                for i in np.flatnonzero(~np.isfinite(plain)).tolist() if self.near_zero else ():
                    given = [part[i] for part in parts]
                    is_indeterminate = len(given) > 1 and not any(given)
                    if not (step.mp.isfinite(found[i]) or is_indeterminate):
                        found[i] = function(*[x or self.near_zero for x in given])
            if self.near_zero and not self.off_by_rounding:
                self.off_by_rounding = is_off_by_rounding(step, places, plain, parts, found)
            return found

        return Plan([(x, places) for x in step.operands], compute, work * len(places))


def _as_value(node: Node, x: object) -> Any:
    return x if isinstance(x, Value | list) else Value(node, x)


def _floats(values: Iterable[Value]) -> list[np.ndarray]:
    return [x.floats for x in values]


def _hot_mask(x: Value) -> np.ndarray:
    return np.zeros(x.floats.shape, bool) if x.hot is None else x.hot


def _cast(node: Node, mp: Any) -> WideFunction:
    return {"b": bool, "f": lambda x: mp.convert(x).real}.get(node.type.dtype.kind, mp.convert)


def _where(step: Step, places: Places) -> Plan:
    condition, x, y = step.operands
    holds = condition.at(places)
    needs = [(x, places[holds]), (y, places[~holds])]
    return Plan(needs, functools.partial(merged, None, [holds, ~holds]))


def _reached(step: Step) -> np.ndarray:
    """The elements of a result that a hot element goes into, found by sending NaNs after them."""
    attrs = step.attrs | ({"masks": (False, False)} if "masks" in step.attrs else {})
    probes = [
        np.where(_hot_mask(x), np.nan, 1).astype(x.dtype) if x.dtype.kind in "fc" else x.floats
        for x in step.operands
    ]
    if step.node.op.name == "order_statistic":  # which would sort the NaNs last
        return np.broadcast_to(np.isnan(probes[0]).any(-1, keepdims=True), step.shape)
    return np.isnan(step.node.op.function(*probes, **attrs))  # type: ignore[misc]


def _without_form(node: Node, results: Sequence[Value], is_hot: bool) -> None:
    """The floats serve as long as nothing asks for more. What does not move is data, and exact."""

    def refuse(_: Places) -> Plan:
        raise NoWideForm(node)

    planner: Planner = refuse
    for value in results:
        if value.dtype.kind in "fc" and node.op not in _CONVENTIONS:
            if is_hot:
                raise NoWideForm(node)
            value.planner = planner if value.moves else None
