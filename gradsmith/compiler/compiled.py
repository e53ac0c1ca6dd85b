"""The wrapper that every transformation returns.

A transformation is a module-level function `(traceable, *parameters) -> traceable`, where a
traceable takes and gives tensors. `compile_with` does the rest: options, caching and compiling.
"""

from __future__ import annotations

import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack

import numpy as np

from gradsmith.capture import call_traced, code_key
from gradsmith.capture.tracebacks import hide_our_frames, hides_our_frames
from gradsmith.capture.tracing import COMPILATION, Function, is_tracing
from gradsmith.compiler import progress
from gradsmith.compiler.cache import SHARED, CacheInfo, Family, Variant, family_for
from gradsmith.compiler.debug_nans import watch_for_nans
from gradsmith.compiler.entry import MISS
from gradsmith.compiler.int_promotion import Promotion, differing_ints, serves
from gradsmith.compiler.interrupts import finishing_imports
from gradsmith.compiler.loading import add_users_line
from gradsmith.compiler.naming import (
    Namer,
    argument_names,
    gradient_name,
    path_name,
    positional_names,
)
from gradsmith.compiler.program import (
    Program,
    Traces,
    build_program,
    input_values,
    subject_of,
    trace_call,
)
from gradsmith.compiler.signature import UNREAD_INT, Signature, Traced, take_apart
from gradsmith.symbolic.errors import LimitError, TraceError, user_location
from gradsmith.symbolic.tracer.scope import _CURRENT

if TYPE_CHECKING:
    from gradsmith.compiler.lowered import Lowered
    from gradsmith.rewrite.session import Session

_open_scope = _CURRENT.get
_WARN_AT = 10
_QUICK_TRIES = 4  # recent compilations whose entries are tried before a call is taken apart


class RecompileWarning(UserWarning):
    """A function keeps being compiled again."""


class Keywords(TypedDict, total=False):
    backend: str | None
    optimize: str | None
    rules: Iterable[Any]
    debug_nans: bool


class Options(NamedTuple):
    backend: str | None = None
    optimize: str | None = None
    rules: tuple[Any, ...] = ()
    debug_nans: bool = False

    @classmethod
    def checked(cls, **keywords: Any) -> Options:
        choices = {"backend": ("numpy", "numba"), "optimize": ("default", "none", "optimal")}
        for name, value in keywords.items():
            if name not in cls._fields:
                raise TypeError(f"unexpected keyword {name!r}; the options are {cls._fields}")
            if name in choices and value is not None and value not in choices[name]:
                raise ValueError(f"{name} must be one of {choices[name]}, not {value!r}")
        rules = keywords.pop("rules", None) or ()
        rules = tuple(rules) if isinstance(rules, Iterable) else (rules,)
        for rule in rules:
            if getattr(rule, "kind", None) not in ("algebra", "stability"):
                raise TypeError(f"rules= takes rules made with @gs.rule, not {rule!r}")
        return cls(rules=rules, **keywords)

    def around(self, inner: Options) -> Options:
        rules = tuple(dict.fromkeys(self.rules + inner.rules))
        backend, optimize = self.backend or inner.backend, self.optimize or inner.optimize
        return Options(backend, optimize, rules, self.debug_nans or inner.debug_nans)


class Step(NamedTuple):
    transformation: Function
    parameters: tuple[Any, ...]

    @property
    def name(self) -> str:
        return self.transformation.__name__.strip("_")

    @property
    def argnums(self) -> tuple[int, ...]:
        """The arguments that it differentiates, if it takes `argnums`."""
        given = self.parameters[0] if self.name.endswith(("grad", "jacobian", "hessian")) else ()
        return given if isinstance(given, tuple) else (given,)


def compile_with(
    f: Function, transformation: Function | None, *parameters: Any, **keywords: Unpack[Keywords]
) -> Compiled:
    """`transformation(f, *parameters)`, compiled. The parameters must be hashable."""
    if not callable(f):
        raise TypeError(f"expected a function, not a {type(f).__name__}")
    options = Options.checked(**keywords)
    steps = (Step(transformation, parameters),) if transformation else ()
    if isinstance(f, Compiled):
        return Compiled(f._function, f._steps + steps, options.around(f._options))
    return Compiled(f, steps, options)


