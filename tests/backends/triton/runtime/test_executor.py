import concurrent.futures
import dataclasses

import numpy as np
import pytest

import fusile as fs
from fusile.backends.triton.runtime import executor as executor_module
from fusile.backends.triton.runtime.device import open_device
from fusile.backends.triton.runtime.executor import Executor
from fusile.backends.triton.runtime.plan import Array, Check, Config, Kernel, Launch, Place, Plan
from fusile.errors import CheckFailed
from tests.backends.triton.runtime.plans import OUT, SCALAR, STEP, VECTOR, N, X, chain, count, get, int32, plan, put
from tests.backends.triton.simulated import VENDORS, simulated

pytest.importorskip("triton")


def call(executor, x, step, length=None, offset=0):
    length = x.nbytes // 4 if length is None else length
    (result,) = executor.run([x.address + 4 * offset, int32(step)], {"N": length})
    return result


@pytest.mark.parametrize("architecture", VENDORS)
def test_each_binary_gets_the_parameters_that_it_was_compiled_for(architecture):
    with simulated(architecture) as gpu:
        device = open_device(gpu.vendor)
        x, narrow = put(device, range(100)), chain(1)
        wide = dataclasses.replace(narrow, kernels={"add": dataclasses.replace(narrow.kernels["add"], reach=N * 2**31)})
        executor = Executor(narrow, device)
        for length, offset in [(96, 0), (96, 1), (80, 4), (64, 3)]:
            assert get(device, call(executor, x, 5, length, offset)) == list(range(offset + 5, offset + 5 + length))
        assert count(gpu, "ModuleLoadData") == 2
        assert get(device, call(Executor(wide, device), x, -1)) == list(range(-1, 99))
        assert [launched.variant.is_wide for launched in gpu.launches] == [False] * 4 + [True]


def test_a_kernel_may_have_more_than_48_kib_of_shared_memory():
    source = """
import triton
import triton.language as tl

@triton.jit
def turn(x, out):
    rows, columns = tl.arange(0, 256), tl.arange(0, 128)
    block = tl.load(x + rows[:, None] * 128 + columns[None, :])
    tl.store(out + rows[:, None] * 16 + tl.arange(0, 16)[None, :], tl.dot(block, tl.full((128, 16), 1, tl.float16)))
"""
    kernel = Kernel("turn", ("float16", "float32"), (1,), (), 1, None, (Config((), 8, 1),))
    arrays = (Array("float16", (256, 128), (128, 1)),), (Array("float32", (256, 16), (16, 1)),)
    with simulated("cuda:sm_90") as gpu:
        device = open_device("cuda")
        executor = Executor(Plan(source, (), *arrays, (), {"turn": kernel}, (Launch("turn", (X, OUT)),)), device)
        (result,) = executor.run([gpu.foreign_allocation(np.ones((256, 128), np.float16).tobytes())], {})
        device.synchronize()
        assert set(np.frombuffer(gpu.read(result.address, result.nbytes), np.float32)) == {128}
        assert [shared > 48 << 10 for ((_, _, shared),) in gpu.library.builds.values()] == [True]


def test_a_call_does_not_wait_and_later_ones_do_not_disturb_it(gpu, device):
    executor, x = Executor(chain(3), device), put(device, range(70))
    results = [call(executor, x, step) for step in range(5)]
    assert not gpu.launches and not count(gpu, "Synchronize")
    assert [get(device, result) for result in results] == [list(range(3 * step, 3 * step + 70)) for step in range(5)]


def test_a_repeated_call_makes_no_more_calls_than_it_must(gpu, device):
    executor, x, step = Executor(chain(2), device), put(device, range(8)), put(device, [1])
    for _ in range(2):
        gpu.calls.clear()
        executor.run([x.address, step.address], {"N": 8})
    others = [name for name in gpu.calls if "Launch" not in name]
    assert count(gpu, "LaunchKernel") == 2
    assert others in (["hipGetDevice"], ["cuCtxGetCurrent", "cuCtxSetCurrent", "cuCtxSetCurrent"])


def test_scalars_on_the_host_go_in_one_upload(gpu, device):
    middle = Place("temporary", 0)
    steps = [Launch("add", (X, STEP, middle)), Launch("add", (middle, Place("argument", 2), OUT))]
    executor = Executor(plan(steps, [VECTOR, SCALAR, SCALAR], temporaries=[4 * N]), device)
    x, on_device = put(device, [1, 2]), put(device, [300])
    for first, uploads, expected in [(int32(100), 1, [121, 122]), (on_device.address, 1, [321, 322])] * 2:
        gpu.calls.clear()
        (result,) = executor.run([x.address, first, int32(20)], {"N": 2})
        assert count(gpu, "HtoDAsync") == uploads and get(device, result) == expected


