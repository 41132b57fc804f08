"""Reading config.json into a frozen dataclass, whose annotations say what each option may be."""

from __future__ import annotations

import dataclasses
import difflib
import numbers
import re
import reprlib
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, dataclass_transform

import numpy as np

from fusile.nn.errors import BadValue, bad_type, bad_value


class Between(NamedTuple):
    least: float
    most: float


Size = Annotated[int, Between(1, 2**31)]
Count = Annotated[int, Between(0, 2**31)]
Depth = Annotated[int, Between(1, 10_000)]
Probability = Annotated[float, Between(0, 1)]
Positive = Annotated[float, Between(1e-30, 1e30)]
TokenIds = int | tuple[int, ...] | None

_BOOKKEEPING = re.compile(
    r"""_.* | .*_token_ids? | unsloth_.* | transformers(_version|\.js_config)
    | architectures | model_type | name_or_path | (torch_)?dtype | tokenizer_class | prefix | finetuning_task
    | task_specific_params | id2label | label2id | num_labels | problem_type
    # Notes of the publisher and of its trainer, and the tokenizer's settings.
    | name | model_name | author | license | language | created_date | total_flos | xla_device
    | (bos|eos|pad|unk|sep|cls|mask)_token | do_lower_case | (tokenizer_)?(padding_side|model_max_length)
    | max_seq(uence)?_length
    # How transformers runs a model, and what it returns.
    | use_cache | return_dict | output_(attentions|hidden_states|past|scores) | torchscript | use_bfloat16
    | tf_legacy_loss | gradient_checkpointing | chunk_size_feed_forward | (attn|cache)_implementation
    | use_flash_(attn|attention)(_2)? | tie_encoder_decoder | cross_attention_hidden_size
    # Settings for generation, which older files keep here.
    | (max|min)_(length|new_tokens) | do_sample | early_stopping | num_(beams|beam_groups|return_sequences)
    | temperature | top_[kp] | typical_p | (diversity|repetition|length)_penalty | (encoder_)?no_repeat_ngram_size
    | bad_words_ids | (begin_)?suppress_tokens | remove_invalid_values | return_dict_in_generate
    | exponential_decay_length_penalty""",
    re.VERBOSE,
)
_REFUSED = {
    "auto_map": "has `auto_map`, which asks to run the model's own code. fusile never does.\n"
    "Fix: if that code computes what the plain architecture does, remove the option from a copy of the folder.",
    "quantization_config": "has `quantization_config`, and fusile does not read weights that transformers quantised.\n"
    "Fix: load the original model and call fs.nn.quantize on it, or load a GGUF file.",
}


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Config:
    """The options of an architecture, by their names in config.json. A subclass is a frozen dataclass."""

    _ignored: ClassVar[tuple[str, ...]] = ()
    """Options of this architecture that change no answer."""
    _fixed: ClassVar[Mapping[str, Any]] = {}
    """Options that are built for only one value."""
    _aliases: ClassVar[Mapping[str, str]] = {}
    """Other names of fields, which win where a file has both."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, kw_only=True)

    def __post_init__(self) -> None:
        for name, kind in _kinds(type(self)).items():
            object.__setattr__(self, name, _value_of(name, getattr(self, name), kind))

    @classmethod
    def from_dict(cls, options: Mapping[str, Any], origin: object = "The config") -> Self:
        """The config that these contents of a config.json mean. An option that may change the answer is never lost."""
        if not isinstance(options, Mapping):
            raise bad_type(f"A config is made from a dict, but this is a {type(options).__name__}.")
        refuse_foreign(options, origin)
        try:
            return cls._from_options(dict(options))
        except BadValue as error:
            raise bad_value(f"{origin}: {error}") from None

    @classmethod
    def _from_options(cls, options: dict[str, Any]) -> Self:
        """A subclass that has other spellings to read rewrites `options`, and then calls this."""
        options |= {name: options.pop(alias) for alias, name in cls._aliases.items() if alias in options}
        fields = _kinds(cls)
        known = {name: _value_of(name, value, fields[name]) for name, value in options.items() if name in fields}
        fixed = {"is_encoder_decoder": False, "add_cross_attention": False, "pruned_heads": {}, **cls._fixed}
        for name, value in options.items():
            if name in known or name in _REFUSED or name in cls._ignored or _BOOKKEEPING.fullmatch(name):
                continue
            if name in fixed:
                if value is not None and value != fixed[name]:
                    raise bad_value(f"`{name}` is {reprlib.repr(value)}, but only {fixed[name]!r} is supported.")
                continue
            close = difflib.get_close_matches(name, fields, 1, 0.8)
            fix = f"did you mean `{close[0]}`?" if close else "if it does not, remove it from a copy of config.json."
            raise bad_value(f"The option `{name}` is unknown, and may change the model's answers.", fix)
        return cls(**known)

    def _to_options(self) -> dict[str, Any]:
        """What `_from_options` makes this config of, and transformers reads too."""
        return {name: getattr(self, name) for name in _kinds(type(self))}

    def _require_multiple(self, name: str, of: str) -> None:
        if getattr(self, name) % getattr(self, of):
            raise bad_value(f"`{name}` must be a multiple of {of}={getattr(self, of)}, but is {getattr(self, name)}.")


def refuse_foreign(options: Mapping[str, Any], origin: object) -> None:
    for name, reason in _REFUSED.items():
        if options.get(name) not in (None, {}):
            raise bad_value(f"{origin} {reason}")


_MISFIT: Any = object()


def _kinds(config: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(config, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(config)}


def _value_of(name: str, value: Any, kind: Any) -> Any:
    if (checked := _checked(value, kind)) is _MISFIT:
        raise bad_value(f"`{name}` must be {_described(kind)}, but is {reprlib.repr(value)}.")
    return checked


def _checked(value: Any, kind: Any) -> Any:
    """`value` as the immutable Python type that `kind` names, or `_MISFIT`."""
    form, parts = typing.get_origin(kind), typing.get_args(kind)
    if form in (typing.Union, types.UnionType):
        return next((found for part in parts if (found := _checked(value, part)) is not _MISFIT), _MISFIT)
    if form is Annotated:
        is_number = isinstance(value, numbers.Real)
        return _checked(value, parts[0]) if is_number and parts[1].least <= value <= parts[1].most else _MISFIT
    if form is Literal:
        return value if isinstance(value, str) and value in parts else _MISFIT
    if form is tuple:
        items = tuple(_checked(item, parts[0]) for item in value) if isinstance(value, list | tuple) else (_MISFIT,)
        return _MISFIT if any(item is _MISFIT for item in items) else items
    if kind in (int, float):
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_number and abs(value) < 1e300):
            return _MISFIT
        return kind(value) if kind is float or value % 1 == 0 else _MISFIT
    if isinstance(value, Mapping) and issubclass(kind, Config):
        return kind._from_options(dict(value))
    if kind is bool and isinstance(value, np.bool_):
        return bool(value)
    return value if isinstance(value, kind) else _MISFIT


def _described(kind: Any) -> str:
    form, parts = typing.get_origin(kind), typing.get_args(kind)
    if form in (typing.Union, types.UnionType):
        return ", or ".join(map(_described, parts))
    if form is Annotated:
        return f"{_described(parts[0])} from {parts[1].least:,} to {parts[1].most:,}"
    if form is Literal:
        return "one of " + ", ".join(map(repr, parts))
    if form is tuple:
        return f"a list whose items are each {_described(parts[0])}"
    names = {int: "an integer", float: "a number", bool: "true or false", str: "a string", types.NoneType: "null"}
    return names.get(kind, "a dict of options")
