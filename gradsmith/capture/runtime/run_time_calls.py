"""Calls that cannot be traced, as ops that make them at run time and have no VJP.

The types of a call's results are learnt by trying it while tracing, and guarded. What becomes of
the results is known only once the trace has ended, so it is traced again in two cases: with the
call refused if a gradient must pass through it, and without the guard if nothing used them.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import operator
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

import numpy as np

from gradsmith.capture.outside.objects import is_numeric_array
from gradsmith.capture.outside.reads import exposed
from gradsmith.capture.runtime.pure_calls import PureCall, may_be_pure
from gradsmith.capture.tracing import COMPILATION, Compilation
from gradsmith.symbolic.errors import (
    Location,
    MissingGradientError,
    ShapeError,
    TraceError,
    user_location,
)
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import INT, Array, Function, TensorType, TupleType
from gradsmith.symbolic.tracer import registry
from gradsmith.symbolic.tracer.bodies import require
from gradsmith.symbolic.tracer.paths import followed_value
from gradsmith.symbolic.tracer.public_names import is_internal, public_name
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.tracer.tensor import Form, Tensor
from gradsmith.symbolic.trees import Structure, flatten_tree

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Site = tuple[str, Location | None]  # what is called, and the user's line above it


class GradientNeeded(TraceError):
    """A refusal that running an enclosing call at run time would not cure."""


@dataclasses.dataclass
class _Sites:
    needing_gradients: set[Site] = dataclasses.field(default_factory=set)
    unused: set[Site] = dataclasses.field(default_factory=set)
    # These two are of the present trace.
    called: set[Site] = dataclasses.field(default_factory=set)
    used: set[Site] = dataclasses.field(default_factory=set)


_SITES: contextvars.ContextVar[_Sites | None] = contextvars.ContextVar("sites", default=None)


def with_run_time_calls(trace: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Let `trace` make calls at run time, and repeat it until their uses are settled."""

    @functools.wraps(trace)
    def tracing(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        sites = _Sites()
        token = _SITES.set(sites)
        try:
            while True:
                sites.called, sites.used = set(), set()
                try:
                    result = trace(*args, **kwargs)
                except MissingGradientError as error:
                    if not isinstance(error.op, _Call) or error.op.site in sites.needing_gradients:
                        raise
                    sites.needing_gradients.add(error.op.site)
                    continue
                unused = sites.called - sites.used
                if sites.unused & sites.used:  # the traces differ, so trust neither
                    raise TraceError("the function does something else each time it is traced")
                if unused <= sites.unused:
                    return result
                sites.unused |= unused
        finally:
            _SITES.reset(token)

    return tracing


def call_at_run_time(
    function: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    refusal: TraceError | None = None,
) -> object:
    """The results of an unsupported call. Where it cannot wait, `refusal` is raised."""
    name = public_name(function)
    refusal = refusal or TraceError(registry.not_supported(name))
    if not may_be_pure(function):
        raise refusal
    return _results(name, function, args, kwargs, refusal)


def _results(
    name: str,
    function: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    refusal: TraceError,
) -> object:
    sites, scope, site = _SITES.get(), current_scope(), (name, user_location())
    if sites is None or scope is None or not scope.checks_sizes:
        raise refusal  # a symbolic graph or a rule, which has no place for the guard
    if site in sites.needing_gradients:
        message = refusal.message.replace("traced values;", "traced values that need a gradient;")
        needed = GradientNeeded(message, refusal.location)
        raise needed.with_traceback(refusal.__traceback__) from None
    try:
        call = PureCall(name, function, *_with_calls_for_objects(args, kwargs))
    except Exception as error:  # an argument that cannot be kept
        raise refusal from error
    examples = _try_out(call, site, refusal, is_internal(function))
    if len(set(map(_description, examples))) > 1:
        raise refusal  # the shapes depend on values that are not known here
    leaves, structure = _parts(examples[0])
    if examples[0] is not None and all(leaf is None or _is_numeric(leaf) for leaf in leaves):
        result: Any = _as_tensors(_Call(call, examples[0], site), leaves, structure, sites)
        return np.fromiter(result, object) if _is_ragged(examples[0]) else result
    if may_be_pure(type(examples[0])) and not isinstance(examples[0], np.ndarray | Iterator):
        _show_to_handlers(call, site)
        return RunTimeObject(call, examples[0], refusal)
    raise refusal


def _with_calls_for_objects(
    args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Sequence[object], Mapping[str, object]]:
    leaves, structure = flatten_tree((tuple(args), dict(kwargs)))
    return structure.build(x._call if type(x) is RunTimeObject else x for x in leaves)


def _try_out(call: PureCall, site: Site, refusal: TraceError, is_trusting: bool) -> list[object]:
    """Its result in the present call; or, as in a loop, its results on two made-up inputs.

    A routine that trusts its caller gets no made-up indices, on which it may hang or crash.
    """
    compilation = COMPILATION.get() or Compilation()
    present = [compilation.present_value(operand._node) for operand in call.operands]
    is_present = all(value is not None for value in present)
    if is_trusting and not is_present and any(x.dtype.kind in "iu" for x in call.operands):
        raise refusal
    try:
        if is_present:
            return [call.checked(present)]
        random = np.random.default_rng(0)
        return [call.checked([_made_up(x, random) for x in call.operands]) for _ in range(2)]
    except Exception as error:
        if isinstance(error, TraceError) or not is_present:
            raise refusal from error
        _show_to_handlers(call, site)
        raise


def _show_to_handlers(call: PureCall, site: Site) -> None:
    """Apply an op that nothing reads, so that an open `try` guards whether the call fails."""
    _Call(call, (), site)(*call.operands)


def _made_up(operand: Tensor, random: np.random.Generator) -> np.ndarray:
    shape, dtype = operand._type.shape, operand.dtype
    if not is_static(shape):
        raise TraceError("the shape of its argument is known only at run time")
    if dtype.kind in "fc":
        return np.array(random.uniform(0.1, 0.9, shape), dtype)
    return np.array(random.integers(2, size=shape), dtype)


def _is_ragged(result: Any) -> bool:
    """Whether it is a vector of lists, as a k-d tree gives each point's neighbours."""
    is_vector = type(result) is np.ndarray and result.ndim == 1 and result.dtype == object
    return is_vector and all(type(row) is list for row in result)


def _parts(result: Any) -> tuple[list[Any], Structure]:
    return flatten_tree(list(result) if _is_ragged(result) else result)


def _is_numeric(leaf: object) -> bool:
    is_plain = type(leaf) in (np.ndarray, bool, int, float, complex) or isinstance(leaf, np.generic)
    return is_plain and is_numeric_array(np.asarray(leaf))


def _description(result: object) -> str:
    """All about a result that tracing takes as fixed."""
    leaves, structure = _parts(result)
    kinds = [
        f"{type(leaf).__name__} {np.asarray(leaf).dtype}{np.shape(leaf)}"
        if _is_numeric(leaf)
        else type(leaf).__name__
        for leaf in leaves
    ]
    return f"{_outline(structure)} {kinds}"


def _outline(structure: Structure) -> str:
    return f"{structure.keys}({','.join(map(_outline, structure.children))})"


def _checksum(result: object) -> int:
    return zlib.crc32(_description(result).encode())


class _Call(Op):
    """Gives the checksum of the types of the call's results, and then the results themselves.

    Where their types are not those of `example` it gives zeros, and the guard on the sum fails.
    """

    def __init__(self, call: PureCall, example: object, site: Site) -> None:
        self.call, self.site, self.checksum = call, site, _checksum(example)
        arrays = [np.asarray(leaf) for leaf in _parts(example)[0] if leaf is not None]
        self._types = [TensorType(x.shape, x.dtype) for x in arrays]
        result = TupleType((INT, *self._types))
        name = "call_" + "".join(c if c.isalnum() else "_" for c in call.name.rpartition(".")[2])
        kernel: Any = functools.partial(self._run)
        kernel.__name__ = f"a call of {call.name} at run time"
        super().__init__(name, lambda *_: result, kernel, built_in=False, raises=Exception)

    def _run(self, *values: Array) -> tuple[object, ...]:
        result = self.call(*values)
        checksum = _checksum(result)
        if checksum == self.checksum:
            arrays = [np.asarray(leaf) for leaf in _parts(result)[0] if leaf is not None]
        else:
            arrays = [np.zeros(kind.shape, kind.dtype) for kind in self._types]
        return np.int64(checksum), *[array[()] for array in arrays]

    def _reduce_in_payload(self) -> NoReturn:
        raise TraceError(
            f"a graph that calls {self.call.name} at run time cannot be pickled; pickle the "
            "compiled function"
        )


def _as_tensors(op: _Call, leaves: Sequence[object], structure: Structure, sites: _Sites) -> object:
    checksum, *tensors = op(*op.call.operands)
    sites.called.add(op.site)
    if op.site not in sites.unused:
        _guard(checksum, op)
    note_use = functools.partial(sites.used.add, op.site)
    if _shows_data(structure) or any(leaf is None for leaf in leaves):
        note_use()
    remaining = iter(tensors)
    return structure.build(
        None if leaf is None else _Unused(next(remaining), _form_of(leaf), note_use)
        for leaf in leaves
    )


def _guard(checksum: Tensor, op: _Call) -> None:
    followed = followed_value(checksum)
    if followed is None:
        message = (
            f"{op.call.name} gave a result of another shape or dtype than when it was traced; in "
            "a traced loop or branch, or under vmap, these must not depend on values"
        )
        require(checksum == op.checksum, ShapeError, message)
    elif followed != op.checksum:
        raise TraceError(f"the shape or dtype of what {op.call.name} gives depends on rounding")


def _shows_data(structure: Structure) -> bool:
    """Whether a result can tell something, by its length, although no number in it is used."""
    return structure.kind in (list, dict) or any(map(_shows_data, structure.children))


def _form_of(value: object) -> Form:
    if isinstance(value, np.ndarray):
        return Form.ARRAY
    return Form.SCALAR if isinstance(value, np.generic) else Form.PYTHON


class _Unused(Tensor):
    """A tensor that reports when anything, even its shape, is first asked of it."""

    __slots__ = ()

    def __init__(self, tensor: Tensor, form: Form, note_use: Callable[[], None]) -> None:
        # The other slots stay empty, so that reading one comes to `__getattr__`.
        self._seen: Any = tensor, form, note_use

    def __getattr__(self, name: str) -> Any:
        tensor, self._form, note_use = self._seen
        note_use()
        self._type, self._storage, self._views, self._seen = tensor._type, tensor._storage, (), None
        self.__class__ = Tensor  # type: ignore[assignment]
        return getattr(self, name)


class RunTimeObject:
    """Stands for an object made from traced values, such as a k-d tree.

    Each use of an attribute or a method is a call at run time, which first makes the object.
    """

    __slots__ = ("_call", "_example", "_refusal")
    __array_ufunc__ = None

    def __init__(self, call: PureCall, example: Any, refusal: TraceError) -> None:
        self._call, self._example, self._refusal = call, example, refusal

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Tracing would take apart what claims to be a container.
        is_container = isinstance(self._example, tuple | list | dict)
        return RunTimeObject if is_container else type(self._example)

    def _ask(self, name: str, function: Function, /, *args: object, **kwargs: object) -> object:
        name = f"{self._call.name}{name}"
        has_deeper_cause = not self._refusal.message.startswith(self._call.name)
        cause = self._refusal.message if has_deeper_cause else registry.not_supported(name)
        refusal = TraceError(cause)
        return _results(name, function, exposed((self, *args)), exposed(kwargs), refusal)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not hasattr(self._example, name):
            raise AttributeError(f"{self._call.name} object has no attribute {name!r}")
        if not callable(getattr(self._example, name)):
            return self._ask(f".{name}", getattr, name)
        if not may_be_pure(getattr(self._example, name)):
            self._refuse()
        return lambda *args, **kwargs: self._ask(f".{name}", _call_method, name, *args, **kwargs)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._ask("(...)", operator.call, *args, **kwargs)

    def __getitem__(self, key: object) -> object:
        return self._ask("[...]", operator.getitem, key)

    def __iter__(self) -> Iterator[object]:
        if not isinstance(self._example, tuple):
            self._refuse()
        return (self[i] for i in range(len(self._example)))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TraceError(self._refusal.message)

    __bool__ = __len__ = __eq__ = __hash__ = __array__ = __reduce_ex__ = __format__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __str__ = _refuse
    __matmul__ = __rmatmul__ = _refuse


def _call_method(owner: object, name: str, /, *args: object, **kwargs: object) -> object:
    return getattr(owner, name)(*args, **kwargs)
