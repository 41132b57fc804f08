"""What every published architecture shares: it is built from a config and tensors by name, and gives those back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

import fusile as fs
from fusile import nn
from fusile.models.configs import Config
from fusile.models.weights import FreshWeights, Weights
from fusile.nn.errors import BadValue, bad_type, bad_value
from fusile.nn.floats import float_dtype
from fusile.nn.module import Array
from fusile.nn.paths import walk


class Architecture(nn.Module):
    """`Model(config, key=key)` has random weights. A subclass takes its layers from the weights in `_build`."""

    _config_type: ClassVar[type[Config]]
    config: Any

    def __init_subclass__(cls, init: bool = False) -> None:
        """A subclass passes `init=False`, which tells type checkers that it inherits this `__init__`."""
        super().__init_subclass__()

    def __init__(
        self, config: Any, weights: Weights | None = None, *, dtype: Any = np.float32, key: Array | None = None
    ) -> None:
        if not isinstance(config, self._config_type):
            name = self._config_type.__name__
            cause = f"This model is built from a {name}, but was given a {type(config).__name__}."
            raise bad_type(cause, f"make one with {name}(...), or with {name}.from_dict.")
        self.config = config
        if weights is None and key is not None:
            weights = FreshWeights(key, self.config.initializer_range, float_dtype(dtype))
        elif not isinstance(weights, Weights) or key is not None:
            fix = (
                "pass key=fs.random.key(0) for random weights, or call fusile.models.from_pretrained for trained ones."
            )
            raise bad_type("A fresh model takes a config, and a key by keyword.", fix)
        self._build(weights)

    def _build(self, weights: Weights) -> None:
        raise NotImplementedError

    def _stored(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Its arrays by path, as its files hold them."""
        return arrays


def tensors_for(model: Architecture, build: Callable[..., Any], fix: str) -> dict[str, np.ndarray]:
    """The tensors from which `build` makes `model` again, with its config. It is an error if there are none."""
    tensors = {path: np.asarray(array) for path, array in nn.arrays(model).items()}
    for path, part, _ in walk(model):
        if isinstance(part, nn.QuantizedMatrix):
            raise bad_value(f"`{path}` is quantised, but a published model's weights are floats.", fix)
        if isinstance(part, nn.BatchNorm):  # PyTorch reports a missing counter as an untrained weight.
            tensors[f"{path}.num_batches_tracked"] = np.zeros((), np.int64)
    tensors = model._stored(tensors)

    cause = "The model has layers or options that its config does not describe, so it would be built again as another."
    weights = Weights(tensors, "the model")
    try:
        again = build(model.config, weights)  # It copies nothing.
        weights.finish()
    except BadValue as error:
        raise bad_value(f"{cause} ({str(error).splitlines()[0]})", fix) from None
    for name, trunk in vars(model).items():
        if isinstance(trunk, Architecture):  # One that came from another model may name that one's classes.
            again = nn.replace(again, **{name: nn.replace(getattr(again, name), config=trunk.config)})
    if fs.tree.structure(again) != fs.tree.structure(nn.unfreeze(model)):
        raise bad_value(cause, fix)
    return tensors
