import itertools
import os
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest

import fusile as fs
from fusile.backends.triton.runtime import device as device_module
from fusile.backends.triton.runtime.device import list_devices, open_device
from tests.backends.triton.runtime.plans import count, get, int32, put
from tests.backends.triton.simulated import VENDORS, simulated


class Owner:
    pass


@pytest.mark.parametrize("architecture", VENDORS)
def test_devices_are_listed_without_being_opened(architecture):
    with simulated(architecture, memory=12345, devices=2) as gpu:
        name = architecture.partition(":")[2]
        assert list_devices(gpu.vendor) == [(f"Simulated GPU {ordinal}", name, 12345, 12) for ordinal in range(2)]
        assert not count(gpu, "Retain", "SetDevice") and not gpu.objects
        second = open_device(gpu.vendor, 1)
        assert second is open_device(gpu.vendor, 1) and second is not open_device(gpu.vendor)
        assert (second.name, second.ordinal, str(second.architecture)) == ("Simulated GPU 1", 1, architecture)


@pytest.mark.parametrize("architecture", VENDORS)
@pytest.mark.parametrize(("devices", "ordinal"), [(0, 0), (1, 1), (1, -1), (1, 2**32)])
def test_no_device_says_what_to_check(architecture, devices, ordinal):
    with simulated(architecture, devices=devices) as gpu, pytest.raises(fs.Error, match="(?s)is no .*_VISIBLE_DEVICES"):
        open_device(gpu.vendor, ordinal)


@pytest.mark.parametrize(("found", "used"), [("sm_80", "sm_80"), ("sm_87", "sm_86"), ("sm_89", "sm_89")])
def test_a_later_sm_8x_runs_what_is_built_for_an_earlier(found, used):
    with simulated(f"cuda:{found}"):
        device = open_device("cuda")
        assert (device.attributes.architecture, device.architecture.name) == (found, used)


@pytest.mark.parametrize("architecture", ["cuda:sm_75", "cuda:sm_91", "cuda:sm_800", "rocm:gfx906"])
def test_an_unknown_architecture_is_named(architecture):
    with simulated(architecture) as gpu, pytest.raises(fs.Error, match=f"{gpu.architecture}.\nFix: use a GPU that is"):
        open_device(gpu.vendor)


@pytest.mark.parametrize("architecture", VENDORS)
def test_each_thread_keeps_the_device_that_another_library_selected(architecture):
    with simulated(architecture, devices=3) as gpu:
        device, seen = open_device(gpu.vendor, 1), []

        def use(selected):
            if selected is not None:
                gpu.library.thread.ordinal = selected
            before = gpu.library.current
            with pytest.raises(MemoryError):
                device.allocate(1 << 40)
            seen.append((get(device, put(device, [1, 2])), gpu.library.current == before))

        for selected in (None, 1, 2):
            thread = threading.Thread(target=use, args=[selected])
            thread.start()
            thread.join()
        assert seen == [([1, 2], True)] * 3


@pytest.mark.parametrize("length", [0, 1, 1 << 14, (1 << 14) + 1])
def test_an_upload_is_done_with_the_host_memory(device, length):
    array = np.arange(length, dtype=np.int32)
    source, copy = device.allocate(array.nbytes), device.allocate(array.nbytes)
    device.upload(source.address, array.ctypes.data, array.nbytes)
    array[:] = -1
    device.copy(copy.address, source.address, array.nbytes)
    assert get(device, copy) == list(range(length))


def test_small_uploads_wait_only_when_the_staging_memory_is_full(gpu, device):
    allocations = [put(device, np.full(1 << 14, number)) for number in range(40)]
    assert count(gpu, "Synchronize") == 2
    assert [set(get(device, each)) for each in allocations] == [{number} for number in range(40)]


def test_a_foreign_stream_can_wait_for_ours(gpu, device):
    stream, allocation, seen = gpu.foreign_stream(), put(device, [7]), []
    device.make_wait(stream)
    gpu.enqueue(stream, lambda: seen.append(gpu.read(allocation.address, 4)))
    device.upload(allocation.address, int32(8), 4)
    device.make_wait(gpu.foreign_stream())
    gpu.finish(stream)
    assert seen == [int32(7)] and gpu.live("Event") == 1


def test_our_stream_can_wait_for_a_foreign_one(gpu, device):
    allocation = device.allocate(4)
    gpu.enqueue(0, lambda: gpu.write(allocation.address, int32(7)))
    device.follow(0)
    assert get(device, allocation) == [7]


def test_a_held_object_lives_until_the_work_before_it_is_done(gpu, device):
    owner, allocation, theirs = Owner(), device.allocate(4), gpu.foreign_allocation(int32(5))
    freed = weakref.finalize(owner, gpu.foreign_free, theirs)
    device.copy(allocation.address, theirs, 4)
    device.hold(owner)
    del owner
    for _ in range(2):
        device.mark()
        assert freed.alive
    gpu.finish()
    device.mark()
    assert not freed.alive and get(device, allocation) == [5]


def test_synchronizing_lets_go_of_everything(gpu, device):
    for _ in range(5):
        owner = Owner()
        device.hold(owner)
        reference, owner = weakref.ref(owner), device.mark()
        del owner
        device.synchronize()
        assert reference() is None
    assert count(gpu, "EventDestroy") == 5


def test_time_is_the_streams(gpu, device):
    def pass_time(seconds):
        gpu.enqueue(device.stream, lambda: setattr(gpu, "clock", gpu.clock + seconds))

    pass_time(5)
    assert device.time(lambda: pass_time(0.25)) == 0.25


def test_a_capture_that_fails_leaves_nothing_behind(gpu, device):
    with pytest.raises(ZeroDivisionError):
        device.capture(lambda stream: 1 / 0)
    assert get(device, put(device, [3])) == [3] and not gpu.live("Graph")


def test_an_interrupt_anywhere_leaves_the_device_usable():
    """Ctrl-C takes effect when a function starts, or when a call to C returns."""
    with simulated("cuda:sm_90") as gpu:
        device = open_device("cuda")
        allocation, array = put(device, [1]), np.zeros(1, np.int32)

        def interrupt(frame, event, argument):
            is_ours = frame.f_code.co_filename == device_module.__file__
            if is_ours and event in ("call", "c_return") and next(left) == 0:
                raise KeyboardInterrupt

        for point in itertools.count():
            left = itertools.count(point, -1)
            try:
                sys.setprofile(interrupt)
                device.download(array.ctypes.data, allocation.address, 4)
                device.capture(lambda stream: device.mark())
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            assert gpu.library.current is None
            thread = threading.Thread(target=device.allocator.empty, daemon=True)
            thread.start()
            thread.join(10)
            assert not thread.is_alive() and not gpu.faults
        assert point > 10


def test_a_forked_child_is_told_to_spawn_and_never_calls_the_driver(gpu, device):
    allocation, mark = put(device, [1]), device.mark()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        child = os.fork()
    if not child:
        status = 1
        try:
            calls = len(gpu.calls)
            for use in (lambda: open_device(gpu.vendor), device.synchronize, lambda: device.allocate(1 << 20)):
                with pytest.raises(fs.Error, match="(?s)forked.*spawn"):
                    use()
            del allocation, mark
            status = int(len(gpu.calls) != calls)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0 and get(device, allocation) == [1]
