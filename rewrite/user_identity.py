"""A user's identity: an equation that may hold only for some shapes, dtypes and constants."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from gradsmith.rewrite.patterns import Match, Pattern, pattern_nodes, pattern_variable
from gradsmith.rewrite.rule import Declined, Equation, Form, Maybe
from gradsmith.rewrite.session import current_session
from gradsmith.symbolic.errors import GradsmithError, TraceError
from gradsmith.symbolic.ir.dims import Shape
from gradsmith.symbolic.ir.leaves import constant_node, fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import FLOAT, Function
from gradsmith.symbolic.tracer.tensor import Tensor

# The left side is learnt by tracing it on these. The numbers are ones that nobody writes, so the
# constants that a parameter stands for can be told from those that must match exactly.
_PROBE_SHAPES = [(), (3, 3), (3,), (2, 3), (3, 2), (2,), (2, 2), (2, 3, 3), (4096,), (256, 256)]
_PROBE_NUMBERS = (2.4375, 0.4375, -2.4375, -0.4375, 24.0, 37.0, -24.0, -37.0)
_TRIAL_NUMBERS = (3.0, -1.5, 0.25, 4.0, -3.0, 2.5, 1.0, 0.0, -1.0)
_MOST_CHOICES = 27


class UserIdentity(Equation):
    """The parameters named in `constants` match a constant, and get it as a number.

    It applies where `when`, given the same arguments, is true and the function does not give None.
    """

    def __init__(
        self, function: Function, kind: str, when: Function | None, constants: Sequence[str]
    ) -> None:
        super().__init__(function, kind, one_way=kind == "stability")
        self._when, self._constant_names = when, tuple(constants)
        names = self._parameters()
        for name in constants:
            if name not in names:
                raise TypeError(f"constants= names {name!r}, which is no parameter of {self.name}")
        self._constants = tuple(map(names.index, constants))

    def _arguments(self, variables: Sequence[Node]) -> list[object]:
        return [_number(x) if i in self._constants else Tensor(x) for i, x in enumerate(variables)]

    def _holds(self, variables: Sequence[Node]) -> bool:
        try:
            answer = self._when is None or self._when(*self._arguments(variables))
        except IndexError:  # it asks about an axis that these do not have
            return False
        if isinstance(answer, Tensor):
            raise TraceError(
                f"when= of the rule {self.name} may read shapes, dtypes and the parameters that "
                "constants= names, but no array's values; use np.where on the right side"
            )
        return bool(answer)

    def _with_numbers(self, variables: Sequence[Node], numbers: Sequence[float]) -> list[Node]:
        given = dict(zip(self._constants, numbers, strict=True))
        return [
            constant_node(np.float64(given[i])) if i in given else x
            for i, x in enumerate(variables)
        ]

    def _probes_of(self, shapes: Iterable[Sequence[Shape]]) -> Iterator[list[Node]]:
        choices = itertools.product(_PROBE_NUMBERS, repeat=len(self._constants))
        for chosen, numbers in itertools.product(shapes, itertools.islice(choices, 64)):
            variables = [pattern_variable(i, FLOAT.with_shape(x)) for i, x in enumerate(chosen)]
            yield self._with_numbers(variables, [x * (2 * i + 1) for i, x in enumerate(numbers)])

    @functools.cached_property
    def _forms(self) -> list[Form]:
        """One for each pattern, as shapes change that: the sum of a scalar is no op at all."""
        ranks = itertools.product(_PROBE_SHAPES[:3], repeat=self._arity)
        alike = list(self._probes_of((shape,) * self._arity for shape in _PROBE_SHAPES))
        every = alike + list(self._probes_of(itertools.islice(ranks, _MOST_CHOICES)))
        probes = [*filter(self._holds, every), *every] if self._when else every
        forms: dict[tuple[int, Pattern], Form] = {}
        for found in self._forms_on(map(list, dict.fromkeys(map(tuple, probes)))):
            for form in found:
                forms.setdefault((form.place, Pattern.of(form.left)), form)
        return list(forms.values())

    def _trial_numbers(self) -> list[tuple[float, ...]]:
        """Values of the constants for the verifier."""
        choices = list(itertools.product(_TRIAL_NUMBERS, repeat=len(self._constants)))
        return choices[:: 1 + 2 * (len(choices) // (2 * _MOST_CHOICES))]

    def _is_pattern(self, left: Node, right: Node, variables: Sequence[Node]) -> bool:
        numbers = set(map(_number, pattern_nodes(left)))
        has_constants = all(_number(variables[i]) in numbers for i in self._constants)
        return has_constants and super()._is_pattern(left, right, variables)

    def _match(self, left: Node, number: int) -> Match | None:
        pattern, form = self._patterns[number], self._forms[number]
        found, written = pattern.match(left), pattern.match(form.left)
        if found is None or written is None:
            return None
        nodes = pattern_nodes(left)
        standing: Mapping[object, Node] = {
            _number(old): new for old, new in zip(written._nodes, found._nodes, strict=True)
        }
        variables = self._variables_in(left)
        for i in self._constants:
            variables[i] = standing[_number(form.arguments[i])]
            if _number(variables[i]) is None:
                return None
        return Match(nodes, variables)

    def _replacement(self, match: Match, number: int) -> Maybe:
        try:
            lefts, right = self._sides(match.variables)
            if lefts[self._forms[number].place] is not match.root:
                return None
        except Declined:
            right = None
        except (GradsmithError, ValueError, TypeError, IndexError, ArithmeticError):
            return None  # the rule's expressions do not take these types
        try:
            applies = right is not None and self._holds(match.variables)
        except (TraceError, TypeError):  # it asks about a length known only at run time
            applies = False
        matched = current_session().matched
        matched[self] = matched.get(self, False) or applies
        return right if applies else None


def _number(node: Node) -> complex | None:
    """The one number that a constant is filled with."""
    value = fill_value(node)
    return None if value is None else value.item()
