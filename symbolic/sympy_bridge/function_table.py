"""The NumPy and SciPy calls that stand for SymPy's functions, by the name of their class.

A pickled formula names these functions, so none is a lambda.
"""

from __future__ import annotations

import functools
import operator

import numpy as np
import scipy.special

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.types import FLOAT, Function
from gradsmith.symbolic.ops import special
from gradsmith.symbolic.ops.partial_derivatives import KERNELS, partial_derivative
from gradsmith.symbolic.ops.shape import embed_diagonal, filled
from gradsmith.symbolic.scipy_api.scipy_special import polygamma
from gradsmith.symbolic.scipy_api.scipy_special_families import lambertw, zeta
from gradsmith.symbolic.sympy_bridge.call_list import Value, scaled_product
from gradsmith.symbolic.tracer.tensor import Tensor, as_shape, as_tensor


def _raise_to(exponent: int, base: Value) -> Value:
    return base**exponent


@functools.cache
def integer_power(exponent: int) -> Function:
    return functools.partial(_raise_to, exponent)


def power(base: Value, exponent: Value) -> Value:
    return np.power(1.0 * base if as_tensor(base).dtype.kind in "iu" else base, exponent)


def _folded(function: Function, *operands: Value) -> Value:
    return functools.reduce(function, operands)


def _one_over(function: Function, x: Value) -> Value:
    return 1 / function(x)


def _of_reciprocal(function: Function, x: Value) -> Value:
    return function(np.divide(1, x))


def _heaviside(x: Value, at_zero: Value = 0.5) -> Value:
    return np.heaviside(x, at_zero)


def _sinc(x: Value) -> Value:
    return np.sinc(x / np.pi)


def _factorial(x: Value) -> Value:
    return scipy.special.gamma(x + 1)


def _beta(a: Value, b: Value | None = None) -> Value:
    return scipy.special.beta(a, a if b is None else b)


def _lower_gamma(a: Value, x: Value) -> Value:
    return scipy.special.gamma(a) * scipy.special.gammainc(a, x)


def _upper_gamma(a: Value, x: Value) -> Value:
    return scipy.special.gamma(a) * scipy.special.gammaincc(a, x)


def _polygamma(order: Value, x: Value) -> Value:
    is_first = isinstance(order, int) and order == 0
    return scipy.special.digamma(x) if is_first else polygamma(order, x)


def _bessel(
    family: Function, first_two: tuple[Function, Function], order: Value, x: Value
) -> Value:
    return first_two[order](x) if isinstance(order, int) and order in (0, 1) else family(order, x)


def _result(function: Function, part: int, x: Value) -> Value:
    return function(x)[part]


def _whole(order: Value, name: str) -> Value:
    """SciPy would truncate it in silence."""
    if as_tensor(order).dtype.kind not in "iu":
        raise TraceError(f"SymPy's {name} is supported only where its order is an integer")
    return order


def _spherical_bessel(kind: str, order: Value, x: Value) -> Value:
    return getattr(special, f"spherical_{kind}")(_whole(order, kind), x)


def _of_whole_order(name: str, function: Function, order: Value, x: Value) -> Value:
    return function(_whole(order, name), x)


def _exponential_integral(order: Value, x: Value) -> Value:
    is_first = isinstance(order, int) and order == 1
    return scipy.special.exp1(x) if is_first else scipy.special.expn(_whole(order, "expint"), x)


def _logarithmic_integral(x: Value) -> Value:
    return scipy.special.expi(np.log(x))


def _lambert_w(x: Value, branch: Value = 0) -> Value:
    """As with roots and logarithms, a real operand has a real result or none."""
    w = lambertw(x, _whole(branch, "LambertW"))
    has_real_values = isinstance(branch, int) and branch in (0, -1)
    if as_tensor(x).dtype.kind == "c" or not has_real_values:
        return w
    return np.real(w) * np.where(np.imag(w) == 0, 1, np.nan)


def _elliptic_e(*operands: Value) -> Value:
    return scipy.special.ellipeinc(*operands) if operands[1:] else scipy.special.ellipe(*operands)


def _elliptic_pi(n: Value, *rest: Value) -> Value:
    """DLMF 19.25.2 and 19.25.14."""
    m = rest[-1]
    if not rest[1:]:
        return scipy.special.ellipk(m) + n / 3 * scipy.special.elliprj(0, 1 - m, 1, 1 - n)
    # The integrand is even about each multiple of pi / 2. Measured from the nearest, the
    # integral is one of the same kind, and Carlson's form of it is smooth.
    quarters = np.rint(rest[0] / (np.pi / 2)) * (np.maximum(m, n) < 1)
    is_turned = quarters % 2 == 1
    whole = quarters * _elliptic_pi(*[np.where(quarters == 0, 0, x) for x in (n, m)])
    n_rest, m_rest = (1 - np.where(is_turned, x, 0) for x in (n, m))
    n, m = np.where(is_turned, -n, n) / n_rest, np.where(is_turned, -m, m) / m_rest
    angle = rest[0] - np.pi / 2 * quarters
    sine, flat = np.sin(angle), np.cos(angle) ** 2
    third = scipy.special.elliprj(flat, 1 - m * sine**2, 1, 1 - n * sine**2)
    part = scipy.special.ellipkinc(angle, m) + n / 3 * sine**3 * third
    return whole + part / (n_rest * np.sqrt(m_rest))


