"""Division by a function that grows exponentially, as in Planck's law or a soliton.

The chain rule passes through the square of the quotient, which underflows, and then multiplies by
a slope that overflows. The slope of the denominator's logarithm does neither.
"""

from __future__ import annotations

from collections.abc import Callable

from gradsmith.rewrite.rule import Example, Found, decomposition, stability, vjp_rule
from gradsmith.symbolic.node import BUILT_IN_OPS
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.activations import over_growth
from gradsmith.symbolic.tensor import Tensor

# Each takes (g, x) and gives g times the slope of the logarithm of the named op.
_LOG_SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "exp": lambda g, x: g,
    "expm1": lambda g, x: -over_growth(g, -x, of="expm1"),
    "cosh": lambda g, x: g * uf.tanh(x),
    "sinh": lambda g, x: g / uf.tanh(x),
}
_EXAMPLES = [Example(lambda y, x, of=of: over_growth(y, x, of=of), "i", "i") for of in _LOG_SLOPES]


@stability(*[Example(lambda y, x, of=of: y / BUILT_IN_OPS[of](x), "i", "i") for of in _LOG_SLOPES])
def quotient_by_growth(found: Found, y: Tensor, x: Tensor) -> Tensor | None:
    return None if uf.is_complex(x) else over_growth(y, x, of=found.root.operands[1].op.name)


@vjp_rule(over_growth, examples=_EXAMPLES)
def over_growth_vjp(g: Tensor, out: Tensor, y: Tensor, x: Tensor, *, of: str) -> tuple[Tensor, ...]:
    return over_growth(g, x, of=of), -_LOG_SLOPES[of](g * out, x)


@decomposition(over_growth, examples=_EXAMPLES)
def over_growth_is_quotient(y: Tensor, x: Tensor, *, of: str) -> Tensor:
    return y / BUILT_IN_OPS[of](x)
