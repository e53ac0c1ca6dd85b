"""Writing a plan's steps into a kernel: groups, updates, checks and branches."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from gradsmith.backends.common.module import tuple_of
from gradsmith.backends.native import ir
from gradsmith.backends.native.ir import Expr
from gradsmith.backends.native.loops.group_writer import GroupWriter
from gradsmith.backends.native.loops.kernel_builder import Scope, Value, scalar_dtype
from gradsmith.backends.native.loops.loop_writer import LoopWriter
from gradsmith.backends.native.loops.nest_writer import NestWriter, Place, Rows
from gradsmith.backends.native.planning.native_ops import LOOPS, is_array, name_of, nominal
from gradsmith.backends.native.planning.nests import Nest
from gradsmith.backends.native.planning.orders import ordered
from gradsmith.backends.native.planning.plan import Group, Plan, Step, plan_body
from gradsmith.backends.native.planning.tiles import Tiling, chunks_of_update
from gradsmith.backends.native.routines import ROUTINES
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.graph import Body
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get, results_of
from gradsmith.symbolic.ir.types import TupleType


class StepWriter:
    def __init__(self, scope: Scope, plan: Plan) -> None:
        self.scope, self.code, self.plan = scope, scope.code, plan
        self.tuples: dict[Node, Sequence[Value]] = {}

    def write(self, step: Step | Tiling) -> None:
        if not isinstance(step, Node):
            tiling = Tiling(self.plan, step) if isinstance(step, Group) else step
            # In a body, memory for a changing number of chunks would have to be made by threads.
            is_shared = not self.scope.inside or tiling.is_static
            chunks = tiling.chunks(repeats=bool(self.code.open_loops)) if is_shared else 1
            GroupWriter(self.scope, self.plan.terms, tiling, chunks).write()
            return
        name = name_of(step)
        if name != "get":
            self.code.mention(self.scope.names[step].place)
        if name == "get":
            self.scope.values[step] = self.tuples[step.operands[0]][step.attrs.item]
        elif name == "check":
            self._check(step)
        elif name == "require_shape":
            self._require_shape(step)
            if step in self.plan.stored:
                self.write(Group([self.plan.terms.statement(step)], {}))
        elif name == "region":
            self.tuples[step] = self._owned_results(step, step.attrs.body, self._arguments(step))
        elif name == "cond":
            self._cond(step)
        elif name in LOOPS:
            self.tuples[step] = LoopWriter(self.scope, self.plan, step).write(self.write_body)
        elif name in ROUTINES:  # a contraction comes here only if it is for BLAS
            self._routine(step)
        else:
            self._update(step)

    def _routine(self, node: Node) -> None:
        """Routines see memory only, so scalars pass through some."""
        scope, code = self.scope, self.code
        operands = [scope[x] for x in node.operands]
        for position, x in enumerate(node.operands):
            if not is_array(x):
                operands[position] = scope.scratch("given", x.type.dtype, 1)
                code.assign(operands[position][0], scope[x])
        is_tuple = isinstance(node.type, TupleType)
        results = (
            [get.node(node, item=i) for i in range(len(node.item_types))] if is_tuple else [node]
        )
        values = [scope.new_value(x) for x in results]
        targets = [
            value.variable if is_array(x) else scope.scratch("found", x.type.dtype, 1)
            for x, value in zip(results, values, strict=True)
        ]
        code.add(ir.Comment(node.op.name))
        ROUTINES[node.op.name](scope, node, *operands, *targets)
        for value, target in zip(values, targets, strict=True):
            if target is not value.variable:
                code.assign(value.variable, target[0])
        if is_tuple:
            self.tuples[node] = values
        else:
            scope.values[node] = values[0]

    def _update(self, node: Node) -> None:
        writes = self.plan.terms.writes(node)
        if self.scope.may_overwrite(self.plan, node, 0):
            value, writes = self.scope.value(node.operands[0]), writes[1:]
        else:
            value = self.scope.new_value(node)
        self.scope.values[node] = value
        places = {node: Place.whole(value.variable, node)}
        for statement in writes:
            self._write_alone(ordered(statement), places)

    def _write_alone(self, nest: Nest, places: dict[Node, Place]) -> None:
        code, chunks = self.code, chunks_of_update(nest, repeats=bool(self.code.open_loops))
        if chunks == 1:
            NestWriter(self.scope, nest, places).write()
            return
        axis, chunk = nest.loops[0], code.fresh("chunk")
        length = nominal(axis.extent)
        with code.on_threads(chunk, code.fresh("thread"), ir.as_expr(chunks)):
            start = code.let("start", chunk * length // chunks)
            stop = code.let("stop", (chunk + 1) * length // chunks)
            NestWriter(self.scope, nest, places, Rows(axis, length // chunks, start, stop)).write()

    def _check(self, node: Node) -> None:
        effects, holds, *values = node.operands
        shown = [self.scope[x] for x in values]
        self.code.fail_if(~self.scope[holds], *node.attrs.failure, *shown)
        self.scope.values[node] = self.scope.value(effects)

    def _require_shape(self, node: Node) -> None:
        have, want = node.operands[0].type.shape, node.type.shape
        dim = self.scope.dim
        tests = [~dim(a).equals(dim(b)) for a, b in zip(have, want, strict=True) if a != b]
        fields = tuple_of(["{}"] * node.type.ndim)
        message = f"an array of shape {fields} met one of shape {fields}"
        if tests:
            differs = functools.reduce(operator.or_, tests)
            self.code.fail_if(differs, ShapeError, message, *map(dim, have + want))

    def _arguments(self, node: Node) -> list[Value]:
        return [
            self.scope.value(x)._replace(owned=self.scope.may_overwrite(self.plan, node, position))
            for position, x in enumerate(node.operands)
        ]

    def write_body(self, body: Body, inner: Scope) -> list[Value]:
        """The body's outputs, once `inner` holds its parameters."""
        writer = StepWriter(inner, plan_body(body.outputs))
        for step in writer.plan.steps:
            if step not in writer.plan.outside:
                writer.write(step)
        return [inner.value(output) for output in body.outputs]

    def _owned_results(self, node: Node, body: Body, arguments: Sequence[Value]) -> list[Value]:
        """The outputs of a body that runs once, each array in memory of its own."""
        inner = Scope(self.code, self.scope.names.inside(node, body), inside=True)
        inner.values.update(zip(body.parameters, arguments, strict=True))
        results = self.write_body(body, inner)
        for position, (end, value) in enumerate(zip(body.outputs, results, strict=True)):
            if is_array(end) and (not value.owned or end in body.outputs[:position]):
                results[position] = inner.new_array(end)
                inner.copy(results[position].variable, value.variable, end.tensor_type)
        return results

    def _cond(self, node: Node) -> None:
        code, arguments = self.code, self._arguments(node)
        code.add(branch := ir.If(arguments[0].variable))
        names = map(self.scope.name, results_of(node))
        chosen = [
            code.fresh(f"chosen_{name}", scalar_dtype(x.type), is_pointer=is_array(x))
            for name, x in zip(names, node.attrs.if_true.outputs, strict=True)
        ]
        bases: list[frozenset[Expr]] = [frozenset()] * len(chosen)
        sides = [(branch.body, node.attrs.if_true), (branch.otherwise, node.attrs.if_false)]
        for statements, body in sides:
            with code.into(statements):
                for position, value in enumerate(self._owned_results(node, body, arguments)):
                    code.assign(chosen[position], value.variable)
                    bases[position] |= value.bases
        self.tuples[node] = [Value(x, True, of) for x, of in zip(chosen, bases, strict=True)]
