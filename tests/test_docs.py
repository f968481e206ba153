"""The examples of the README, the manual and the docstrings run."""

import doctest
import importlib
import re
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCES = sorted((ROOT / "sktemporal_causal").rglob("*.py"))


@pytest.mark.parametrize(
    "page", [str(page.relative_to(ROOT)) for page in PAGES if BLOCK.search(page.read_text())]
)
def test_a_page_runs(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(BLOCK.findall((ROOT / page).read_text())), page, "exec"), {})


@pytest.mark.parametrize(
    "module",
    [
        ".".join(p.relative_to(ROOT).with_suffix("").parts)
        for p in SOURCES
        if ">>>" in p.read_text()
    ],
)
def test_docstring_examples_print_what_they_show(module):
    results = doctest.testmod(importlib.import_module(module))
    assert results.attempted and not results.failed
