"""The loop that joins agents and environments."""

import re
import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fusile as fs
from fusile import models, nn

KEY = fs.random.key(0)


@pytest.fixture
def eager():
    with fs.eager():
        yield


class Corridor(gymnasium.Env):
    """Walks from state 5, whatever the action, and ends after `length` steps. It keeps the actions."""

    observation_space, action_space = spaces.Discrete(9, start=5), spaces.Discrete(3, start=-1)

    def __init__(self, length, terminates=True):
        self.length, self.terminates, self.actions = length, terminates, []

    def reset(self, seed=None, options=None):
        self.place = 0
        return 5, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.place += 1
        self.actions.append(action + 1)
        is_over = self.place == self.length
        return 5 + self.place, 1.0, is_over and self.terminates, is_over and not self.terminates, {}


class Recorder(models.Agent):
    looks_ahead = True
    rollouts: list

    def scores(self, observations):
        return np.zeros((len(observations), 3))

    def is_due(self, steps, episodes):
        return episodes >= 2

    def update(self, transitions, key=None):
        return Recorder([*self.rollouts, transitions])


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_an_agent_sees_where_each_episode_really_ended(mode, eager):
    first = Corridor(3, terminates=False)
    env = first if mode is None else SyncVectorEnv([lambda: first, lambda: Corridor(2)], autoreset_mode=mode)
    agent, episodes = models.train_agent(Recorder([]), env, 1, key=KEY)
    (rollout,) = agent.rollouts
    own = fs.tree.map(lambda x: x[rollout.valid[:, 0], 0], rollout)
    assert own.observation.tolist() == [0, 1, 2] * 2 and own.next_observation.tolist() == [1, 2, 3] * 2
    assert own.truncated.tolist() == [False, False, True] * 2 and not own.terminated.any()
    assert own.action.tolist() == first.actions
    assert np.array_equal(own.next_action[[0, 1, 3, 4]], own.action[[1, 2, 4, 5]])
    assert episodes.returns == episodes.lengths and episodes.lengths.count(3) == 2
    assert set(episodes.lengths) <= {2, 3} and episodes.steps[-1] == rollout.valid.sum()


@pytest.mark.parametrize("kind", [models.QLearning, models.SARSA, models.ExpectedSARSA])
@pytest.mark.parametrize("terminates, expected", [(True, 1), (False, 1 + 0.5 * 8)])
def test_a_time_limit_bootstraps_through_the_loop(kind, terminates, expected, eager):
    start = kind(9, 3, step_size=1.0, gamma=0.5, initial=8)
    agent, _ = models.train_agent(start, env := Corridor(1, terminates), 1, key=KEY)
    assert agent.values[0, env.actions[0]] == expected and np.all(start.values == 8)


@pytest.mark.slow
def test_a_key_decides_a_run_and_a_callback_stops_it():
    def run(key):
        kept = []

        def keep(agent, episodes):
            kept.append(agent)
            return len(kept) == 2

        agent, env = models.QLearning((32, 11, 2), 2), gymnasium.make_vec("Blackjack-v1", 2)
        agent, episodes = models.train_agent(agent, env, 1000, key=key, callback=keep, callback_every=50)
        assert [agent.steps // 2 for agent in (*kept, agent)] == [25, 50, 50]
        return episodes

    assert run(KEY) == run(KEY) != run(fs.random.key(1))


def test_evaluation_favours_no_short_episodes_and_cuts_off_endless_ones(eager):
    env = SyncVectorEnv([lambda: Corridor(1), lambda: Corridor(4), lambda: Corridor(-1)])
    assert models.evaluate_agent(models.UCB1(3), env, 5, key=KEY, max_steps=6).tolist() == [1, 4, 6, 1, 4]


@pytest.mark.parametrize(
    "agent, env, message",
    [
        (models.UCB1(2), "CartPole-v1", "gymnasium.make"),
        (nn.Linear(4, 2, key=KEY), Corridor(1), "`agent` is a Linear"),
        (models.Agent(), Corridor(1), "not a whole agent"),
        (models.UCB1(2), Corridor(1), r"needs scores of shape \(1, 3\)"),
        (models.REINFORCE(nn.Linear(3, 1, key=KEY)), gymnasium.make("Pendulum-v1"), "`log_std`"),
        (models.UCB1(3), gymnasium.wrappers.TransformObservation(Corridor(1), str, None), "holds a str"),
        (models.UCB1(2), gymnasium.wrappers.TransformAction(Corridor(1), sum, spaces.Text(2)), "all Boxes, or all"),
    ],
)
def test_an_agent_must_fit_its_environment(agent, env, message):
    with pytest.raises(fs.Error, match=message):
        models.train_agent(agent, env, 10, key=KEY)


@pytest.mark.slow
def test_the_example_trains_each_agent(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "agents.py"), run_name="__main__")
    scores = {
        name: float(x) for name, x in re.findall(r"^(\w+): .* (-?[\d.]+)$", capsys.readouterr().out, re.MULTILINE)
    }
    assert scores["QLearning"] == -13 and scores["SARSA"] in (-15, -17)
    assert min(scores[name] for name in ("DQN", "REINFORCE", "A2C", "PPO")) >= 195
    assert (tmp_path / "agents.png").stat().st_size > 0
