"""Timing a bundle's `peer.py` under PyTorch and `torch.compile`, where those are installed."""

from __future__ import annotations

import functools
import importlib
import runpy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusile.backends.triton.runtime import stopwatch
from fusile.backends.triton.runtime.example import Buffer, Example
from fusile.backends.triton.runtime.plan_format import Bundle
from fusile.backends.triton.runtime.stopwatch import Stopwatch, Work

PEER = "peer.py"

_DEVICE = "cuda"  # ROCm's builds use this name too.
_NARROW_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}
"""PyTorch keeps in these types some values that NumPy widens."""


def compare(folder: Path, bundle: Bundle, example: Example, ordinal: int) -> Iterator[str]:
    """A line for each function of `peer.py`, eager and compiled. A peer that fails says nothing of the bundle."""
    if not (folder / PEER).exists():
        yield f"  PyTorch is not timed, since there is no {PEER}."
        return
    try:
        torch = importlib.import_module("torch")
        if not torch.cuda.is_available():
            raise ImportError("it finds no GPU")
        torch.cuda.set_device(ordinal)
        torch.set_float32_matmul_precision("high" if bundle.tf32 else "highest")
        functions, watch = load(folder, _DEVICE), _stopwatch(torch)
    except Exception as error:
        yield f"  PyTorch is not timed: {error}."
        return
    for function in functions:
        for name, wrap in {"torch": None, "torch.compile": torch.compile}.items():
            name += f" {function.__name__}" * (len(functions) > 1)
            try:
                wrapped = wrap(function, dynamic=False) if wrap else function
                differences, call = check(torch, wrapped, bundle, example, _DEVICE)
                yield f"  {name} is not timed: {differences[0]}." if differences else watch.row(name, call)
            except Exception as error:
                yield f"  {name} is not timed: {type(error).__name__}: {str(error).strip()[:200]}"


def load(folder: Path, device: str) -> Sequence[Callable[..., Any]]:
    functions: Sequence[Callable[..., Any]] = runpy.run_path(str(folder / PEER))["functions"](device)
    return functions


def check(
    torch: Any, function: Callable[..., Any], bundle: Bundle, example: Example, device: str
) -> tuple[list[str], Work]:
    """Where a function, which returns a tensor for each answer, differs from them. And a way to call it again."""
    dtypes = [array.dtype for array in bundle.plan.arguments]
    tensors = [_tensor(torch, *pair, dtype, device) for pair, dtype in zip(example.inputs(), dtypes)]
    call = functools.partial(function, *tensors)
    returned = call()
    returned = returned if isinstance(returned, tuple | list) else [returned]
    if len(returned) != len(bundle.answers):
        return [f"it returns {len(returned)} values, not {len(bundle.answers)}"], call
    returned = [torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor for tensor in returned]
    values = [(tensor.double() if tensor.is_floating_point() else tensor).cpu().numpy() for tensor in returned]
    return example.compare(values, max((_NARROW_TOLERANCES.get(dtype, 0) for dtype in dtypes), default=0)), call


def _tensor(torch: Any, buffer: Buffer, array: np.ndarray, dtype: str, device: str) -> Any:
    """With the strides that the kernels get, unless one is negative, which PyTorch lacks."""
    if buffer.origin or not array.size:
        array = np.array(array, order="C")
        buffer = Buffer.of(array) if array.size else Buffer(np.zeros(array.itemsize, np.uint8))
    elements = torch.from_numpy(buffer.memory).to(device).view(getattr(torch, dtype))
    return elements.as_strided(array.shape, [abs(stride) // array.itemsize for stride in array.strides])


def _stopwatch(torch: Any) -> Stopwatch:
    def time(work: Work) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    to, source = (torch.empty(stopwatch.STALL_BYTES, dtype=torch.uint8, device=_DEVICE) for _ in range(2))
    return Stopwatch(time, functools.partial(to.copy_, source))