def test_places_are_offset_by_sizes_and_temporaries_are_aligned(gpu, device):
    odd, half = Place("temporary", 1), Array("int32", (2 * N,), (1,))
    steps = [
        Launch("add", places) for places in [(X, STEP, odd), (odd, STEP, OUT), (X, STEP, Place("result", 0, 4 * N))]
    ]
    executor = Executor(plan(steps, results=[half], temporaries=[N, 4 * N, 0]), device)
    x = put(device, range(4))
    assert [get(device, call(executor, x, 10, length)) for length in (3, 1)] == [[20, 21, 22, 10, 11, 12], [20, 10]]
    assert gpu.launches[0].addresses[2] % 256 == 0


def test_an_empty_grid_is_neither_compiled_nor_launched(gpu, device):
    executor = Executor(chain(5), device)
    assert [get(device, executor.run([0, int32(1)], {"N": 0})[0]) for _ in range(4)] == [[]] * 4
    assert executor.profile([0, int32(1)], {"N": 0}) == [0.0] * 5
    assert not gpu.library.builds and not count(gpu, "Launch", "LaunchKernel")


def test_a_plan_with_no_steps_runs(device):
    executor = Executor(plan([], results=[]), device)
    assert [executor.run([0, int32(1)], {"N": 4}) for _ in range(2)] == [[], []]


def test_a_grid_that_is_too_long_is_refused(gpu, device):
    longest = {"cuda": 2**31 - 1, "rocm": 2**24 - 1}[gpu.vendor]
    executor = Executor(plan([Launch("bump", (X,))], [VECTOR], []), device)
    with pytest.raises(fs.Error, match=f"needs {longest + 1:,} programs.*at most {longest:,}.*\nFix: split"):
        executor.run([0], {"N": 64 * longest + 1})


def test_a_config_whose_grid_is_too_long_gives_way_to_another(gpu, device, monkeypatch):
    monkeypatch.setattr(device, "longest_grid", lambda threads: 2)
    assert get(device, call(Executor(chain(1, blocks=(16, 64)), device), put(device, [1] * 100), 1)) == [2] * 100
    assert [launched.programs for launched in gpu.launches] == [2]


def checked():
    """It checks that each of x[0], x[1] and x[2] is not negative, through one flag and one detail."""
    failed, detail, steps = Place("temporary", 0), Place("temporary", 1), []
    for number in range(3):
        steps += [
            Launch("negative", (Place("argument", 0, 4 * number), failed, detail)),
            Check(failed, detail, number + 5),
        ]
    return plan([*steps, Launch("add", (X, STEP, OUT))], temporaries=[1, 8])


def test_the_first_check_that_fails_raises_after_one_download(gpu, device):
    executor = Executor(checked(), device)
    for values, failure in [
        ([1, -2, -3], (6, -2)),
        ([1, 2, 3], None),
        ([1, 2, -9], (7, -9)),
        ([-1, 2, 3], (5, -1)),
    ] * 2:
        x = put(device, values)
        gpu.calls.clear()
        try:
            outcome = call(executor, x, 1)
        except CheckFailed as error:
            outcome = error.number, error.detail
        assert count(gpu, "DtoHAsync") == count(gpu, "Synchronize") == 1
        assert outcome == failure if failure else get(device, outcome) == [2, 3, 4]
        del x, outcome
    assert count(gpu, "GraphLaunch") == 1


def test_profile_times_each_launch_of_one_run(gpu, device):
    gpu.cost = lambda launched: {"negative": 0.5, "add": 2, "note_failure": 9}[launched.variant.kernel.name]
    executor, x, bad = Executor(checked(), device), put(device, [1, 2, 3]), put(device, [1, -2, 3])
    for _ in range(2):
        assert executor.profile([x.address, int32(1)], {"N": 3}) == [0.5, 0.5, 0.5, 2]
    assert len(gpu.launches) == 14
    with pytest.raises(CheckFailed):
        executor.profile([bad.address, int32(1)], {"N": 3})


def test_a_graph_is_made_when_the_addresses_come_round_and_takes_new_scalars(gpu, device):
    executor, x, launched = Executor(chain(4), device), put(device, range(5)), []
    for step in range(5):
        gpu.calls.clear()
        assert get(device, call(executor, x, step)) == list(range(4 * step, 4 * step + 5))
        launched.append((count(gpu, "LaunchKernel"), count(gpu, "GraphLaunch")))
    assert launched == [(4, 0), (4, 0), (4, 1), (0, 1), (0, 1)]
    assert (gpu.live("Graph"), gpu.live("Instance")) == (0, 1)


