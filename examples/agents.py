"""Reinforcement learning: two tables walk along a cliff, and four networks balance a pole. It needs gymnasium."""

import gymnasium
import matplotlib.pyplot as plt
import numpy as np

import fusile as fs
from fusile import models, nn

key, first, second, trial, exam = fs.random.split(fs.random.key(0), 5)


def mlp(outputs, key):
    return nn.MLP([4, 64, 64, outputs], nn.tanh, key=key)


def draw(axes, agent, episodes, window):
    means = np.convolve(episodes.returns, np.ones(window) / window, "valid")
    axes.plot(np.array(episodes.steps[window - 1 :]) / 1000, means, label=type(agent).__name__, linewidth=1)


def pole_score(agent, episodes, key):
    return models.evaluate_agent(agent, gymnasium.make_vec("CartPole-v1", episodes), episodes, key=key).mean()


def has_learned(agent, episodes):
    return np.sum(episodes.returns[-20:]) > 20 * 150 and pole_score(agent, 8, trial) > 300


def main():
    figure, (cliff, pole) = plt.subplots(1, 2, figsize=(7, 3), layout="constrained")

    for kind in (models.QLearning, models.SARSA):
        agent = kind(48, 4, step_size=fs.optim.linear_schedule(0.5, 15_000, end=0.05), gamma=1.0)
        env = gymnasium.make("CliffWalking-v1")
        agent, episodes = models.train_agent(agent, env, 15_000, key=key)
        print(f"{kind.__name__}: its best walk returns {models.evaluate_agent(agent, env, 1, key=exam)[0]:.0f}")
        draw(cliff, agent, episodes, 100)

    for agent in (
        models.DQN(nn.MLP([4, 64, 64, 2], key=first), 4),
        models.REINFORCE(mlp(2, first)),
        models.A2C(mlp(2, first), mlp(1, second)),
        models.PPO(mlp(2, first), mlp(1, second), rollout=32, optimizer=fs.optim.Adam(1e-3)),
    ):
        envs = gymnasium.make_vec("CartPole-v1", 8)
        agent, episodes = models.train_agent(agent, envs, 150_000, key=key, callback=has_learned)
        score = pole_score(agent, 100, exam)
        print(f"{type(agent).__name__}: after {episodes.steps[-1]:,} steps, 100 new episodes average {score:.0f}")
        draw(pole, agent, episodes, 20)

    cliff.set(title="Cliff walking", ylabel="Return while exploring", ylim=(-100, 0))
    pole.set(title="CartPole")
    for axes in (cliff, pole):
        axes.set_xlabel("Thousands of steps")
        axes.legend(fontsize="small", loc="lower right")
    figure.savefig("agents.png", dpi=90)


if __name__ == "__main__":
    main()
