"""Display, explain(), the e-graph view, the NaN switch and the progress line."""

import io
import json
import re
import subprocess
import sys
import threading
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gradsmith as gs
from gradsmith.compiler import progress
from gradsmith.explain.picture import BACKWARD, FORWARD


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def fills(self):
        return [attrs.get("fill") for tag, attrs in self.tags if tag == "path"]


def chain(w, a, v):
    return np.sum((a @ w @ v) ** 2)


ONES = np.ones((60, 60))


def test_a_tensor_shows_as_mathematics():
    x, alpha = gs.tensor("x", (3,)), gs.tensor("alpha")
    latex = (np.exp(-alpha * x) / np.sqrt(x))._repr_latex_()
    assert r"\frac{e^{- \alpha\,x}}{\sqrt{x}}" in latex
    assert "float64[3]" in latex


def test_a_formula_too_long_to_read_is_summarised():
    y = gs.tensor("x")
    for _ in range(3000):
        y = y * y
    assert "3000 ops" in y._repr_latex_()


def test_every_rule_shows_a_formula():
    assert [rule.name for rule in gs.rules() if "&" not in rule._repr_latex_()] == []
    (sine,) = [rule for rule in gs.rules() if rule.name == "sin_vjp"]
    assert r"\overline{x} &= g\,\cos{\left(x \right)}" in sine._repr_latex_()


def test_a_picture_has_boxes_for_bodies_and_a_colour_for_the_backward_pass():
    x = gs.tensor("x")
    y = gs.cond(x > 0, np.sin, np.exp, x)
    forward, both = (Page(gs.graph(o)._repr_html_()) for o in ([y], [y, *gs.gradients(y, [x])]))
    assert {"cond", "if true", "if false", "sin", "exp"} <= set(forward.texts)
    assert FORWARD in forward.fills()
    assert BACKWARD not in forward.fills()
    assert "cos" in both.texts
    assert BACKWARD in both.fills()


def test_a_large_graph_is_summarised():
    y = gs.tensor("x")
    for _ in range(2000):
        y = np.sin(y)
    markup = gs.graph([y])._repr_html_()
    assert "2000 sin" in markup
    assert len(markup) < 1000


def test_without_the_extra_a_graph_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert "notebook" in gs.graph([np.sin(gs.tensor("x"))])._repr_html_()


def test_the_report_displays_offline():
    page = Page(gs.grad(chain).lower(ONES, ONES, ONES[0]).explain()._repr_html_())
    assert {"Graph before", "Graph after", "contractions_regroup", "grad_chain"} <= set(page.texts)
    assert [tag for tag, _ in page.tags].count("svg") == 2
    assert not [attrs for tag, attrs in page.tags if tag in ("script", "link") or "src" in attrs]


def test_the_e_graph_shows_what_was_passed_over():
    (egraph,) = gs.jit(chain).lower(ONES, ONES, ONES[0]).explain().egraphs()
    as_written = [item for item in egraph.alternatives() if "ij,jk->ik(a, w)" in item.other]
    assert as_written
    assert all(extra_cost > 0 for _value, _chosen, _other, extra_cost in as_written)
    serialised = json.loads(egraph._serialised())
    nodes = serialised["nodes"]
    assert all(child in nodes for node in nodes.values() for child in node["children"])
    assert set(serialised["root_eclasses"]) <= {node["eclass"] for node in nodes.values()}


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.text(min_size=1))
@example('"] evil [label=<<script>alert(1)</script>>')
@example(r"$}\href{javascript:alert(1)}{x}$ <img src=x onerror=alert(1)>")
def test_names_stay_text(name):
    def shown(name):
        x = gs.tensor(name)
        y = gs.define_op(f"op{name}", np.cosh)(x)
        report = gs.function([x], y).lower(1.0).explain()
        markup = gs.graph([y])._repr_html_() + report._repr_html_()
        return y._repr_latex_(), {tag for tag, _ in Page(markup).tags}

    (latex, tags), (_, plain_tags) = shown(name + " "), shown("plain name")
    assert tags == plain_tags
    assert latex.count("$") == 2
    assert not re.search(r"[<>&%#]", latex)
    assert set(re.findall(r"\\([a-z]+)", latex)) <= {
        "displaystyle",
        "text",
        "quad",
        "left",
        "right",
    }


