"""The comments of generated code: the two passes, the user's lines, and shapes."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Sequence

from gradsmith.backends.common.module import tuple_of
from gradsmith.backends.common.routine import Line
from gradsmith.symbolic.errors import Location
from gradsmith.symbolic.ir.dims import Dim, Shape, definers_in
from gradsmith.symbolic.ir.notes import Place

_LONGEST_QUOTE = 88
_WIDTH = 96  # a shape must not make a line too long
_MOST_LINES = 12


def _plain(text: str) -> str:
    """`text` without anything that could end a comment, or hide in one."""
    return "".join(char if char.isprintable() else " " for char in text)


def _length(dim: Dim) -> str:
    return "?" if definers_in(dim) else _plain(str(dim))


def shape_comment(shape: Shape) -> str:
    return f"  # {tuple_of(map(_length, shape))}" if shape else ""


def _statement_at(location: Location) -> tuple[int, str]:
    """The first line of the statement that a line is part of, and its text as far as it shows."""
    file, first = location

    def text(number: int) -> str:
        return linecache.getline(file, number).strip()

    def is_continued(number: int) -> bool:
        goes_on = text(number).endswith(tuple("([{,\\")) and "#" not in text(number)
        return goes_on or text(number + 1).startswith(tuple(")]}+-/"))

    while first > max(1, location.line - _MOST_LINES) and is_continued(first - 1):
        first -= 1
    last = first
    while last < first + _MOST_LINES and is_continued(last):
        last += 1
    whole = " ".join(text(number).rstrip("\\") for number in range(first, last + 1))
    return first, _plain(whole.replace("( ", "(").replace(" )", ")")).strip()


class Quoter:
    """Says which line of the user's code comes from, with the line's text the first time."""

    def __init__(self) -> None:
        self._statement_at = functools.cache(_statement_at)
        self._quoted: set[tuple[str, int, bool]] = set()
        self._current = ("", 0, False)

    def __call__(self, place: Place | None) -> str | None:
        """The comment before code from `place`; None if the last one still serves."""
        if place is None or place.location is None:
            return None
        number, text = self._statement_at(place.location)
        key = place.location.file, number, place.is_backward
        is_repeat = key in self._quoted
        is_recomputed = is_repeat and self._current[2] and not place.is_backward
        if key == self._current or is_recomputed or not text:
            return None
        self._quoted.add(key)
        self._current = key
        title = f"{'gradient of ' * place.is_backward}line {number}"
        text = text[: _LONGEST_QUOTE - 3] + "..." if len(text) > _LONGEST_QUOTE else text
        return title if is_repeat else f"{title}: {text}"


def commented(lines: Sequence[Line]) -> list[Line]:
    """The lines of one function's body, with their comments."""
    outermost = (i for i, x in enumerate(lines) if not x.text.startswith((" ", "else:")))
    turn = next((i for i in outermost if (at := lines[i].place) and at.is_backward), None)
    result = [Line("# forward")] if turn else []
    quote = Quoter()
    for i, line in enumerate(lines):
        if i == turn:
            result += [Line("")] * bool(i) + [Line("# backward")]
        if text := quote(line.place):
            indent = " " * (len(line.text) - len(line.text.lstrip()))
            result.append(Line(f"{indent}# {text}"))
        shaped = line.text + shape_comment(line.shape)
        is_short = len(shaped) <= _WIDTH or len(line.text) > _WIDTH
        result.append(Line(shaped if is_short else line.text, line.origin))
    return result
