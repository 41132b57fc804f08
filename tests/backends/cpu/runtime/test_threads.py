"""The pool's size is fixed once it is loaded, so each scenario runs in a process of its own."""

import ctypes
import mmap
import os
import platform
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fusile.backends.cpu import llvm, runtime
from fusile.backends.cpu.host import host_target
from fusile.dialects.sizes import symbol
from tests.backends.cpu.programs import NOTHING, program, run_python, tensor

MUCH = 10**9
KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

# Launches twice, a kernel that adds 1 to each of N counters.
COUNT = """
declare i64 @fusile_launch(ptr, ptr, ptr, i64, i64, i64, i64)
define internal void @kernel(ptr %counters, i64 %begin, i64 %end, ptr %scratch) {
entry:
  br label %loop
loop:
  %i = phi i64 [ %begin, %entry ], [ %next, %loop ]
  store volatile i64 %i, ptr %scratch
  %own = load volatile i64, ptr %scratch
  %place = getelementptr i64, ptr %counters, i64 %own
  %old = atomicrmw add ptr %place, i64 1 monotonic
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}
define i64 @main(ptr %call, ptr %buffers, ptr %symbols) {
  %counters = load ptr, ptr %buffers
  %n = load i64, ptr %symbols
  %scratch = alloca i64
  %end = getelementptr i64, ptr %scratch, i64 1
  %end_field = getelementptr ptr, ptr %call, i64 5
  store ptr %end, ptr %end_field
  %first = call i64 @fusile_launch(ptr %call, ptr @kernel, ptr %counters, i64 %n, i64 1000000000, i64 8, i64 0)
  %second = call i64 @fusile_launch(ptr %call, ptr @kernel, ptr %counters, i64 %n, i64 1000000000, i64 8, i64 1)
  %status = or i64 %first, %second
  ret i64 %status
}"""


def counter():
    return program(COUNT, [tensor("i8", symbol("N"))], written=[0], symbols=["N"])


