"""DQN and the policy gradients."""

import dataclasses

import gymnasium
import numpy as np
import pytest
import torch

import fusile as fs
from fusile import models, nn
from fusile.models import Transitions

KEY, FIRST, SECOND = fs.random.split(fs.random.key(0), 3)
POLICY, VALUE = nn.Linear(3, 2, key=FIRST), nn.Linear(3, 1, key=SECOND)
SGD = fs.optim.SGD(0.5)
AT_ONCE = {"warmup": 0, "gradient_period": 1, "capacity": 1}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def rollout(is_continuous=False):
    rng = np.random.default_rng(0)
    before, after = rng.normal(size=(2, 7, 2, 3)).astype(np.float32)
    actions = rng.normal(size=(7, 2, 2)).astype(np.float32) if is_continuous else rng.integers(2, size=(7, 2))
    terminated, truncated, valid = np.zeros((7, 2), bool), np.zeros((7, 2), bool), np.ones((7, 2), bool)
    terminated[2, 0], truncated[4, 1], valid[3, 0], valid[5, 1] = True, True, False, False
    return Transitions(before, actions, rng.normal(size=(7, 2)), after, terminated, truncated, valid)


def advantages_by_sums(steps, values, later, gamma, decay):
    errors, result = steps.reward + gamma * later * ~steps.terminated - values, np.zeros(steps.reward.shape)
    for start, env in np.ndindex(result.shape):
        for t in range(start, len(result)):
            result[start, env] += (gamma * decay) ** (t - start) * errors[t, env]
            if steps.terminated[t, env] or steps.truncated[t, env]:
                break
    return result


def test_advantages_are_sums_of_errors_within_an_episode():
    steps, (values, later) = rollout(), np.random.default_rng(1).normal(size=(2, 7, 2))
    found = models.generalized_advantages(steps, values, later, gamma=0.9, gae_lambda=0.8)
    np.testing.assert_allclose(found, advantages_by_sums(steps, values, later, 0.9, 0.8))


def constant(value, outputs=1):
    layer = nn.Linear(1, outputs, key=KEY)
    return nn.replace(layer, weight=np.zeros_like(layer.weight), bias=np.full(outputs, value, np.float32))


@pytest.mark.parametrize(
    "make, path",
    [
        (lambda **o: models.DQN(constant(1, 2), 1, **AT_ONCE, batch_size=2, **o), "network.bias"),
        (lambda **o: models.DQN(constant(1, 2), 1, **AT_ONCE, double=True, **o), "network.bias"),
        (lambda **o: models.REINFORCE(constant(0, 2), constant(1), **o), "value.bias"),
        (lambda **o: nn.replace(models.REINFORCE(constant(0, 2), **o), mean_return=1.0), "mean_return"),
        (lambda **o: models.A2C(constant(0, 2), constant(1), **o), "value.bias"),
        (lambda **o: models.PPO(constant(0, 2), constant(1), epochs=1, minibatches=1, **o), "value.bias"),
    ],
)
def test_truncation_bootstraps_and_termination_does_not(make, path):
    """All values are 1, and a step of SGD at the rate 1 lands on the target."""
    agent, x = make(optimizer=fs.optim.SGD(1.0), gamma=0.5), np.zeros((1, 1), np.float32)
    for flag, expected in ("truncated", 0.25 + 0.5), ("terminated", 0.25):
        with fs.eager():
            learned = agent.update(Transitions(x, [0], [0.25], x, **{flag: True}), KEY)
        assert nn.arrays(learned)[path].flat[0] == expected


