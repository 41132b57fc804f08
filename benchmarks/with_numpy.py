"""The workloads in plain NumPy. fusile compiles these same functions, but for those in `with_fusile`."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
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


def attention(q, k, v):
    return softmax(q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])) @ v


def causal_weights(q, k):
    positions = np.arange(q.shape[-2])
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    return softmax(np.where(positions[:, None] >= positions, scores, -np.inf))


def causal_attention(q, k, v):
    return causal_weights(q, k) @ v


def attention_gradient(q, k, v, g):
    """The pullback of causal attention, worked out by hand."""
    p, dp = causal_weights(q, k), g @ v.swapaxes(-1, -2)
    ds = p * (dp - (p * dp).sum(axis=-1, keepdims=True)) / math.sqrt(q.shape[-1])
    return ds @ k, ds.swapaxes(-1, -2) @ q, p.swapaxes(-1, -2) @ g


def windows(x, w, stride=1):
    margin = (w.shape[-1] // 2,) * 2
    padded = np.pad(x, ((0, 0), (0, 0), margin, margin))
    return sliding_window_view(padded, w.shape[-2:], axis=(2, 3))[:, :, ::stride, ::stride]


def conv_relu(x, w):
    return np.maximum(np.einsum("nchwij,ocij->nohw", windows(x, w), w, optimize=True), 0)


def conv_strided(x, w):
    return np.maximum(np.einsum("nchwij,ocij->nohw", windows(x, w, 2), w, optimize=True), 0)


def conv_depthwise(x, w):
    return np.maximum(np.einsum("nchwij,cij->nchw", windows(x, w), w), 0)


def conv_gradient(x, w, g):
    """The pullback of a convolution, worked out by hand."""
    dx = np.einsum("nohwij,ocij->nchw", windows(g, w), w[:, :, ::-1, ::-1], optimize=True)
    return dx, np.einsum("nchwij,nohw->ocij", windows(x, w), g, optimize=True)


def split_heads(x):
    """From queries, keys and values side by side, to three arrays of heads that are 64 wide."""
    return x.reshape(*x.shape[:2], 3, -1, 64).transpose(2, 0, 3, 1, 4)


def transformer_step(w, x, target, lr=0.1):
    """Plain SGD on the squared error of a pre-norm causal block, with the gradients worked out by hand."""
    gradients, shape = {}, x.shape

    def dense(h, name):
        def back(g):
            gradients[f"w{name}"], gradients[f"b{name}"] = h.T @ g, g.sum(0)
            return g @ w[f"w{name}"].T

        return h @ w[f"w{name}"] + w[f"b{name}"], back

    def norm(h, name):
        scale = 1 / np.sqrt(h.var(axis=1, keepdims=True) + 1e-5)
        unit = (h - h.mean(axis=1, keepdims=True)) * scale

        def back(g):
            gradients[f"gain{name}"], gradients[f"shift{name}"] = (g * unit).sum(0), g.sum(0)
            g = g * w[f"gain{name}"]
            return scale * (g - g.mean(axis=1, keepdims=True) - unit * (g * unit).mean(axis=1, keepdims=True))

        return unit * w[f"gain{name}"] + w[f"shift{name}"], back

    x = x.reshape(-1, shape[-1])
    h, first_norm = norm(x, 1)
    h, projection = dense(h, "_qkv")
    q, k, v = split_heads(h.reshape(*shape[:2], -1))
    h, output = dense(causal_attention(q, k, v).swapaxes(1, 2).reshape(x.shape), "_out")
    middle = x + h
    h, second_norm = norm(middle, 2)
    wide, up = dense(h, "_up")
    t = np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide))
    h, down = dense(0.5 * wide * (1 + t), "_down")
    error = middle + h - target.reshape(x.shape)

    g = 2 * error / error.size
    slope = 0.5 * (1 + t + wide * (1 - t * t) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * wide * wide))
    g = g + second_norm(up(down(g) * slope))
    heads = attention_gradient(q, k, v, output(g).reshape(*shape[:2], -1, 64).swapaxes(1, 2))
    first_norm(projection(np.stack(heads).transpose(1, 3, 0, 2, 4).reshape(len(x), -1)))
    return np.mean(error * error), [w[name] - lr * gradients[name] for name in sorted(w)]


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


def fft(x):
    return np.fft.fft(x)


def rfft(x):
    return np.fft.rfft(x)


def fft2(x):
    return np.fft.fft2(x)


def experts(x, gate, up, down, alive):
    shares, y = softmax(np.where(alive, x @ gate, -np.inf)), np.empty_like(x)
    best = shares.argmax(1)
    for expert in np.unique(best):
        rows = best == expert
        y[rows] = gelu(x[rows] @ up[expert]) @ down[expert]
    return y * shares.max(1, keepdims=True)