def launch(kernel, programs, work=MUCH, scratch_bytes=0):
    """Launch a Python function of `begin`, `end` and `scratch`. The caller's scratch really has at most 4 MiB."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, KERNEL, ctypes.c_void_p, *[ctypes.c_int64] * 4)
    callback, scratch = KERNEL(lambda _, *arguments: kernel(*arguments)), mmap.mmap(-1, 1 << 22)
    call = (ctypes.c_int64 * 6)(0, 0, 0, 0, 0, np.frombuffer(scratch).ctypes.data + scratch_bytes)
    return signature(runtime.address("fusile_launch"))(call, callback, None, programs, work, scratch_bytes, 0)


def on_every_thread(observe, threads=4, **options):
    """What `observe(scratch)` returns on each thread. No thread can steal, as each waits for the rest."""
    barrier, seen = threading.Barrier(threads), {}

    def kernel(begin, end, scratch):
        barrier.wait(30)
        seen[begin] = observe(scratch)

    assert launch(kernel, threads, **options) == 0
    return [seen[number] for number in range(threads)]


def count_many_times(calls=300):
    run = counter().launch
    for n in (0, 1, 2, 3, 5, 63, 64, 65, 1000):
        counters = np.zeros(n, np.int64)
        for call in range(calls):
            run(counters, n)
            assert (counters == 2 * call + 2).all()
            if call % 50 == 0:
                time.sleep(call * 1e-6)


def scenario_each_program_runs_once():
    count_many_times()
    for programs in (2, 1000, 2**62 + 1):
        ranges = []
        assert launch(lambda begin, end, _, ranges=ranges: ranges.append((begin, end)), programs) == 0
        begins, ends = zip(*sorted(ranges))
        assert (0, *ends) == (*begins, programs) and len(ranges) <= 4 * 5


def scenario_callers_share_the_pool():
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(count_many_times, [100] * 4))


def scenario_each_thread_has_scratch_and_its_own_share():
    size = 3_000_000
    starts = sorted(on_every_thread(lambda scratch: ctypes.memset(scratch, 1, size), scratch_bytes=size))
    assert all(start % 64 == 0 for start in starts) and min(np.diff(starts)) >= size
    threads = on_every_thread(lambda _: threading.get_native_id())
    assert len(set(threads)) == 4 and threading.get_native_id() in threads


def scenario_workers_with_no_memory_take_turns_with_the_callers_scratch():
    in_use, runs = threading.Lock(), []

    def kernel(begin, end, scratch):
        runs.append((in_use.acquire(blocking=False), end - begin, scratch, threading.get_native_id()))
        time.sleep(0.002)
        in_use.release()

    while len({thread for *_, thread in runs}) < 2:
        runs.clear()
        assert launch(kernel, 64, scratch_bytes=2**60) == 0
        were_free, counts, scratches, _ = zip(*runs)
        assert all(were_free) and sum(counts) == 64 and len(set(scratches)) == 1


def scenario_a_stalled_thread_loses_the_rest_of_its_share():
    caller, finished, stalled = threading.get_ident(), threading.Semaphore(0), []

    def kernel(begin, end, _):
        if threading.get_ident() == caller:
            stalled.append(all(finished.acquire(timeout=30) for _ in range(64 - (end - begin))))
        else:
            finished.release(end - begin)

    for _ in range(5):
        finished = threading.Semaphore(0)
        assert launch(kernel, 64) == 0
    assert stalled and all(stalled)


def scenario_threads_start_late_and_sleep_when_idle():
    def states():
        tasks = set(os.listdir("/proc/self/task")) - before
        return [open(f"/proc/self/task/{task}/stat").read().rpartition(")")[2].split()[0] for task in tasks]

    before, ranges = set(os.listdir("/proc/self/task")), []
    launch(lambda begin, end, _: ranges.append((begin, end)), 1000, work=1000)
    assert ranges == [(0, 1000)] and states() == []
    launch(lambda *_: None, 1000)
    for _ in range(3000):
        time.sleep(0.01)
        if states() == ["S"] * 3:
            break
    assert states() == ["S"] * 3
    launch(lambda begin, end, _: ranges.append((begin, end)), 1000, work=100_000)
    assert ranges == [(0, 1000)] * 2  # Too short to be worth waking them for.
    assert len(set(on_every_thread(lambda _: threading.get_native_id()))) == 4


def scenario_workers_round_as_the_caller_does():
    upward = {"x86_64": 0x800}.get(platform.machine(), 0x400000)
    libc, one, tiny = ctypes.CDLL(None), 1.0, 1e-30
    for mode, rounds_up in [(0, False), (upward, True), (0, False)]:
        libc.fesetround(mode)
        assert on_every_thread(lambda _: one + tiny > one) == [rounds_up] * 4


def scenario_a_child_forked_in_the_midst_of_work_runs_and_compiles():
    stop = threading.Event()

    def keep_busy(task):
        while not stop.is_set():
            task()

    tasks = [lambda: count_many_times(2), lambda: llvm.to_object(COUNT, host_target())]
    with ThreadPoolExecutor(2) as executor:
        busy = [executor.submit(keep_busy, task) for task in tasks]
        statuses = []
        for _ in range(5):
            time.sleep(0.02)
            if (child := os.fork()) == 0:
                status = 1
                try:
                    count_many_times(2)
                    status = len(set(on_every_thread(lambda _: threading.get_native_id(), 4))) - 4
                    assert program(NOTHING).launch() == ()
                finally:
                    os._exit(status)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
    assert statuses == [0] * 5 and [task.result() for task in busy] == [None, None]


@pytest.mark.parametrize("name", [name for name in dir() if name.startswith("scenario_")])
def test_with_four_threads(name):
    if "sleep" in name and not os.path.exists("/proc/self/task"):
        pytest.skip("needs /proc")
    script = f"from tests.backends.cpu.runtime.test_threads import {name}; {name}(); print('passed')"
    assert run_python(script, FUSILE_THREADS="4") == "passed"


@pytest.mark.parametrize("threads", ["1", "13"])
def test_with_other_numbers_of_threads(threads):
    script = "from tests.backends.cpu.runtime.test_threads import *; count_many_times(50); print('passed')"
    assert run_python(script, FUSILE_THREADS=threads) == "passed"


def test_a_profile_has_one_time_for_each_launch():
    counters = np.zeros(1000, np.int64)
    times = counter().profile(counters, 1000)
    assert len(times) == 2 and min(times) > 0 and (counters == 2).all()
    with pytest.raises(TypeError, match=r"int64\[N\], N"):
        counter().profile(counters, 999)
