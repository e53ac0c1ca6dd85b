"""Logarithms of traced probabilities that do not underflow, and the way back from a logarithm.

Most distributions give `logsf` as `log(sf)`, which is -inf far out, where its slope is 0 / 0. Here
the logarithm is moved into the traced formula until it meets a function that has a log form.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ops import activations as act
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops.elementwise import where
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.shape import broadcast_to, cast_to
from gradsmith.symbolic.scipy_api.distributions.far_tails import FAR_TAILS, TINY
from gradsmith.symbolic.tracer.bodies import branch
from gradsmith.symbolic.tracer.scope import known_value
from gradsmith.symbolic.tracer.tensor import Operand, Tensor

_DEEPEST = 24  # ops that a logarithm moves through
_LARGEST_LOG = 700.0  # of a density, so that 0 times it is 0
_LOG_FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "exp": lambda x: x,
    "ndtr": sp.log_ndtr,
    "erfc": lambda x: math.log(2) + sp.log_ndtr(-math.sqrt(2) * x),
    "sigmoid": lambda x: -act.softplus(-x),
    "cosh": act.log_cosh,
}
_SLOPES_AT_ZERO = {"expm1": 1, "log1p": 1, "arctan": 1, "tanh": 1, "erf": 2 / math.sqrt(math.pi)}
_POWERS = {"negative": 1, "absolute": 1, "sqrt": 0.5, "square": 2, "reciprocal": -1}


def quiet_log(x: Tensor) -> Tensor:
    """At 0 it is -inf with the slope 0, as outside a support, and does not warn."""
    return where(x == 0, -np.inf, np.log(where(x == 0, 1, x)))


def log_of(probability: Operand) -> Tensor:
    """The logarithm of a traced formula that is not negative."""
    x = cast_to(probability, float)
    found = _Logarithms().of(x._node, _DEEPEST)
    return quiet_log(x) if found is None else broadcast_to(found, x._type.shape)


def _moves_only(node: Node) -> bool:
    return node.op.moves >= Moves.VIEW and len(node.operands) == 1


def _is_nonnegative(node: Node, depth: int = 8) -> bool:
    if node.is_constant:
        return bool(np.all(np.asarray(known_value(node)) >= 0))
    name = node.op.name
    if name in _LOG_FORMS or name in FAR_TAILS or name in ("absolute", "sqrt", "square"):
        return True
    if name not in ("multiply", "divide", "add", "sum", "power", "where") and not _moves_only(node):
        return False
    operands = node.operands[:1] if name == "power" else node.operands[-2:]
    return depth > 0 and all(_is_nonnegative(x, depth - 1) for x in operands)


class _Logarithms:
    """log|x| for the nodes of one formula; None where it is no better than the plain one."""

    def __init__(self) -> None:
        self.of = functools.cache(self._of)

    def _anyhow(self, node: Node, depth: int) -> Tensor:
        found = self.of(node, depth)
        if found is not None:
            return found
        if _moves_only(node):
            inner = self._anyhow(node.operands[0], 0)
            return node.op(inner, **dict(node.attrs))
        return quiet_log(Tensor(node) if _is_nonnegative(node) else abs(Tensor(node)))

    def _of(self, node: Node, depth: int) -> Tensor | None:
        if node.is_constant or depth <= 0 or getattr(node.type, "dtype", None) != np.float64:
            return None
        name, operands, depth = node.op.name, node.operands, depth - 1
        if name in _LOG_FORMS:
            return _LOG_FORMS[name](Tensor(operands[0]))
        if name in FAR_TAILS:
            return _log_of_tail(Tensor(node), FAR_TAILS[name], *map(Tensor, operands))
        if name == "power":
            base, exponent = self._anyhow(operands[0], depth), Tensor(operands[1])
            return where((exponent == 0) & np.isinf(base), 0, base) * exponent
        if name == "log_ndtr":
            x = Tensor(operands[0])
            return where(x > 15, sp.log_ndtr(-x), quiet_log(-Tensor(node)))
        if name == "xlog1py":
            return self.of((Tensor(operands[0]) * np.log1p(Tensor(operands[1])))._node, depth)
        if name == "sum" and _is_nonnegative(node):
            terms = self.of(operands[0], depth)
            return None if terms is None else act.logsumexp(terms, **dict(node.attrs))
        if name == "anchored":
            formula = self.of(operands[1], depth)
            return None if formula is None else _nearer(Tensor(operands[0]), formula)
        if name in _POWERS or name in _SLOPES_AT_ZERO or _moves_only(node):
            inner = self.of(operands[0], depth)
            return None if inner is None else _of_unary(node, inner)
        if name in ("add", "subtract") and not all(map(_is_nonnegative, operands)):
            return None
        if name not in ("multiply", "divide", "add", "subtract", "where"):
            return None
        if all(self.of(x, depth) is None for x in operands[-2:]):
            return None
        return _of_binary(node, *[self._anyhow(x, depth) for x in operands[-2:]])


def _of_unary(node: Node, inner: Tensor) -> Tensor:
    name = node.op.name
    if name in _POWERS:
        return inner if _POWERS[name] == 1 else _POWERS[name] * inner
    if name not in _SLOPES_AT_ZERO:
        return node.op(inner, **dict(node.attrs))
    is_small = inner < -100
    direct = np.log(abs(where(is_small, 1, Tensor(node))))
    return where(is_small, inner + math.log(_SLOPES_AT_ZERO[name]), direct)


def _of_binary(node: Node, first: Tensor, second: Tensor) -> Tensor:
    match node.op.name:
        case "multiply":
            return first + second
        case "divide":
            return first - second
        case "add":
            return np.logaddexp(first, second)
        case "subtract":
            return log_difference(ew.maximum(first, second), ew.minimum(first, second))
    return where(Tensor(node.operands[0]), first, second)


def log_difference(larger: Tensor, smaller: Tensor) -> Tensor:
    """log(exp(larger) - exp(smaller))"""
    is_zero = larger == smaller
    gap = where(is_zero, -1, smaller) - where(is_zero, 0, larger)
    return where(is_zero, -np.inf, larger + np.log(1 - np.exp(gap)))


def _nearer(value: Tensor, logarithm: Tensor) -> Tensor:
    """`logarithm`, with the digits of `value` where that is in range."""
    is_usable = (value > TINY) & (value < np.inf)
    value, logarithm = np.broadcast_arrays(value, logarithm)
    return with_value(where(is_usable, np.log(where(is_usable, value, 1)), logarithm), logarithm)


def _log_of_tail(tail: Tensor, far_form: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    is_far = tail < TINY
    near = np.log(where(is_far, 1, tail))
    # NaN keeps the other elements from warning.
    far = lambda: far_form(*[where(is_far, cast_to(x, float), np.nan) for x in operands])
    return where(is_far, branch(is_far.any(), far, lambda: np.zeros_like(tail)), near)


def exp_of(logarithm: Tensor, accurate: Tensor | None = None) -> Tensor:
    """A density from its logarithm, through which a power of 0 would lose its slope.

    `accurate` is its value from SciPy's kernel, for where large terms of the logarithm cancel.
    """
    factors: list[Tensor] = []
    rest = _without_zero_bases(logarithm._node, factors, _DEEPEST)
    if accurate is not None:
        rest, accurate = np.broadcast_arrays(rest, accurate)
    factor = functools.reduce(ew.multiply, factors) if factors else 1
    rest = where(factor == 0, ew.minimum(rest, _LARGEST_LOG), rest) if factors else rest
    if accurate is None:
        return np.exp(rest) * factor if factors else np.exp(rest)
    # Every derivative is a multiple of the density, so they gain its accuracy.
    formula = np.exp(_nearer(where(factor == 1, accurate, 0), rest)) * factor
    return with_value(accurate, formula)


def _without_zero_bases(node: Node, factors: list[Tensor], depth: int) -> Tensor:
    """A sum, where each `xlogy(k, 0)` is left out and `0**k` joins `factors`."""
    if node.op in (ew.add, ew.subtract) and depth and not node.is_constant:
        first, second = node.operands
        kept = _without_zero_bases(first, factors, depth - 1)
        if node.op is ew.subtract:
            return kept - Tensor(second)
        return kept + _without_zero_bases(second, factors, depth - 1)
    if node.op not in (sp.xlogy, sp.xlog1py) or node.operands[1].is_constant:
        return Tensor(node)
    exponent, x = map(Tensor, node.operands)
    edge = 0 if node.op is sp.xlogy else -1
    factors.append(where(x == edge, x - edge, 1) ** exponent)
    return node.op(exponent, where(x == edge, edge + 1, x))
