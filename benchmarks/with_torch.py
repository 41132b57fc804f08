"""The workloads in PyTorch's fastest idioms, under the names that they have in `with_numpy`.

A list holds rival spellings. Each is timed, and the fastest counts.
"""

import torch
import torch.nn.functional as F


def gelu(x):
    return F.gelu(x, approximate="tanh")


def swiglu(gate, up):
    return F.silu(gate).mul_(up)


def adam(p, g, m, v, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, step=10):
    m = torch.lerp(m, g, 1 - beta1)
    v = (beta2 * v).addcmul_(g, g, value=1 - beta2)
    scale = (v / (1 - beta2**step)).sqrt_().add_(eps)
    return torch.addcdiv(p, m, scale, value=-lr / (1 - beta1**step)), m, v


def black_scholes(spot, strike, years, rate=0.02, volatility=0.3):
    spread = volatility * torch.sqrt(years)
    d1 = (torch.log(spot / strike) + (rate + 0.5 * volatility**2) * years) / spread
    discounted = strike * torch.exp(-rate * years)
    call = spot * torch.special.ndtr(d1) - discounted * torch.special.ndtr(d1 - spread)
    return call, call - spot + discounted


def haversine(lat1, lon1, lat2, lon2):
    a = torch.sin((lat2 - lat1) / 2) ** 2 + torch.cos(lat1) * torch.cos(lat2) * torch.sin((lon2 - lon1) / 2) ** 2
    return 2 * 6371.0 * torch.asin(torch.sqrt(a))


def softmax(x):
    return torch.softmax(x, dim=-1)


def layer_norm(x, gain, bias):
    return F.layer_norm(x, gain.shape, gain, bias, 1e-5)


def rms_norm_residual(x, residual, gain):
    return F.rms_norm(x + residual, gain.shape, gain, 1e-6)


def _stats_at_once(x):
    return torch.std_mean(x, dim=0, correction=0)[::-1]


def _stats_in_two_passes(x):
    mean = x.mean(dim=0)
    return mean, (x - mean).square_().mean(dim=0).sqrt_()


column_stats = [_stats_at_once, _stats_in_two_passes]


def stencil(u):
    return (u[1:-1, 1:-1] + u[:-2, 1:-1]).add_(u[2:, 1:-1]).add_(u[1:-1, :-2]).add_(u[1:-1, 2:]).mul_(0.2)


def _nearest_by_cdist(points, centroids):
    return torch.cdist(points, centroids).argmin(dim=1)


def _nearest_by_broadcasting(points, centroids):
    return ((points[:, None, :] - centroids[None, :, :]) ** 2).sum(dim=-1).argmin(dim=1)


nearest_centroid = [_nearest_by_cdist, _nearest_by_broadcasting]


def full_sum(x):
    return x.sum()


def full_max(x):
    return x.max()


def transpose_add(a, b):
    return a.T + b


def embedding(table, tokens):
    return F.embedding(tokens, table)


def matmul(a, b):
    return a @ b


def matmul_at(a, b):
    return a.T @ b


def matmul_bt(a, b):
    return F.linear(a, b)


def dense_gelu(x, weight, bias):
    return gelu(torch.addmm(bias, x, weight))


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def causal_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def _pull_back(function, primals, cotangent):
    """The result and the gradients."""
    if torch.compiler.is_compiling():
        result, pullback = torch.func.vjp(function, *primals)
        return result, pullback(cotangent)
    with torch.enable_grad():
        leaves = [primal.detach().requires_grad_() for primal in primals]
        result = function(*leaves)
        return result.detach(), torch.autograd.grad(result, leaves, cotangent)


def attention_gradient(q, k, v, g):
    return _pull_back(causal_attention, (q, k, v), g)[1]


def conv_relu(x, w):
    return F.conv2d(x, w, padding=w.shape[-1] // 2).relu_()


def conv_strided(x, w):
    return F.conv2d(x, w, stride=2, padding=w.shape[-1] // 2).relu_()


def conv_depthwise(x, w):
    return F.conv2d(x, w[:, None], padding=w.shape[-1] // 2, groups=len(w)).relu_()


def conv_gradient(x, w, g):
    """What autograd calls, with no forward pass."""
    margin, wanted = [w.shape[-1] // 2] * 2, [True, True, False]
    return torch.ops.aten.convolution_backward(g, x, w, None, [1, 1], margin, [1, 1], False, [0, 0], 1, wanted)[:2]


def transformer_step(weights, x, target, lr=0.1):
    names = sorted(weights)

    def loss(*arrays):
        w = dict(zip(names, arrays))

        def dense(h, name):
            return torch.addmm(w[f"b_{name}"], h.flatten(0, 1), w[f"w_{name}"]).unflatten(0, x.shape[:2])

        q, k, v = dense(layer_norm(x, w["gain1"], w["shift1"]), "qkv").unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        h = x + dense(causal_attention(q, k, v).transpose(1, 2).flatten(2), "out")
        return F.mse_loss(h + dense(gelu(dense(layer_norm(h, w["gain2"], w["shift2"]), "up")), "down"), target)

    old = [weights[name] for name in names]
    value, gradients = _pull_back(loss, old, torch.ones(()))
    if torch.compiler.is_compiling():
        return value, [weight - lr * gradient for weight, gradient in zip(old, gradients)]
    return value, torch._foreach_add(old, gradients, alpha=-lr)


def _mlp_loss(b1, b2, w1, w2, x, labels):
    return F.cross_entropy(torch.addmm(b2, torch.addmm(b1, x, w1).relu(), w2), labels)


def mlp_step(weights, x, labels, lr=0.1):
    old = [weights[name] for name in ("b1", "b2", "w1", "w2")]
    if torch.compiler.is_compiling():
        gradients, loss = torch.func.grad_and_value(_mlp_loss, (0, 1, 2, 3))(*old, x, labels)
        # In 2.13, `torch.add` of a product with `alpha=` compiles to a wrong answer.
        return loss, [weight - lr * gradient for weight, gradient in zip(old, gradients)]
    with torch.enable_grad():
        leaves = [weight.detach().requires_grad_() for weight in old]
        loss = _mlp_loss(*leaves, x, labels)
        gradients = torch.autograd.grad(loss, leaves)
    return loss.detach(), torch._foreach_add(old, gradients, alpha=-lr)


def lstm(xs, w_input, w_hidden, bias):
    """What `torch.nn.LSTM` calls."""
    zeros = xs.new_zeros(1, xs.shape[1], w_hidden.shape[1])
    weights = [w_input, w_hidden, bias, torch.zeros_like(bias)]
    return torch.lstm(xs, (zeros, zeros), weights, True, 1, 0.0, False, False, False)[0]


def multiply_add(a, b):
    return torch.addcmul(a, a, b)


def halve_all(tree):
    return dict(zip(tree, torch._foreach_mul(list(tree.values()), 0.5)))


def fft(x):
    return torch.fft.fft(x)


def rfft(x):
    return torch.fft.rfft(x)


def fft2(x):
    return torch.fft.fft2(x)


def experts(x, gate, up, down, alive):
    share, best = torch.softmax((x @ gate).masked_fill_(~alive, -torch.inf), 1).max(1)
    order, sizes = best.argsort(), (best[:, None] == torch.arange(len(up))).sum(0).tolist()
    parts = [
        gelu(rows @ up[expert]) @ down[expert]
        for expert, rows in enumerate(x[order].split(sizes))
        if torch.compiler.is_compiling() or sizes[expert]
    ]
    return torch.empty_like(x).index_copy_(0, order, torch.cat(parts)).mul_(share[:, None])
