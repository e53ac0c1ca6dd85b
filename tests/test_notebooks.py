"""Every notebook runs from top to bottom, and is stored with its outputs."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.api.frameworks.simulator import framework

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"  # it needs a kernel, and so is not stored


def kinds_shown(notebook):
    """For each cell, the forms in which it displays values: pictures, mathematics, text."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    shown = [[sorted(out.data) for out in cell.outputs if "data" in out] for cell in cells]
    return [[kinds for kinds in outputs if WIDGET not in kinds] for outputs in shown]


def needs_torch(path):
    return "pytorch" in path.stem


def marked(path):
    marks = [pytest.mark.frameworks] if needs_torch(path) else []
    return pytest.param(path, marks=marks, id=path.stem)


def test_there_are_notebooks():
    assert len(NOTEBOOKS) >= 6


@pytest.mark.parametrize("path", [marked(path) for path in NOTEBOOKS])
def test_a_notebook_runs_and_shows_what_is_stored(path):
    if needs_torch(path):
        framework("torch")
    notebook = nbformat.read(path, as_version=4)
    stored = kinds_shown(notebook)
    assert any(stored)
    NotebookClient(notebook, timeout=300).execute()
    assert kinds_shown(notebook) == stored
