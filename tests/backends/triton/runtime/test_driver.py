import ctypes
import os
import re
import shutil
import sys
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p

import numpy as np
import pytest

import fusile as fs
from fusile.backends.triton.runtime import driver
from fusile.backends.triton.runtime.device import open_device
from tests.backends.triton.runtime import headers
from tests.backends.triton.simulated import VENDORS, simulated
from tests.backends.triton.simulated_library import EXPORTS

KINDS = {c_int: "i", c_uint: "u", c_size_t: "z", c_char_p: "c*", c_void_p: "v*"}
KINDS |= {POINTER(kind): f"{letter}*" for kind, letter in [*KINDS.items(), (c_float, "f")]}


def declared(vendor, symbol):
    name = re.sub(r"(_v2|R0600|(?<=cuGraphInstantiate)WithFlags)$", "", symbol)
    # The newest version of this call is missing from drivers that we support. It has the same parameters.
    assert headers.renamed(vendor, name) == symbol or symbol == "cuEventElapsedTime"
    return headers.prototype(vendor, name)


@pytest.mark.parametrize("vendor", ["cuda", "rocm"])
def test_each_call_is_declared_as_in_the_vendors_header(vendor):
    for name, call in driver.CALLS.items():
        if symbol := getattr(call, vendor):
            result, kinds = declared(vendor, symbol)
            if name == "launch":  # Its arrays of pointers are passed by address.
                kinds[-2:] = [kind.removesuffix("*") for kind in kinds[-2:]]
            assert result in ("CUresult", "hipError_t")
            assert [KINDS[kind] for kind in call.parameters] == kinds, symbol


def test_the_simulated_calls_are_declared_as_in_the_headers_too():
    for symbol, (letters, _, _) in EXPORTS.items():
        result, kinds = declared("cuda" if symbol.startswith("cu") else "rocm", symbol)
        assert letters.replace("s", "p") == "".join("p" if "*" in kind else kind for kind in kinds), symbol
        assert (result == "const char*") == symbol.startswith("hipGetError")


