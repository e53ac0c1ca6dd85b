"""The pullback of a body: the same sweep and the same rules, run on the body itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradsmith.rewrite.autodiff.sweep import Cotangent, apply_vjp_rules, sweep
from gradsmith.rewrite.decompose import with_vjp_rules
from gradsmith.rewrite.session import current_session
from gradsmith.symbolic.ir.graph import Body
from gradsmith.symbolic.ir.leaves import known_zeros, new_variable
from gradsmith.symbolic.ir.node import Node


class Pullback:
    """`masked` has an entry for each output that gets a cotangent; `seeds` are those cotangents.

    `reached` maps each wanted parameter that a gradient reaches to whether its cotangent is masked.
    """

    def __init__(self, body: Body, wanted: Sequence[bool], masked: Mapping[int, bool]) -> None:
        self._body = body
        outputs = current_session().remember((Pullback, body), lambda: with_vjp_rules(body.outputs))
        self.seeds = {i: new_variable("g", body.outputs[i].type) for i in sorted(masked)}
        positions = [i for i, flag in enumerate(wanted) if flag]
        found = sweep(
            [(outputs[i], Cotangent(seed, masked[i])) for i, seed in self.seeds.items()],
            [body.parameters[i] for i in positions],
        )
        self._found = {i: g for i, g in zip(positions, found, strict=True) if g is not None}
        self.reached = {i: g.masked for i, g in self._found.items()}

    def cotangents(self, positions: Sequence[int]) -> list[Node]:
        """For these parameters, in terms of the body's parameters and the seeds."""
        return apply_vjp_rules(
            [
                self._found[i].node
                if i in self._found
                else known_zeros.node(type=self._body.parameters[i].type)
                for i in positions
            ]
        )
