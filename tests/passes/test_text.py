"""Runs each .mlir file here. Cases are split at `// -----`, and the file's RUN line names the passes."""

import pathlib
import re
import subprocess

import llvm
import pytest

from fusile.backends.compile import resolve_target
from fusile.backends.cpu.lower import lower
from fusile.dialects.context import workspace
from fusile.dialects.verify import parse, to_text
from fusile.passes.pipeline import PASSES

FILECHECK = pathlib.Path(llvm.__file__).parent / "bin" / "FileCheck"


def cases():
    for path in sorted(pathlib.Path(__file__).parent.glob("*.mlir")):
        header, *parts = path.read_text().split("// -----")
        passes = re.findall(r"--pass (\S+)", header)
        for part in parts:
            yield pytest.param(
                passes, re.findall(r"--target (\S+)", header)[0], part, id=f"{path.stem}:{part.splitlines()[0].strip()}"
            )


@pytest.mark.parametrize(("passes", "target", "source"), list(cases()))
def test_pass(passes, target, source, tmp_path):
    text = source.partition("\n")[2]
    for name in passes:
        # Each pass starts from text, as it does under `fusile opt`.
        with workspace():
            module = (PASSES | {"lower": lower})[name](parse(text), resolve_target(target))
            assert module.operation.verify()
            text = to_text(module)
    (tmp_path / "checks").write_text(source)
    outcome = subprocess.run([FILECHECK, tmp_path / "checks"], input=text, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr


def test_every_pass_has_text_tests():
    assert {passes[-1] for passes, *_ in (case.values for case in cases())} == {*PASSES, "lower"}
