"""Whole architectures, their published weights, and text generation."""

from fusile.models.gpt2 import GPT2, GPT2Config
from fusile.models.llama import Llama
from fusile.models.llama_config import LlamaConfig
from fusile.models.loading import from_pretrained

__all__ = [
    "GPT2",
    "GPT2Config",
    "Llama",
    "LlamaConfig",
    "from_pretrained",
]


def __dir__() -> list[str]:
    return __all__
