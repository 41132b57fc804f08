"""Loaded networks against the language's formulas, written again in float64 PyTorch."""

import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import fusile as fs
from fusile import nn
from fusile.importers.ns.entries import Entries

EXAMPLES = Path(__file__).parents[2] / "examples" / "neuralscript"
LAYERS = """
layer words = Embedding(vocab_size: 11, d_model: 8)
layer look = Attention(d_model: 8, num_heads: 2, causal: true)
layer norm = LayerNorm()
layer drop = Dropout(rate: 0.5)
layer mix = MoE(d_model: 8, experts: 4, ffn_dim: 12, initial_experts: 3)
layer tag = Dense(in: 8, out: 5, activation: Softmax)
"""
TAGGER = f"""network Tagger {{
    input: Tensor[Dynamic] float32
    output: Tensor[Dynamic, 5] float32
    {LAYERS}
    forward(ids) {{
        let e = ids -> words
        return (e + (e -> look)) -> norm -> drop -> mix -> tag
    }}
    train(ids: Tensor[Dynamic], gold: Tensor[Dynamic, 5]) -> float32 {{
        grad {{
            let e = ids -> words
            var loss = cross_entropy(((e + (e -> look)) -> norm -> mix) @ tag, gold)
        }}
        return loss
    }}
}}"""
SMALL = """network Small {
    input: Tensor[Dynamic] float32
    output: Tensor[Dynamic, 5] float32
    layer words = Embedding(vocab_size: 3000, d_model: 4)
    layer drop = Dropout(rate: 0.25)
    layer tag = Dense(in: 4, out: 5, activation: Identity)
    forward(ids) { return ids -> words -> drop -> tag }
    train(ids: Tensor[Dynamic], gold: Tensor[Dynamic, 5]) -> float32 { return cross_entropy(forward(ids), gold) }
}"""
IDS = np.float32([3, 0, 10, 7, 3, 1, 9, 4, 2])
GOLD = np.eye(5, dtype=np.float32)[IDS.astype(int) % 5]


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "net.ns").write_text(text)
        return fs.ns.load(tmp_path / "net.ns", **options)

    return load


def network(body, input="Dynamic, 6", output="Dynamic, Dynamic", layers="", dtype="float32"):
    ports = f"input: Tensor[{input}] {dtype}\noutput: Tensor[{output}] {dtype}"
    return f"network Net {{\n{ports}\n{layers}\nforward(x) {{ return {body} }}\n}}"


def close(actual, expected, tolerance=2e-5):
    expected = expected.detach().numpy() if torch.is_tensor(expected) else np.asarray(expected)
    assert np.shape(actual) == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def tensors(model):
    return {name: torch.tensor(w, dtype=torch.float64, requires_grad=True) for name, w in model.weights.items()}


def logits_of(w, alive, ids):
    e = w["words_w"][torch.tensor(ids).long()]
    q, k, v = ((e @ w[f"look_{part}_w"]).unflatten(-1, (2, 4)).transpose(-2, -3) for part in "qkv")
    seen = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(-2, -3).flatten(-2) @ w["look_o_w"]
    h = F.layer_norm(e + seen, (8,))
    share, best = (h @ w["mix_g_w"]).masked_fill(~torch.tensor(alive), -torch.inf).softmax(-1).max(-1)
    mixed = F.gelu(h[..., None, :] @ w["mix_e1_w"][best]) @ w["mix_e2_w"][best]
    return (share[..., None] * mixed[..., 0, :]) @ w["tag_w"]


def loss_of(w, alive, ids=IDS, gold=GOLD):
    return F.cross_entropy(logits_of(w, alive, ids), torch.tensor(gold).double())


