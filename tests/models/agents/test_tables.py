"""Bandits and tabular agents."""

import operator

import gymnasium
import numpy as np
import pytest
import scipy.stats

import fusile as fs
from fusile import models
from fusile.models import Transitions
from fusile.models.agents.bandits import _gamma

KEY = fs.random.key(0)
MEANS = np.array([0.2, 0.5, 0.1, 0.3, 0.45, 0.9, 0.25, 0.4, 0.15, 0.35])
BANDITS = {
    "epsilon-greedy": models.EpsilonGreedy(10),
    "ucb1": models.UCB1(10),
    "gaussian": models.GaussianThompson(10),
    "bernoulli": models.BernoulliThompson(10),
    "gradient": models.GradientBandit(10),
}
TABLES = [models.QLearning, models.SARSA, models.ExpectedSARSA]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize("name", BANDITS)
def test_a_bandit_pulls_the_best_of_ten_arms(name):
    def pull(bandit, key):
        choosing, paying = fs.random.split(key)
        arm = bandit.act(key=choosing)
        return bandit.observe(arm, fs.random.bernoulli(paying, MEANS[arm])), arm

    bandit, arms = fs.scan(pull, BANDITS[name], fs.random.split(KEY, 10_000))
    assert np.mean(arms == 5) > 0.85 and bandit.act() == 5
    assert bandit.counts.tolist() == np.bincount(arms, minlength=10).tolist()


def observed(bandit, *pulls):
    for arm, reward in pulls:
        bandit = bandit.observe(arm, reward)
    return bandit


def shares(agent, observation=0):
    actions = agent.act(np.full(20_000, observation), KEY)
    return np.bincount(actions, minlength=agent.scores(observation).shape[-1]) / len(actions)


def test_epsilon_greedy_averages_and_explores():
    pulls = (1, 2.0), (1, 4.0), (2, 3.0)
    bandit = observed(models.EpsilonGreedy(4, 0.2), *pulls)
    assert bandit.values.tolist() == [0, 3, 3, 0]
    np.testing.assert_allclose(shares(bandit), [0.05, 0.45, 0.45, 0.05], atol=0.01)
    assert observed(models.EpsilonGreedy(3, step_size=0.5, initial=8), *pulls).values.tolist() == [8, 4.5, 5.5]
    settled = observed(models.EpsilonGreedy(4, fs.optim.linear_schedule(1.0, 2)), *pulls[:2])
    assert shares(settled).tolist() == [0, 1, 0, 0]


def test_ucb1_tries_each_arm_and_then_the_greatest_bound():
    bandit = observed(models.UCB1(3), *[(0, 1.0)] * 8, (1, 0.2))
    assert bandit.act(key=KEY) == 2
    # The bounds are 1 + 0.76, 0.2 + 2.15 and 0.1 + 2.15.
    assert bandit.observe(2, 0.1).act(key=KEY) == 1 and bandit.act() == 0


def test_thompson_pulls_an_arm_as_often_as_it_may_be_the_best():
    gaussian = observed(models.GaussianThompson(2, 2.0, prior_mean=1, prior_std=0.5), *[(0, 3.0)] * 4)
    np.testing.assert_allclose(gaussian.scores(), [1.4, 1])
    assert abs(shares(gaussian)[0] - scipy.stats.norm.cdf(0.4 / np.sqrt(1 / 5 + 1 / 4))) < 0.01
    # Beta(4, 2) beats a uniform draw as often as its mean says.
    assert abs(shares(observed(models.BernoulliThompson(2), (0, 1), (0, 1), (0, 0), (0, 1)))[0] - 4 / 6) < 0.01
    for alpha in (1, 2.5, 400):
        assert scipy.stats.kstest(_gamma(KEY, np.full(5000, alpha)), scipy.stats.gamma(alpha).cdf).pvalue > 0.01


def test_the_gradient_bandit_follows_its_rule():
    bandit = observed(models.GradientBandit(2, 0.5), (0, 1.0), (1, 3.0))
    assert bandit.preferences.tolist() == [-0.5, 0.5]
    np.testing.assert_allclose(shares(bandit), scipy.special.softmax([-0.5, 0.5]), atol=0.01)
    assert models.GradientBandit(2, 0.5, baseline=False).observe(0, 1.0).preferences.tolist() == [0.25, -0.25]