class Compiled:
    """A function that is traced and compiled once for each signature that it is called with."""

    __qualname__: str

    def __init__(self, function: Function, steps: tuple[Step, ...], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._steps = steps
        self._options = options
        self._family: Family = family_for((code_key(function), steps, options))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _open_scope() is not None:
            return self._inline(args, kwargs)
        family = self._family
        entry = family.entry
        try:
            if entry is not None:
                result = entry(self._function, args, kwargs)
                if result is not MISS:
                    family.hits += 1
                    return result
            return self._call_slowly(args, kwargs)
        except RecursionError as error:
            raise LimitError(
                "calls or arguments nest too deeply; write a recursion whose depth depends on "
                "traced data as a loop, and pass no container that holds itself"
            ) from error
        except Exception as error:
            add_users_line(error)
            hide_our_frames(error)
            raise

    @hides_our_frames
    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """The compilation for these arguments: its source, graph and report."""
        return self._lower(args, kwargs, bound=0)

    def _lower(self, args: tuple[Any, ...], kwargs: dict[str, Any], bound: int) -> Lowered:
        from gradsmith.compiler.lowered import Lowered

        if is_tracing(args, kwargs):
            raise TraceError("lower() takes example arrays, and works outside traced functions")
        variant, inputs = self._variant(*take_apart(args, kwargs)[:2])
        for concern in variant.program.traces.concerns:
            concern.warn()
        children = variant.signature.structure.children[0].children[:bound]
        leaves = variant.signature.leaves[: sum(len(child.paths()) for child in children)]
        own = sum(isinstance(leaf, Traced) for leaf in leaves)
        captured = inputs[len(inputs) - variant.program.traces.captured :]
        return Lowered(variant.program, [*inputs[:own], *captured], bound)

    def cache_info(self) -> CacheInfo:
        """Calls that found a compilation (`hits`) and compilations made (`misses`)."""
        return self._family.info()

    def cache_clear(self) -> None:
        """Forget this function's compilations."""
        self._family.clear()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        from gradsmith.pickling import reduce_to_payload

        return self.__qualname__ if self._is_importable() else reduce_to_payload(self)

    def __copy__(self, memo: Any = None) -> Compiled:
        return self

    __deepcopy__ = __copy__

    def _is_importable(self) -> bool:
        """Whether this very wrapper stands in a module under the name of its function."""
        found: Any = sys.modules.get(self.__module__) if self.__module__ != "__main__" else None
        for name in getattr(self, "__qualname__", "<>").split("."):
            found = getattr(found, name, None)
        return found is self

    def __repr__(self) -> str:
        text = getattr(self, "__qualname__", type(self._function).__name__)
        for step in self._steps:
            text = f"{step.name}({text})"
        return f"<compiled {text}>"

    def _traceable(self) -> Function:
        function = self._function
        traceable: Function = lambda *args, **kwargs: call_traced(function, args, kwargs)
        for step in self._steps:
            traceable = step.transformation(traceable, *step.parameters)
        if not (self._steps and all(step.argnums for step in self._steps)):
            return traceable
        last = max(number for step in self._steps for number in step.argnums)

        def with_arguments_by_position(*args: Any, **kwargs: Any) -> Any:
            names = positional_names(function)[len(args) : last + 1] if kwargs else []
            moved = [kwargs.pop(name) for name in itertools.takewhile(kwargs.__contains__, names)]
            return traceable(*args, *moved, **kwargs)

        return with_arguments_by_position

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Add this function's graph to the one being built."""
        from gradsmith.rewrite.session import current_session

        compilation = COMPILATION.get()
        if compilation is not None:
            compilation.backend = compilation.backend or self._options.backend
        with current_session() as session:
            merged = Options(None, session.optimize, session.rules).around(self._options)
            session.optimize, session.rules = merged.optimize, merged.rules
            return self._traceable()(*args, **kwargs)

    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        family = self._family
        for variant in family.variants[1:_QUICK_TRIES]:
            result = variant.entry(self._function, args, kwargs)
            if result is not MISS:
                family.hits += 1
                family.use(variant)
                return result
        if is_tracing(args, kwargs):
            return self._inline(args, kwargs)
        signature, values, leaves = take_apart(args, kwargs)
        variant, _ = self._variant(signature, values)
        result = variant.entry(self._function, *signature.structure.build(values))
        if result is MISS:
            raise TraceError(_UNSTEADY)
        traces = variant.program.traces
        traced = [i for i, x in enumerate(variant.signature.leaves) if isinstance(x, Traced)]
        for i in (traced[k] for k in traces.written if k < len(traced)):
            if values[i].dtype != leaves[i].dtype:  # the write went to a byte-swapped copy
                np.copyto(leaves[i], values[i])
        return result

    def _variant(self, signature: Signature, values: list[Any]) -> tuple[Variant, list[Any]]:
        """The compilation for a call, made now if need be, and the values of its inputs."""
        family = self._family
        found = self._find(signature, values)
        if found is None:
            with family.lock, SHARED.turn():
                found = self._find(signature, values) or self._widen(signature, values)
                if found is None:
                    variant = self._compile(signature, values)
                    previous = family.variants[:1]
                    family.misses += 1
                    family.use(variant)
                    if family.misses == _WARN_AT and previous:
                        self._warn(previous[0].signature, variant.signature)
                    found = self._find(signature, values)
                    if found is None:
                        raise TraceError(_UNSTEADY)
                    return found
        family.hits += 1
        family.use(found[0])
        return found

    def _find(self, signature: Signature, values: list[Any]) -> tuple[Variant, list[Any]] | None:
        for variant in self._family.variants:
            if serves(variant.signature, signature):
                inputs = self._inputs(variant, values)
                if inputs is not None:
                    return variant, inputs
        return None

    def _inputs(self, variant: Variant, values: list[Any]) -> list[Any] | None:
        """The values of a compilation's inputs; None if what it relied on has changed."""
        traces = variant.program.traces
        subject = subject_of(self._function, variant.signature, values)
        captured = traces.reader(subject) if traces.reader else ()
        if captured is None:
            return None
        inputs = input_values(variant.signature, values, captured)
        return inputs if traces.suits(inputs) else None

    def _widen(self, signature: Signature, values: list[Any]) -> tuple[Variant, list[Any]] | None:
        """Let a compilation serve this call too, if they differ only in ints that nothing reads."""
        family = self._family

        def trace(promotion: Promotion) -> Traces:
            with self._session():
                return self._trace(signature, values, promotion)

        for variant in family.variants:
            differing = differing_ints(variant.signature, signature)
            # Code for traced ints has paths that one trace with this call's values might not show.
            if not differing or variant.program.traces.int_guard is not None:
                continue
            if self._inputs(variant, values) is not None and family.ints.unread(differing, trace):
                wider = variant.widened(variant.signature.with_leaf(UNREAD_INT, differing))
                family.replace(variant, wider)
                return self._find(signature, values)
        return None

    @finishing_imports()
    def _compile(self, signature: Signature, values: list[Any]) -> Variant:
        trace = functools.partial(self._trace, signature, values)
        earlier = [variant.program.traces for variant in self._family.variants]
        return Variant.of(self._family.ints.compile(signature, earlier, trace, self._build))

    def _session(self) -> Session:
        from gradsmith.rewrite.session import Session, current_session

        return Session(self._options.optimize, self._options.rules, current_session().without)

    def _trace(self, signature: Signature, values: list[Any], promotion: Promotion) -> Traces:
        skip = ["g"] * sum(step.name == "pullback" for step in self._steps)
        return trace_call(self._function, self._traceable(), signature, values, skip, promotion)

    def _build(self, trace: Callable[[], Traces]) -> Program:
        name = str(getattr(self, "__name__", "function"))
        name = "_".join([*[step.name for step in reversed(self._steps)], name.strip("<>")])
        with self._session() as session, progress.shown(name, session.current_stage):
            with session.stage("trace"):
                traces = trace()
            backend = self._options.backend or traces.backend or "numpy"
            program = build_program(name, traces, session, backend, self._result_names(traces))
        if self._options.debug_nans:
            watch_for_nans(program)
        return program

    def _result_names(self, traces: Traces) -> list[str]:
        paths = traces.structure.paths()
        if not self._steps or not self._steps[-1].name.endswith("grad"):
            return [path_name("result", path) for path in paths]
        argnums, *has_aux = self._steps[-1].parameters
        where = (1,) if self._steps[-1].name == "value_and_grad" else (0,) if any(has_aux) else ()
        count = len(traces.signature.structure.children[0].children)
        names = traces.parameters[:count]
        names += positional_names(self._function)[count : max(self._steps[-1].argnums) + 1]
        return [gradient_name(path, where, argnums, names) for path in paths]

    def _warn(self, old: Signature, new: Signature) -> None:
        if old.structure != new.structure:
            change = "the number or nesting of its arguments changed"
        else:
            _, names = argument_names(self._function, new.structure, Namer())
            changes = zip(names, old.leaves, new.leaves, strict=True)
            change = "; ".join(f"{n} changed from {a} to {b}" for n, a, b in changes if a != b)
        change = change or "a global, closure variable or attribute that it reads changed"
        file, line = user_location() or ("<unknown>", 0)
        warnings.warn_explicit(
            f"{self!r} has been compiled {_WARN_AT} times; this time {change}. Pad arrays to a few "
            "shapes, or use named sizes with gs.function, and pass numbers as floats or arrays",
            RecompileWarning,
            file,
            line,
        )


_UNSTEADY = (
    "the function changes a value that it reads from outside its arguments; pass that value in, "
    "and return the new one"
)


class _Method(functools.partial[Any]):
    """A compiled function bound to an instance."""

    func: Compiled

    @hides_our_frames
    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        return self.func._lower((*self.args, *args), kwargs, bound=1)

    def __getattr__(self, name: str) -> Any:
        if name not in ("cache_info", "cache_clear", "__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.func, name)
