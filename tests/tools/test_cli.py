import io
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from fusile.backends.triton.runtime import runner
from fusile.tools.cli import main

SOURCE = """\
import numpy as np
import fusile as fs

print("importing")
WIDTH = 19

def scaled(x, factor=1.0, axis=0):
    return np.exp(x * factor).sum(axis=axis)

@fs.jit
def branch(x):
    return x if x.sum() > 0 else -x

def broken(x):
    return undefined(x)

class Model:
    @fs.jit
    def product(self, x):
        return x @ x

model = Model()
"""
IR = """\
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "fusile.exp"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %1 = "fusile.exp"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %2 = "fusile.add"(%0, %1) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %2 : tensor<4xf32>
}
"""


@pytest.fixture
def fusile(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder of sample files, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "sample.py").write_text(SOURCE)
    (tmp_path / "syntax.py").write_text("x = 1\ndef f(:\n")
    (tmp_path / "script.py").write_text("raise SystemExit(0)\n")
    np.save("data.npy", np.ones((3, 5), np.float32))
    np.save("pickled.npy", np.array([{}]), allow_pickle=True)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "data.npy").read_bytes()[:-7])
    (tmp_path / "empty.npy").touch()

    def run(line, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        output, errors = capsys.readouterr()
        return status, output, errors.replace("importing\n", "")

    yield run
    for name in ("sample", "syntax", "script"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--arg float32[B,19] --stage traced", 'tensor<?x19xf32, ["B"]>'),
        ("--arg bfloat16[B,19] --size B=64 --stage fused", "tensor<64x19xbf16>"),
        ("--arg data.npy --arg 0.5 --arg axis=1 --stage optimized", "-> tensor<3xf32>"),
        ("--arg float32[64,64] --target cpu:neon --stage asm", ".4s"),
        ("--arg float64[8]", "// ----- llvm-ir"),
        ("--arg float64[8] --explain", "sample.py:8"),
    ],
)
def test_dump(fusile, options, words):
    status, output, _ = fusile(f"dump sample.py:scaled {options}")
    assert status == 0 and words in output and "importing" not in output and "\x1b" not in output


@pytest.mark.parametrize(
    "line", ["opt", "dump sample.py:scaled --arg float32[8] --target cuda:sm_90 --stage triton --stage ptx"]
)
def test_a_terminal_gets_the_same_text_in_colour(fusile, monkeypatch, line):
    from rich.text import Text

    if line != "opt":
        pytest.importorskip("triton")
    source = IR.replace("(%0, %1)", '(%0, %1) {note = "[/bold] :smile:"}').encode()
    plain = fusile(line, source)[1]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    coloured = fusile(line, source)[1]
    assert "\x1b[" in coloured and Text.from_ansi(coloured).plain.strip() == plain.strip().expandtabs()
    assert line != "opt" or "[/bold]" in plain


def test_bench(fusile):
    status, output, _ = fusile("bench sample.py:scaled --arg float32[B,19] --size B=64")
    assert status == 0 and output.startswith("scaled: ") and "sample.py:8" in output


def test_the_commands_take_a_gpu_target(fusile):
    pytest.importorskip("triton")
    product = "sample.py:model.product --arg float32[64,64] --target cuda:sm_80"
    for option, precision in [("", "ieee"), ("--tf32", "tf32")]:
        assert f'input_precision="{precision}"' in fusile(f"dump {product} --stage triton {option}")[1]
    output = fusile("dump sample.py:scaled --arg float32[8] --target rocm:gfx942")[1]
    assert re.findall("^// ----- (.*)", output, re.MULTILINE)[4:] == ["triton", "ttir", "ttgir", "llvm-ir", "amdgcn"]
    tiled = fusile(f"dump {product} --stage tiled")[1].encode()
    assert fusile("opt --pass lower --target cuda:sm_80", tiled)[1] == fusile(f"dump {product} --stage triton")[1]


def test_export(fusile, tmp_path):
    pytest.importorskip("triton")
    line = "export sample.py:scaled --arg float32[B,2,1000] --size B=40 --arg axis=(0,1) -o out"
    status, _, errors = fusile(f"{line} --compact")
    assert status == 1 and "--compact is for a GPU" in errors and not (tmp_path / "out").exists()
    sizes = []
    for option in ("", "--compact"):
        status, output, _ = fusile(f"{line} --target rocm:gfx942 {option}")
        assert status == 0 and output.endswith("python out/run.py\n")
        sizes.append((tmp_path / "out" / "data.npz").stat().st_size)
    assert sizes[1] < sizes[0] / 4 and runner.main(tmp_path / "out", ["--interpret"]) == 0


