"""`selective_scan` against a loop, and the Mamba block against transformers' `MambaMixer`."""

import math
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from tests.nn.layer_checks import KEY, normal
from tests.nn.pytorch import assert_close, check_every_way, check_interpreted, load_torch, slow
from tests.oracle import bfloat16


def operands(*batch, length=7, channels=11, size=3, dtype=np.float64):
    shapes = [(*batch, length, channels)] * 2 + [(channels, size)] + [(*batch, length, size)] * 2 + [(channels,)]
    x, delta, A, B, C, D = (normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes))
    return x, abs(delta), -abs(A), B, C, D


def by_loop(x, delta, A, B, C, D):
    h, y = np.zeros(A.shape), np.empty(x.shape)
    for t in range(len(x)):
        h = np.exp(delta[t, :, None] * A) * h + np.outer(delta[t] * x[t], B[t])
        y[t] = h @ C[t] + D * x[t]
    return y.astype(x.dtype)


def test_one_program_scans_any_length(target):
    arrays = operands(length=9, channels=37, size=5, dtype=np.float32)
    program = fs.jit(nn.selective_scan, dynamic={n: {0: "T"} for n in ("x", "delta", "B", "C")}).compile(*arrays)
    for length in (0, 1, 9):
        cut = [a if n in (2, 5) else a[:length] for n, a in enumerate(arrays)]
        assert_close(program(*cut), by_loop(*cut))


def test_batches_shared_operands_and_a_first_state():
    x, delta, A, B, C, D = operands(2, 3)
    B, C = B[0, 0], C[:, :1]
    with fs.eager():
        y = nn.selective_scan(x, delta, A, B, C, D)
        start, h = nn.selective_scan(x[..., :4, :], delta[..., :4, :], A, B[:4], C[..., :4, :], return_state=True)
        rest = nn.selective_scan(x[..., 4:, :], delta[..., 4:, :], A, B[4:], C[..., 4:, :], state=h)
    for i, j in np.ndindex(2, 3):
        assert_close(y[i, j], by_loop(x[i, j], delta[i, j], A, B, C[i, 0], D))
    assert h.shape == (2, 3, *A.shape)
    assert_close(np.concatenate([start, rest], -2) + D * x, y)


def test_the_states_are_never_stored_together():
    arrays = operands(length=50, channels=64, size=16, dtype=np.float32)
    program = fs.jit(nn.selective_scan).compile(*arrays)
    written = [re.search(r"\[(.*?)\]", text)[1] for kernel in program.kernels for text in kernel.outputs]
    assert max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in written) == 50 * 64
    assert_close(program(*arrays), by_loop(*arrays))


def mixer(width, **options):
    from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

    load_torch().manual_seed(0)
    return MambaMixer(MambaConfig(hidden_size=width, **options), 0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        slow(
            {"state_size": 5, "conv_kernel": 1, "expand": 3, "time_step_rank": 4, "bias": True, "conv_bias": False},
            {
                "state_size": 5,
                "conv_kernel": 1,
                "expand": 3,
                "time_step_rank": 4,
                "use_bias": True,
                "use_conv_bias": False,
            },
        ),
    ],
)
def test_values_and_gradients_are_those_of_transformers(ours, theirs):
    torch, reference = load_torch(), mixer(20, **theirs)
    block = nn.Mamba(20, **ours, key=KEY)
    assert nn.arrays(block).keys() == reference.state_dict().keys()
    block = nn.replace(block, {name: tensor.numpy() for name, tensor in reference.state_dict().items()})
    x, cotangent = (normal(2, 9, 20, dtype=np.float32, seed=seed) for seed in range(2))
    mask = np.arange(9) >= np.array([[0], [3]])

    def both(block, x):
        y, pullback = fs.vjp(lambda block, x: block(x, mask=mask), block, x)
        return y, *pullback(cotangent)

    y, gradients, dx = fs.jit(both)(block, x)
    with torch.enable_grad():
        expected = reference(inputs := torch.tensor(x, requires_grad=True), attention_mask=torch.tensor(mask))
        expected.backward(torch.tensor(cotangent))
    pairs = [(nn.arrays(gradients)[name], tensor.grad) for name, tensor in reference.named_parameters()]
    for actual, wanted in [(y, expected.detach()), (dx, inputs.grad), *pairs]:
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-5 * float(wanted.abs().max()))


