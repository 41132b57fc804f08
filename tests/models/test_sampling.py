"""The distribution of each token, beside that of transformers' warpers."""

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import fusile as fs
from fusile.models.sampling import Sampling, choose, weights_of

compiled_weights, compiled_choice = fs.jit(weights_of), fs.jit(choose)


def probabilities(logits, temperature, top_k, top_p):
    scores = TemperatureLogitsWarper(float(temperature))(None, torch.tensor(logits, dtype=torch.float64))
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    scores = TopPLogitsWarper(top_p)(None, scores) if top_p is not None else scores
    return scores.softmax(-1).numpy()


@pytest.mark.parametrize("temperature", [1e-30, 0.3, 1, 4])
@pytest.mark.parametrize("top_k", [None, 0, 1, 40, 1002, 10**12])
def test_the_weights_are_the_probabilities_of_the_warpers(temperature, top_k):
    logits = (np.random.default_rng(0).normal(size=(4, 1003)) * 3 + [[0], [-100], [50], [0]]).astype(np.float32)
    logits[3, ::2] = -np.inf
    for top_p in (None, 0, 0.2, 0.9, 1):
        weights = compiled_weights(logits, Sampling.of(temperature, top_k, top_p))
        wanted = probabilities(logits, temperature, top_k, top_p)
        np.testing.assert_allclose(weights / weights.sum(-1, keepdims=True), wanted, rtol=1e-4, atol=1e-30)


def test_tokens_that_tie_are_kept_together():
    logits = np.full((4, 1003), -5, np.float32)
    logits[:, :4] = 1, 0.0, -0.0, -1
    for sampling in (Sampling.of(1, top_k=2), Sampling.of(1, top_k=4, top_p=0.6), Sampling.of(1e30, top_k=3)):
        assert np.flatnonzero(compiled_weights(logits, sampling)[0]).tolist() == [0, 1, 2]


def test_each_token_takes_its_share_of_the_chances():
    logits = np.array([-9, 1, 0.5, -9, 2, 0, -9], np.float32)
    chances = np.linspace(0, 1 - 2**-53, 4000)
    rows = np.tile(logits, (len(chances), 1))
    tokens = compiled_choice(rows, np.zeros(rows.shape, bool), chances, Sampling.of(0.8, 4, 0.9))
    wanted = probabilities(logits[None], 0.8, 4, 0.9)[0]
    np.testing.assert_allclose(np.bincount(tokens, minlength=7) / len(chances), wanted, atol=1 / len(chances))
    assert set(tokens) == set(np.flatnonzero(wanted))
