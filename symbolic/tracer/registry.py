"""Which function stands in for each NumPy or SciPy call on tensors.

Calls are registered by dotted name, so that naming one of SciPy's does not import SciPy.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer.public_names import public_name
from gradsmith.symbolic.tracer.scope import known_value
from gradsmith.symbolic.trees import flatten_tree

Overload = TypeVar("Overload", bound=Function)
Arguments = Sequence[object]
Keywords = Mapping[str, object]

OVERLOADS: dict[str, Function] = {}
METHODS: dict[str, Function] = {}
PROPERTIES: dict[str, Function] = {}
UFUNC_METHODS: dict[str, Function] = {}  # "reduce" and its kin; they take the ufunc first
# The overloaded calls that take functions, whose closures may be all that is traced.
TAKE_FUNCTIONS: set[str] = set()
# The user's VJP rules for functions that are no ops. A rule's `_apply` stands in for the function.
USERS_RULES: dict[object, Any] = {}
# Set in a user's VJP rule, which has no place for the guards of other calls at run time.
OP_OF_UFUNC = contextvars.ContextVar[Function | None]("op of ufunc", default=None)

_by_object: dict[object, str] = {}
_unresolved: dict[str, list[str]] = {}  # module name -> names waiting for its import
_loaders: dict[tuple[str, ...], Callable[[], None]] = {}


def overloads(*names: str, method: str | None = None) -> Callable[[Overload], Overload]:
    """Register the function as the traced form of the named calls, and of an ndarray method.

    It takes the arguments that it supports; any other is refused. An `out=` that it does not
    take is handled for it.
    """

    def register(function: Overload) -> Overload:
        for name in names:
            OVERLOADS[name] = function
            parts = name.split(".")
            module = ".".join(parts[:2]) if len(parts) > 2 else parts[0]
            _unresolved.setdefault(module, []).append(name)
        if method:
            METHODS[method] = function
        return function

    return register


def overloads_property(name: str) -> Callable[[Overload], Overload]:
    """Register the function as an ndarray attribute such as `T`."""

    def register(function: Overload) -> Overload:
        PROPERTIES[name] = function
        return function

    return register


def load_on_use(homes: tuple[str, ...], load: Callable[[], None]) -> None:
    """Have `load` register more overloads before a function from these modules is looked up."""
    _loaders[homes] = load


def name_of(function: object) -> str | None:
    """The name under which a library function is registered, if it is."""
    home = str(getattr(function, "__module__", ""))
    for homes, load in _loaders.items():
        if home.startswith(homes):
            load()
    for module in [module for module in list(_unresolved) if module in sys.modules]:
        for name in _unresolved.get(module, ()):
            found: object = sys.modules[module]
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
    name: str, overload: Function, real: Function, /, *args: object, **kwargs: object
) -> object:
    """Call the overload of the library function `real`, or failing that `real` on constants."""
    signature = _signature(overload)
    out = None if "out" in signature.parameters else kwargs.pop("out", None)
    try:
        result = overload(*args, **kwargs)
    except TraceError as refusal:
        result = _on_constants(refusal, real, args, kwargs)
    except TypeError:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            unfit = TraceError(f"{name} cannot be traced with these arguments: {error}")
        else:
            raise
        required, optional = _without_defaults(real, args, kwargs)
        if len(required) != len(args) or optional.keys() != kwargs.keys():
            result = _call(name, overload, real, *required, **optional)
        else:
            result = _on_constants(unfit, real, args, kwargs)
    if out is None:
        return result
    from gradsmith.symbolic.tracer.views import write_out

    return write_out(result, out)


def _without_defaults(
    function: Function, args: Arguments, kwargs: Keywords
) -> tuple[Arguments, Keywords]:
    """The same call with optional arguments as keywords, and none that repeats its default.

    An overload then need not list the arguments that it leaves at their defaults. The call stays
    as it is if the function has no fixed signature, or the arguments do not fit it.
    """
    try:
        signature = inspect.signature(function)
        given = signature.bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        return args, kwargs
    required: list[object] = []
    optional: dict[str, object] = {}
    for name, value in given.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            return args, kwargs
        if parameter.kind is parameter.VAR_KEYWORD:
            optional |= value
        elif parameter.default is parameter.empty:
            required.append(value)
        elif name.startswith("overwrite_") or name in ("workers", "subok"):
            continue  # these only permit something, and change no result
        elif type(value) is not type(parameter.default) or value != parameter.default:
            optional[name] = value
    return required, optional


def not_supported(name: str) -> str:
    return (
        f"{name} is not supported on traced values; write it with supported calls, give it a "
        "gradient with gs.vjp_rule, or wrap it with gs.define_op"
    )


def _on_constants(
    refusal: TraceError | None, function: Function, args: Arguments, kwargs: Keywords
) -> object:
    """Run a call that cannot be traced for real, or raise `refusal` if it has traced arguments."""
    from gradsmith.symbolic.tracer.tensor import Tensor

    leaves, structure = flatten_tree((tuple(args), dict(kwargs)))
    if any(isinstance(leaf, Tensor) and known_value(leaf._node) is None for leaf in leaves):
        raise refusal or TraceError(not_supported(public_name(function))) from None
    arrays = [np.asarray(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    for leaf, array in zip(leaves, arrays, strict=True):
        if leaf is not array:
            array.flags.writeable = False  # a write to this copy would be lost in silence
    args, kwargs = structure.build(arrays)
    return function(*args, **kwargs)


def users_op_for(function: object) -> Function | None:
    """What a traced call of the function is because of a user's VJP rule, if anything."""
    try:
        rule = USERS_RULES.get(function) if USERS_RULES else None
    except TypeError:  # it has no hash
        return None
    if rule is not None:
        return rule._apply
    make_op = OP_OF_UFUNC.get() if isinstance(function, np.ufunc) else None
    return make_op(function) if make_op and not name_of(function) else None


def call_function(function: Any, args: Arguments, kwargs: Keywords) -> Any:
    if op := users_op_for(function):
        return op(*args, **kwargs)
    name = name_of(function)
    if name is None:
        return _on_constants(None, function, args, kwargs)
    if function not in _by_object:  # a bound method, registered by its class
        function, args = function.__func__, (function.__self__, *args)
    return _call(name, OVERLOADS[name], function, *args, **kwargs)


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Arguments, kwargs: Keywords) -> object:
    if method == "__call__":
        return call_function(ufunc, inputs, kwargs)
    name, real = name_of(ufunc), getattr(np.ufunc, method)
    if method not in UFUNC_METHODS or name is None:
        return _on_constants(None, getattr(ufunc, method), inputs, kwargs)
    return _call(f"{name}.{method}", UFUNC_METHODS[method], real, ufunc, *inputs, **kwargs)


def attribute(tensor: object, name: str) -> object:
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
