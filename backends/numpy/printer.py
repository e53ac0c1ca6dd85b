"""Steps as lines of source: names for values, and short expressions written where they are used."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.backends.common.module import Module
from gradsmith.backends.common.routine import Line
from gradsmith.backends.numpy.precedence import ATOM, NEGATION, levels
from gradsmith.backends.numpy.steps import MENTION, Block, Kind, Step, Value
from gradsmith.backends.numpy.variables import Variables, may_be_large
from gradsmith.symbolic.ir.dims import Shape

_WIDTH = 100  # expressions are written into a line only while it stays this short
_MARGIN = 12  # the function's indent, an equals sign, and a number that tells namesakes apart
_MOST_SEARCHED = 32
_NAME = re.compile(r"\w+")
_SHOWS_SHAPE = re.compile(r"\.(zeros|empty|reshape)\([\d(), ]+\)$")

SlotView = tuple[int, np.dtype, Shape]  # a slot of the workspace, seen with a dtype and shape


class _Code(NamedTuple):
    text: str
    level: int  # how tightly it binds
    step: Step | None  # None for what belongs to whichever line uses it
    is_fragile: bool  # it reads memory that a later step may overwrite


def _text_of(step: Step) -> str:
    """The form of the step that the memory plan chose."""
    if step.into is not None and _has_memory(step.results[0]):
        return step.into
    return step.text


def _has_memory(value: Value) -> bool:
    return value.replaces is not None or (value.buffer is not None and not value.buffer.escapes)


def _may_join(inner: Step | None, outer: Step | None) -> bool:
    """Whether two steps may share a line, so that a traceback still names the user's own."""
    if inner is None or outer is None or inner.place is None or outer.place is None:
        return True
    cannot_fail = outer.place.is_backward and _is_scalar(inner)
    return cannot_fail or inner.place.location == outer.place.location


def _unplaced(step: Step) -> Step:
    """The step, for a line that needs no comment on where it comes from."""
    return dataclasses.replace(step, place=None)


def _is_scalar(step: Step) -> bool:
    return step.results[0].weak and not any(value.shape for value in step.reads)


