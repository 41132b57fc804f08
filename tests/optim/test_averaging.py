import ml_dtypes
import numpy as np
import pytest

import fusile as fs
from fusile import optim
from tests.backends.triton.simulated import VENDORS, simulated
from tests.optim.common import assert_close, both_ways, draws, run, torch_on_one_thread


class Jump:
    """An optimizer with no base class, which goes wherever the gradient says."""

    def init(self, model):
        return ()

    def update(self, model, grads, state):
        return grads, state


@both_ways
@pytest.mark.parametrize(("decay", "start"), [(0.8, 0), (None, 0), (0.8, 2), (None, 3)])
def test_averages_follow_pytorch(wrap, decay, start):
    torch, (model, *visited) = torch_on_one_thread(), draws(8)
    swa, source = torch.optim.swa_utils, torch.nn.ParameterDict({"w": torch.tensor(model["w"])})
    theirs = swa.AveragedModel(source, multi_avg_fn=decay and swa.get_ema_multi_avg_fn(decay))
    for point in visited[start:]:
        source["w"].data = torch.tensor(point["w"])
        theirs.update_parameters(source)
    model, state = run(optim.Averaged(Jump(), decay, start_step=start), model, visited, wrap)
    assert_close(model, visited[-1])
    expected = np.mean([point["w"] for point in visited[start:]], 0) if decay is None else theirs.module["w"].data
    assert_close(wrap(optim.averaged_model)(model, state)["w"], np.asarray(expected))


def test_halves_are_averaged_in_float32():
    one = np.ones(1, ml_dtypes.bfloat16)
    model, state = run(optim.Clipped(optim.Averaged(Jump()), 10), one, [one] + [one + one] * 100)
    average = optim.averaged_model(model, state)
    assert average.dtype == one.dtype and average == np.array(2 - 0.999**100, one.dtype)


def test_the_average_shares_no_memory():
    model = np.ones(3)
    state = optim.Averaged(Jump()).init(model)
    for other in (model, optim.averaged_model(model, state)):
        assert not np.shares_memory(other, state["average"][""])


def test_a_state_from_elsewhere_is_refused():
    model, optimizer = {"w": np.ones(3)}, optim.Averaged(Jump())
    with pytest.raises(fs.Error, match="holds no average"):
        optim.averaged_model(model, optim.SGD().init(model))
    with pytest.raises(fs.Error, match=r"\(1,\) for `w`"):
        optim.averaged_model(model, optimizer.init({"w": np.ones(1)}))
    with pytest.raises(fs.Error, match="no average for `w`"):
        optimizer.update(model, model, optimizer.init({}))


def test_the_average_of_a_model_on_a_gpu():
    model, optimizer = {"w": np.ones(3, np.float32)}, optim.Averaged(optim.Muon())
    with simulated(VENDORS[0], compiles=False):
        state = fs.to_device(optimizer.init(fs.to_device(model)))
        assert_close(optim.averaged_model(fs.to_device(model), state), model)
