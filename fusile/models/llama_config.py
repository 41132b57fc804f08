"""The options of the Llama family, and how Mistral's and Qwen's files spell them."""

from __future__ import annotations

from typing import Any, Literal, Self

from fusile.models.activations import Activation
from fusile.models.configs import Config, Count, Depth, Probability, Size, TokenIds
from fusile.models.rope import RopeConfig
from fusile.nn.errors import bad_value

_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "bos_token_id": None,
    "eos_token_id": None,
}
_LEFT_OUT: dict[str, dict[str, Any]] = {
    "mistral": {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
}
"""What a file of each type means by leaving an option out, where that is not what a Llama's does."""

_ONLY_IN = {
    "attention_bias": ("llama", "qwen3"),
    "mlp_bias": ("llama",),
    "sliding_window": ("mistral", "qwen2", "qwen3"),
    "use_sliding_window": ("qwen2", "qwen3"),
}


class LlamaConfig(Config):
    """The options of a Llama, a Mistral, a Qwen2 or a Qwen3.

    Mistral has a `sliding_window` in every layer. Qwen has one if `use_sliding_window`, in the layers that
    `layer_types` marks, or else from `max_window_layers` on. Qwen2 adds biases to queries, keys and values, and Qwen3
    normalises each head's queries and keys.
    """

    # `pretraining_tp` only splits the products.
    _ignored = ("pretraining_tp", "is_llama_config", "is_decoder")
    _fixed = {"rope_interleaved": False, "use_mrope": False, "is_causal": True, "hidden_dropout": 0, "bias": False}

    model_type: Literal["llama", "mistral", "qwen2", "qwen3"] = "llama"
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Depth = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    hidden_act: Activation = "silu"
    rms_norm_eps: Probability = 1e-6
    rope_parameters: RopeConfig = RopeConfig()
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Count | None = None
    use_sliding_window: bool = False
    max_window_layers: Count = 28
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    tie_word_embeddings: bool = False
    attention_dropout: Probability = 0.0
    initializer_range: Probability = 0.02
    bos_token_id: int | None = 1
    eos_token_id: TokenIds = 2
    pad_token_id: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_key_value_heads is not None:
            self._require_multiple("num_attention_heads", "num_key_value_heads")
        if self.head_dim is None:
            self._require_multiple("hidden_size", "num_attention_heads")
        if self.head_width % 2:
            raise bad_value(f"Rotary positions need heads of an even width, but theirs is {self.head_width}.")
        for name, kinds in _ONLY_IN.items():
            is_implied = (name, self.model_type) == ("attention_bias", "qwen2")
            if getattr(self, name) and self.model_type not in kinds and not is_implied:
                cause = f"`{name}` is an option of {', '.join(kinds)}, but not of {self.model_type}."
                raise bad_value(cause, "correct the `model_type`, or remove the option to do as transformers does.")
        if self.layer_types is not None:
            if len(self.layer_types) != self.num_hidden_layers:
                raise bad_value(f"`layer_types` lists {len(self.layer_types)} of {self.num_hidden_layers} layers.")
            if "sliding_attention" in self.layer_types and self._window is None:
                raise bad_value("`layer_types` has a 'sliding_attention' layer, but no sliding window is in use.")
        if self._window == 0:
            raise bad_value("`sliding_window` must be at least 1, or null, but is 0.")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def window_of(self, layer: int) -> int | None:
        """How many positions a query of that layer sees, or None for all."""
        if self.layer_types is not None:
            return self._window if self.layer_types[layer] == "sliding_attention" else None
        return self._window if self.model_type == "mistral" or layer >= self.max_window_layers else None

    @property
    def _window(self) -> int | None:
        return self.sliding_window if self.model_type == "mistral" or self.use_sliding_window else None

    @classmethod
    def _from_options(cls, options: dict[str, Any]) -> Self:
        options = {**_LEFT_OUT.get(str(options.get("model_type")), {}), **options}
        if options.get("attention_dropout", 0) is None:
            del options["attention_dropout"]
        options["rope_parameters"] = _rope(options, options.get("max_position_embeddings", cls.max_position_embeddings))
        return super()._from_options(options)

    def _to_options(self) -> dict[str, Any]:
        """With the older spelling of the rotary options, since transformers 4 passes over the newer in silence."""
        options = super()._to_options() | {"num_key_value_heads": self.kv_heads, "head_dim": self.head_width}
        del options["rope_parameters"]
        rope = self.rope_parameters._to_options()
        scaling = {name: value for name, value in rope.items() if value != getattr(RopeConfig, name)}
        scaling.pop("rope_theta", None)
        options |= {"rope_theta": rope["rope_theta"], "rope_scaling": scaling or None}
        if self.layer_types is None:
            del options["layer_types"]
        if not self.use_sliding_window:
            del options["max_window_layers"]
        foreign = {name for name, kinds in _ONLY_IN.items() if self.model_type not in kinds}
        return {name: value for name, value in options.items() if name not in foreign}


def _rope(options: dict[str, Any], context: Any) -> RopeConfig:
    """Takes the rotary options out. Older files have `rope_scaling`, with the rest beside it and not inside."""
    old, new = options.pop("rope_scaling", None), options.pop("rope_parameters", None)
    for name, value in (("rope_scaling", old), ("rope_parameters", new)):
        if value is not None and not isinstance(value, dict):
            raise bad_value(f"`{name}` must be an object or null, but is {value!r}.")
    beside = {name: options.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in options}
    rope = beside | (old or new or {})
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if rope["rope_type"] in ("llama3", "yarn"):
        name = "original_max_position_embeddings"
        rope[name] = options.pop(name, rope.get(name, context))
    return RopeConfig._from_options(rope)
