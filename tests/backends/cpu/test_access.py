import numpy as np
import pytest

import fusile as fs


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(50, 3), (41, 10), (19, 23)])
def test_rows_of_any_length_are_transposed_in_registers(dtype, shape):
    def turned(x):
        inner = x[:, 1:-1]
        return inner.T.copy(), inner.max(axis=1, keepdims=True) - inner

    x = np.random.default_rng(0).integers(100, size=(shape[0], shape[1] + 2)).astype(dtype)
    for ours, theirs in zip(fs.jit(turned)(x), turned(x), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
