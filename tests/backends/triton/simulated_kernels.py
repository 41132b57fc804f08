"""The calls of the simulated library that load, launch and capture kernels."""

import ctypes
from dataclasses import dataclass

from fusile.dialects.sizes import evaluate
from tests.backends.triton.simulated_images import Description, describe, image_at
from tests.backends.triton.simulated_library import Library, exports, put
from tests.backends.triton.simulated_machine import Fault, Launched, Status, Stream, require

_SHARED_KIB = {"sm_80": 163, "sm_87": 163, "sm_90": 227, "sm_100": 227, "sm_86": 99, "sm_89": 99, "sm_120": 99}


@dataclass(eq=False)
class Module:
    ordinal: int
    description: Description
    builds: list
    """The source, variant and shared bytes of each build that gave this image."""
    dynamic_bytes: int
    is_live: bool = True


@dataclass(eq=False)
class Graph:
    ordinal: int
    work: list


class Instance(Graph):
    pass


class KernelLibrary(Library):
    def __init__(self, machine):
        super().__init__(machine)
        self.builds = {}
        """By image, as `Module.builds`."""

    # Modules and launches.

    @exports("cuModuleLoadData hipModuleLoadData", "pp")
    def load(self, out, address):
        self._outside_capture()
        if (image := image_at(address)) is None:
            raise Status(200)
        description, ours = describe(image), f"{self.machine.vendor}:{self.machine.architecture}"
        theirs = description.architecture
        if theirs != ours and not (theirs[:-1] == ours[:-1] == "cuda:sm_8" and theirs < ours):
            raise Status(209)
        module = Module(self.current, description, self.builds[image], (48 if self.is_cuda else 64) << 10)
        put(out, "p", self.machine.add(module))

    @exports("cuModuleUnload hipModuleUnload", "p")
    def unload(self, module):
        self._outside_capture()
        graphs = [each for each in self.machine.objects.values() if isinstance(each, Graph)]
        used = [getattr(work, "module", None) for graph in graphs for work in graph.work]
        require(self._find(Module, module) not in used, "a live graph launches its kernel")
        self._destroy(Module, module)

    @exports("cuModuleGetFunction hipModuleGetFunction", "pps")
    def get_function(self, out, module, name):
        if name.decode() != self._find(Module, module).description.name:
            raise Status(500)
        put(out, "p", module + 1)

    @exports("cuFuncSetAttribute", "pii")
    def set_attribute(self, function, attribute, value):
        require(attribute == 8, "only the dynamic shared size is simulated")
        require(value <= _SHARED_KIB[self.machine.architecture] << 10, "the device lacks that much shared memory")
        self._find(Module, function - 1).dynamic_bytes = value

    @exports("cuLaunchKernel hipModuleLaunchKernel", "puuuuuuuppp")
    def launch(self, function, programs, grid_y, grid_z, threads, block_y, block_z, shared, stream, parameters, extra):
        module = self._find(Module, function - 1)
        require((grid_y, grid_z, block_y, block_z, extra) == (1, 1, 1, 1, None), "only one axis is simulated")
        require(
            0 < programs < 2**31 and (self.is_cuda or programs * threads < 2**32), f"a grid of {programs} is invalid"
        )
        require(threads == module.description.threads, f"it needs {module.description.threads} threads, not {threads}")
        require(shared <= module.dynamic_bytes, f"it may not have {shared} bytes of shared memory")
        widths = module.description.parameters
        pointers = (ctypes.c_void_p * len(widths)).from_address(parameters)
        require(all(pointers), "a parameter is missing")
        values = [
            int.from_bytes(ctypes.string_at(pointer, width), "little", signed=True)
            for pointer, width in zip(pointers, widths)
        ]
        source, launched = _matching(module.builds, programs, shared, widths, values)
        for address in filter(None, launched.addresses):
            self.machine.block(address, 0)

        def work():
            require(module.is_live, "a kernel runs after its module was unloaded")
            self.machine.run(source, launched, module.ordinal)

        work.module = module
        self._find(Stream, stream).push(work)

    # Graphs.

    @exports("cuStreamBeginCapture_v2 hipStreamBeginCapture", "pi")
    def begin_capture(self, stream, mode):
        require(stream and mode in (0, 1, 2), "the default stream cannot capture, and there are three modes")
        self._idle(stream).captured = []

    @exports("cuStreamEndCapture hipStreamEndCapture", "pp")
    def end_capture(self, stream, out):
        stream = self._find(Stream, stream)
        if stream.captured is None:
            raise Status(401)
        work, stream.captured = stream.captured, None
        if self.machine.failures.pop("capture", None):
            raise Status(901)
        put(out, "p", self.machine.add(Graph(self.current, work)))

    @exports("cuGraphInstantiateWithFlags hipGraphInstantiateWithFlags", "ppz")
    def instantiate(self, out, graph, flags):
        require(flags == 0, "the flags are not simulated")
        put(out, "p", self.machine.add(Instance(self.current, self._find(Graph, graph).work)))

    @exports("cuGraphLaunch hipGraphLaunch", "pp")
    def launch_graph(self, instance, stream):
        stream = self._idle(stream)
        for work in self._find(Instance, instance).work:
            stream.push(work)
        stream.push(lambda: require(instance in self.machine.objects, "a graph runs after it was destroyed"))

    @exports("cuGraphDestroy hipGraphDestroy", "p")
    def destroy_graph(self, graph):
        self._destroy(Graph, graph)

    @exports("cuGraphExecDestroy hipGraphExecDestroy", "p")
    def destroy_instance(self, instance):
        self._destroy(Instance, instance)


def _matching(builds, programs, shared, widths, values):
    """Variants whose assumptions made no difference share an image, so it is enough that one of them holds."""
    faults = []
    for source, variant, needed in builds:
        try:
            require(shared >= needed, f"it needs {needed} bytes of shared memory, not {shared}")
            return source, _checked(variant, programs, widths, values)
        except Fault as fault:
            faults.append(fault)
    raise faults[0]


def _checked(variant, programs, widths, values):
    kernel = variant.kernel
    pointers, count = len(kernel.buffers), len(variant.aligned)
    expected = (8,) * pointers + (8 if variant.is_wide else 4,) * len(kernel.symbols)
    require(widths[:count] == expected, f"the binary's parameters take {widths} bytes, not {expected}")
    require(not any(values[count:]), "a hidden pointer is not null")
    for number, (value, is_aligned) in enumerate(zip(values, variant.aligned)):
        require(not is_aligned or value % 16 == 0, f"parameter {number} was compiled as a multiple of 16")
    sizes = dict(zip(kernel.symbols, values[pointers:count]))
    require(all(size >= 0 for size in sizes.values()), "a size is negative")
    require(variant.is_wide or evaluate(kernel.reach, sizes) < 2**31, "32-bit offsets would overflow")
    return Launched(variant, programs, tuple(values[:pointers]), tuple(sizes.values()))
