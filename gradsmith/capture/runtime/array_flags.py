"""What an array says about its memory (`.base`, `.flags`), and changes to the array object itself.

A graph holds values, not memory. So answers are given only for arrays that the function made by a
call which surely allocates, and for plain views of those. Any other is refused.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import weakref
from collections.abc import Callable, Iterable
from types import NoneType
from typing import NamedTuple, NoReturn, TypeVar

import numpy as np

from gradsmith.capture.runtime.values import real_value
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import Function, TensorType
from gradsmith.symbolic.tracer.scope import Storage, current_scope
from gradsmith.symbolic.tracer.tensor import Form, Tensor, View, as_tensor
from gradsmith.symbolic.tracer.views import IndexView, ReshapeView, TransposeView, layout_of

T = TypeVar("T")

# Besides ufuncs and operators. Many other calls give a view of a temporary.
ALLOCATING = frozenset({
    "array", "asarray", "astype", "copy", "zeros", "ones", "empty", "full", "eye", "arange",
    "zeros_like", "ones_like", "empty_like", "full_like", "concatenate", "stack", "where",
})  # fmt: skip
_WITHOUT_MEMORY = (int, float, complex, np.generic, list, str, type, np.dtype, enum.Enum, NoneType)
_LONG_NAMES = {
    "C": "C_CONTIGUOUS", "CONTIGUOUS": "C_CONTIGUOUS", "F": "F_CONTIGUOUS",
    "FORTRAN": "F_CONTIGUOUS", "W": "WRITEABLE", "O": "OWNDATA", "A": "ALIGNED",
}  # fmt: skip


class Locked(NamedTuple):
    """The whole of an array after `setflags(write=False)`. Later views inherit it, as in NumPy."""

    def read(self, base: Tensor) -> Tensor:
        return base

    def write(self, base: Tensor, value: Tensor) -> Tensor:
        raise ValueError("assignment destination is read-only")

    def lay_out(self, base: np.ndarray) -> np.ndarray:
        return base


@dataclasses.dataclass
class _Owner:
    """The array that owns some memory, which must be remade if only its views are still alive."""

    tensor: weakref.ref[Tensor]
    type: TensorType
    views: tuple[View, ...] = ()


_OWNERS: weakref.WeakKeyDictionary[Storage, _Owner] = weakref.WeakKeyDictionary()


def allocated(result: T, operands: Iterable[object]) -> T:
    """The result of a ufunc, an operator or an `ALLOCATING` call, noted as owning its memory."""
    if not isinstance(result, Tensor) or result._dressing:
        return result
    if result._form is not Form.ARRAY or result._views:
        return result
    storage = result._storage
    given = [x for item in operands for x in (item if type(item) is tuple else [item])]
    is_given = any(
        x._storage is storage if isinstance(x, Tensor) else not isinstance(x, _WITHOUT_MEMORY)
        for x in given
    )
    if not (is_given or storage.links):
        _OWNERS[storage] = _Owner(weakref.ref(result), result._type)
    return result


def _refuse(what: str) -> NoReturn:
    raise TraceError(
        f"{what} depends on how this array lies in memory, which is not known while tracing; "
        "call .copy() on it first"
    )


def _owns_data(x: Tensor, what: str) -> bool:
    plain_views = IndexView | ReshapeView | TransposeView | Locked
    if x._storage not in _OWNERS or not all(isinstance(view, plain_views) for view in x._views):
        _refuse(what)
    owner = _OWNERS[x._storage]
    if owner.tensor() is x:
        return True
    # Some calls give the array itself where a view would change nothing.
    own_views = x._views[len(owner.views) :]
    if x._type == owner.type and not any(isinstance(view, IndexView) for view in own_views):
        _refuse(what)
    return False


def base(x: Tensor) -> Tensor | None:
    if x._form is Form.SCALAR or _owns_data(x, ".base"):
        return None
    owner = _OWNERS[x._storage]
    found = owner.tensor()
    if found is None:
        found = Tensor(x._storage.node, Form.ARRAY)
        found._storage, found._type, found._views = x._storage, owner.type, owner.views
        owner.tensor = weakref.ref(found)
    return found


def shares_memory(a: object, b: object) -> bool:
    """`np.shares_memory` and `np.may_share_memory`, where the two agree."""
    if any(isinstance(x, Tensor) and x._form is not Form.ARRAY for x in (a, b)):
        return False
    one, other = as_tensor(a), as_tensor(b)
    if one._storage is other._storage:
        views = (*one._views, *other._views)
        are_whole = all(isinstance(view, ReshapeView | TransposeView | Locked) for view in views)
        if (a is b or are_whole) and type(one._type.size) is int:
            return one._type.size > 0
    elif other._storage not in one._storage.may_be():
        # An older array might be what a loop's variable holds in some later iteration.
        scope = current_scope()
        if scope and any(x._storage in _OWNERS and scope.owns(x._storage) for x in (one, other)):
            return False
    _refuse("whether it shares memory")


def _change(x: Tensor, what: str, kind: TensorType, views: tuple[View, ...]) -> None:
    """Let the same object show its memory differently, which no branch or loop could undo."""
    scope, owner = current_scope(), _OWNERS.get(x._storage)
    if not (owner and owner.tensor() is x and scope and scope.owns(x._storage)):
        raise TraceError(
            f"{what} is supported only on a new array, in the function, branch or loop body that "
            "made it; call .copy() on it first"
        )
    x._type, x._views, x._seen = kind, views, None
    owner.type, owner.views = kind, views


def setflags(x: Tensor, write: object = None, align: object = None, uic: object = None) -> None:
    if align is not None or uic is not None:
        raise TraceError("setflags is supported on a traced array only with `write`")
    if write is None:
        return
    views = tuple(view for view in x._views if not isinstance(view, Locked))
    _change(x, "setflags", x._type, views if write else (*views, Locked()))


class Flags:
    """`x.flags`."""

    __slots__ = ("_array",)
    _array: Tensor

    def __init__(self, x: Tensor) -> None:
        object.__setattr__(self, "_array", x)

    def __getitem__(self, key: str) -> bool:
        x, name, what = self._array, _LONG_NAMES.get(key, key), f"the flag {key}"
        np.empty(0).flags[key]  # NumPy's own KeyError
        owns_data = _owns_data(x, what)
        if name == "OWNDATA":
            return owns_data
        if name == "WRITEABLE":
            return not any(isinstance(view, Locked) for view in x._views)
        if name == "ALIGNED":
            return True
        layout = layout_of(x)
        if layout is None or name not in ("C_CONTIGUOUS", "F_CONTIGUOUS"):
            _refuse(what)
        return layout.flags[name]

    def __getattr__(self, name: str) -> bool:
        getattr(np.empty(0).flags, name)  # NumPy's own AttributeError
        return self[name.upper()] if name != "num" else _refuse("flags.num")

    def __setitem__(self, key: str, value: object) -> None:
        if _LONG_NAMES.get(key, key) != "WRITEABLE":
            raise TraceError(f"setting the flag {key} of a traced array is not supported")
        setflags(self._array, bool(value))

    def __setattr__(self, name: str, value: object) -> None:
        self[name.upper()] = value


def set_attribute(x: Tensor, name: str, value: object) -> None:
    """`x.name = value`."""
    is_array = x._form is Form.ARRAY
    if x._dressing or (is_array and name in ("dtype", "strides", "data")):
        raise TraceError(f"setting .{name} of a traced array is not supported; make a new array")
    if not (is_array and name in ("flat", "real", "imag", "shape")):
        setattr(real_value(x, np.zeros((), x.dtype)), name, None)  # raises NumPy's own error
    elif name == "flat":
        x.flat[:] = value
    elif name == "shape":
        view = x.reshape(value)
        if view._storage is not x._storage:
            _refuse("setting .shape")
        _change(x, "setting .shape", view._type, view._views)
    elif name == "imag" and x.dtype.kind != "c":
        raise TypeError("array does not have imaginary part to set")
    else:
        getattr(x, name)[...] = value


def _allocating_method(name: str, x: Tensor) -> Function:
    return lambda *args, **kwargs: allocated(getattr(x, name)(*args, **kwargs), [x])


ATTRIBUTES: dict[str, Callable[[Tensor], object]] = {
    "base": base,
    "flags": Flags,
    "setflags": lambda x: functools.partial(setflags, x),
    "copy": functools.partial(_allocating_method, "copy"),
    "astype": functools.partial(_allocating_method, "astype"),
}
