"""Recurrent cells and layers: PyTorch's values and gradients, and the sLSTM's equations with no stabiliser."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from tests.nn.layer_checks import KEY, close, normal, quietly
from tests.nn.pytorch import assert_close, both_ways, check_every_way, check_halves, check_interpreted, load_torch, slow

DEEP = {"num_layers": 2, "bidirectional": True}


def twins(name, **options):
    theirs = getattr(load_torch().nn, name)(3, 4, **options).double()
    ours = getattr(nn, name)(3, 4, **options, dtype=np.float64, key=KEY)
    theirs.load_state_dict({path: load_torch().tensor(array) for path, array in nn.arrays(ours).items()})
    return ours, theirs


def random_like(tree):
    return fs.tree.map(lambda part: normal(*part.shape, seed=part.size), tree)


def check_twins(ours, theirs, x, state, run=None, **options):
    """The values, plain and compiled, and the gradients of the weights, the input and the state."""
    torch = load_torch()

    def loss(layer, x, state):
        results = fs.tree.leaves(layer(x, state, **options))
        return sum(np.sin(part + 1).sum() for part in results), results

    gradients, results = fs.grad(loss, (0, 1, 2), has_aux=True)(ours, x, state)
    inputs = fs.tree.map(lambda array: torch.tensor(array, requires_grad=True), (x, state))
    expected = fs.tree.leaves((run or theirs)(*inputs))
    total = sum(torch.sin(part + 1).sum() for part in expected)
    wanted = torch.autograd.grad(total, [*map(theirs.get_parameter, nn.arrays(ours)), *fs.tree.leaves(inputs)])
    found = [*quietly(loss, ours, x, state)[1], *results, *fs.tree.leaves(gradients)]
    for actual, tensor in zip(found, [*expected, *expected, *wanted], strict=True):
        close(actual, tensor.detach().numpy(), 10)


@pytest.mark.parametrize("name", [slow("RNNCell"), slow("GRUCell"), "LSTMCell"])
@pytest.mark.parametrize(("batch", "bias"), [((2,), True), slow((), False)])
def test_a_cell_is_pytorchs(name, batch, bias):
    (ours, theirs), x = twins(name, bias=bias), normal(*batch, 3)
    check_twins(ours, theirs, x, random_like(ours(x)))
    close(fs.tree.leaves(ours(x))[0], fs.tree.leaves(theirs(load_torch().tensor(x)))[0].detach().numpy())


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("RNN", {"nonlinearity": "relu", "num_layers": 2}, (5, 2)),
        ("GRU", {"batch_first": True}, (2, 5)),
        ("LSTM", {}, (5, 2)),
        slow("RNN", {"bias": False}, (1, 1)),
        slow("GRU", {"bias": False, "batch_first": True, **DEEP}, (5,)),
        slow("LSTM", {"proj_size": 2, "batch_first": True, **DEEP}, (2, 5)),
    ],
)
def test_a_layer_is_pytorchs(name, options, shape):
    (ours, theirs), x = twins(name, **options), normal(*shape, 3)
    check_twins(ours, theirs, x, random_like(ours(x)[1]))
    close(ours(x)[0], theirs(load_torch().tensor(x))[0].detach().numpy())


@pytest.mark.parametrize(("name", "options"), [("RNN", {"bidirectional": True}), slow("LSTM", DEEP)])
def test_lengths_act_as_a_packed_sequence(name, options):
    (ours, theirs), x, lengths = twins(name, **options), normal(5, 3, 3), np.array([2, 5, 1])
    x[2:, 0], packing = np.nan, load_torch().nn.utils.rnn

    def packed(x, state):
        y, state = theirs(packing.pack_padded_sequence(x, lengths, enforce_sorted=False), state)
        return packing.pad_packed_sequence(y)[0], state

    check_twins(ours, theirs, x, random_like(ours(x)[1]), packed, lengths=lengths)


def test_a_state_dict_loads(tmp_path):
    from safetensors.torch import save_file

    torch, x = load_torch(), normal(5, 2, 3, dtype=np.float32)
    theirs = torch.nn.LSTM(3, 4, **DEEP)
    save_file(theirs.state_dict(), tmp_path / "lstm.safetensors")
    ours = nn.load(nn.LSTM(3, 4, **DEEP, key=KEY), tmp_path / "lstm.safetensors")
    close(ours(x)[0], theirs(torch.tensor(x))[0].detach().numpy())


def test_dropout_is_between_layers_and_needs_a_key():
    x, single, double = normal(5, 2, 3), *(nn.GRU(3, 4, count, dropout=1, key=KEY) for count in (1, 2))
    close(single(x, key=KEY)[0], single(x)[0])
    close(double(x)[0], nn.replace(double, dropout=0.0)(x, key=KEY)[0])
    (y, h), _ = nn.apply(double, x, key=KEY)
    close(h[0], double(x)[1][0])
    close(y, nn.replace(double, weight_ih_l1=0 * double.weight_ih_l1)(x)[0])


def unstabilised(layer, x, weights):
    """The paper's equations in float64, in which exp is finite up to 709."""
    torch, kind = load_torch(), layer.recurrence
    w_ih, w_hh, b_ih, b_hh = (weights[f"{name}_l0"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"))
    blocks = w_hh.reshape(4, kind.heads, -1, w_hh.shape[1])
    w_hh, outputs = torch.cat([torch.block_diag(*gate) for gate in blocks]), []
    h = c = n = torch.zeros(x.shape[1], layer.hidden_size, dtype=torch.float64)
    for row in torch.tensor(x).double():
        i, f, g, o = (row @ w_ih.T + b_ih + h @ w_hh.T + b_hh).chunk(4, -1)
        f = f.exp() if kind.forget_gate == "exp" else f.sigmoid()
        c, n = f * c + i.exp() * g.tanh(), f * n + i.exp()
        outputs.append(h := o.sigmoid() * c / n)
    return torch.stack(outputs)


@pytest.mark.parametrize(("heads", "forget", "shift"), [(2, "exp", 200), slow(1, "sigmoid", -200), slow(4, "exp", 0)])
def test_the_slstm_is_its_equations_where_they_would_overflow(heads, forget, shift):
    layer, x = nn.SLSTM(3, 4, heads=heads, forget_gate=forget, key=KEY), normal(6, 2, 3, dtype=np.float32)
    layer = nn.replace(layer, bias_ih_l0=layer.bias_ih_l0 + np.repeat(np.float32([shift, 0, 0, 0]), 4))
    weights = {path: load_torch().tensor(array).double().requires_grad_() for path, array in nn.arrays(layer).items()}
    expected = unstabilised(layer, x, weights)
    wanted = load_torch().autograd.grad(expected.sum(), list(weights.values()))
    gradients, y = fs.grad(lambda layer: ((y := layer(x)[0]).sum(), y), has_aux=True)(layer)
    found = [quietly(layer, x)[0], y, *fs.tree.leaves(gradients)]
    for actual, tensor in zip(found, [expected, expected, *wanted], strict=True):
        # A float32 gate near 200 is known to 1e-5.
        np.testing.assert_allclose(actual, tensor.detach().numpy(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scale", [1e4, 1e30])
def test_the_slstm_stays_finite_for_huge_inputs(scale):
    layer, x = nn.SLSTM(3, 4, key=KEY), normal(50, 2, 3, dtype=np.float32) * np.float32(scale)
    gradients, y = fs.grad(lambda layer, x: ((y := layer(x)[0]).sum(), y), has_aux=True)(layer, x)
    assert np.abs(y).max() <= 1 and all(np.isfinite(part).all() for part in fs.tree.leaves(gradients))


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM", "SLSTM"])
def test_a_sequence_may_be_taken_in_pieces_or_by_its_cell(name):
    layer, cell = (getattr(nn, kind)(3, 4, dtype=np.float64, key=KEY) for kind in (name, f"{name}Cell"))
    cell = nn.replace(cell, {path.removesuffix("_l0"): array for path, array in nn.arrays(layer).items()})
    x, state = normal(5, 2, 3), None
    y = layer(x)[0]
    close(layer(x[2:], layer(x[:2])[1])[0], y[2:])
    close(layer(x, layer(x[:0])[1])[0], y)
    for row, expected in zip(x, y):
        state = cell(row, state)
        close(fs.tree.leaves(state)[0], expected)


class Outputs(nn.Module):
    layer: nn.Module

    def __call__(self, x):
        return self.layer(x)[0]


@pytest.mark.parametrize("check", [check_every_way, check_halves, check_interpreted])
@pytest.mark.parametrize(("name", "options"), [("RNN", {}), slow("LSTM", DEEP), slow("SLSTM", {"heads": 2})])
def test_every_way_of_running(check, name, options):
    layer = getattr(nn, name)(3, 4, batch_first=True, **options, key=KEY)
    check(Outputs(layer), normal(3, 2, 3, dtype=np.float32))


def test_a_sequential_drops_the_state_with_a_function():
    with fs.eager():
        gru, head = nn.GRU(3, 4, key=fs.random.key(0)), nn.Linear(4, 1, key=fs.random.key(1))
        assert nn.Sequential(gru, lambda result: result[0], head)(np.ones((5, 3))).shape == (5, 1)
        with pytest.raises(fs.Error, match="pick one of its arrays"):
            nn.Sequential(gru, head)(np.ones((5, 3)))


@pytest.mark.slow
def test_one_program_serves_every_length():
    layer, x = nn.LSTM(3, 4, key=KEY), normal(5, 3, 3, dtype=np.float32)
    program = fs.jit(lambda x, lengths: layer(x, lengths=lengths)[0])
    program = program.compile(fs.Spec(("T", "B", 3), "float32"), fs.Spec(("B",), "int64"))
    for steps, lengths in [(5, np.array([5, 0, 2])), (1, np.array([1]))]:
        part = x[:steps, : len(lengths)].copy()
        assert_close(program(part, lengths), layer(part, lengths=lengths)[0])


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (nn.GRU, "hidden_size", 0),
        (nn.GRUCell, "input_size", 2.5),
        (nn.GRU, "num_layers", 0),
        (nn.GRU, "dropout", 1.5),
        (nn.RNN, "nonlinearity", "gelu"),
        (nn.LSTM, "proj_size", 4),
        (nn.SLSTM, "heads", 3),
        (nn.SLSTMCell, "forget_gate", "tanh"),
    ],
)
def test_a_bad_option_is_refused_by_name(kind, name, value):
    with pytest.raises(fs.Error, match=name):
        kind(**{"input_size": 3, "hidden_size": 4, name: value}, key=KEY)


@both_ways
def test_a_bad_call_is_refused(wrap):
    layer, x, h = wrap(nn.LSTM(3, 4, key=KEY)), normal(5, 2, 3), normal(1, 2, 4)
    for arguments, options, message in [
        ((x[..., :2],), {}, "takes 3 features"),
        ((x[None],), {}, r"takes \(steps, batch, features\)"),
        ((x, h), {}, r"tuple of 2 arrays: \(h, c\)"),
        ((x, (h, h[0])), {}, r"whose c has the shape \(1, 2, 4\)"),
        ((x,), {"lengths": np.ones(2)}, "`lengths` as integers"),
        ((x,), {"lengths": np.array([1, 6])}, "but one is 6"),
    ]:
        with pytest.raises(fs.Error, match=message):
            layer(*arguments, **options)


@pytest.mark.slow
def test_the_gated_networks_of_the_example_learn_to_add(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "recurrent.py"), run_name="__main__")
    errors = dict(line.split(": error ") for line in capsys.readouterr().out.splitlines())
    assert max(float(errors[name]) for name in ("GRU", "LSTM", "SLSTM")) < float(errors["Guessing the mean"]) / 10
    assert (tmp_path / "recurrent.png").exists()
