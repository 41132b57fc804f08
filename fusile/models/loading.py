"""Loading a published model: its config chooses the architecture, which then takes its weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import fusile as fs
from fusile.models.bert import Bert, BertConfig
from fusile.models.bert_heads import HEADS
from fusile.models.configs import Config, refuse_foreign
from fusile.models.gguf.architectures import model_of
from fusile.models.gguf.files import joined
from fusile.models.gguf.locating import gguf_paths
from fusile.models.gpt2 import GPT2, GPT2Config
from fusile.models.language import bare
from fusile.models.llama import Llama
from fusile.models.llama_config import LlamaConfig
from fusile.models.mapping import tensors_of
from fusile.models.resnet import ResNet, ResNetConfig, ResNetForImageClassification
from fusile.models.sources import Source, read_json, source_of
from fusile.models.weights import Weights, is_large
from fusile.nn.errors import BadValue, bad_value
from fusile.nn.floats import float_dtype
from fusile.nn.tensor_files import Location


class Family(NamedTuple):
    config: type[Config]
    heads: Mapping[str, Any]
    """What builds each of the `architectures` from a config and weights. The first serves a file that names none."""


FAMILIES = {
    "gpt2": Family(GPT2Config, {"GPT2LMHeadModel": GPT2, "GPT2Model": bare(GPT2)}),
    "llama": Family(LlamaConfig, {"LlamaForCausalLM": Llama, "LLaMAForCausalLM": Llama, "LlamaModel": bare(Llama)}),
    "mistral": Family(LlamaConfig, {"MistralForCausalLM": Llama, "MistralModel": bare(Llama)}),
    "qwen2": Family(LlamaConfig, {"Qwen2ForCausalLM": Llama, "Qwen2Model": bare(Llama)}),
    "qwen3": Family(LlamaConfig, {"Qwen3ForCausalLM": Llama, "Qwen3Model": bare(Llama)}),
    "bert": Family(BertConfig, {"BertModel": Bert, **HEADS}),
    "resnet": Family(
        ResNetConfig, {"ResNetModel": ResNet, "ResNetForImageClassification": ResNetForImageClassification}
    ),
}
"""By `model_type`."""


def from_pretrained(
    name_or_folder: Location, *, revision: str | None = None, dtype: Any = None, gguf_file: Location | None = None
) -> Any:
    """The model in a folder, or of that name on the Hugging Face hub, at a branch, tag or commit `revision`.

    Its weights are read-only views of the mapped files, in the dtype that they are stored in unless `dtype` is given.
    A GGUF file is named by its path, or by `gguf_file` among the files of the folder or of the hub's model.
    """
    dtype = None if dtype is None else float_dtype(dtype)
    if paths := gguf_paths(name_or_folder, revision, gguf_file):
        model = model_of(joined(list(paths)), dtype)
    else:
        model = _from_safetensors(source_of(name_or_folder, revision), dtype)
    if is_large(model):
        fs.trim_memory()  # Half of what the compiler has mapped by now was needed only to import it.
    return model


def _from_safetensors(source: Source, dtype: Any) -> Any:
    path = source.require("config.json", fix="pass the folder that save_pretrained wrote, or gguf_file= for GGUF.")
    options = read_json(path)
    refuse_foreign(options, path)
    family, head = _architecture(options, path)
    config = family.config.from_dict(options, path)  # Before the weights, so that a refusal costs no download.
    config = _with_end_tokens(config, source)
    weights = Weights(tensors_of(source), source, dtype)
    model = family.heads[head](config, weights)
    weights.finish()
    return model


def _with_end_tokens(config: Any, source: Source) -> Any:
    """A model that was tuned to chat often names the token that ends its turn only in generation_config.json."""
    if not hasattr(config, "eos_token_id") or (path := source.find("generation_config.json")) is None:
        return config
    if (ids := read_json(path).get("eos_token_id")) is None:
        return config
    try:
        return dataclasses.replace(config, eos_token_id=ids)
    except BadValue as error:
        raise bad_value(f"{path}: {error}") from None


def _architecture(options: Mapping[str, Any], origin: object) -> tuple[Family, str]:
    kind = options.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        found = "has no `model_type`" if kind is None else f"has the `model_type` {kind!r}, which is not supported"
        raise bad_value(
            f"{origin} {found}. The architectures are {', '.join(FAMILIES)}.",
            "for another, export the model to ONNX and load that with fusile.onnx.load.",
        )
    family = FAMILIES[kind]
    heads = options.get("architectures") or list(family.heads)[:1]
    if not isinstance(heads, list) or not all(isinstance(head, str) for head in heads):
        raise bad_value(f"{origin}: `architectures` must be a list of names, but is {heads!r}.")
    if heads[0] not in family.heads:
        raise bad_value(f"{origin} is of a {heads[0]}, but of {kind} only {', '.join(family.heads)} are supported.")
    return family, heads[0]
