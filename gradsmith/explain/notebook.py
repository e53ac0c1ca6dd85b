"""Gives tensors, graphs and rules their notebook displays, of which their own layers know nothing.

Each loads its code only when called, since formulas need SymPy, which is slow to import.
"""

import functools
import sys
from collections.abc import Callable, Sequence

from gradsmith.rewrite.rule import Rule
from gradsmith.symbolic.ir.graph import Graph
from gradsmith.symbolic.tracer.tensor import Tensor

_MOST_LISTED = 50


def _tensor_latex(tensor: Tensor) -> str:
    from gradsmith.explain.mathematics import tensors_latex

    return tensors_latex([tensor._node], is_list=False)


def _sequence_latex(items: Sequence[object]) -> str | None:
    """None, which leaves the display as it was, unless these are tensors or missing gradients."""
    if not (0 < len(items) <= _MOST_LISTED and any(isinstance(x, Tensor) for x in items)):
        return None
    if not all(x is None or isinstance(x, Tensor) for x in items):
        return None
    from gradsmith.explain.mathematics import tensors_latex

    return tensors_latex([x._node if isinstance(x, Tensor) else None for x in items], is_list=True)


def _ours_or(other: Callable[[object], str | None], items: Sequence[object]) -> str | None:
    return _sequence_latex(items) or other(items)


def add_list_display() -> None:
    """Lists and tuples have no methods to set, so a running IPython is told how to show them."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None:
        formatter = shell.display_formatter.formatters["text/latex"]
        for kind in (list, tuple):
            other = formatter.type_printers.get(kind, lambda _: None)  # SymPy's, say
            if getattr(other, "func", None) is not _ours_or:
                formatter.for_type(kind, functools.partial(_ours_or, other))


def _graph_html(graph: Graph) -> str:
    from gradsmith.explain.picture import graph_html

    return graph_html(graph._outputs)


def _rule_latex(rule: Rule) -> str:
    from gradsmith.explain.rule_notation import rule_latex

    return rule_latex(rule)


def add_displays() -> None:
    for kind, method, display in (
        (Tensor, "_repr_latex_", _tensor_latex),
        (Graph, "_repr_html_", _graph_html),
        (Rule, "_repr_latex_", _rule_latex),
    ):
        setattr(kind, method, display)
