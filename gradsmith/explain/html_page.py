"""Pieces of HTML that need no script, style sheet or network. All text is escaped here."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

_MOST_ROWS = 60
_MOST_LINES = 400


class Markup(str):
    """HTML of our own making, which is not escaped again."""

    __slots__ = ()


def escaped(value: object) -> str:
    # Notebooks read dollar signs and backslashes as the start of mathematics.
    plain = html.escape(str(value)).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")
    return value if isinstance(value, Markup) else plain


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], most: int = _MOST_ROWS
) -> Markup:
    def line(tag: str, cells: Sequence[object]) -> str:
        inside = "".join(f'<{tag} style="text-align:left">{escaped(c)}</{tag}>' for c in cells)
        return f"<tr>{inside}</tr>"

    rows = list(rows)
    if len(rows) > most:
        rows[most:] = [[f"and {len(rows) - most} more"]]
    body = "".join(line("td", row) for row in rows)
    return Markup(f'<table style="margin-left:0">{line("th", headings)}{body}</table>')


def section(title: str, markup: str, *, is_open: bool) -> Markup:
    summary = f'<summary style="cursor:pointer"><b>{escaped(title)}</b></summary>'
    return Markup(f"<details{' open' if is_open else ''}>{summary}{markup}</details>")


def bars(values: Sequence[int]) -> Markup:
    """A small bar chart, with the first and last value beside it."""
    columns = "".join(
        f'<span title="{value}" style="display:inline-block;width:8px;margin-right:1px;'
        f'background:#3b82f6;height:{1 + 30 * value // max(values)}px"></span>'
        for value in values
    )
    return Markup(f"{values[0]} {columns} {values[-1]}")


def highlighted(source: str) -> Markup:
    from pygments import highlight
    from pygments.formatters import HtmlFormatter
    from pygments.lexers import PythonLexer

    lines = [line[:300] for line in source.splitlines()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"# and {len(lines) - _MOST_LINES} more lines; see .source"]
    return Markup(highlight("\n".join(lines), PythonLexer(), HtmlFormatter(noclasses=True)))