class Printer:
    """Prints outermost blocks. `views` are those of the workspace, which is called `lent`."""

    def __init__(
        self, module: Module, values: Sequence[Value], blocks: Sequence[Block], lent: str
    ) -> None:
        self.module = module
        self.values = values
        self.lent = lent
        self.uses: Counter[Value] = Counter()
        self.reads: Counter[Value] = Counter()  # by how many steps
        self.views: dict[SlotView, int] = {}
        self.lines: list[Line] = []
        self.large: dict[str, None] = {}
        self.indent = ""
        # Expressions that are used once, held back in the hope of writing them there.
        self.waiting: dict[Value, _Code] = {}
        self.fragile: dict[Value, _Code] = {}
        for block in blocks:
            self._count(block)

    def _count(self, block: Block) -> None:
        self.uses.update(block.ends)
        self.reads.update(block.ends)
        for step in block.steps:
            texts = [body.header for body in step.bodies] or [_text_of(step)]
            self.uses.update([self.values[int(n)] for t in texts for n in MENTION.findall(t)])
            self.reads.update(set(step.reads))
            if step.kind is Kind.LOOP:
                self.uses.update(step.takes)
            # Counted twice, so that an array that is overwritten gets a name.
            self.uses.update([x.replaces for x in step.results if x.replaces] * 2)
            for body in step.bodies:
                self._count(body)

    def block(
        self, block: Block, results: Sequence[str] = (), parameters: Sequence[Value] = ()
    ) -> tuple[list[Line], list[str]]:
        """The lines of an outermost block, and the names, like `results`, that hold its ends."""
        self.lines, self.large, self.ends = [], {}, set(block.ends)
        self.variables = Variables(self.module, block, self.reads, is_global=block.parent is None)
        for parameter in parameters:
            parameter.name = self.variables.fresh(parameter.note.name.lstrip("_"))
        is_own = [x.block is block and self.variables.first(x).name is None for x in block.ends]
        converted = self._conversions(block)
        for end, hint in itertools.compress(zip(block.ends, results, strict=True), is_own):
            source = converted.get(end)
            if source and self.variables.first(source).name is None:
                self.variables.name_result(source, hint)
                end.name = self.variables.pin(source)
            else:
                self.variables.name_result(end, hint)
        self._steps(block)
        self._flush(self.fragile, self.waiting)
        names = []
        for end, hint, has_variable in zip(block.ends, results, is_own, strict=True):
            name = self._name(end)
            if name in names or not has_variable:
                name, holder = self.variables.fresh(hint), name
                self._line(f"{name} = {holder}", None)
            self.large.pop(name, None)
            names.append(name)
        return self.lines, names

    def _conversions(self, block: Block) -> dict[Value, Value]:
        """Each NumPy scalar that is made of a Python number that nothing else reads."""
        held = {x for step in block.steps if step.kind is not Kind.EXPRESSION for x in step.results}
        return {
            step.results[0]: source
            for step in block.steps
            if step.kind is Kind.EXPRESSION and len(step.reads) == 1
            if (source := step.reads[0]) in held and source.weak and self.reads[source] == 1
            if step.text == f"{self.module.dtype(source.dtype)}({source})"
        }

    def _name(self, value: Value, may_overwrite: Callable[[Value], bool] | None = None) -> str:
        if value.name is not None:
            return value.name
        is_new = self.variables.first(value).name is None
        name = self.variables.name(value, may_overwrite)
        if is_new and may_be_large(value) and not self.indent:
            self.large[name] = None
        return name

    def _line(self, text: str, step: Step | None, shape: Shape = ()) -> None:
        origin, place = (step.origin, step.place) if step else (None, None)
        place = None if text == "else:" else place
        self.lines += [Line(self.indent + x, origin, place, shape) for x in text.split("\n") if x]

    def _assign(self, value: Value, waiting: _Code) -> None:
        shape = () if _SHOWS_SHAPE.search(waiting.text) else value.shape
        self._line(f"{self._name(value)} = {waiting.text}", waiting.step, shape)

    def _flush(self, *groups: dict[Value, _Code]) -> None:
        # In the order of their making, which is that of the user's lines.
        held = [item for group in groups for item in group.items()]
        for value, waiting in sorted(held, key=lambda item: item[0].number):
            self._assign(value, waiting)
        for group in groups:
            group.clear()

    def _render(self, text: str, step: Step | None) -> _Code:
        """The text with its values filled in."""
        parts = MENTION.split(text)
        level, needs = levels(tuple(parts[::2]))
        values = [self.values[int(number)] for number in parts[1::2]]
        named = [x for x in values if x not in self.waiting and x not in self.fragile]
        room = _WIDTH - len(self.indent) - _MARGIN - sum(map(len, parts[::2]))
        room -= sum(len(x.note.name) for x in step.results[:1] if x not in named) if step else 0
        room -= sum(len(x.name or x.note.name) for x in named)
        is_fragile = False
        for i, (value, need) in enumerate(zip(values, needs, strict=True)):
            waiting = self.fragile.pop(value, None) or self.waiting.pop(value, None)
            spare = max(room, len(value.note.name) + 12)  # a line of its own would save little
            if waiting and _may_join(waiting.step, step) and len(waiting.text) <= spare:
                filled, binds = waiting.text, waiting.level
                room -= len(filled)
                is_fragile |= waiting.is_fragile
                if step and waiting.step and step.origin is None:
                    step = dataclasses.replace(step, origin=waiting.step.origin)
                step = step or waiting.step
            else:
                if waiting:
                    self._assign(value, waiting)
                filled = self._name(value)
                binds = NEGATION if filled.startswith("-") else ATOM
            parts[2 * i + 1] = f"({filled})" if binds < need else filled
            level = binds if parts[::2] == ["", ""] else level
        return _Code("".join(parts), level, step, is_fragile)

    def _steps(self, block: Block) -> None:
        glue = set(block.shared.values())
        for position, step in enumerate(block.steps):
            is_free = functools.partial(self._is_free, block, position)
            if step.bodies:
                self._compound(step, is_free)
            elif step.kind not in (Kind.EXPRESSION, Kind.OWN):
                self._statement(step.text, step)
            elif _has_memory(step.results[0]):
                self._in_memory(step)
            else:
                self._expression(step, step.results[0] in glue, is_free)
            for result in step.results:
                if result.replaces:  # another block may be the first to mention it
                    self._name(result)

    def _is_free(self, block: Block, position: int, value: Value) -> bool:
        """Whether the step at `position` may assign another value to this one's variable."""
        held = (*self.waiting.values(), *self.fragile.values())
        is_dead = self.variables.is_dead(value, block, position) and len(held) < _MOST_SEARCHED
        return is_dead and not any(value.name in _NAME.findall(code.text) for code in held)

    def _statement(self, text: str, step: Step, shape: Shape = ()) -> None:
        code = self._render(text, step)
        self._flush(self.fragile, self.waiting if step.kind is Kind.CHECK else {})
        self._line(code.text, step, shape)

    def _in_memory(self, step: Step) -> None:
        """A step whose result goes into a dead array, or into the workspace."""
        (result,) = step.results
        if self.variables.first(result) is not result:
            self._statement(_text_of(step), step)
            return
        memory = str(result.replaces)
        if result.replaces is None:
            assert result.buffer is not None and result.buffer.slot is not None
            view = (result.buffer.slot, result.dtype, result.shape)
            memory = f"{self.lent}[{self.views.setdefault(view, len(self.views))}]"
        shape = () if result.replaces else result.shape
        if step.call is not None:
            self._statement(f"{result} = {step.call}, out={memory})", step, shape)
        else:
            self._statement(f"{result} = {memory}", step, shape)
            self._statement(_text_of(step), step)

    def _expression(self, step: Step, is_glue: bool, is_free: Callable[[Value], bool]) -> None:
        (result,) = step.results
        code = self._render(step.text, None if is_glue else step)
        if self.uses[result] != 1 or result in self.ends:
            self._name(result, is_free)
            self._assign(result, code._replace(step=code.step or _unplaced(step)))
        elif code.is_fragile or (not result.bases and any(value.roots for value in step.reads)):
            self.fragile[result] = code._replace(is_fragile=True)
        else:
            self.waiting[result] = code

    def _move(self, targets: Sequence[Value], sources: Sequence[Value], plain: Step) -> None:
        """Assign all at once: line by line where no later source reads an earlier target."""
        codes = [self._render(str(source), None) for source in sources]
        steps = {code.text: code.step for code in codes}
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
                self._line(" = ".join(move), steps[move[1]] or plain)
        if blocked:
            self._line(" = ".join(", ".join(side) for side in zip(*blocked, strict=True)), plain)

    def _compound(self, step: Step, is_free: Callable[[Value], bool]) -> None:
        is_loop = step.kind is Kind.LOOP
        if is_loop:
            self._move(step.bodies[0].parameters, step.takes, step)
        for body in step.bodies:
            header = self._render(body.header, step).text
            self._flush(self.fragile, self.waiting)
            self._line(header, step)
            start = len(self.lines)
            self.indent += "    "
            for result in () if is_loop else step.results:
                self._name(result, is_free)
            self._steps(body)
            self._move(body.parameters if is_loop else step.results, body.ends, _unplaced(step))
            if len(self.lines) == start and header == "else:":
                self.lines.pop()
            elif len(self.lines) == start:
                self._line("pass", None)
            self.indent = self.indent[:-4]
            kept = [x for x in step.results if self.uses[x] or may_be_large(x)]
            self.variables.release(body, kept)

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
