"""Replacing the parts of a graph that kernels compute by calls of those kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from gradsmith.backends.common.kernel_call import native
from gradsmith.backends.common.module import Module
from gradsmith.backends.native.ir import Expr
from gradsmith.backends.native.library import Library
from gradsmith.backends.native.loops.kernel_builder import Builder, Scope
from gradsmith.backends.native.loops.step_writer import StepWriter
from gradsmith.backends.native.planning.native_ops import (
    CONTROL,
    LOOPS,
    ONLY_IN_LOOPS,
    ROUTINES,
    consumed_by,
    is_array,
    is_generated,
    is_native,
    is_reduction,
    is_update,
    largest_work,
    name_of,
    needs_library,
    volume,
)
from gradsmith.backends.native.planning.plan import Group, Plan, nodes_of
from gradsmith.backends.native.planning.terms import sizes_needed
from gradsmith.backends.native.planning.tiles import Tiling
from gradsmith.backends.native.runtime.heap import HANDLE, new_heap
from gradsmith.backends.native.runtime.threads import thread_count
from gradsmith.symbolic.ir.graph import (
    Body,
    all_nodes,
    bodies_of,
    map_bodies,
    move_sizes,
    rebuild,
    topological_order,
    users_of,
)
from gradsmith.symbolic.ir.names import Names
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import Note, Rank, add_note
from gradsmith.symbolic.ir.op import is_view
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import INT, TapeType, TensorType

# With larger work in its body, a loop or branch is left to Python, whose kernels use threads.
_LARGEST_NATIVE_BODY = 400_000
_LONGEST_KERNEL = 300  # terms; LLVM's time grows faster than a function's length
_LOOP = 6  # terms that take as long to compile as one loop


class Fuser:
    """Rewrites graphs for one module. `left` counts the ops that NumPy or SciPy still compute."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.library = Library(module)
        self.left: Counter[str] = Counter()
        self._bodies: dict[Body, Body] = {}

    def fuse(self, outputs: Sequence[Node], names: Names, *, in_body: bool = False) -> list[Node]:
        return _Graph(self, outputs, names, in_body).rewritten()

    def fuse_body(self, body: Body, names: Names) -> Body:
        if body not in self._bodies:
            self._bodies[body] = body.with_outputs(self.fuse(body.outputs, names, in_body=True))
        return self._bodies[body]


def _is_outside(node: Node, outside: set[Node], in_body: bool) -> bool:
    """Whether the Python code around the kernels has the node's value, or computes it."""
    name = name_of(node)
    if name == "get":
        return node.operands[0] in outside
    if name in ("variable", "parameter", "check", "require_shape") or not is_native(node):
        return True
    if name in ONLY_IN_LOOPS or needs_library(node):
        return True
    if node.is_constant and (
        is_reduction(node) or name in ROUTINES or (name == "constant" and not is_generated(node))
    ):
        return True
    # A kernel would copy an array that a Python loop carries, where NumPy updates it in place.
    carried = [node.operands[i] for i in consumed_by(node) if node.operands[i] in outside]
    if name in CONTROL:
        inside = (x for body in bodies_of(node).values() for x in all_nodes(body.outputs))
        if name not in LOOPS and any(map(needs_library, inside)):
            return True  # it runs once, so a call from Python costs nothing
        work = largest_work(node)
        copied = sum(volume(x.type.shape) for x in carried) if in_body else 0
        return work > _LARGEST_NATIVE_BODY or copied > 16 * work + 4096
    return in_body and bool(carried)


def _outside_nodes(order: Sequence[Node], outputs: Sequence[Node], in_body: bool) -> set[Node]:
    """Kernels and Python keep tapes differently, so all the loops on one tape go the same way."""
    users = users_of(order)
    outside: set[Node] = set()
    while True:
        for node in order:
            if node not in outside and _is_outside(node, outside, in_body):
                outside.add(node)
        before = len(outside)
        for tape in order:
            if isinstance(tape.type, TapeType):
                sharing = [tape, *tape.operands, *users[tape]]
                if tape in outputs or not outside.isdisjoint(sharing):
                    outside.update(sharing)
        if len(outside) == before:
            return outside


