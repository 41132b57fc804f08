"""`bundle_v1*` are bundles' data as format 1 stores it. Every release must open them, so they are never rewritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fusile as fs
from fusile.backends.triton.runtime import plan_format, runner
from fusile.backends.triton.runtime.plan import Check, For, If, Launch, While, walk

V1 = Path(__file__).with_name("bundle_v1")
LOOPS = V1.with_name("bundle_v1_loops")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(V1, tmp_path / "bundle")


@pytest.mark.parametrize("stored", [V1, LOOPS])
def test_format_1_still_runs(stored, capsys):
    pytest.importorskip("triton")
    assert runner.main(stored, ["--interpret"]) == 0
    assert "agrees with NumPy" in capsys.readouterr().out


def test_what_is_written_is_read_back(tmp_path):
    bundle = plan_format.read(V1)
    assert (bundle.name, bundle.target, bundle.symbols) == ("step", "cuda:sm_90", {"B": 3})
    assert any(isinstance(step, Check) for step in bundle.plan.steps) and bundle.plan.arguments[0].strides == (-2,)
    plan_format.write(bundle, tmp_path)
    assert plan_format.read(tmp_path) == bundle


def test_control_flow_is_read_back_and_checked_at_any_depth(tmp_path):
    bundle = plan_format.read(LOOPS)
    assert set(map(type, walk(bundle.plan.steps))) == {Launch, Check, For, While, If}
    plan_format.write(bundle, tmp_path)
    assert plan_format.read(tmp_path) == bundle
    text = (tmp_path / "plan.json").read_text()
    for old, new, words in [
        ('"turns": "B"', '"turns": "C"', "unknown size C"),
        ('"turns": "B"', '"turns": -1', "-1 is negative"),
        ('"holds": {"space": "temporary", "number": ', '"holds": {"space": "temporary", "number": 9', "no temporary 9"),
        ('"otherwise"', '"else"', "missing a required key 'otherwise'"),
        (f'"kernel": "{bundle.plan.launches[-1].kernel}"', '"kernel": "other"', "unknown kernel 'other'"),
    ]:
        (tmp_path / "plan.json").write_text(text.replace(old, new))
        with pytest.raises(fs.Error, match=words):
            plan_format.read(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_read_as_editors_save_them(folder, encoding):
    for name in ("plan.json", "kernels.py"):
        (folder / name).write_text((V1 / name).read_text(), encoding, newline="\r\n")
    assert plan_format.read(folder) == plan_format.read(V1)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("format", 2, "has format 2, and this runner reads up to 1"),
        ("format", "1", 'no "format" number'),
        ("target", "cuda:sm_12", "'cuda:sm_12' is not one of"),
        ("symbols", {}, "each of the plan's symbols"),
        ("answers", [], "no answer checks argument 0"),
        ("answers 0 tolerance", float("nan"), "finite tolerance"),
        ("plan", {}, "plan: missing a required key 'symbols'"),
        ("plan step", [], "unexpected key 'step'"),
        ("plan arguments 0 dtype", "float33", "no dtype 'float33'"),
        ("plan arguments 0 strides", [], "a stride for each axis"),
        ("plan arguments 0 shape", ["__import__('os')"], r"arguments\[0\].shape\[0\].*is not a size"),
        ("plan arguments 0 shape", [1.5], "must be a size, not 1.5"),
        ("plan temporaries", ["4*C"] * 9, "unknown size C"),
        ("plan kernels kernel0 configs", [], "kernel0 must have that name and a config"),
        ("plan kernels kernel0 configs 0 warps", 3, "a power of two"),
        ("plan kernels kernel0 configs 0 warps", True, "warps must be a whole number, not true"),
        ("plan kernels kernel0 programs", "BLOCK_Q", "kernel0 uses the unknown size BLOCK_Q"),
        ("plan steps 0 kernel", "other", "unknown kernel 'other'"),
        ("plan steps 0 buffers", [], "wrong number of buffers"),
        ("plan steps 0 buffers 0 number", -1, "there is no .* -1"),
        ("plan steps 0 buffers 0 space", "heap", "one of argument, result, temporary"),
        ("plan steps 0", 7, r"steps\[0\] must be an object"),
    ],
)
def test_a_bad_plan_is_refused_with_the_reason(folder, path, value, words):
    fields = holder = json.loads((V1 / "plan.json").read_text())
    *parents, last = [int(key) if key.isdigit() else key for key in path.split()]
    for key in parents:
        holder = holder[key]
    holder[last] = value
    (folder / "plan.json").write_text(json.dumps(fields))
    with pytest.raises(fs.Error, match=f"(?s)plan.json .*{words}.*Fix: "):
        plan_format.read(folder)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("plan.json", lambda content: content[: len(content) // 2]),
        ("plan.json", lambda content: b""),
        ("plan.json", lambda content: b"[" * 100_000),
        ("plan.json", lambda content: content.replace(b'"tf32"', b'"name": "x", "tf32"')),
        ("plan.json", None),
        ("kernels.py", lambda content: content + b"# \xff"),
        ("kernels.py", None),
        ("data.npz", lambda content: content[:-40]),
        ("data.npz", lambda content: content[:90] + b"????" + content[94:]),
        ("data.npz", None),
    ],
)
def test_a_damaged_file_is_named(folder, name, damage, capsys):
    (folder / name).write_bytes(damage((V1 / name).read_bytes())) if damage else (folder / name).unlink()
    assert runner.main(folder, ["--interpret"]) == 1
    errors = capsys.readouterr().err
    assert errors.startswith(f"run.py: {folder / name} ") and "Fix: " in errors


@pytest.mark.parametrize(("array", "words"), [(np.array([{}]), "Object arrays"), (np.zeros(6), "float64[6] where")])
def test_data_that_is_pickled_or_another_plans_is_refused(folder, array, words, capsys):
    with np.load(V1 / "data.npz") as stored:
        np.savez(folder / "data.npz", **{**stored, "input0": array})
    assert runner.main(folder, ["--interpret"]) == 1 and words in capsys.readouterr().err
