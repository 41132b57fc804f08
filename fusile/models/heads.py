"""Putting a new head on a trained encoder, to fine-tune it for another task."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile.models.architecture import Architecture, tensors_for
from fusile.models.labels import Labelled
from fusile.models.weights import FreshWeights
from fusile.nn.errors import bad_type
from fusile.nn.module import Array


def with_head(model: Any, kind: type, labels: int | Sequence[str] = 2, *, key: Array) -> Any:
    """A model of the class `kind`, with the trained layers of `model`, a BERT or a ResNet, and a random head.

    `labels` is the number of classes, or their names. A head that `model` has is left out, and no weight is copied.
    """
    if not isinstance(model, Architecture) or not isinstance(model.config, Labelled):
        raise bad_type(f"with_head takes a BERT or a ResNet, but was given a {type(model).__name__}.")
    if not (isinstance(kind, type) and issubclass(kind, Architecture) and kind._config_type is model._config_type):
        fix = "pass a class of the same architecture, such as fusile.models.BertForSequenceClassification for a BERT."
        raise bad_type(f"A {type(model).__name__} cannot become {getattr(kind, '__name__', repr(kind))}.", fix)
    config: Any
    if isinstance(labels, int | np.integer):
        config = dataclasses.replace(model.config, num_labels=labels, id2label=None)
    elif isinstance(labels, Sequence | np.ndarray) and not isinstance(labels, str):
        config = dataclasses.replace(model.config, num_labels=len(labels), id2label=tuple(map(str, labels)))
    else:
        raise bad_type(f"`labels` must be the number of classes or a list of their names, but is {labels!r}.")
    trunk = next((part for part in vars(model).values() if isinstance(part, Architecture)), model)
    tensors = tensors_for(trunk, type(trunk), "change the head first, and then quantise or adapt the model.")
    dtype = max(tensors.values(), key=np.size).dtype
    return kind(config, FreshWeights(key, config.initializer_range, dtype, tensors))
