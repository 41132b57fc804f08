"""Generative adversarial networks: a generator and a critic, each trained against the other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

import fusile as fs
from fusile import nn, optim
from fusile.models.widths import is_dense, require_width, width
from fusile.nn.calling import call
from fusile.nn.checks import real, whole
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import as_array
from fusile.nn.module import Array
from fusile.nn.options import positive
from fusile.nn.paths import is_float
from fusile.nn.training.descent import descend
from fusile.nn.training.programs import Programs, copied, placed
from fusile.optim import settings
from fusile.optim.base import State, require_state


class _Objective(NamedTuple):
    """What each side minimises, for one score."""

    real: Callable[[Array], Array]
    fake: Callable[[Array], Array]
    generator: Callable[[Array], Array]


_WASSERSTEIN = _Objective(np.negative, np.positive, np.negative)
_OBJECTIVES = {
    "standard": _Objective(lambda s: nn.softplus(-s), nn.softplus, lambda s: nn.softplus(-s)),
    "least_squares": _Objective(lambda s: (s - 1) ** 2 / 2, lambda s: s**2 / 2, lambda s: (s - 1) ** 2 / 2),
    "wasserstein": _WASSERSTEIN,
    "wgan_gp": _WASSERSTEIN,
    "hinge": _Objective(lambda s: nn.relu(1 - s), lambda s: nn.relu(1 + s), np.negative),
}


class GAN(nn.Module):
    """x = generator(z) for standard normal z of shape (batch, latent). The critic gives one score for each x.

    With r and f the scores of real and generated samples, the two minimise the means of:

        objective        critic                                generator       paper
        "standard"       softplus(-r) + softplus(f)            softplus(-f)    Generative Adversarial Nets
        "least_squares"  ((r - 1)² + f²) / 2                   (f - 1)² / 2    Least Squares GANs
        "wasserstein"    f - r, with weights within ±clip      -f              Wasserstein GAN
        "wgan_gp"        f - r + penalty * (|∇ score| - 1)²    -f              Improved Training of Wasserstein GANs
        "hinge"          relu(1 - r) + relu(1 + f)             -f              Geometric GAN

    The generator takes one step for every `critic_steps` of the critic: by default 5 for the two Wasserstein
    objectives, and otherwise 1. With `classes`, the input of each is `nn.conditioned` on the labels.
    """

    generator: Any
    critic: Any
    latent: int
    objective: str
    classes: int | None
    critic_steps: int
    penalty: float
    clip: float

    def __init__(
        self,
        generator: Any,
        critic: Any,
        latent: int,
        *,
        objective: str = "standard",
        classes: int | None = None,
        critic_steps: int | None = None,
        penalty: float = 10.0,
        clip: float = 0.01,
    ) -> None:
        for name, network in (("generator", generator), ("critic", critic)):
            if not callable(network) or not nn.arrays(network) or isinstance(network, type):
                raise bad_type(f"`{name}` must be a module with weights, but is {network!r}.")
        if not isinstance(objective, str) or objective not in _OBJECTIVES:
            raise bad_value(f"`objective` must be one of {', '.join(_OBJECTIVES)}, but is {objective!r}.")
        if critic_steps is None:
            critic_steps = 5 if _OBJECTIVES[objective] is _WASSERSTEIN else 1
        self.generator, self.critic, self.latent, self.objective = generator, critic, whole("latent", latent), objective
        self.classes = None if classes is None else whole("classes", classes)
        self.critic_steps = whole("critic_steps", critic_steps)
        self.penalty, self.clip = real("penalty", penalty), positive("clip", clip)
        require_width(f"A `latent` of {latent}", "generator", generator, "inputs", self.latent, self.classes)
        if is_dense(generator, "outputs") == is_dense(critic, "inputs"):
            made = width(generator, "outputs")
            require_width(f"A `generator` with {made} outputs", "critic", critic, "inputs", made, self.classes)

    def __call__(self, z: Array, labels: Array | None = None, key: Array | None = None) -> Array:
        return call(self.generator, nn.conditioned(z, labels, self.classes), key=key)

    def sample(self, count: int, labels: Any = None, *, key: Array) -> Array:
        """`count` new samples. `labels` has one for each."""
        return self(self._noise(whole("count", count, 0), key), labels)

    def score(self, x: Array, labels: Array | None = None) -> Array:
        """The critic's scores, of shape (batch,). They are higher for what it takes to be real."""
        return _one_each(self.critic(nn.conditioned(x, labels, self.classes)), x)

    def initial_state(self, optimizer: Any, critic_optimizer: Any = None) -> State:
        """What `train_step` starts from. It holds the optimizers too, and the critic's is by default the same."""
        critic_optimizer = optimizer if critic_optimizer is None else critic_optimizer
        settings.optimizer("optimizer", optimizer)
        settings.optimizer("critic_optimizer", critic_optimizer)
        return {
            "step": np.zeros((), np.int64),
            "optimizer": copied(optimizer),
            "critic_optimizer": copied(critic_optimizer),
            "generator": optimizer.init(self.generator),
            "critic": critic_optimizer.init(self.critic),
        }

    @fs.jit
    def train_step(
        self, state: State, x: Array, labels: Array | None = None, *, key: Array
    ) -> tuple[Self, State, dict[str, Array]]:
        """A step of the critic, and then of the generator if it is due: the new GAN, the new state, and both losses."""
        require_state(state, "step", "generator", "critic")
        objective, (noise_key, own_key, *keys) = _OBJECTIVES[self.objective], fs.random.split(key, 6)
        z = nn.conditioned(self._noise(x.shape[0], noise_key), labels, self.classes)

        def generated(generator: Any) -> tuple[Array, Any]:
            fake, generator = nn.apply(generator, z, key=own_key)
            if fake.shape != x.shape:
                raise bad_value(f"The generator makes the shape {fake.shape}, but the real samples have {x.shape}.")
            return fake, generator

        def judged(critic: Any, samples: Array, key: Array) -> tuple[Array, Any]:
            scores, critic = nn.apply(critic, nn.conditioned(samples, labels, self.classes), key=key)
            return _one_each(scores, samples), critic

        fake, generator = generated(self.generator)
        x = x.astype(fake.dtype, copy=False)

        def critic_loss(critic: Any) -> tuple[Array, Any]:
            of_real, critic = judged(critic, x, keys[0])
            of_fake, critic = judged(critic, fake, keys[1])
            loss = np.mean(objective.real(of_real) + objective.fake(of_fake))
            if self.objective == "wgan_gp":
                loss += self.penalty * _slope_error(lambda at: judged(critic, at, keys[2])[0], x, fake, keys[3])
            return loss, (_statistics(critic), np.mean(objective.generator(of_fake)))

        critic, of_critic, loss, (statistics, fooling) = descend(
            critic_loss, self.critic, state["critic_optimizer"], state["critic"]
        )
        critic = self._clipped(nn.replace(critic, statistics))

        def generator_loss(trained: Any) -> tuple[Array, None]:
            """The compiler merges this pass of the generator with the one above."""
            before = nn.replace(self.generator, nn.parameters(trained))
            return np.mean(objective.generator(judged(critic, generated(before)[0], keys[1])[0])), None

        def advanced(generator: Any, own: State) -> tuple[Any, State]:
            return descend(generator_loss, generator, state["optimizer"], own)[:2]

        step, carried = state["step"] + 1, (generator, state["generator"])
        if self.critic_steps == 1:
            generator, of_generator = advanced(*carried)
        else:
            generator, of_generator = fs.cond(step % self.critic_steps == 0, advanced, lambda *same: same, *carried)
        state = {**state, "step": np.asarray(step), "generator": of_generator, "critic": of_critic}
        return nn.replace(self, generator=generator, critic=critic), state, {"critic": loss, "generator": fooling}

    def averaged(self, state: State) -> Self:
        """A copy whose generator is the average over training that an `fs.optim.Averaged` optimizer keeps."""
        require_state(state, "generator")
        return nn.replace(self, generator=optim.averaged_model(self.generator, state["generator"]))

    def fit(
        self,
        data: Any,
        *,
        steps: int,
        optimizer: Any = None,
        critic_optimizer: Any = None,
        batch_size: int = 64,
        seed: int = 0,
        target: str = "cpu",
    ) -> tuple[Self, dict[str, np.ndarray]]:
        """A trained copy, and both losses at each step. `data` is `x` or `(x, labels)`, and batches are drawn from it.

        The default optimizer is DCGAN's Adam. If it is `Averaged`, so is the generator that is returned.
        """
        optimizer = optim.Adam(2e-4, betas=(0.5, 0.999)) if optimizer is None else optimizer
        arrays = placed(_samples(data), target)
        both = placed(copied((self, self.initial_state(optimizer, critic_optimizer))), target)
        advance = Programs(_advance, target, both, donate=("both",)).suiting(arrays)
        key, places, history = fs.random.key(seed), np.arange(whole("batch_size", batch_size)), []
        for step in range(whole("steps", steps, 0)):
            both, losses = advance(both, arrays, places, key)
            history.append(np.asarray(losses))
            if not np.isfinite(history[-1]).all():
                raise bad_value(f"A loss is not finite at step {step}.", "look for a NaN in the data, or lower `lr`.")
        gan, state = copied(both)
        critic, generator = np.reshape(history, (-1, 2)).T
        gan = gan.averaged(state) if isinstance(optimizer, optim.Averaged) else gan
        return gan, {"critic": critic, "generator": generator}

    def _noise(self, count: int, key: Array) -> Array:
        dtype = next((array.dtype for array in nn.arrays(self.generator).values() if is_float(array)), np.float32)
        return fs.random.normal(key, (count, self.latent), dtype)

    def _clipped(self, critic: Any) -> Any:
        weights = nn.parameters(critic) if self.objective == "wasserstein" else {}
        return nn.replace(critic, {path: np.clip(w, -self.clip, self.clip) for path, w in weights.items()})