def test_info(fusile, monkeypatch):
    monkeypatch.setenv("FUSILE_THREADS", "7")
    status, output, _ = fusile("info")
    assert status == 0 and ["threads", "7"] in map(str.split, output.splitlines())
    assert np.__version__ in output and os.environ["FUSILE_CACHE_DIR"] in output


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("dump sample.py", "write it as file.py:name"),
        ("dump [bold]none.py:f", "there is no file [bold]none.py"),
        ("dump sample.py:scald", "it defines scaled, branch, broken, Model"),
        ("dump sample.py:WIDTH", "not a function"),
        ("dump syntax.py:f", "syntax.py:2: SyntaxError"),
        ("dump script.py:f", "exits when imported"),
        ("dump sample.py:broken --arg 1", "sample.py:15: NameError"),
        ("dump sample.py:scaled --arg float33[2]", "'float33' is not a dtype"),
        ("dump sample.py:scaled --arg float32[2", "expected a type"),
        ("dump sample.py:scaled --arg float32[-2]", "-2 is not a size"),
        ("dump sample.py:scaled --arg __import__('os')", "expected a type"),
        ("dump sample.py:scaled --arg none.npy", "No such file"),
        ("dump sample.py:scaled --arg cut.npy", "not a whole .npy file"),
        ("dump sample.py:scaled --arg empty.npy", "not a whole .npy file"),
        ("dump sample.py:scaled --arg pickled.npy", "Object arrays cannot be loaded"),
        ("dump sample.py:scaled --arg float32[2] --stage fuse", "the stages are traced, optimized"),
        ("dump sample.py:scaled --arg float32[B] --size B=x", "as in B=64"),
        ("dump sample.py:scaled --arg float32[B] --size N=2", "N, which no --arg uses"),
        ("bench sample.py:scaled --arg float32[B]", "add --size B=64"),
        ("bench sample.py:scaled --arg float32[4000000000,4000000000]", "too big"),
        ("opt none.mlir", "none.mlir: No such file"),
        ("opt --pass fusion", "invalid choice"),
        ("opt --pass lower --pass cse", "lower must be the last"),
        ("frobnicate", "invalid choice"),
    ],
)
def test_bad_input_gets_one_line(fusile, line, words):
    status, output, errors = fusile(line)
    assert status in (1, 2) and output == "" and words in errors and errors.count("\n") == 1


def test_a_refusal_keeps_its_place_and_its_fix(fusile):
    status, _, errors = fusile("dump sample.py:branch --arg float32[4]")
    assert status == 1 and "sample.py:12" in errors and "Fix:" in errors and "Traceback" not in errors


@pytest.mark.parametrize(
    "source",
    [IR.encode(), IR.encode("utf-8-sig"), IR.encode("utf-16"), IR.replace("\n", "\r\n").encode(), IR[:-1].encode()],
)
def test_opt_reads_text_as_editors_save_it(fusile, source):
    status, output, _ = fusile("opt --pass cse", source)
    assert status == 0 and output.count("fusile.exp") == 1 and '"fusile.add"(%0, %0)' in output


def test_opt_takes_a_dump_down_to_vectors(fusile):
    traced = fusile("dump sample.py:scaled --arg float32[B,64] --stage traced")[1]
    passes = "--pass simplify --pass dce --pass decompose --pass fuse --pass plan-memory --pass tile --pass lower"
    status, output, _ = fusile(f"opt {passes} --target cpu:avx2", traced.encode())
    assert status == 0 and "vector<" in output and "fusile.exp" not in output


@pytest.mark.parametrize(
    ("options", "source", "words"),
    [
        ("", "", "1: there is no IR"),
        ("", IR[:150], "3: "),
        ("", IR.replace("(%0, %1)", "(%0, %9)"), "4: use of undeclared SSA value"),
        ("", IR.replace("f32", "i32"), "2: fusile.exp: it is not defined for int32"),
        ("", f"{IR}// -----\n{IR.replace('add', 'sum')}", "11: "),
        ("", "\n\udcff", "2: this is not UTF-8"),
        ("", IR.replace("fusile.add", "fusile."), "1: MLIR gave up"),
        pytest.param("", "module attributes {a = " + "[" * 300_000, "1: ", id="deep"),
        ("--pass cse", IR.replace("@main", "@other"), "1: passes need a function named @main"),
        ("--pass lower", IR, "1: the module is not tiled: run tile first"),
    ],
)
def test_bad_ir_is_told_with_its_line(fusile, tmp_path, options, source, words):
    (tmp_path / "bad.mlir").write_bytes(source.encode(errors="surrogateescape"))
    status, output, errors = fusile(f"opt bad.mlir {options}")
    assert (status, output) == (1, "") and errors.startswith(f"fusile opt: bad.mlir:{words}")
    assert errors.count("\n") == 1


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    outcome = subprocess.run([sys.executable, "-m", "fusile", "info"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (outcome.returncode, outcome.stderr) == (141, b"")


@pytest.mark.parametrize("stage", ["traced", "optimized", "fused", "tiled", "vector", "llvm-dialect"])
def test_opt_verifies_every_stage_in_mlir(fusile, stage):
    text = fusile(f"dump sample.py:scaled --arg float32[B,64] --arg -1e-3 --stage {stage}")[1]
    status, output, errors = fusile("opt", text.encode())
    assert (status, errors) == (0, "") and output.count("\n") == text.count("\n")
    assert fusile("opt", text.replace("return", "retrun").encode())[0] == 1


@pytest.mark.parametrize("options", ["", "--arg f32[3]"])
def test_a_fault_of_the_command_line_names_no_script(fusile, options):
    status, _, errors = fusile(f"dump sample.py:scaled {options}")
    assert status == 1 and "Fix: " in errors and ".py" not in errors
