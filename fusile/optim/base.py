"""What all optimizers share: finding the parameters, schedules, weight decay and precision."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import numpy as np

from fusile.nn.errors import BadValue, bad_type, bad_value
from fusile.nn.floats import widened
from fusile.nn.module import Array
from fusile.nn.paths import Model, arrays, parameters, replace
from fusile.optim import settings

Slots = dict[str, Array]
State = dict[str, Any]
Operands = tuple[Array, Array, Slots]
"""A parameter after its decay, its gradient and its slots."""


def gradients_for(trained: dict[str, Array], grads: Any) -> dict[str, Array]:
    """The gradient of each of these parameters, by path."""
    given, faults = arrays(grads), []
    for path, parameter in trained.items():
        if path not in given:
            faults.append(f"`{path}` has no gradient")
        elif np.shape(given[path]) != np.shape(parameter):
            faults.append(f"`{path}` has the shape {np.shape(parameter)}, but its gradient {np.shape(given[path])}")
    if faults:
        cause = "The gradients do not match the model:" + "".join(f"\n  {fault}" for fault in faults)
        raise bad_value(cause, "pass what fs.grad gives for this model, or fs.nn.freeze what is not to train.")
    return {path: given[path] for path in trained}


def wrong_state(cause: str) -> BadValue:
    return bad_value(cause, "make it with this optimizer's `init(model)`, and again after the parameters change.")


def require_state(state: Any, *names: str) -> None:
    if not isinstance(state, dict) or not all(name in state for name in names):
        raise wrong_state(f"This {type(state).__name__} is not the state of this optimizer.")


def _shapes(slots: Slots) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(slots[name]) for name in sorted(slots)}


class Optimizer(settings.Settings):
    """A rule for one parameter, applied to all that train in a model.

    A subclass annotates its settings, as a module does, and defines `rule`, and `slots` if it has a memory.
    `lr` is a number or a schedule. `decay_mask(path, array)` says whether `weight_decay` applies to a parameter.
    """

    lr: Array | settings.Schedule
    _: dataclasses.KW_ONLY
    weight_decay: float = 0.0
    decay_mask: settings.Mask | None = None

    decouples_decay: ClassVar[bool] = True
    """Before the rule runs, p *= 1 - lr * weight_decay if this is set, and g += weight_decay * p if not."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "lr", settings.rate("lr", self.lr))
        settings.number("weight_decay", self.weight_decay)
        settings.mask("decay_mask", self.decay_mask)

    def slots(self, p: Array) -> Slots:
        """The arrays that the rule keeps for the parameter `p`, by name, as they are before the first step."""
        return {}

    def rule(self, p: Array, g: Array, slots: Slots, lr: Array, step: Array) -> tuple[Array, Slots]:
        """The new parameter and slots. `p`, `g` and `lr` have one dtype, float32 or wider; `step` counts from 0."""
        cause = f"{type(self).__name__} has no rule."
        raise bad_type(cause, "define `rule(self, p, g, slots, lr, step)`, which returns the new `p` and `slots`.")

    def rules(self, operands: dict[str, Operands], lr: Array, step: Array) -> dict[str, tuple[Array, Slots]]:
        """`rule` for each `(p, g, slots)`, by path. To take parameters together, define this instead."""
        return {path: self.rule(p, g, slots, lr.astype(p.dtype), step) for path, (p, g, slots) in operands.items()}

    def init(self, model: Any) -> State:
        """The state before the first step."""
        slots = {path: self.slots(widened(parameter)[0]) for path, parameter in parameters(model).items()}
        if not all(isinstance(own, dict) for own in slots.values()):
            raise bad_type(f"{type(self).__name__}.slots must return a dict of arrays.")
        copies = {path: {name: np.array(slot) for name, slot in own.items()} for path, own in slots.items()}
        return {"step": np.zeros((), np.int64), "slots": copies}

    def update(self, model: Model, grads: Any, state: State) -> tuple[Model, State]:
        """The model and the state after one step. Neither argument changes."""
        require_state(state, "step", "slots")
        trained, step, slots = parameters(model), state["step"], dict(state["slots"])
        lr, given, changed = settings.rate_at(self.lr, step), gradients_for(trained, grads), {}
        trained = {path: np.asarray(parameter) for path, parameter in trained.items()}
        operands = {path: self._operands(path, p, given[path], slots.get(path), lr) for path, p in trained.items()}
        results = self.rules(operands, lr, step)
        if not isinstance(results, dict) or results.keys() != trained.keys():
            raise bad_type(f"{type(self).__name__}.rules must return a dict with the paths that it was given.")
        for path, parameter in trained.items():
            changed[path], slots[path] = self._checked(path, results[path], parameter, slots[path])
        return replace(model, changed), {**state, "step": np.asarray(step + 1), "slots": slots}

    def _operands(self, path: str, parameter: Array, gradient: Array, slots: Slots | None, lr: Array) -> Operands:
        if slots is None:
            raise wrong_state(f"The optimizer's state has nothing for `{path}`.")
        p = widened(parameter)[0]
        g, shapes = np.asarray(gradient, p.dtype), _shapes(self.slots(p))
        if _shapes(slots) != shapes:
            raise wrong_state(f"The optimizer's state has {_shapes(slots)} for `{path}`, but needs {shapes}.")
        if self.weight_decay != 0 and (self.decay_mask is None or self.decay_mask(path, parameter)):
            if self.decouples_decay:
                p = p * (1 - lr * self.weight_decay).astype(p.dtype)
            else:
                g = g + self.weight_decay * p
        return p, g, dict(slots)

    def _checked(self, path: str, result: Any, parameter: Array, slots: Slots) -> tuple[Array, Slots]:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise bad_type(f"{type(self).__name__}.rule must return the new parameter and a dict of its slots.")
        new, kept = result
        if (np.shape(new), _shapes(kept)) != (parameter.shape, _shapes(slots)):
            raise bad_value(
                f"{type(self).__name__}.rule gave the shape {np.shape(new)} and the slots {_shapes(kept)} for "
                f"`{path}`, which has {parameter.shape} and {_shapes(slots)}."
            )
        return np.asarray(new, parameter.dtype), {name: np.asarray(kept[name], slots[name].dtype) for name in slots}