def _advance(both: tuple[GAN, State], data: list[Array], places: Array, key: Array) -> tuple[Any, Array]:
    gan, state = both
    first, second = fs.random.split(fs.random.fold_in(key, state["step"]))
    rows = fs.random.randint(first, places.shape, 0, data[0].shape[0])
    gan, state, losses = gan.train_step(state, *(array[rows] for array in data), key=second)
    return (gan, state), np.stack([losses["critic"], losses["generator"]])


def _samples(data: Any) -> list[Array]:
    arrays = [as_array("data", part) for part in (data if isinstance(data, tuple) else [data])]
    lengths = {len(array) if array.ndim else 0 for array in arrays}
    if len(arrays) > 2 or len(lengths) != 1 or 0 in lengths:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise bad_value(f"`data` must be some samples, or those and a label for each, but has the shapes {shapes}.")
    return arrays


def _one_each(scores: Array, samples: Array) -> Array:
    """A critic may score each patch of an image."""
    if scores.shape[:1] != samples.shape[:1]:
        raise bad_value(f"The critic must score each of {samples.shape}, but gives the shape {scores.shape}.")
    return scores.mean(axis=tuple(range(1, scores.ndim)))


def _statistics(network: Any) -> dict[str, Array]:
    trained = nn.parameters(network)
    return {path: array for path, array in nn.arrays(network).items() if path not in trained}


def _slope_error(score: Callable[[Array], Array], x: Array, fake: Array, key: Array) -> Array:
    """The mean of (|∇ score| - 1)², at a random point between each real sample and a generated one."""
    share = fs.random.uniform(key, (x.shape[0], *[1] * (x.ndim - 1)), x.dtype)
    slope = fs.grad(lambda at: score(at).sum())(fake + share * (x - fake))
    norm = np.sqrt(np.sum(slope * slope, axis=tuple(range(1, x.ndim))) + 1e-12)  # A norm has no derivative at 0.
    return np.mean((norm - 1) ** 2)
