"""How each library loads a case. What a loader returns runs it once, and gives the answer and the seconds."""

from __future__ import annotations

import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.published.cases import NEW_TOKENS, PUBLISHED_ONNX, Case

Runner = Callable[[], tuple[Any, float]]


def _one_pass(function: Callable[..., Any], inputs: list[Any]) -> Runner:
    def run() -> tuple[Any, float]:
        before = time.perf_counter()
        return function(*inputs), time.perf_counter() - before

    return run


def _decoding(tokens: Callable[[], Iterator[int]]) -> Runner:
    """The seconds are those of one token, after the first."""

    def run() -> tuple[Any, float]:
        found, moments = zip(*((token, time.perf_counter()) for token in tokens()))
        return found, statistics.mean(np.diff(moments))

    return run


def with_fusile(case: Case, folder: Path) -> Runner:
    import fusile as fs

    model = fs.models.from_pretrained(case.model)
    if case.quantization:
        model = fs.nn.quantize(model, case.quantization)
    if case.task == "decode":
        return _decoding(
            lambda: fs.models.stream(model, case.inputs()[0][0], max_new_tokens=NEW_TOKENS, stop_tokens=())
        )
    return _one_pass(fs.jit(model), case.inputs())


def with_torch(case: Case, folder: Path) -> Runner:
    import torch

    model, inputs = _transformers_model(case), list(map(torch.from_numpy, case.inputs()))

    @torch.inference_mode()
    def tokens() -> Iterator[int]:
        """A bare loop, which is faster than `generate`."""
        latest, cache = inputs[0], None
        for _ in range(NEW_TOKENS):
            output = model(latest, cache=cache, use_cache=True, logits_to_keep=1)
            latest, cache = output.logits[:, -1:].argmax(-1), output.cache
            yield latest.item()

    if case.task == "decode":
        return _decoding(tokens)
    return _one_pass(torch.inference_mode()(_first_output(case, model)), inputs)


def with_onnxruntime(case: Case, folder: Path) -> Runner:
    import onnxruntime

    session = onnxruntime.InferenceSession(_onnx_file(case, folder), providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return _one_pass(lambda *inputs: session.run(None, dict(zip(names, inputs)))[0], case.inputs())


def with_fusile_onnx(case: Case, folder: Path) -> Runner:
    import fusile as fs

    graph = fs.onnx.load(_onnx_file(case, folder))
    return _one_pass(lambda *inputs: graph(*inputs)[0], case.inputs())


def export_onnx(case: Case, folder: Path) -> None:
    """Write the file that the two above read, unless one is published."""
    import torch

    if case.model not in PUBLISHED_ONNX:
        module, inputs = _first_output(case, _transformers_model(case)), tuple(map(torch.from_numpy, case.inputs()))
        logging.disable(logging.WARNING)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(module, inputs, _onnx_file(case, folder), verbose=False)


def _onnx_file(case: Case, folder: Path) -> str:
    from huggingface_hub import hf_hub_download

    name = PUBLISHED_ONNX.get(case.model)
    return hf_hub_download(name, "onnx/model.onnx") if name else str(folder / "model.onnx")


def _transformers_model(case: Case) -> Any:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kinds = {"encode": "AutoModel", "classify": "AutoModelForImageClassification"}
    kind = getattr(transformers, kinds.get(case.task, "AutoModelForCausalLM"))
    return kind.from_pretrained(case.model, dtype=torch.float32).eval()


def _first_output(case: Case, model: Any) -> Any:
    import torch

    options = {"use_cache": False} if case.task == "prefill" else {}

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            return self.model(*inputs, **options)[0]

    return FirstOutput().eval()


LOADERS = {
    "torch": with_torch,
    "onnxruntime": with_onnxruntime,
    "fusile": with_fusile,
    "fusile.onnx": with_fusile_onnx,
}
"""The first gives the answer that the others must match."""
