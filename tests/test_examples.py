import contextlib
import io
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import fusile as fs

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.docs


def test_the_ode_is_fitted(capsys):
    runpy.run_path(str(EXAMPLES / "fit_ode.py"), run_name="__main__")
    guess, true, fitted = np.array([line.split()[-3:] for line in capsys.readouterr().out.splitlines()[1:]], float).T
    assert len(true) == 6 and np.all(np.abs(guess / true - 1)[:4] > 0.2)
    # The counts have 10% of noise, and there are 400 of them.
    np.testing.assert_allclose(fitted, true, rtol=0.03)


def test_both_networks_read_the_digits(capsys):
    runpy.run_path(str(EXAMPLES / "digits.py"), run_name="__main__")
    scores = dict(re.findall(r"^(\w+): .* accuracy ([\d.]+)%", capsys.readouterr().out, re.MULTILINE))
    assert scores.keys() == {"MLP", "CNN"} and min(map(float, scores.values())) > 96


@pytest.fixture(scope="module")
def transformer():
    """The example's globals, the history of its run, and what it printed."""
    example = runpy.run_path(str(EXAMPLES / "char_transformer.py"))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return example, example["main"](), printed.getvalue()


def test_the_transformer_writes_sentences(transformer):
    example, _, printed = transformer
    lines = printed.rpartition("\n\n")[2].splitlines()
    manner, doing = "|".join(example["MANNERS"]), "|".join(example["DOINGS"])
    pattern = "|".join(rf"the ({manner}) {a} ({doing}) and {b}\." for a, b in example["ANIMALS"].items())
    assert len(lines) >= 10 and np.mean([bool(re.fullmatch(pattern, line)) for line in lines]) > 0.7


def test_the_transformers_loss_follows_pytorchs(transformer):
    import torch
    from torch.nn import functional

    torch.set_num_threads(1)
    example, history, _ = transformer
    model, data = example["Transformer"](fs.random.key(0)), list(example["batches"](0))
    weights = {path: torch.tensor(array, requires_grad=True) for path, array in fs.nn.parameters(model).items()}

    def linear(x, path):
        return functional.linear(x, weights[f"{path}.weight"], weights[f"{path}.bias"])

    def norm(x, path):
        return functional.layer_norm(x, x.shape[-1:], weights[f"{path}.weight"], weights[f"{path}.bias"])

    def rotary(x):
        half = x.shape[-1] // 2
        angles = torch.arange(x.shape[-2])[:, None] * 10000 ** (-torch.arange(half) / half)
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    def twin(tokens):
        x = functional.embedding(tokens, weights["embedding.weight"])
        for block in (f"blocks.{number}" for number in range(example["DEPTH"])):
            h = norm(x, f"{block}.attention_norm")
            q, k, v = (
                linear(h, f"{block}.attention.{name}_proj").unflatten(-1, (example["HEADS"], -1)).transpose(1, 2)
                for name in "qkv"
            )
            h = functional.scaled_dot_product_attention(rotary(q), rotary(k), v, is_causal=True)
            x = x + linear(h.transpose(1, 2).flatten(2), f"{block}.attention.out_proj")
            h = functional.gelu(linear(norm(x, f"{block}.mlp_norm"), f"{block}.mlp.layers.0"))
            x = x + linear(h, f"{block}.mlp.layers.1")
        return linear(norm(x, "norm"), "head")

    optimizer, expected = torch.optim.AdamW(weights.values(), example["RATE"]), []
    for x, y in data:
        optimizer.zero_grad()
        loss = functional.cross_entropy(twin(torch.tensor(x)).flatten(0, 1), torch.tensor(y).flatten())
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert expected[-1] < expected[0] / 3
    np.testing.assert_allclose(history.step_losses[: len(data)], expected, rtol=1e-4)
