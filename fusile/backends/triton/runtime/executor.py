"""Running a launch plan on a device."""

from __future__ import annotations

import ctypes
import struct
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fusile.backends.triton.runtime.allocator import Allocation
from fusile.backends.triton.runtime.device import Device, Handle
from fusile.backends.triton.runtime.plan import ALIGNMENT, Check, Config, Launch, Plan
from fusile.backends.triton.runtime.schedule import RECORD_BYTES, Command, Schedule, Step, timed
from fusile.backends.triton.runtime.toolchain import Store
from fusile.backends.triton.runtime.tuning import Operand, Tuner
from fusile.errors import CheckFailed, Error

GRAPH_STEPS = 4
"""A plan that queues this many steps is replayed as a graph."""
MAX_GRAPHS = 16
MAX_SCHEDULES = 256


class Executor:
    """Calls from several threads are safe. With `pick`, each kernel runs that candidate, and none is timed."""

    def __init__(self, plan: Plan, device: Device, store: Store | None = None, pick: int | None = None) -> None:
        self.plan, self.device = plan, device
        self.configs: dict[str, Config] = {}
        """What each kernel ran with, at the latest sizes that were new."""
        self._tuner = Tuner(plan.source, device, store, pick)
        self._names = [name for name, _ in plan.symbols]
        self._schedules: OrderedDict[object, Schedule] = OrderedDict()
        self._graphs: OrderedDict[object, Handle | None] = OrderedDict()
        self._captures = True

    def run(self, arguments: Sequence[int | bytes], symbols: Mapping[str, int]) -> list[Allocation]:
        """An int is the device address of an argument's element 0, and bytes are the value of a 0-d one.

        It returns once the work is queued, unless the plan has checks.
        """
        device = self.device
        schedule = self._schedule(arguments, symbols)
        results, workspace, bases = self._allocate(schedule, arguments)
        if schedule.commands is None:
            for _, command in self._prepare(schedule, arguments, bases):
                if command:
                    device.exclusively(command, device.stream)
        else:
            device.exclusively(self._replay, schedule, arguments, bases)
        if schedule.checks:
            self._raise_first_failure(schedule, bases[-1])
        del workspace  # Only now may another thread's work be given it.
        return results

    def profile(self, arguments: Sequence[int | bytes], symbols: Mapping[str, int]) -> list[float]:
        """Run the plan once, and give the seconds that each launch took."""
        device = self.device
        schedule = self._schedule(arguments, symbols)
        results, workspace, bases = self._allocate(schedule, arguments)

        def queue(commands: Iterable[Step]) -> list[tuple[Handle, Handle] | None]:
            marks = [(step, command and device.exclusively(timed, device, command)) for step, command in commands]
            return [pair for step, pair in marks if isinstance(step, Launch)]

        def replay() -> list[tuple[Handle, Handle] | None]:
            schedule.upload(device, arguments, bases)
            schedule.bind(bases)
            return queue(schedule.commands or ())

        is_new = schedule.commands is None
        marks = queue(self._prepare(schedule, arguments, bases)) if is_new else device.exclusively(replay)
        if schedule.checks:
            self._raise_first_failure(schedule, bases[-1])
        del results, workspace
        return [device.seconds(*pair) if pair else 0.0 for pair in marks]

    def _key(self, arguments: Sequence[int | bytes], symbols: Mapping[str, int]) -> object:
        """All that a schedule depends on. What we allocate is always aligned."""
        sizes = [symbols[name] for name in self._names]
        return (*sizes, *[None if isinstance(each, bytes) else each % ALIGNMENT for each in arguments])

    def _schedule(self, arguments: Sequence[int | bytes], symbols: Mapping[str, int]) -> Schedule:
        return self._schedules.get(self._key(arguments, symbols)) or Schedule(self.plan, symbols, arguments)

    def _allocate(
        self, schedule: Schedule, arguments: Sequence[int | bytes]
    ) -> tuple[list[Allocation], Allocation | None, list[int]]:
        allocate = self.device.allocator.allocate
        results = [allocate(nbytes) for nbytes in schedule.result_bytes]
        workspace = allocate(schedule.workspace_bytes) if schedule.has_workspace else None
        bases: list[Any] = [*arguments, *[result.address for result in results], workspace.address if workspace else 0]
        for number in schedule.on_host:
            bases[number] = 0
        return results, workspace, bases

    def _prepare(self, schedule: Schedule, arguments: Sequence[int | bytes], bases: list[int]) -> Iterator[Step]:
        """Each step's command. The caller queues it before asking for the next, so that tuning sees real inputs.

        No other thread has the schedule until it is complete, so compiling does not hold up the device.
        """
        self.device.exclusively(schedule.upload, self.device, arguments, bases)
        schedule.bind(bases)
        commands: list[Step] = []
        checks = 0
        for step in self.plan.steps:
            if isinstance(step, Check):
                commands.append((step, schedule.record(self.device, step, checks)))
                checks += 1
            else:
                commands.append((step, self._launch(schedule, step, bases)))
            yield commands[-1]
        schedule.commands, schedule.count = commands, sum(command is not None for _, command in commands)
        key = self._key(arguments, schedule.symbols)
        self.device.exclusively(_remember, self._schedules, key, schedule, MAX_SCHEDULES)

    def _launch(self, schedule: Schedule, step: Launch, bases: list[int]) -> Command | None:
        kernel, symbols = self.plan.kernels[step.kernel], schedule.symbols
        if not kernel.grid(kernel.configs[0], symbols):
            return None
        operands = []
        for place in step.buffers:
            base, origin, low, high = schedule.buffers[place.space, place.number]
            start = bases[base] + origin
            operands.append(Operand(schedule.parameters.slots[schedule.slot[place]], start + low, start + high))
        config, function = self._tuner.choose(kernel, operands, symbols)
        self.configs[kernel.name] = config
        slots = [schedule.slot[place] for place in step.buffers] + [schedule.slot[name] for name in kernel.symbols]
        return schedule.parameters.command(self.device, function, kernel.grid(config, symbols), slots)

    def _replay(self, schedule: Schedule, arguments: Sequence[int | bytes], bases: list[int]) -> None:
        """A graph has its addresses built in. Making one is costly, so it waits until they come round again."""

        def queue(stream: int) -> None:
            schedule.bind(bases)
            for _, command in schedule.commands or ():
                if command:
                    command(stream)

        device, graph = self.device, None
        schedule.upload(device, arguments, bases)
        if self._captures and schedule.count >= GRAPH_STEPS:
            key = (schedule, device.allocator.epoch, *bases)
            graph = self._graphs.get(key)
            if graph is None and key in self._graphs:
                try:
                    graph = device.capture(queue)
                except Error:  # Another library's thread can spoil a capture. A fault of ours raises again below.
                    self._captures = False
            _remember(self._graphs, key, graph, MAX_GRAPHS)
        if graph:
            device.driver.launch_graph(graph.value, device.stream)
        else:
            queue(device.stream)

    def _raise_first_failure(self, schedule: Schedule, workspace: int) -> None:
        records = ctypes.create_string_buffer(len(schedule.checks) * RECORD_BYTES)
        self.device.download(ctypes.addressof(records), workspace + schedule.records, len(records))
        for check, (detail, failed) in zip(schedule.checks, struct.iter_unpack("q?7x", records.raw)):
            if failed:
                raise CheckFailed(check.number, detail)


def _remember(cache: OrderedDict[object, Any], key: object, value: object, limit: int) -> None:
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > limit:
        cache.popitem(last=False)
