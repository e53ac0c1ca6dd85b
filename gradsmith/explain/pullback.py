"""The left side of a VJP rule, as an op that can be computed and shown like any other."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.rewrite.egraph.rule_compiler import Request, traced_vjp
from gradsmith.rewrite.loops.tape_sums import expand_tape_sums
from gradsmith.rewrite.patterns import op_signature, pattern_variable
from gradsmith.rewrite.rule import decomposition
from gradsmith.symbolic.ir.graph import substitute
from gradsmith.symbolic.ir.node import Attrs, Node, make_node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.tracer.tensor import Tensor

# Takes (*operands, result, *cotangents), as the sweep's placeholder does, which must stay without a
# way to compute it. It holds the op and its attributes apart, so that sizes in those can move.
pullback = Op("pullback", lambda *types, operand, **_: types[operand], built_in=False)


def as_pullback(term: Node) -> Node:
    """The sweep's placeholder, as that."""
    of, position, request = term.attrs.of, term.attrs.operand, term.attrs.request
    return pullback.node(
        *term.operands, of=of.op, its=tuple(of.attrs), operand=position, request=request
    )


def differentiated(operands: Sequence[Node], of: Op, its: Attrs, request: Request) -> Node:
    """The signature of the node that a pullback goes through."""
    count = len(request.wanted)
    return op_signature(make_node(of, tuple(operands[:count]), Attrs(its), operands[count].type))


@decomposition(pullback)
def pullback_by_vjp_rule(
    *operands: Tensor, of: Op, its: Attrs, operand: int, request: Request
) -> Tensor:
    nodes = [x._node for x in operands]
    right = traced_vjp(differentiated(nodes, of, its, request), request)[operand]
    assert right is not None
    filling = {pattern_variable(i, node.type): node for i, node in enumerate(nodes)}
    return Tensor(expand_tape_sums(substitute([right], filling))[0])
