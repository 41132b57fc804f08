"""The workloads in plain NumPy. fusile compiles these same functions, but for those in `with_fusile`."""

import math

import numpy as np
from scipy.special import erf


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


def adam(p, g, m, v, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, step=10):
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    p = p - lr * (m / (1 - beta1**step)) / (np.sqrt(v / (1 - beta2**step)) + eps)
    return p, m, v


def normal_cdf(x):
    return 0.5 * (1 + erf(x / math.sqrt(2)))


def black_scholes(spot, strike, years, rate=0.02, volatility=0.3):
    spread = volatility * np.sqrt(years)
    d1 = (np.log(spot / strike) + (rate + 0.5 * volatility**2) * years) / spread
    discounted = strike * np.exp(-rate * years)
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
    return call, call - spot + discounted


def haversine(lat1, lon1, lat2, lon2):
    a = np.sin((lat2 - lat1) / 2) ** 2 + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    return 2 * 6371.0 * np.arcsin(np.sqrt(a))


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x, gain, bias):
    mean = x.mean(axis=-1, keepdims=True)
    return (x - mean) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5) * gain + bias


def rms_norm_residual(x, residual, gain):
    h = x + residual
    return h / np.sqrt(np.mean(h * h, axis=-1, keepdims=True) + 1e-6) * gain


def column_stats(x):
    return x.mean(axis=0), x.std(axis=0)


def stencil(u):
    return 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def nearest_centroid(points, centroids):
    return ((points[:, None, :] - centroids[None, :, :]) ** 2).sum(axis=-1).argmin(axis=1)


def full_sum(x):
    return x.sum()


def full_max(x):
    return x.max()


def transpose_add(a, b):
    return a.T + b


def embedding(table, tokens):
    return table[tokens]


def matmul(a, b):
    return a @ b


def matmul_at(a, b):
    return a.T @ b


def matmul_bt(a, b):
    return a @ b.T


def dense_gelu(x, weight, bias):
    return gelu(x @ weight + bias)


def mlp_step(weights, x, labels, lr=0.1):
    """Plain SGD on the cross-entropy of a ReLU network, with the gradients worked out by hand."""
    hidden = np.maximum(x @ weights["w1"] + weights["b1"], 0)
    error, rows = softmax(hidden @ weights["w2"] + weights["b2"]), np.arange(len(x))
    loss = -np.log(error[rows, labels]).mean()
    error[rows, labels] -= 1
    error /= len(x)
    back = (error @ weights["w2"].T) * (hidden > 0)
    gradients = {"w1": x.T @ back, "b1": back.sum(0), "w2": hidden.T @ error, "b2": error.sum(0)}
    return loss, [weights[name] - lr * gradients[name] for name in sorted(weights)]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm_cell(h, c, x, w_input, w_hidden, bias):
    i, f, g, o = np.split(x @ w_input.T + h @ w_hidden.T + bias, 4, axis=1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


def lstm(xs, w_input, w_hidden, bias):
    h = c = np.zeros((xs.shape[1], w_hidden.shape[1]), xs.dtype)
    states = []
    for x in xs:
        h, c = lstm_cell(h, c, x, w_input, w_hidden, bias)
        states.append(h)
    return np.stack(states)


def multiply_add(a, b):
    return a * b + a


def halve_all(tree):
    return {name: 0.5 * array for name, array in tree.items()}
