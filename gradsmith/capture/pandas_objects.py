"""pandas objects: their numbers are traced, and their labels are checked while tracing.

A value keeps its labels through arithmetic, so that it goes on behaving as pandas would. Whatever
would need pandas to align or look up labels is refused.
"""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeGuard, TypeVar

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import DTypeLike, Function
from gradsmith.symbolic.tracer.path_joins import is_numeric
from gradsmith.symbolic.tracer.tensor import Operand, Tensor
from gradsmith.symbolic.trees import flatten_tree

if TYPE_CHECKING:
    import pandas as pd

_SKIPPING = {
    "sum": np.nansum, "mean": np.nanmean, "prod": np.nanprod, "min": np.nanmin, "max": np.nanmax,
    "std": np.nanstd, "var": np.nanvar,
}  # fmt: skip
# NumPy hands these to pandas' own methods; its other functions convert to arrays first.
_DELEGATED = {
    "cumsum", "cumprod", "argmax", "argmin", "argsort", "take", "repeat", "squeeze", "transpose",
    "swapaxes", "searchsorted",
}  # fmt: skip
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_BINARY = (*_ARITHMETIC, "and", "or", "xor")
_OTHERS = (*_COMPARISONS, "neg", "pos", "abs", "invert")

Bound = Tensor | float | None
SomeTensor = TypeVar("SomeTensor", bound=Tensor)


class Labels(NamedTuple):
    axes: tuple[Any, ...]  # equal for axes whose labels are equal
    columns: tuple[Any, ...] = ()
    dtypes: tuple[np.dtype, ...] = ()  # of the columns, where they differ
    partial: bool = False  # columns that hold no numbers were left out

    def put_on(self, x: Tensor) -> object:
        return labelled(x, self)


class Labelled:
    """The numbers of a pandas argument, and its labels."""

    def __init__(self, value: pd.Series | pd.DataFrame, indexes: list[pd.Index]) -> None:
        """`indexes` collects the distinct axes among a call's arguments."""
        axes = []
        for index in value.axes:
            same = (i for i, known in enumerate(indexes) if known is index or known.equals(index))
            axes.append(next(same, len(indexes)))
            if axes[-1] == len(indexes):
                indexes.append(index)
        if value.ndim == 1:
            if not _holds_numbers(value.dtype):
                refuse(f"a Series of dtype {value.dtype}")
            self.array, self.labels = value.to_numpy(), Labels(tuple(axes))
        else:
            self._take_columns(value, tuple(axes))
        self.array = self.array.view()
        self.array.flags.writeable = False

    def _take_columns(self, frame: pd.DataFrame, axes: tuple[int, ...]) -> None:
        dtypes = list(frame.dtypes)
        kept = [i for i, dtype in enumerate(dtypes) if _holds_numbers(dtype)]
        partial = len(kept) < len(dtypes)
        frame, dtypes = frame.iloc[:, kept] if partial else frame, [dtypes[i] for i in kept]
        self.array = frame.to_numpy(np.result_type(*dtypes or [float]))
        mixed = tuple(dtypes) if len(set(dtypes)) > 1 else ()
        integers = [i for i, dtype in enumerate(mixed) if dtype.kind in "iu"]
        if self.array.dtype.kind == "f" and (np.abs(self.array[:, integers]) >= 2**53).any():
            refuse("a DataFrame that mixes floats with integers above 2**53")
        self.labels = Labels(axes, tuple(frame.columns), mixed, partial)


def is_pandas(value: object) -> TypeGuard[pd.DataFrame]:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)


def is_old_pandas() -> bool:
    return int(sys.modules["pandas"].__version__.partition(".")[0]) < 3


