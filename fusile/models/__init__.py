"""Whole architectures, their published weights, and text generation."""

from fusile.models.evaluation import perplexity
from fusile.models.gguf.files import GGUFFile, GGUFTensor, read_gguf
from fusile.models.gpt2 import GPT2, GPT2Config
from fusile.models.llama import Llama
from fusile.models.llama_config import LlamaConfig
from fusile.models.loading import from_pretrained

__all__ = [
    "GGUFFile",
    "GGUFTensor",
    "GPT2",
    "GPT2Config",
    "Llama",
    "LlamaConfig",
    "from_pretrained",
    "perplexity",
    "read_gguf",
]


def __dir__() -> list[str]:
    return __all__
