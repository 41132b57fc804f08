"""The simulated driver refuses each mistake that the other tests count on it to catch."""

import ctypes
import dataclasses
import functools
import threading
from ctypes import c_float, c_void_p
from types import SimpleNamespace

import pytest

import fusile as fs
from fusile.backends.triton.runtime import toolchain
from fusile.backends.triton.runtime.architectures import architecture_named
from fusile.backends.triton.runtime.device import open_device
from fusile.backends.triton.runtime.schedule import Function, Parameters
from tests.backends.triton.runtime.plans import SOURCE, chain, int32
from tests.backends.triton.simulated import VENDORS, simulated
from tests.backends.triton.simulated_images import describe
from tests.backends.triton.simulated_machine import JUNK, Fault

pytest.importorskip("triton")

KERNEL = chain(1).kernels["add"]
VARIANT = KERNEL.variant(KERNEL.configs[0], [0, 0, 0], {"N": 16})


@functools.cache
def compiled(architecture):
    return toolchain.build(SOURCE, VARIANT, architecture_named(architecture))


@pytest.mark.parametrize("architecture", [*VENDORS, "cuda:sm_80", "rocm:gfx1100"])
def test_an_image_is_read_for_itself(architecture):
    threads = 256 if architecture == "rocm:gfx942" else 128
    assert describe(compiled(architecture).image) == (architecture, "add", (8, 8, 8, 4, 8, 8), threads)


class Bench(SimpleNamespace):
    """A device with a loaded kernel, and raw calls to get wrong."""

    def launch(self, x=None, length=16, programs=1, hidden=0, stream=None, **changes):
        parameters = Parameters(4)
        parameters.slots[:] = [x or self.memory, self.memory, self.memory, length, hidden]
        function = Function(dataclasses.replace(self.binary, **changes), self.function)
        parameters.command(self.device, function, programs, range(4))(stream or self.stream)

    def load(self, image):
        return self.new(self.api.load_module, image)

    def new(self, call, *arguments):
        return self.api.get(call, c_void_p, *arguments)

    def event(self, flags=0):
        event = self.new(self.api.create_event, flags)
        self.api.record_event(event, self.stream)
        return event

    def captured(self, work):
        graph = c_void_p()
        self.api.begin_capture(self.stream, 2)
        try:
            work()
        finally:
            self.api.end_capture(self.stream, graph)
        return self.new(self.api.instantiate, graph, 0)

    def wait(self):
        self.api.wait_for_stream(self.stream)


@pytest.fixture(params=VENDORS)
def bench(request):
    with simulated(request.param, devices=2, compiles=False) as gpu:
        device = open_device(gpu.vendor)
        gpu.library.thread.ordinal = 0
        binary = toolchain.build(SOURCE, VARIANT, device.architecture)
        bench = Bench(gpu=gpu, device=device, api=device.driver, stream=device.stream, binary=binary)
        bench.function, bench.memory = device.load(binary.image, "add", 0), bench.new(device.driver.allocate, 128)
        bench.module, bench.host = bench.function.value - 1, ctypes.create_string_buffer(256)
        yield bench


def needs_shared_memory(b):
    b.gpu.library.builds[b.binary.image][:] = [(SOURCE, VARIANT, 512)]
    b.launch()


def has_wider_parameters(b):
    b.gpu.library.builds[b.binary.image][:] = [(SOURCE, dataclasses.replace(VARIANT, is_wide=True), 0)]
    b.launch()


def destroys_a_queued_graph(b):
    graph = b.captured(b.launch)
    b.api.launch_graph(graph, b.stream), b.api.destroy_instance(graph), b.wait()


