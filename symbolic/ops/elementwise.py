"""The kind of op that works number by number, and those of them that the engine itself needs."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.op import ALL, EITHER, FIRST, CostClass, Op
from gradsmith.symbolic.ir.types import Array, Function, Number, TensorType
from gradsmith.symbolic.ops.shape import broadcast_shapes, broadcast_to, cast_to
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, apply, as_tensor, is_python_number
from gradsmith.symbolic.tracer.views import write_out

if TYPE_CHECKING:
    import sympy

Expr: TypeAlias = "sympy.Expr"  # in a formula, which is handed SymPy so as not to import it
OperandDType: TypeAlias = np.dtype | type  # `int`, `float` or `complex` for a weak Python number
# From the operands' dtypes to those that they are cast to, and then the result's.
Resolver: TypeAlias = Callable[..., tuple[np.dtype, ...]]
_WEAK = {"i": int, "f": float, "c": complex}


def promoted(*dtypes: OperandDType) -> np.dtype:
    """NumPy's common dtype."""
    return np.result_type(*[dtype(0) if isinstance(dtype, type) else dtype for dtype in dtypes])


def to_common(*dtypes: OperandDType) -> tuple[np.dtype, ...]:
    return (promoted(*dtypes),) * (len(dtypes) + 1)


def to_float(*dtypes: OperandDType) -> tuple[np.dtype, ...]:
    return (promoted(*dtypes, float),) * (len(dtypes) + 1)


def to_real_part(dtype: OperandDType) -> tuple[np.dtype, ...]:
    return np.dtype(dtype), np.finfo(dtype).dtype


def promotion_dtype(value: Tensor | Number) -> OperandDType:
    """The dtype with which `value`, a tensor or a Python number, takes part in promotion."""
    dtype = value.dtype if isinstance(value, Tensor) else np.dtype(type(value))
    return _WEAK.get(dtype.kind, dtype) if is_python_number(value) else dtype


class Elementwise(Op):
    """An op whose operands and result have one shape. Calling it adds the casts and broadcasts.

    `formula(sympy, *operands, **attrs)` is its mathematics, which verification and display use.
    `expansion(*operands, **attrs)` is its native formula: NumPy code that computes it by other
    ops, as the kernel does on float32 and float64. A back end that has no code of its own for the
    op traces that. Without a `kernel` it is the kernel too.
    `resolve` picks the dtypes; by default a ufunc kernel does, and other ops work in floats.
    `nonnegative` says that the op is never given a negative number, so verification tries none.
    `checked_at(*numbers)` narrows the extreme points at which its slopes are compared with mpmath.
    """

    def __init__(
        self,
        name: str,
        kernel: str | Function | None = None,
        formula: Callable[..., Expr] | None = None,
        *,
        expansion: Function | None = None,
        cost: CostClass | None = None,
        resolve: Resolver | None = None,
        nonnegative: bool = False,
        checked_at: Callable[..., bool] = lambda *_: True,
        **options: Any,
    ) -> None:
        kernel = kernel or expansion
        cost = cost or ("memory" if options.get("linear_in") else "special")
        super().__init__(name, self._infer, kernel, cost=cost, is_elementwise=True, **options)
        self.expansion = expansion
        self.formula = formula
        self.nonnegative = nonnegative
        self.checked_at = checked_at
        self._resolve = resolve
        # `float` equals float64 as a key, so the cache must tell them apart by type.
        self.resolve = functools.lru_cache(maxsize=None, typed=True)(self._resolve_dtypes)

    def _resolve_dtypes(self, *dtypes: OperandDType) -> tuple[np.dtype, ...]:
        if self._resolve is None and isinstance(self.function, np.ufunc):
            if all(isinstance(dtype, type) for dtype in dtypes):
                dtypes = tuple(map(np.dtype, dtypes))
            return self.function.resolve_dtypes((*dtypes, None))
        return (self._resolve or to_float)(*dtypes)

    def _infer(self, *operands: TensorType, **_: object) -> TensorType:
        return operands[0].with_dtype(self.resolve(*[x.dtype for x in operands])[-1])

    def __call__(self, *operands: Any, **attrs: object) -> Tensor:
        # Python numbers are cast directly, so that one out of range raises as it does in NumPy.
        values = [x if type(x) in (bool, int, float) else as_tensor(x) for x in operands]
        dtypes = self.resolve(*map(promotion_dtype, values))
        if dtypes[-1].kind == "b" and dtypes[0].kind in "iu":
            limits = np.iinfo(dtypes[0])
            if any(type(x) is int and not limits.min <= x <= limits.max for x in values):
                # NumPy compares exactly with an int out of range, which lies beyond every element.
                values = [np.inf * (1 if x > 0 else -1) if type(x) is int else x for x in values]
                dtypes = self.resolve(*map(promotion_dtype, values))
        tensors = [cast_to(x, dtype) for x, dtype in zip(values, dtypes, strict=False)]
        shape = broadcast_shapes(*[x._type.shape for x in tensors])
        return apply(self, [broadcast_to(x, shape) for x in tensors], attrs)


