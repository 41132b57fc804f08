"""Choosing a target, finding the process's limits, and merging objects."""

import ctypes
import platform
import subprocess

import numpy as np
import pytest

import fusile as fs
from fusile.backends.cpu import host, llvm, runtime, standalone
from fusile.backends.cpu.standalone import building, processors
from fusile.passes.target import NAMED_TARGETS
from tests.backends.cpu.standalone.hosting import tool


@pytest.mark.parametrize(
    "spellings, name",
    [
        ("sse4 SSE4.2 x86-64-v2", "sse4"),
        ("avx2 cpu:avx2 x86-64-v3 x86_64_v3", "avx2"),
        ("avx512 AVX-512 x86-64-v4", "avx512"),
        ("neon cpu:neon aarch64 arm64", "neon"),
    ],
)
def test_an_instruction_set_has_several_names(spellings, name):
    target = NAMED_TARGETS[f"cpu:{name}"]
    assert {standalone.target_named(each) for each in spellings.split()} == {target}
    assert processors.checkable(target) == target and standalone.instruction_set(target) == name


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(fs.Error, match="'avx3'.*\nFix: use one of native, sse4, avx2, avx512, neon"):
        standalone.target_named("avx3")


def test_the_default_is_tuned_for_this_machine_but_keeps_to_a_named_instruction_set():
    default, native, ours = standalone.target_named(), standalone.target_named("native"), host.host_target()
    assert standalone.instruction_set(default) in standalone.CPU_NAMES
    assert standalone.instruction_set(native).startswith(standalone.instruction_set(default))
    for target in (default, native):
        assert (target.vector_bytes, target.l2_bytes, target.cores) == (ours.vector_bytes, ours.l2_bytes, ours.cores)
        assert host.can_run(target)


@pytest.fixture(scope="module")
def loaded_runtime():
    target = standalone.target_named("native")
    code = runtime.compiled(building._runtime_source(target), processors.baseline(target), 2)
    return llvm.Library(code, ["fusile_thread_count", "fusile_total_memory"])


@pytest.mark.parametrize(
    "membership, files",
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "5000 100000", "a/b/memory.max": "123456"}),
        ("0::/a b", {"a b/cpu.max": "100001 100000", "memory.max": "4096", "a b/memory.max": "max"}),
        ("3:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}),
        ("3:cpuset:/\n0::/", {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}),
        ("1:name=x:/\n4:memory:/a", {"memory/a/memory.limit_in_bytes": "99999"}),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}),
        ("nonsense\n::\n0::/", {"cpu.max": "5 0"}),
    ],
)
def test_finds_the_limits_that_the_jit_does(loaded_runtime, tmp_path, monkeypatch, membership, files):
    monkeypatch.delenv("FUSILE_THREADS", raising=False)
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
    assert function(loaded_runtime["fusile_thread_count"])(bytes(tmp_path)) == host.usable_cpus(tmp_path)
    assert function(loaded_runtime["fusile_total_memory"])(bytes(tmp_path)) == host.total_memory(tmp_path)


def test_two_objects_link_into_one_static_executable(tmp_path):
    """Each has a runtime, a program and data under the same names as the other's."""
    target, x = standalone.target_named("native"), np.zeros(1, np.int64)
    program = fs.jit(lambda x: x + 1).compile(x)._compiled
    for name, value in {"first": 3, "second": 40}.items():
        source = f"""
            @start = external constant i8
            declare i64 @program(ptr, ptr, ptr)
            define i64 @{name}() {{
              %result = alloca i64
              %buffers = alloca [2 x ptr]
              %pair = insertvalue [2 x ptr] [ptr @start, ptr null], ptr %result, 1
              store [2 x ptr] %pair, ptr %buffers
              call i64 @program(ptr %buffers, ptr null, ptr null)
              %value = load i64, ptr %result
              ret i64 %value
            }}"""
        code = standalone.build_object({"program": program}, target, [source], [name], {"start": (x + value).tobytes()})
        (tmp_path / f"{name}.o").write_bytes(code)
    (tmp_path / "main.c").write_text("long first(void), second(void); int main(void) { return first() + second(); }")
    command = [tool("gcc"), "-static", "-Wl,--fatal-warnings", "main.c", "first.o", "second.o", "-pthread"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.run(tmp_path / "a.out").returncode == 45


@pytest.mark.parametrize("name", ["free", "fusile_launch"])
def test_a_name_that_the_runtime_uses_is_refused(name):
    with pytest.raises(fs.Error, match=f"'{name}' belongs to the C library or to fusile's runtime"):
        standalone.build_object({}, standalone.target_named(), [f"define void @{name}() {{ ret void }}"], [name])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is about an x86-64 encoding")
def test_no_code_has_the_form_of_vmovq_that_valgrind_lacks():
    source = """
        @"a \\22name\\22" = constant [2 x i8] c"\\5C\\22"
        define <2 x i64> @low_half() {
          %x = call <2 x i64> asm "", "={xmm9}"()
          %y = shufflevector <2 x i64> %x, <2 x i64> zeroinitializer, <2 x i32> <i32 0, i32 2>
          ret <2 x i64> %y
        }"""
    target = NAMED_TARGETS["cpu:avx2"]
    assert bytes.fromhex("c579d6c8") in llvm.Job(source, target).emit()
    code = llvm.to_object(source, target)
    assert bytes.fromhex("c4c17a7ec1") in code and b'a "name"' in code and b'\\"' in code
