import pytest

from fusile.backends.triton.runtime import compiler, toolchain
from fusile.backends.triton.runtime.device import open_device
from fusile.backends.triton.runtime.executor import Executor
from fusile.backends.triton.runtime.plan import Array, Launch, Place
from tests.backends.triton.runtime.plans import OUT, SOURCE, STEP, VECTOR, N, X, chain, count, get, int32, plan, put
from tests.backends.triton.simulated import simulated

pytest.importorskip("triton")

BLOCKS = 32, 64, 128


class Store(dict):
    def __call__(self, key, build):
        if key not in self:
            self[key] = build()
        return self[key]


def block_of(launched):
    return dict(launched.variant.config.blocks)["BLOCK"]


def steer(gpu, *seconds):
    gpu.cost = lambda launched: seconds[BLOCKS.index(block_of(launched))]


def blocks_run(gpu, executor, length=20):
    """Of each launch that one call makes."""
    x, before = put(executor.device, range(length)), len(gpu.launches)
    assert get(executor.device, executor.run([x.address, int32(1)], {"N": length})[0]) == list(range(1, length + 1))
    return [block_of(launched) for launched in gpu.launches[before:]]


@pytest.mark.parametrize(("seconds", "winner"), [((3, 2, 2.5), 64), ((3, 2.5, 2), 128), ((1.01, 1, 1), 32)])
def test_the_fastest_wins_and_the_likeliest_wins_a_tie(gpu, device, seconds, winner):
    steer(gpu, *seconds)
    executor = Executor(chain(1, blocks=BLOCKS), device)
    assert blocks_run(gpu, executor) == [*BLOCKS * 6, winner]
    assert blocks_run(gpu, executor) == blocks_run(gpu, executor, 21) == [winner]
    assert executor.configs["add"].blocks == (("BLOCK", winner),)
    device.synchronize()
    assert gpu.live("Module") == 1


def test_candidates_stay_loaded_on_a_device_that_keeps_up(gpu, device):
    gpu.keeps_up = True
    assert blocks_run(gpu, Executor(chain(1, blocks=BLOCKS), device)) == [*BLOCKS * 6, 32]


def test_a_slow_first_launch_is_forgiven_and_a_hopeless_candidate_is_dropped(gpu, device):
    gpu.cost = lambda launched: 100 if len(gpu.launches) == 2 else {32: 1.5, 64: 1, 128: 9}[block_of(launched)]
    assert blocks_run(gpu, Executor(chain(1, blocks=BLOCKS), device)) == [*BLOCKS * 2, *BLOCKS[:2] * 4, 64]


def test_a_lone_candidate_is_not_timed(gpu, device, monkeypatch):
    def build(source, variant, *others, real=toolchain.build):
        if variant.config.blocks != (("BLOCK", 64),):
            raise toolchain.DoesNotFit("it is too large")
        return real(source, variant, *others)

    monkeypatch.setattr(toolchain, "build", build)
    assert [blocks_run(gpu, Executor(chain(1, blocks=blocks), device)) for blocks in [(64,), BLOCKS]] == [[64]] * 2
    assert not count(gpu, "EventElapsedTime")


def test_pick_runs_each_candidate_untimed(gpu, device):
    picked = [blocks_run(gpu, Executor(chain(1, blocks=BLOCKS), device, pick=pick)) for pick in range(4)]
    assert picked == [[32], [64], [128], [32]]


def test_a_later_process_builds_only_the_winner():
    store = Store()
    for seconds, launches, builds in [((9, 1, 9), 7, 3), ((1, 9, 9), 1, 1)]:
        with simulated(compiles=False) as gpu:
            steer(gpu, *seconds)
            run = blocks_run(gpu, Executor(chain(1, blocks=BLOCKS), open_device("cuda"), store))
            assert (run[-1], len(run), len(gpu.library.builds)) == (64, launches, builds)


@pytest.mark.parametrize("change", [None, "device", "triton", "text", "other text", "size", "configs", "damage"])
def test_a_winner_is_kept_for_one_kernel_device_triton_and_magnitude(change, monkeypatch):
    store = Store()
    with simulated(compiles=False) as gpu:
        steer(gpu, 9, 1, 9)
        blocks_run(gpu, Executor(chain(1, blocks=BLOCKS), open_device("cuda"), store))
    edits = {"text": ("+ tl.load(step)", "+ 1 * tl.load(step)"), "other text": ("value < 0", "value < 1")}
    source, blocks = SOURCE.replace(*edits.get(change, ("", ""))), BLOCKS[:: 2 if change == "configs" else 1]
    if change == "triton":
        monkeypatch.setattr(compiler, "identity", lambda: "Triton 9")
    if change == "damage":
        store.update(dict.fromkeys(store, b"\xff"))
    with simulated(compiles=False, name="Another" if change == "device" else gpu.name) as gpu:
        steer(gpu, 9, 9, 1)
        executor = Executor(chain(1, blocks=blocks, source=source), open_device("cuda"), store)
        assert blocks_run(gpu, executor, 40 if change == "size" else 30)[-1] == (
            64 if change in (None, "other text") else 128
        )


@pytest.mark.parametrize("is_reversed", [False, True])
def test_timing_leaves_what_a_kernel_writes_alone(gpu, device, is_reversed):
    steer(gpu, 9, 1, 9)
    first = Place("argument", 0, 4 - 4 * N if is_reversed else 0)
    written = Array("int32", (N,), (-1 if is_reversed else 1,), is_written=True)
    steps = [Launch("bump", (first,)), Launch("add", (first, STEP, first))]
    executor, x = Executor(plan(steps, [written, VECTOR], [], blocks=BLOCKS), device), put(device, range(7))
    executor.run([x.address + (20 if is_reversed else 4), x.address + 24], {"N": 5})
    assert get(device, x) == [0, 8, 9, 10, 11, 12, 6] and len(gpu.launches) == 14
    assert {launched.addresses[0] % 256 for launched in gpu.launches} == {4}


def test_each_timed_launch_has_the_real_inputs(gpu, device):
    middle, seen = Place("temporary", 0), []
    steps = [Launch("add", (X, STEP, middle)), Launch("bump", (middle,)), Launch("add", (middle, STEP, OUT))]

    def cost(launched):
        if launched.variant.kernel.name == "bump":
            seen.append(gpu.read(launched.addresses[0], 4))
        return block_of(launched)

    gpu.cost, x = cost, put(device, [100])
    executor = Executor(plan(steps, temporaries=[4 * N], blocks=(32, 128)), device)
    assert get(device, executor.run([x.address, int32(10)], {"N": 1})[0]) == [121]
    assert seen == [int32(111)] * 5


def test_with_no_room_to_time_them_the_likeliest_runs_and_nothing_is_kept(gpu, device):
    store, x = Store(), put(device, [1] * 20)
    executor = Executor(plan([Launch("bump", (X,))], [VECTOR], [], blocks=BLOCKS), device, store)
    gpu.foreign_allocation(gpu.memory - gpu.used)
    executor.run([x.address], {"N": 20})
    assert get(device, x) == [2] * 20 and [block_of(launched) for launched in gpu.launches] == [32] and not store
