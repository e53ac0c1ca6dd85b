"""Every notebook runs from top to bottom, and is stored with its outputs."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def kinds_shown(notebook):
    """For each cell, the forms in which it displays values: pictures, mathematics, text."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    return [[sorted(out.data) for out in cell.outputs if "data" in out] for cell in cells]


def test_there_are_notebooks():
    assert len(NOTEBOOKS) >= 6


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_what_is_stored(path):
    notebook = nbformat.read(path, as_version=4)
    stored = kinds_shown(notebook)
    assert any(stored)
    NotebookClient(notebook, timeout=300).execute()
    assert kinds_shown(notebook) == stored
