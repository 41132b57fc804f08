"""What a model must be, to be run or trained."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import numpy as np

from fusile.nn.calling import takes_key
from fusile.nn.dropouts import ChannelDropout, Dropout
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.mlp import MLP
from fusile.nn.multi_head import MultiHeadAttention
from fusile.nn.paths import is_layer, map_parts, parameters, replace, walk


def require_model(model: Any) -> None:
    if not callable(model) or isinstance(model, type):
        raise bad_type(f"The model is a {type(model).__name__}.", "pass a module, or a dataclass with a __call__.")


def require_measurable(model: Any, loss: Any) -> None:
    """With no `loss`, the model must have its own, and need not be callable."""
    if loss is None and inspect.isfunction(getattr(type(model), "loss", None)):
        return
    require_model(model)
    if loss is None:
        cause = f"No `loss` was given, and a {type(model).__name__} has no method of that name."
        if inspect.isfunction(getattr(type(model), "fit", None)):
            raise bad_type(cause, "train it with its own method: model.fit(data, ...).")
        raise bad_type(cause, "pass one such as loss=fs.nn.mse, or define loss(self, x, labels=None, *, key).")


def require_trainable(model: Any, loss: Any) -> None:
    require_measurable(model, loss)
    if not is_layer(model) and hasattr(model, "__wrapped__"):
        raise bad_type("The model is wrapped in a function, which hides its arrays.", "pass the module itself.")
    if not (trained := parameters(model)):
        raise bad_value("The model has nothing to train.", "give it arrays of floats, or unfreeze some.")
    require_untied(trained)
    if not takes_key(model.loss if loss is None else getattr(model, "training_pass", model)):
        for part in walk(model):
            if _drops(part.value):
                cause = f"The dropout at `{part.path}` stays off, since {type(model).__name__} takes no `key`."
                method = "loss" if loss is None else "__call__"
                warnings.warn(f"{cause}\nFix: add `key=None` to its {method}, and pass that on.", stacklevel=3)
                return


def require_untied(trained: dict[str, Any]) -> None:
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


def without_dropout(model: Any) -> Any:
    """A copy that drops nothing though it is given a key, as a model's own loss always is."""
    if _drops(model):
        model = replace(model, p=0.0) if isinstance(model, Dropout | ChannelDropout) else replace(model, dropout=0.0)
    return map_parts(lambda _, part: without_dropout(part) if is_layer(part) else part, model)


def _drops(layer: Any) -> bool:
    if isinstance(layer, Dropout | ChannelDropout):
        return layer.p > 0
    return isinstance(layer, MLP | MultiHeadAttention) and layer.dropout > 0
