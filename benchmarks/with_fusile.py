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


def attention_gradient(q, k, v, g):
    return fs.vjp(with_numpy.causal_attention, q, k, v)[1](g)


def conv_gradient(x, w, g):
    return fs.vjp(lambda x, w: np.einsum("nchwij,ocij->nohw", with_numpy.windows(x, w), w), x, w)[1](g)


def transformer_loss(w, x, target):
    q, k, v = with_numpy.split_heads(with_numpy.layer_norm(x, w["gain1"], w["shift1"]) @ w["w_qkv"] + w["b_qkv"])
    x = x + with_numpy.causal_attention(q, k, v).swapaxes(1, 2).reshape(x.shape) @ w["w_out"] + w["b_out"]
    h = with_numpy.dense_gelu(with_numpy.layer_norm(x, w["gain2"], w["shift2"]), w["w_up"], w["b_up"])
    return np.mean((x + h @ w["w_down"] + w["b_down"] - target) ** 2)


def transformer_step(w, x, target, lr=0.1):
    loss, gradients = fs.value_and_grad(transformer_loss)(w, x, target)
    return loss, [w[name] - lr * gradients[name] for name in sorted(w)]


def lstm(xs, w_input, w_hidden, bias):
    def step(state, x):
        h, c = with_numpy.lstm_cell(*state, x, w_input, w_hidden, bias)
        return (h, c), h

    zeros = np.zeros((xs.shape[1], w_hidden.shape[1]), xs.dtype)
    return fs.scan(step, (zeros, zeros), xs)[1]


def experts(x, gate, up, down, alive):
    layer = fs.nn.MixtureOfExperts(1, 1, activation=with_numpy.gelu, key=fs.random.key(0))
    return fs.nn.replace(layer, gate=gate, up=up, down=down, alive=alive)(x)
