"""`is` between stand-ins, whose own identity says nothing about the objects that they stand for."""

from __future__ import annotations

import enum
from typing import Any

from gradsmith.capture.outside.recording import current_recording
from gradsmith.capture.runtime.values import real_type
from gradsmith.capture.tracing import COMPILATION, original_of
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.tracer.tensor import Form, Tensor
from gradsmith.symbolic.trees import LEAF, flatten_tree


def is_same(left: Any, right: Any) -> Any:
    if isinstance(left, enum.Enum) and isinstance(right, enum.Enum):
        return left is right  # members are guarded by identity where they are read
    recording = current_recording()
    origins = [recording and recording.origin(x) for x in (left, right)]
    if recording and origins[0] and origins[1]:
        recording.guards.require(f"({origins[0].path} is {origins[1].path}) is {left is right}")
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


def _is_same_value(left: Any, right: Any) -> bool:
    kinds = real_type(left), real_type(right)
    is_member = any(issubclass(kind, enum.IntEnum) for kind in kinds)  # traced as a plain int
    if not (is_member or kinds[0] is kinds[1]):
        return False
    tensors = [x for x in (left, right) if isinstance(x, Tensor)]
    if len(tensors) == 2 and right._storage in (left._storage.links or ()):
        raise TraceError("whether these are one array is known only at run time; use a flag")
    if len(tensors) == 2 and left._dressing and right._dressing:
        raise TraceError("`is` cannot be traced between pandas objects; pass a flag")
    answer = _are_same_inputs([(left, right)])
    if answer is None and tensors[0]._form is not Form.ARRAY:
        raise TraceError("`is` cannot be traced on a number; use `==`, or np.isnan")
    return bool(answer)


def _hold_same_inputs(left: Any, right: Any) -> bool:
    (ones, structure), (others, other_structure) = flatten_tree(left), flatten_tree(right)
    if structure == LEAF or structure != other_structure:
        return False
    pairs = [(original_of(a), original_of(b)) for a, b in zip(ones, others, strict=True)]
    return bool(_are_same_inputs([(a, b) for a, b in pairs if a is not b]))


def _are_same_inputs(pairs: list[tuple[Any, Any]]) -> bool | None:
    """Whether each pair is one object in this call; None unless all are inputs or floats."""
    compilation = COMPILATION.get()
    sides = [x for pair in pairs for x in pair]
    are_whole = all(type(x) is float or (isinstance(x, Tensor) and not x._views) for x in sides)
    if compilation is None or not pairs or not are_whole:
        return None
    sides = [getattr(x, "_storage", x) for x in sides]
    return compilation.are_same_objects(tuple(zip(sides[::2], sides[1::2], strict=True)))
