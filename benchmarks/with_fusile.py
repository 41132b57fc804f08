"""The workloads of `with_numpy`, with fusile's transforms where a user would have them."""

import numpy as np

import fusile as fs
from benchmarks import with_numpy


def __getattr__(name):
    return getattr(with_numpy, name)


def mlp_loss(weights, x, labels):
    logits = np.maximum(x @ weights["w1"] + weights["b1"], 0) @ weights["w2"] + weights["b2"]
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.mean(np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(x)), labels])


def mlp_step(weights, x, labels, lr=0.1):
    loss, gradients = fs.value_and_grad(mlp_loss)(weights, x, labels)
    return loss, [weights[name] - lr * gradients[name] for name in sorted(weights)]


def lstm(xs, w_input, w_hidden, bias):
    def step(state, x):
        h, c = with_numpy.lstm_cell(*state, x, w_input, w_hidden, bias)
        return (h, c), h

    zeros = np.zeros((xs.shape[1], w_hidden.shape[1]), xs.dtype)
    return fs.scan(step, (zeros, zeros), xs)[1]
