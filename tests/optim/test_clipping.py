import ml_dtypes
import numpy as np
import pytest

from fusile import nn, optim
from tests.optim.common import assert_close, both_ways, draws, run, torch_on_one_thread


@both_ways
@pytest.mark.parametrize("limit", [0.0, 0.5, 100.0])
def test_clipping_follows_pytorch(wrap, limit):
    torch, (grads,) = torch_on_one_thread(), draws(1, w=(4, 3), b=(3,), empty=(0,))
    tensors = {path: torch.tensor(g, requires_grad=True) for path, g in grads.items()}
    for path, tensor in tensors.items():
        tensor.grad = torch.tensor(grads[path])
    norm = torch.nn.utils.clip_grad_norm_(tensors.values(), limit)
    assert_close(wrap(optim.global_norm)(grads), norm.numpy())
    assert_close(wrap(optim.clip_by_global_norm)(grads, limit), {path: t.grad.numpy() for path, t in tensors.items()})


@both_ways
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_the_largest_gradients_do_not_overflow(wrap, dtype):
    largest = ml_dtypes.finfo(dtype).max
    clipped = wrap(optim.clip_by_global_norm)([np.full(3, largest), np.array(-largest)], 1)
    assert all(g.dtype == dtype for g in clipped)
    np.testing.assert_allclose(np.hstack(clipped).astype(float), [0.5, 0.5, 0.5, -0.5], rtol=1e-14)
    np.testing.assert_allclose(optim.global_norm(np.full(4, largest / 4, dtype)), float(largest) / 2, rtol=1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_values(dtype):
    assert optim.global_norm({}) == 0 and not optim.clip_by_global_norm(np.zeros(2, dtype), 1).any()
    assert optim.global_norm(np.array([1, np.inf], dtype)) == np.inf
    assert np.isnan(optim.clip_by_global_norm(np.array([1, np.nan], dtype), 1)).all()


@both_ways
def test_the_wrapper_counts_only_what_trains(wrap):
    class Pair(nn.Module):
        first: np.ndarray
        second: np.ndarray

    model, grads = nn.freeze(Pair(np.zeros(2), np.zeros(2)), "second"), Pair(np.array([3.0, 4]), np.full(2, 100.0))
    new, _ = run(optim.Clipped(optim.SGD(1), 1), model, [grads], wrap)
    assert_close(new, Pair(np.array([-0.6, -0.8]), np.zeros(2)), 1e-6)
    assert optim.global_norm(nn.freeze(grads, "second")) == 5