class _Graph:
    def __init__(self, fuser: Fuser, outputs: Sequence[Node], names: Names, in_body: bool) -> None:
        self.fuser, self.outputs, self.names = fuser, outputs, names
        order = topological_order(outputs)
        self.outside = _outside_nodes(order, outputs, in_body)
        self.sizes = {x for node in order for x in sizes_needed(node)}
        feeds = {node: self._sources(node.inputs) for node in order if node in self.outside}
        wanted = self._sources([*outputs, *[x for node in outputs for x in sizes_needed(node)]])
        self.plan = Plan(order, wanted, self.outside, feeds)
        self.moved: dict[Node, Node] = {}

    def _is_free(self, node: Node) -> bool:
        """Whether Python can have the node's value at no cost, given its inputs."""
        is_cheap = node.is_constant or is_view(node) or name_of(node) in ("constant", "size_value")
        is_zeros = name_of(node) == "known_zeros"
        return (is_cheap or is_zeros) and node not in self.sizes

    def _sources(self, nodes: Iterable[Node]) -> list[Node]:
        """What must be in memory for Python to have the nodes' values."""
        found, pending = [], list(dict.fromkeys(nodes))
        for node in pending:
            if not self._is_free(node) or (node in self.outside and not node.is_constant):
                found.append(node)
            elif not node.is_constant:
                pending += [x for x in node.inputs if x not in pending]
        return found

    def _in_python(self, nodes: Sequence[Node]) -> list[Node]:
        for node in topological_order(nodes, stop=self.moved):
            if node not in self.moved:
                assert node in self.outside or self._is_free(node) or node.is_constant
                self.moved[node] = rebuild(node, self.moved)
        return [self.moved[node] for node in nodes]

    def rewritten(self) -> list[Node]:
        for steps in self._runs():
            if isinstance(node := steps[0], Node) and node in self.outside:
                self._leave(node)
            else:
                self._call_kernel(steps)
        return self._in_python(self.outputs)

    def _leave(self, node: Node) -> None:
        (rebuilt,) = self._in_python([node])
        if not getattr(node.attrs, "errstate", ()):  # only NumPy heeds an errstate
            self.moved[node] = map_bodies(
                rebuilt, lambda body: self.fuser.fuse_body(body, self.names.inside(node, body))
            )
        if node.operands and not (node.is_constant or is_view(node)):
            self.fuser.left[node.op.name] += name_of(node) not in ("get", "check")

    def _runs(self) -> Iterator[list[Any]]:
        """The steps, cut into kernels and single ops for Python."""
        run: list[Any] = []
        held: set[Node] = set()
        length = 0
        for step in self.plan.steps:
            nodes = nodes_of(step)
            tiling = Tiling(self.plan, step) if isinstance(step, Group) else None
            # Between kernels, the memory of large arrays that are dead is used again.
            is_alone = (tiling and tiling.chunks(repeats=False) != 1) or nodes[0] in self.outside
            # The caller provides buffers, so it must know their sizes before the kernel runs.
            needed = (x for node in nodes for x in self.plan.needs[node] if x in self.sizes)
            is_full = length > _LONGEST_KERNEL or not held.isdisjoint(needed)
            if run and (is_alone or (is_full and name_of(nodes[0]) != "get")):
                yield run
                run, held, length = [], set(), 0
            if is_alone:
                yield [tiling or step]
            else:
                run.append(tiling or step)
                held.update(nodes)
                nests = tiling.nests if tiling else []
                length += _LOOP + sum(len(nest.terms) + _LOOP * len(nest.axes) for nest in nests)
        if run:
            yield run

    def _call_kernel(self, steps: Sequence[Node | Tiling]) -> None:
        code = Builder()
        scope = Scope(code, self.names, inside=False)
        nodes = [
            node
            for step in steps
            for node in ([s.node for s in step.statements] if isinstance(step, Tiling) else [step])
        ]
        members = set(nodes)
        results = [node for node in nodes if not self.plan.is_local(node, members)]
        homes = {
            x: code.buffer(scope.variable_for(x), x.tensor_type) for x in results if is_array(x)
        }
        scope.homes = self._homes(homes, nodes)
        writer = StepWriter(scope, self.plan)
        for step in steps:
            writer.write(step)
        for node, home in homes.items():
            if scope[node] is not home:
                scope.copy(home, scope[node], node.tensor_type)
        scalars = [node for node in results if node not in homes]
        is_brief = all(isinstance(step, Tiling) and step.row is None for step in steps)
        kernel = code.kernel([scope[node] for node in scalars], is_brief=is_brief)

        operands = self._in_python(list(code.operands))
        operands += [self._supplied(new_heap, INT.with_shape([HANDLE]))] if code.uses_heap else []
        operands += [self._supplied(thread_count, INT)] if code.uses_threads else []
        kinds = [INT if isinstance(x.type, TapeType) else x.type for x in scalars]
        call = native.node(
            *operands,
            function=self.fuser.library.add(kernel, self.names[(results or nodes)[-1]].name),
            types=move_sizes((*code.buffers.values(), *kinds), self.moved),
            buffers=tuple(range(len(code.buffers))),
            sizes=tuple(code.sizes),
        )
        call.origin = call.origin or nodes[-1].origin
        add_note(call, Note(self.names[nodes[0]].place))
        items = {node: list(code.buffers).index(home) for node, home in homes.items()}
        items |= {node: len(code.buffers) + number for number, node in enumerate(scalars)}
        for item, buffer in enumerate(code.buffers):
            if item not in items.values():
                add_note(get.node(call, item=item), Note(None, buffer.detail, Rank.DESCRIBED))
        for node, item in items.items():
            self.moved[node] = get.node(call, item=item)
            note = self.names[node]
            add_note(self.moved[node], note._replace(rank=note.rank or Rank.DESCRIBED))

    def _homes(self, homes: dict[Node, Expr], nodes: Sequence[Node]) -> dict[Node, Expr]:
        """A result that comes of updates in place starts out in the result's buffer."""
        homes, members = dict(homes), set(nodes)
        for node in reversed(nodes):
            writer, position = node, 0
            if name_of(node) == "get" and name_of(node.operands[0]) in LOOPS:
                writer, position = node.operands[0], node.attrs.item
            elif not is_update(node):
                continue
            is_donated = node in homes and position in self.plan.donated[writer]
            if is_donated and writer.operands[position] in members:
                homes[writer.operands[position]] = homes[node]
        return homes

    def _supplied(self, function: Callable[[], Any], kind: TensorType) -> Node:
        """The one result of a function of the runtime."""
        name = self.fuser.module.helper(function)
        result = get.node(native.node(function=name, types=(kind,), buffers=(), sizes=()), item=0)
        add_note(result, Note(None, "heap" if kind.shape else "threads", Rank.DESCRIBED))
        return result
