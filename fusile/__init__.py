"""fusile compiles plain NumPy code to fused native kernels."""

import importlib
from typing import TYPE_CHECKING

from fusile import random, tree
from fusile.backends.resident import trim_memory
from fusile.backends.triton.arrays import DeviceArray
from fusile.errors import Error
from fusile.frontend.assertions import require
from fusile.frontend.devices import to_device
from fusile.frontend.error_function import erf
from fusile.frontend.grouped import grouped_matmul
from fusile.frontend.jit import eager, jit, runs_inline
from fusile.frontend.program import Program
from fusile.frontend.spec import Spec
from fusile.frontend.transforms.batching import vmap
from fusile.frontend.transforms.control import cond, fori_loop, scan, stop_gradient, while_loop
from fusile.frontend.transforms.custom import checkpoint, custom_jvp, custom_vjp
from fusile.frontend.transforms.derivatives import grad, hessian, jacfwd, jacrev, jvp, value_and_grad, vjp

__all__ = [
    "DeviceArray",
    "Error",
    "Program",
    "Spec",
    "benchmark",
    "check",
    "eager",
    "erf",
    "grouped_matmul",
    "jit",
    "load_export",
    "require",
    "runs_inline",
    "to_device",
    "trim_memory",
    "data",
    "models",
    "nn",
    "ns",
    "optim",
    "random",
    "tree",
    "cond",
    "fori_loop",
    "scan",
    "stop_gradient",
    "while_loop",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "value_and_grad",
    "vjp",
    "vmap",
    "checkpoint",
    "custom_jvp",
    "custom_vjp",
]

if TYPE_CHECKING:
    from fusile import data, models, nn, ns, optim
    from fusile import onnx as onnx
    from fusile.tools.benchmark import benchmark
    from fusile.tools.check import check
    from fusile.tools.exporting.loading import load_export
else:

    def __getattr__(name: str) -> object:
        """What stands on the compiler loads on first use, which keeps it out of `import fusile`."""
        if name in ("data", "models", "nn", "ns", "onnx", "optim"):
            return importlib.import_module(f"fusile.{name}")
        if name in ("benchmark", "check"):
            return getattr(importlib.import_module(f"fusile.tools.{name}"), name)
        if name == "load_export":
            return importlib.import_module("fusile.tools.exporting.loading").load_export
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "onnx"]  # A star import would hide the package of that name.
