"""The Python in the README and the docs runs, each page as one script, and so does the demo."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
DOWNLOADING_BLOCK = re.compile(r"^```python pretrained\n(.*?)^```", re.MULTILINE | re.DOTALL)
"""The blocks of a page that need a published model make a script of their own."""


def pages_with(blocks):
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    return [page for page in pages if blocks.search(page.read_text("utf-8"))]


def script_of(text, blocks=BLOCK):
    """The page with all but its Python blanked, so that a traceback gives the page's line numbers."""
    script = ""
    for block in blocks.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


def run(script, folder):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    outcome = subprocess.run([sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr
    return outcome.stdout


@pytest.mark.docs
@pytest.mark.parametrize("page", pages_with(BLOCK), ids=lambda page: page.name)
def test_a_page_runs(page, tmp_path):
    (tmp_path / page.name).write_text(script_of(page.read_text("utf-8")), "utf-8")
    run(page.name, tmp_path)


@pytest.mark.pretrained
@pytest.mark.parametrize("page", pages_with(DOWNLOADING_BLOCK), ids=lambda page: page.name)
def test_a_page_runs_with_published_models(page, tmp_path):
    (tmp_path / page.name).write_text(script_of(page.read_text("utf-8"), DOWNLOADING_BLOCK), "utf-8")
    run(page.name, tmp_path)


@pytest.mark.docs
def test_the_demo_runs(tmp_path):
    output = run(ROOT / "examples" / "demo.py", tmp_path)
    assert output.count("It agrees with NumPy.") == output.count("speed-up") == 3