def _holds_numbers(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biufc"


def refuse(what: str) -> NoReturn:
    raise TraceError(f"{what} cannot be traced as pandas computes it; call .to_numpy() first")


def labelled(x: Tensor, labels: Labels) -> Any:
    """What the user's function gets for a pandas object with the numbers of `x`."""
    result = _sharing(PandasTensor, x)
    result._labels = labels
    return _Columns(result) if labels.partial else result


def _sharing(kind: type[SomeTensor], x: Tensor) -> SomeTensor:
    result = object.__new__(kind)
    for name in ("_form", "_seen", "_storage", "_type", "_views"):
        setattr(result, name, getattr(x, name))
    return result


def bare(tree: object) -> Any:
    """`tree` with plain tensors, on the same memory, in place of labelled ones."""
    leaves, structure = flatten_tree(tree)
    leaves = [_sharing(Tensor, x) if isinstance(x, PandasTensor) else x for x in leaves]
    return structure.build(leaves)


def _elementwise(function: Function, /, *operands: object, **keywords: object) -> object:
    found = [x._labels for x in (*operands, *keywords.values()) if isinstance(x, PandasTensor)]
    widest = max(found, key=lambda labels: len(labels.axes))
    if any(labels.axes != widest.axes[-len(labels.axes) :] for labels in found):
        refuse("arithmetic on pandas objects with different labels, which pandas would align,")
    result = function(*bare(operands), **bare(keywords))
    if not isinstance(result, Tensor) or result.ndim != len(widest.axes):
        return result
    return labelled(result, widest._replace(dtypes=()))


def _product(a: object, b: object) -> object:
    left, right = (x._labels if isinstance(x, PandasTensor) else None for x in (a, b))
    if left and right and left.axes[-1] != right.axes[0]:
        refuse("a product of pandas objects with different labels, which pandas would align,")
    result: Any = np.matmul(*bare((a, b)))
    axes = (
        *(left.axes[:-1] if left else [object()] * (np.ndim(a) - 1)),
        *(right.axes[1:] if right else [object()] * (np.ndim(b) - 1)),
    )
    is_labelled = any(labels and len(labels.axes) == 2 for labels in (left, right))
    return labelled(result, Labels(axes, right.columns if right else ())) if is_labelled else result


class PandasTensor(Tensor):
    """A traced Series or DataFrame."""

    __slots__ = ("_labels",)
    _labels: Labels

    @property
    def _dressing(self) -> Labels:
        return self._labels

    def to_numpy(self, dtype: DTypeLike | None = None, copy: bool = False) -> Tensor:
        return bare(self).astype(dtype or self.dtype, copy=copy)

    def dot(self, other: object) -> object:
        return _product(self, other)

    __matmul__ = dot

    def __rmatmul__(self, other: object) -> object:
        return _product(other, self)

    def _reduce(self, name: str, axis: Any = 0, *, skipna: bool = True, **keywords: object) -> Any:
        axis = {"index": 0, "columns": 1}.get(axis, axis)
        if set(keywords) - {"ddof"} or axis not in (None, *range(self.ndim)):
            refuse(f"{name} with these arguments")
        is_old = is_old_pandas()
        if axis is None and self.ndim == 2 and is_old and name in ("sum", "prod", "std", "var"):
            axis = 0
        function: Any = _SKIPPING[name] if skipna and self.dtype.kind in "fc" else getattr(np, name)
        keywords = {"ddof": 1, **keywords} if name in ("std", "var") else keywords
        result = function(bare(self), axis=axis, **keywords)
        return labelled(result, Labels((self._labels.axes[1 - axis],))) if result.ndim else result

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object
    ) -> object:
        if ufunc is np.matmul and not kwargs:
            return _product(*inputs)
        if method != "__call__" or ufunc.signature or kwargs:
            refuse(f"this use of {ufunc.__name__}")
        return _elementwise(ufunc, *inputs)

    def __array_function__(self, function: Function, types: object, args: Any, kwargs: Any) -> Any:
        name = {"amax": "max", "amin": "min"}.get(function.__name__, function.__name__)
        if name in _SKIPPING and args and isinstance(args[0], PandasTensor):
            given = {"axis": None, **dict(zip(["axis", "dtype"], args[1:], strict=False)), **kwargs}
            if name in ("std", "var"):
                given.setdefault("ddof", 0)
            return args[0]._reduce(name, **given)
        if name in ("clip", "round", "around"):
            return _elementwise(function, *args, **kwargs)
        if name in _DELEGATED or (name in ("any", "all") and self.dtype != bool):
            refuse(f"np.{name} of a pandas object")
        return function(*bare(args), **bare(kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        labels = self._labels
        if name in _SKIPPING:
            return functools.partial(self._reduce, name)
        if name in _METHODS:
            return functools.partial(_call_method, name, self)
        if name == "values":
            return bare(self)
        if name == "T":
            return labelled(bare(self).T, Labels(labels.axes[::-1]))
        if name == "columns" and labels.columns:
            return list(labels.columns)
        if name in ("any", "all") and self.dtype == bool and self.ndim == 1:
            return getattr(bare(self), name)
        if name in labels.columns and not hasattr(sys.modules["pandas"].DataFrame, name):
            return self[name]
        return refuse(f".{name} of a pandas object")

    def __getitem__(self, key: object) -> Any:
        labels = self._labels
        if isinstance(key, list) and key and labels.columns and type(key[0]) is not bool:
            columns = np.stack([bare(self[name]) for name in key], axis=1)
            return labelled(columns, Labels((labels.axes[0], tuple(key)), tuple(key)))
        if not labels.columns or isinstance(key, Tensor | np.ndarray | slice | list):
            refuse("indexing by label")
        if labels.columns.count(key) != 1:
            raise KeyError(f"{key!r} is not the name of exactly one column of numbers")
        position = labels.columns.index(key)
        column = bare(self)[:, position]
        column = column.astype(labels.dtypes[position]) if labels.dtypes else column
        return labelled(column, Labels(labels.axes[:1]))

    def __setitem__(self, key: object, value: object) -> None:
        refuse("writing into a pandas object")

    def __contains__(self, label: object) -> bool:
        return label in self.columns if self.ndim == 2 else refuse("`in`, which looks at labels,")

    def __iter__(self) -> Iterator[Any]:
        return iter(bare(self) if self.ndim == 1 else self.columns)


def _keeping_labels(name: str) -> Function:
    return lambda *operands: _elementwise(getattr(Tensor, name), *operands)


for _name in (*_OTHERS, *[f"{mode}{name}" for mode in ("", "r", "i") for name in _BINARY]):
    setattr(PandasTensor, f"__{_name}__", _keeping_labels(f"__{_name}__"))


def _missing(x: Tensor) -> Tensor:
    return x != x


def _where(x: Tensor, cond: Tensor, other: Operand = np.nan) -> Tensor:
    # pandas picks the dtype of other cases by the values, and calls functions.
    fits = is_numeric(other) and np.result_type(x, other) == x.dtype == np.float64
    if not (fits and is_numeric(cond) and cond.dtype == bool and cond.shape == x.shape):
        refuse("replacing values, unless they are float64 and the mask has their shape,")
    if np.shape(other) not in ((), x.shape):
        refuse("replacing values by others of another shape")
    return np.where(cond, x, other)


def _clip(x: Tensor, lower: Bound = None, upper: Bound = None) -> Tensor:
    """A bound that is NaN is ignored."""
    if not all(bound is None or not np.ndim(bound) for bound in (lower, upper)):
        refuse("clip with arrays for bounds")
    if lower is not None and upper is not None:
        is_reversed = lower > upper
        if isinstance(is_reversed, Tensor) or is_reversed:
            lower, upper = np.where(is_reversed, upper, lower), np.where(is_reversed, lower, upper)
    result = x.copy() if lower is None else np.where(x < lower, lower, x)
    result = result if upper is None else np.where(x > upper, upper, result)
    return result.astype(x.dtype) if x.dtype.kind == "f" else result


def _accumulating(function: Function, neutral: int) -> Function:
    def skipping_nan(x: Tensor) -> Tensor:
        return np.where(_missing(x), x, function(np.where(_missing(x), neutral, x), axis=0))

    return skipping_nan


def _shift(x: Tensor, periods: int = 1) -> Tensor:
    if x.dtype.kind != "f":
        refuse("shifting values that are not floats")
    periods = operator.index(periods)
    result = np.full_like(x, np.nan)
    if periods > 0:
        result[periods:] = x[:-periods]
    else:
        result[: periods or None] = x[-periods:]
    return result


def _by_operator(name: str) -> Function:
    return lambda x, other: getattr(x, f"__{name}__")(other)


# These take bare tensors and keep the labels. Parameters have pandas' names.
_METHODS: dict[str, Function] = {
    **{name: _by_operator(name) for name in (*_ARITHMETIC, *_COMPARISONS)},
    **{f"r{name}": _by_operator(f"r{name}") for name in _ARITHMETIC},
    "subtract": _by_operator("sub"),
    "multiply": _by_operator("mul"),
    "div": _by_operator("truediv"),
    "divide": _by_operator("truediv"),
    "rdiv": _by_operator("rtruediv"),
    "abs": abs,
    "astype": lambda x, dtype, copy=True: x.astype(dtype, copy=copy),
    "copy": lambda x, deep=True: x.copy() if deep else refuse("a shallow copy"),
    "round": lambda x, decimals=0: x.round(decimals),
    "clip": _clip,
    "isna": _missing,
    "isnull": _missing,
    "notna": lambda x: ~_missing(x),
    "notnull": lambda x: ~_missing(x),
    "where": _where,
    "mask": lambda x, cond, other=np.nan: _where(x, ~cond, other),
    "fillna": lambda x, value: _where(x, ~_missing(x), value),
    "cumsum": _accumulating(np.cumsum, 0),
    "cumprod": _accumulating(np.cumprod, 1),
    "shift": _shift,
    "diff": lambda x, periods=1: x - _shift(x, periods),
}


def _call_method(name: str, x: PandasTensor, /, *args: object, **kwargs: object) -> object:
    try:
        inspect.signature(_METHODS[name]).bind(x, *args, **kwargs)
    except TypeError:
        refuse(f"{name} with these arguments")
    if any(is_pandas(given) or isinstance(given, dict) for given in (*args, *kwargs.values())):
        refuse(f"{name} with labelled values from outside")
    if x._labels.dtypes and name not in ("abs", "astype", "copy", "round", "clip"):
        refuse(f"{name} of a DataFrame whose columns differ in dtype")
    return _elementwise(_METHODS[name], x, *args, **kwargs)


class _Columns:
    """A traced DataFrame that also has columns of text or dates, so that it is not one array."""

    def __init__(self, numbers: PandasTensor) -> None:
        self._numbers = numbers

    def __getitem__(self, key: object) -> object:
        return self._numbers[key]

    def __len__(self) -> int:
        return len(self._numbers)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._numbers[name] if name in self._numbers._labels.columns else self.__array__()

    def __array__(self, *_: object, **__: object) -> NoReturn:
        refuse("a DataFrame that has columns without numbers")
