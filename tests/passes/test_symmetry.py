"""A matrix times its own transpose."""

import numpy as np
import pytest

import fusile as fs
from tests.oracle import assert_same, sample


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda a: a.T @ a, 2),
        (lambda a: np.einsum("ik,jk->ji", a, a), 2),
        (lambda a: a @ a, 1),
        (lambda a: a.T @ (a + 1), 1),
    ],
)
def test_only_a_symmetric_product_is_mirrored(function, products):
    a = sample((401, 401))
    program = fs.jit(function).compile(a)
    assert program.stages["fused"].count('"fusile.contract"') == products
    assert_same(program(a), function(a))