def in_torch(agent, steps, orders):
    """The agent's parameters after a step on each of `orders`, which list rows."""
    weights = {path: torch.tensor(array, requires_grad=True) for path, array in nn.parameters(agent).items()}
    x, after, actions = (
        torch.tensor(a).flatten(0, 1) for a in (steps.observation, steps.next_observation, steps.action)
    )

    def layer(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def judged(x):
        x = x if agent.torso is None else layer("torso", x)
        scores, values = layer("policy", x), layer("value", x)[:, 0]
        if agent.log_std is None:
            return torch.distributions.Categorical(logits=scores), values
        return torch.distributions.Independent(torch.distributions.Normal(scores, weights["log_std"].exp()), 1), values

    with torch.no_grad():
        (before, values), later = judged(x), judged(after)[1]
        old, pair = before.log_prob(actions), (v.numpy().reshape(7, 2) for v in (values, later))
        advantages = torch.tensor(advantages_by_sums(steps, *pair, agent.gamma, agent.gae_lambda)).flatten()
    for rows in orders:
        rows = rows[steps.valid.ravel()[rows]]
        (policy, predicted), a = judged(x[rows]), advantages[rows]
        a = (a - a.mean()) / (a.std() + 1e-8) if agent.normalize else a
        gain = a * policy.log_prob(actions[rows])
        if isinstance(agent, models.PPO):
            ratio = (policy.log_prob(actions[rows]) - old[rows]).exp()
            gain = torch.min(a * ratio, a * ratio.clamp(0.8, 1.2))
        (0.5 * (predicted - (advantages + values)[rows]) ** 2 - gain - 0.1 * policy.entropy()).mean().backward()
        for weight in weights.values():
            weight.data, weight.grad = weight.data - 0.5 * weight.grad, None
    return {path: weight.detach().numpy() for path, weight in weights.items()}


def require_pytorchs_update(kind, is_continuous, update):
    options = {"log_std": [0.0, 0.5], "torso": nn.Linear(3, 3, key=KEY)} if is_continuous else {}
    orders = [np.arange(14)]
    if kind is models.PPO:
        options |= {"epochs": 2, "minibatches": 3}
        orders = [fs.random.permutation(key, 14)[part::3] for key in fs.random.split(KEY) for part in range(3)]
    agent, steps = kind(POLICY, VALUE, optimizer=SGD, gamma=0.9, entropy_weight=0.1, **options), rollout(is_continuous)
    found, expected = nn.parameters(update(agent, steps, KEY)), in_torch(agent, steps, orders)
    for path, array in expected.items():
        np.testing.assert_allclose(found[path], array, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "kind, is_continuous",
    [
        (models.REINFORCE, False),
        slow(models.REINFORCE, True),
        slow(models.A2C, False),
        (models.A2C, True),
        (models.PPO, False),
        slow(models.PPO, True),
    ],
)
def test_an_update_is_pytorchs(kind, is_continuous):
    with fs.eager():
        require_pytorchs_update(kind, is_continuous, kind.update)


@pytest.mark.slow
@pytest.mark.parametrize("kind, is_continuous", [(models.A2C, True), (models.PPO, False)])
def test_an_update_is_one_program_for_any_length(kind, is_continuous, target):
    update = fs.jit(lambda agent, steps, key: agent.update(steps, key), dynamic={"steps": {0: "T"}})
    require_pytorchs_update(kind, is_continuous, update)


def test_dqn_keeps_the_latest_valid_transitions_and_renews_its_target():
    steps, first = rollout(), models.DQN(POLICY, 3, capacity=16, warmup=20, target_period=30, optimizer=SGD)
    with fs.eager():
        second = first.update(steps, KEY)
        third = second.update(steps, KEY)
        fourth = third.update(steps, KEY)
    kept = steps.reward[steps.valid].astype(np.float32).tolist()
    assert third.replay.columns["reward"][:16].tolist() == kept[4:] + kept[8:] + kept[:4]
    assert set(second.replay.sample(200, KEY).reward.tolist()) == set(kept) and first.replay.count == 0
    assert np.array_equal(second.network.bias, POLICY.bias) and np.array_equal(third.target.bias, POLICY.bias)
    assert np.array_equal(fourth.target.bias, fourth.network.bias) and np.all(third.network.bias != POLICY.bias)
    assert list(nn.parameters(fourth)) == ["network.weight", "network.bias"]


@pytest.mark.slow
def test_a_donated_replay_is_written_in_place():
    agent = models.DQN(POLICY, 3, capacity=999)
    program = fs.jit(lambda agent: agent.update(rollout(), KEY), donate="agent").compile(agent)
    assert program(agent).replay.columns["observation"] is agent.replay.columns["observation"]
    assert not [part for part in program.explain().split("\n\n") if part.startswith("copy") and "[1000" in part]


def test_double_dqn_values_the_networks_choice_by_the_target():
    x, layer = np.zeros((1, 1), np.float32), constant(0, 2)
    for double, expected in (False, 1 + 0.5 * 8), (True, 1 + 0.5 * 2):
        agent = models.DQN(nn.replace(layer, bias=np.float32([1, 0])), 1, gamma=0.5, double=double, capacity=1)
        agent = nn.replace(agent, {"target.bias": np.float32([2, 8])})
        assert agent.targets(Transitions(x, [0], [1.0], x)) == expected


@pytest.mark.slow
def test_dqn_updates_alike_on_each_target(target):
    agent = models.DQN(POLICY, 3, capacity=8, warmup=0, batch_size=4, gradient_period=5, target_period=5)
    with fs.eager():
        expected = agent.update(rollout(), KEY)
    found = fs.jit(lambda agent, steps: agent.update(steps, KEY), dynamic={"steps": {0: "T"}})(agent, rollout())
    fs.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-7), found, expected)


