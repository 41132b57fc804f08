"""What the agents that train networks share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import fusile as fs
from fusile.nn.errors import bad_value
from fusile.nn.module import Array
from fusile.nn.paths import parameters
from fusile.nn.training.descent import descend
from fusile.nn.training.models import require_untied
from fusile.optim import settings

_DIVERGED = (
    "The agent's loss is NaN or infinite.\n"
    "Fix: check the observations, scale them and the rewards down, or lower the learning rate."
)


def first_state(optimizer: Any, networks: Any) -> Any:
    settings.optimizer("optimizer", optimizer)
    if not (trained := parameters(networks)):
        raise bad_value(
            "The agent's networks have nothing to train.", "pass modules themselves, with some arrays unfrozen."
        )
    require_untied(trained)
    return optimizer.init(networks)


def improved(loss: Callable[[Any], Array], networks: Any, optimizer: Any, state: Any) -> tuple[Any, Any]:
    """The networks and the optimizer's state after a step down `loss(networks)`."""
    networks, state, value, _ = descend(lambda networks: (loss(networks), None), networks, optimizer, state)
    fs.require(np.isfinite(value), _DIVERGED)  # An agent of NaNs would go on choosing action 0.
    return networks, state