MISTAKES = [
    ("threads, not 32", lambda b: b.launch(threads=32)),
    ("may not have 65537 bytes", lambda b: b.launch(shared_bytes=65537)),
    ("needs 512 bytes of shared", needs_shared_memory),
    ("the binary's parameters take", has_wider_parameters),
    ("a hidden pointer is not null", lambda b: b.launch(hidden=16)),
    ("parameter 0 was compiled as a multiple", lambda b: b.launch(b.memory + 4)),
    ("parameter 3 was compiled as a multiple", lambda b: b.launch(length=15)),
    ("32-bit offsets would overflow", lambda b: b.launch(length=2**31 - 16)),
    ("a grid of 0", lambda b: b.launch(programs=0)),
    ("a grid of 2147483648", lambda b: b.launch(programs=2**31)),
    ("is not device memory", lambda b: b.launch(ctypes.addressof(b.host) // 16 * 16)),
    ("on another device", lambda b: (b.launch(b.gpu.foreign_allocation(64, 1)), b.wait())),
    ("add failed", lambda b: (b.launch(length=48), b.wait())),
    ("after it was freed", lambda b: (b.launch(), b.api.free(b.memory), b.wait())),
    ("after it was freed", lambda b: (b.api.free(b.memory), b.api.free(b.memory))),
    ("not the start", lambda b: b.api.free(b.memory + 16)),
    ("another library", lambda b: b.api.free(b.gpu.foreign_allocation(4))),
    ("no bytes", lambda b: b.new(b.api.allocate, 0)),
    ("past the end", lambda b: b.api.download(b.host, b.memory + 1, 128, b.stream)),
    ("not host memory", lambda b: b.api.upload(b.memory, b.memory + 64, 4, b.stream)),
    ("overlap", lambda b: b.api.copy(b.memory, b.memory + 4, 8, b.stream)),
    ("a copy runs after", lambda b: (b.api.download(b.host, b.memory, 4, b.stream), b.api.free(b.memory), b.wait())),
    ("not a live Module", lambda b: (b.api.unload_module(b.module), b.launch())),
    ("module was unloaded", lambda b: (b.launch(), b.api.unload_module(b.module), b.wait())),
    ("not a live Event", lambda b: (b.api.destroy_event(event := b.event()), b.api.wait_for_event(event))),
    ("never recorded", lambda b: b.api.make_stream_wait(b.stream, b.new(b.api.create_event, 0), 0)),
    ("has not happened", lambda b: b.api.milliseconds(c_float(), b.event(), b.event())),
    ("without timing", lambda b: b.api.milliseconds(c_float(), b.event(2), b.event())),
    ("not a live Stream", lambda b: b.launch(stream=b.event())),
    ("another device than the current", lambda b: b.launch(stream=b.gpu.foreign_stream(1))),
    ("not a live Instance", lambda b: (b.api.destroy_instance(g := b.captured(b.launch)), b.api.launch_graph(g, 0))),
    ("a live graph launches", lambda b: (b.captured(b.launch), b.api.unload_module(b.module))),
    ("a graph runs after", destroys_a_queued_graph),
    ("is capturing", lambda b: b.captured(b.wait)),
    ("is capturing", lambda b: b.captured(b.event)),
    ("is capturing", lambda b: b.captured(b.api.wait_for_device)),
    ("is capturing", lambda b: b.captured(lambda: b.api.free(b.memory))),
    ("is capturing", lambda b: b.captured(lambda: b.new(b.api.allocate, 4))),
    ("is capturing", lambda b: b.captured(lambda: b.api.upload(b.memory, b.host, 4, b.stream))),
]


@pytest.mark.parametrize(("words", "mistake"), MISTAKES, ids=[words for words, _ in MISTAKES])
def test_a_mistake_is_a_fault(bench, words, mistake):
    with bench.gpu.faulting(words):
        mistake(bench)


def test_memory_starts_as_junk_and_work_waits_for_a_wait(bench):
    assert bench.gpu.read(bench.memory, 128) == bytes([JUNK]) * 128
    bench.api.upload(bench.memory, bench.host, 128, bench.stream)
    bench.launch()
    bench.host[:4] = int32(21)
    assert bench.gpu.read(bench.memory, 1) == bytes([JUNK]) and not bench.gpu.launches
    bench.wait()
    assert bench.gpu.read(bench.memory, 8) == int32(42) + int32(21)


def test_an_image_for_another_architecture_is_refused(bench):
    for image in (compiled("cuda:sm_80").image, compiled("rocm:gfx1100").image):
        with pytest.raises(fs.Error, match="no kernel image"):
            bench.load(image)


def test_a_thread_with_no_context_is_a_fault_that_fails_the_test_even_if_it_is_caught():
    def allocate():
        with pytest.raises(fs.Error, match="no current context"):
            device.driver.allocate(c_void_p(), 4)

    with pytest.raises(Fault, match="cuMemAlloc_v2: there is no current context"), simulated("cuda:sm_90"):
        device, thread = open_device("cuda"), threading.Thread(target=allocate)
        thread.start()
        thread.join()