@pytest.mark.parametrize(
    "agent",
    [models.DQN(POLICY, 3, capacity=20, warmup=0), slow(models.REINFORCE(POLICY)), slow(models.A2C(POLICY, VALUE))],
)
def test_a_checkpoint_holds_all_that_an_agent_has_learned(agent, tmp_path):
    with fs.eager():
        learned = agent.update(rollout(), KEY)
    nn.save(learned, tmp_path / "agent.safetensors")
    fs.tree.map(np.testing.assert_array_equal, nn.load(agent, tmp_path / "agent.safetensors"), learned)


def mlp(outputs, key, inputs=4):
    return nn.MLP([inputs, 64, 64, outputs], nn.tanh, key=key)


CART_POLE = {
    "PPO": lambda first, second: models.PPO(mlp(2, first), mlp(1, second)),
    "A2C": lambda first, second: models.A2C(mlp(2, first), mlp(1, second)),
    "REINFORCE": lambda first, _: models.REINFORCE(mlp(2, first)),
    "DQN": lambda first, _: models.DQN(nn.MLP([4, 64, 64, 2], key=first), 4),
}


@pytest.mark.parametrize(
    "name, seed", [("PPO", 0), *(slow(name, seed) for name in CART_POLE for seed in range(name == "PPO", 3))]
)
def test_an_agent_balances_the_pole_with_its_defaults(name, seed):
    key, first, second = fs.random.split(fs.random.key(seed), 3)

    def score(agent, episodes, key):
        return models.evaluate_agent(agent, gymnasium.make_vec("CartPole-v1", episodes), episodes, key=key).mean()

    def is_done(agent, _):
        return score(agent, 8, first) > 300

    start, envs = CART_POLE[name](first, second), gymnasium.make_vec("CartPole-v1", 8)
    agent, _ = models.train_agent(start, envs, 150_000, key=key, callback=is_done, callback_every=2000)
    assert score(agent, 100, second) >= 195


def test_dqn_takes_a_step_for_every_few_transitions_however_they_arrive():
    """The target is 1 and each step adds a quarter to the value, since the error is beyond huber's bend."""
    x, network = np.zeros((12, 1), np.float32), constant(-8)
    steps = Transitions(x, np.zeros(12, int), np.ones(12), x, terminated=True)
    for count in (1, 3):
        agent = models.DQN(network, 1, optimizer=fs.optim.SGD(0.25), capacity=9, warmup=3, gradient_period=3)
        with fs.eager():
            for rows in np.split(np.arange(12), count):
                agent = agent.update(fs.tree.map(lambda x, rows=rows: x[rows], steps), KEY)
        assert agent.network.bias == -8 + 3 * 0.25


