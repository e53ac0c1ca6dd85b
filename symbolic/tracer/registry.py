"""Which function stands in for each NumPy or SciPy call on tensors.

Calls are registered by dotted name, so that naming one of SciPy's does not import SciPy.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.tracer.library_signatures import without_defaults
from gradsmith.symbolic.tracer.public_names import public_name
from gradsmith.symbolic.tracer.scope import known_value

Function = TypeVar("Function", bound=Callable[..., Any])

OVERLOADS: dict[str, Callable[..., Any]] = {}
METHODS: dict[str, Callable[..., Any]] = {}
PROPERTIES: dict[str, Callable[..., Any]] = {}
UFUNC_METHODS: dict[str, Callable[..., Any]] = {}  # "reduce" and its kin; they take the ufunc first

_by_object: dict[Any, str] = {}
_unresolved: dict[str, list[str]] = {}  # module name -> names waiting for its import


def overloads(*names: str, method: str | None = None) -> Callable[[Function], Function]:
    """Register the function as the traced form of the named calls, and of an ndarray method.

    It takes the arguments that it supports; any other is refused. An `out=` that it does not
    take is handled for it.
    """

    def register(function: Function) -> Function:
        for name in names:
            OVERLOADS[name] = function
            parts = name.split(".")
            module = ".".join(parts[:2]) if len(parts) > 2 else parts[0]
            _unresolved.setdefault(module, []).append(name)
        if method:
            METHODS[method] = function
        return function

    return register


def overloads_property(name: str) -> Callable[[Function], Function]:
    """Register the function as an ndarray attribute such as `T`."""

    def register(function: Function) -> Function:
        PROPERTIES[name] = function
        return function

    return register


def name_of(function: Any) -> str | None:
    """The name under which a library function is registered, if it is."""
    for module in [module for module in list(_unresolved) if module in sys.modules]:
        for name in _unresolved.get(module, ()):
            found: Any = sys.modules[module]
            for part in name[len(module) + 1 :].split("."):
                found = getattr(found, part, None)  # this version of the library may lack it
            if found is not None:
                _by_object.setdefault(found, name)
        _unresolved.pop(module, None)
    try:
        return _by_object.get(function) or _by_object.get(getattr(function, "__func__", None))
    except TypeError:
        return None


_signature = functools.cache(inspect.signature)


def _call(
    name: str, spelling: Callable[..., Any], real: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    signature = _signature(spelling)
    out = None if "out" in signature.parameters else kwargs.pop("out", None)
    try:
        result = spelling(*args, **kwargs)
    except TraceError as refusal:
        result = _on_constants(refusal, real, args, kwargs)
    except TypeError:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            unfit = TraceError(f"{name} cannot be traced with these arguments: {error}")
        else:
            raise
        required, optional = without_defaults(real, args, kwargs) or (args, kwargs)
        if len(required) != len(args) or optional.keys() != kwargs.keys():
            result = _call(name, spelling, real, *required, **optional)
        else:
            result = _on_constants(unfit, real, args, kwargs)
    if out is None:
        return result
    from gradsmith.symbolic.tracer.views import write_out

    return write_out(result, out)


def not_supported(name: str) -> str:
    return (
        f"{name} is not supported on traced values; write it with supported calls, or wrap it "
        "with gs.define_op"
    )


def _on_constants(
    refusal: TraceError | None, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Run a call that cannot be traced for real, or raise `refusal` if it has traced arguments."""
    from gradsmith.symbolic.tracer.tensor import Tensor
    from gradsmith.symbolic.trees import flatten_tree

    leaves, structure = flatten_tree((tuple(args), dict(kwargs)))
    if any(isinstance(leaf, Tensor) and known_value(leaf._node) is None for leaf in leaves):
        raise refusal or TraceError(not_supported(public_name(function))) from None
    arrays = [np.asarray(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    for leaf, array in zip(leaves, arrays, strict=True):
        if leaf is not array:
            array.flags.writeable = False  # a write to this copy would be lost in silence
    args, kwargs = structure.build(arrays)
    return function(*args, **kwargs)


def call_function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = name_of(function)
    if name is None:
        return _on_constants(None, function, args, kwargs)
    if function not in _by_object:  # a bound method, registered by its class
        function, args = function.__func__, (function.__self__, *args)
    return _call(name, OVERLOADS[name], function, *args, **kwargs)


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if method == "__call__":
        return call_function(ufunc, inputs, kwargs)
    name, real = name_of(ufunc), getattr(np.ufunc, method)
    if method not in UFUNC_METHODS or name is None:
        return _on_constants(None, getattr(ufunc, method), inputs, kwargs)
    return _call(f"{name}.{method}", UFUNC_METHODS[method], real, ufunc, *inputs, **kwargs)


def attribute(tensor: Any, name: str) -> Any:
    if name in PROPERTIES:
        return PROPERTIES[name](tensor)
    if name in METHODS:
        real = getattr(np.ndarray, name, METHODS[name])
        return functools.partial(_call, f"ndarray.{name}", METHODS[name], real, tensor)
    if not name.startswith("_") and hasattr(np.ndarray, name):
        refusal = _MissingAttributeError(not_supported(f"ndarray.{name}"))
        if name in ("tobytes", "tofile", "dump", "dumps"):  # they only read the values
            return _on_constants(refusal, getattr, (tensor, name), {})
        raise refusal
    raise AttributeError(f"'Tensor' object has no attribute {name!r}")


class _MissingAttributeError(TraceError, AttributeError):
    """Also an AttributeError, so that `hasattr` answers."""