def overloads_ufunc(*names: str) -> Callable[[Function], Function]:
    """Register a function of the operands as the named ufuncs, whose keywords are handled here."""

    def register(function: Function) -> Function:
        for name in names:
            overloads(name)(_with_ufunc_keywords(name, function))
        return function

    return register


_ufunc_named = functools.cache(pkgutil.resolve_name)


def _with_ufunc_keywords(name: str, function: Function) -> Function:
    def call(
        *operands: Any,
        out: Any = None,
        where: Any = True,
        dtype: Any = None,
        casting: str = "same_kind",
    ) -> Any:
        ufunc = _ufunc_named(name)
        if len(operands) > ufunc.nin:
            operands, outs = operands[: ufunc.nin], operands[ufunc.nin :]
            out = outs if len(outs) > 1 else outs[0]
        if casting != "same_kind":
            is_plain = where is True and dtype is None and ufunc.nout == 1
            if not (casting == "unsafe" and is_plain and isinstance(out, Tensor)):
                raise TraceError(f"{name} cannot be traced with casting={casting!r} here")
            return write_out(cast_to(function(*operands), out.dtype), out)
        if dtype is not None:
            operands = _cast_for_loop(ufunc, operands, np.dtype(dtype))
        if where is not True:
            return _call_where(name, function, operands, as_tensor(where), out)
        return function(*operands) if out is None else write_out(function(*operands), out)

    return call


def _cast_for_loop(
    ufunc: np.ufunc, operands: Sequence[Operand], dtype: np.dtype
) -> tuple[Tensor, ...]:
    """The operands in the dtypes that the ufunc uses to give `dtype`."""
    given = (*[promotion_dtype(as_tensor(x)) for x in operands], *[None] * ufunc.nout)
    loop = ufunc.resolve_dtypes(given, signature=(*[None] * ufunc.nin, *[dtype] * ufunc.nout))
    return tuple(map(cast_to, operands, loop))


def _call_where(
    name: str, function: Function, operands: Sequence[Operand], mask: Tensor, out: object
) -> Tensor | tuple[Tensor, ...]:
    outs = out if isinstance(out, tuple) else (out,)
    if any(item is None for item in outs):
        raise TraceError(f"{name} with where= leaves elements unset; pass out=, or use np.where")
    if mask.dtype != bool:
        raise TypeError(f"where= must be boolean, not {mask.dtype}")
    # NumPy does not compute the other elements, so they must not warn here.
    results = function(*[x if is_python_number(x) else where(mask, x, True) for x in operands])
    results = results if isinstance(results, tuple) else (results,)
    written = tuple(write_out(where(mask, r, o), o) for r, o in zip(results, outs, strict=True))
    return written if len(written) > 1 else written[0]


