"""Overloads of Python's built-ins, `math` and `copy`. NotImplemented lets the real one run."""

from __future__ import annotations

import builtins
import cmath
import copy
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradsmith.capture.outside.generators import drawing_unless
from gradsmith.capture.outside.libraries import is_users_class
from gradsmith.capture.outside.logs import Log
from gradsmith.capture.outside.objects import class_member, getter_arguments, is_size, is_traced
from gradsmith.capture.outside.reads import exposed
from gradsmith.capture.outside.recording import current_recording
from gradsmith.capture.runtime import failures, integers
from gradsmith.capture.runtime.access import Target, attribute, item
from gradsmith.capture.runtime.attempts import attempt_on_numbers
from gradsmith.capture.runtime.branches import truth
from gradsmith.capture.runtime.calls import (
    BUILTIN_OVERLOADS,
    INSTANCE_CALLS,
    callee,
    iterated,
    special_method,
)
from gradsmith.capture.runtime.iterables import Counted, python_int, traced_range
from gradsmith.capture.runtime.operators import binary
from gradsmith.capture.runtime.values import (
    Int,
    Truth,
    are_scalars,
    as_held,
    as_number,
    coerced,
    plain,
    real_type,
)
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import DTypeLike, Function
from gradsmith.symbolic.ops.shape import cast_to, reshape_to
from gradsmith.symbolic.tracer.path_joins import Slot, is_numeric
from gradsmith.symbolic.tracer.scope import known_value
from gradsmith.symbolic.tracer.stand_ins import StandIn
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_tensor, is_python_number
from gradsmith.symbolic.tracer.traced_ints import compile_ints_in, is_computed_from_ints
from gradsmith.symbolic.trees import flatten_tree

_CUSTOMISING = (
    "__copy__", "__deepcopy__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__",
    "__new__",
)  # fmt: skip


def overloads(*functions: object, only_traced: bool = True) -> Callable[[Function], Function]:
    """Register an overload. By default it sees only calls with a traced argument."""

    def register(overload: Function) -> Function:
        def on_traced(*args: object, **kwargs: object) -> object:
            if not is_traced((args, kwargs)):
                return NotImplemented
            return as_held(overload(*map(as_number, coerced(args)), **kwargs))

        BUILTIN_OVERLOADS.update(dict.fromkeys(functions, on_traced if only_traced else overload))
        return overload

    return register


def _python_number(value: Operand, dtype: DTypeLike) -> Tensor:
    x = as_tensor(value)
    if x._type.size != 1:
        raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
    if x.dtype.kind == "c" and np.dtype(dtype).kind != "c":
        raise TypeError("a complex number cannot be converted to a real one")
    return Tensor(cast_to(reshape_to(x, ()), dtype)._node, Form.PYTHON)


def _whole(value: Operand) -> Int:
    """A Python int. One made from outside floats alone, such as int(T / dt), is compiled in."""
    result = _python_number(value, np.int64)
    if is_computed_from_ints(result):
        return result
    known = known_value(as_tensor(value)._node) if as_tensor(value).dtype.kind == "f" else None
    if known is not None:
        return int(known.item())
    if as_tensor(value).dtype.kind == "f":
        attempt_on_numbers(int, [_python_number(value, np.float64)], (ValueError, OverflowError))
    integers.check_conversion(as_tensor(value))
    return result


overloads(float)(lambda x: _python_number(x, np.float64))
overloads(complex)(lambda real=0.0, imag=0.0: _python_number(real + 1j * imag, np.complex128))
overloads(int, math.trunc)(_whole)
overloads(math.floor)(lambda x: _whole(np.floor(x)))
overloads(math.ceil)(lambda x: _whole(np.ceil(x)))
overloads(operator.index)(python_int)
overloads(range)(traced_range)
overloads(bool, only_traced=False)(lambda x=False: truth(x))
overloads(pow)(lambda x, y, mod=None: binary("pow", x, y) if mod is None else NotImplemented)
overloads(str, repr)(lambda x: str(failures.shown(x)))
overloads(format)(lambda x, spec="": format(failures.shown(x), spec))
overloads(print)(lambda *values, **options: print(*map(failures.shown, values), **options))
overloads(np.isscalar)(lambda x: isinstance(x, Tensor) and x._form is not Form.ARRAY)
overloads(np.iterable)(lambda x: not isinstance(x, Tensor) or x.ndim > 0)
overloads(set)(lambda items: set(map(plain, iterated(items))))
overloads(frozenset)(lambda items: frozenset(map(plain, iterated(items))))


