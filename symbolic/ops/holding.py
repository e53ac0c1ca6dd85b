"""The ops with which the analysis of fixed elements keeps a cotangent out of them.

All but `pin_grad` have the value of a plain op, and exist only while one gradient is built.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.contraction import Subscripts, contract
from gradsmith.symbolic.ops.elementwise import Elementwise

Gates: TypeAlias = tuple[bool, bool]
Extreme: TypeAlias = Literal["zero", "infinity"]


def _contracted(
    a: TensorType, b: TensorType, *, subscripts: Subscripts, gates: Gates
) -> TensorType:
    return contract.infer(a, b, subscripts=subscripts, masks=gates)  # type: ignore[return-value]


# Where an operand that `gates` names is 0, the other one gets no cotangent, not even a NaN.
gated_multiply = Elementwise("gated_multiply", None, lambda s, x, y, gates: x * y)
gated_contract = Op(
    "gated_contract",
    _contracted,
    reference=lambda a, b, *, subscripts, gates: np.einsum(str(subscripts), a, b),
)
# Where the dividend is 0, the divisor gets none.
gated_divide = Elementwise("gated_divide", None, lambda s, x, y: x / y)

# pin(x, holder) is x, which gets no cotangent where `holder` is `at` zero or infinity.
pin = Elementwise("pin", None, lambda s, x, holder, at: x, checked_at=lambda x, holder: holder != 0)
# pin_grad(g, holder) is what is left of that cotangent.
pin_grad = Elementwise(
    "pin_grad",
    None,
    lambda s, g, holder, at: s.Piecewise((0, s.Eq(holder, 0)), (g, True)) if at == "zero" else g,
    checked_at=lambda g, holder: holder != 0,
)
