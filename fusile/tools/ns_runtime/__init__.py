"""NeuralScript's C interface: a network as `libmodel.so` and `ns_runtime.h`.

The `.ll` files are the same for every network, and only move pointers and files. `methods` compiles all arithmetic,
`memory` lays out a model, and `tables` describes both to the native code.
"""

from fusile.tools.ns_runtime.writing import write

__all__ = ["write"]
