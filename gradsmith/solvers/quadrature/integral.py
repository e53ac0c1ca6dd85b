"""The op that stands for a definite integral, and Leibniz's rule.

The derivative for a parameter is an integral of its own, which chooses its own nodes and also
looks wherever the value did. It is this op again, so every order follows from the first.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.rewrite.autodiff.sweep import Pullback
from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.rule import Cotangents, decomposition, vjp_rule
from gradsmith.rewrite.rules.examples import Example, tried_on_each
from gradsmith.solvers.body_derivatives import applied
from gradsmith.solvers.callbacks import Callback, call_solver
from gradsmith.solvers.doubts import doubted, located
from gradsmith.solvers.quadrature.kernels import integral_of_derivative
from gradsmith.solvers.quadrature.switches import piece_label
from gradsmith.solvers.real_vectors import as_pairs, flattened, from_pairs, real_size, unflattened
from gradsmith.symbolic.ir.graph import Body, substitute
from gradsmith.symbolic.ir.leaves import constant_node, node_of
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import FLOAT, INT, Array, Function, TensorType
from gradsmith.symbolic.ops.callbacks import Path
from gradsmith.symbolic.ops.shape import broadcast_to, reshape_to, stop_gradient
from gradsmith.symbolic.ops.solving import like_first
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor

_MESSAGES = (
    (
        "the integral of the derivative did not reach its tolerance, and may not exist; raise "
        "`limit`, or change variables so that no singularity moves with a parameter"
    ),
    (
        "the integrand jumps at a place that moves with a parameter, which the derivative misses "
        "(a kink does from the second order on); split the integral there, so that it is a limit"
    ),
    (
        "the integrand has a peak or window so narrow that the quadrature of its value can miss "
        "it, though the derivative has found it; name its place in `points`, or split the integral"
    ),
)
_WEIGHTS = {
    "sin": lambda x, w: np.sin(w * x),
    "cos": lambda x, w: np.cos(w * x),
    "cauchy": lambda x, w: 1 / (x - w),
}


class Scheme(NamedTuple):
    """The operands that say how to integrate."""

    low: Tensor
    high: Tensor
    wvar: Tensor  # of the weight, as `quad` takes it
    settings: Tensor  # epsabs, epsrel and limit
    points: Tensor


def _reference(
    value: Array, low: Array, high: Array, *rest: Array, integrand: Function, **_: object
) -> Array:
    import scipy.integrate

    return scipy.integrate.fixed_quad(
        lambda xs: np.stack([integrand(*rest[3:], x)[0] for x in xs], -1), low, high, n=12
    )[0]


# Takes (value, *Scheme, *closed) and gives the value, which is the integral of the real
# `integrand(*closed, x)`, times the `weight` that `quad` has by that name. In a derivative, the
# body has a second output: the *guide*, a scalar with the features of the first integrand of all.
integral = Op("integral", like_first, reference=_reference)


def integral_of(
    value: Tensor, integrand: Callback, scheme: Scheme, weight: str | None = None
) -> Tensor:
    """`value`, with the derivatives of the integral that it is."""
    if value.dtype.kind == "c":
        pairs = Callback.traced(lambda x: as_pairs(integrand(x)), FLOAT)
        return from_pairs(integral_of(as_pairs(value), pairs, scheme, weight))
    return integral(
        stop_gradient(value),
        *scheme[:3],
        *map(stop_gradient, scheme[3:]),
        *map(Tensor, integrand.closed),
        integrand=integrand.body(),
        weight=weight,
        messages=located(*_MESSAGES),
    )


def _blend(heights: Tensor) -> Tensor:
    """One number for all the components. Unequal weights keep them from cancelling."""
    if not heights.ndim:
        return heights
    return np.sum(heights.ravel() * (2 + np.cos(np.cumsum(np.ones_like(heights)))))


class _Derivative(NamedTuple):
    """Integrates what a rule makes of an integrand's parameters, for which `operands` stand."""

    integrand: Body
    operands: Mapping[Node, Tensor]
    scheme: Scheme
    messages: tuple[str, ...]

    def integrated(
        self, result: Node, kind: TensorType, weight: str | None, moving: Sequence[Node] = ()
    ) -> tuple[Tensor, Tensor]:
        """The integral, and the doubt about it. The parameters in `moving` may move a jump."""
        x, closed, scheme = self.integrand.parameters[-1], list(self.operands), self.scheme

        def callback(node: Node | None) -> Callback | None:
            return None if node is None else Callback([x], [node], closed)

        height, *inherited = self.integrand.outputs
        guide = inherited[0] if inherited else _blend(Tensor(height))._node
        label = callback(piece_label([height, result], [x]))
        mover = callback(piece_label([height], [x], moving))
        arguments = (
            callback(result),
            callback(guide),
            kind.size if type(kind.size) is int else Tensor(node_of(kind.size)),
            (scheme.low, scheme.high),
            scheme.settings,
            scheme.points,
            weight and (weight, scheme.wvar),
            label,
            mover and (mover, callback(height)),
        )
        fields: dict[Path, TensorType] = {(0,): kind.with_shape([kind.size]), (1,): INT}
        found = call_solver(integral_of_derivative, arguments, {}, fields, self.operands)
        attrs = {"weight": weight, "messages": self.messages}
        body = Body.of([*closed, x], [result, guide])
        operands = (
            stop_gradient(reshape_to(found[0,], kind.shape)),
            *scheme,
            *self.operands.values(),
        )
        return integral(*operands, integrand=body, **attrs), found[1,]

    def doubting(self, g: Tensor, doubt: Tensor) -> Tensor:
        return doubted(g, broadcast_to(doubt, g._type.shape), messages=self.messages)


