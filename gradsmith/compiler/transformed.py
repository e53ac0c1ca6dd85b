"""What is to be compiled: a user's function, and the transformations applied to it.

A transformation is a module-level function `(traceable, *parameters) -> traceable`, where a
traceable takes and gives tensors. So `grad` differentiates while its result is being traced.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from gradsmith.capture import call_traced
from gradsmith.capture.tracing import COMPILATION
from gradsmith.compiler.naming import path_name, positional_names
from gradsmith.compiler.options import Options
from gradsmith.compiler.program import TracedCall
from gradsmith.rewrite.session import current_session
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.trees import Structure, Tree


class Interface(NamedTuple):
    """How a transformation changes a function's arguments and result. A decorator for it."""

    takes_argnums: bool = False  # as its first parameter
    leading_arguments: tuple[str, ...] = ()  # those that it puts before the function's own
    # From its parameters, the names of its result's parts. "grad" is the gradient for `argnums`.
    result_parts: Callable[..., tuple[str, ...]] = lambda *_: ("result",)

    def __call__(self, transformation: Function) -> Function:
        _INTERFACES[transformation] = self
        return transformation


_INTERFACES: dict[Function, Interface] = {}


class Transformation(NamedTuple):
    """One application of a transformation. Pickles hold it as a plain tuple."""

    function: Function
    parameters: tuple[Hashable, ...]

    @property
    def name(self) -> str:
        return self.function.__name__.strip("_")

    @property
    def interface(self) -> Interface:
        return _INTERFACES.get(self.function, Interface())

    @property
    def argnums(self) -> tuple[int, ...]:
        """The arguments that it differentiates, if it takes `argnums`."""
        given = self.parameters[0] if self.interface.takes_argnums else ()
        assert isinstance(given, int | tuple)
        return given if isinstance(given, tuple) else (given,)


class Transformed(NamedTuple):
    function: Function
    transformations: tuple[Transformation, ...]  # the innermost first
    options: Options

    @property
    def name(self) -> str:
        """A name such as `grad_loss`."""
        own = str(getattr(self.function, "__name__", "function")).strip("<>")
        return "_".join([*[applied.name for applied in reversed(self.transformations)], own])

    def __str__(self) -> str:
        text = getattr(self.function, "__qualname__", type(self.function).__name__)
        for applied in self.transformations:
            text = f"{applied.name}({text})"
        return f"<compiled {text}>"

    def traceable(self) -> Function:
        """The whole as a function of tensors."""
        function, transformations = self.function, self.transformations
        traceable: Function = lambda *args, **kwargs: call_traced(function, args, kwargs)
        for applied in transformations:
            traceable = applied.function(traceable, *applied.parameters)
        if not (transformations and all(applied.argnums for applied in transformations)):
            return traceable
        last = max(number for applied in transformations for number in applied.argnums)

        def with_arguments_by_position(*args: Tree, **kwargs: Tree) -> Tree:
            names = positional_names(function)[len(args) : last + 1] if kwargs else []
            moved = [kwargs.pop(name) for name in itertools.takewhile(kwargs.__contains__, names)]
            return traceable(*args, *moved, **kwargs)

        return with_arguments_by_position

    def inline(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Tree:
        """Add a call to the graph that is being built, whose options then include these."""
        compilation = COMPILATION.get()
        if compilation is not None:
            compilation.backend = compilation.backend or self.options.backend
            compilation.recheck = compilation.recheck or self.options.recheck
        with current_session() as session:
            merged = Options(None, session.optimize, session.rules).around(self.options)
            session.optimize, session.rules = merged.optimize, merged.rules
            return self.traceable()(*args, **kwargs)

    def parameter_names(self) -> list[str]:
        outermost_first = (applied.interface for applied in reversed(self.transformations))
        leading = [name for interface in outermost_first for name in interface.leading_arguments]
        return leading + positional_names(self.function)

    def result_names(self, call: TracedCall) -> list[str]:
        """A name for each leaf of the result, such as `value` or `grad_w`."""
        if not self.transformations:
            return [path_name("result", path) for path in call.structure.paths()]
        outermost = self.transformations[-1]
        parts = outermost.interface.result_parts(*outermost.parameters)
        count = len(call.signature.structure.children[0].children)
        arguments = call.parameters[:count]
        arguments += positional_names(self.function)[count : max((0, *outermost.argnums)) + 1]
        names = []
        for part, structure in _named(parts, call.structure, len(parts) > 1):
            pieces = [(part, structure)]
            if part == "grad":
                stems = [f"grad_{arguments[number]}" for number in outermost.argnums]
                pieces = _named(stems, structure, isinstance(outermost.parameters[0], tuple))
            names += [path_name(stem, path) for stem, piece in pieces for path in piece.paths()]
        return names


def _named(names: Sequence[str], whole: Structure, is_tuple: bool) -> list[tuple[str, Structure]]:
    """Each item of a tuple with its name, or the whole with the only name."""
    return list(zip(names, whole.children if is_tuple else [whole], strict=True))
