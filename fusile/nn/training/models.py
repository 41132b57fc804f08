"""What a model must be, to be run or trained."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from fusile.nn.calling import takes_key
from fusile.nn.dropouts import ChannelDropout, Dropout
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.mlp import MLP
from fusile.nn.multi_head import MultiHeadAttention
from fusile.nn.paths import is_layer, parameters, walk


def require_model(model: Any) -> None:
    if not callable(model) or isinstance(model, type):
        raise bad_type(f"The model is a {type(model).__name__}.", "pass a module, or a dataclass with a __call__.")


def require_trainable(model: Any) -> None:
    require_model(model)
    if not is_layer(model) and hasattr(model, "__wrapped__"):
        raise bad_type("The model is wrapped in a function, which hides its arrays.", "pass the module itself.")
    if not (trained := parameters(model)):
        raise bad_value("The model has nothing to train.", "give it arrays of floats, or unfreeze some.")
    _require_untied(trained)
    if not takes_key(getattr(model, "training_pass", model)):
        for part in walk(model):
            if _drops(part.value):
                cause = f"The dropout at `{part.path}` stays off, since {type(model).__name__} takes no `key`."
                warnings.warn(f"{cause}\nFix: add `key=None` to its __call__, and pass that on.", stacklevel=3)
                return


def _require_untied(trained: dict[str, Any]) -> None:
    """A pytree has no shared leaves, so what looks tied would drift apart."""
    seen: dict[tuple[int, int], str] = {}
    for path, array in trained.items():
        if isinstance(array, np.ndarray) and array.size:
            if (first := seen.setdefault((array.ctypes.data, array.size), path)) != path:
                fix = (
                    "to tie them, hold the array once and use it twice in __call__. "
                    "To train them apart, pass fs.tree.map(np.copy, model)."
                )
                raise bad_value(f"`{first}` and `{path}` are one array, but would train as two.", fix)


def _drops(layer: Any) -> bool:
    if isinstance(layer, Dropout | ChannelDropout):
        return layer.p > 0
    return isinstance(layer, MLP | MultiHeadAttention) and layer.dropout > 0