def updated(p, g, memory, lr):
    """One matrix after a step. `memory` is its own dict, which starts empty."""
    p, t = p * (1 - 0.01 * lr), memory.get("t", 0) + 1
    if min(p.shape) < 8:
        m, v = 0.9 * memory.get("m", 0) + 0.1 * g, 0.999 * memory.get("v", 0) + 0.001 * g * g
        memory.update(t=t, m=m, v=v)
        return p - lr * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    memory["b"] = 0.95 * memory.get("b", 0) + 0.05 * g
    u, s, vh = np.linalg.svd(0.95 * memory["b"] + 0.05 * g, full_matrices=False)
    s = s / max(np.linalg.norm(s), 1e-7)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return p - 8 * lr / (1 + 160 * lr) * (u * s) @ vh


def test_weights_have_the_languages_names_and_order(load):
    model = load(TAGGER)
    names = "words_w look_q_w look_k_w look_v_w look_o_w mix_g_w mix_e1_w mix_e2_w tag_w".split()
    assert list(nn.parameters(model)) == [weight.name for weight in model.layout] == names
    assert model.layout[6] == ("mix_e1_w", (4, 8, 12), 88 + 4 * 64 + 32, 384)
    flat = np.arange(model.weight_count, dtype=np.float32)
    counted = model.with_weights(flat)
    assert counted.weights["look_q_w"][1, 2] == 88 + 10 and not np.shares_memory(counted.weights["tag_w"], flat)
    assert np.array_equal(counted.flat_weights(), flat)
    with pytest.raises(fs.Error, match="one array of 1184 weights"):
        model.with_weights(flat[1:])


def test_the_key_draws_the_weights(load):
    first, again, other = load(SMALL), load(SMALL, key=fs.random.key(0)), load(SMALL, key=fs.random.key(1))
    assert np.array_equal(first.flat_weights(), again.flat_weights())
    assert not np.array_equal(first.flat_weights(), other.flat_weights())
    assert fs.tree.structure(first) == fs.tree.structure(other) == fs.tree.structure(pickle.loads(pickle.dumps(first)))


def test_one_program_gives_the_formula_for_any_number_of_rows(load):
    model = load(TAGGER)
    program = fs.jit(model).compile(fs.Spec(("rows",), "float32"))
    for ids in (IDS, IDS[:1]):
        expected = logits_of(tensors(model), model.alive, ids).softmax(-1)
        close(model(ids), expected)
        close(program(ids), expected)
    assert any(line.endswith("net.ns:14") for kernel in program.kernels for line in kernel.lines)


def test_a_leading_axis_is_a_batch(load):
    model = load(TAGGER[: TAGGER.index("train")].replace("Tensor[Dynamic", "Tensor[Dynamic, 3") + "}")
    ids = IDS.reshape(3, 3)
    close(model(ids), logits_of(tensors(model), model.alive, ids).softmax(-1))


def test_the_loss_and_its_gradient(load):
    model = load(TAGGER)
    w = tensors(model)
    (expected := loss_of(w, model.alive)).backward()
    with fs.eager():
        loss, grads = fs.value_and_grad(lambda p: nn.replace(model, p).loss(IDS, GOLD))(nn.parameters(model))
    close(loss, expected)
    for name, gradient in grads.items():
        close(gradient, w[name].grad)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_steps_follow_muon_and_adamw_and_spare_the_dead(load, compiled):
    model, memories = load(TAGGER), {}
    state = model.initial_state()
    for step, lr in enumerate([0.02, 0.005, 0.01]):
        if step == 1:
            model = model.kill(1)
        if step == 2:
            model = model.birth(1, fs.random.key(0))
            del memories["mix_e1_w", 1], memories["mix_e2_w", 1]
        w, expected = tensors(model), {name: p.astype(np.float64) for name, p in model.weights.items()}
        (before := loss_of(w, model.alive)).backward()
        for name, p in expected.items():
            for at in np.flatnonzero(model.alive) if p.ndim == 3 else [...]:
                p[at] = updated(p[at], w[name].grad.numpy()[at], memories.setdefault((name, at), {}), lr)
        old, dead = model, ~model.alive
        expected["mix_g_w"][:, dead] = old.weights["mix_g_w"][:, dead]
        with fs.eager() if not compiled else np.errstate():
            model, state, loss = model.train_step(state, IDS, GOLD, lr=lr)
        close(loss, before)
        for name, p in expected.items():
            close(model.weights[name], p)
        assert np.array_equal(model.weights["mix_e1_w"][dead], old.weights["mix_e1_w"][dead])


