"""The options of one compilation, and the record of what the engine did in it."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from gradsmith.rewrite.rule import Identity
from gradsmith.symbolic.ir.graph import Body, map_bodies, transform
from gradsmith.symbolic.ir.node import Node

Result = TypeVar("Result")
_CURRENT: contextvars.ContextVar[Session | None] = contextvars.ContextVar("session", default=None)


class Saturation(NamedTuple):
    stage: str
    sizes: list[int]  # e-nodes after loading, and after each step
    stop_reason: str


class PassRun(NamedTuple):
    name: str
    changed: bool  # whether the graph came out different


class PassChange(NamedTuple):
    """An event in a session's history."""

    name: str
    before: Sequence[Node]
    after: Sequence[Node]


class Differentiation(NamedTuple):
    """Enough to do one again, which is how its steps are found."""

    targets: Sequence[Node]
    run: Callable[[], object]
    options: Session


@dataclasses.dataclass
class Session:
    """`rules` are the user's; `without` names rules to leave out of the egglog program."""

    optimize: str | None = None
    rules: tuple[Identity, ...] = ()
    without: frozenset[str] = frozenset()
    is_native: bool = False  # whether loops will run as machine code
    rules_fired: Counter[str] = dataclasses.field(default_factory=Counter)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    saturations: list[Saturation] = dataclasses.field(default_factory=list)
    passes: list[PassRun] = dataclasses.field(default_factory=list)
    # The user's rules whose left side was met, and whether their conditions ever held.
    matched: dict[Identity, bool] = dataclasses.field(default_factory=dict, kw_only=True)
    differentiations: list[Differentiation] = dataclasses.field(default_factory=list, repr=False)
    history: list[object] | None = dataclasses.field(default=None, repr=False)  # if it keeps one
    _memo: dict[object, Any] = dataclasses.field(default_factory=dict, repr=False)
    _tokens: list[contextvars.Token] = dataclasses.field(default_factory=list, repr=False)
    _stages: list[str] = dataclasses.field(default_factory=list, repr=False)

    def __enter__(self) -> Session:
        self._tokens.append(_CURRENT.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._tokens.pop())
        if not self._tokens:
            self._memo.clear()

    def copy(self) -> Session:
        """A closed session with the same options, whose record goes on from this one's."""
        options = self.optimize, self.rules, self.without, self.is_native
        counts = self.rules_fired.copy(), self.seconds.copy()
        return Session(
            *options,
            *counts,
            self.saturations.copy(),
            self.passes.copy(),
            self.differentiations.copy(),
            matched=self.matched.copy(),
        )

    def recording(self, history: list[object] | None) -> Session:
        """A new session with the same options, which adds its events to `history`."""
        return Session(self.optimize, self.rules, self.without, self.is_native, history=history)

    def note(self, event: object) -> None:
        if self.history is not None:
            self.history.append(event)

    def note_differentiation(self, targets: Sequence[Node], run: Callable[[], object]) -> None:
        """One that a rule or a pass asks for comes about again with them, and is not listed."""
        if not {"differentiate", "lower"} & set(self._stages):
            self.differentiations.append(Differentiation(targets, run, self.recording(None)))

    @property
    def optimises(self) -> bool:
        """False if the arithmetic must stay as written."""
        return self.optimize != "none"

    def run_pass(
        self, name: str, run: Callable[..., list[Node]], outputs: Sequence[Node], *more: object
    ) -> list[Node]:
        """`run(outputs, *more)`, recorded under this name."""
        result = run(outputs, *more)
        self.passes.append(PassRun(name, changed=result != list(outputs)))
        self.note(PassChange(name, outputs, result))
        return result

    def remember(self, key: object, compute: Callable[[], Result]) -> Result:
        """`compute()`, once for each key while the session is open."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def current_stage(self) -> str:
        return " > ".join(self._stages[:1] + self._stages[1:][-1:]) or "finishing"

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Count the time inside towards this stage, and not towards the one around it."""
        start = time.perf_counter()
        self._stages.append(name)
        try:
            yield
        finally:
            elapsed = time.perf_counter() - start
            self._stages.pop()
            self.seconds[name] = self.seconds.get(name, 0.0) + elapsed
            for outer in self._stages[-1:]:
                self.seconds[outer] = self.seconds.get(outer, 0.0) - elapsed


def current_session() -> Session:
    """The open session, or a new one with the default options."""
    return _CURRENT.get() or Session()


def in_own_bodies(node: Node, run: Callable[[Sequence[Node]], list[Node]]) -> Node:
    """`node` with `run` applied to the outputs of each of its bodies, once a session."""

    def change(body: Body) -> Body:
        return current_session().remember((run, body), lambda: body.with_outputs(run(body.outputs)))

    return map_bodies(node, change)


def in_bodies(outputs: Sequence[Node], run: Callable[[Sequence[Node]], list[Node]]) -> list[Node]:
    """`outputs` with that done to each node."""
    return transform(outputs, lambda node: in_own_bodies(node, run))
