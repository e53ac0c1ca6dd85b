"""Forward mode. A VJP is linear in its cotangent, and its own VJP is its transpose: the JVP."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from gradsmith.rewrite.autodiff.differentiate import backpropagate
from gradsmith.rewrite.autodiff.linearity import is_linear
from gradsmith.rewrite.folding import drop_zeros
from gradsmith.symbolic.errors import MissingGradientError
from gradsmith.symbolic.ir.graph import all_nodes, transform
from gradsmith.symbolic.ir.leaves import known_zeros, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.control import custom_vjp


class LinearMap(NamedTuple):
    """A graph whose outputs are linear in some fresh variables, its `inputs`."""

    inputs: list[Node]
    outputs: list[Node]


def _linear_map(
    targets: Sequence[Node],
    sources: Sequence[Node],
    also: Sequence[Node],
    masked: bool,
    *,
    linear: bool = False,
) -> tuple[list[Node], LinearMap]:
    seeds = [new_variable("seed", target.type) for target in targets]
    values, found = backpropagate(
        targets, seeds, sources, also=also, masked_seeds=masked, linear=linear
    )
    cotangents = [g or known_zeros.node(type=x.type) for g, x in zip(found, sources, strict=True)]
    return values, LinearMap(seeds, cotangents)


class Derivative:
    """The derivative of the targets for the sources, as a linear map in either direction.

    `values` are the stabilised (*targets, *also). With `masked`, a zero among a map's inputs
    discards whatever it meets, as the zeros of a Jacobian's seeds must.
    """

    def __init__(
        self,
        targets: Sequence[Node],
        sources: Sequence[Node],
        also: Sequence[Node] = (),
        *,
        masked: bool = False,
    ) -> None:
        self.values, self.pullback = _linear_map(targets, sources, also, masked)
        self._masked = masked
        self._custom = [
            node
            for node in all_nodes(targets)
            if node.op is custom_vjp or (node.op.vjp_rule and not node.op.built_in)
        ]

    @functools.cached_property
    def is_linear(self) -> bool:
        """False where a user's backward function keeps `pullback` from being what it should be."""
        return not self._custom or is_linear(self.pullback.outputs, self.pullback.inputs)

    def require_linear(self, needed_by: str) -> None:
        if not self.is_linear:
            names = ", ".join(dict.fromkeys(node.op.name for node in self._custom))
            raise MissingGradientError(
                f"{needed_by} needs a backward function that is linear in g, and that of {names} "
                "is not; use gs.vjp, gs.grad or a dense gs.jacobian",
                self._custom[0].origin,
            )

    def pushforward(self) -> LinearMap:
        """From tangents of the sources to those of the targets."""
        self.require_linear("forward mode")
        seeds, cotangents = self.pullback
        tangents, pushed = _linear_map(cotangents, seeds, (), self._masked, linear=True)[1]
        # Nothing reads the backward pass now, though branches and loops still list its values.
        unread = {seed: known_zeros.node(type=seed.type) for seed in seeds}
        return LinearMap(tangents, transform(pushed, drop_zeros, unread))
