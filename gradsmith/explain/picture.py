"""Graphs as SVG pictures: bodies are boxes, and the backward pass has its own colour."""

from __future__ import annotations

import html
import importlib.util
import itertools
import re
import subprocess
import sys
from collections.abc import Sequence

from gradsmith.symbolic.errors import BackwardLocation
from gradsmith.symbolic.ir.graph import Graph, all_nodes, bodies_of, topological_order
from gradsmith.symbolic.ir.leaves import constant, known_zeros, parameter, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.tracer.tensor import identity

_MOST_NODES = 150
FORWARD, BACKWARD, _INPUT = "#dbeafe", "#fed7aa", "#e5e7eb"
_LAYOUT = """
import sys
sys.path[:] = sys.argv[1:]
import pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format="svg", prog="dot"))
"""
_BODY_TITLES = {"if_true": "if true", "if_false": "if false", "body": "body"}


def _quoted(*lines: object) -> str:
    """A DOT string that shows the lines and nothing more."""
    shown = [re.sub(r"[^\w .,:()\[\]+*/=>-]", "?", str(line)[:48]) for line in lines]
    return '"' + "\\n".join(shown) + '"'


def describe(node: Node) -> str:
    """A few words on what one node does."""
    if node.op is variable:
        return node.attrs.name
    if node.op is parameter:
        return f"input {node.attrs.position}"
    if node.op is constant:
        array = node.attrs.value.array
        if array.ndim:
            return "constant"
        return str(array) if array.dtype == bool else f"{array[()]:.6g}"
    if node.op is known_zeros:
        return "0"
    details = [str(value) for name, value in node.attrs if name in ("subscripts", "axes", "item")]
    return " ".join([node.op.name, *details])


def _colour(node: Node) -> str:
    if not node.operands:
        return _INPUT
    return BACKWARD if isinstance(node.origin, BackwardLocation) else FORWARD


class _Drawing:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.edges: list[str] = []
        self.serials = itertools.count()

    def _box(self, colour: str, *lines: object, extra: str = "") -> str:
        name = f"n{next(self.serials)}"
        self.lines.append(f'{name} [label={_quoted(*lines)} fillcolor="{colour}" {extra}]')
        return name

    def graph(self, outputs: Sequence[Node], given: Sequence[str] = ()) -> list[str]:
        """Draw a graph whose parameters are the boxes `given`; gives its outputs' boxes."""
        boxes: dict[Node, str] = {}
        for node in topological_order(outputs):
            if node.op in (get, identity):
                boxes[node] = boxes[node.operands[0]]
            elif node.op is parameter:
                boxes[node] = self._box(_INPUT, describe(node), node.type)
                self.edges.append(f"{given[node.attrs.position]} -> {boxes[node]} [style=dashed]")
            elif bodies_of(node):
                boxes[node] = self._cluster(node, [boxes[x] for x in node.operands])
            else:
                boxes[node] = self._box(_colour(node), describe(node), node.type)
                self.edges += [f"{boxes[x]} -> {boxes[node]}" for x in node.operands]
        return [boxes[node] for node in outputs]

    def _cluster(self, node: Node, operands: Sequence[str]) -> str:
        title = (
            f"{node.op.name} (reversed)" if getattr(node.attrs, "reverse", False) else node.op.name
        )
        self._open(title, f'style="rounded,filled" fillcolor="{_colour(node)}55"')
        result = self._box(_colour(node), f"{node.op.name} results")
        self.edges += [f"{box} -> {result} [style=dotted]" for box in operands[:1]]
        for name, body in bodies_of(node).items():
            self._open(_BODY_TITLES.get(name, name), "style=rounded")
            ends = self.graph(body.outputs, [*operands, *[result] * len(body.parameters)])
            self.edges += [f"{end} -> {result}" for end in dict.fromkeys(ends)]
            self.lines.append("}")
        self.lines.append("}")
        return result

    def _open(self, title: str, style: str) -> None:
        self.lines.append(f"subgraph cluster{next(self.serials)} {{ label={_quoted(title)} {style}")


def dot_source(outputs: Sequence[Node]) -> str:
    drawing = _Drawing()
    for number, end in enumerate(drawing.graph(outputs)):
        box = drawing._box("white", f"output {number}", extra="peripheries=2")
        drawing.edges.append(f"{end} -> {box}")
    style = [
        'fontname="sans-serif" fontsize=11 labeljust=l color="#6b7280" ranksep=0.25 nodesep=0.2',
        'node [shape=box style="rounded,filled" fontname="sans-serif" fontsize=10 color="#6b7280"]',
        'edge [arrowsize=0.6 color="#6b7280"]',
    ]
    return "\n".join(["digraph g {", *style, *drawing.lines, *drawing.edges, "}"])


def _summary(outputs: Sequence[Node], why: str) -> str:
    counts = sorted(Graph(outputs).op_counts().items(), key=lambda pair: -pair[1])
    listed = ", ".join(f"{count} {html.escape(name)}" for name, count in counts[:30])
    return f"<p>A graph of {sum(count for _, count in counts)} ops: {listed}. {why}</p>"


def graph_html(outputs: Sequence[Node]) -> str:
    """A picture; or a count of the ops, for a large graph or without the `notebook` extra."""
    if next(itertools.islice(all_nodes(outputs), _MOST_NODES, None), None):
        return _summary(outputs, f"Pictures show up to {_MOST_NODES} nodes.")
    if importlib.util.find_spec("pygraphviz") is None:
        return _summary(outputs, "For a picture, install gradsmith's <code>notebook</code> extra.")
    # In a process of its own, since Graphviz's font library writes warnings straight to stderr.
    layout = subprocess.run(
        [sys.executable, "-c", _LAYOUT, *sys.path],
        input=dot_source(outputs).encode(),
        capture_output=True,
        check=False,
    )
    if layout.returncode:
        return _summary(outputs, "Graphviz could not lay it out.")
    svg = layout.stdout.decode()
    svg = re.sub(r"<!--.*?-->\n|<title>.*?</title>\n", "", svg[svg.index("<svg") :])
    svg = svg.replace("<svg ", '<svg style="max-width:100%;height:auto" ', 1)
    return f'<div style="overflow:auto">{svg}</div>'
