"""The left side of a VJP rule, as an op that can be computed and shown like any other."""

from __future__ import annotations

from gradsmith.rewrite.autodiff.sweep import vjp
from gradsmith.rewrite.egraph.rule_compiler import Request, traced_vjp
from gradsmith.rewrite.loops.tape_sums import expand_tape_sums
from gradsmith.rewrite.patterns import pattern_variable
from gradsmith.rewrite.rule import decomposition
from gradsmith.symbolic.ir.graph import substitute
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.tracer.tensor import Tensor

# As the sweep's placeholder `vjp`, which no back end may ever be able to compute.
pullback = Op("pullback", vjp.infer, built_in=False)


@decomposition(pullback)
def pullback_by_vjp_rule(*operands: Tensor, of: Node, operand: int, request: Request) -> Tensor:
    right = traced_vjp(of, request)[operand]
    assert right is not None
    filling = {pattern_variable(i, x._node.type): x._node for i, x in enumerate(operands)}
    return Tensor(expand_tape_sums(substitute([right], filling))[0])