@overloads(divmod)
def _divmod(x: object, y: object) -> object:
    if is_python_number(x) and is_python_number(y):
        attempt_on_numbers(divmod, (x, y), [ZeroDivisionError])
    return NotImplemented


@overloads(round)
def _round(x: Tensor, ndigits: int | None = None) -> Int:
    if ndigits is None:
        return _whole(np.rint(x))
    return Tensor(np.round(x, ndigits)._node, x._form)


def _as_scalar_type(kind: type, value: Operand) -> Tensor:
    """`np.float64(value)`: an array is converted as by `asarray`, and anything 0-d is a scalar."""
    x = as_tensor(value)
    return x.astype(kind, copy=False) if x.ndim else Tensor(cast_to(x, kind)._node, Form.SCALAR)


for _kind in {np.dtype(code).type for code in "?bhilBHILefdFD"}:
    overloads(_kind)(functools.partial(_as_scalar_type, _kind))


@overloads(isinstance, only_traced=False)
def _isinstance(value: object, kinds: type | tuple[type, ...]) -> bool:
    if isinstance(value, StandIn):
        return issubclass(value.real_type, kinds)
    if isinstance(value, Tensor) or is_size(value):
        return kinds is Tensor or issubclass(real_type(value), kinds)
    return issubclass(value.kind, kinds) if isinstance(value, Counted) else isinstance(value, kinds)


@overloads(type, only_traced=False)
def _type(*args: object) -> object:
    if len(args) != 1:
        return NotImplemented
    return args[0].kind if isinstance(args[0], Counted) else real_type(args[0])


@overloads(len, only_traced=False)
def _len(value: Any) -> object:
    if isinstance(value, Tensor) and value.ndim:
        return value.shape[0]
    if isinstance(value, Counted):
        return value.length
    if type(value) is Log:
        return value.length()
    method = special_method(value, "__len__")
    if method:
        return method()
    return len(value) if type(value) in (list, tuple, dict, set, frozenset) else NotImplemented


@overloads(abs, only_traced=False)
def _abs(value: object) -> object:
    method = special_method(value, "__abs__")
    return method() if method else NotImplemented


