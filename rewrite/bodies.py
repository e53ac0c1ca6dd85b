"""Running a pass inside the bodies of branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradsmith.rewrite.session import current_session
from gradsmith.symbolic.ir.graph import Body, map_bodies, transform
from gradsmith.symbolic.ir.node import Node


def in_bodies(outputs: Sequence[Node], run: Callable[[Sequence[Node]], list[Node]]) -> list[Node]:
    """`outputs` with `run` applied to the outputs of each body that its nodes hold."""

    def change(body: Body) -> Body:
        return current_session().remember((run, body), lambda: body.with_outputs(run(body.outputs)))

    return transform(outputs, lambda node: map_bodies(node, change))
