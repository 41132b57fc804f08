"""Whole architectures, their published weights, and text generation."""

from fusile.models.bert import Bert, BertConfig
from fusile.models.bert_heads import (
    BertForMaskedLM,
    BertForQuestionAnswering,
    BertForSequenceClassification,
    BertForTokenClassification,
)
from fusile.models.dcgan import DCGAN
from fusile.models.evaluation import perplexity
from fusile.models.gans import GAN
from fusile.models.generation import generate, stream
from fusile.models.gguf.files import GGUFFile, GGUFTensor, read_gguf
from fusile.models.gpt2 import GPT2, GPT2Config
from fusile.models.llama import Llama
from fusile.models.llama_config import LlamaConfig
from fusile.models.loading import from_pretrained
from fusile.models.resnet import ResNet, ResNetConfig, ResNetForImageClassification
from fusile.models.saving import save_pretrained
from fusile.models.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "Bert",
    "BertConfig",
    "BertForMaskedLM",
    "BertForQuestionAnswering",
    "BertForSequenceClassification",
    "BertForTokenClassification",
    "DCGAN",
    "GAN",
    "GGUFFile",
    "GGUFTensor",
    "GPT2",
    "GPT2Config",
    "Llama",
    "LlamaConfig",
    "ResNet",
    "ResNetConfig",
    "ResNetForImageClassification",
    "Tokenizer",
    "from_pretrained",
    "generate",
    "load_tokenizer",
    "perplexity",
    "read_gguf",
    "save_pretrained",
    "stream",
]


def __dir__() -> list[str]:
    return __all__
