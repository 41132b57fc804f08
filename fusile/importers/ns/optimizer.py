"""The language's update: Muon for matrices whose smaller side is at least 8, and AdamW for the rest."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

import fusile as fs
from fusile import nn, optim
from fusile.nn.errors import bad_type
from fusile.nn.module import Array
from fusile.optim import settings
from fusile.optim.base import State, gradients_for, require_state

if TYPE_CHECKING:
    from fusile.importers.ns.model import Model

_Named = dict[str, Array]


class _Muon(optim.Muon):
    def _scale(self, rows: int, columns: int) -> Array:
        """The orthogonal direction is scaled by 8 * lr at a low rate, and by less than 0.05 at any.

        Hosts pass one rate for both rules, some in AdamW's range and some in Muon's. No fixed factor serves them all:
        below 5 a small network barely moves at 1e-3, and above 2 a transformer is unstable at 3e-2.
        """
        return 8 / (1 + 160 * np.asarray(self.lr, np.float32))


def _is_wide(path: str, p: Array) -> bool:
    return min(p.shape) >= 8


def _rule(lr: Array) -> optim.Muon:
    rest = optim.AdamW(lr, weight_decay=0.01)
    return _Muon(lr, weight_decay=0.01, select=_is_wide, rest=rest)


class Optimizer(settings.Settings):
    """Each live expert's matrices are updated alone, with a state that starts anew at its birth."""

    lr: Array | settings.Schedule

    def __post_init__(self) -> None:
        object.__setattr__(self, "lr", settings.rate("lr", self.lr))

    def init(self, model: Model) -> State:
        """The state before the first step."""
        matrices, stacks = _split(model)
        state = _rule(0).init(matrices)
        if stacks:
            own, capacity = _rule(0).init(_at(stacks, 0)), model.alive.shape[0]
            state["experts"] = fs.tree.map(lambda slot: np.zeros((capacity, *slot.shape), slot.dtype), own)
            state["was_alive"] = np.zeros(capacity, bool)
        return state

    def update(self, model: Model, grads: Any, state: State) -> tuple[Model, State]:
        """The model and the state after one step. Neither argument changes."""
        matrices, stacks = _split(model)
        require_state(state, "step", *(("experts", "was_alive") if stacks else ()))
        rule, grads = _rule(settings.rate_at(self.lr, state["step"])), gradients_for(matrices | stacks, grads)
        changed, state = rule.update(matrices, grads, state)
        for gate in model._expert_names()[:1]:
            if gate in changed:
                changed[gate] = np.where(model.alive, changed[gate], matrices[gate])
        if stacks:
            stacks, own = _update_live(rule, stacks, {name: grads[name] for name in stacks}, state, model.alive)
            state = {**state, "experts": own, "was_alive": model.alive.copy()}
        return nn.replace(model, changed | stacks), state


def _split(model: Model) -> tuple[_Named, _Named]:
    """The matrices that train, and the stacks that have one for each expert."""
    if not hasattr(model, "_expert_names"):
        cause = f"This optimizer updates a NeuralScript network, but was given a {type(model).__name__}."
        raise bad_type(cause, "pass what fs.ns.load gives, or use fs.optim.Muon.")
    trained = nn.parameters(model)
    stacks = {name: trained[name] for name in model._expert_names()[1:] if name in trained}
    return {name: p for name, p in trained.items() if name not in stacks}, stacks


def _at(stacks: Any, expert: Any) -> Any:
    return fs.tree.map(lambda stack: stack[expert], stacks)


def _update_live(rule: optim.Muon, stacks: _Named, grads: _Named, state: State, alive: Array) -> tuple[_Named, State]:
    """A loop with a turn for each live expert, so that a dead one costs nothing."""
    live_first, was_alive = np.argsort(~alive, kind="stable"), state["was_alive"]

    def turn(number: Any, carry: tuple[_Named, State]) -> tuple[_Named, State]:
        expert = live_first[number]
        matrices, own = _at(carry, expert)
        own = fs.tree.map(lambda slot: np.where(was_alive[expert], slot, 0), own)
        for stack, new in zip(fs.tree.leaves(carry), fs.tree.leaves(rule.update(matrices, _at(grads, expert), own))):
            stack[expert] = new
        return carry

    return fs.fori_loop(0, alive.sum(), turn, (stacks, state["experts"]))