def test_it_starts_as_that_of_transformers_does():
    arrays = nn.arrays(nn.Mamba(256, key=KEY))
    for name, tensor in mixer(256).state_dict().items():
        assert (arrays[name].shape, arrays[name].dtype) == (tensor.shape, np.float32)
        ours, theirs = (np.quantile(a, [0, 0.25, 0.5, 0.75, 1]) for a in (arrays[name], tensor.numpy()))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.1 * np.ptp(theirs), err_msg=name)


def test_decoding_gives_the_whole_sequences_result(tmp_path):
    block, x = nn.Mamba(6, 4, key=KEY), normal(2, 9, 6, dtype=np.float32)
    nn.save(block, tmp_path / "block.safetensors")
    with fs.eager():
        expected = nn.load(nn.Mamba(6, 4, key=fs.random.key(1)), tmp_path / "block.safetensors")(x)
        prompt, state = block.decode(x[:, :2], block.new_state(2))
    program, outputs = fs.jit(block.decode, donate="state").compile(x[:, :1].copy(), block.new_state(2)), [prompt]
    for t in range(2, 9):
        y, state = program(x[:, t : t + 1].copy(), state)
        outputs.append(y)
    assert (state.recent.shape, state.h.shape) == ((2, 3, 12), (2, 12, 4))
    assert_close(np.concatenate(outputs, 1), expected)


def test_padding_before_a_sequence_changes_nothing():
    block, x = nn.Mamba(6, 4, key=KEY), normal(8, 6, dtype=np.float32)
    x[:3] = np.nan
    with fs.eager():
        assert_close(block(x, mask=np.arange(8) >= 3)[3:], block(x[3:]))


@pytest.mark.slow
def test_every_way_of_running():
    block, x = nn.Mamba(6, 4, key=KEY), normal(3, 5, 6, dtype=np.float32)
    check_every_way(block, x)
    check_interpreted(block, x)
    program = fs.jit(block).compile(fs.Spec(("B", "T", 6), "float32"))
    for length in (0, 1, 2, 5):
        assert_close(program(x[:, :length].copy()), block(x)[:, :length])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_narrow_floats_keep_a_float32_state(dtype):
    block, x = nn.Mamba(6, 4, dtype=dtype, key=KEY), normal(40, 6, dtype=dtype)
    wide = fs.tree.map(lambda array: array.astype(np.float32), block)(x.astype(np.float32))
    for decode in (block.decode, fs.jit(block.decode)):
        y, state = decode(x, block.new_state())
        assert (y.dtype, state.recent.dtype, state.h.dtype) == (dtype, dtype, np.float32)
        np.testing.assert_allclose(y.astype(np.float32), wide, rtol=0, atol=0.03 * abs(wide).max())


@pytest.mark.parametrize("name", ["x", "delta", "A", "B", "C", "D", "state"])
def test_an_operand_of_the_wrong_shape_is_named(name):
    named = dict(zip(["x", "delta", "A", "B", "C", "D"], operands())) | {"state": np.zeros((11, 3))}
    named[name] = named[name][0] if name in "xD" else named[name][1:]
    with pytest.raises(fs.Error, match=f"`{name}` must have the shape"):
        nn.selective_scan(**named)


@pytest.mark.parametrize(
    "name", ["width", "state_size", "conv_kernel", "expand", "time_step_rank", "time_step_min", "time_step_max"]
)
def test_a_bad_size_is_named(name):
    with pytest.raises(fs.Error, match=f"`{name}` must be"):
        nn.Mamba(**{"width": 4, name: 0}, key=KEY)


def test_misuses_of_the_block():
    block, x = nn.Mamba(6, 4, key=KEY), np.ones((2, 5, 6), np.float32)
    for misuse, message in [
        (lambda: nn.Mamba(6, time_step_rank=13, key=KEY), "`time_step_rank` must be at most"),
        (lambda: block(x[..., :5]), "takes 6 features"),
        (lambda: block(x[0, 0]), "only one axis"),
        (lambda: block(x, mask=np.ones((2, 4))), r"mask of shape \(2, 5\)"),
        (lambda: block.decode(x, None), "new_state"),
        (lambda: block.decode(x[:, 0], block.new_state(2)), r"pass x as \(\*batch, T, width\)"),
    ]:
        with pytest.raises(fs.Error, match=message):
            misuse()


@pytest.mark.slow
def test_the_example_remembers_for_longer_than_it_was_trained(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples/state_space.py"), run_name="__main__")
    scores = dict(re.findall(r"After (\d+) tokens: accuracy ([\d.]+)%", capsys.readouterr().out))
    assert float(scores["48"]) > 95 and float(scores["96"]) > 90 and (tmp_path / "state_space.png").exists()
