"""Steps as lines of source: names for values, and short expressions written where they are used."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gradsmith.backends.common.module import Module
from gradsmith.backends.common.routine import Line
from gradsmith.backends.numpy.precedence import ATOM, NEGATION, levels
from gradsmith.backends.numpy.steps import MENTION, Block, Kind, Step, Value
from gradsmith.symbolic.errors import Location
from gradsmith.symbolic.ir.dims import Shape

_WIDTH = 88  # expressions are written into a line only while it stays this short
_FREED_EARLY = 1 << 20  # bytes
_NAME = re.compile(r"\w+")

SlotView = tuple[int, str, Shape]  # a slot of the workspace, seen with a dtype and shape


class _Code(NamedTuple):
    text: str
    level: int  # how tightly it binds
    origin: Location | None  # None for what belongs to whichever line uses it
    is_fragile: bool  # it reads memory that a later step may overwrite


def _text_of(step: Step) -> str:
    """The form of the step that the memory plan chose."""
    if step.into is not None and _has_memory(step.results[0]):
        return step.into
    return step.text


def _has_memory(value: Value) -> bool:
    return value.replaces is not None or (value.buffer is not None and not value.buffer.escapes)


class Printer:
    def __init__(self, module: Module, values: Sequence[Value], blocks: Sequence[Block]) -> None:
        self.module = module
        self.values = values
        self.uses: Counter[Value] = Counter()
        self.views: dict[SlotView, Value] = {}
        self.computed: set[Value] = set()
        self.hints: dict[Value, str] = {}
        self.lines: list[Line] = []
        self.large: dict[str, None] = {}
        self.indent = ""
        self.stem = "t"
        # Expressions that are used once, held back in the hope of writing them there.
        self.waiting: dict[Value, _Code] = {}
        self.fragile: dict[Value, _Code] = {}
        for block in blocks:
            self._count(block)

    def _count(self, block: Block) -> None:
        self.uses.update(block.ends)
        for step in block.steps:
            texts = [body.header for body in step.bodies] or [_text_of(step)]
            self.uses.update([self.values[int(n)] for t in texts for n in MENTION.findall(t)])
            if step.kind is Kind.EXPRESSION:
                self.computed.update(step.results)
            elif step.kind is Kind.LOOP:
                self.uses.update(step.takes)
            # Counted twice, so that an array that is overwritten gets a name.
            self.uses.update([x.replaces for x in step.results if x.replaces] * 2)
            for body in step.bodies:
                self._count(body)

    def block(
        self, block: Block, stem: str, results: Sequence[str] = ()
    ) -> tuple[list[Line], list[str]]:
        """The lines of an outermost block, and the names, like `results`, that hold its ends."""
        self.lines, self.large, self.stem = [], {}, stem
        for end, hint in zip(block.ends, results, strict=True):
            # An array has a result's name from the start only if it never holds anything else.
            while end.replaces is not None and end not in self.computed:
                end = end.replaces
            if end.replaces is None and end.block is block:
                self.hints.setdefault(end, hint)
        self._steps(block)
        self._flush(self.fragile, self.waiting)
        names = []
        for end, hint in zip(block.ends, results, strict=True):
            name = self._name(end)
            has_hint = re.fullmatch(rf"{re.escape(hint)}(_\d+)?", name)
            if not has_hint or name in names or end.block is not block:
                name, source = self.module.fresh(hint), name
                self._line(f"{name} = {source}", None)
            names.append(name)
        return self.lines, names

    def _name(self, value: Value) -> str:
        if value.name is None:
            buffer = value.buffer
            if value.replaces is not None:
                value.name = self._name(value.replaces)
            elif buffer is not None and buffer.slot is not None and buffer.first is value:
                twin = self.views.setdefault((buffer.slot, value.dtype.str, value.shape), value)
                value.name = twin.name or self.module.fresh("w", numbered=True)
            elif value in self.hints:
                value.name = self.module.fresh(self.hints[value])
            else:
                stem = "tape" if value.dtype is None and not value.bases else self.stem
                value.name = self.module.fresh(stem, numbered=True)
                may_be_large = value.shape and (value.nbytes or _FREED_EARLY) >= _FREED_EARLY
                if may_be_large and not self.indent:
                    self.large[value.name] = None
        return value.name

    def _line(self, text: str, origin: Location | None) -> None:
        self.lines += [Line(self.indent + line, origin) for line in text.split("\n") if line]

    def _assign(self, value: Value, waiting: _Code) -> None:
        self._line(f"{self._name(value)} = {waiting.text}", waiting.origin)

    def _flush(self, *groups: dict[Value, _Code]) -> None:
        for group in groups:
            for value, waiting in group.items():
                self._assign(value, waiting)
            group.clear()

    def _render(self, text: str, origin: Location | None) -> _Code:
        """The text with its values filled in."""
        parts = MENTION.split(text)
        level, needs = levels(tuple(parts[::2]))
        room = _WIDTH - len(self.indent) - 8 - sum(map(len, parts))
        is_fragile = False
        for i, need in enumerate(needs):
            value = self.values[int(parts[2 * i + 1])]
            waiting = self.fragile.pop(value, None) or self.waiting.pop(value, None)
            belongs = waiting and (origin is None or waiting.origin in (origin, None))
            if waiting and belongs and len(waiting.text) <= room:
                filled, binds = waiting.text, waiting.level
                room -= len(filled)
                is_fragile |= waiting.is_fragile
                origin = origin or waiting.origin
            else:
                if waiting:
                    self._assign(value, waiting)
                filled = self._name(value)
                binds = NEGATION if filled.startswith("-") else ATOM
            parts[2 * i + 1] = f"({filled})" if binds < need else filled
            level = binds if parts[::2] == ["", ""] else level
        return _Code("".join(parts), level, origin, is_fragile)

    def _steps(self, block: Block) -> None:
        glue = set(block.shared.values())
        for step in block.steps:
            if step.bodies:
                self._compound(step)
            elif step.kind in (Kind.EXPRESSION, Kind.OWN) and not _has_memory(step.results[0]):
                self._expression(step, step.results[0] in glue)
            else:
                code = self._render(_text_of(step), step.origin)
                self._flush(self.fragile, self.waiting if step.kind is Kind.CHECK else {})
                self._line(code.text, code.origin)

    def _expression(self, step: Step, is_glue: bool) -> None:
        (result,) = step.results
        code = self._render(step.text, None if is_glue else step.origin)
        if self.uses[result] != 1 or result in self.hints:
            self._assign(result, code._replace(origin=code.origin or step.origin))
        elif code.is_fragile or (not result.bases and any(value.roots for value in step.reads)):
            self.fragile[result] = code._replace(is_fragile=True)
        else:
            self.waiting[result] = code

    def _move(
        self, targets: Sequence[Value], sources: Sequence[Value], origin: Location | None
    ) -> None:
        """Assign all at once: line by line where no later source reads an earlier target."""
        codes = [self._render(str(source), None) for source in sources]
        origins = {code.text: code.origin for code in codes}
        self._flush(self.fragile, self.waiting)
        moves = [(self._name(x), code.text) for x, code in zip(targets, codes, strict=True)]
        moves = [(name, text) for name, text in moves if name != text]
        reads = [set(_NAME.findall(text)) - {name} for name, text in moves]
        readers = Counter(name for names in reads for name in names)
        blocked = []
        for move, names in zip(moves, reads, strict=True):
            if readers[move[0]]:
                blocked.append(move)
            else:
                readers.subtract(names)
                self._line(" = ".join(move), origins[move[1]] or origin)
        if blocked:
            self._line(" = ".join(", ".join(side) for side in zip(*blocked, strict=True)), origin)

    def _compound(self, step: Step) -> None:
        is_loop = step.kind is Kind.LOOP
        if is_loop:
            self._move(step.bodies[0].parameters, step.takes, step.origin)
        else:
            for i, result in enumerate(step.results):
                result.replaces = _common_source([body.ends[i] for body in step.bodies])
        for body in step.bodies:
            header = self._render(body.header, step.origin).text
            self._flush(self.fragile, self.waiting)
            self._line(header, step.origin)
            start = len(self.lines)
            self.indent += "    "
            self._steps(body)
            self._move(body.parameters if is_loop else step.results, body.ends, step.origin)
            if len(self.lines) == start and header == "else:":
                self.lines.pop()
            elif len(self.lines) == start:
                self._line("pass", step.origin)
            self.indent = self.indent[:-4]

    def with_early_frees(self, lines: Sequence[Line]) -> list[Line]:
        """The lines, with each large array deleted after its last use."""
        alive = set(self.large)
        if not alive:
            return list(lines)
        result: list[Line] = []
        end, dead = len(lines), []
        for i in reversed(range(len(lines))):
            names = [name for name in dict.fromkeys(_NAME.findall(lines[i].text)) if name in alive]
            alive.difference_update(names)
            dead += names
            if not lines[i].text.startswith((" ", "else:")):
                if dead and end < len(lines) - 1:
                    result.append(Line(f"del {', '.join(dead)}"))
                result += lines[i:end][::-1]
                end, dead = i, []
        return result[::-1]


def _common_source(ends: Sequence[Value]) -> Value | None:
    """The outer array that every arm updates in place, whose name the result can keep."""
    sources = set()
    for end in ends:
        arm = end.block
        while end.replaces is not None and (end.block is arm or end.block.parent is arm):
            end = end.replaces
        sources.add(None if end.block is arm or not end.shape else end)
    return sources.pop() if len(sources) == 1 else None
