"""A gather from a short table permutes registers, and gives what any gather does."""

import numpy as np
import pytest

import fusile as fs


def lookup(table, indices):
    return table[..., indices]


CASES = [((16,), "float32", 67), ((3, 21), "int32", 43), ((2,), "uint32", 3)]
MORE = [((length,), "float32", count) for length in (1, 5, 8, 9, 17, 24, 25, 32, 33) for count in (2, 100)]


@pytest.mark.parametrize(("shape", "dtype", "count"), CASES + [pytest.param(*x, marks=pytest.mark.slow) for x in MORE])
def test_any_bits_are_looked_up(shape, dtype, count):
    random = np.random.default_rng(0)
    table, indices = (
        random.integers(0, 2**32, shape, np.uint32).view(dtype),
        random.integers(-shape[-1], shape[-1], count),
    )
    assert fs.jit(lookup)(table, indices).tobytes() == lookup(table, indices).tobytes()


@pytest.mark.parametrize(("machine", "register"), [("cpu:avx2", "ymm"), ("cpu:avx512", "zmm")])
def test_a_codebook_in_a_product_is_permuted_and_needs_no_check(machine, register):
    def product(x, codes, levels):
        return x @ levels[np.stack([codes & 15, codes >> 4], 1).reshape(32, 128)].T

    specs = fs.Spec((1, 128), "float32"), fs.Spec((32, 64), "uint8"), fs.Spec((16,), "float32")
    program = fs.jit(product).compile(*specs, target=machine)
    assert len(program.kernels) == 1
    assert any("vperm" in line and register in line for line in program.stages["asm"].splitlines())


@pytest.mark.parametrize(
    "field",
    [
        lambda x: x & 31,
        lambda x: x >> 3,
        lambda x: x.view(np.int8) >> 1,
        lambda x: x.view(np.int8) & -2,
        lambda x: (x & 254).astype(np.int8),
        lambda x: np.concatenate([x & 15, x]),
    ],
)
def test_a_field_that_may_be_too_wide_is_still_checked(field):
    with pytest.raises(IndexError):
        fs.jit(lambda table, x: table[field(x)])(np.zeros(16, np.float32), np.array([159, 1], np.uint8))
