"""What is timed, and on which inputs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"
PUBLISHED_ONNX = {MINILM: "Xenova/all-MiniLM-L6-v2"}
"""Any other model is exported from PyTorch."""
NEW_TOKENS = 32


class Case(NamedTuple):
    model: str
    task: str
    """`decode`, or one pass: `prefill`, `encode` or `classify`."""
    shape: tuple[int, ...]
    quantization: str | None = None
    """Of fusile's weights. The peers stay in float32."""

    def inputs(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        if self.task == "classify":
            return [rng.standard_normal(self.shape, np.float32)]
        tokens = rng.integers(1000, 20000, self.shape)
        if self.task != "encode":
            return [tokens]
        # All but the first sentence are padded.
        lengths = np.linspace(self.shape[1], self.shape[1] * 3 // 4, self.shape[0])
        return [tokens, (np.arange(self.shape[1]) < lengths[:, None]).astype(np.int64), np.zeros_like(tokens)]


CASES = {
    "gpt2/decode": Case(GPT2, "decode", (1, 16)),
    "gpt2/decode/int8": Case(GPT2, "decode", (1, 16), "int8"),
    "gpt2/decode/q4_0": Case(GPT2, "decode", (1, 16), "q4_0"),
    "smollm2/decode": Case(SMOL, "decode", (1, 16)),
    "gpt2/prefill": Case(GPT2, "prefill", (1, 128)),
    "smollm2/prefill": Case(SMOL, "prefill", (1, 128)),
    "minilm": Case(MINILM, "encode", (1, 128)),
    "minilm/batch": Case(MINILM, "encode", (16, 64)),
    "resnet50": Case(RESNET, "classify", (1, 3, 224, 224)),
    "resnet50/batch": Case(RESNET, "classify", (8, 3, 224, 224)),
}