class Aim:
    """Pays for an action near the observation's negative, in one step."""

    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, seed=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.goal = self.rng.uniform(-1, 1, 2).astype(np.float32)
        return -self.goal, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return -self.goal, -np.sum((action - self.goal) ** 2), True, False, {}


@pytest.mark.slow
def test_ppo_learns_actions_in_a_box():
    networks = nn.Linear(2, 2, key=FIRST), nn.Linear(2, 1, key=SECOND)
    agent = models.PPO(*networks, log_std=np.zeros(2), rollout=256, optimizer=fs.optim.Adam(1e-2))
    # Much later, the deviation would fall below one step of this optimizer, and the policy would collapse.
    agent, _ = models.train_agent(agent, Aim(), 3000, key=KEY)
    assert models.evaluate_agent(agent, Aim(), 100, key=FIRST).mean() > -0.02 and agent.log_std.max() < -1


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: models.DQN(POLICY, 3, capacity=0), "`capacity`"),
        (lambda: models.DQN(nn.MLP, 3), "`network`"),
        (lambda: models.DQN(nn.freeze(POLICY), 3), "nothing to train"),
        (lambda: models.DQN(POLICY, 4), "`observation_shape` of 4 needs a `network` with 4 inputs"),
        (lambda: models.DQN(POLICY, (2, 3)).update(rollout(), KEY), "`observation_shape`"),
        (lambda: models.DQN(POLICY, 3, observation_dtype=np.uint8).update(rollout(), KEY), "`observation_dtype`"),
        (lambda: models.DQN(POLICY, 3).update(rollout()), "pass a key"),
        (lambda: models.DQN(VALUE, 3).update(rollout(), KEY), "action 1 is out of range"),
        (lambda: models.A2C(POLICY, None), "`value`"),
        (lambda: models.A2C(POLICY, VALUE, optimizer=0.1), "`optimizer`"),
        (lambda: models.A2C(POLICY, nn.Linear(3, 2, key=KEY)), "one number for each"),
        (lambda: models.A2C(POLICY, nn.relu).update(rollout()), "one number for each"),
        (lambda: models.A2C(POLICY, VALUE, log_std=[0.0]), "`log_std` of 1 needs a `policy`"),
        (lambda: models.A2C(nn.relu, VALUE, log_std=[0.0]).act(np.ones((1, 3))), "`log_std`"),
        (lambda: models.PPO(POLICY, nn.Linear(5, 1, key=KEY)), "needs a `value` with 3 inputs"),
        (lambda: models.PPO(POLICY, VALUE, torso=nn.Linear(3, 8, key=KEY)), "`torso` with 8 outputs needs a `policy`"),
        (lambda: models.PPO(POLICY, VALUE, choices=(2, 3)), r"`choices` of \(2, 3\) needs a `policy` with 5"),
        (lambda: models.PPO(POLICY, VALUE, choices=(2, 0)), "`choices` must be at least 1"),
        (lambda: models.PPO(POLICY, VALUE, choices=(2,), log_std=[0, 0]), "cannot go with a `log_std`"),
        (lambda: models.PPO(POLICY, VALUE, choices=(1, 1)).update(rollout(), KEY), r"actions of shape \(14, 2\)"),
        (lambda: models.DQN(POLICY, {"a": 3}, observation_dtype={"b": int}), "`observation_dtype` names"),
        (lambda: models.DQN(POLICY, 3, observation_dtype="real"), "`observation_dtype` is"),
        (lambda: models.PPO(POLICY, VALUE, gae_lambda=2), "`gae_lambda`"),
        (lambda: models.PPO(POLICY, VALUE, clip=0), "`clip`"),
        (lambda: models.PPO(POLICY, VALUE, minibatches=15).update(rollout(), KEY), "`minibatches`"),
        (
            lambda: models.A2C(POLICY, VALUE).update(dataclasses.replace(rollout(), reward=np.full((7, 2), 1e30))),
            "loss is NaN or infinite",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(fs.Error, match=message), fs.eager():
        make()
