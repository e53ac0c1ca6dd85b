"""Traced forms of Python's built-ins and of `math`. NotImplemented lets the real one run."""

from __future__ import annotations

import builtins
import cmath
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradsmith.capture.outside.freezing import getter_arguments
from gradsmith.capture.outside.recording import current_recording
from gradsmith.capture.runtime import failures, integers
from gradsmith.capture.runtime.branches import truth
from gradsmith.capture.runtime.calls import (
    INSTANCE_CALLS,
    STAND_INS,
    Function,
    callee,
    iterated,
    special_method,
)
from gradsmith.capture.runtime.iterables import Counted, python_int, traced_range
from gradsmith.capture.runtime.operators import Target, attribute, binary, item
from gradsmith.capture.runtime.values import (
    as_number,
    coerced,
    exposed,
    is_size,
    is_traced,
    plain,
    real_type,
    settled,
)
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ops.shape import cast_to, reshape_to
from gradsmith.symbolic.scipy_api.scipy_sparse import SparseOperator
from gradsmith.symbolic.tracer.path_joins import Slot, is_numeric
from gradsmith.symbolic.tracer.scope import known_value
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor
from gradsmith.symbolic.tracer.traced_ints import compile_ints_in, is_computed_from_ints
from gradsmith.symbolic.trees import flatten_tree


def stands_for(*functions: Any, only_traced: bool = True) -> Callable[[Function], Function]:
    """Register a stand-in. By default it sees only calls with a traced argument."""

    def register(stand_in: Function) -> Function:
        def on_traced(*args: Any, **kwargs: Any) -> Any:
            if not is_traced((args, kwargs)):
                return NotImplemented
            return settled(stand_in(*map(as_number, coerced(args)), **kwargs))

        STAND_INS.update(dict.fromkeys(functions, on_traced if only_traced else stand_in))
        return stand_in

    return register


def python_number(value: Any, dtype: Any) -> Tensor:
    x = as_tensor(value)
    if x._type.size != 1:
        raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
    if x.dtype.kind == "c" and np.dtype(dtype).kind != "c":
        raise TypeError("a complex number cannot be converted to a real one")
    return Tensor(cast_to(reshape_to(x, ()), dtype)._node, Form.PYTHON)


def _whole(value: Any) -> Any:
    """A Python int. One made from outside floats alone, such as int(T / dt), is compiled in."""
    result = python_number(value, np.int64)
    if is_computed_from_ints(result):
        return result
    known = known_value(as_tensor(value)._node) if as_tensor(value).dtype.kind == "f" else None
    if known is not None:
        return int(known.item())
    integers.check_conversion(as_tensor(value))
    return result


stands_for(float)(lambda x: python_number(x, np.float64))
stands_for(int, math.trunc)(_whole)
stands_for(math.floor)(lambda x: _whole(np.floor(x)))
stands_for(math.ceil)(lambda x: _whole(np.ceil(x)))
stands_for(operator.index)(python_int)
stands_for(range)(traced_range)
stands_for(bool, only_traced=False)(lambda x=False: truth(x))
stands_for(pow)(lambda x, y, mod=None: binary("pow", x, y) if mod is None else NotImplemented)
stands_for(str, repr)(lambda x: str(failures.shown(x)))
stands_for(format)(lambda x, spec="": format(failures.shown(x), spec))
stands_for(print)(lambda *values, **options: print(*map(failures.shown, values), **options))
stands_for(np.isscalar)(lambda x: isinstance(x, Tensor) and x._form is not Form.ARRAY)
stands_for(np.iterable)(lambda x: not isinstance(x, Tensor) or x.ndim > 0)
stands_for(set)(lambda items: set(map(plain, iterated(items))))
stands_for(frozenset)(lambda items: frozenset(map(plain, iterated(items))))


@stands_for(complex)
def _complex(real: Any = 0.0, imag: Any = 0.0) -> Any:
    return python_number(real + 1j * imag, np.complex128)


@stands_for(round)
def _round(x: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return _whole(np.rint(x))
    return Tensor(np.round(x, ndigits)._node, x._form)


def _as_scalar_type(kind: type, value: Any) -> Tensor:
    """`np.float64(value)`: an array is converted as by `asarray`, and anything 0-d is a scalar."""
    x = as_tensor(value)
    return x.astype(kind, copy=False) if x.ndim else Tensor(cast_to(x, kind)._node, Form.SCALAR)


for _kind in {np.dtype(code).type for code in "?bhilBHILefdFD"}:
    stands_for(_kind)(functools.partial(_as_scalar_type, _kind))


@stands_for(isinstance, only_traced=False)
def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, SparseOperator):
        return isinstance(value.empty_like(), kinds)
    if isinstance(value, Tensor) or is_size(value):
        return kinds is Tensor or issubclass(real_type(value), kinds)
    return issubclass(range, kinds) if isinstance(value, Counted) else isinstance(value, kinds)


