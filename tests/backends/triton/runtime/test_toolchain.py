import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fusile as fs
from fusile.backends.triton import report
from fusile.backends.triton.runtime import toolchain
from fusile.backends.triton.runtime.architectures import ARCHITECTURES
from fusile.backends.triton.runtime.plan import Config, Kernel, Launch, Place, Plan
from fusile.dialects.sizes import symbol

pytest.importorskip("triton")

SOURCE = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def affine(x):
    return x * 3.0 + 0.5


@triton.jit
def scale(x, out, N, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    i = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, affine(tl.load(x + i, i < N)), i < N)


@triton.jit
def reverse(x, out, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x - i))


@triton.jit
def sine(x, out, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, libdevice.sqrt(libdevice.sin(tl.load(x + i))))


@triton.jit
def center(x, out, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.load(x + i)
    tl.store(out + i, row - tl.sum(row))


@triton.jit
def product(x, out, BLOCK: tl.constexpr):
    i, k = tl.arange(0, 64), tl.arange(0, BLOCK)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, 4096, BLOCK):
        left = tl.load(x + i[:, None] * 4096 + k[None, :] + start)
        total = tl.dot(left, tl.load(x + (k[:, None] + start) * 64 + i[None, :]), total)
    tl.store(out + i[:, None] * 64 + i[None, :], total)


@triton.jit
def broken(x, out, BLOCK: tl.constexpr):
    tl.store(out, affine(missing))
"""
HOPPER, MI300 = ARCHITECTURES["cuda:sm_90"], ARCHITECTURES["rocm:gfx942"]
both = pytest.mark.parametrize("architecture", [HOPPER, MI300], ids=str)
N = symbol("N")


def config(block, warps=4, stages=1):
    return Config((("BLOCK", block),), warps, stages)


def kernel(name, *configs, dtype="float32"):
    sizes = (("N",), N // symbol("BLOCK"), N) if name == "scale" else ((), 1, None)
    return Kernel(name, (dtype, dtype), (1,), *sizes, configs)


def variant(name, settings, dtype="float32", addresses=(0, 0), size=4096):
    return kernel(name, settings, dtype=dtype).variant(settings, addresses, {"N": size})


class Store(dict):
    def __call__(self, name, build):
        if name not in self:
            self[name] = build()
        return self[name]


STORE = Store()


def build(architecture, *arguments, **options):
    return toolchain.build(SOURCE, variant(*arguments, **options), architecture, STORE)


def assembly(binary):
    return binary.texts.get("ptx") or binary.texts["amdgcn"]


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=str)
def test_a_binary_has_what_a_launch_needs(architecture):
    binary = build(architecture, "scale", config(1024))
    assert binary.image.startswith(b"\x7fELF") and binary.name == "scale"
    assert (binary.threads, binary.shared_bytes, binary.hidden_pointers) == (4 * architecture.lanes, 0, 2)
    assert 4 <= binary.registers <= 32 and binary.spilled_bytes == 0 and binary.occupancy == 1
    assert list(binary.texts) == ["ttir", "ttgir", "llvm-ir", "ptx" if architecture.vendor == "cuda" else "amdgcn"]
    assert not re.search(r"\bfma\.|v_(pk_|dual_)?fma", assembly(binary))


def test_loads_are_wide_only_where_the_data_is_aligned():
    def is_wide(**options):
        return "ld.global.v4" in assembly(build(HOPPER, "scale", config(1024), **options))

    assert (is_wide(), is_wide(addresses=(4, 0)), is_wide(size=4097)) == (True, False, False)


def test_sizes_and_offsets_widen_together():
    narrow, wide = (build(HOPPER, "scale", config(1024), size=size).texts["ttir"] for size in (4096, 2**31))
    assert "xi32>" in narrow and "i64" not in narrow
    assert re.search(r"tt\.func .*: i64", wide) and re.search(r"tt\.addptr .*xi64>", wide)


def test_amd_loads_take_negative_and_huge_offsets():
    """A buffer instruction's offset is unsigned and 32 bits wide."""
    for binary in build(MI300, "reverse", config(256)), build(MI300, "scale", config(1024), size=2**31 - 1024):
        assert "global_load" in assembly(binary) and "buffer_load" not in assembly(binary)


def test_subnormals_are_kept():
    assert re.findall(r"sqrt\S*f32", assembly(build(HOPPER, "sine", config(128))))[0].count("ftz") == 0
    assert ".amdhsa_float_denorm_mode_32 3" in assembly(build(MI300, "sine", config(128)))


def test_an_array_on_the_stack_is_no_spill():
    binary = build(HOPPER, "sine", config(128), dtype="float64")
    assert "__local_depot" in assembly(binary) and binary.spilled_bytes == 0


@both
def test_configs_that_spill_come_last_and_those_that_do_not_fit_never(architecture):
    most = 1024 // architecture.lanes
    spilling, too_many_threads, too_large, good = (
        config(1 << 16, most),
        config(64, 2 * most),
        config(1 << 21),
        config(64),
    )
    row = kernel("center", spilling, too_many_threads, too_large, good, dtype="float64")
    found = list(toolchain.candidates(SOURCE, row, (0, 0), {}, architecture, STORE))
    assert [variant.config for variant, _ in found] == [good, spilling]
    assert found[0][1].spilled_bytes == 0 and found[1][1].spilled_bytes >= 8
    assert "bytes spilled" in found[1][1].resources


def test_candidates_compile_only_when_asked_for():
    store = Store()
    next(toolchain.candidates(SOURCE, kernel("reverse", config(64), config(32)), (0, 0), {}, MI300, store))
    assert len(store) == 1


@both
def test_no_config_that_fits_is_an_error_that_says_why(architecture):
    architecture = dataclasses.replace(architecture, shared_bytes=1024)
    store, large = Store(), kernel("product", config(16), config(16, warps=64), dtype="float16")
    for _ in range(2):
        with pytest.raises(fs.Error, match=rf"(?s)product fits {architecture}.*shared memory.*threads.*Fix"):
            next(toolchain.candidates(SOURCE, large, (0, 0), {}, architecture, store))
    assert len(store) == 2


def test_tensor_memory_is_counted():
    binary = build(ARCHITECTURES["cuda:sm_100"], "product", config(16), dtype="float16")
    assert "tcgen05.mma" in assembly(binary) and binary.tensor_columns in (32, 64)
    assert f"{binary.tensor_columns} columns of tensor memory" in binary.resources


@pytest.mark.parametrize(
    ("name", "needs", "programs"),
    [
        # Warps, registers, scalar registers, shared bytes and columns. NVIDIA's are from `cuda_occupancy.h`.
        ("cuda:sm_90", (4, 32, 0, 0, 0), 16),
        ("cuda:sm_90", (4, 33, 0, 0, 0), 12),
        ("cuda:sm_90", (1, 16, 0, 0, 0), 32),
        ("cuda:sm_90", (32, 65, 0, 0, 0), 0),
        ("cuda:sm_90", (4, 32, 0, 113 << 10, 0), 2),
        ("cuda:sm_90", (4, 32, 0, (113 << 10) + 1, 0), 1),
        ("cuda:sm_86", (2, 16, 0, 0, 0), 16),
        ("cuda:sm_100", (4, 32, 0, 0, 256), 2),
        ("cuda:sm_90", (4, 32, 0, 0, 32), 0),
        ("rocm:gfx942", (4, 64, 100, 0, 0), 8),
        ("rocm:gfx942", (4, 64, 102, 0, 0), 7),
        ("rocm:gfx942", (4, 129, 20, 0, 0), 3),
        ("rocm:gfx942", (4, 32, 20, 32769, 0), 1),
        ("rocm:gfx1100", (4, 97, 106, 0, 0), 12),
    ],
)
def test_resident_programs(name, needs, programs):
    assert ARCHITECTURES[name].multiprocessor.resident(*needs) == programs


@pytest.mark.parametrize("name", ["rocm:gfx90a", "rocm:gfx1100"])
def test_occupancy_is_what_llvm_works_out(name):
    binary = build(
        ARCHITECTURES[name], "center", config(1 << 14 if name == "rocm:gfx90a" else 1 << 13), dtype="float64"
    )
    (warps_in_a_quarter,) = re.findall(r"; Occupancy: (\d+)", assembly(binary))
    assert 1 > binary.occupancy == 4 * int(warps_in_a_quarter) / ARCHITECTURES[name].multiprocessor.warps


def test_an_entry_depends_on_the_kernel_and_its_helpers_alone():
    store, first = Store(), variant("scale", config(64))

    def entries(source=SOURCE, variant=first, architecture=MI300):
        toolchain.build(source, variant, architecture, store)
        return len(store)

    assert entries() == entries("# A comment.\n" + SOURCE.replace("tl.sum(row)", "tl.max(row)")) == 1
    assert entries(variant=dataclasses.replace(first, kernel=kernel("scale", config(64), config(128)))) == 1
    assert entries(SOURCE.replace("0.5", "0.25")) == 2
    assert entries(variant=variant("scale", config(64), addresses=(4, 0))) == 3
    assert entries(variant=variant("scale", config(64), dtype="float64")) == 4
    assert entries(variant=variant("scale", config(64, stages=2))) == 5
    assert entries(architecture=ARCHITECTURES["rocm:gfx90a"]) == 6
    assert toolchain.build(SOURCE, first, MI300, store) == toolchain.build(SOURCE, first, MI300)


@pytest.mark.parametrize("run", [toolchain.build, toolchain.check_source])
def test_a_failure_names_the_kernel(run):
    toolchain.check_source(SOURCE, variant("scale", config(64)), HOPPER)
    for source, bad, words in [
        (SOURCE, variant("broken", config(64)), "broken for cuda:sm_90.*missing"),
        (SOURCE, variant("center", config(48)), "center.*BLOCK=48.*power of 2"),
        (SOURCE, variant("absent", config(64)), "absent.*does not define"),
        (SOURCE, variant("center", Config((("WIDTH", 8),), 4, 1)), r"takes \(x, out, BLOCK\).*WIDTH"),
        (SOURCE + "def f(:", variant("center", config(64)), "center.*line"),
    ]:
        with pytest.raises(fs.Error, match=f"(?s){words}"):
            run(source, bad, HOPPER)


def test_the_environment_cannot_break_it_and_is_left_clean(tmp_path):
    home, temporary = tmp_path / "home", tmp_path / "tmp"
    home.mkdir()
    temporary.mkdir()
    script = f"""
import os, runpy, triton
tests, before = runpy.run_path({__file__!r}), dict(os.environ)
print(tests["build"](tests["HOPPER"], "center", tests["config"](256)).threads, before == os.environ)
print(type(triton.language.sum).__name__)
"""
    settings = {"HOME": str(home), "TMPDIR": str(temporary), "TRITON_INTERPRET": "1", "TRITON_OVERRIDE_ARCH": "sm70"}
    root, command = Path(fs.__file__).parents[1], [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=root, env=os.environ | settings, capture_output=True, text=True)
    assert done.stdout.split() == ["128", "True", "InterpretedFunction"], done.stderr
    assert not [*home.iterdir(), *temporary.iterdir()]


@both
def test_a_plan_is_reported_launch_by_launch(architecture):
    result = Place("result", 0)
    steps = tuple(Launch("scale", (Place("argument", 0, offset), result)) for offset in (0, 4, 16 * N))
    plan = Plan(SOURCE, (("N", 4096),), (), (), (), {"scale": kernel("scale", config(64, 64), config(1024))}, steps)
    chosen = report.chosen(plan, architecture, STORE)
    assert [(variant.config, variant.aligned[0]) for variant, _ in chosen] == [
        (config(1024), is_aligned) for is_aligned in (True, False, True)
    ]
    assert re.match(r"\d+ registers, no spills, no shared memory, 100% occupancy", chosen[0][1].resources)
    stages = report.stages(plan, architecture, STORE)
    assert list(stages) == list(chosen[0][1].texts)
    assert all(text.count(" scale: BLOCK=1024, num_warps=4") == 2 for text in stages.values())
