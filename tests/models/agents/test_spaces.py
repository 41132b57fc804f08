"""Observations and actions that have parts."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fusile as fs
from fusile import models, nn

KEY, FIRST, SECOND = fs.random.split(fs.random.key(0), 3)


class Sampled(gymnasium.Env):
    """Shows random observations for two steps. It keeps them, and the actions."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space, self.shown, self.actions = observation_space, action_space, [], []

    def _shown(self):
        self.shown.append(self.observation_space.sample())
        return self.shown[-1]

    def reset(self, seed=None, options=None):
        self.observation_space.seed(len(self.shown))
        return self._shown(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        return self._shown(), 0.0, len(self.actions) % 2 == 0, False, {}


class Fixed(models.Agent):
    action: np.ndarray
    width: int
    rollout: models.Transitions | None = None

    def scores(self, observations):
        return np.zeros((1, self.width))

    def act(self, observations, key=None):
        return self.action[None]

    def is_due(self, steps, episodes):
        return episodes > 0

    def update(self, transitions, key=None):
        return nn.replace(self, rollout=transitions)


def ran(agent, env, mode):
    with fs.eager():
        joined = env if mode is None else SyncVectorEnv([lambda: env], autoreset_mode=mode)
        return models.train_agent(agent, joined, 1, key=KEY)[0]


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize(
    "space, action, width, expected",
    [
        (spaces.MultiDiscrete([3, 4], start=[1, -1]), [2, 1], 7, [3, 0]),
        (spaces.MultiDiscrete([3, 4], start=[1, -1]), 9, 12, [3, 0]),
        (spaces.MultiDiscrete([[2], [5]]), 8, 10, [[1], [3]]),
        (spaces.MultiBinary(3), [1, 0, 1], 6, [1, 0, 1]),
        (spaces.Tuple([spaces.Discrete(2, start=5), spaces.MultiBinary(2)]), 6, 8, (6, [1, 0])),
        (spaces.Dict(b=spaces.Discrete(3), a=spaces.Discrete(2)), [2, 1], 5, {"b": 2, "a": 1}),
        (spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Box(-9, 9)), [0.5, 2, 3], 3, {"a": [0.5, 1], "b": [3]}),
    ],
)
def test_an_action_takes_the_form_of_its_space(space, action, width, expected, mode):
    ran(Fixed(np.array(action), width), env := Sampled(spaces.Discrete(2), space), mode)
    np.testing.assert_equal(env.actions, [expected] * 2)


def test_an_action_in_a_box_with_no_axes_is_an_array():
    ran(Fixed(np.array([3.0]), 1), env := Sampled(spaces.Discrete(2), spaces.Box(0, 1, ())), None)
    assert isinstance(env.actions[0], np.ndarray) and env.actions[0] == 1


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_an_observation_keeps_its_parts_and_counts_from_zero(mode):
    pair = spaces.Tuple([spaces.Discrete(50, start=3), spaces.Discrete(50)])
    mixed = spaces.Tuple([spaces.Box(0, 1, (2, 2)), spaces.MultiDiscrete([50, 50], start=[7, 0])])
    env = Sampled(spaces.Dict(pair=pair, mixed=mixed), spaces.Discrete(2))
    rollout = ran(Fixed(np.array(0), 2), env, mode).rollout
    for found, shown in (rollout.observation, env.shown[:2]), (rollout.next_observation, env.shown[1:3]):
        np.testing.assert_array_equal(found["pair"][:, 0] + [3, 0], [each["pair"] for each in shown])
        np.testing.assert_array_equal(found["mixed"][0][:, 0], [each["mixed"][0] for each in shown])
        np.testing.assert_array_equal(found["mixed"][1][:, 0] + [7, 0], [each["mixed"][1] for each in shown])


@pytest.mark.parametrize("batch", [(), (1,), (3,)])
def test_a_table_and_a_dense_network_take_a_dict_side_by_side(batch):
    numbers = np.random.default_rng(0).integers(3, size=(*batch, 3))
    observations = {"b": numbers[..., 1:], "a": numbers[..., 0]}
    table = nn.replace(models.QLearning((3, 3, 3), 2), values=np.arange(54.0).reshape(3, 3, 3, 2))
    for agent in table, models.DQN(nn.Linear(3, 2, key=KEY), {"a": (), "b": 2}, capacity=1):
        np.testing.assert_allclose(agent.scores(observations), agent.scores(numbers), 1e-6)
    with pytest.raises(fs.Error, match="takes 3 numbers for each observation"):
        table.scores({"a": numbers[..., :2]})


