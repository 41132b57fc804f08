"""Giving back what compiling took: that it is given, that nothing is lost, and when it happens unasked."""

import ctypes
import mmap
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import fusile as fs
from fusile.backends import resident
from fusile.backends.cpu import runtime

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells what is resident.")


def compiler_bytes(field):
    """The sum of a field of smaps over the libraries of MLIR and LLVM."""
    blocks = re.findall(r"lib(?:MLIRPythonCAPI|LLVM|llvmlite)\.so.*\n((?:[A-Z].*\n)+)", smaps())
    assert blocks
    return sum(1024 * int(re.search(rf"^{field}: +(\d+)", block, re.MULTILINE)[1]) for block in blocks)


def smaps():
    return Path("/proc/self/smaps").read_text(errors="replace")


def test_the_compiler_is_unmapped_and_still_works(monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_SIZE", "0")
    x, scaled = np.arange(1 << 16, dtype=np.float32), fs.jit(lambda x: x * 1.375)
    scaled(x)
    assert compiler_bytes("Rss") > 32 << 20
    fs.trim_memory()
    assert compiler_bytes("Rss") < compiler_bytes("Anonymous") + (4 << 20)
    assert ctypes.c_int64.from_address(runtime.address("fusile_retained")).value == 0
    np.testing.assert_array_equal(scaled(x), x * 1.375)
    np.testing.assert_array_equal(fs.jit(lambda x: x - 1.375)(x), x - 1.375)


def test_a_mapping_with_a_written_page_is_left_alone(monkeypatch, tmp_path):
    counts = "Rss: 8 kB\nAnonymous: {} kB\nSwap: {} kB\nSwapPss: 0 kB\nVmFlags: rd\n"
    rows = [
        ("1000-3000 r-xp 0000a000", "/a b/lib.so.1", 0, 0),
        ("3000-4000 r-xp 00000000", "/patched.so", 4, 0),
        ("4000-5000 r--p 00000000", "/swapped.so", 0, 4),
        ("5000-6000 r--s 00000000", "/shared.so", 0, 0),
        ("6000-7000 r--p 00000000", "/data.bin", 0, 0),
    ]
    text = "".join(f"{place} fe:00 12   {path}\n{counts.format(*sizes)}" for place, path, *sizes in rows)
    (tmp_path / "smaps").write_text(text)
    monkeypatch.setattr(resident, "Path", lambda _: tmp_path / "smaps")
    assert resident._unchanged_mappings() == {b"/a b/lib.so.1": [(0x1000, 0xA000, 0x2000)]}


def test_a_librarys_variables_are_outside_its_constant_ranges():
    library = np._core._multiarray_umath.__file__
    ranges = resident._constant_ranges(library.encode())
    pattern = rf"^\S+ \S+ (\w+) .*{re.escape(Path(library).name)}\n(?:[A-Z].*\n)*?Anonymous: +[1-9]"
    written = [int(offset, 16) for offset in re.findall(pattern, smaps(), re.MULTILINE)]
    assert written and ranges[0][1] > 1 << 20
    assert not any(low <= offset < high for offset in written for low, high in ranges)


def test_trimming_while_another_thread_compiles(monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_SIZE", "0")
    x, results = np.linspace(0, 1, 100), []
    thread = threading.Thread(target=lambda: results.append(fs.jit(lambda x: np.sin(x * 2.625).sum())(x)))
    thread.start()
    while thread.is_alive():
        fs.trim_memory()
        thread.join(0.02)
    np.testing.assert_allclose(results, [np.sin(x * 2.625).sum()])


def test_only_the_first_program_to_read_a_large_file_trims(monkeypatch, tmp_path):
    trims = []
    monkeypatch.setattr(resident, "trim_memory", lambda: trims.append(None))
    monkeypatch.setattr(resident, "_LARGE_BYTES", mmap.PAGESIZE)
    np.save(tmp_path / "x.npy", x := np.ones(mmap.PAGESIZE, np.float32))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for operand, count in [(x, 0), (mapped[:8], 0), (mapped, 1), (mapped[1:], 1)]:
        assert fs.jit(np.sum)(operand) == len(operand)
        assert len(trims) == count
