"""A right-hand side that jumps, as smooth pieces between events.

A **switch** is an op that is piecewise constant, such as a comparison. Its value is its **mode**,
which changes when a smooth quantity, its **level**, passes some constant. Where a parameter moves
the time of a jump, the tangent equations alone miss that part of the derivative.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.rewrite.loops.groups import iterations_of
from gradsmith.rewrite.loops.parts import depending_on
from gradsmith.solvers.ode import ops
from gradsmith.solvers.ode.ops import Problem
from gradsmith.solvers.ode.switch_search import FIXED, MOST_PIECES
from gradsmith.solvers.ode.variational import opened, with_more_closed
from gradsmith.solvers.real_vectors import flattened
from gradsmith.symbolic.errors import AccuracyWarning
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.graph import Body, all_nodes, bodies_of, rebuild, topological_order
from gradsmith.symbolic.ir.leaves import constant_node, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import pack, unpacked
from gradsmith.symbolic.ir.types import FLOAT, INT, TensorType
from gradsmith.symbolic.ops import control
from gradsmith.symbolic.ops.shape import broadcast, cast_to, filled, reshape_to, stop_gradient
from gradsmith.symbolic.tracer.bodies import repeat
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor

_MOST_UNROLLED = 4000  # nodes


def _past_nearest_edge(edges: Tensor, x: Tensor) -> Tensor:
    return x - edges[np.searchsorted((edges[1:] + edges[:-1]) / 2, x)]


_COMPARING = ("less", "less_equal", "greater", "greater_equal", "share_of_larger")
_STEPPING = ("sign", "signbit", "heaviside", "relu_grad", "floor", "ceil", "trunc", "rint", "round")
_LEVELS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(_COMPARING, np.subtract),
    **dict.fromkeys((*_STEPPING, "cast"), lambda x, *_: x),
    "floor_divide": np.divide,
    "searchsorted": _past_nearest_edge,
}
# Ops that jump, in terms of switches.
_EXPANSIONS: dict[str, Callable[..., Tensor]] = {
    "remainder": lambda x, y: x - y * (x // y),
    "fmod": lambda x, y: x - y * np.trunc(x / y),
    "fraction": lambda x: x - np.trunc(x),
    "copysign": lambda x, y: np.where(np.signbit(y), -np.abs(x), np.abs(x)),
}


def _name_on_floats(node: Node) -> str:
    kind = node.operands[-1].type if node.operands and node.op.built_in else None
    return node.op.name if isinstance(kind, TensorType) and kind.dtype.kind == "f" else ""


def _is_switch(node: Node) -> bool:
    name = _name_on_floats(node)
    return name in _LEVELS and (name != "cast" or node.type.dtype.kind in "iu")


def _picks_extreme(node: Node) -> bool:
    """Such a choice is piecewise constant too, but has no one level."""
    name = _name_on_floats(node)
    sources = [x.operands[0] if x.op is broadcast else x for x in node.operands]
    is_extreme = any(x.op.name in ("max", "min", "fmax", "fmin") for x in sources)
    return name in ("argmax", "argmin") or (name == "equal" and is_extreme)


def _may_jump(node: Node) -> bool:
    return _is_switch(node) or _name_on_floats(node) in _EXPANSIONS or _picks_extreme(node)


def _jumps_inside(node: Node) -> bool:
    """A loop's own test only says when an iteration has converged."""
    if node.op not in (control.cond, control.region, *control.LOOPS):
        return False
    outputs = [x.outputs[node.op in control.LOOPS :] for x in bodies_of(node).values()]
    return any(_may_jump(inner) for nodes in outputs for inner in all_nodes(nodes))


def _written_out(node: Node) -> list[Node] | None:
    """The results of a branch, region or short loop, without its bodies."""
    if node.op is control.region:
        return node.attrs.body.inline(node.operands)
    if node.op is control.cond:
        arms = [body.inline(node.operands) for body in (node.attrs.if_true, node.attrs.if_false)]
        if not all(isinstance(x.type, TensorType) for x in arms[0]):
            return None
        chosen = Tensor(node.operands[0])
        return [np.where(chosen, Tensor(a), Tensor(b))._node for a, b in zip(*arms, strict=True)]
    count, attrs = iterations_of(node), node.attrs
    has_tapes = attrs.tapes or len(node.item_types) > 1 + attrs.carries
    size = len(list(all_nodes(attrs.body.outputs)))
    if count is None or has_tapes or count * size > _MOST_UNROLLED:
        return None
    _, state, _, invariants = control.split_operands(node.operands, attrs.carries, 0)
    for i in range(count)[:: -1 if attrs.reverse else 1]:
        state = attrs.body.inline([constant_node(i, np.int64), *state, *invariants])[1:]
    return [node.operands[0], *state]


def _exposed(output: Node, sources: Collection[Node]) -> Node:
    """The same value, with the switches that the sources may move out of any bodies."""
    while True:
        order = topological_order([output])
        moving = depending_on(order, sources)
        moved: dict[Node, Node] = {}
        for node in order:
            moved[node] = new = unpacked(rebuild(node, moved))
            if node in moving and _name_on_floats(node) in _EXPANSIONS:
                moved[node] = _EXPANSIONS[node.op.name](*map(Tensor, new.operands))._node
            elif node in moving and _jumps_inside(node) and (results := _written_out(new)):
                moved[node] = pack.node(*results)
        if moved[output] is output:
            return output
        output = moved[output]