def _associated_legendre(n: Value, m: Value, x: Value) -> Value:
    return scipy.special.lpmv(m, n, x)


def _regularised_beta(a: Value, b: Value, start: Value, stop: Value) -> Value:
    total = scipy.special.betainc(a, b, stop)
    is_from_zero = isinstance(start, int) and start == 0
    return total if is_from_zero else total - scipy.special.betainc(a, b, start)


def _incomplete_beta(a: Value, b: Value, start: Value, stop: Value) -> Value:
    return scipy.special.beta(a, b) * _regularised_beta(a, b, start, stop)


def _zeta(s: Value, q: Value | None = None) -> Value:
    return zeta(s, None if isinstance(q, int) and q == 1 else q)


def _amplitude(u: Value, m: Value) -> Value:
    return scipy.special.ellipj(u, m)[3]


def _partial_derivative(of: Function, orders: tuple[int, ...], *operands: Value) -> Value:
    return partial_derivative(*operands, of=of, orders=orders)


def written_by_to_sympy(name: str) -> Function:
    """The call behind a function of `numeric_formulas`, such as "gammainc_derivative_1_0"."""
    for kernel in KERNELS.values():
        if name.startswith(kernel.__name__):
            orders = tuple(map(int, name.removeprefix(kernel.__name__).split("_")[1:]))
            return functools.partial(_partial_derivative, kernel, orders)
    return _amplitude if name == "jacobi_amplitude" else getattr(scipy.special, name)


def _implies(premise: Value, conclusion: Value) -> Value:
    return np.logical_or(np.logical_not(premise), conclusion)


def _fraction(x: Value) -> Value:
    return x - np.floor(x)


_special, _partial = scipy.special, functools.partial
_TRIGONOMETRIC = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
_IN_NUMPY = "exp log sign floor conjugate expm1 log1p exp2 log2 log10 hypot logaddexp"
_IN_SCIPY = "erf erfc erfi erfinv erfcinv gamma"
_RESULTS = {
    _special.sici: "Si Ci",
    _special.shichi: "Shi Chi",
    _special.fresnel: "fresnels fresnelc",
    _special.airy: "airyai airyaiprime airybi airybiprime",
}
# By the numbers of upper and lower parameters.
HYPERGEOMETRIC = {(0, 1): _special.hyp0f1, (1, 1): _special.hyp1f1, (2, 1): _special.hyp2f1}
ON_NUMBERS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _TRIGONOMETRIC + _IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in [*_TRIGONOMETRIC, "tan2"]},
    **{name: getattr(_special, name) for name in _IN_SCIPY.split()},
    "cot": _partial(_one_over, np.tan),
    "sec": _partial(_one_over, np.cos),
    "csc": _partial(_one_over, np.sin),
    "coth": _partial(_one_over, np.tanh),
    "sech": _partial(_one_over, np.cosh),
    "csch": _partial(_one_over, np.sinh),
    "acot": _partial(_of_reciprocal, np.arctan),
    "asec": _partial(_of_reciprocal, np.arccos),
    "acsc": _partial(_of_reciprocal, np.arcsin),
    "acoth": _partial(_of_reciprocal, np.arctanh),
    "asech": _partial(_of_reciprocal, np.arccosh),
    "acsch": _partial(_of_reciprocal, np.arcsinh),
    "Abs": np.absolute,
    "ceiling": np.ceil,
    "frac": _fraction,
    "Mod": np.remainder,
    "re": np.real,
    "im": np.imag,
    "arg": np.angle,
    "sinc": _sinc,
    "Heaviside": _heaviside,
    "Max": _partial(_folded, np.maximum),
    "Min": _partial(_folded, np.minimum),
    "loggamma": _special.gammaln,
    "factorial": _factorial,
    "binomial": _special.binom,
    "beta": _beta,
    "lowergamma": _lower_gamma,
    "uppergamma": _upper_gamma,
    "polygamma": _polygamma,
    "besselj": _partial(_bessel, _special.jv, (_special.j0, _special.j1)),
    "bessely": _partial(_bessel, _special.yv, (_special.y0, _special.y1)),
    "besseli": _partial(_bessel, _special.iv, (_special.i0, _special.i1)),
    "besselk": _partial(_bessel, _special.kv, (_special.k0, _special.k1)),
    "jn": _partial(_spherical_bessel, "jn"),
    "yn": _partial(_spherical_bessel, "yn"),
    "betainc": _incomplete_beta,
    "betainc_regularized": _regularised_beta,
    "RisingFactorial": _special.poch,
    "zeta": _zeta,
    "LambertW": _lambert_w,
    "Ei": _special.expi,
    "expint": _exponential_integral,
    "li": _logarithmic_integral,
    **{
        name: _partial(_result, function, part)
        for function, names in _RESULTS.items()
        for part, name in enumerate(names.split())
    },
    "elliptic_k": _special.ellipk,
    "elliptic_f": _special.ellipkinc,
    "elliptic_e": _elliptic_e,
    "elliptic_pi": _elliptic_pi,
    "legendre": _special.eval_legendre,
    "assoc_legendre": _associated_legendre,
    "chebyshevt": _special.eval_chebyt,
    "chebyshevu": _special.eval_chebyu,
    "gegenbauer": _special.eval_gegenbauer,
    "jacobi": _special.eval_jacobi,
    "laguerre": _special.eval_laguerre,
    "assoc_laguerre": _special.eval_genlaguerre,
    "hermite": _partial(_of_whole_order, "hermite", _special.eval_hermite),
    "hermite_prob": _partial(_of_whole_order, "hermite_prob", _special.eval_hermitenorm),
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "StrictLessThan": np.less,
    "LessThan": np.less_equal,
    "StrictGreaterThan": np.greater,
    "GreaterThan": np.greater_equal,
    "And": _partial(_folded, np.logical_and),
    "Or": _partial(_folded, np.logical_or),
    "Xor": _partial(_folded, np.logical_xor),
    "Not": np.logical_not,
    "Implies": _implies,
    "ITE": np.where,
    "Where": np.where,
}