def nan_message(function, *args):
    with pytest.raises(FloatingPointError) as caught, np.errstate(all="ignore"):
        gs.value_and_grad(function, debug_nans=True)(*args)
    return str(caught.value)


def test_a_forward_nan_is_traced_past_a_discarded_one():
    def function(x):
        harmless = np.where(x > 0, np.sqrt(x), 0.0)
        culprit = np.log(x)
        return np.sum(harmless + culprit)

    message = nan_message(function, np.array([1.0, -2.0]))
    assert message.startswith("log(-2.0) at index (1,) made a NaN in the forward pass")
    assert "culprit = np.log(x)" in message


def test_a_backward_nan_names_the_line_whose_gradient_it_is():
    def function(x):
        root = np.sqrt(x)
        return np.abs(root)

    message = nan_message(function, 0.0)
    assert "backward pass" in message
    assert "root = np.sqrt(x)" in message


def test_a_nan_is_found_inside_a_loop_and_in_an_input():
    def function(x):
        return gs.scan(lambda c, item: (c + np.arcsin(item), c), 0.0, x)[0]

    assert nan_message(function, np.array([0.5, 3.0, 0.1])).startswith("arcsin(3.0)")
    assert "input x" in nan_message(function, np.array([0.5, np.nan, 0.1]))
    assert gs.grad(function, debug_nans=True)(np.zeros(3)).tolist() == [1, 1, 1]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_where_someone_watches(monkeypatch, is_terminal):
    written = threading.Event()

    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

        def flush(self):
            written.set()

    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", Stream())
    with progress.shown("model", lambda: "saturate"):
        written.wait(30 if is_terminal else 0.05)
    text = sys.stderr.getvalue()
    assert ("compiling 'model': saturate" in text and text.endswith(" \r")) == is_terminal
    assert bool(text) == is_terminal


def test_progress_leaves_no_error_output_in_a_notebook(monkeypatch):
    written = threading.Event()

    class OutStream(io.StringIO):
        __module__ = "ipykernel.iostream"

        def flush(self):
            written.set()

    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stdout", OutStream())
    monkeypatch.setattr(sys, "stderr", OutStream())
    with progress.shown("model", lambda: "saturate"):
        written.wait(30)
    assert "compiling 'model'" in sys.stdout.getvalue() and not sys.stderr.getvalue()


def test_the_report_lists_the_passes_and_which_of_them_acted():
    def report(f):
        lines = str(gs.jit(f).lower(1.0).explain()).partition("Graph passes\n")[2]
        return lines.partition("\n\n")[0].splitlines()

    def acted(lines):
        return {line.split(":")[0] for line in lines if " in 0 of " not in line}

    plain, stopped = report(np.sin), report(lambda x: np.sin(gs.stop_gradient(x)))
    assert plain and not acted(plain)
    assert len(acted(stopped)) == 1


def test_the_report_advises_native_code_for_a_loop_alone():
    def relaxed(u):
        for _ in range(500):
            u = u + 0.01 * np.tanh(u)
        return u.sum()

    report = gs.grad(relaxed).lower(np.ones(4)).explain()
    assert re.search(r'backend="native" to be about \d+ times', str(report))
    assert any('backend="native"' in text for text in Page(report._repr_html_()).texts)
    for f, x in [(lambda a: a @ a, np.ones((300, 300))), (lambda x: np.sin(x) * x, np.ones(3))]:
        assert "native" not in str(gs.jit(f).lower(x).explain())


def test_the_advice_needs_no_native_compiler():
    script = """
import sys
sys.modules["llvmlite"] = None  # as if it were not installed
import numpy as np
import gradsmith as gs
f = gs.jit(lambda u: gs.scan(lambda u, _: (u + np.tanh(u), None), u, length=500)[0])
print(f.lower(np.ones(4)).explain())
"""
    assert 'backend="native"' in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_a_body_is_drawn_as_forward_although_an_earlier_gradient_holds_the_same_op():
    x = gs.tensor("x")
    slopes = gs.gradients(gs.cond(x > 0, np.cos, np.cosh, x), [x])
    assert BACKWARD in Page(gs.graph(slopes)._repr_html_()).fills()
    forward = gs.graph(gs.cond(x > 0, np.sin, np.sinh, x))
    assert BACKWARD not in Page(forward._repr_html_()).fills()
