import copy
import gc
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import fusile as fs
from fusile.backends.triton.runtime.allocator import in_units, size_class
from tests.backends.triton.runtime.plans import count, get, int32, put

MIB = 1 << 20


def test_a_size_class_is_aligned_and_wastes_little():
    for nbytes in [*range(5000), *(2**power + offset for power in range(12, 45) for offset in (-1, 0, 1))]:
        size = size_class(nbytes)
        assert size % 256 == 0 and 0 < size and nbytes <= size <= max(nbytes + 256, nbytes * 1.25)
        assert size_class(size) == size


def test_sizes_are_written_in_units():
    written = [in_units(nbytes) for nbytes in (0, 1023, 1536, 3 << 30, 1 << 50)]
    assert written == ["0 bytes", "1023 bytes", "1.5 KiB", "3.0 GiB", "1024.0 TiB"]


def test_dropped_memory_is_reused_with_no_call_to_the_driver(gpu, device):
    allocations = [device.allocate(nbytes) for nbytes in (0, 0, 1000, 1000)]
    addresses, calls = [each.address for each in allocations], len(gpu.calls)
    assert len(set(addresses)) == 4 and all(address % 256 == 0 for address in addresses)
    for order in ([0, 1, 2, 3], [3, 2, 1, 0]):
        for position in order:
            allocations[position] = None
        allocations = [device.allocate(nbytes) for nbytes in (0, 200, 990, 1024)]
        assert [each.address for each in allocations] == addresses
    assert len(gpu.calls) == calls


def test_reuse_is_in_the_order_of_the_stream(device):
    first, kept = put(device, [1]), device.allocate(4)
    device.copy(kept.address, first.address, 4)
    address, first = first.address, None
    second = put(device, [2])
    assert second.address == address and get(device, kept) == [1]


def test_an_allocation_cannot_be_copied(device):
    with pytest.raises(TypeError, match="one owner"):
        copy.copy(device.allocate(4))


def test_the_cache_is_emptied_to_make_room(gpu, device):
    kept, dropped = device.allocate(4), put(device, range(MIB // 4))
    device.upload(dropped.address, int32(9), 4)
    device.copy(kept.address, dropped.address, 4)
    del dropped
    large = device.allocate(3 * MIB + MIB // 2)
    assert gpu.used == device.allocator.reserved_bytes == large.nbytes + 256 and get(device, kept) == [9]


def test_held_memory_is_let_go_to_make_room(device):
    device.hold(device.allocate(3 * MIB))
    assert device.allocate(2 * MIB).nbytes == 2 * MIB


def test_the_last_of_the_memory_is_not_lost_to_rounding(gpu, device):
    gpu.foreign_allocation(MIB // 4)
    assert device.allocate(gpu.memory - gpu.used).nbytes == 3 * MIB + 3 * MIB // 4


def test_the_cache_leaves_room_for_other_libraries(gpu, device):
    for nbytes in range(1024, MIB // 2, 4096):
        device.allocate(nbytes)
        assert gpu.used <= gpu.memory // 2 + size_class(nbytes)
    assert count(gpu, "Free")


@pytest.mark.parametrize("nbytes", [3 * MIB, 2**64 + 256])
def test_running_out_gives_the_sizes(gpu, device, nbytes):
    gpu.foreign_allocation(MIB)
    kept = put(device, range(MIB // 2))
    words = f"no room for {in_units(nbytes)}. Of its 4.0 MiB, 1.0 MiB are free and fusile's arrays take 2.0 MiB.\nFix:"
    with pytest.raises(fs.Error, match=words) as caught:
        device.allocate(nbytes)
    assert isinstance(caught.value, MemoryError) and get(device, kept)[-1] == MIB // 2 - 1


@pytest.mark.parametrize("length", [1, MIB // 4])
def test_lent_memory_is_not_reused_while_another_stream_may_read_it(gpu, device, length):
    stream, seen = gpu.foreign_stream(), []
    for number in range(30):
        allocation = device.allocate(4 * length)
        device.upload(allocation.address, int32(number), 4)
        allocation.lend()
        device.synchronize()
        gpu.enqueue(stream, lambda address=allocation.address: seen.append(gpu.read(address, 4)))
        del allocation
    gpu.finish()
    assert seen == [int32(number) for number in range(30)]
    if length == 1:
        assert gpu.used == 8 * 256 and count(gpu, "CtxSynchronize", "DeviceSynchronize") == 3


def test_collection_never_calls_the_driver(gpu, device):
    def collect(stream):
        calls = len(gpu.calls)
        cycle.clear()
        gc.collect(0)
        assert len(gpu.calls) == calls and device.allocator.idle_bytes == 256
        device.mark()

    cycle = [device.allocate(4), device.mark()]
    device.capture(collect)
    assert not count(gpu, "EventDestroy")


def test_threads_never_share_a_block(gpu, device):
    taken, clashes, interval = set(), [], sys.getswitchinterval()

    def work():
        for turn in range(300):
            allocation = device.allocate(256 * (turn % 3))
            if allocation.address in taken:
                clashes.append(turn)
            taken.add(allocation.address)
            device.upload(allocation.address, int32(turn), 4) if turn % 20 else device.allocator.empty()
            taken.discard(allocation.address)
        clashes.append("finished")

    threads = [threading.Thread(target=work) for _ in range(4)]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    device.allocator.empty()
    assert clashes == ["finished"] * 4 and gpu.used == device.allocator.reserved_bytes == 0


def test_what_is_alive_at_exit_goes_quietly():
    script = """
import sys
from tests.backends.triton.simulated import simulated
from fusile.backends.triton.runtime.device import open_device
with simulated():
    device = open_device("cuda")
    sys.kept = kept = [device.allocate(4), device.allocate(4), device.mark()]
    kept[0].lend()
    kept.append(kept)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[4], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
