"""Deciding, from when each array dies, which steps run in place and which use the workspace."""

from __future__ import annotations

from collections.abc import Iterable

from gradsmith.backends.numpy.steps import Block, Buffer, Kind, Step, Value

# A smaller array comes from the allocator as quickly, and reads better as part of an expression.
SMALLEST_REUSED = 1 << 14  # bytes
_LARGEST_KEPT = 1 << 27  # bytes; a larger array is not held on to between calls


def prune(block: Block, needed: set[Value]) -> list[Value]:
    """Drop the steps that nothing needs, and give the values that the rest read from outside."""
    needed.update(block.ends)
    reads, kept = dict.fromkeys(block.ends), []
    for step in reversed(block.steps):
        if step.kind in (Kind.EXPRESSION, Kind.OWN) and step.results[0] not in needed:
            continue
        for body in step.bodies:
            step.reads += prune(body, needed)
        needed.update(step.reads)
        reads.update(dict.fromkeys(step.reads))
        kept.append(step)
    block.steps = kept[::-1]
    return [value for value in reads if value.block is not block]


def _wanted(step: Step) -> Iterable[Value]:
    """The arrays that the step, or one in its arms, would take over if they were dead."""
    if step.kind is Kind.OWN:
        yield step.reads[0].owner
    elif step.kind is Kind.BRANCH:
        for body in step.bodies:
            for inner in body.steps:
                yield from _wanted(inner)


def _detach_parts(block: Block) -> None:
    """Copy each small view that would otherwise force a copy of the whole array behind it."""
    until = dict.fromkeys(block.ends, len(block.steps))
    taken_at: dict[Value, tuple[int, Step]] = {}
    for i, step in reversed(list(enumerate(block.steps))):
        for value in _wanted(step):
            taken_at.setdefault(value, (i, step))
        for value in step.reads:
            until.setdefault(value, i)
        for result in step.results:
            if step.kind is Kind.EXPRESSION and result.shape and not result.whole:
                end = until.get(result, i)
                takers = [taken_at[x.owner] for x in result.bases if x.owner in taken_at]
                if any(end > at or (end == at and taker.bodies) for at, taker in takers):
                    step.text, result.bases = f"{step.text}.copy()", ()
            for base in result.bases:
                until[base] = max(until.get(base, i), until.get(result, i))


class _Plan:
    """The plan for one block, which may overwrite the arrays that it makes or is `given`."""

    def __init__(self, block: Block, given: Iterable[Value]) -> None:
        self.block = block
        self.owned = set(given)
        self.last: dict[Value, int] = {}
        _detach_parts(block)
        for i, step in enumerate(block.steps):
            self.last.update({root: i for value in step.reads for root in value.roots})
            for result in step.results:
                if result.bases:
                    roots = [root for base in result.bases for root in base.roots]
                    result.roots = tuple(dict.fromkeys(roots))
                elif result.shape:
                    result.roots = (result,)
        self.last.update({root: len(block.steps) for end in block.ends for root in end.roots})
        self.leaving = set(block.ends)
        self.leaving.update(
            step.reads[0].owner
            for step in block.steps
            if step.kind is Kind.OWN and step.results[0] in self.leaving
        )
        for self.now, step in enumerate(block.steps):
            if step.kind is Kind.LOOP:
                self._loop(step)
            elif step.kind is Kind.BRANCH:
                self._branch(step)
            else:
                self._simple(step)

    def _bind(self, value: Value, buffer: Buffer | None) -> None:
        assert buffer is not None
        value.buffer = buffer
        self.owned.add(value)
        if buffer.first.block is self.block:
            buffer.end = self.last.get(value, self.now)

    def _replace(self, result: Value, dead: Value) -> None:
        result.replaces = dead
        self._bind(result, dead.owner.buffer)

    def _is_dead(self, value: Value, step: Step) -> bool:
        """Whether this step is the last to need the array, and reads it in no other way."""
        root = value.owner
        return (
            root in self.owned
            and self.last[root] == self.now
            and not any(root in other.roots for other in step.reads if other is not value)
        )

    def _simple(self, step: Step) -> None:
        for kept in step.keeps:
            if kept.buffer is not None:
                kept.buffer.escapes = True
        for result, taken in zip(step.results, step.takes, strict=False):
            self._replace(result, taken)
        for result in step.results[len(step.takes) :]:
            if result.roots != (result,):
                continue
            size = result.nbytes
            is_large = size is None or size >= SMALLEST_REUSED
            options = {step.reads[0]: ""} if step.kind is Kind.OWN else step.reuses
            dead = [x for x in options if self._is_dead(x, step)]
            if dead and (is_large or step.kind is Kind.OWN):
                # A result that leaves is best put where memory was allocated anyway.
                dead.sort(key=lambda x: result in self.leaving and x.block is self.block)
                self._replace(result, dead[0])
                step.into = options[dead[0]]
            else:
                fits = size is not None and SMALLEST_REUSED <= size <= _LARGEST_KEPT
                self._bind(result, Buffer(result, escapes=step.into is None or not fits))

    def _merge(self, result: Value, sources: list[Value]) -> None:
        """The result is one of the sources: the same buffer as before, or else allocated memory."""
        buffers = [source.buffer for source in sources if source.buffer is not None]
        is_outer = buffers[0].first.block not in {source.block for source in sources[-1:]}
        if is_outer and all(buffer is buffers[0] for buffer in buffers):
            self._bind(result, buffers[0])
        else:
            for buffer in buffers:
                buffer.escapes = True
            self._bind(result, Buffer(result, escapes=True))

    def _branch(self, step: Step) -> None:
        roots = [root for value in step.reads for root in value.roots]
        given = [root for root in roots if root in self.owned and self.last[root] == self.now]
        for body in step.bodies:
            _Plan(body, given)
        for result, *ends in zip(step.results, *[body.ends for body in step.bodies], strict=True):
            if result.shape:
                self._merge(result, ends)

    def _loop(self, step: Step) -> None:
        (body,) = step.bodies
        for parameter, start in zip(body.parameters, step.takes, strict=True):
            if parameter.shape:
                parameter.roots, parameter.buffer = (parameter,), start.buffer
                parameter.replaces = start
        _Plan(body, [parameter for parameter in body.parameters if parameter.shape])
        for result, parameter, end in zip(step.results, body.parameters, body.ends, strict=True):
            result.replaces = parameter
            if result.shape:
                self._merge(result, [parameter, end])


class Workspace:
    """Numbers the buffers that do not escape, so that ones never alive together share a slot."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._free: list[int] = []

    def lend(self, block: Block) -> None:
        ending: dict[int, list[int]] = {}
        for i, step in enumerate(block.steps):
            for result in step.results:
                buffer = result.buffer
                if buffer is not None and buffer.first is result and not buffer.escapes:
                    buffer.slot = self._take(result.nbytes or 0)
                    ending.setdefault(buffer.end, []).append(buffer.slot)
            for body in step.bodies:
                self.lend(body)
            self._free += ending.pop(i, ())

    def _take(self, size: int) -> int:
        # The slot freed last is the likeliest to be in the cache.
        for slot in reversed(self._free[-16:]):
            if self.sizes[slot] // 4 <= size <= 2 * self.sizes[slot]:
                self._free.remove(slot)
                self.sizes[slot] = max(self.sizes[slot], size)
                return slot
        self.sizes.append(size)
        return len(self.sizes) - 1


def plan(main: Block) -> Workspace:
    _Plan(main, ())
    for end in main.ends:
        if end.buffer is not None:
            end.buffer.escapes = True
    workspace = Workspace()
    workspace.lend(main)
    return workspace
