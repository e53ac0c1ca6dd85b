"""Operators in converted code."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradsmith.capture.outside.libraries import is_sparse
from gradsmith.capture.outside.logs import Log
from gradsmith.capture.outside.objects import class_member, is_container, is_size, is_traced
from gradsmith.capture.outside.reads import exposed
from gradsmith.capture.outside.recording import current_recording
from gradsmith.capture.pandas_objects import PandasTensor, is_pandas
from gradsmith.capture.runtime import failures, integers
from gradsmith.capture.runtime.array_flags import allocated
from gradsmith.capture.runtime.attempts import attempt_on_numbers
from gradsmith.capture.runtime.branches import negation, short_circuit, truth
from gradsmith.capture.runtime.calls import iterated, special_method
from gradsmith.capture.runtime.sparse_calls import (
    about_to_hold_traced,
    has_traced_form,
    is_varying,
    traced_form,
    works_in_place,
)
from gradsmith.capture.runtime.state import about_to_change
from gradsmith.capture.runtime.values import (
    Truth,
    as_frame,
    as_held,
    as_number,
    coerced,
    for_plain_array,
    plain,
    real_type,
)
from gradsmith.capture.tracing import COMPILATION, original_of
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer.path_joins import is_numeric
from gradsmith.symbolic.tracer.stand_ins import StandIn
from gradsmith.symbolic.tracer.substitutes import substitute_for
from gradsmith.symbolic.tracer.tensor import Form, Tensor, is_python_number
from gradsmith.symbolic.trees import LEAF, flatten_tree

_NUMBERS = (int, float, bool)
_KEEP_SIZES = ("add", "sub", "mul", "floordiv", "mod")
_MAY_FAIL = ("truediv", "floordiv", "mod", "pow")
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


def binary(name: str, left: object, right: object, in_place: bool = False) -> object:
    operate = getattr(operator, f"__i{name}__" if in_place else f"__{name}__")
    if type(left) in _NUMBERS and type(right) in _NUMBERS:
        return operate(left, right)
    methods = [(left, f"i{name}", right)] if in_place else []
    methods += [(left, name, right), (right, _MIRRORED.get(name, f"r{name}"), left)]
    for owner, method_name, other in methods:
        method = special_method(owner, f"__{method_name}__")
        result = method(other) if method else NotImplemented
        if result is not NotImplemented:
            return result
    if name not in _KEEP_SIZES or not all(type(x) is int or is_size(x) for x in (left, right)):
        left, right = as_number(left), as_number(right)
    if integers.is_python_int(left) and integers.is_python_int(right):
        left, right = as_held(left), as_held(right)  # a loop may have listed known ones
    if isinstance(left, str) and name == "mod" and is_traced(right):
        return failures.percent_formatted(left, right)
    if isinstance(left, Tensor | StandIn) or isinstance(right, Tensor | StandIn):
        return allocated(as_held(_traced_binary(name, operate, left, right)), (left, right))
    if is_container(left) and name not in _MIRRORED:  # joining and repeating look at no item
        if in_place and not isinstance(left, tuple):
            about_to_change(left)
        return operate(left, right if is_container(right) else exposed(right))
    result = operate(exposed(left), exposed(right))
    return result if result is left else as_held(result)


def _traced_binary(name: str, operate: Function, left: Any, right: Any) -> object:
    if name == "mul":  # `[0.0] * n` repeats the list
        for sequence, count in ((left, right), (right, left)):
            is_number = isinstance(count, Tensor) and count._form is not Form.ARRAY
            if isinstance(sequence, list | tuple | str) and is_number:
                return sequence * operator.index(count)
    if isinstance(left, list) and operate is operator.iadd:
        about_to_change(left)
        return operate(left, iterated(right))
    if is_sparse(left) and is_varying(right) and works_in_place(operate, left, right):
        about_to_hold_traced(left)
    if has_traced_form(left) or has_traced_form(right):
        left, right = (traced_form(exposed(x)) if has_traced_form(x) else x for x in (left, right))
    elif is_pandas(left) or is_pandas(right):
        left, right = (as_frame(x) if is_pandas(x) else x for x in (left, right))
    if name in _MAY_FAIL and is_python_number(left) and is_python_number(right):
        attempt_on_numbers(operate, (left, right), (ZeroDivisionError, OverflowError))
    integers.check_range(name, left, right)
    if not isinstance(left, Tensor):
        operate = substitute_for(class_member(type(left), f"__{name}__")) or operate
    return operate(exposed(left), exposed(right))


def in_place(name: str, left: object, right: object) -> object:
    if type(left) is Log and name == "add":
        in_place(name, left.added, right)
        return left
    if type(left) is set:
        about_to_change(left)
    if type(left) is np.ndarray and isinstance(right, Tensor):
        right = for_plain_array(right)
    return binary(name, left, right, in_place=True)


def unary(name: str, value: object) -> object:
    method = special_method(value, f"__{name}__")
    if method:
        return method()
    return allocated(as_held(getattr(operator, name)(exposed(value))), [value])


def compare(
    names: tuple[str, ...], left: object, right: object, *rest: Callable[[], object]
) -> object:
    result = _compare(names[0], left, right)
    if not rest:
        return result
    return short_circuit(True, result, lambda: compare(names[1:], right, rest[0](), *rest[1:]))


def _compare(name: str, left: object, right: object) -> Any:
    if name in ("is not", "not in"):
        return negation(_compare(name.replace("not", "").strip(), left, right))
    if name == "in":
        return _contains(right, left)
    return _is_same(left, right) if name == "is" else binary(name, left, right)


def _contains(container: Any, value: object) -> Truth:
    method = special_method(container, "__contains__")
    if method:
        return truth(method(value))
    if isinstance(container, PandasTensor):
        return plain(value) in container
    if isinstance(container, Tensor):
        return truth(np.any(container == coerced(value)))
    if isinstance(value, Tensor) and not value.ndim:
        numbers = [x for x in iterated(container) if is_numeric(x)]
        return truth(functools.reduce(np.logical_or, [value == x for x in numbers], False))
    if isinstance(container, dict | set | frozenset):
        current_recording().freeze(container)
        return plain(value) in container
    return plain(value) in exposed(container)


def _is_same(left: object, right: object) -> Truth:
    """`is`, where a stand-in's own identity says nothing about the object that it stands for."""
    if isinstance(left, enum.Enum) and isinstance(right, enum.Enum):
        return left is right  # members are guarded by identity where they are read
    recording = current_recording()
    one, another = recording.origin(left), recording.origin(right)
    if one and another:
        recording.guards.require(f"({one.path} is {another.path}) is {left is right}")
        return left is right
    for flag, other in ((left, right), (right, left)):
        if isinstance(flag, Tensor) and flag._form is Form.PYTHON and type(other) is bool:
            return flag.dtype == bool and flag == other
    left, right = original_of(left), original_of(right)
    if left is right:
        return True
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        return _is_same_value(left, right)
    if type(left) is type(right) and _hold_same_inputs(left, right):
        raise TraceError(
            f"`is` cannot tell whether two arguments of type {type(left).__name__} that hold the "
            "very same numbers are one object; compare their positions instead"
        )
    return False


