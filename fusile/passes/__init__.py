"""Passes: each takes an MLIR module and returns a new one."""
