"""VJPs of branches, loops, regions and users' custom VJPs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradsmith.rewrite.autodiff.activity import active_loop_parameters
from gradsmith.rewrite.autodiff.sweep import Pullback
from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.folding import is_known_zero
from gradsmith.rewrite.rule import Cotangents, vjp_rule
from gradsmith.rewrite.rules.examples import tried_on
from gradsmith.symbolic.ir.dims import definers_in
from gradsmith.symbolic.ir.graph import Body
from gradsmith.symbolic.ir.leaves import constant_node, new_variable
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import INT, TapeType
from gradsmith.symbolic.ops import control as ops
from gradsmith.symbolic.ops.elementwise import accumulate
from gradsmith.symbolic.ops.shape import zero_cotangent
from gradsmith.symbolic.ops.solving import conjugated
from gradsmith.symbolic.tracer import bodies as traced
from gradsmith.symbolic.tracer.tensor import Tensor

Tensors = tuple[Tensor, ...]


def _masks(request: Request) -> dict[int, bool]:
    return {i: request.masked[i] for i, given in enumerate(request.given) if given}


def _of_pullbacks(
    op: Op,
    g: Tensors,
    operands: Tensors,
    request: Request,
    bodies: Mapping[str, Body],
    **attrs: object,
) -> Cotangents:
    """The same op on the pullback of each body. A pullback computes again what it needs."""
    masks = _masks(request)
    pullbacks = {
        name: Pullback(body, request.wanted, masks, is_guarded=True)
        for name, body in bodies.items()
    }
    reached = sorted({i for pullback in pullbacks.values() for i in pullback.reached})
    for name, pullback in pullbacks.items():
        inputs = [*bodies[name].parameters, *pullback.seeds.values()]
        attrs[name] = Body.of(inputs, pullback.cotangents(reached))
    types = tuple(operands[i]._type for i in reached)
    found = dict(
        zip(reached, op(*operands, *[g[i] for i in masks], **attrs, types=types), strict=True)
    )
    return [found.get(i) for i in range(len(operands))]


def _branching(x: Tensor, y: Tensor) -> Tensor:
    return traced.branch(np.sum(x) > np.sum(y), lambda: x * y * x, lambda: x - y)


@tried_on(_branching, "i", "i")
@vjp_rule(ops.cond, discards=True)
def cond_vjp(
    g: Tensors, out: Tensors, *operands: Tensor, types: object, request: Request, **bodies: Body
) -> Cotangents:
    return _of_pullbacks(ops.cond, g, operands, request, bodies)


@tried_on(lambda x, y: traced.run_apart(lambda: x * y * x), "i", "i")
@vjp_rule(ops.region, discards=True)
def region_vjp(
    g: Tensors,
    out: Tensors,
    *operands: Tensor,
    body: Body,
    errstate: object,
    types: object,
    request: Request,
) -> Cotangents:
    return _of_pullbacks(ops.region, g, operands, request, {"body": body}, errstate=errstate)


def _loop_pullback(body: Body, carries: int, request: Request) -> Pullback:
    """Which carries get a cotangent, and which of those are masked, is a fixed point."""
    active = active_loop_parameters(body, carries, request.wanted)
    masks = _masks(request)
    while True:
        pullback = Pullback(body, active, masks, is_guarded=True)
        wider = dict(masks)
        for i in range(1, 1 + carries):
            if i in masks or i in pullback.reached:
                # A value with no cotangent from after the loop, or from an iteration, is discarded.
                wider[i] = masks.get(i, True) or pullback.reached.get(i, True)
        if wider == masks:
            return pullback
        masks = wider


def _reversed_loop(
    op: Op, g: Tensors, operands: Tensors, request: Request, attrs: dict[str, Any]
) -> Cotangents:
    """A reversed scan of the body's pullback, over a tape of every carry. Lowering trims those."""
    body, carries, tapes = attrs["body"], attrs["carries"], attrs["tapes"]
    # The cotangents of a ragged tape have shapes that are known only once the body has run.
    ragged = [body.outputs[i].type for i in _masks(request) if i > carries]
    sizes = [size for size in definers_in(tuple(ragged)) if size not in body.parameters]
    opened = Body.of([*body.parameters, *sizes], body.outputs)
    wanted = (*request.wanted, *[False for _ in sizes])
    pullback = _loop_pullback(opened, carries, request._replace(wanted=wanted))
    control, *_ = operands
    _, carried, read, invariant = ops.split_operands(range(len(operands)), carries, tapes)
    parameters = body.parameters

    taping = body.with_outputs([*body.outputs, *sizes, *[parameters[i] for i in carried]])
    tape_types = [TapeType(x.tensor_type) for x in sizes] + [
        TapeType(operands[i]._type) for i in carried
    ]
    twin = op(*operands, **attrs | {"body": taping, "types": (*attrs["types"], *tape_types)})

    flowing = [i for i in carried if i in pullback.seeds]
    summed = [i for i in invariant if i in pullback.reached]
    recorded = [i for i in read if i in pullback.reached]
    seed_tapes = [i for i in pullback.seeds if i > carries]
    sums = {i: new_variable("sum", parameters[i].type) for i in summed}
    results = [*flowing, *summed, *recorded]
    backward = Body.of(
        [
            parameters[0],
            *[pullback.seeds[i] for i in flowing],
            *sums.values(),
            *[pullback.seeds[i] for i in seed_tapes],
            *opened.parameters[len(parameters) :],
            *parameters[1:],
        ],
        [constant_node(True)]
        + [
            accumulate.node(sums[i], cotangent) if i in sums else cotangent
            for i, cotangent in zip(results, pullback.cotangents(results), strict=True)
        ],
    )
    _, *cotangents = ops.scan(
        control if op is ops.scan else twin[0],
        *[g[i] for i in flowing],
        *[zero_cotangent(operands[i]._type) for i in summed],
        *[g[i] for i in seed_tapes],
        *twin[len(body.outputs) :],
        *operands[1 + carries :],
        body=backward,
        carries=len(flowing) + len(summed),
        tapes=len(seed_tapes) + len(sizes) + carries + tapes,
        reverse=not attrs["reverse"],
        types=(INT, *[operands[i]._type for i in results]),
    )
    found = dict(zip(results, cotangents, strict=True))
    return [found.get(i) for i in range(len(operands))]