def ufunc_op(
    kernel: str, formula: Callable[..., Expr] | None = None, **options: Any
) -> Elementwise:
    """The op for a NumPy or SciPy ufunc, registered as that ufunc's overload."""
    op = Elementwise(kernel.rpartition(".")[2], kernel, formula, **options)
    overloads_ufunc(kernel)(op)
    return op


add = ufunc_op("numpy.add", lambda s, x, y: x + y, linear_in=ALL)
subtract = ufunc_op("numpy.subtract", lambda s, x, y: x - y, linear_in=ALL)
multiply = ufunc_op("numpy.multiply", lambda s, x, y: x * y, linear_in=EITHER)
divide = ufunc_op("numpy.divide", lambda s, x, y: x / y, linear_in=FIRST, cost="divide")
negative = ufunc_op("numpy.negative", lambda s, x: -x, linear_in=FIRST)
square = ufunc_op("numpy.square", lambda s, x: x**2, cost="memory")
conjugate = ufunc_op("numpy.conjugate", lambda s, x: s.conjugate(x), linear_in=FIRST)
maximum = ufunc_op("numpy.maximum", lambda s, x, y: s.Max(x, y), cost="maximum")
minimum = ufunc_op("numpy.minimum", lambda s, x, y: s.Min(x, y), cost="maximum")
floor_divide = ufunc_op("numpy.floor_divide", lambda s, x, y: s.floor(x / y), cost="cosh")
less = ufunc_op("numpy.less", lambda s, x, y: s.Lt(x, y))
less_equal = ufunc_op("numpy.less_equal", lambda s, x, y: s.Le(x, y))
greater = ufunc_op("numpy.greater", lambda s, x, y: s.Gt(x, y))
greater_equal = ufunc_op("numpy.greater_equal", lambda s, x, y: s.Ge(x, y))
equal = ufunc_op("numpy.equal", lambda s, x, y: s.Eq(x, y))
not_equal = ufunc_op("numpy.not_equal", lambda s, x, y: s.Ne(x, y))
logical_and = ufunc_op("numpy.logical_and", lambda s, x, y: s.And(x, y))
logical_or = ufunc_op("numpy.logical_or", lambda s, x, y: s.Or(x, y))
logical_not = ufunc_op("numpy.logical_not", lambda s, x: s.Not(x))

where = Elementwise(
    "where",
    "numpy.where",
    lambda s, condition, x, y: s.Piecewise((x, condition), (y, True)),
    resolve=lambda condition, x, y: (np.dtype(bool), *to_common(x, y)),
    linear_in=(slice(1, 3),),
    cost="where",
)
real = Elementwise(
    "real", "numpy.real", lambda s, z: s.re(z), resolve=to_real_part, linear_in=FIRST
)

# The reverse sweep's own sum. Unlike a user's `add`, it may be regrouped.
accumulate = Elementwise("accumulate", "numpy.add", lambda s, x, y: x + y, linear_in=ALL)

COMMUTATIVE = (add, multiply, accumulate)


def zero_wins_multiply(x: Array, y: Array, *, masks: tuple[bool, bool]) -> Array:
    discarded = (masks[0] & (x == 0)) | (masks[1] & (y == 0))
    return np.multiply(x, y, out=np.zeros_like(x), where=~discarded)[()]


def zero_wins_divide(x: Array, y: Array) -> Array:
    return np.divide(x, y, out=np.zeros_like(x), where=x != 0)[()]


# Arithmetic on a cotangent whose zeros mark discarded values: such a zero times or over anything,
# NaN included, is zero. `masks` says which operands are such cotangents.
masked_multiply = Elementwise(
    "masked_multiply",
    zero_wins_multiply,
    lambda s, x, y, masks: x * y,
    resolve=to_common,
    linear_in=EITHER,
)
masked_divide = Elementwise(
    "masked_divide", zero_wins_divide, lambda s, x, y: x / y, linear_in=FIRST, cost="divide"
)