def element(array: Tensor | np.ndarray, *position: Value) -> Value:
    return array[position]


def _entry(a: Value, row: Value, column: Value) -> Value:
    return as_tensor(a)[..., row, column].copy()


def for_each_entry(x: Tensor | np.ndarray) -> Value:
    return x[..., None, None] if np.ndim(x) else x


def scaled_matrix(a: Value, *scalars: Value) -> Value:
    return scaled_product(1, *map(for_each_entry, scalars), a)


def choose_matrix(condition: Value, a: Value, b: Value) -> Value:
    return np.where(for_each_entry(condition), a, b)


def matrix(rows: int, columns: int, *entries: Value) -> Value:
    if not entries:
        return np.zeros((rows, columns))
    flat = np.stack(np.broadcast_arrays(*entries), -1)
    return flat.reshape(*flat.shape[:-1], rows, columns)


def blocks(columns: int, *parts: Tensor | np.ndarray) -> Value:
    batch = np.broadcast_shapes(*[part.shape[:-2] for part in parts])
    full = [np.broadcast_to(part, batch + part.shape[-2:]) for part in parts]
    rows = [np.concatenate(full[i : i + columns], -1) for i in range(0, len(full), columns)]
    return np.concatenate(rows, -2)


def matrix_slice(a: Tensor | np.ndarray, *bounds: int) -> Value:
    return a[..., slice(*bounds[:3]), slice(*bounds[3:])]


def _transposed(a: Value) -> Value:
    return np.swapaxes(a, -1, -2)


def _adjoint(a: Value) -> Value:
    return np.conjugate(_transposed(a))


def _inverse(a: Value, exponent: int = -1) -> Value:
    return np.linalg.inv(a)


def _trace(a: Value) -> Value:
    return np.trace(a, axis1=-2, axis2=-1)


def _diagonal_matrix(vector: Value) -> Value:
    vector = as_tensor(vector)
    return embed_diagonal(vector[..., 0] if vector.shape[-1] == 1 else vector[..., 0, :])


def _matrix_power(a: Value, exponent: Value) -> Value:
    if as_tensor(exponent).dtype.kind not in "iu":
        raise TraceError("a matrix power needs a whole exponent; write it with np.linalg.eigh")
    return np.linalg.matrix_power(a, exponent)


def _filled(value: float, *shape: Dim | Tensor) -> Value:
    return filled(value, FLOAT.with_shape(as_shape(shape)))


def _identity(size: Dim | Tensor) -> Value:
    return embed_diagonal(_filled(1.0, size))


ON_MATRICES: dict[str, Function] = {
    "MatrixElement": _entry,
    "Transpose": _transposed,
    "Adjoint": _adjoint,
    "Inverse": _inverse,
    "MatPow": _matrix_power,
    "HadamardPower": operator.pow,
    "DiagMatrix": _diagonal_matrix,
    "Cholesky": np.linalg.cholesky,
    "Trace": _trace,
    "Determinant": np.linalg.det,
    "Identity": _identity,
    "ZeroMatrix": _partial(_filled, 0.0),
    "OneMatrix": _partial(_filled, 1.0),
}
