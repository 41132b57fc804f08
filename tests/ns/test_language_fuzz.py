"""No text gets anything but a located fault out of the parser and the checker, and what checks also runs."""

import random
import re

import numpy as np
import pytest

import fusile as fs
import fusile.ns
from fusile.importers.ns.checker import check
from fusile.importers.ns.faults import InvalidSource
from fusile.importers.ns.parser import parse

LAYERS = """
    layer fc = Dense(in: Width, out: 4, activation: Softmax)
    layer up = Linear(in: 4, out_features: 2 * 4, activation: "leaky_relu")
    layer drop = Dropout(rate: 0.25)
    layer norm = LayerNorm()
    layer words = Embedding(vocab_size: 4, d_model: 4)
    layer look = Attention(d_model: Width, num_heads: 2, causal: true)
    layer mix = MoE(d_model: 4, experts: 3, ffn_dim: 6, initial_experts: 2)
"""
VALID = f"""
type Rows = Dynamic; type Width = Eight; type Eight = 8 /* all */
network Net {{
    input: Tensor[Rows, Width] float32
    output: Tensor[B, 4]
    {LAYERS}
    forward(x) -> Tensor[B, C] {{
        var h: Tensor[Rows, F] = x + (x -> look -> norm) * -0.5 // residual
        h = scatter(h, 1, index(h, -1, 0, 3), 1, 2)
        let r = reshape(concat(slice(h, 1, 0, 4), h @ fc, 1), Rows, -1)
        return r -> drop -> fc -> mix
    }}
    train(x, y: Tensor[Rows, 4]) -> float32 {{
        grad {{ let z = softmax(forward(x), 1) @ transpose(words) }}
        return cross_entropy(dropout(z, 0.1), y) / 2
    }}
}}
"""
TOKENS = re.findall(r'//.*\n|/\*.*?\*/|"\w*"|[\w.]+|->|\S', VALID)
ODDITIES = [*"\"'\\\0é\ud800#", "/*", "0", "-1", "1e999", "1e-999", "9" * 25, "2147483647", "fp8", "true", "Tensor[]"]
VOCABULARY = [*dict.fromkeys(TOKENS), *ODDITIES]
ATOMS = [token for token in VOCABULARY if token[-1].isalnum()]


class Traced(BaseException):
    pass


def sweep(default, slow):
    return pytest.mark.parametrize(
        "seeds", [range(default), pytest.param(range(default, slow), marks=pytest.mark.slow)]
    )


def mutated(rng):
    tokens = list(TOKENS)
    for _ in range(rng.randint(1, 4)):
        at, other = rng.randrange(len(tokens)), rng.randrange(len(tokens))
        if rng.random() < 0.8:  # A word for a word mostly parses, and so reaches the checker.
            tokens[rng.choice([n for n, token in enumerate(tokens) if token[-1].isalnum()])] = rng.choice(ATOMS)
        else:
            tokens[at : at + rng.randint(0, 2)] = rng.choice([[], [rng.choice(VOCABULARY)], tokens[other : other + 6]])
    return " ".join(tokens)


def soup(rng):
    return " ".join(TOKENS[: rng.randrange(len(TOKENS))] + rng.choices(VOCABULARY, k=rng.randrange(30)))


def damaged(rng):
    data = bytearray(VALID.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])))
    data[rng.randrange(rng.choice([4, len(data)]))] = rng.randrange(256)
    return bytes(data[: rng.choice([None, rng.randrange(len(data))])])


def statement(rng, names):
    """A binding that has a fair chance of checking."""
    a, b = rng.choice(names[-3:]), rng.choice([*names, "fc", "up", "words", "2"])
    axis, i, j = rng.randint(-1, 2), rng.randint(-2, 3), rng.randint(0, 8)
    sizes = ", ".join(rng.choices(["-1", "Dynamic", "1", "2", "4", "8", "16"], k=rng.randint(1, 3)))
    function = rng.choice("relu leaky_relu gelu sigmoid tanh swish softmax dropout identity transpose -".split())
    choices = [
        f"{a} {rng.choice('+-*@')} {b}",
        f"{b} {rng.choice('+-*@')} {a}",
        f"{a} / (1 + sigmoid({b}))",
        *(f"{x} -> {rng.choice(['fc', 'up', 'drop', 'norm', 'look', 'mix'])}" for x in (a, a, b)),
        "index(x, 1, 0) * 0 -> words",
        f"{function}({rng.choice([a, b])})",
        f"softmax({a}, {axis})",
        f"cross_entropy({a}, softmax(tanh({b})))",
        f"concat({a}, {b}, {axis})",
        f"reshape({rng.choice([a, b])}, {sizes})",
        f"slice({a}, {axis}, {i}, {j})",
        f"index({a}, {axis}, {i}, {j})",
        f"scatter({a}, {axis}, index({b}, {axis}, 0, 0), {i}, {j})",
    ]
    return f"let v{len(names)} = {rng.choice(choices)}\n"


def program(rng):
    """A network that checks, grown a statement at a time."""
    head = f"type Width = 8 network Net {{ input: Tensor[4, Width] {LAYERS} forward(x) {{\n"
    names, source = ["x"], None
    while len(names) < 6:
        line, name = statement(rng, names), f"v{len(names)}"
        try:
            network = check(parse(source := f"{head}{line} return {name} }} }}"))["Net"]
        except InvalidSource:
            continue
        head, names = head + line, [*names, name]
    return source, network


def traced_shape(model, x):
    """Stops at the end of the trace, which is a small part of a compile."""

    def stop(x):
        raise Traced(model(x).shape)

    with pytest.raises(Traced) as caught:
        fs.jit(stop)(x)
    return caught.value.args[0]


def test_the_text_that_is_mutated_is_valid():
    assert check(parse(" ".join(TOKENS)))["Net"].output.shape == (None, 4)


@sweep(50, 1200)
@pytest.mark.parametrize("generate", [mutated, soup, damaged])
def test_any_text_checks_or_has_located_faults(generate, seeds):
    for seed in seeds:
        source = generate(random.Random(seed))
        try:
            assert check(parse(source))
        except InvalidSource as error:
            assert re.fullmatch(r".*:(\n  [1-9]\d*:[1-9]\d*  \S.*)+", str(error)), source
            str(error).encode()


@sweep(15, 400)
def test_what_checks_traces_to_the_checked_shape(seeds, tmp_path):
    for seed in seeds:
        source, network = program(random.Random(seed))
        (tmp_path / "net.ns").write_text(source)
        model, x = fusile.ns.load(tmp_path / "net.ns"), np.ones((4, 8), np.float32)
        assert model(x).shape == traced_shape(model, x) == network.output.shape, source
