"""The function that every transformation returns."""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Unpack

from gradsmith.capture import code_key
from gradsmith.capture.tracebacks import hide_our_frames, hides_our_frames
from gradsmith.capture.tracing import is_tracing
from gradsmith.compiler.cache import CacheInfo, Family, family_for
from gradsmith.compiler.dispatch import Dispatcher
from gradsmith.compiler.entry import MISS
from gradsmith.compiler.loading import add_users_line
from gradsmith.compiler.options import Keywords, Options, checked_backend
from gradsmith.compiler.signature import take_apart
from gradsmith.compiler.transformed import Transformation, Transformed
from gradsmith.symbolic.errors import LimitError, TraceError
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer.scope import _CURRENT
from gradsmith.symbolic.trees import Tree

if TYPE_CHECKING:
    from gradsmith.api.lowered import Lowered

_open_scope = _CURRENT.get
_QUICK_TRIES = 4  # recent compilations whose entries are tried before a call is taken apart


def compile_with(
    f: Function,
    transformation: Function | None,
    *parameters: Hashable,
    **keywords: Unpack[Keywords],
) -> Compiled:
    """`transformation(f, *parameters)`, compiled."""
    if not callable(f):
        raise TypeError(f"expected a function, not a {type(f).__name__}")
    options = Options.checked(**keywords)
    outer = (Transformation(transformation, parameters),) if transformation else ()
    if isinstance(f, Compiled):
        function, inner, inner_options = f._target
        return Compiled(Transformed(function, inner + outer, options.around(inner_options)))
    return Compiled(Transformed(f, outer, options))


class Compiled:
    """A function that is traced and compiled once for each signature that it is called with."""

    __qualname__: str

    def __init__(self, target: Transformed) -> None:
        functools.update_wrapper(self, target.function, updated=())
        self._target = target
        self._function = target.function  # capture looks through our wrappers by this name
        self._family = self._new_family()

    def _new_family(self) -> Family:
        function, transformations, options = self._target
        return family_for((code_key(function), transformations, options))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _open_scope() is not None:
            return self._target.inline(args, kwargs)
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

    def _call_slowly(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Tree:
        for variant in self._family.variants[1:_QUICK_TRIES]:
            result = variant.entry(self._function, args, kwargs) if variant.is_current() else MISS
            if result is not MISS:
                self._family.hits += 1
                self._family.use(variant)
                return result
        return Dispatcher(self._target, self._family).call(args, kwargs)

    @hides_our_frames
    def lower(self, /, *args: Tree, **kwargs: Tree) -> Lowered:
        """The compilation for a call: its `source`, `graph`, `explain()` and `save()`.

        Parameters
        ----------
        *args, **kwargs
            The call's arguments. A `gs.function` needs none.

        Examples
        --------
        >>> gs.grad(np.sin).lower(0.0).graph.op_counts()
        {'cos': 1}
        """
        return self._lower(args, kwargs, bound=0)

    def _lower(self, args: tuple[Tree, ...], kwargs: dict[str, Tree], bound: int) -> Lowered:
        from gradsmith.api.lowered import Lowered

        if is_tracing(args, kwargs):
            raise TraceError("lower() takes example arrays, and works outside traced functions")
        variant, inputs = Dispatcher(self._target, self._family).match(take_apart(args, kwargs))
        for concern in variant.program.call.concerns:
            concern.warn()
        return Lowered(variant, inputs, bound)

    def cache_info(self) -> CacheInfo:
        """Calls that found a compilation (`hits`) and compilations made (`misses`).

        Examples
        --------
        >>> f = gs.jit(lambda x: x + 1)
        >>> _ = f(1.0), f(2.0), f(np.ones(2))
        >>> f.cache_info()
        CacheInfo(hits=1, misses=2, maxsize=64, currsize=2)
        """
        return self._family.info()

    def cache_clear(self) -> None:
        """Forget this function's compilations.

        Examples
        --------
        >>> gs.grad(np.sin).cache_clear()
        """
        self._family.clear()

    def __get__(self, instance: object, owner: type | None = None) -> Compiled | _Method:
        return self if instance is None else _Method(self, instance)

    def __repr__(self) -> str:
        return str(self._target)

    def __copy__(self, memo: object = None) -> Compiled:
        return self

    __deepcopy__ = __copy__

    def __reduce__(self) -> str | tuple[object, ...]:
        from gradsmith.pickling import reduce_to_payload

        return self.__qualname__ if self._is_importable() else reduce_to_payload(self)

    def _reduce_in_payload(self) -> str | tuple[object, ...]:
        if self._is_importable():
            return self.__qualname__
        function, transformations, options = self._target
        state = (function, list(map(tuple, transformations)), options._asdict())
        # The state comes second, since the function may refer to this wrapper.
        return restore_blank, (type(self),), state, None, None, restore_compiled

    def _is_importable(self) -> bool:
        """Whether this very wrapper stands in a module under the name of its function."""
        found: object = sys.modules.get(self.__module__) if self.__module__ != "__main__" else None
        for name in getattr(self, "__qualname__", "<>").split("."):
            found = getattr(found, name, None)
        return found is self


def restore_blank(kind: type[Compiled]) -> Compiled:
    return object.__new__(kind)


def restore_compiled(compiled: Compiled, state: tuple[Function, list, dict]) -> None:
    function, pairs, options = state
    transformations = tuple(map(Transformation._make, pairs))
    options["backend"] = options["backend"] and checked_backend(options["backend"])
    Compiled.__init__(compiled, Transformed(function, transformations, Options(**options)))


class _Method(functools.partial[Any]):
    """A compiled function bound to an instance."""

    func: Compiled

    @hides_our_frames
    def lower(self, /, *args: Tree, **kwargs: Tree) -> Lowered:
        return self.func._lower((*self.args, *args), kwargs, bound=1)

    def __getattr__(self, name: str) -> Any:
        if name not in ("cache_info", "cache_clear", "__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.func, name)