@pytest.mark.parametrize(
    "body, formula",
    [
        ("relu(x) + leaky_relu(x) * gelu(x)", lambda x: F.relu(x) + F.leaky_relu(x) * F.gelu(x)),
        ("sigmoid(x) - tanh(x) / 2 + -silu(swish(x))", lambda x: x.sigmoid() - x.tanh() / 2 - F.silu(F.silu(x))),
        ("softmax(identity(dropout(x))) * softmax(x, 0)", lambda x: x.softmax(1) * x.softmax(0)),
        ("transpose(x) @ x", lambda x: x.T @ x),
        ("concat(x, concat(x, x, 0) @ transpose(x) @ x, 0)", lambda x: torch.cat([x, x @ x.T @ x, x @ x.T @ x])),
        ("concat(slice(x, 1, 2, 5), index(x, 1, 5, 0, 5), 1)", lambda x: x[:, [2, 3, 4, 5, 0, 5]]),
        ("reshape(slice(x, 0, 1, 3), 4, 3)", lambda x: x[1:3].reshape(4, 3)),
        ("scatter(x, 0, index(x, 0, 0, 1), 3, 0)", lambda x: x[[1, 1, 2, 0]]),
        ("x", lambda x: x),
    ],
)
def test_functions(load, body, formula):
    x, model = np.random.default_rng(0).standard_normal((4, 6), np.float32), load(network(body))
    expected = formula(torch.tensor(x).double())
    close(model(x), expected)
    close(fs.jit(model, dynamic={0: {0: "rows"}})(x), expected)
    assert not np.shares_memory(model(x), x)


@pytest.mark.parametrize(
    "body, message",
    [("slice(x, 0, 1, 9)", "at least 9"), ("index(x, 0, 1)", "at least 2"), ("x + concat(x, x, 0)", "Cannot add")],
)
def test_a_dynamic_size_neither_broadcasts_nor_shortens_a_slice(load, body, message):
    with pytest.raises(fs.Error, match=message):
        load(network(body))(np.ones((1, 6), np.float32))


@pytest.mark.parametrize("declared, computed", [("float16", "f4"), ("int32", "f4"), ("float64", "f8")])
def test_only_float64_changes_the_arithmetic(load, declared, computed):
    y = load(network("x / 3", dtype=declared))(np.ones((1, 6), np.int8))
    assert y.dtype == computed and y[0, 0] == np.array(1, computed) / 3


def test_calls_that_do_not_fit(load):
    model, x = load(network("reshape(x, 2, 6)", input="2, 6")), np.ones((2, 6))
    for call, message in [
        (lambda: model(x[:1]), r"`x` is a Tensor\[2, 6\], but .* \(1, 6\)"),
        (lambda: model(x, x), "was given 2 arguments"),
        (lambda: model.loss(x), "no `train` method"),
        (lambda: load(SMALL).loss(IDS, GOLD[:1]), r"their labels \(1, 5\)"),
        (lambda: model.optimizer(0.1).init({}), "was given a dict"),
        (lambda: model.kill(0), "no MoE layer"),
        (lambda: load(SMALL + TAGGER), "name one of Small, Tagger"),
        (lambda: load(SMALL, network="Big"), "no network 'Big'"),
        (lambda: fs.ns.load(EXAMPLES / "absent.ns"), "Cannot read"),
    ]:
        with pytest.raises(fs.Error, match=message):
            call()
    assert load(SMALL + TAGGER, network="Tagger").name == "Tagger"


def test_dropout_is_on_only_in_a_step_and_follows_its_number(load):
    model = load(SMALL)
    close(model(IDS), model.weights["words_w"][IDS.astype(int)] @ model.weights["tag_w"])
    state, losses = model.initial_state(), []
    for step in range(2):
        with fs.eager():
            _, state, loss = model.train_step(state, IDS, GOLD, lr=0)
        close(loss, model.loss(IDS, GOLD, key=fs.random.fold_in(fs.random.key(0), step)))
        losses.append(float(loss))
    assert len({*losses, float(model.loss(IDS, GOLD))}) == 3