def test_a_step_with_choices_is_pytorchs():
    rng = np.random.default_rng(0)
    x, actions, rewards = rng.normal(size=(6, 3)).astype(np.float32), rng.integers([3, 2], size=(6, 2)), np.arange(6.0)
    options = {"choices": (3, 2), "entropy_weight": 0.3, "optimizer": fs.optim.SGD(1.0)}
    agent = models.REINFORCE(nn.Linear(3, 5, bias=False, key=KEY), **options)
    with fs.eager():
        learned = agent.update(models.Transitions(x, actions, rewards, x, terminated=True))
    weight = torch.tensor(agent.policy.weight, requires_grad=True)
    for logits, taken in zip((torch.tensor(x) @ weight.T).split([3, 2], -1), torch.tensor(actions).T):
        part = torch.distributions.Categorical(logits=logits)
        (torch.tensor(rewards) * part.log_prob(taken) + 0.3 * part.entropy()).mean().backward(retain_graph=True)
    np.testing.assert_allclose(learned.policy.weight, agent.policy.weight + weight.grad.numpy(), atol=1e-6)


class Echo(gymnasium.Env):
    """Pays 1 for each of two integers that the action repeats, in one step."""

    observation_space = spaces.Dict(count=spaces.Discrete(3), flag=spaces.MultiBinary(1))
    action_space = spaces.MultiDiscrete([3, 2])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.integers([3, 2])
        return self._shown(), {}

    def _shown(self):
        return {"count": self.goal[0], "flag": self.goal[1:].astype(np.int8)}

    def step(self, action):
        return self._shown(), float(np.sum(action == self.goal)), True, False, {}


class Apart(nn.Module):
    def __init__(self, key):
        first, second = fs.random.split(key)
        self.count, self.flag = nn.Embedding(3, 8, key=first), nn.Embedding(2, 8, key=second)

    def __call__(self, x):
        return self.count(x["count"]) + self.flag(x["flag"][:, 0])


def fast():
    return {"optimizer": fs.optim.Adam(2e-2)}


LEARNERS = {
    "table": lambda: models.QLearning((3, 2), 6, epsilon=0.5),
    "DQN": lambda: models.DQN(nn.MLP([2, 32, 6], key=FIRST), {"count": (), "flag": 1}, warmup=100),
    "REINFORCE": lambda: models.REINFORCE(nn.MLP([2, 32, 5], nn.tanh, key=FIRST), choices=(3, 2), episodes=4, **fast()),
    "PPO": lambda: models.PPO(
        nn.Linear(8, 5, key=FIRST), nn.Linear(8, 1, key=SECOND), torso=Apart(KEY), choices=(3, 2), rollout=64, **fast()
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_each_kind_of_agent_learns_several_choices_from_a_dict(name, tmp_path):
    agent, _ = models.train_agent(LEARNERS[name](), SyncVectorEnv([Echo] * 8), 6000, key=KEY)
    nn.save(agent, tmp_path / "agent")
    assert models.evaluate_agent(nn.load(LEARNERS[name](), tmp_path / "agent"), Echo(), 40, key=FIRST).min() == 2


@pytest.mark.parametrize(
    "agent, space, message",
    [
        (models.UCB1(5), spaces.MultiDiscrete([3, 2]), r"(?s)scores of shape \(1, 6\).*choices=\(3, 2\)"),
        (models.REINFORCE(nn.Linear(1, 5, key=KEY), choices=(2, 3)), spaces.MultiDiscrete([3, 2]), "needs `choices`"),
        (models.UCB1(2), spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1)]), "all Boxes, or all"),
        (models.UCB1(4), spaces.OneOf([spaces.Discrete(2), spaces.Discrete(2)]), "all Boxes, or all"),
    ],
)
def test_an_agent_must_fit_the_parts(agent, space, message):
    with pytest.raises(fs.Error, match=message):
        ran(agent, Sampled(spaces.Box(0, 1), space), None)
