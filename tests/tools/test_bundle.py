import dataclasses
import os
import subprocess
import sys
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fusile as fs
from fusile.backends.triton.runtime import example, peers, plan_format, runner, stopwatch, toolchain
from fusile.backends.triton.runtime.plan import Config
from fusile.tools.bundle import write_bundle
from fusile.tools.call import Call
from tests.backends.triton.simulated import VENDORS, simulated
from tests.backends.triton.simulated_images import stand_in

pytest.importorskip("triton")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((6, 40), np.float32)
WEIGHT, SEEN = RNG.standard_normal((40, 3)), np.zeros(40, np.float32)


@pytest.fixture(autouse=True)
def without_the_compiler(monkeypatch):
    monkeypatch.setattr(toolchain, "build", stand_in)
    monkeypatch.setattr(stopwatch, "STALL_BYTES", 256)
    monkeypatch.setattr(stopwatch, "_ROUNDS", 1)
    monkeypatch.setattr(stopwatch, "_MOST_CALLS", 2)
    monkeypatch.setattr(runner, "_PROFILES", 1)


def export(folder, function, *args, target="cuda:sm_90", compact=False, **options):
    return write_bundle(Call(fs.jit(function, target=target, **options), args, {}), folder, compact)


def run(capsys, folder, options):
    status = runner.main(folder, options.split())
    return status, "".join(capsys.readouterr())


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def files(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def views(x):
    y = x * 2
    return {"turned": y.T[::-2], "scalar": y.sum(), "same": x, "bits": (x > 0).any(axis=0), "none": y[:0] + 1, "n": 3}


def writes(x, step):
    x[1:, ::2] -= step
    SEEN[...] += x[0]


def swap(a, b):
    a[...], b[...] = b.copy(), a.copy()


def lookup(table, rows):
    return np.tanh(table[rows]), np.cumsum(rows), np.sort(table[0])


def turn(z, angle):
    z[1:] *= np.exp(1j * angle)
    return z * z, z.sum(), (z * 2).imag


CASES = {
    "complex": (turn, X[:2] + 1j * X[2:4], 0.5),
    "views": (views, X),
    "writes": (writes, X.copy()[::-1], 0.5),
    "swap": (swap, X[0].copy(), X[1].copy()),
    "captured": (lambda x: x @ WEIGHT, np.asfortranarray(X)),
    "narrow": (lookup, X.astype(ml_dtypes.bfloat16), np.array([5, -1, 0], np.int8)),
    "special": (lambda x, y: np.log(x) + y, np.array([-1, 0, np.inf, 2.0]), np.broadcast_to(1.0, (3, 4))),
    "nothing": (lambda x: x, X),
}


@pytest.mark.parametrize("case", CASES)
def test_a_bundle_agrees_with_numpy_and_exporting_changes_nothing(case, tmp_path, capsys):
    function, *args = CASES[case]
    before = [np.copy(array) for array in (*args, SEEN)]
    bundle = export(tmp_path, function, *args)
    assert all(map(np.array_equal, before, (*args, SEEN)))
    assert plan_format.read(tmp_path) == bundle
    assert run(capsys, tmp_path, "--interpret")[0] == 0
    with simulated(compiles=False):
        status, output = run(capsys, tmp_path, "--no-torch")
    assert status == 0 and "agrees with NumPy" in output and "us a call" in output


def test_compiling_a_bundle_with_no_kernels_says_so(tmp_path, capsys):
    export(tmp_path, *CASES["nothing"])
    assert "It has no kernels" in run(capsys, tmp_path, "--compile")[1]


def export_with_configs(folder, target="cuda:sm_90"):
    """Its one kernel has three, whatever the scheduler would choose."""
    bundle = export(folder, softmax, X, target=target, dynamic={"x": {0: "B"}})
    (kernel,) = bundle.plan.kernels.values()
    configs = tuple(Config((("BLOCK_I", rows),), 4, 1) for rows in (2, 4, 8))
    plan = dataclasses.replace(bundle.plan, kernels={kernel.name: dataclasses.replace(kernel, configs=configs)})
    plan_format.write(dataclasses.replace(bundle, plan=plan), folder)
    return configs


@pytest.mark.parametrize("target", VENDORS)
def test_every_config_is_checked_and_each_kernel_timed(target, tmp_path, capsys):
    configs = export_with_configs(tmp_path, target)
    with simulated(target, compiles=False):
        status, output = run(capsys, tmp_path, "--all-configs --no-torch")
    assert status == 0 and output.count("agrees") == 4 and "    kernel0 " in output
    status, output = run(capsys, tmp_path, "--compile --all-configs")
    assert status == 0 and all(f"occupancy ({config})" in output for config in configs)


def test_a_config_that_stores_nothing_is_caught_after_one_that_is_right(tmp_path, capsys):
    second = export_with_configs(tmp_path)[1]
    edit(tmp_path / "kernels.py", "    tl.store(", "    if BLOCK_I != 4: tl.store(")
    with simulated(compiles=False):
        status, output = run(capsys, tmp_path, "--all-configs --no-torch")
    assert status == 1 and "DIFFERS from NumPy, with candidate 2" in output and f"ran with {second}" in output
    assert "agrees with NumPy, with candidate 1" in output and "us a call" not in output
    assert [run(capsys, tmp_path, f"--interpret {options}")[0] for options in ("", "--all-configs")] == [0, 1]


@pytest.mark.parametrize(
    ("case", "old", "new", "name"),
    [("views", "* 2.0", "* 2.01", "result['turned'] at [0, 0]"), ("writes", " - v", " + v", "argument x at [1, 0]")],
)
def test_an_edited_kernel_is_what_runs(case, old, new, name, tmp_path, capsys):
    export(tmp_path, *CASES[case])
    edit(tmp_path / "kernels.py", old, new)
    status, output = run(capsys, tmp_path, "--interpret")
    assert status == 1 and name in output and "elements differ" in output


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_sums_stand_for_a_large_answer_and_show_one_wrong_element(dtype, tmp_path):
    x = np.resize(RNG.uniform(1, 2, example.PERIOD), (301, 1001)).astype(dtype)
    bundle = export(tmp_path, np.sqrt, x, compact=True)
    assert (tmp_path / "data.npz").stat().st_size < x.nbytes / 4
    stored = example.Example(tmp_path, bundle.plan.arguments, bundle.answers, {})
    assert np.array_equal(stored.inputs()[0][1], x)
    right = np.sqrt(x)
    assert not stored.compare([right]) and not stored.compare([np.nextafter(right, np.array(9, dtype))])
    for wrong in (right[-1, -1] * (1 + 30 * bundle.answers[0].tolerance), np.nan, np.inf):
        got = right.copy()
        got[-1, -1] = wrong
        assert "in 1 of 18,832 runs of 16 elements, first in the run at [300, 996]" in stored.compare([got])[0]
    assert stored.compare([right[:, ::-1]])


def test_a_bundle_needs_only_numpy_and_triton(tmp_path):
    export(tmp_path / "a b", lookup, X, np.array([5, -1, 0]))
    for name in ("fusile", "mlir", "llvmlite", "ml_dtypes", "rich", "torch"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    command, environment = [sys.executable, "a b/run.py", "--interpret"], os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "agrees with NumPy" in done.stdout, done.stderr
    export(tmp_path / "a b", softmax, X)  # What Python has cached there is in no one's way.


def test_only_the_interpreter_needs_ml_dtypes(tmp_path, capsys, monkeypatch):
    export(tmp_path, *CASES["narrow"])
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    status, output = run(capsys, tmp_path, "--interpret")
    assert status == 1 and "pip install ml_dtypes" in output


@pytest.mark.parametrize("target", ["cpu", "cpu:neon", "triton-interpreter"])
def test_only_gpu_programs_make_bundles(target, tmp_path):
    with pytest.raises(fs.Error, match="A bundle is for a GPU"):
        export(tmp_path / "out", softmax, X, target=target)
    assert not files(tmp_path)


def test_a_bundle_is_replaced_and_what_the_user_added_is_kept(tmp_path):
    export(tmp_path, softmax, X)
    (tmp_path / "notes.txt").write_text("mine")
    export(tmp_path, lambda x: np.bitwise_xor.reduce(x), np.arange(4))
    assert plan_format.read(tmp_path).name == "<lambda>" and (tmp_path / "notes.txt").read_text() == "mine"
    assert not (tmp_path / "peer.py").exists() and "counterpart of reduce" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("is_bundle", "file", "words"),
    [
        (False, "notes.txt", "is not empty"),
        (False, "plan.json", "is not empty"),
        (False, ".fusile-files", "is not empty"),
        (True, "kernels.py", "kernels.py, which was edited"),
        (True, "runtime/fusile/mine.py", "mine.py, which was edited or added"),
    ],
)
def test_no_file_of_the_users_is_replaced(is_bundle, file, words, tmp_path):
    if is_bundle:
        export(tmp_path, softmax, X)
    (tmp_path / file).write_text('{"../other": ""}')
    before = files(tmp_path)
    with pytest.raises(fs.Error, match=words):
        export(tmp_path, softmax, X)
    with pytest.raises(fs.Error, match="cannot be written"):
        export(tmp_path / file, softmax, X)
    assert files(tmp_path) == before


def test_a_failed_export_leaves_things_as_they_were(tmp_path, monkeypatch):
    with pytest.raises(IndexError):
        export(tmp_path / "new", lookup, X, np.array([99]))
    assert not files(tmp_path)
    export(tmp_path, softmax, X)
    before, rename = files(tmp_path), Path.rename
    for fatal in (2, 11):
        moves = iter(range(99))

        def failing(source, destination, moves=moves, fatal=fatal):
            if next(moves) == fatal:
                raise OSError("no room")
            return rename(source, destination)

        monkeypatch.setattr(Path, "rename", failing)
        with pytest.raises(fs.Error, match="no room"):
            export(tmp_path, *CASES["views"])
        assert files(tmp_path) == before


def assorted(x, k):
    y = np.pad(x, 1)[::-1, 2:-1:3]
    totals = np.zeros((4, 40), np.float32)
    np.add.at(totals, k, x[:3])
    windows = np.lib.stride_tricks.sliding_window_view(x, 3, axis=1)
    return (
        np.where(y < -0.5, np.cbrt(y), 2**y) / -3,
        totals[:, k].prod(axis=(0, 1)),
        np.concatenate([x, np.rint(x)]).argmin(axis=0) << 2,
        np.maximum.accumulate(windows.mean(axis=2), axis=0).T[:, None] * np.arange(6),
        ~(x.view(np.int32) // 7),
        x.astype(np.float16) @ x.astype(np.float16).T,
    )


@pytest.mark.parametrize("case", [*CASES.values(), (assorted, X, np.array([1, 3, 1]))], ids=[*CASES, "assorted"])
def test_the_pytorch_peer_computes_the_same_answers(case, tmp_path):
    torch = pytest.importorskip("torch")
    bundle = export(tmp_path, *case)
    stored = example.Example(tmp_path, bundle.plan.arguments, bundle.answers, bundle.symbols)
    (function,) = peers.load(tmp_path, "cpu")
    assert peers.check(torch, function, bundle, stored, "cpu")[0] == []


def test_pytorch_is_timed_only_when_it_is_right(tmp_path, capsys, monkeypatch):
    torch = pytest.importorskip("torch")
    export(tmp_path, softmax, X)
    edit(tmp_path / "peer.py", "[formula]", "[formula, torch.exp, torch.dot]")
    event = types.SimpleNamespace(record=int, synchronize=int, elapsed_time=lambda end: 1.0)
    for name, value in {"is_available": lambda: True, "set_device": int, "Event": lambda enable_timing: event}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    monkeypatch.setattr(peers, "_DEVICE", "cpu")
    with simulated(compiles=False):
        status, output = run(capsys, tmp_path, "")
    assert status == 0 and output.count("500.0 us a call") == 2
    assert (
        "torch.compile exp is not timed: result at [0, 0]" in output and "torch dot is not timed: TypeError" in output
    )
