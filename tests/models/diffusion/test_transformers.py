import numpy as np
import pytest

import fusile as fs
from fusile import nn
from fusile.models import DiT, JiT
from fusile.models.diffusion.patches import from_patches, to_patches
from tests.nn.layer_checks import KEY, close, normal
from tests.nn.pytorch import load_torch


def stirred(model):
    """With nothing left at zero, so that every path counts."""
    weights = nn.parameters(model).items()
    return nn.replace(model, {p: w + 0.2 * normal(*w.shape, dtype=w.dtype, seed=i) for i, (p, w) in enumerate(weights)})


def twin(model, weights, x, t, labels):
    """The model in PyTorch, for images."""
    torch = load_torch()
    functional, size, width = torch.nn.functional, model.patch_size, model.positions.shape[1]

    def linear(x, path):
        return functional.linear(x, weights[f"{path}.weight"], weights[f"{path}.bias"])

    def norm(x, path):
        if isinstance(model, JiT):
            return functional.layer_norm(x, (width,), weights[f"{path}.weight"], weights[f"{path}.bias"], 1e-6), 1
        shift, scale, *gate = linear(functional.silu(c), f"{path}.modulation")[:, None].split(width, -1)
        return functional.layer_norm(x, (width,), eps=1e-6) * (1 + scale) + shift, (gate or [1])[0]

    angles = t[:, None] * torch.exp(-np.log(10000) * torch.arange(128, dtype=t.dtype) / 128)
    c = linear(torch.cat([angles.cos(), angles.sin()], -1), "time_embedding.mlp.layers.0")
    c = linear(functional.silu(c), "time_embedding.mlp.layers.1") + weights["label_embedding.weight"][labels]
    h = linear(functional.unfold(x, size, stride=size).mT, "patch_embedding") + torch.tensor(model.positions)
    h = h + c[:, None] if isinstance(model, JiT) else h
    for block in (f"blocks.{number}" for number in range(len(model.blocks))):
        y, gate = norm(h, f"{block}.norm1")
        q, k, v = (linear(y, f"{block}.attn.{name}_proj").unflatten(-1, (2, -1)).transpose(1, 2) for name in "qkv")
        y = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        h = h + gate * linear(y, f"{block}.attn.out_proj")
        y, gate = norm(h, f"{block}.norm2")
        y = functional.gelu(linear(y, f"{block}.mlp.layers.0"), approximate="tanh")
        h = h + gate * linear(y, f"{block}.mlp.layers.1")
    return functional.fold(linear(norm(h, "norm")[0], "head").mT, x.shape[2:], size, stride=size)


def test_a_fresh_block_is_the_identity_and_a_fresh_model_gives_zeros():
    block, x = nn.DiTBlock(8, 2, condition_width=5, key=KEY), normal(3, 4, 8, dtype=np.float32)
    condition = normal(3, 5, dtype=np.float32)
    np.testing.assert_array_equal(block(x, condition), x)
    assert not np.allclose(stirred(block)(x, condition), x)
    assert not DiT((3, 4, 8), 2, 8, 1, 2, key=KEY)(x[None], 3).any()


def test_the_sinusoids():
    angles = np.array([0, 2.5])[:, None] * [1, 0.1]
    close(nn.sinusoidal_embedding(np.array([0, 2.5]), 5, 100), np.c_[np.cos(angles), np.sin(angles), [0, 0]])


@pytest.mark.parametrize("shape", [(5,), (2, 6), (3, 4, 6), (2, 2, 4, 6)])
def test_samples_have_any_number_of_sides(shape):
    x = normal(2, *shape)
    patches = to_patches(x, 2)
    np.testing.assert_array_equal(patches[1, -1], x[(1, slice(None), *[slice(-2, None)] * (len(shape) - 1))].ravel())
    np.testing.assert_array_equal(from_patches(patches, 2, shape), x)
    model = DiT(shape, 2, 8, 1, 2, key=KEY)
    assert model(x, 1).shape == x.shape and len(np.unique(model.positions, axis=0)) == patches.shape[1]


@pytest.mark.parametrize("kind", [DiT, JiT])
@pytest.mark.parametrize(
    "target", [None, *(pytest.param(t, marks=pytest.mark.slow) for t in ("cpu", "triton-interpreter"))]
)
def test_values_and_gradients_are_pytorchs(kind, target):
    torch = load_torch()
    model = stirred(kind((2, 4, 6), 2, 8, 1, 2, classes=3, dtype=np.float64, key=KEY))
    inputs = normal(3, 2, 4, 6), np.array([0, 17.5, 999]), np.array([2, 0, 3])
    weights = {path: torch.tensor(array, requires_grad=True) for path, array in nn.parameters(model).items()}
    expected = twin(model, weights, *map(torch.tensor, inputs))
    expected.square().sum().backward()
    np.testing.assert_allclose(model(*inputs), expected.detach(), atol=1e-9)

    gradient = fs.grad(lambda model, *inputs: np.square(model(*inputs)).sum())
    if target is None:
        with fs.eager():
            found = gradient(model, *inputs)
    else:
        found = fs.jit(gradient, target=target)(model, *inputs)
    for path, array in nn.parameters(found).items():
        np.testing.assert_allclose(array, weights[path].grad, atol=1e-8, err_msg=path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [DiT, JiT])
def test_one_program_takes_any_batch(kind):
    model = stirred(kind((1, 4, 4), 2, 8, 1, 2, classes=3, key=KEY))
    program = fs.jit(model).compile(fs.Spec(("B", 1, 4, 4), "float32"), fs.Spec(("B",), "float32"))
    for batch in (1, 5):
        x, t = normal(batch, 1, 4, 4, dtype=np.float32), np.arange(batch, dtype=np.float32)
        np.testing.assert_allclose(program(x, t), model(x, t, 3), atol=1e-4)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: nn.DiTBlock(10, 4, key=KEY), "`heads` must divide width=10"),
        (lambda: nn.JiTBlock(8, 2, mlp_ratio=0.01, key=KEY), "`mlp_ratio`"),
        (lambda: nn.AdaLNZero(4)(np.ones((3, 4)), np.ones((3, 4))), "a condition for each sequence"),
        (lambda: nn.AdaLN(4, 2)(np.ones((3, 1, 4)), np.ones((3, 4))), "2 features of the condition"),
        (lambda: DiT((1, 8, 6), 4, 8, 1, 2, key=KEY), "`patch_size` must divide"),
        (lambda: JiT((1, 8, 8), 4, 8, 0, 2, key=KEY), "`depth`"),
        (lambda: DiT(2, 1, 8, 1, 2, key=KEY)(np.ones((3, 4)), 0), r"samples of the shape \(2,\)"),
        (lambda: DiT(2, 1, 8, 1, 2, key=KEY)(np.ones((3, 2)), np.ones(2)), "takes `t` as a scalar"),
        (lambda: DiT(2, 1, 8, 1, 2, key=KEY)(np.ones((3, 2)), 0, 1), "no use for `labels`"),
    ],
)
def test_what_cannot_work_is_refused(attempt, message):
    with pytest.raises(fs.Error, match=message):
        attempt()