@pytest.mark.parametrize("kind, later", list(zip(TABLES, [8, 2, 0.75 * 8 + 0.25 * 5])))
def test_a_table_bootstraps_unless_the_episode_terminated(kind, later):
    agent = fs.nn.replace(kind(2, 2, step_size=0.5, gamma=0.5, epsilon=0.25), values=np.array([[0.0, 1], [2, 8]]))

    def learned(**flags):
        return agent.update(Transitions(0, 1, 3.0, 1, next_action=0, **flags)).values[0, 1]

    assert learned() == learned(truncated=True) == 1 + 0.5 * (3 + 0.5 * later - 1)
    assert learned(terminated=True) == learned(terminated=True, truncated=True) == 1 + 0.5 * (3 - 1)
    assert learned(valid=False) == 1 == agent.values[0, 1]


@pytest.mark.parametrize("agent", [models.ExpectedSARSA((3, 2), 2), *map(slow, BANDITS.values())])
def test_a_compiled_update_takes_the_transitions_in_turn(agent, target):
    rng = np.random.default_rng(0)
    states, actions, rewards = rng.integers(2, size=(7, 2)), rng.integers(2, size=6), rng.random(6)
    rows = Transitions(states[:-1], actions, rewards, states[1:], rewards > 0.7, valid=np.arange(6) != 2)
    expected = agent
    for row in (0, 1, 3, 4, 5):
        expected = expected.update(fs.tree.map(operator.itemgetter(row), rows))
    learned = fs.jit(type(agent).update, dynamic={"transitions": {0: "rows"}})(agent, rows)
    fs.tree.map(np.testing.assert_allclose, learned, expected)
    assert np.array_equal(fs.jit(learned)(states, KEY), expected(states, KEY))


def greedy_walk(agent):
    env, states = gymnasium.make("CliffWalking-v1"), []
    state, is_over = env.reset()[0], False
    while not is_over and len(states) < 100:
        state, _, is_over, _, _ = env.step(int(agent.act(state)))
        states.append(state)
    return states


def cliff_walker(kind, steps=20_000):
    agent = kind(48, 4, step_size=fs.optim.linear_schedule(0.5, steps, end=0.05), gamma=1.0)
    return models.train_agent(agent, gymnasium.make("CliffWalking-v1"), steps, key=KEY)


def test_q_learning_walks_the_cliff_in_13_steps():
    agent = models.QLearning(48, 4, step_size=1.0, gamma=1.0)
    agent, _ = models.train_agent(agent, gymnasium.make("CliffWalking-v1"), 4000, key=KEY)
    assert greedy_walk(agent) == [*range(24, 36), 47]


@pytest.mark.slow
def test_sarsa_walks_a_safer_way_and_falls_less():
    reckless = np.mean(cliff_walker(models.QLearning)[1].returns[-300:])
    for kind in (models.SARSA, models.ExpectedSARSA):
        agent, episodes = cliff_walker(kind)
        walk = greedy_walk(agent)
        assert walk[-1] == 47 and len(walk) in (15, 17) and not set(walk) & set(range(26, 34))
        assert np.mean(episodes.returns[-300:]) > reckless + 10


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: models.EpsilonGreedy(0), "`arms`"),
        (lambda: models.EpsilonGreedy(3, 1.5), "`epsilon`"),
        (lambda: models.GaussianThompson(3, 0), "`noise`"),
        (lambda: models.BernoulliThompson(3).observe(0, 2.0), "from 0 to 1"),
        (lambda: models.UCB1(3).observe(-1, 0.0), "arm -1 is out of range"),
        (lambda: models.UCB1(3).observe(0, np.nan), "reward is NaN"),
        (lambda: models.UCB1(3).observe([1, 2], 1.0), "one reward for each action"),
        (lambda: models.QLearning(4, 2).update(Transitions([0, 1], 1, 1.0, [1, 2])), "one state for each reward"),
        (lambda: models.QLearning(4, 2, gamma=1.1), "`gamma`"),
        (lambda: models.QLearning(4, 2).act(4), "state 4 is out of range"),
        (lambda: models.QLearning(4, 2).act(0.5), "must be an integer"),
        (lambda: models.QLearning((4, 3), 2).act([0, 1, 2]), "2 integers for a state"),
        (lambda: models.SARSA(4, 2).update(Transitions(0, 0, 0.0, 0)), "`next_action`"),
        (lambda: models.SARSA(4, 2).update((0, 0, 0.0, 0)), "`transitions` is a tuple"),
        (lambda: Transitions([0, 1], [0], [0.0, 0], [1, 1]), "`action` has the shape"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(fs.Error, match=message):
        make()
