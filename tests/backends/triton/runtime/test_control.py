"""Loops and branches on the simulated driver."""

import concurrent.futures

import pytest

from fusile.backends.triton.runtime import executor as executor_module
from fusile.backends.triton.runtime import stretches
from fusile.backends.triton.runtime.executor import Executor
from fusile.backends.triton.runtime.plan import Check, For, If, Launch, Place, While
from fusile.dialects.sizes import symbol
from fusile.errors import CheckFailed
from tests.backends import random_flow
from tests.backends.triton.runtime.plans import STEP, N, X, count, get, int32, plan, put
from tests.backends.triton.simulated import VENDORS, simulated

pytest.importorskip("triton")

FLAG, DETAIL = Place("temporary", 0), Place("temporary", 1)
ADD, BUMP = Launch("add", (X, STEP, X)), Launch("bump", (X,))


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setattr(stretches, "UNROLLED", 4)


def negative(index):
    return Launch("negative", (Place("argument", 0, 4 * index), FLAG, DETAIL))


def checked(index):
    return negative(index), Check(FLAG, DETAIL, index)


def executor_of(device, *steps, **options):
    return Executor(plan(steps, results=[], temporaries=[1, 8], **options), device)


def run(executor, values, step=1):
    """What `values` become, or the check that fails."""
    x = put(executor.device, values)
    try:
        executor.run([x.address, int32(step)], {"N": len(values)})
    except CheckFailed as failure:
        return failure.number, failure.detail
    return get(executor.device, x)


def test_a_counted_loop_never_waits_and_replays_several_turns_as_a_graph(gpu, device):
    executor, x = executor_of(device, For(22, (ADD,))), put(device, [0])
    for launches, graphs in [(3 * 4 + 2, 3), (2, 5)]:
        gpu.calls.clear()
        executor.run([x.address, int32(3)], {"N": 1})
        assert (count(gpu, "LaunchKernel"), count(gpu, "GraphLaunch")) == (launches, graphs)
        assert not count(gpu, "Synchronize")
    assert get(device, x) == [2 * 22 * 3]


def test_loops_nest_and_may_have_no_turns(device):
    executor = executor_of(device, For(N - 1, (For(N, (ADD,)), BUMP)), For(10**18, ()))
    assert [run(executor, [0] * length, 10)[0] for length in (1, 2, 5)] == [0, 21, 204]


def test_a_while_loop_waits_once_for_each_test(gpu, device):
    executor = executor_of(device, While((negative(0),), FLAG, (ADD, BUMP, BUMP)))
    for start, turns, graphs in [(-20, 7, 5), (4, 0, 0), (-1, 1, 1)]:
        gpu.calls.clear()
        assert run(executor, [start]) == [start + 3 * turns]
        assert (count(gpu, "Synchronize"), count(gpu, "GraphLaunch")) == (turns + 2, graphs)


def test_a_branch_is_tuned_when_it_is_first_taken(gpu, device):
    executor = executor_of(device, negative(0), If(FLAG, (BUMP,), (ADD,)), blocks=(32, 64))
    assert run(executor, [5], 10) == [15] and set(executor.configs) == {"negative", "add"}
    assert run(executor, [-5], 10) == [-4] and "bump" in executor.configs
    gpu.launches.clear()
    assert (run(executor, [-2]), run(executor, [2], 7), len(gpu.launches)) == ([-1], [9], 4)


def test_the_check_that_fails_first_in_time_is_reported_after_one_wait(gpu, device):
    executor = executor_of(device, For(6, (ADD, *checked(0), *checked(1))))
    for values, outcome in [([9, 5], (1, -1)), ([2, 5], (0, -2)), ([12, 12], [0, 0])]:
        gpu.calls.clear()
        assert run(executor, values, -2) == outcome
        assert count(gpu, "Synchronize") == 1 + isinstance(outcome, list)


def test_a_failed_check_ends_a_while_loop(device):
    assert run(executor_of(device, While((negative(0),), FLAG, (ADD, *checked(1)))), [-1, 3], -1) == (1, -1)


def test_ctrl_c_ends_a_while_loop_and_spoils_nothing(gpu, device, monkeypatch):
    executor, download, waits = executor_of(device, While((negative(0),), FLAG, (ADD,))), device.download, [1] * 5

    def interrupted(*arguments):
        if not waits:
            raise KeyboardInterrupt
        waits.pop()
        download(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(device, "download", interrupted)
        run(executor, [-1], 0)
    assert run(executor, [-7], 2) == [1]


def test_a_profile_sums_the_turns_of_each_launch(gpu, device, monkeypatch):
    monkeypatch.setattr(executor_module, "_MOST_MARKS", 3)
    gpu.cost = lambda launched: {"negative": 0.5, "add": 2, "bump": 3}[launched.variant.kernel.name]
    executor = executor_of(device, For(5, (ADD,)), While((negative(0),), FLAG, (ADD,)), If(FLAG, (ADD,), (BUMP,)))
    for _ in range(2):
        x = put(device, [-7])
        assert executor.profile([x.address, int32(1)], {"N": 1}) == [10, 1.5, 4, 0, 3]


def test_threads_take_turns_inside_their_loops(device):
    executor = executor_of(device, While((negative(0),), FLAG, (For(3, (ADD,)),)))
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda n: run(executor, [-3 * n, 0]), range(6)))
    assert found == [[0, 3 * n] for n in range(6)]


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_agree_with_the_interpreter(seed):
    with simulated(VENDORS[seed % 2], compiles=False) as gpu:
        random_flow.check_seed(seed, gpu.vendor)


@pytest.mark.slow
@pytest.mark.parametrize("target", VENDORS)
def test_many_random_programs_agree_with_the_interpreter(target):
    for seed in range(6, 200):
        with simulated(target, compiles=seed < 12) as gpu:
            random_flow.check_seed(seed, gpu.vendor)


def test_a_loop_with_a_counter_launches_each_turn_where_that_says(device):
    turn = symbol("_turn0")
    found = Launch("negative", (Place("argument", 0, 4 * turn), FLAG, DETAIL))
    executor = executor_of(device, For(3, (For(turn + 1, (ADD,)), found, Check(FLAG, DETAIL, 7)), "_turn0"))
    for _ in range(2):
        assert run(executor, [-1, -3, -6, -9]) == [5, 3, 0, -3]
    assert run(executor, [-1, -3, -8, -9]) == (7, -2)
