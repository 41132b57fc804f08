import numpy as np
import pytest
import torch

import fusile as fs
from benchmarks import perplexity as benchmark
from fusile.models import evaluation, from_pretrained, perplexity
from tests.models import tiny


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    reference = tiny.saved(folder, "gpt2", n_layer=1)
    return from_pretrained(folder), reference


def test_one_window_gives_the_loss_of_transformers(models, target):
    tokens = tiny.tokens(2, 9)
    expected = models[1](torch.tensor(tokens), labels=torch.tensor(tokens)).loss.exp().item()
    assert perplexity(models[0], tokens, target=target) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("length", "window", "stride"), [(2, 48, 48), (50, 48, 48), (25, 8, 8), (30, 8, 3), (5, 1, 1)])
def test_each_token_is_scored_once_in_the_first_window_that_reaches_it(models, monkeypatch, length, window, stride):
    monkeypatch.setattr(evaluation, "_LOGIT_ROWS", 5)
    tokens, terms = tiny.tokens(1, length), []
    for position in range(1, length):
        start = next(start for start in range(0, length, stride) if position <= start + window)
        logits = torch.tensor(tiny.logits(models[1], tokens[:, start:position])[0, -1])
        terms.append(-logits.log_softmax(0)[tokens[0, position]].item())
    options = {} if window == tiny.CONTEXT else {"window": window, "stride": stride}
    assert perplexity(models[0], tokens[0].tolist(), **options) == pytest.approx(np.exp(np.mean(terms)), rel=1e-5)


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ("text", {}, "tokenizer"),
        ([1], {}, "at least 2 tokens"),
        ([[1, 2], [3]], {}, "differ in length"),
        ([1.0, 2.0], {}, "integers"),
        ([1, 2, 67], {}, "67"),
        ([1, -100], {}, "-100"),
        ([1, 2], {"window": 49}, "context is 48"),
        ([1, 2], {"window": 4, "stride": 5}, "skip tokens"),
        ([1, 2], {"stride": 0}, "at least 1"),
    ],
)
def test_bad_arguments_are_refused(models, tokens, options, message):
    with pytest.raises(fs.Error, match=message):
        perplexity(models[0], tokens, **options)


@pytest.mark.pretrained
def test_the_benchmark_finds_that_eight_bits_cost_little(capsys):
    benchmark.main(["distilbert/distilgpt2", "--schemes", "q8_0", "--tokens", "129"])
    label, _, _, change = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert label == "q8_0" and 0 < abs(float(change.rstrip("%"))) < 3
