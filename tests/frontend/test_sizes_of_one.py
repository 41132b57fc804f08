"""A program for symbolic sizes serves sizes 0 and 1, and one that was traced at size 1 serves the others."""

import numpy as np
import pytest

import fusile as fs

DYNAMIC = {"x": {0: "B", 1: "T"}}


def attention(x):
    batch, length, _ = x.shape
    heads = x.reshape(batch, length, 2, 3).transpose(0, 2, 1, 3)
    scores = np.exp(heads @ heads.swapaxes(-1, -2))
    return (scores / scores.sum(-1, keepdims=True) @ heads).transpose(0, 2, 1, 3).reshape(batch, length, 6)


def block(batch, length):
    return np.random.default_rng(0).random((batch, length, 6))


@pytest.mark.parametrize("example", [fs.Spec(("B", "T", 6), "float64"), block(1, 1)], ids=["spec", "ones"])
def test_attention_takes_any_batch_and_length(example):
    program = fs.jit(attention, dynamic=DYNAMIC).compile(example)
    for sizes in [(1, 1), (0, 2), (2, 0), (1, 4), (3, 1), (3, 4)]:
        np.testing.assert_allclose(program(block(*sizes)), attention(block(*sizes)), strict=True)


def writes_through(x):
    y = x * 2
    y.transpose(1, 0, 2).reshape(-1)[0] = -1
    return y


def returns_both(x):
    y = x * 2
    return y, y.transpose(1, 0, 2).reshape(-1)


def returns_view(x):
    return x, x.transpose(1, 0, 2).reshape(-1)


@pytest.mark.parametrize("function", [writes_through, returns_both, returns_view])
def test_a_view_that_only_size_one_allows_is_made_where_it_shows(function):
    found, expected = fs.jit(function, dynamic=DYNAMIC)(block(1, 3)), function(block(1, 3))
    np.testing.assert_equal(found, expected)
    assert type(found) is not tuple or np.shares_memory(*found)
