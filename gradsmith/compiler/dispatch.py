"""Finding the compilation that suits a call, or having one made."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gradsmith.capture.tracing import is_tracing
from gradsmith.compiler.cache import SHARED, Family, Variant
from gradsmith.compiler.call_tracing import trace_call
from gradsmith.compiler.dynamic_axes import (
    SIZE_ERRORS,
    changed_axes,
    dynamic_lengths,
    with_dynamic_axes,
)
from gradsmith.compiler.entry import MISS
from gradsmith.compiler.int_promotion import Promotion, serves
from gradsmith.compiler.naming import Namer, argument_names
from gradsmith.compiler.path_guards import departure
from gradsmith.compiler.pipeline import compile_call
from gradsmith.compiler.program import TracedCall
from gradsmith.compiler.rechecking import retracing
from gradsmith.compiler.signature import Arguments, Signature, take_apart
from gradsmith.compiler.transformed import Transformed
from gradsmith.symbolic.errors import TraceError, user_location
from gradsmith.symbolic.trees import Tree

_WARN_AT = 10
_MOST_CORRECTIONS = 8
_WAVERING = (
    "this test has another outcome each time that it is computed, so no path can be followed; "
    "give it a tolerance, or let its branches differ only in numbers and arrays"
)
_UNSTEADY = (
    "the function changes a value that it reads from outside its arguments; pass that value in, "
    "and return the new one"
)


class RecompileWarning(UserWarning):
    """A function has been compiled ten times. The message says what keeps changing.

    Examples
    --------
    >>> import warnings
    >>> warnings.simplefilter("error", gs.RecompileWarning)  # to find the call
    """


class Match(NamedTuple):
    variant: Variant
    inputs: list[object]  # the values that its code takes for this call


class Dispatcher(NamedTuple):
    """Serves the calls of `target` that the recent entries have turned down."""

    target: Transformed
    family: Family

    def call(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Tree:
        if is_tracing(args, kwargs):
            return self.target.inline(args, kwargs)
        arguments = take_apart(args, kwargs)
        variant = self.match(arguments).variant
        plain = arguments.signature.structure.build(arguments.values)
        with retracing(functools.partial(self._retrace, arguments)):
            result = variant.entry(self.target.function, *plain)
            if result is MISS and self.target.options.dynamic:  # it has declined a length of 1
                variant = self.match_exactly(arguments).variant
                result = variant.entry(self.target.function, *plain)
        if result is MISS:
            raise TraceError(_UNSTEADY)
        for position, i in enumerate(variant.signature.traced_positions()):
            value, given = arguments.values[i], arguments.given[i]
            if position in variant.program.call.written and value.dtype != given.dtype:
                np.copyto(given, value)  # the write went to a byte-swapped copy
        return result

    def _retrace(
        self, arguments: Arguments, outcomes: Mapping[int, int]
    ) -> tuple[TracedCall, list[object]]:
        """The call on the path that these outcomes of its guards lead to, and its inputs."""
        with SHARED.turn(), self.target.options.session():
            call = trace_call(self.target, arguments, Promotion(), outcomes)
        arguments = arguments._replace(signature=call.signature)
        captured = call.reader(arguments.subject(self.target.function)) if call.reader else ()
        if captured is None:
            raise TraceError(_UNSTEADY)
        return call, [*arguments.traced_values(), *captured]

    def match(self, arguments: Arguments) -> Match:
        """The compilation for a call, made now if need be."""
        if not self.target.options.dynamic:
            return self.match_exactly(arguments)
        general = with_dynamic_axes(self.target, arguments)
        try:
            return self.match_exactly(general)
        except (TraceError, *SIZE_ERRORS) as error:
            if 1 not in dynamic_lengths(general):
                if isinstance(error, TraceError) and general is not arguments:
                    error.add_note("The lengths that dynamic= names are not known while tracing.")
                raise
        return self.match_exactly(arguments)

    def match_surely(self, arguments: Arguments) -> Match:
        """`match`, for a caller that runs the code itself, and so cannot have it decline."""
        is_short = self.target.options.dynamic and 1 in dynamic_lengths(
            with_dynamic_axes(self.target, arguments)
        )
        return self.match_exactly(arguments) if is_short else self.match(arguments)

    def match_exactly(self, arguments: Arguments) -> Match:
        """`match` for just this signature, whatever `dynamic=` says."""
        found = self._find(arguments)
        if found is None:
            with self.family.lock, SHARED.turn():
                found = self._find(arguments) or self._widen(arguments)
                if found is None:
                    return self._compile(arguments)
        self.family.hits += 1
        self.family.use(found.variant)
        return found

    def _find(self, arguments: Arguments) -> Match | None:
        for variant in self.family.current():
            if serves(variant.signature, arguments.signature):
                found = self._try(variant, arguments)
                if found is not None and departure(*found) is None:
                    return found
        return None

    def _try(self, variant: Variant, arguments: Arguments) -> Match | None:
        """None if something that the variant relied on, beyond its signature, has changed."""
        call = variant.program.call
        arguments = arguments._replace(signature=variant.signature)
        captured = call.reader(arguments.subject(self.target.function)) if call.reader else ()
        if captured is None:
            return None
        inputs = [*arguments.traced_values(), *captured]
        return Match(variant, inputs) if call.suits(inputs) else None

    def _widen(self, arguments: Arguments) -> Match | None:
        """Let a compilation serve this call too, if they differ only in ints that nothing reads."""

        def trace(promotion: Promotion) -> TracedCall:
            with self.target.options.session():
                return trace_call(self.target, arguments, promotion)

        family = self.family
        for variant in family.current():
            ints = family.ints.maybe_unread(variant.program.call, arguments.signature)
            if ints and self._try(variant, arguments) and family.ints.are_unread(ints, trace):
                family.replace(variant, variant.ignoring(ints))
                return self._find(arguments)
        return None

    def _compile(self, arguments: Arguments) -> Match:
        family = self.family
        earlier = [variant.program.call for variant in family.current()]
        found = self._compile_path(arguments, earlier)
        family.add(found.variant)
        if family.misses == _WARN_AT and earlier:
            self._warn(earlier[0].signature, found.variant.program.call)
        return found

    def _compile_path(self, arguments: Arguments, earlier: list[TracedCall]) -> Match:
        """Code whose guards this call passes. Where it rounds a test otherwise, it has the say."""
        corrections: dict[int, int] = {}
        for _ in range(_MOST_CORRECTIONS):
            variant = self.family.ints.compile(
                arguments.signature,
                earlier,
                trace=functools.partial(
                    trace_call, self.target, arguments, corrections=corrections
                ),
                build=functools.partial(compile_call, self.target),
            )
            found = self._try(variant, arguments)
            if found is None:
                raise TraceError(_UNSTEADY)
            changed = departure(*found)
            if changed is None:
                return found
            number, value = changed.outcome()
            corrections = {i: x for i, x in corrections.items() if i < number} | {number: value}
        raise TraceError(_WAVERING, variant.program.call.followed[number])

    def _warn(self, old: Signature, call: TracedCall) -> None:
        new = call.signature
        advice = (
            "Name the axes whose lengths change with dynamic=, and pass numbers as floats or arrays"
        )
        if old.structure != new.structure:
            change = "the number or nesting of its arguments changed"
        else:
            known = self.target.parameter_names()
            parameters, names = argument_names(known, new.structure, Namer())
            changes = zip(names, old.leaves, new.leaves, strict=True)
            change = "; ".join(f"{n} changed from {a} to {b}" for n, a, b in changes if a != b)
            if axes := changed_axes(parameters, old, new):
                advice = f"With dynamic={axes}, one compilation serves every length"
        if call.followed and not change:
            lines = ", ".join(map(str, dict.fromkeys(call.followed)))
            change = f"it took a new path at {lines}, or a value from outside changed"
            advice = "Paths share a compilation where they differ only in numbers and arrays"
        change = change or "a global, closure variable or attribute that it reads changed"
        file, line = user_location() or ("<unknown>", 0)
        warnings.warn_explicit(
            f"{self.target} has been compiled {_WARN_AT} times; this time {change}. {advice}",
            RecompileWarning,
            file,
            line,
        )
