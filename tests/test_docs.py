"""The Python examples of the README and of each page run, in order, as a reader would run them."""

import re
import runpy
from pathlib import Path

import pytest

from tests.api.frameworks.simulator import framework

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def marked(page):
    marks = [pytest.mark.frameworks] if page.stem == "frameworks" else []
    return pytest.param(page, marks=marks, id=page.name)


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if examples(page)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    for name in ("torch", "jax", "pytensor") if page.stem == "frameworks" else ():
        framework(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    script = tmp_path / f"{page.stem}_examples.py"  # a file, since loops are traced from source
    script.write_text("\n".join(examples(page)), encoding="utf-8")
    assert "gs" in runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
