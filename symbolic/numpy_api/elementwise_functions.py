"""The ufuncs that are not one op each, and NumPy's other elementwise functions."""

from __future__ import annotations

import operator
from typing import NamedTuple

import numpy as np

from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.leaves import fill_value
from gradsmith.symbolic.numpy_api.arguments import inexact, numpy_is_at_least, refuse_unless
from gradsmith.symbolic.numpy_api.registration import computes
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import special
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.elementwise import overloads_ufunc, promoted, promotion_dtype
from gradsmith.symbolic.ops.shape import broadcast_shapes, broadcast_to, cast_to, filled
from gradsmith.symbolic.ops.solving import conjugated
from gradsmith.symbolic.tracer.registry import overloads, overloads_property
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, View, as_tensor, snapshot
from gradsmith.symbolic.tracer.views import ReadOnlyView, view_of, write

overloads_ufunc("numpy.radians")(uf.deg2rad)
overloads_ufunc("numpy.degrees")(uf.rad2deg)


def _fresh(x: Tensor) -> Tensor:
    """The value of `x` as a ufunc returns it: in memory of its own, and a scalar if it is 0-d."""
    result = snapshot(x, Form.SCALAR)
    result._storage.row_major = x._row_major
    return result


def _in_floats(x: Operand) -> Tensor:
    """`x` in the dtype that a ufunc on real floats would use."""
    x = as_tensor(x)
    return cast_to(x, np.fabs.resolve_dtypes((x.dtype, None))[0])


@overloads_ufunc("numpy.power")
def power(x: Operand, y: Operand) -> Tensor:
    base, exponent = as_tensor(x), as_tensor(y)
    dtype = uf.power.resolve(promotion_dtype(base), promotion_dtype(exponent))[0]
    value = fill_value(cast_to(y, dtype)._node)
    if value is None or value.imag or not abs(complex(value)) < 2**53:
        return uf.power(x, y)
    if dtype.kind in "iu" and value < 0:
        raise ValueError("Integers to negative integer powers are not allowed.")
    shape = broadcast_shapes(base._type.shape, exponent._type.shape)
    base = broadcast_to(cast_to(x, dtype), shape)
    return _fresh(base) if value == 1 else uf.raised(base, float(value.real))


@overloads_ufunc("numpy.float_power")
def float_power(x: Operand, y: Operand) -> Tensor:
    dtype = np.result_type(as_tensor(x).dtype, as_tensor(y).dtype, np.float64)
    return power(cast_to(x, dtype), cast_to(y, dtype))


@overloads_ufunc("numpy.positive")
def positive(x: Tensor) -> Tensor:
    return _fresh(cast_to(x, np.positive.resolve_dtypes((x.dtype, None))[0]))


@overloads_ufunc("numpy.fabs")
def fabs(x: Operand) -> Tensor:
    return uf.absolute(_in_floats(x))


@overloads_ufunc("numpy.divmod")
def divmod_(x: Operand, y: Operand) -> tuple[Tensor, Tensor]:
    return ew.floor_divide(x, y), uf.remainder(x, y)


@overloads_ufunc("numpy.modf")
def modf(x: Operand) -> tuple[Tensor, Tensor]:
    x = _in_floats(x)
    return uf.fraction(x), uf.trunc(x)


@overloads_ufunc("numpy.frexp")
def frexp(x: Operand) -> tuple[Tensor, Tensor]:
    x = _in_floats(x)
    exponent = uf.binary_exponent(x)
    return uf.ldexp(x, -exponent), exponent