def _warn_of_hidden(nodes: Sequence[Node]) -> None:
    for node in nodes:
        is_unsized = _is_switch(node) and not is_static(node.type.shape)
        if is_unsized or _picks_extreme(node) or _jumps_inside(node):
            where = f" at {node.origin}" if node.origin else ""
            warnings.warn(
                f"the right-hand side of an ODE makes a choice{where}, in a long loop or by an "
                "extreme, whose timing derivatives cannot follow; they are wrong if it makes the "
                "rates jump. Write the choice with np.where",
                AccuracyWarning,
                stacklevel=2,
            )
            return


class Switches(NamedTuple):
    """Bodies for a problem's switches. The last two also close over (modes, number, level)."""

    current: Body  # gives the modes and the levels
    rates: Body  # with the switches held at those of the modes that are not NaN
    event: Body  # 0 where the switch of that number has that level


def moving_switches(rates: Body, wanted: Sequence[int]) -> Switches | None:
    """None if neither the state nor a wanted parameter can move the time of a jump."""
    if not any(map(_may_jump, all_nodes(rates.outputs))):
        return None
    (*closed, t, y), (output,) = opened(rates)
    sources = [y, *[closed[i] for i in wanted]]
    with Scope(isolated=True):
        order = topological_order([_exposed(output, [t, *sources])])
        changing = depending_on(order, [t, y])
        moving = list(filter((changing & depending_on(order, sources)).__contains__, order))
        _warn_of_hidden(moving)
        # A level is smooth only while the switches that it is computed from hold still too.
        behind = set(topological_order(filter(_is_switch, moving))) & changing
        found = [x for x in order if x in behind and _is_switch(x) and is_static(x.type.shape)]
        return _bodies(closed, t, y, order, found) if found else None


def _levels(switches: Sequence[Node]) -> Tensor:
    found = [_LEVELS[x.op.name](*map(Tensor, x.operands)) for x in switches]
    return flattened([cast_to(x, float) for x in found])


def _bodies(
    closed: Sequence[Node], t: Node, y: Node, order: Sequence[Node], switches: Sequence[Node]
) -> Switches:
    current = flattened([cast_to(Tensor(x), float) for x in switches])._node
    held = [new_variable("x", kind, stopped=True) for kind in (current.type, INT, FLOAT)]
    modes, number, level = map(Tensor, held)
    moved: dict[Node, Node] = {}
    live, start = [], 0
    for node in order:
        moved[node] = rebuild(node, moved)
        if node in switches:
            live.append(moved[node])
            mode = reshape_to(modes[start : start + node.type.size], node.type.shape)
            value = np.where(np.isnan(mode), Tensor(moved[node]), mode)
            moved[node], start = cast_to(value, node.type.dtype)._node, start + node.type.size
    distance = np.where(number == FIXED, Tensor(t), _levels(live)[number]) - level
    return Switches(
        Body.of([*closed, t, y], [current, _levels(switches)._node]),
        Body.of([*closed, *held, t, y], [moved[order[-1]]]),
        Body.of([*closed, *held, t, y], [distance._node]),
    )


def found_pieces(problem: Problem, switches: Switches, times: Tensor) -> tuple[Tensor, Tensor]:
    width = 3 + switches.current.outputs[0].type.size
    types = INT, FLOAT.with_shape((MOST_PIECES, width))
    return problem.apply(ops.pieces, times, switches=switches.current, types=types)


def piece_by_piece(
    problem: Problem, switches: Switches, times: Tensor, count: Tensor, table: Tensor
) -> Tensor:
    """`problem.at(times)`, in a form whose derivatives move the ends of the pieces."""
    sign, closed = np.sign(problem.longest_step), len(problem.closed)
    held = switches.rates.parameters[closed:-2]
    jacobian = problem.jacobian and with_more_closed(problem.jacobian, closed, held)

    def piece(i: Tensor, carried: tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], bool]:
        (t, y, values), row = carried, table[i]
        smooth = problem._replace(
            closed=[*problem.closed, row[3:], cast_to(row[1], np.int64), row[2]],
            start=t,
            state=y,
            # With a break, the native back end leaves this rare path to SciPy and compiles less.
            breaks=flattened([problem.breaks, stop_gradient(t)]),
            rates=switches.rates,
            jacobian=jacobian,
        )
        end = smooth.apply(ops.crossing, row[:1], event=switches.event, smooth=True)
        is_later = (sign * times > sign * end) & (i + 1 < count)
        is_inside = ((i == 0) | (sign * times > sign * t)) & ~is_later
        found = smooth.apply(ops.flow, flattened([np.where(is_inside, times, t), end]), smooth=True)
        return (end[0], found[-1], np.where(is_inside[:, None], found[:-1], values)), True

    values = filled(0, FLOAT.with_shape((*times._type.shape, problem.size)))
    return repeat(piece, (problem.start, problem.state, values), iterations=count)[2]
