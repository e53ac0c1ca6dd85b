"""Gives tensors, graphs and rules their notebook displays, of which their own layers know nothing.

Each loads its code only when called, since formulas need SymPy, which is slow to import.
"""

from gradsmith.rewrite.rule import Rule
from gradsmith.symbolic.ir.graph import Graph
from gradsmith.symbolic.tracer.tensor import Tensor


def _tensor_latex(tensor: Tensor) -> str:
    from gradsmith.explain.mathematics import tensor_latex

    return tensor_latex(tensor._node)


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
