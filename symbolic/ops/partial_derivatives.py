"""One op for every derivative of a special function that is computed by a kernel of `partials/`.

Differentiating it again raises one of its orders, so all orders and mixed derivatives follow.
"""

from __future__ import annotations

from types import ModuleType

import numpy as np

from gradsmith.symbolic.errors import MissingGradientError
from gradsmith.symbolic.ir.types import Array, Function
from gradsmith.symbolic.ops import numeric_formulas
from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops.elementwise import Elementwise, Expr
from gradsmith.symbolic.ops.partials import bessel, elliptic, incomplete, polynomials, voigt, zeta
from gradsmith.symbolic.tracer.tensor import Tensor

KERNELS: dict[Elementwise, Function] = {
    sp.gammainc: incomplete.gammainc_derivative,
    sp.betainc: incomplete.betainc_derivative,
    sp.jv: bessel.jv_derivative,
    sp.yv: bessel.yv_derivative,
    sp.iv: bessel.iv_derivative,
    sp.kv: bessel.kv_derivative,
    sp.ive: bessel.ive_derivative,
    sp.kve: bessel.kve_derivative,
    sp.elliprf: elliptic.elliprf_derivative,
    sp.elliprd: elliptic.elliprd_derivative,
    sp.elliprg: elliptic.elliprg_derivative,
    sp.elliprj: elliptic.elliprj_derivative,
    sp.ellipkinc: elliptic.ellipkinc_derivative,
    sp.ellipeinc: elliptic.ellipeinc_derivative,
    sp.eval_gegenbauer: polynomials.eval_gegenbauer_derivative,
    sp.eval_genlaguerre: polynomials.eval_genlaguerre_derivative,
    sp.eval_jacobi: polynomials.eval_jacobi_derivative,
    sp.voigt_profile: voigt.voigt_profile_derivative,
    sp.zeta: zeta.hurwitz_zeta_derivative,
    sp.riemann_zeta: zeta.riemann_zeta_derivative,
}
_OPS = {kernel: op for op, kernel in KERNELS.items()}


def differentiated(*operands: Array, of: Function, orders: tuple[int, ...]) -> Array:
    arrays = np.broadcast_arrays(*operands)
    if not arrays[0].size:
        return np.zeros(arrays[0].shape)
    with np.errstate(all="ignore"):  # the kernels compute cases that they then discard
        return of(*[x.ravel() for x in arrays], orders).reshape(arrays[0].shape)[()]


def _formula(s: ModuleType, *operands: Expr, of: Function, orders: tuple[int, ...]) -> Expr:
    return numeric_formulas.derivative(of.__name__, _OPS[of].formula, orders)(s, *operands)


partial_derivative = Elementwise(
    "partial_derivative",
    differentiated,
    _formula,
    resolve=lambda *dtypes: (np.dtype(float),) * (len(dtypes) + 1),
    checked_at=lambda *_: False,  # the rule of each function compares its kernel with mpmath
)


def slope(op: Elementwise, position: int, *operands: Tensor | float) -> Tensor:
    """The first derivative of `op` for one operand."""
    if any(isinstance(x, Tensor) and x.dtype.kind == "c" for x in operands):
        raise MissingGradientError(
            f"scipy.special.{op.name} has a gradient for argument {position + 1} only on real "
            "numbers; put it behind gs.stop_gradient, or use gs.custom_vjp"
        )
    orders = tuple(int(i == position) for i in range(len(operands)))
    return partial_derivative(*operands, of=KERNELS[op], orders=orders)
