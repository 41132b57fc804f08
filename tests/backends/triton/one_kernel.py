"""A kernel of a few lines, with the library before it, to interpret on arrays or to compile."""

import dataclasses
import textwrap

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fusile.backends.triton.library import preamble
from fusile.backends.triton.runtime import toolchain
from fusile.backends.triton.runtime.architectures import architecture_named
from fusile.backends.triton.runtime.interpreter import Memory, run_kernel
from fusile.backends.triton.runtime.plan import Config, Kernel


class OneKernel:
    """Each keyword is a parameter: an array is a buffer, and an int is a size. Buffers named `in...` are only read."""

    def __init__(self, body, is_wide=False, **parameters):
        self.arrays = {name: value for name, value in parameters.items() if isinstance(value, np.ndarray)}
        self.sizes = {name: value for name, value in parameters.items() if name not in self.arrays}
        code = textwrap.indent(textwrap.dedent(body).strip(), "    ")
        code = f"@triton.jit\ndef kernel0({', '.join([*self.arrays, *self.sizes])}):\n{code}\n"
        self.source = preamble(code) + code
        dtypes = tuple(array.dtype.name for array in self.arrays.values())
        written = tuple(number for number, name in enumerate(self.arrays) if not name.startswith("in"))
        kernel = Kernel("kernel0", dtypes, written, tuple(self.sizes), 1, None, (Config((), 4, 1),))
        addresses = [array.ctypes.data for array in self.arrays.values()]
        self.variant = dataclasses.replace(kernel.variant(kernel.configs[0], addresses, self.sizes), is_wide=is_wide)

    def run(self, programs=1):
        buffers = [Memory(array.ctypes.data, *byte_bounds(array)) for array in self.arrays.values()]
        run_kernel(self.source, self.variant, programs, buffers, list(self.sizes.values()))

    def compile(self, target):
        return toolchain.build(self.source, self.variant, architecture_named(target)).texts

    def check_source(self, target):
        toolchain.check_source(self.source, self.variant, architecture_named(target))
