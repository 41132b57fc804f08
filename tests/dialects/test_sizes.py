import itertools
import pickle
import random

import pytest

from fusile.dialects import sizes
from fusile.dialects.reindexing import _reshape_source
from fusile.dialects.sizes import evaluate, floor_divide, is_nonnegative, maximum, minimum, substitute, symbol
from fusile.errors import IRError

i, j, N, M = map(symbol, "ijNM")


def random_size(rng, depth):
    """An expression, and a plain function that computes the same."""
    if depth == 0:
        leaf = rng.choice(["N", "M", "N", 1, 2, 3, 8, -1])
        return (symbol(leaf), lambda v: v[leaf]) if isinstance(leaf, str) else (leaf, lambda v: leaf)
    (a, f), (b, g) = random_size(rng, depth - 1), random_size(rng, rng.randrange(depth))
    d = rng.choice([2, 3, 4, 16])
    return rng.choice(
        [
            (a + b, lambda v: f(v) + g(v)),
            (a - b, lambda v: f(v) - g(v)),
            (a * b, lambda v: f(v) * g(v)),
            (a // d, lambda v: f(v) // d),
            (a % d, lambda v: f(v) % d),
            (a // (M + 1), lambda v: f(v) // (v["M"] + 1)),
            (minimum(a, b), lambda v: min(f(v), g(v))),
            (maximum(a, b), lambda v: max(f(v), g(v))),
        ]
    )


@pytest.mark.parametrize("seed", range(10))
def test_simplification_and_proofs_agree_with_arithmetic(seed):
    rng = random.Random(seed)
    for _ in range(40):
        size, function = random_size(rng, 3)
        proved, reread = is_nonnegative(size), sizes.parse(str(size))
        assert pickle.loads(pickle.dumps(size)) == size
        for n, m in itertools.product([0, 1, 2, 7, 33], repeat=2):
            values = {"N": n, "M": m}
            assert evaluate(size, values) == evaluate(reread, values) == substitute(size, values) == function(values)
            assert not proved or function(values) >= 0


def test_equal_polynomials_are_equal():
    assert (N + 1) * (N - 1) == N * N - 1
    assert N - N == 0


def test_loop_ranges_cancel_divisions():
    assert floor_divide(i * (N - 1) + j, N - 1, {"j": N - 1}) == i
    assert floor_divide(8 * i + j, 16, {"j": 8}) == i // 2
    assert floor_divide(8 * i + j, 8, {"j": 9}) != i


def test_a_reshape_divides_only_the_axes_that_it_merges():
    assert _reshape_source((i, j), (N, 4, 5), {"i": N, "j": 20}, (N, 20)) == (i, j // 5, j % 5)


@pytest.mark.parametrize("text", ["N +", "N / 2", "open('x')", "1.5", "N ** 2"])
def test_text_that_is_not_a_size_is_refused(text):
    with pytest.raises(IRError, match="is not a size"):
        sizes.parse(text)
