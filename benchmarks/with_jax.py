"""The workloads in `jax.numpy`, under the names that they have in `with_numpy`."""

import jax
import jax.numpy as jnp
from jax.scipy.special import erf

# These use only operators and methods, so they are JAX code as they stand.
from benchmarks.with_numpy import (  # noqa: F401
    column_stats,
    embedding,
    full_max,
    full_sum,
    halve_all,
    matmul,
    matmul_at,
    matmul_bt,
    multiply_add,
    nearest_centroid,
    split_heads,
    stencil,
    transpose_add,
)


def gelu(x):
    return jax.nn.gelu(x, approximate=True)


def swiglu(gate, up):
    return jax.nn.silu(gate) * up


def adam(p, g, m, v, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, step=10):
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    p = p - lr * (m / (1 - beta1**step)) / (jnp.sqrt(v / (1 - beta2**step)) + eps)
    return p, m, v


def normal_cdf(x):
    return 0.5 * (1 + erf(x / 2**0.5))


def black_scholes(spot, strike, years, rate=0.02, volatility=0.3):
    spread = volatility * jnp.sqrt(years)
    d1 = (jnp.log(spot / strike) + (rate + 0.5 * volatility**2) * years) / spread
    discounted = strike * jnp.exp(-rate * years)
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
    return call, call - spot + discounted


def haversine(lat1, lon1, lat2, lon2):
    a = jnp.sin((lat2 - lat1) / 2) ** 2 + jnp.cos(lat1) * jnp.cos(lat2) * jnp.sin((lon2 - lon1) / 2) ** 2
    return 2 * 6371.0 * jnp.arcsin(jnp.sqrt(a))


def softmax(x):
    return jax.nn.softmax(x, axis=-1)


def layer_norm(x, gain, bias):
    mean = x.mean(axis=-1, keepdims=True)
    return (x - mean) * jax.lax.rsqrt(x.var(axis=-1, keepdims=True) + 1e-5) * gain + bias


def rms_norm_residual(x, residual, gain):
    h = x + residual
    return h * jax.lax.rsqrt(jnp.mean(h * h, axis=-1, keepdims=True) + 1e-6) * gain


def dense_gelu(x, weight, bias):
    return gelu(x @ weight + bias)


def attention(q, k, v):
    return jax.nn.softmax(q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5) @ v


def causal_attention(q, k, v):
    seen = jnp.tri(q.shape[-2], dtype=bool)
    return jax.nn.softmax(jnp.where(seen, q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5, -jnp.inf)) @ v


def attention_gradient(q, k, v, g):
    return jax.vjp(causal_attention, q, k, v)[1](g)


def _convolve(x, w, stride=1, groups=1):
    margins = [(w.shape[-1] // 2,) * 2] * 2
    return jax.lax.conv_general_dilated(x, w, (stride, stride), margins, feature_group_count=groups)


def conv_relu(x, w):
    return jax.nn.relu(_convolve(x, w))


def conv_strided(x, w):
    return jax.nn.relu(_convolve(x, w, stride=2))


def conv_depthwise(x, w):
    return jax.nn.relu(_convolve(x, w[:, None], groups=len(w)))


def conv_gradient(x, w, g):
    return jax.vjp(_convolve, x, w)[1](g)


def _transformer_loss(w, x, target):
    q, k, v = split_heads(layer_norm(x, w["gain1"], w["shift1"]) @ w["w_qkv"] + w["b_qkv"])
    x = x + causal_attention(q, k, v).swapaxes(1, 2).reshape(x.shape) @ w["w_out"] + w["b_out"]
    h = dense_gelu(layer_norm(x, w["gain2"], w["shift2"]), w["w_up"], w["b_up"])
    return jnp.mean((x + h @ w["w_down"] + w["b_down"] - target) ** 2)


def transformer_step(w, x, target, lr=0.1):
    loss, gradients = jax.value_and_grad(_transformer_loss)(w, x, target)
    return loss, [w[name] - lr * gradients[name] for name in sorted(w)]


def _mlp_loss(weights, x, labels):
    logits = jax.nn.relu(x @ weights["w1"] + weights["b1"]) @ weights["w2"] + weights["b2"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


def mlp_step(weights, x, labels, lr=0.1):
    loss, gradients = jax.value_and_grad(_mlp_loss)(weights, x, labels)
    return loss, [weights[name] - lr * gradients[name] for name in sorted(weights)]


def lstm(xs, w_input, w_hidden, bias):
    def step(state, x):
        i, f, g, o = jnp.split(x @ w_input.T + state[0] @ w_hidden.T + bias, 4, axis=1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((xs.shape[1], w_hidden.shape[1]), xs.dtype)
    return jax.lax.scan(step, (zeros, zeros), xs)[1]


def fft(x):
    return jnp.fft.fft(x)


def rfft(x):
    return jnp.fft.rfft(x)


def fft2(x):
    return jnp.fft.fft2(x)


def experts(x, gate, up, down, alive):
    shares = jax.nn.softmax(jnp.where(alive, x @ gate, -jnp.inf))
    best = shares.argmax(1)
    order, sizes = jnp.argsort(best), jnp.bincount(best, length=len(up)).astype(jnp.int32)
    y = jax.lax.ragged_dot(gelu(jax.lax.ragged_dot(x[order], up, sizes)), down, sizes)
    return y[jnp.argsort(order)] * shares.max(1, keepdims=True)