@overloads(getattr, only_traced=False)
def _getattr(owner: object, name: str, *default: object) -> object:
    if default and type(owner) is Tensor and not hasattr(real_type(owner), name):
        return default[0]
    try:
        return attribute(owner, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


@overloads(hasattr, only_traced=False)
def _hasattr(owner: object, name: str) -> bool:
    if type(owner) is Tensor:
        return hasattr(real_type(owner), name)
    return _getattr(owner, name, _hasattr) is not _hasattr


overloads(setattr, only_traced=False)(lambda owner, *rest: setattr(Target(owner), *rest))
overloads(delattr, only_traced=False)(lambda owner, name: delattr(Target(owner), name))
overloads(hash, only_traced=False)(lambda value: hash(plain(value)))
overloads(vars, only_traced=False)(lambda owner: attribute(owner, "__dict__"))


@overloads(id, only_traced=False)
def _id(value: object) -> int:
    current_recording().pin(value)
    return id(value)


def _get(read: Function, getter: object, owner: object) -> object:
    found = tuple(read(owner, key) for key in getter_arguments(getter)[0])
    return found if len(found) > 1 else found[0]


def _dotted_attribute(owner: object, name: str) -> object:
    return functools.reduce(attribute, name.split("."), owner)


def _call_method(caller: object, owner: object) -> object:
    (name, *args), kwargs = getter_arguments(caller)
    return callee(attribute(owner, name))(*args, **kwargs)


INSTANCE_CALLS[operator.attrgetter] = functools.partial(_get, _dotted_attribute)
INSTANCE_CALLS[operator.itemgetter] = functools.partial(_get, item)
INSTANCE_CALLS[operator.methodcaller] = _call_method


@overloads(next, only_traced=False)
def _next(iterator: object, *default: object) -> object:
    if not hasattr(type(iterator), "__next__"):
        return NotImplemented
    return next(iterated(iterator), *default)


def _refuse(name: str, *args: object, **kwargs: object) -> None:
    raise TraceError(f"{name}() hides what a traced function reads; name the variables directly")


for _name in ("globals", "locals", "eval", "exec"):
    BUILTIN_OVERLOADS[getattr(builtins, _name)] = functools.partial(_refuse, _name)


@overloads(sum, only_traced=False)
def _sum(items: object, start: Operand = 0) -> object:
    if type(items) is Tensor and items.ndim:
        total = np.sum(items, axis=0, dtype=np.int64 if items.dtype == bool else items.dtype)
        return as_held(total if type(start) is int and start == 0 else start + total)
    return functools.reduce(functools.partial(binary, "add"), iterated(items), start)


@overloads(math.prod)
def _product(items: object, *, start: Operand = 1) -> object:
    """Python ints go through the operator, which sees that 64 bits will hold them."""
    if not isinstance(items, list | tuple) or not all(map(integers.is_python_int, items)):
        return NotImplemented
    return functools.reduce(functools.partial(binary, "mul"), iterated(items), start)


def _extreme(real: Function, reduction: Function, beats: Function) -> None:
    @overloads(real, only_traced=False)
    def extreme(*args: object, key: Function | None = None, **default: object) -> object:
        if len(args) == 1 and type(args[0]) is Tensor and args[0].ndim == 1 and key is None:
            return as_held(reduction(args[0]))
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
        return as_held(best)


def _are_alike(items: list[object]) -> bool:
    """Whether these are all numeric, or tuples of one kind with such items at each place."""
    if not isinstance(items[0], tuple):
        return all(map(is_numeric, items))
    has_one_form = len({flatten_tree(x)[1] for x in items}) == 1
    return has_one_form and all(map(_are_alike, map(list, zip(*items, strict=True))))


def _in_order(beats: Function, first: object, second: object) -> Truth:
    """`beats(first, second)`, where tuples are compared at the first place that differs."""
    result: Any = False
    for a, b in reversed([*zip(flatten_tree(first)[0], flatten_tree(second)[0], strict=True)]):
        result = beats(a, b) if result is False else beats(a, b) | ((a == b) & result)
    return result


def _select(first_wins: Truth, first: object, second: Any) -> object:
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
    @overloads(real, only_traced=False)
    def quantify(items: object) -> Truth:
        if type(items) is Tensor and items.ndim == 1:
            return truth(reduction(items))
        result: Any = not decisive
        tests = map(truth, iterated(items))
        while True:
            with drawing_unless(result == decisive, current_recording().generators):
                test = next(tests, None)
            if test is None:
                return truth(result)
            if test is decisive:
                return decisive
            if isinstance(test, Tensor):
                result = combine(result, test)


_quantifier(any, np.any, np.logical_or, True)
_quantifier(all, np.all, np.logical_and, False)


@overloads(sorted, only_traced=False)
def _sorted(items: object, *, key: object = None, reverse: bool = False) -> object:
    found = list(iterated(items))
    keys = found if key is None else list(map(callee(key), found))
    compile_ints_in(keys)
    if not is_traced(keys) or not are_scalars([*found, *keys]):
        positions = sorted(range(len(found)), key=exposed(keys).__getitem__, reverse=reverse)
        return [found[i] for i in positions]
    # Python keeps equal items in their order, also in reverse.
    step = -1 if reverse else 1
    values = as_tensor(items if type(items) is Tensor else found)[::step]
    order = np.argsort(values if key is None else as_tensor(keys)[::step], kind="stable")
    return list(values[order][::step])


@overloads(np.fromfunction, only_traced=False)
def _fromfunction(
    function: object, shape: object, *, dtype: DTypeLike = float, **kwargs: object
) -> object:
    return callee(function)(*as_held(list(np.indices(shape, dtype))), **kwargs)


@overloads(map, only_traced=False)
def _map(function: object, *iterables: object) -> object:
    return map(callee(function), *map(iterated, iterables))


@overloads(np.ndenumerate)
def _ndenumerate(array: Operand) -> object:
    x = as_tensor(array)
    return ((index, as_held(x[index])) for index in np.ndindex(x.shape))


def _special(name: str) -> Function:
    def call(*args: Tensor) -> Tensor:
        import scipy.special

        return getattr(scipy.special, name)(*args)

    return call


def _log(x: Tensor, base: Tensor | None = None) -> Tensor:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _hypot(*sides: Tensor) -> Tensor:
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


def _on_numbers(real: Function, function: Function, dtype: DTypeLike, *args: Operand) -> Tensor:
    numbers = [_python_number(x, dtype) for x in args]
    if not real.__name__.startswith("is"):
        attempt_on_numbers(real, numbers, (ValueError, OverflowError, ZeroDivisionError))
    return Tensor(function(*numbers)._node, Form.PYTHON)


for _module, _dtype in ((math, np.float64), (cmath, np.complex128)):
    for _name in (*_RENAMED, *_SAME_NAME.split()):
        if hasattr(_module, _name):
            _function = _RENAMED.get(_name) or getattr(np, _name)
            _real = getattr(_module, _name)
            overloads(_real)(functools.partial(_on_numbers, _real, _function, _dtype))


@overloads(math.fsum, only_traced=False)
def _fsum(items: object) -> float | Tensor:
    terms = coerced(list(iterated(items)))
    return _python_number(np.sum(as_tensor(terms)), float) if is_traced(terms) else math.fsum(terms)


@overloads(math.isclose)
def _isclose(a: Tensor, b: Tensor, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Truth:
    tolerance = np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
    return truth((a == b) | ((abs(a - b) <= tolerance) & np.isfinite(a - b)))


@overloads(math.dist)
def _dist(p: Operand, q: Operand) -> Tensor:
    return _python_number(np.linalg.norm(as_tensor(p) - as_tensor(q)), np.float64)


def _attributes(value: object) -> dict[str, object] | None:
    """All that an instance holds, as traced code sees it; None if it is copied in its own way."""
    kind = type(value)
    has_only_dict = hasattr(value, "__dict__") and not class_member(kind, "__slots__")
    if not (is_users_class(kind) and has_only_dict):
        return None
    if any(class_member(kind, name) is not class_member(object, name) for name in _CUSTOMISING):
        return None
    recording = current_recording()
    return recording.adopt_attributes(value) if recording.origin(value) else vars(value)


@overloads(copy.copy, only_traced=False)
def _shallow(x: object) -> object:
    attributes = _attributes(x)
    if attributes is None:
        return NotImplemented
    result = object.__new__(type(x))
    current_recording().strangers.made.add(result)
    vars(result).update(attributes)
    return result


@overloads(copy.deepcopy, only_traced=False)
def _deep(x: object, memo: dict[int, Any] | None = None) -> object:
    memo = {} if memo is None else memo
    if id(x) in memo:
        return memo[id(x)]
    attributes = _attributes(x)
    if attributes is not None:
        memo[id(x)] = object.__new__(type(x))
        current_recording().strangers.made.add(memo[id(x)])
        vars(memo[id(x)]).update({name: _deep(item, memo) for name, item in attributes.items()})
    elif type(x) is list:
        memo[id(x)] = []
        memo[id(x)].extend([_deep(item, memo) for item in x])
    elif type(x) is dict:
        memo[id(x)] = {}
        memo[id(x)].update({_deep(key, memo): _deep(item, memo) for key, item in x.items()})
    elif type(x) is tuple:
        memo[id(x)] = tuple(_deep(item, memo) for item in x)
    else:
        memo[id(x)] = as_held(copy.deepcopy(exposed(x), memo))
    return memo[id(x)]