@overloads(method="clip")
def clip_method(a: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    a = as_tensor(a)
    if a.dtype.kind in "iu":  # NumPy ignores a Python bound that the dtype cannot hold
        limits = np.iinfo(a.dtype)
        min = None if type(min) is int and min <= limits.min else min
        max = None if type(max) is int and max >= limits.max else max
    bounds = [promotion_dtype(as_tensor(bound)) for bound in (min, max) if bound is not None]
    a = cast_to(a, promoted(a.dtype, *bounds))
    if min is not None:
        a = ew.maximum(a, min)
    return _fresh(a) if max is None else ew.minimum(a, max)


@overloads("numpy.clip")
def clip(
    a: Operand,
    a_min: Operand | None = None,
    a_max: Operand | None = None,
    *,
    min: Operand | None = None,
    max: Operand | None = None,
) -> Tensor:
    if a_min is None and a_max is None:
        return clip_method(a, min, max)
    if min is not None or max is not None:
        raise ValueError("pass either a_min and a_max, or min and max")
    return clip_method(a, a_min, a_max)


@overloads("numpy.round", "numpy.around", method="round")
def round_(a: Tensor, decimals: int = 0) -> Tensor:
    decimals = operator.index(decimals)
    if a.dtype.kind in "iu" and decimals >= 0:
        return _fresh(a)
    return uf.round_(a, decimals=decimals) if decimals else uf.rint(a)


@overloads("numpy.fix")
def fix(x: Operand) -> Tensor:
    return uf.trunc(x)


@overloads("numpy.sinc")
def sinc(x: Operand) -> Tensor:
    return uf.sinc(x)


@overloads("numpy.i0")
def i0(x: Operand) -> Tensor:
    x = inexact(as_tensor(x))
    values = cast_to(special.i0(x), x.dtype)
    # At infinity earlier releases give NaN, as SciPy does.
    return ew.where(np.isinf(x), np.inf, values) if numpy_is_at_least("2.6.0") else values


class PartView(NamedTuple):
    """The real or the imaginary part of a complex array."""

    imaginary: bool

    def read(self, base: Tensor) -> Tensor:
        return uf.imag(base) if self.imaginary else ew.real(base)

    def write(self, base: Tensor, value: Tensor) -> Tensor:
        parts = (ew.real(base), value) if self.imaginary else (value, uf.imag(base))
        return uf.complex_(*parts)

    def lay_out(self, base: np.ndarray) -> None:
        return None


def _part(z: Tensor, view: View) -> Tensor:
    return view_of(z, view) if z._form is Form.ARRAY else snapshot(view.read(z), z._form)


@overloads_property("real")
@overloads("numpy.real")
def real(val: Tensor) -> Tensor:
    return _part(val, PartView(imaginary=False)) if uf.is_complex(val) else val


@overloads_property("imag")
@overloads("numpy.imag")
def imag(val: Tensor) -> Tensor:
    if uf.is_complex(val):
        return _part(val, PartView(imaginary=True))
    return _part(val, ReadOnlyView(lambda x: filled(0, x._type)))


@overloads(method="conj")
@overloads(method="conjugate")
def conjugate_method(z: Tensor) -> Tensor:
    return conjugated(z)


@overloads("numpy.angle")
def angle(z: Tensor, deg: bool = False) -> Tensor:
    radians = uf.arctan2(imag(z) if uf.is_complex(z) else 0, real(z))
    return radians * (180 / np.pi) if deg else radians


@overloads("numpy.isreal")
def isreal(x: Tensor) -> Tensor:
    return ew.equal(imag(x), 0)


@overloads("numpy.iscomplex")
def iscomplex(x: Tensor) -> Tensor:
    return ew.not_equal(imag(x), 0)


def _is_infinity(x: Tensor, infinity: float) -> Tensor:
    if uf.is_complex(x):
        raise TypeError(f"the sign of an infinity is ambiguous for {x.dtype} values")
    return ew.equal(x, infinity)


@overloads("numpy.isposinf")
def isposinf(x: Tensor) -> Tensor:
    return _is_infinity(x, np.inf)


@overloads("numpy.isneginf")
def isneginf(x: Tensor) -> Tensor:
    return _is_infinity(x, -np.inf)


@overloads("numpy.nan_to_num")
def nan_to_num(
    x: Operand,
    copy: bool = True,
    nan: Operand = 0.0,
    posinf: Operand | None = None,
    neginf: Operand | None = None,
) -> Tensor:
    def replaced(part: Tensor) -> Tensor:
        limits = np.finfo(part.dtype)
        result = part
        for mask, value in (
            (uf.isnan(part), nan),
            (isposinf(part), limits.max if posinf is None else posinf),
            (isneginf(part), limits.min if neginf is None else neginf),
        ):
            result = ew.where(mask, cast_to(value, part.dtype), result)
        return result

    x = as_tensor(x)
    if uf.is_complex(x):
        result = uf.complex_(replaced(real(x)), replaced(imag(x)))
    else:
        result = replaced(x) if x.dtype.kind == "f" else _fresh(x)
    if copy or x._form is not Form.ARRAY:
        return result
    write(x, result)
    return x


@overloads("numpy.isclose")
def isclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Tensor:
    a, b = as_tensor(a), as_tensor(b)
    b = b if b.dtype.kind in "fc" else b * 1.0
    is_finite = uf.isfinite(b)
    finite_b = ew.where(is_finite, b, 0)  # inf - inf would warn
    close = (abs(a - finite_b) <= atol + rtol * abs(finite_b)) & is_finite | ew.equal(a, b)
    return close | (uf.isnan(a) & uf.isnan(b)) if equal_nan else close


@computes("allclose", form=Form.PYTHON)
def allclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Tensor:
    return np.isclose(as_tensor(a), b, rtol, atol, equal_nan).all()


@computes("array_equal", form=Form.PYTHON)
def array_equal(a1: Tensor, a2: Tensor, equal_nan: bool = False) -> Tensor:
    if a1._type.shape != a2._type.shape:
        sizes = (*a1._type.shape, *a2._type.shape) if a1.ndim == a2.ndim else ()
        refuse_unless(is_static(sizes), "array_equal on sizes that only run time can compare")
        return as_tensor(False)
    is_same = a1 == a2
    return (is_same | ((a1 != a1) & (a2 != a2)) if equal_nan else is_same).all()