def _for_parameters(
    g: Tensor, derivative: _Derivative, weight: str | None, request: Request
) -> dict[int, Tensor]:
    body, operands = derivative.integrand, derivative.operands
    wanted = [*request.wanted[1 + len(Scheme._fields) :], False]
    pullback = Pullback(body, wanted, {0: request.masked[0] and g.ndim > 0})
    # Even one that no gradient reaches may move a jump.
    chosen, seed = [i for i, flag in enumerate(wanted) if flag], pullback.seeds[0]
    if not chosen:
        return {}
    cotangents = pullback.cotangents(chosen)
    if g.ndim:
        scales = np.stack([np.max(np.abs(stop_gradient(g)), initial=0), 1.0, 1.0])
        scheme = derivative.scheme._replace(settings=derivative.scheme.settings * scales)
        derivative = derivative._replace(operands={**operands, seed: g}, scheme=scheme)
    else:  # one integral then serves every cotangent
        cotangents = substitute(cotangents, {seed: constant_node(1.0)})
    moving = [body.parameters[i] for i in chosen]
    kinds = [operands[parameter]._type for parameter in moving]
    vector = FLOAT.with_shape([real_size(kinds)])
    total, doubt = derivative.integrated(
        flattened([*map(Tensor, cotangents)])._node, vector, weight, moving
    )
    total = derivative.doubting(as_tensor(1.0) if g.ndim else g, doubt) * total
    return dict(zip(chosen, unflattened(total, kinds), strict=True))


def _for_frequency(g: Tensor, derivative: _Derivative, weight: str | None) -> Tensor:
    assert weight in ("sin", "cos")
    body, other = derivative.integrand, "cos" if weight == "sin" else "sin"
    moment = Tensor(body.parameters[-1]) * Tensor(body.outputs[0])
    total, doubt = derivative.integrated(moment._node, g._type, other)
    return np.sum(derivative.doubting(g, doubt) * (total if weight == "sin" else -total))


def _at_limit(
    g: Tensor, derivative: _Derivative, weight: str | None, limit: Tensor, other: Tensor
) -> Tensor:
    """The integrand just inside a limit, since it may switch exactly there; 0 at infinity."""
    is_finite, held = np.isfinite(limit), stop_gradient(limit)
    start = np.where(is_finite, held, np.where(np.isfinite(other), stop_gradient(other), 0))
    inwards = np.where(is_finite, np.sign(stop_gradient(other) - start), np.sign(held))
    nudge = inwards * np.where(is_finite, 2e-16 * np.abs(start) + 1e-100, 1)
    x = np.where(is_finite, limit, start) + stop_gradient(nudge)
    body = derivative.integrand.with_outputs(derivative.integrand.outputs[:1])
    (height,) = applied(body, [*derivative.operands.values(), x], [g._type])
    height = height * _WEIGHTS[weight](x, derivative.scheme.wvar) if weight else height
    return np.sum(g * np.where(is_finite, height, 0))


def _example(low: Tensor, high: Tensor, p: Tensor) -> Tensor:
    low, high = np.tanh(low), np.tanh(high)
    f = Callback.traced(lambda x: np.sin(np.tanh(p[0]) * x + p[1]), FLOAT)
    (value,) = call_solver("scipy.integrate.quad", (f, low, high), {}, {(0,): FLOAT}).values()
    settings = as_tensor(np.array([1e-12, 1e-12, 50]))
    return integral_of(
        value, f, Scheme(low, high, as_tensor(0.0), settings, as_tensor(np.zeros(0)))
    )


_EXAMPLES = [Example(_example, (), (), (2,), dtype=float)]


@tried_on_each(_EXAMPLES)
@vjp_rule(integral)
def leibniz_rule(
    g: Tensor,
    out: Tensor,
    value: Tensor,
    *operands: Tensor,
    integrand: Body,
    weight: str | None,
    messages: tuple[str, ...],
    request: Request,
) -> Cotangents:
    scheme, closed = Scheme(*operands[: len(Scheme._fields)]), operands[len(Scheme._fields) :]
    standing = dict(zip(integrand.parameters, closed, strict=False))
    derivative = _Derivative(integrand, standing, scheme, messages)
    _, for_low, for_high, for_wvar, *_ = request.wanted
    low = -_at_limit(g, derivative, weight, scheme.low, scheme.high) if for_low else None
    high = _at_limit(g, derivative, weight, scheme.high, scheme.low) if for_high else None
    wvar = _for_frequency(g, derivative, weight) if for_wvar and weight else None
    found = _for_parameters(g, derivative, weight, request)
    return [None, low, high, wvar, None, None, *map(found.get, range(len(closed)))]


@tried_on_each(_EXAMPLES)
@decomposition(integral, keeps_derivatives=False)
def integral_is_the_value(value: Tensor, *_: Tensor, **__: object) -> Tensor:
    return value
