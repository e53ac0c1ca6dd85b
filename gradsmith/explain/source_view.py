"""A generated module's text, of which a notebook shows the function alone."""

from __future__ import annotations

import re

from gradsmith.explain import html_page

_FUNCTION = re.compile(r"^def .*(?:\n(?: .*)?$)*", re.MULTILINE)
# The parts of it that stand apart: native kernels, and what solvers call back.
_PARTS = re.compile(r"^def (?:kernel_|callback).*(?:\n(?: .*)?$)*", re.MULTILINE)


class Source(str):
    __slots__ = ()

    def _repr_html_(self) -> str:
        function = _FUNCTION.search(self)
        assert function is not None
        shown = html_page.highlighted(function[0].rstrip())
        if parts := [part.rstrip() for part in _PARTS.findall(self, function.end())]:
            called = html_page.highlighted("\n\n\n".join(parts))
            return shown + html_page.section("What it calls", called, is_open=False)
        return shown

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)  # it is plain text wherever it goes
