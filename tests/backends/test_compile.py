import gc
import re

import numpy as np
import pytest
from mlir import ir

from fusile.backends.compile import Compiled, resolve_target
from fusile.backends.cpu import host
from fusile.dialects.builder import Builder, new_module
from fusile.dialects.context import workspace
from fusile.dialects.sizes import symbol
from fusile.errors import Error
from fusile.passes import pipeline
from fusile.passes.target import NAMED_TARGETS
from tests.backends.cpu.programs import tensor

STAGES = ["traced", "optimized", "fused", "tiled", "vector", "llvm-dialect", "llvm-ir", "asm"]
X = np.arange(100, dtype="f4")


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "cache"))


def compiled(op="add", size=100, target="cpu", line=7, in_place=False, **options):
    """`op(x, x)`."""
    with workspace():
        module = new_module({} if isinstance(size, int) else {"N": 100})
        builder = Builder(module)
        builder.location = ir.Location.file("user.py", line, 0)
        x = builder.argument(tensor("f4", size))
        builder.finish([builder.op(op, x, x)], writes={0: 0} if in_place else None)
        return Compiled(module, resolve_target(target), **options)


def break_pass(monkeypatch, name):
    def fail(module, target):
        raise Error(f"{name} ran")

    monkeypatch.setitem(pipeline.STAGES, name, fail)


def test_it_runs_after_its_workspace_and_owner_are_gone():
    launch = compiled().launch
    gc.collect()
    assert np.array_equal(launch(X)[0], X + X)
    assert launch(X[1:]) is None


def test_symbolic_sizes_and_writes():
    launch = compiled("multiply", symbol("N"), in_place=True).launch
    for n in (0, 1, 37, 100_000):
        x = np.arange(n, dtype="f4")
        assert launch(x, n) == ()
        assert np.array_equal(x, np.arange(n, dtype="f4") ** 2)


def test_stages_are_in_order_and_parse():
    program = compiled()
    assert list(program.stages) == STAGES and "ptx" not in program.stages and program.stages.get("ptx") is None
    assert '"user.py":7' in program.stages["traced"]
    with workspace():
        assert all(ir.Module.parse(program.stages[name]).operation.verify() for name in STAGES[:6])
    assert "fadd" in program.stages["llvm-ir"] and "main:" in program.stages["asm"]
    with pytest.raises(TypeError):
        program.stages["asm"] = ""


def test_each_kernel_is_described_and_timed():
    program = compiled()
    assert len(program.kernels) == len(program.profile(X)) == 1
    assert "user.py" in program.explain()


def test_a_cache_hit_runs_no_pass_whatever_the_locations(monkeypatch):
    compiled()
    break_pass(monkeypatch, "optimized")
    again = compiled(line=8)
    assert np.array_equal(again.launch(X)[0], X + X) and '"user.py":8' in again.stages["traced"]
    for change in ({"op": "multiply"}, {"size": 101}, {"in_place": True}):
        with pytest.raises(Error, match="optimized ran"):
            compiled(**change)


def test_a_target_for_another_machine_has_stages_but_does_not_run():
    name = next(name for name, target in NAMED_TARGETS.items() if not host.can_run(target))
    program = compiled(target=name)
    assert "main:" in program.stages["asm"]
    with pytest.raises(Error, match=f"compiled for {name}, which this machine cannot run"):
        program.launch(X)


@pytest.mark.parametrize("name", [name for name, target in NAMED_TARGETS.items() if host.can_run(target)])
def test_a_named_target_runs_where_it_can(name):
    assert np.array_equal(compiled(target=name).launch(X)[0], X + X)


@pytest.mark.parametrize("name", ["gpu", "CUDA", "triton-interpreter:sm_90", "cpu:z80", "", None, []])
def test_other_targets_are_refused(name):
    with pytest.raises(Error, match="(?s)target.*Fix: use one of cpu, cpu:sse4"):
        resolve_target(name)


@pytest.mark.parametrize("name", ["cuda:sm_35", "cuda:gfx942", "rocm:", "cuda:0"])
def test_an_unknown_architecture_is_refused(name):
    with pytest.raises(Error, match="(?s)architecture.*Fix: use one of cuda:sm_80.*rocm:gfx942"):
        resolve_target(name)


@pytest.mark.parametrize(("name", "last"), [("cuda:sm_90", "ptx"), ("rocm:gfx942", "amdgcn")])
def test_a_gpu_has_its_stages_and_its_report_with_no_device(name, last, monkeypatch):
    pytest.importorskip("triton")
    program = compiled(target=name)
    assert list(program.stages) == [*STAGES[:4], "triton", "ttir", "ttgir", "llvm-ir", last]
    marks = ["@triton.jit", "tt.func", "ttg.blocked", "fadd", {"ptx": ".entry", "amdgcn": "s_endpgm"}[last]]
    assert all(mark in text for mark, text in zip(marks, list(program.stages.values())[4:], strict=True))
    assert re.search(r"needs +\d+ registers, no spills, no shared memory, \d+% occupancy", program.explain())
    break_pass(monkeypatch, "optimized")
    assert compiled(target=name).plan == program.plan


def test_a_dump_has_every_stage_in_a_folder_with_a_safe_name(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSILE_DUMP", str(tmp_path / "dump"))
    program = compiled(name="../f.<locals>/g")
    (folder,) = (tmp_path / "dump").iterdir()
    assert re.fullmatch("f_locals_g-[0-9a-f]{8}", folder.name)
    assert [path.read_text() for path in sorted(folder.iterdir())] == list(program.stages.values())


def test_a_dump_keeps_the_stages_before_a_failure(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSILE_DUMP", str(tmp_path / "dump"))
    break_pass(monkeypatch, "fused")
    with pytest.raises(Error, match="fused ran"):
        compiled()
    assert sorted(path.name for path in tmp_path.glob("dump/*/*")) == ["0-traced.mlir", "1-optimized.mlir"]


def test_a_dump_that_cannot_be_written_is_an_error(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSILE_DUMP", str(tmp_path / "file"))
    with pytest.raises(Error, match="FUSILE_DUMP"):
        compiled()
