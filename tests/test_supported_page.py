import runpy
from pathlib import Path


def test_the_page_of_supported_calls_is_current():
    writer = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "write_supported.py"))
    written = writer["PAGE"].read_text(encoding="utf-8")
    assert written == writer["page"](), "docs/supported.md is out of date: run `make supported`"
