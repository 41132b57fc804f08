"""A wheel and a git URL each install and run outside the checkout. `make test-install` runs these."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]

# Sorting loads the one part of the native runtime that other programs do not.
SCRIPT = """
import sys
import numpy as np
import fusile as fs

def ranked(x):
    return np.sort(np.tanh(x @ x.T), axis=1)

if __name__ == "__main__":
    assert fs.__file__.startswith(sys.prefix), fs.__file__
    print(fs.check(ranked, np.random.default_rng(0).standard_normal((300, 20))))
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    outcome = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    return outcome.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "fusile", folder / "fusile", ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, ROOT.iterdir()):
        if file.name != ".git":
            shutil.copy(file, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The `bin` of a new environment. The tests share it, since the dependencies are large."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder / "bin"


def wheel(repository, folder):
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(repository, folder):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_installs_and_runs(source, repository, programs, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "cache"))
    run(programs / "pip", "uninstall", "--yes", "fusile", cwd=tmp_path)
    run(programs / "pip", "install", "--no-compile", source(repository, tmp_path), cwd=tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT)
    assert run(programs / "python", "script.py", cwd=tmp_path) == "It agrees with NumPy.\n"
    assert "GFLOP/s" in run(programs / "fusile", "bench", "script.py:ranked", "--arg", "float32[9,4]", cwd=tmp_path)

    (installed,) = programs.parent.glob("lib/*/site-packages/fusile")
    files = [path.relative_to(repository / "fusile") for path in (repository / "fusile").rglob("*.*")]
    assert [file for file in files if not (installed / file).exists()] == []
