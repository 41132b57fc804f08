import numpy as np
import pytest

import fusile as fs
from fusile import nn
from tests.nn import pytorch
from tests.nn.pytorch import assert_close, both_ways, check_against, load_torch

X = np.random.default_rng(0).normal(size=(2, 2, 3, 8)).astype(np.float32)


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_complex_rotation_at_large_positions(interleaved):
    torch, positions = load_torch(), np.array([[[0, 1, 7]], [[4097, 1_000_003, 2**24 + 1]]])

    def theirs(x):
        angles = torch.tensor(positions[..., None] / 500 ** (np.arange(0, 8, 2) / 8))
        pairs = x.unflatten(-1, (4, 2)) if interleaved else x.unflatten(-1, (2, 4)).mT
        turned = torch.view_as_real(torch.view_as_complex(pairs.double().contiguous()) * torch.exp(1j * angles))
        return (turned if interleaved else turned.mT).flatten(-2).float()

    check_against(lambda x: nn.rotary(x, positions, 500, interleaved), theirs, [X])


@both_ways
def test_scores_depend_only_on_distance(wrap):
    q, k = X

    def scores(start):
        return nn.rotary(q, start + np.arange(3)) @ nn.rotary(k, start).mT

    assert_close(wrap(scores)(5_000_000), scores(0))


def test_halves():
    pytorch.check_halves(lambda x: nn.rotary(x, np.array([0, 300, 70_000])), X)


@both_ways
def test_misuse(wrap):
    for x, positions, words in [
        (X[..., :7], 0, "even number of features"),
        (X, np.arange(4), "cannot match positions"),
        (X, np.zeros((2, 3), int), r"\(batch, 1, T\)"),
        (X > 0, 0, "takes floats"),
    ]:
        with pytest.raises(fs.Error, match=words):
            wrap(nn.rotary)(x, positions)
