"""How each library takes arrays and runs a function. Making a contender imports its library."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

Function = Callable[..., Any]


class NumPy:
    forms = "benchmarks.with_numpy"

    def spellings(self, name: str) -> list[Function]:
        found = getattr(importlib.import_module(self.forms), name)
        return found if isinstance(found, list) else [found]

    def array(self, array: np.ndarray) -> Any:
        return array

    def wrap(self, function: Function) -> Function:
        """A function with no history of calls, which returns only when its results are ready."""
        return function

    def forget(self) -> None:
        """Drop what was compiled for earlier workloads."""


class Torch(NumPy):
    forms = "benchmarks.with_torch"

    def __init__(self) -> None:
        self._torch = importlib.import_module("torch")
        self._torch.set_grad_enabled(False)

    def array(self, array: np.ndarray) -> Any:
        return self._torch.tensor(array)


class TorchCompile(Torch):
    def wrap(self, function: Function) -> Function:
        return self._torch.compile(function, dynamic=False, fullgraph=True)

    def forget(self) -> None:
        self._torch.compiler.reset()


class Jax(NumPy):
    forms = "benchmarks.with_jax"

    def __init__(self) -> None:
        self._jax = importlib.import_module("jax")
        self._jax.config.update("jax_platforms", "cpu")
        self._jax.config.update("jax_enable_x64", True)
        self._jax.config.update("jax_enable_compilation_cache", False)

    def array(self, array: np.ndarray) -> Any:
        return self._jax.device_put(array, may_alias=False).block_until_ready()

    def wrap(self, function: Function) -> Function:
        jitted, leaves = self._jax.jit(function), self._jax.tree_util.tree_leaves

        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            result = jitted(*arguments)
            # One executable makes all the results, so it is enough to wait for one.
            (leaves(result)[0] if type(result) in (tuple, dict) else result).block_until_ready()
            return result

        return run


class Fusile(NumPy):
    forms = "benchmarks.with_fusile"

    def __init__(self) -> None:
        self._jit = importlib.import_module("fusile").jit

    def wrap(self, function: Function) -> Function:
        return self._jit(function)


CONTENDERS = {"numpy": NumPy, "torch": Torch, "torch.compile": TorchCompile, "jax.jit": Jax, "fusile": Fusile}