def _counting(x: Tensor, y: Tensor) -> Tensor:
    return traced.repeat(lambda i, s: ((s[1] * y + i, s[0] * s[1]), True), (x, y), iterations=3)[0]


def _halving(x: Tensor, y: Tensor) -> Tensor:
    return traced.repeat(lambda i, a: (0.5 * a * y + x, i < 2), x)


@tried_on(_counting, "i", "i")
@vjp_rule(ops.scan, discards=True)
def scan_vjp(
    g: Tensors, out: Tensors, *operands: Tensor, request: Request, **attrs: object
) -> Cotangents:
    return _reversed_loop(ops.scan, g, operands, request, attrs)


@tried_on(_halving, "i", "i")
@vjp_rule(ops.while_loop, discards=True)
def while_loop_vjp(
    g: Tensors, out: Tensors, *operands: Tensor, request: Request, **attrs: object
) -> Cotangents:
    return _reversed_loop(ops.while_loop, g, operands, request, attrs)


def _customised(x: Tensor) -> Tensor:
    a, out, g = (new_variable(name, x._type) for name in ("a", "out", "g"))
    body = Body.of([a], [(Tensor(a) * Tensor(a))._node])
    backward = Body.of([a, out, g], [(2 * Tensor(g) * conjugated(Tensor(a)))._node])
    return ops.custom_vjp(x, body=body, backward=backward, types=(x._type,))[0]


@tried_on(_customised, "i")
@vjp_rule(ops.custom_vjp)
def custom_vjp_vjp(
    g: Tensors, out: Tensors, *operands: Tensor, body: Body, backward: Body, types: object
) -> Cotangents:
    """A user's backward follows the public convention for complex cotangents."""
    found = backward.inline([x._node for x in (*operands, *out, *map(conjugated, g))])
    declined = [is_known_zero(node) for node in backward.outputs]
    return [None if no else conjugated(Tensor(x)) for x, no in zip(found, declined, strict=True)]
