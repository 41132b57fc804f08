"""Models that say themselves what to minimise, with a method `loss(x, labels=None, *, key)`."""

from __future__ import annotations

from typing import Any

from fusile.nn.calling import call
from fusile.nn.module import Array, Module


class OwnLoss(Module):
    """A model's `loss` as a layer, so that `apply` moves the running statistics of all that it calls."""

    _inline = "model"
    model: Any
    method: Any
    """Unbound, so that its `self` is whatever `apply` puts in the model's place."""

    def __call__(self, x: Any, labels: Any, key: Array | None = None) -> Array:
        return call(self.method, self.model, *((x,) if labels is None else (x, labels)), key=key)


def own_loss(model: Any) -> OwnLoss:
    return OwnLoss(model, type(model).loss)
