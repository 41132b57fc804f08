"""A generator and a critic, and their step."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

import fusile as fs
from fusile import nn, optim
from fusile.models.gans.fitting import fitted
from fusile.models.gans.objectives import OBJECTIVES, slope_error
from fusile.models.widths import is_dense, require_width, width
from fusile.nn.calling import call
from fusile.nn.checks import real, whole
from fusile.nn.errors import bad_type, bad_value
from fusile.nn.floats import dtype_of
from fusile.nn.module import Array
from fusile.nn.options import choice, positive
from fusile.nn.training.descent import descend
from fusile.nn.training.programs import copied
from fusile.optim import settings
from fusile.optim.base import State, require_state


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
        usual = OBJECTIVES[choice("objective", objective, *OBJECTIVES)].critic_steps
        self.generator, self.critic, self.latent, self.objective = generator, critic, whole("latent", latent), objective
        self.classes = None if classes is None else whole("classes", classes)
        self.critic_steps = usual if critic_steps is None else whole("critic_steps", critic_steps)
        self.penalty, self.clip = real("penalty", penalty), positive("clip", clip)
        require_width(f"A `latent` of {latent}", "generator", generator, "inputs", self.latent, self.classes)
        if is_dense(generator, "outputs") == is_dense(critic, "inputs"):
            made = width(generator, "outputs")
            require_width(f"A `generator` with {made} outputs", "critic", critic, "inputs", made, self.classes)

    def __call__(self, z: Array, labels: Array | None = None, key: Array | None = None) -> Array:
        return call(self.generator, nn.conditioned(z, labels, self.classes), key=key)

    def sample(self, count: int, labels: Any = None, *, key: Array) -> Array:
        """`count` new samples. `labels` has one for each, or is one for all."""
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
        objective, (noise_key, own_key, *keys) = OBJECTIVES[self.objective], fs.random.split(key, 6)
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
                loss += self.penalty * slope_error(lambda at: judged(critic, at, keys[2])[0], x, fake, keys[3])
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
        gan, state, history = fitted(
            self, self.initial_state(optimizer, critic_optimizer), data, steps, batch_size, seed, target
        )
        return gan.averaged(state) if isinstance(optimizer, optim.Averaged) else gan, history

    def _noise(self, count: int, key: Array) -> Array:
        return fs.random.normal(key, (count, self.latent), dtype_of(self.generator))

    def _clipped(self, critic: Any) -> Any:
        weights = nn.parameters(critic) if self.objective == "wasserstein" else {}
        return nn.replace(critic, {path: np.clip(w, -self.clip, self.clip) for path, w in weights.items()})


def _one_each(scores: Array, samples: Array) -> Array:
    """A critic may score each patch of an image."""
    if scores.shape[:1] != samples.shape[:1]:
        raise bad_value(f"The critic must score each of {samples.shape}, but gives the shape {scores.shape}.")
    return scores.mean(axis=tuple(range(1, scores.ndim)))


def _statistics(network: Any) -> dict[str, Array]:
    trained = nn.parameters(network)
    return {path: array for path, array in nn.arrays(network).items() if path not in trained}