@pytest.mark.parametrize("text", [SMALL, pytest.param(TAGGER, marks=pytest.mark.slow)], ids=["small", "tagger"])
@pytest.mark.parametrize("fp16", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_step_in_place_is_the_modules_or_changes_nothing(load, text, fp16):
    model = load(text, fp16=fp16)
    entries, state = Entries(model._definition, fp16), model.initial_state()
    program = fs.jit(entries.train_step).compile(*entries.specs("train_step"))
    weights, slots = [w.copy() for w in model.weights.values()], [x.copy() for x in fs.tree.leaves(state)]
    for rows in (9, 1):
        model, state, loss = model.train_step(state, IDS[:rows], GOLD[:rows], lr=0.01)
        assert program(weights, model.alive, slots, np.float32(0.01), IDS[:rows], GOLD[:rows]) == loss
    faults = [(0.01, np.float32([*IDS[1:], id]), GOLD) for id in (-1, 3000, 1.5, np.nan, np.inf, 1e30)]
    for lr, ids, gold in [*faults, (-1, IDS, GOLD), (np.nan, IDS, GOLD), (0.01, IDS, GOLD * np.nan)]:
        with pytest.raises(fs.Error, match="ids|`lr`"):
            program(weights, model.alive, slots, np.float32(lr), ids, gold)
    assert all(map(np.array_equal, [*weights, *slots], [*model.weights.values(), *fs.tree.leaves(state)]))


def test_half_precision_keeps_ids_exact(load):
    model, ids = load(SMALL, fp16=True), IDS + 2989
    exact = load(SMALL)(ids)
    close(model(ids), exact, 5e-3)
    assert model(ids).dtype == np.float32 and not np.array_equal(model(ids), exact)


@pytest.mark.slow
def test_half_precision_skips_an_overflow_and_trains_master_weights(load):
    model, ids = load(SMALL, fp16=True), IDS
    state = {**model.initial_state(), "loss_scale": nn.LossScale(2.0**24)}
    same, state, _ = model.train_step(state, ids, GOLD, lr=0.05)
    assert np.array_equal(same.flat_weights(), model.flat_weights()) and state["loss_scale"].value == 2**23
    for _ in range(150):
        model, state, _ = model.train_step(state, ids, GOLD, lr=0.05)
    assert model.loss(ids, GOLD) < 0.1 and model.weights["tag_w"].dtype == np.float32


@pytest.mark.slow
def test_it_is_a_module_like_any_other(load, tmp_path):
    model = nn.freeze(load(SMALL), "tag_w")
    options = {"loss": nn.cross_entropy, "optimizer": model.optimizer(0.1), "progress": False}
    trained, _ = nn.fit(model, (IDS, GOLD), epochs=100, **options)
    assert trained.loss(IDS, GOLD) < model.loss(IDS, GOLD) / 3
    assert np.array_equal(trained.weights["tag_w"], model.weights["tag_w"])
    nn.save(trained, tmp_path / "model.safetensors")
    assert np.array_equal(nn.load(model, tmp_path / "model.safetensors")(IDS), trained(IDS))


def nsm(magic, flat, tail=b""):
    return struct.pack("<IQ", magic, flat.size) + flat.astype("<f4").tobytes() + tail


def test_checkpoints_have_the_languages_bytes(load, tmp_path):
    path, plain, mixed = tmp_path / "model.nsm", load(SMALL), load(TAGGER).kill(0)
    plain.save_checkpoint(path)
    assert path.read_bytes() == nsm(0x4E534D31, plain.flat_weights())
    mixed.save_checkpoint(path)
    assert path.read_bytes() == nsm(0x4E534D32, mixed.flat_weights(), struct.pack("<IQ4B", 1, 4, 0, 1, 1, 0))
    restored = load(TAGGER, key=fs.random.key(1)).load_checkpoint(path)
    assert restored.expert_count == 2 and np.array_equal(restored(IDS), mixed(IDS))
    path.write_bytes(nsm(0x4E534D31, mixed.flat_weights()))
    assert mixed.load_checkpoint(path).expert_count == 4
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.nsm", "net.ns"]


def test_a_truncated_or_foreign_checkpoint_is_refused(load, tmp_path):
    path, model = tmp_path / "model.nsm", load(TAGGER)
    flat = model.flat_weights()
    whole = nsm(0x4E534D32, flat, struct.pack("<IQ4B", 1, 4, 1, 0, 0, 1))
    tails = {"layers": (2, 4, 1, 1, 1, 1), "room": (1, 3, 1, 1, 1, 1), "no live": (1, 4, 0, 0, 0, 0)}
    for content, message in [
        *((whole[:end], "truncated") for end in (4, 11, 12, 100, -16, -5, -1)),
        *((nsm(0x4E534D32, flat, struct.pack("<IQ4B", *tail)), message) for message, tail in tails.items()),
        (whole[:-1] + b"\2", "neither"),
        (whole + b"\0", "too many"),
        (nsm(0x4E534D31, flat[1:]), "has 1183 weights"),
        (b"", "not an NSM1"),
        (nsm(0x4E534D33, flat), "not an NSM1"),
    ]:
        path.write_bytes(content)
        with pytest.raises(fs.Error, match=message):
            model.load_checkpoint(path)
    with pytest.raises(fs.Error, match="it is a folder"):
        model.load_checkpoint(tmp_path)
    with pytest.raises(fs.Error, match="there is no folder"):
        model.save_checkpoint(tmp_path / "absent" / "model.nsm")


def test_birth_merge_and_kill_reach_the_weights(load):
    model = load(TAGGER)
    grown = model.birth(1, fs.random.key(0))
    up = grown.weights["mix_e1_w"]
    assert grown.expert_count == 4 and 0 < np.abs(up[:3] - up[3]).max((1, 2)).min() <= 0.0101
    merged = grown.merge(2, 0)
    close(merged.weights["mix_e1_w"][2], (up[0] + up[2]) / 2)
    assert merged.kill(3).alive.tolist() == [False, True, True, False]
    with pytest.raises(fs.Error, match="not alive"):
        merged.kill(0)


@pytest.mark.slow
@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("name", ["mlp", "transformer", "experts"])
def test_the_examples_train_at_any_usual_rate(name, fp16):
    first, random = fs.ns.load(EXAMPLES / f"{name}.ns", fp16=fp16), np.random.default_rng(0)
    classes = first.layout[-1].shape[1]
    centres = np.arange(classes) if name == "transformer" else random.uniform(-1, 1, (classes, 16))
    for lr in (1e-3, 1e-2, 3e-2):
        model, state, losses = first, first.initial_state(), []
        for _ in range(300):
            labels = random.integers(classes, size=64)
            noise = 0 if name == "transformer" else random.normal(0, 0.15, (64, 16))
            model, state, loss = model.train_step(state, centres[labels] + noise, np.eye(classes)[labels], lr=lr)
            losses.append(loss)
        assert np.median(losses[-30:]) < 0.1, lr


@pytest.mark.slow
def test_a_step_leaves_its_arguments_and_frozen_weights_and_can_be_traced(load):
    model = nn.freeze(load(SMALL), "tag_w")
    state = model.initial_state()
    before = fs.tree.map(np.copy, (model, state))
    stepped, _, loss = model.train_step(state, IDS, GOLD, lr=0.01)
    assert all(map(np.array_equal, fs.tree.leaves(before), fs.tree.leaves((model, state))))
    assert [name for name, w in stepped.weights.items() if np.array_equal(w, model.weights[name])] == ["tag_w"]
    close(fs.jit(lambda model, state: model.train_step(state, IDS, GOLD, lr=0.01)[2])(model, state), loss)
