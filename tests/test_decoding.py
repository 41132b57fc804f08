"""A product decodes a packed matrix as it reads it, whoever wrote the formula."""

import re

import ml_dtypes
import numpy as np
import pytest

import fusile as fs

COLUMNS, DEPTH = 43, 192
LEVELS = np.linspace(-1, 1, 16, dtype=np.float32) ** 3


def by_row(codes, scales):
    return codes.view(np.int8).astype(np.float32) * scales[:, :1]


def by_group(codes, scales):
    """The subtraction wraps."""
    return ((codes - np.uint8(100)).reshape(COLUMNS, -1, 8) * scales[:, :, None]).reshape(COLUMNS, DEPTH)


def interleaved(codes, scales):
    nibbles = codes[:, : DEPTH // 2, None] >> np.array([0, 4], np.uint8) & 15
    return ((nibbles.reshape(COLUMNS, 6, 32).astype(np.int8) - 8) * scales[:, :6, None]).reshape(COLUMNS, DEPTH)


def signed_nibbles(codes, scales):
    pairs = codes[:, : DEPTH // 2].view(np.int8).reshape(COLUMNS, 6, 1, 16)
    nibbles = pairs << np.arange(4, -1, -4, dtype=np.int8)[:, None] >> 4
    return (nibbles * scales[:, :6, None, None] + scales[:, 6:12, None, None]).reshape(COLUMNS, DEPTH)


def joined(codes, scales):
    pairs = codes[:, : DEPTH // 2].reshape(COLUMNS, 6, 16)
    return (np.concatenate([pairs & 15, pairs >> 4], -1) * scales[:, :6, None]).reshape(COLUMNS, DEPTH)


def signs(codes, scales):
    return np.where(np.unpackbits(codes[:, : DEPTH // 8], axis=1), scales[:, :1], -scales[:, 1:2])


def from_table(codes, scales):
    return LEVELS[codes & 15] * scales[:, :1]


FORMULAS = [by_row, by_group, interleaved, signed_nibbles, joined, signs, from_table]


def operands(rows):
    random = np.random.default_rng(rows)
    codes = random.integers(0, 256, (COLUMNS, DEPTH), np.uint8)
    return random.standard_normal((rows, DEPTH), np.float32), codes, random.standard_normal((COLUMNS, 24), np.float32)


def temporary_bytes(program):
    return int(re.search(r"tile.arena = (\d+)", program.stages["tiled"])[1])


def assert_close(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize("rows", [1, 20, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 7, 1500))])
@pytest.mark.parametrize("decode", FORMULAS)
def test_no_float_copy_is_made(decode, rows):
    def product(x, codes, scales):
        return x @ decode(codes, scales).T

    program = fs.jit(product).compile(*operands(rows))
    assert_close(program(*operands(rows)), product(*operands(rows)))
    assert temporary_bytes(program) < COLUMNS * DEPTH // 8


def test_a_loop_decodes_on_each_turn():
    def repeated(x, codes, scales):
        return fs.fori_loop(
            0, 3, lambda _, y: y + (x + y[:, :1] / 64) @ signed_nibbles(codes, scales).T, x[:, :COLUMNS]
        )

    program = fs.jit(repeated).compile(*operands(2))
    with fs.eager():
        assert_close(program(*operands(2)), repeated(*operands(2)))
    assert temporary_bytes(program) < COLUMNS * DEPTH


@pytest.mark.parametrize("rows", [1, 20])
def test_a_scale_that_is_not_finite_spreads_as_in_numpy(rows):
    x, codes, scales = operands(rows)
    x, codes[:3], scales[:3, 0] = np.abs(x), 0x99, (np.inf, -np.inf, np.nan)
    codes[3, 0], scales[3, 0] = 0x88, np.inf
    with np.errstate(invalid="ignore"):
        expected = x @ interleaved(codes, scales).T
    actual = fs.jit(lambda x, codes, scales: x @ interleaved(codes, scales).T)(x, codes, scales)
    np.testing.assert_array_equal(actual[:, :4], expected[:, :4])


@pytest.mark.parametrize(("stored", "dtype"), [(ml_dtypes.bfloat16, np.float32), (np.float16, np.float64)])
@pytest.mark.parametrize("rows", [2, 40])
def test_narrow_floats_over_several_slabs(stored, dtype, rows):
    random = np.random.default_rng(0)
    x, w = random.standard_normal((rows, 4104)).astype(dtype), random.standard_normal((37, 4104)).astype(stored)
    assert_close(fs.jit(lambda x, w: x @ w.astype(dtype).T)(x, w), x @ w.astype(dtype).T)
