"""Every public name has a docstring that lists its parameters, and an example that runs."""

import doctest
import inspect
import re

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.api.compiled import Compiled
from gradsmith.api.lowered import Lowered
from gradsmith.compiler.options import Keywords
from tests.api.frameworks.simulator import framework

PUBLIC = {name: getattr(gs, name) for name in gs.__all__ if name != "nn"}
PUBLIC |= {f"nn.{name}": getattr(gs.nn, name) for name in gs.nn.__all__}
PUBLIC |= {
    f"{kind.__name__}.{name}": member
    for kind in (Compiled, Lowered)
    for name, member in vars(kind).items()
    if not name.startswith("_")
}


def marked(name):
    return pytest.param(name, marks=pytest.mark.frameworks) if name.startswith("as_") else name


@pytest.mark.parametrize("name", [marked(name) for name in PUBLIC])
def test_the_example_runs(name, tmp_path, monkeypatch):
    if name.startswith("as_"):
        framework(name.removeprefix("as_"))
    monkeypatch.chdir(tmp_path)
    _, _, text = inspect.cleandoc(PUBLIC[name].__doc__).partition("\nExamples\n--------\n")
    example = doctest.DocTestParser().get_doctest(text, {"np": np, "gs": gs}, name, None, 0)
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert outcome.attempted > 0
    assert outcome.failed == 0


@pytest.mark.parametrize("name", [name for name, x in PUBLIC.items() if inspect.isfunction(x)])
def test_every_parameter_is_listed(name):
    function = PUBLIC[name]
    _, _, section = inspect.getdoc(function).partition("\nParameters\n----------\n")
    headings = re.findall(r"^\S[^:\n]*", section.partition("\n\n")[0], re.M)
    listed = set(re.findall(r"\w+", " ".join(headings)))
    if function is gs.jit:  # it lists the shared keywords one by one
        assert listed == {"f", *Keywords.__annotations__}
    else:
        assert listed == set(inspect.signature(function).parameters) - {"self"}