@stands_for(type, only_traced=False)
def _type(*args: Any) -> Any:
    return real_type(args[0]) if len(args) == 1 else NotImplemented


@stands_for(len, only_traced=False)
def _len(value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim:
        return value.shape[0]
    if isinstance(value, Counted):
        return value.length
    method = special_method(value, "__len__")
    if method:
        return method()
    return len(value) if type(value) in (list, tuple, dict, set, frozenset) else NotImplemented


@stands_for(abs, only_traced=False)
def _abs(value: Any) -> Any:
    method = special_method(value, "__abs__")
    return method() if method else NotImplemented


@stands_for(getattr, only_traced=False)
def _getattr(owner: Any, name: str, *default: Any) -> Any:
    try:
        return attribute(owner, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


@stands_for(hasattr, only_traced=False)
def _hasattr(owner: Any, name: str) -> bool:
    if type(owner) is Tensor:
        return hasattr(real_type(owner), name)
    return _getattr(owner, name, _hasattr) is not _hasattr


stands_for(setattr, only_traced=False)(lambda owner, *rest: setattr(Target(owner), *rest))
stands_for(delattr, only_traced=False)(lambda owner, name: delattr(Target(owner), name))
stands_for(vars, only_traced=False)(lambda owner: attribute(owner, "__dict__"))


@stands_for(id, only_traced=False)
def _id(value: Any) -> int:
    recording = current_recording()
    if recording is not None:
        recording.pin(value)
    return id(value)


@stands_for(hash, only_traced=False)
def _hash(value: Any) -> int:
    return hash(plain(value))


def _get_attributes(getter: Any, owner: Any) -> Any:
    names, _ = getter_arguments(getter)
    found = tuple(functools.reduce(attribute, name.split("."), owner) for name in names)
    return found if len(found) > 1 else found[0]


def _get_items(getter: Any, owner: Any) -> Any:
    keys, _ = getter_arguments(getter)
    found = tuple(item(owner, key) for key in keys)
    return found if len(found) > 1 else found[0]


def _call_method(caller: Any, owner: Any) -> Any:
    (name, *args), kwargs = getter_arguments(caller)
    return callee(attribute(owner, name))(*args, **kwargs)


INSTANCE_CALLS[operator.attrgetter] = _get_attributes
INSTANCE_CALLS[operator.itemgetter] = _get_items
INSTANCE_CALLS[operator.methodcaller] = _call_method


@stands_for(next, only_traced=False)
def _next(iterator: Any, *default: Any) -> Any:
    return (
        next(iterated(iterator), *default)
        if hasattr(type(iterator), "__next__")
        else NotImplemented
    )


def _refuse(name: str, *args: Any, **kwargs: Any) -> None:
    raise TraceError(f"{name}() hides what a traced function reads; name the variables directly")


for _name in ("globals", "locals", "eval", "exec"):
    STAND_INS[getattr(builtins, _name)] = functools.partial(_refuse, _name)


@stands_for(sum, only_traced=False)
def _sum(items: Any, start: Any = 0) -> Any:
    if type(items) is Tensor and items.ndim:
        total = np.sum(items, axis=0, dtype=np.int64 if items.dtype == bool else items.dtype)
        return settled(total if type(start) is int and start == 0 else start + total)
    return functools.reduce(functools.partial(binary, "add"), iterated(items), start)


def _extreme(real: Function, reduction: Function, beats: Function) -> None:
    @stands_for(real, only_traced=False)
    def extreme(*args: Any, key: Any = None, **default: Any) -> Any:
        if len(args) == 1 and type(args[0]) is Tensor and args[0].ndim == 1 and key is None:
            return settled(reduction(args[0]))
        items = [as_number(x) for x in (iterated(args[0]) if len(args) == 1 else args)]
        keys = items if key is None else [callee(key)(x) for x in items]
        if not items:
            return real(items, **default)
        if not (is_traced(keys) and _are_alike(items) and _are_alike(keys)):
            try:  # the known parts of the keys may be enough
                return items[real(range(len(items)), key=exposed(keys).__getitem__)]
            except TraceError as error:
                raise TraceError(
                    f"{real.__name__}() by traced values can choose only among numbers, or tuples "
                    "of them; choose a position with np.argmin or np.argmax"
                ) from error
        best, best_key = items[0], keys[0]
        for other, other_key in zip(items[1:], keys[1:], strict=True):
            # Python keeps the first of two equal values, and a NaN only if it came first.
            wins = truth(_in_order(beats, other_key, best_key))
            best = _select(wins, other, best)
            best_key = best if key is None else _select(wins, other_key, best_key)
        return settled(best)


def _are_alike(items: list[Any]) -> bool:
    """Whether these are all numeric, or tuples of one kind with such items at each place."""
    if not isinstance(items[0], tuple):
        return all(map(is_numeric, items))
    has_one_form = len({flatten_tree(x)[1] for x in items}) == 1
    return has_one_form and all(map(_are_alike, map(list, zip(*items, strict=True))))


def _in_order(beats: Function, first: Any, second: Any) -> Any:
    """`beats(first, second)`, where tuples are compared at the first place that differs."""
    result: Any = False
    for a, b in reversed([*zip(flatten_tree(first)[0], flatten_tree(second)[0], strict=True)]):
        result = beats(a, b) if result is False else beats(a, b) | ((a == b) & result)
    return result


def _select(first_wins: Any, first: Any, second: Any) -> Any:
    if type(first_wins) is bool:
        return first if first_wins else second
    if isinstance(first, tuple):
        parts = map(functools.partial(_select, first_wins), first, second)
        return getattr(first, "_make", tuple)(parts)
    slot = Slot.holding(first, second)
    chosen: Any = np.where(first_wins, Tensor(slot.fit(first)), Tensor(slot.fit(second)))
    return slot.tensor(chosen._node)


_extreme(max, np.max, operator.gt)
_extreme(min, np.min, operator.lt)


def _quantifier(real: Function, reduction: Function, combine: Function, decisive: bool) -> None:
    @stands_for(real, only_traced=False)
    def quantify(items: Any) -> Any:
        if type(items) is Tensor and items.ndim == 1:
            return truth(reduction(items))
        result: Any = not decisive
        for test in map(truth, iterated(items)):
            if test is decisive:
                return decisive
            if isinstance(test, Tensor):
                result = combine(result, test)
        return truth(result)


_quantifier(any, np.any, np.logical_or, True)
_quantifier(all, np.all, np.logical_and, False)


@stands_for(sorted, only_traced=False)
def _sorted(items: Any, *, key: Any = None, reverse: bool = False) -> Any:
    found = list(iterated(items))
    keys = found if key is None else list(map(callee(key), found))
    compile_ints_in(keys)
    if not is_traced(keys) or not all(is_numeric(x) and np.ndim(x) == 0 for x in (*found, *keys)):
        return [
            found[i]
            for i in sorted(range(len(found)), key=exposed(keys).__getitem__, reverse=reverse)
        ]
    # Python keeps equal items in their order, also in reverse.
    step = -1 if reverse else 1
    values = as_tensor(items if type(items) is Tensor else found)[::step]
    order = np.argsort(values if key is None else as_tensor(keys)[::step], kind="stable")
    return list(values[order][::step])


@stands_for(np.fromfunction, only_traced=False)
def _fromfunction(function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    return callee(function)(*settled(list(np.indices(shape, dtype))), **kwargs)


@stands_for(map, only_traced=False)
def _map(function: Any, *iterables: Any) -> Any:
    return map(callee(function), *map(iterated, iterables))


@stands_for(np.ndenumerate)
def _ndenumerate(array: Any) -> Any:
    x = as_tensor(array)
    return ((index, settled(x[index])) for index in np.ndindex(x.shape))


def _special(name: str) -> Function:
    def call(*args: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(*args)

    return call


def _log(x: Any, base: Any = None) -> Any:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _hypot(*sides: Any) -> Any:
    return functools.reduce(np.hypot, sides[1:], np.abs(sides[0]))


_RENAMED = {
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "asinh": np.arcsinh,
    "acosh": np.arccosh, "atanh": np.arctanh, "atan2": np.arctan2, "pow": np.power, "log": _log,
    "hypot": _hypot, "phase": np.angle, "erf": _special("erf"), "erfc": _special("erfc"),
    "gamma": _special("gamma"), "lgamma": _special("gammaln"),
}  # fmt: skip
_SAME_NAME = (
    "exp exp2 expm1 log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh fabs copysign fmod "
    "degrees radians isnan isinf isfinite"
)


def _on_numbers(function: Function, dtype: Any, *args: Any) -> Any:
    return Tensor(function(*[python_number(x, dtype) for x in args])._node, Form.PYTHON)


for _module, _dtype in ((math, np.float64), (cmath, np.complex128)):
    for _name in (*_RENAMED, *_SAME_NAME.split()):
        if hasattr(_module, _name):
            _function = _RENAMED.get(_name) or getattr(np, _name)
            stands_for(getattr(_module, _name))(functools.partial(_on_numbers, _function, _dtype))

stands_for(math.fsum, only_traced=False)(
    lambda items: (
        math.fsum(found)
        if not is_traced(found := coerced(list(iterated(items))))
        else python_number(np.sum(as_tensor(found)), np.float64)
    )
)
stands_for(math.dist)(
    lambda p, q: python_number(np.linalg.norm(as_tensor(p) - as_tensor(q)), np.float64)
)


@stands_for(math.isclose)
def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    tolerance = np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
    return truth((a == b) | ((abs(a - b) <= tolerance) & np.isfinite(a - b)))
