"""`fusile ns`. What `--runtime` writes is tested with the C interface."""

import subprocess
import sys

import pytest

from fusile.tools.cli import main

NET = """network Net {
    input: Tensor[Dynamic] float32
    output: Tensor[Dynamic, 3] float32
    layer words = Embedding(vocab_size: 5, d_model: 4)
    layer head = Dense(in: 4, out: 3, activation: Tanh)
    forward(ids) { return ids -> words -> head }
    train(ids: Tensor[Dynamic], y: Tensor[Dynamic, 3]) -> float32 { return cross_entropy(forward(ids), y) }
}
"""
OTHER = """network Other {
    input: Tensor[Dynamic, 4] float32
    output: Tensor[Dynamic, 4] float32
    layer a = Dense(in: 4, out: 16, activation: ReLU)
    layer b = Dense(in: 16, out: 4, activation: Tanh)
    forward(x) { return x -> a -> b }
}
"""


@pytest.fixture
def ns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = {"net": NET, "other": OTHER, "both": NET + OTHER, "bad": NET + OTHER.replace("in: 16", "in: 32")}
    for name, text in files.items():
        (tmp_path / f"{name}.ns").write_text(text)
    return lambda words: (main(["ns", *words.split()]), *capsys.readouterr())


@pytest.mark.parametrize("words", ["net.ns --check", "--check both.ns", "both.ns --check --network Other", "net.ns"])
def test_a_clean_check(ns, words):
    assert ns(words) == (0, "Shape checking passed.\n", "")


@pytest.mark.parametrize("words", ["bad.ns --check", "bad.ns --mlir --network Net"])
def test_faults_stand_under_their_heading(ns, words):
    status, out, err = ns(words)
    heading, fault = err.splitlines()
    assert (status, out, heading) == (1, "", "Static shape/type errors:")
    assert fault.startswith("  14:35  Dimension mismatch: constant 16 vs 32")


def test_mlir_stands_before_or_after_the_file(ns, tmp_path):
    status, fused, err = ns("other.ns --mlir")
    assert status == 0 and fused.count("call @kernel") == 2 and err == "Fusion: 2 groups fused\n"
    for words in ["--mlir other.ns", "--mlir fused other.ns", "--mlir both.ns --network Other"]:
        assert ns(words) == (0, fused, err)
    assert ns("--mlir other.ns -o other.mlir") == (0, "", err)
    assert (tmp_path / "other.mlir").read_text().strip() == fused.strip()


@pytest.mark.slow
def test_mlir_follows_the_stage_the_target_and_the_precision(ns):
    assert "f16" in ns("other.ns --mlir traced --fp16")[1] and "f16" not in ns("other.ns --mlir traced")[1]
    assert "fmla" in ns("other.ns --mlir asm --cpu neon")[1]
    assert "fusile.scatter" in ns("net.ns --mlir optimized --train")[1]


@pytest.mark.parametrize(
    "words, message",
    [
        ("net.ns --cpp", "--runtime -o out"),
        ("--mlir fused", "No file"),
        ("absent.ns --check", "Cannot read absent.ns"),
        ("both.ns --mlir", "name one of Net, Other"),
        ("both.ns --check --network Third", "no network 'Third'"),
        ("other.ns --mlir fast", "the stages are traced"),
        ("other.ns --mlir --train", "no `train` method"),
        ("other.ns --runtime --train", "no `train` method"),
        ("other.ns --mlir -o absent/other.mlir", "cannot be written"),
        ("other.ns -o out", "add --runtime"),
        ("other.ns --cuda sm_1", "sm_90"),
        ("other.ns --cuda --cpu avx2", "--cpu"),
    ],
)
def test_mistakes_are_told(ns, words, message):
    status, out, err = ns(words)
    assert (status, out) == (1, "") and err.startswith("fusile ns: ") and message in err


def test_a_bundle_is_written(ns, tmp_path):
    pytest.importorskip("triton")
    status, _, err = ns("other.ns --cuda -o bundle")
    assert status == 0 and "@triton.jit" in (tmp_path / "bundle" / "kernels.py").read_text(), err


@pytest.mark.slow
@pytest.mark.parametrize("words", ["--cuda net.ns", "net.ns --rocm gfx90a --fp16", "net.ns --cuda sm_80 --train"])
def test_a_bundle_checks_itself(ns, words):
    pytest.importorskip("triton")
    status, _, err = ns(f"{words} -o bundle")
    assert status == 0 and "groups fused" in err, err
    outcome = subprocess.run([sys.executable, "bundle/run.py", "--interpret"], capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