@pytest.mark.parametrize(
    ("ours", "cuda", "rocm"),
    [
        (driver.NON_BLOCKING, "CU_STREAM_NON_BLOCKING", "hipStreamNonBlocking"),
        (driver.UNTIMED, "CU_EVENT_DISABLE_TIMING", "hipEventDisableTiming"),
        (driver.RELAXED_CAPTURE, "CU_STREAM_CAPTURE_MODE_RELAXED", "hipStreamCaptureModeRelaxed"),
        (driver.OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY", "hipErrorOutOfMemory"),
        (driver.NOT_INITIALIZED, "CUDA_ERROR_NOT_INITIALIZED", "hipErrorNotInitialized"),
        (driver.NO_DEVICE, "CUDA_ERROR_NO_DEVICE", "hipErrorNoDevice"),
        (driver.INVALID_IMAGE, "CUDA_ERROR_INVALID_IMAGE", "hipErrorInvalidImage"),
        (driver.NO_BINARY, "CUDA_ERROR_NO_BINARY_FOR_GPU", "hipErrorNoBinaryForGpu"),
        (driver.NOT_READY, "CUDA_ERROR_NOT_READY", "hipErrorNotReady"),
        (driver.ILLEGAL_ADDRESS, "CUDA_ERROR_ILLEGAL_ADDRESS", "hipErrorIllegalAddress"),
        (driver.PROCESSORS["cuda"], "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT", None),
        (driver.PROCESSORS["rocm"], None, "hipDeviceAttributeMultiprocessorCount"),
        (driver.CUDA_MAJOR, "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR", None),
        (driver.CUDA_MINOR, "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR", None),
        (driver.CUDA_DYNAMIC_SHARED_BYTES, "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES", None),
    ],
)
def test_each_constant_has_the_headers_value(ours, cuda, rocm):
    assert {headers.constant(vendor, name) for vendor, name in [("cuda", cuda), ("rocm", rocm)] if name} == {ours}


def test_the_architecture_is_read_from_the_right_field():
    properties = headers.hip_properties()
    assert ctypes.sizeof(properties) == driver.HIP_PROPERTIES_BYTES
    assert properties.gcnArchName.offset == driver.HIP_ARCHITECTURE_OFFSET


@pytest.fixture
def attempts(monkeypatch):
    """The libraries that were asked for, of which none loads."""
    asked = []

    def refuse(path, mode):
        asked.append((path, mode))
        lacking = "libhsa-runtime64.so.1" if path.startswith("/broken") else path
        raise OSError(f"{lacking}: cannot open shared object file: No such file or directory")

    monkeypatch.setattr(ctypes, "CDLL", refuse)
    monkeypatch.delenv("ROCM_PATH", raising=False)
    return asked


@pytest.mark.parametrize(("vendor", "words"), [("cuda", "libcuda.so.1.*\n.*NVIDIA's driver"), ("rocm", "ROCM_PATH")])
def test_no_driver_says_what_to_install(attempts, vendor, words):
    with pytest.raises(fs.Error, match=f"{words}.*triton-interpreter"):
        driver.Driver(vendor)
    assert attempts and not any(mode & os.RTLD_GLOBAL for _, mode in attempts)


def test_rocm_path_comes_before_the_system_and_a_missing_dependency_is_named(attempts, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", "/broken")
    with pytest.raises(fs.Error, match="libhsa-runtime64"):
        driver.find_library("rocm")
    folders = [os.path.dirname(path) for path, _ in attempts]
    assert [folder for folder in dict.fromkeys(folders) if folder in ("/broken/lib", "", "/opt/rocm/lib")] == [
        "/broken/lib",
        "",
        "/opt/rocm/lib",
    ]


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_a_hip_runtime_that_is_loaded_already_comes_first(attempts, monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_PATH", "/elsewhere")
    theirs = tmp_path / "a folder" / "libamdhip64-1a2b.so"
    theirs.parent.mkdir()
    shutil.copy(__file__, theirs)
    mapped = np.memmap(theirs, mode="r")
    with pytest.raises(fs.Error):
        driver.find_library("rocm")
    del mapped
    paths = [path for path, _ in attempts]
    assert paths.index(str(theirs)) < paths.index("/elsewhere/lib/libamdhip64.so.7")


def test_a_rocm_that_would_abort_the_process_is_not_loaded(attempts, monkeypatch, tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nulimit -c 0\necho 'LLVM ERROR: Option exists' >&2\nkill -ABRT $$\n")
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(driver, "_loaded", lambda stem: ["libLLVM.so"] * (stem == "libLLVM"))
    with pytest.raises(fs.Error, match=r"beside the LLVM .*\(LLVM ERROR: Option exists\).\nFix: set ROCM_PATH"):
        driver.Driver("rocm")
    assert not attempts


def test_an_unknown_vendor_is_refused():
    with pytest.raises(ValueError, match="'cuda' or 'rocm'"):
        open_device("metal")


@pytest.mark.parametrize("architecture", VENDORS)
def test_an_old_driver_says_what_to_install(architecture):
    with simulated(architecture) as gpu:
        gpu.library.lacks = {"cuGraphInstantiateWithFlags", "hipGetDevicePropertiesR0600"}
        with pytest.raises(fs.Error, match=r"too old: it lacks (cuGraph|hipGetDevice).*\nFix: install"):
            open_device(gpu.vendor)
        gpu.library.lacks, gpu.library.version = set(), {"cuda": 11_080, "rocm": 50_731_921}[gpu.vendor]
        with pytest.raises(fs.Error, match=r"too old: its version.*\nFix: install"):
            open_device(gpu.vendor)


@pytest.mark.parametrize(
    ("architecture", "symbol", "status", "words"),
    [
        ("cuda:sm_90", "cuInit", 3, "cuInit failed with CUDA_ERROR_NOT_INITIALIZED: initialization error.\n.*spawn"),
        ("cuda:sm_90", "cuInit", 803, "cuInit failed with error 803.\n.*reboot"),
        ("rocm:gfx942", "hipInit", 101, "hipInit failed with hipErrorInvalidDevice: invalid device.*\n.*ROCm 6"),
        ("cuda:sm_90", "cuStreamCreate", 700, "CUDA_ERROR_ILLEGAL_ADDRESS.*\n.*restart"),
        ("cuda:sm_90", "cuStreamCreate", 600, "CUDA_ERROR_NOT_READY"),
        ("cuda:sm_90", "cuDevicePrimaryCtxRetain", 2, "out of memory.\n.*free some"),
    ],
)
def test_a_failure_has_the_vendors_words_and_can_be_tried_again(architecture, symbol, status, words):
    with simulated(architecture) as gpu:
        gpu.failures[symbol] = status
        with pytest.raises(fs.Error, match=words) as caught:
            open_device(gpu.vendor)
        assert isinstance(caught.value, MemoryError) == (status == 2)
        assert str(open_device(gpu.vendor).architecture) == architecture


def test_no_failure_of_ours_is_left_for_another_library_to_find():
    with simulated("rocm:gfx942", memory=1000) as gpu:
        device = open_device("rocm")
        with pytest.raises(MemoryError):
            device.allocate(2000)
        assert gpu.library["hipGetLastError"]() == 0
        device.hold(object())
        device.mark()
        assert "hipEventQuery" in gpu.calls and gpu.library["hipGetLastError"]() == 0
