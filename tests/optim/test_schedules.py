import numpy as np
import pytest

import fusile as fs
from fusile import optim
from tests.optim.common import assert_close, both_ways, run, torch_on_one_thread


@both_ways
@pytest.mark.parametrize(
    ("schedule", "name", "arguments"),
    [
        (optim.constant_schedule(2), "ConstantLR", (1,)),
        (optim.linear_schedule(2, 5, end=0.5), "LinearLR", (1, 0.25, 5)),
        (optim.cosine_schedule(2, 9, end=0.5), "CosineAnnealingLR", (9, 0.5)),
        (optim.exponential_schedule(2, 2, factor=0.25), "ExponentialLR", (0.5,)),
        (optim.step_schedule(2, 3, factor=0.1), "StepLR", (3, 0.1)),
        (optim.piecewise_schedule([2, 1, 0.5], [2, 7]), "MultiStepLR", ([2, 7], 0.5)),
        (optim.warmup_schedule(2, 4, start=0.5), "LinearLR", (0.25, 1, 4)),
    ],
    ids=str,
)
def test_schedules_follow_pytorch(wrap, schedule, name, arguments):
    torch = torch_on_one_thread()
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 2.0)
    scheduler, ours = getattr(torch.optim.lr_scheduler, name)(optimizer, *arguments), wrap(schedule)
    for step in range(10):
        assert_close(ours(step), np.float64(scheduler.get_last_lr()[0]))
        optimizer.step()
        scheduler.step()


@both_ways
def test_schedules_join_and_take_many_steps_at_once(wrap):
    warm = optim.warmup_schedule(optim.cosine_schedule(4, 2, end=2), 2)
    joined = optim.piecewise_schedule([warm, lambda step: 1 / (step + 1), 7], [6, 8])
    assert_close(wrap(joined)(np.arange(9)), np.array([0, 2, 4, 3, 2, 2, 1, 0.5, 7]))


def test_edges():
    assert optim.warmup_schedule(3, 0)(0) == 3 and optim.cosine_schedule(1, 10, end=0.1)(10**12) == 0.1
    assert optim.constant_schedule(1)(np.arange(2)).tolist() == optim.piecewise_schedule([1], [])([0, 1]).tolist()
    assert (
        repr(optim.warmup_schedule(optim.constant_schedule(1), 5)) == "warmup_schedule(constant_schedule(1.0), 5, 0.0)"
    )


def test_the_first_update_is_step_0():
    assert run(optim.SGD(optim.piecewise_schedule([1, 10], [1])), np.zeros(1), [np.ones(1)] * 3)[0] == -21


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: optim.cosine_schedule(0.1, 0), "`steps` must be at least 1"),
        (lambda: optim.linear_schedule(100, 0.1), "`steps` must be an integer"),
        (lambda: optim.step_schedule(1, 1, factor=-1), "`factor`"),
        (lambda: optim.piecewise_schedule([1, 2], [1, 2]), "one more piece"),
        (lambda: optim.piecewise_schedule([1, 2], 5), "`boundaries` must be a list"),
        (lambda: optim.piecewise_schedule([1, 2, 3], [2, 1]), "rising order"),
        (lambda: optim.piecewise_schedule([1, None], [2]), r"`pieces\[1\]` must be a number"),
    ],
)
def test_a_bad_setting_is_named(build, message):
    with pytest.raises(fs.Error, match=message):
        build()
