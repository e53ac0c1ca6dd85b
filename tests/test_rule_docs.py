"""The examples on the pages about rules and linear algebra run as written."""

import re
import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["rules.md", "linalg.md"])
def test_examples_run(page, tmp_path):
    text = (Path(__file__).parents[1] / "docs" / page).read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert "assert" in "".join(blocks)
    script = tmp_path / "examples.py"
    script.write_text("\n".join(blocks), encoding="utf-8")
    runpy.run_path(str(script))