def test_graphs_follow_addresses_and_sizes_and_are_bounded(gpu, device, monkeypatch):
    monkeypatch.setattr(executor_module, "MAX_GRAPHS", 2)
    monkeypatch.setattr(executor_module, "MAX_SCHEDULES", 2)
    executor, inputs, kept = (
        Executor(chain(4), device),
        [put(device, [base] * 8) for base in (100, 200)],
        device.allocate(4),
    )
    for number, length in [(0, 5), (1, 5), (1, 6), (0, 7), (0, 5)]:
        for _ in range(3):  # Nothing waits, so a graph is dropped while it is still queued.
            result = call(executor, inputs[number], 1, length)
            device.copy(kept.address, result.address + 4 * (length - 1), 4)
            gpu.enqueue(
                device.stream,
                lambda number=number: np.testing.assert_equal(gpu.read(kept.address, 4), int32(104 + 100 * number)),
            )
            del result
    device.synchronize()
    assert count(gpu, "InstantiateWithFlags") == 5 and gpu.live("Instance") == 2 and len(executor._schedules) == 2


def test_addresses_that_never_come_round_in_time_make_no_graph(gpu, device, monkeypatch):
    monkeypatch.setattr(executor_module, "MAX_GRAPHS", 2)
    executor, inputs = Executor(chain(4), device), [put(device, [base]) for base in range(3)]
    assert [get(device, call(executor, x, 1)) for x in inputs * 3] == [[4], [5], [6]] * 3
    assert not count(gpu, "BeginCapture")


def test_a_graph_is_not_used_once_its_memory_has_been_to_the_driver_and_back(gpu, device):
    gpu.recycles = True
    executor, x = Executor(checked(), device), put(device, [1, 2, 3])
    for _ in range(2):
        assert [get(device, call(executor, x, 1)) for _ in range(3)] == [[2, 3, 4]] * 3
        device.allocator.empty()
    assert len({launched.addresses for launched in gpu.launches}) == 5 and count(gpu, "InstantiateWithFlags") == 2


@pytest.mark.parametrize("failing", ["capture", "BeginCapture", "GraphInstantiateWithFlags"])
def test_a_capture_that_fails_costs_only_the_graph(gpu, device, failing):
    gpu.failures = dict.fromkeys(
        [failing, f"cu{failing}", f"hip{failing}", f"cuStream{failing}_v2", f"hipStream{failing}"], 901
    )
    executor, x = Executor(chain(4), device), put(device, [1])
    assert [get(device, call(executor, x, 1)) for _ in range(5)] == [[5]] * 5
    assert count(gpu, "BeginCapture") == 1 and not count(gpu, "GraphLaunch") and not gpu.live("Graph")


def test_modules_and_graphs_go_with_the_executor_but_after_its_work(gpu, device):
    executor, x = Executor(chain(4), device), put(device, [1])
    for _ in range(2):
        call(executor, x, 1)
    result = call(executor, x, 2)
    del executor
    device.mark()
    assert (gpu.live("Module"), gpu.live("Instance")) == (1, 1)
    assert get(device, result) == [9]
    device.synchronize()
    assert (gpu.live("Module"), gpu.live("Instance")) == (0, 0)


@pytest.mark.parametrize("status", [200, 209])
def test_a_binary_that_the_driver_refuses_says_to_update_it(gpu, device, status):
    executor, x = Executor(chain(1), device), put(device, [1])
    gpu.failures = {"cuModuleLoadData": status, "hipModuleLoadData": status}
    with pytest.raises(fs.Error, match="too old for the code.*\nFix: update .* or install an older Triton"):
        call(executor, x, 1)
    assert get(device, call(executor, x, 1)) == [2]


def test_threads_share_an_executor(gpu, device):
    executor = Executor(chain(4, blocks=(64, 128)), device)

    def work(number):
        length = 3 + number % 2
        x = put(device, [number] * length)
        return get(device, call(executor, x, number)) == [5 * number] * length

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(24)))


@pytest.mark.parametrize("architecture", VENDORS)
def test_a_compiled_function_runs_with_its_checks(architecture):
    def rows(table, index):
        picked = table[index]
        return picked / picked.sum(axis=1, keepdims=True)

    table, index = np.arange(1, 41, dtype=np.float32).reshape(8, 5), np.array([7, 0, -2])
    with simulated(architecture) as gpu:
        jitted = fs.jit(rows, target=gpu.vendor)
        for _ in range(3):
            np.testing.assert_allclose(jitted(table, index), rows(table, index), rtol=1e-6)
        with pytest.raises(IndexError, match="8"):
            jitted(table, np.array([1, 8, 2]))
