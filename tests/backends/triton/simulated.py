"""A strict stand-in for a GPU and its vendor's library.

    with simulated("rocm:gfx942") as gpu:
        y = fs.jit(f, target="rocm")(x)
        assert gpu.calls.count("hipModuleLaunchKernel") == 1

`gpu` is a `Machine`, with its `library`. A fault fails the call that finds it, and also fails the `with`
statement even if that error was caught. Device addresses mean nothing to the host: use `gpu.read` and `gpu.write`.
"""

import contextlib
import functools

import pytest

from fusile.backends.triton.runtime import device, driver, toolchain
from tests.backends.triton.simulated_images import stand_in
from tests.backends.triton.simulated_kernels import KernelLibrary
from tests.backends.triton.simulated_machine import Machine

VENDORS = ["cuda:sm_90", "rocm:gfx942"]


@contextlib.contextmanager
def simulated(architecture="cuda:sm_90", memory=1 << 28, devices=1, compiles=True, name="Simulated GPU"):
    """With `compiles=False`, Triton's compiler is skipped, and each binary is a description of what it would be."""
    gpu = Machine(architecture, memory, devices, name)
    gpu.library = library = KernelLibrary(gpu)
    real_build = toolchain.build if compiles else stand_in

    def find_library(vendor, real=driver.find_library):
        return library if vendor == gpu.vendor else real(vendor)

    @functools.wraps(real_build)
    def build(source, variant, architecture, store=None):
        binary = real_build(source, variant, architecture, store)
        library.builds.setdefault(binary.image, []).append((source, variant, binary.shared_bytes))
        return binary

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "find_library", find_library)
        patch.setattr(toolchain, "build", build)
        patch.setattr(device, "_drivers", {})
        patch.setattr(device, "_devices", {})
        try:
            yield gpu
            gpu.finish()
        finally:
            if gpu.faults:
                raise gpu.faults[0]