def _is_same_value(left: object, right: object) -> bool:
    kinds = real_type(left), real_type(right)
    is_member = any(issubclass(kind, enum.IntEnum) for kind in kinds)  # traced as a plain int
    if not (is_member or kinds[0] is kinds[1]):
        return False
    tensors = [x for x in (left, right) if isinstance(x, Tensor)]
    if len(tensors) == 2 and tensors[1]._storage in (tensors[0]._storage.links or ()):
        raise TraceError("whether these are one array is known only at run time; use a flag")
    if len(tensors) == 2 and all(x._dressing for x in tensors):
        raise TraceError("`is` cannot be traced between pandas objects; pass a flag")
    answer = _are_same_inputs([(left, right)])
    if answer is None and tensors[0]._form is not Form.ARRAY:
        raise TraceError("`is` cannot be traced on a number; use `==`, or np.isnan")
    return bool(answer)


def _hold_same_inputs(left: object, right: object) -> bool:
    (ones, structure), (others, other_structure) = flatten_tree(left), flatten_tree(right)
    if structure == LEAF or structure != other_structure:
        return False
    pairs = [(original_of(a), original_of(b)) for a, b in zip(ones, others, strict=True)]
    return bool(_are_same_inputs([(a, b) for a, b in pairs if a is not b]))


def _are_same_inputs(pairs: list[tuple[object, object]]) -> bool | None:
    """Whether each pair is one object in this call; None unless all are inputs or floats."""
    compilation = COMPILATION.get()
    sides = [x for pair in pairs for x in pair]
    are_whole = all(type(x) is float or (isinstance(x, Tensor) and not x._views) for x in sides)
    if compilation is None or not pairs or not are_whole:
        return None
    sides = [getattr(x, "_storage", x) for x in sides]
    return compilation.are_same_objects(tuple(zip(sides[::2], sides[1::2], strict=True)))
