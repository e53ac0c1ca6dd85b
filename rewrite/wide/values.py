"""Arrays of floats whose wide elements are computed only when something asks for them."""

from __future__ import annotations

import contextlib
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gradsmith.rewrite.wide.numbers import Numbers, Wide
from gradsmith.symbolic.ir.node import Node

Places: TypeAlias = np.ndarray  # positions in a flattened array
_SERIALS = itertools.count()


class Unavailable(Exception):
    """Wide numbers cannot be had for `node`. `cause` tells the user why."""

    def __init__(self, node: Node, cause: str) -> None:
        super().__init__(cause)
        self.cause, self.line = cause, node.origin


class NoWideForm(Unavailable):
    def __init__(self, node: Node) -> None:
        super().__init__(node, f"{node.op.name} has no form in wide arithmetic")


class OverBudget(Unavailable):
    pass


class Budget:
    """Counts operations. They are paid for before they are done."""

    def __init__(self, operations: float) -> None:
        self.limit, self.spent = operations, 0.0

    @contextlib.contextmanager
    def share(self, part: float) -> Iterator[None]:
        """Inside, only that part of what is left may be spent."""
        whole = self.limit
        self.limit = self.spent + part * (whole - self.spent)
        try:
            yield
        finally:
            self.limit = whole

    def spend(self, operations: float, node: Node) -> None:
        self.spent += operations
        if self.spent > self.limit:
            raise OverBudget(node, "that would take more than its budget")


class Plan(NamedTuple):
    """How to get some wide elements: `compute` takes a list of numbers for each of the `needs`."""

    needs: Sequence[tuple[Value, Places]]
    compute: Callable[..., Sequence[Wide]]
    work: float = 0
    places: Places | None = None  # those that it gives, if more than were asked for


Planner: TypeAlias = Callable[[Places], Plan]


class Value:
    """One array of a run. Without a `planner`, its `floats` are exact.

    `moves` says that it depends on a point that has been moved. `hot` marks the elements that
    floats cannot stand for, so that what is computed from them must be wide too. `is_overruled`
    marks the outcome of a test that wide numbers decided against the floats.
    """

    __slots__ = (
        "floats", "hot", "is_overruled", "is_stopped", "known", "moves", "node", "planner",
        "serial",
    )  # fmt: skip

    def __init__(
        self, node: Node, floats: object, planner: Planner | None = None, *, moves: bool = False
    ) -> None:
        self.node = node
        self.floats = np.asarray(floats)
        self.planner = planner
        self.moves = moves
        self.is_stopped = False  # it moves only through `stop_gradient`
        self.is_overruled = False
        self.hot: np.ndarray | None = None
        self.known: dict[int, Wide] = {}
        self.serial = next(_SERIALS)

    # With these, the kernels of branches and loops run on values as they do on arrays.
    def __bool__(self) -> bool:
        return bool(self.floats)

    def __index__(self) -> int:
        return int(self.floats)

    @property
    def dtype(self) -> np.dtype:
        return self.floats.dtype

    def places(self) -> Places:
        """The position of each element, in an array of the same shape."""
        return np.arange(self.floats.size).reshape(self.floats.shape)

    def at(self, places: Places) -> np.ndarray:
        return self.floats.flat[places.ravel()].reshape(places.shape)


def wide_elements(value: Value, places: Places, numbers: Numbers, budget: Budget) -> list[Wide]:
    """Those elements of `value`. The whole chain behind them is planned, and paid for, first."""
    wanted: dict[Value, set[int]] = {}
    waiting: list[tuple[int, Value]] = []

    def ask(source: Value, at: Places) -> None:
        if source.planner is not None and at.size:
            if source not in wanted:
                heapq.heappush(waiting, (-source.serial, source))
            wanted.setdefault(source, set()).update(at.ravel().tolist())

    def read(source: Value, at: Places) -> list[Wide]:
        if source.planner is not None:
            return [source.known[i] for i in at.ravel().tolist()]
        exact = source.at(at).ravel().tolist()
        return exact if source.dtype == bool else list(map(numbers.mp.convert, exact))

    ask(value, places)
    steps = []
    while waiting:
        source = heapq.heappop(waiting)[1]
        missing = sorted(i for i in wanted.pop(source) if i not in source.known)
        if missing and source.planner is not None:
            budget.spend(len(missing) / 4, source.node)
            plan = source.planner(np.array(missing))
            budget.spend(plan.work, source.node)
            steps.append((source, missing if plan.places is None else plan.places.tolist(), plan))
            for need in plan.needs:
                ask(*need)
    for source, found, plan in reversed(steps):
        results = plan.compute(*[read(*need) for need in plan.needs])
        source.known.update(zip(found, results, strict=True))
    return read(value, places)
