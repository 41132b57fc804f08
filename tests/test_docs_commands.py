"""Each block of shell commands in the README and the docs runs, in a folder that holds what its page speaks of."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_docs import ROOT, script_of

SHELL = re.compile(r"^```sh\n(.*?)^```", re.MULTILINE | re.DOTALL)
C = re.compile(r"^```c\n(.*?)^```", re.MULTILINE | re.DOTALL)
INSTEAD = {
    r"^pip install \S+": "true",  # `make test-install` runs it.
    r"^make ": f"make -n -C '{ROOT}' ",  # Each takes minutes, or is this run.
    r"^(python \S+/run\.py)$": r"\1 --compile",  # There may be no GPU.
    r"^python \S+/run_all\.py.*": "true",
}


def blocks():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text("utf-8")
        for block in SHELL.finditer(text):
            mark = pytest.mark.pretrained if re.search(r"fusile generate \S+/", block[1]) else pytest.mark.docs
            line = text.count("\n", 0, block.start()) + 1
            yield pytest.param(text, block[1], marks=mark, id=f"{page.name}:{line}")


def write_gguf(folder):
    from tests.models.gguf.converting import converted, written

    words = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(60, 123))]
    vocabulary = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": words}
    written(folder, "llama", *converted(folder, "llama")[1:], **vocabulary)


@pytest.mark.parametrize("text, commands", list(blocks()))
def test_a_block_runs(text, commands, tmp_path):
    if re.search("^cc ", commands, re.MULTILINE) and not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "model.py").write_text(script_of(text), "utf-8")
    (tmp_path / "train.c").write_text(script_of(text, C), "utf-8")
    if "model.gguf" in commands:
        write_gguf(tmp_path)
    for pattern, replacement in INSTEAD.items():
        commands = re.sub(pattern, replacement, commands, flags=re.MULTILINE)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT), "MPLBACKEND": "agg"}
    shell = ["bash", "-e", "-x", "-o", "pipefail", "-c", commands]
    outcome = subprocess.run(shell, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr
