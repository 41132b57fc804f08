import dataclasses
import subprocess
import sys

import pytest

from benchmarks import gpu
from fusile.backends.triton.runtime.toolchain import Binary

pytest.importorskip("triton")


def binary(spilled_bytes=0, **texts):
    return Binary("kernel0", b"", 128, 0, 2, 32, spilled_bytes, 1.0, texts=texts)


def test_the_width_of_each_load_is_read():
    ptx = """
        @%p1 ld.global.v4.b32 { %r1, %r2, %r3, %r4 }, [ %rd1 + 0 ];
        ld.global.L1::evict_last.v2.b64 { %rd2, %rd3 }, [ %rd1 + 0 ];
        ld.global.b16 { %rs1 }, [ %rd1 + 0 ];
        ld.global.nc.v2.b64 {%rd4, %rd5}, [%rd6];
        cp.async.ca.shared.global [ %r5 + 0 ], [ %rd1 + 0 ], 0x4, %r6;
    """
    amdgcn = "global_load_dwordx4 buffer_load_dword global_load_ushort global_load_short_d16_hi global_load_b64"
    assert gpu.load_bits(binary(ptx=ptx)) == [128, 128, 16, 32]
    assert gpu.load_bits(binary(amdgcn=f"{amdgcn} global_load_d16_hi_b16 s_load_dwordx4")) == [128, 32, 16, 16, 64, 16]


def test_each_target_can_be_missed():
    case = next(case for case in gpu.CASES if case.name == "matmul/square/float16")
    good, bad = binary(ptx="ld.global.v4.b32 x; wgmma.mma_async"), binary(8, ptx="ld.global.v2.b32 x; mma.sync")
    row = gpu.Row(case, "cuda:sm_90", [good, good], good, cpu_kernels=1, splits=1, is_aligned=True)
    assert not list(row.misses())
    assert len(list(dataclasses.replace(row, binaries=[good, bad], main=bad, splits=0).misses())) == 4


def test_the_report(capsys):
    assert gpu.main(["swiglu"]) == 0
    output = capsys.readouterr().out
    assert output.count("| swiglu ") == output.count("128 bits (100%)") == 2


@pytest.mark.slow
def test_exported_workloads_run(tmp_path):
    assert gpu.main(["adam", "matmul/small_odd/float16", "--export", str(tmp_path)]) == 0
    done = subprocess.run([sys.executable, tmp_path / "run_all.py", "--interpret"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("agrees with NumPy") == 2
