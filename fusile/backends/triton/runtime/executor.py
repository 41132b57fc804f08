"""Running a launch plan on a device. The host runs its loops and branches."""

from __future__ import annotations

import ctypes
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from typing import Any

from fusile.backends.triton.runtime import checks
from fusile.backends.triton.runtime.allocator import Allocation
from fusile.backends.triton.runtime.device import Device, Handle
from fusile.backends.triton.runtime.plan import ALIGNMENT, Check, Config, Place, Plan
from fusile.backends.triton.runtime.schedule import Schedule, timed
from fusile.backends.triton.runtime.stretches import Command, Part, Repeat, Stretch, Task
from fusile.backends.triton.runtime.toolchain import Store
from fusile.backends.triton.runtime.tuning import Operand, Tuner
from fusile.errors import CheckFailed, Error

GRAPH_STEPS = 4
"""A stretch that queues this many steps is replayed as a graph."""
MAX_GRAPHS = 16
"""For each stretch."""
MAX_SCHEDULES = 256
_MOST_MARKS = 4096


class Executor:
    """Calls from several threads are safe. With `pick`, each kernel runs that candidate, and none is timed."""

    def __init__(self, plan: Plan, device: Device, store: Store | None = None, pick: int | None = None) -> None:
        self.plan, self.device = plan, device
        self.configs: dict[str, Config] = {}
        """What each kernel ran with, at the latest sizes that were new."""
        self._tuner, self._checks = Tuner(plan.source, device, store, pick), Tuner(checks.SOURCE, device, store)
        self._names = [name for name, _ in plan.symbols]
        self._schedules: OrderedDict[object, Schedule] = OrderedDict()
        self._graphs: OrderedDict[object, dict[Stretch, Handle | None]] = OrderedDict()
        self._captures = True

    def run(self, arguments: Sequence[int | bytes], symbols: Mapping[str, int]) -> list[Allocation]:
        """An int is the device address of an argument's element 0, and bytes are the value of a 0-d one.

        It returns once the work is queued. It waits only for the bool of each branch and while loop, and for checks.
        """
        return _Call(self, arguments, symbols).run()

    def profile(self, arguments: Sequence[int | bytes], symbols: Mapping[str, int]) -> list[float]:
        """Run the plan once, and give the seconds that each of its launches took, over all its turns."""
        call = _TimedCall(self, arguments, symbols)
        call.run()
        return call.seconds(leaving=0)

    def schedule(self, arguments: Sequence[int | bytes], symbols: Mapping[str, int]) -> Schedule:
        sizes = [symbols[name] for name in self._names]
        # What we allocate is always aligned.
        key = (*sizes, *[None if isinstance(each, bytes) else each % ALIGNMENT for each in arguments])
        if (schedule := self._schedules.get(key)) is None:
            schedule = Schedule(self.plan, symbols, arguments)
            self.device.exclusively(_remember, self._schedules, key, schedule, MAX_SCHEDULES)
        return schedule

    def prepare(self, schedule: Schedule, task: Task, bases: list[int]) -> Command:
        """All that comes before the step must be queued, so that tuning sees real inputs."""
        slot, step, symbols = schedule.slot, task.step, task.symbols
        if isinstance(step, Check):
            # With odd numbers for its operands, one binary serves every check.
            _, function = self._checks.choose(checks.KERNEL, [Operand(1, 0, 0)] * 3, {"mark": 1})
            slots = [slot[step.failed], slot[step.detail], slot[None], slot[1 + step.number]]
            return schedule.parameters.command(self.device, function, 1, slots)
        kernel, operands = self.plan.kernels[step.kernel], []
        for place in step.buffers:
            base, origin, low, high = schedule.buffers[place.space, place.number]
            start = bases[base] + origin
            operands.append(Operand(schedule.address(place, bases), start + low, start + high))
        config, function = self._tuner.choose(kernel, operands, symbols)
        self.configs[kernel.name] = config
        slots = [slot[place] for place in step.buffers] + [slot[symbols[name]] for name in kernel.symbols]
        return schedule.parameters.command(self.device, function, kernel.grid(config, symbols), slots)

    def replay(self, schedule: Schedule, stretch: Stretch, bases: list[int]) -> None:
        """A graph has its addresses built in. Making one is costly, so it waits until they come round again."""
        device, graph, commands = self.device, None, stretch.commands or ()

        def queue(stream: int) -> None:
            schedule.bind(bases)
            for command in commands:
                command(stream)

        if self._captures and len(commands) >= GRAPH_STEPS:
            key = (schedule, device.allocator.epoch, *bases)
            graphs = self._graphs.get(key, {})
            graph = graphs.get(stretch)
            if graph is None and stretch in graphs:
                try:
                    graph = device.capture(queue)
                except Error:  # Another library's thread can spoil a capture. A fault of ours raises again below.
                    self._captures = False
            graphs[stretch] = graph
            _remember(self._graphs, key, graphs, MAX_GRAPHS)
        if graph:
            device.driver.launch_graph(graph.value, device.stream)
        else:
            queue(device.stream)


class _Call:
    """It has the device for one stretch at a time, and never while it compiles, so other threads' calls go between."""

    def __init__(self, executor: Executor, arguments: Sequence[int | bytes], symbols: Mapping[str, int]) -> None:
        self._executor, self._device, self._arguments = executor, executor.device, arguments
        self._schedule = schedule = executor.schedule(arguments, symbols)
        allocate = executor.device.allocator.allocate
        self._results = [allocate(nbytes) for nbytes in schedule.result_bytes]
        self._workspace = workspace = allocate(schedule.workspace_bytes) if schedule.has_workspace else None
        self._bases: list[Any] = [*arguments, *[result.address for result in self._results]]
        self._bases.append(workspace.address if workspace else 0)
        for number in schedule.on_host:
            self._bases[number] = 0
        self._is_started = False

    def run(self) -> list[Allocation]:
        self._run(self._schedule.parts)
        if self._schedule.has_checks:
            self._device.exclusively(self._read, None)
        return self._results

    def _run(self, parts: list[Part]) -> None:
        for part in parts:
            if isinstance(part, Stretch):
                self._queue(part)
            elif isinstance(part, Repeat):
                for _ in range(part.turns):
                    self._run(part.body)
            elif part.repeats:
                while self._device.exclusively(self._read, part.holds):
                    self._run(part.then)
            else:
                self._run(part.then if self._device.exclusively(self._read, part.holds) else part.otherwise)

    def _queue(self, stretch: Stretch) -> None:
        if stretch.commands is None:
            stretch.commands = [self._one_by_one(task) for task in stretch.tasks]
        else:
            self._device.exclusively(self._replay, stretch)

    def _one_by_one(self, task: Task) -> Command:
        if task.command is None:
            self._device.exclusively(self._start)
            task.command = self._executor.prepare(self._schedule, task, self._bases)
        self._device.exclusively(self._launch, task, task.command)
        return task.command

    # The rest run inside `Device.exclusively`.

    def _start(self) -> None:
        if not self._is_started:
            self._is_started = True
            self._schedule.upload(self._device, self._arguments, self._bases)

    def _launch(self, task: Task, command: Command) -> None:
        self._start()
        self._schedule.bind(self._bases)
        command(self._device.stream)

    def _replay(self, stretch: Stretch) -> None:
        self._start()
        self._executor.replay(self._schedule, stretch, self._bases)

    def _read(self, holds: Place | None) -> bool:
        """Wait once, for a bool and for the checks so far. The first of those that has failed raises."""
        device, schedule, record = self._device, self._schedule, ctypes.create_string_buffer(checks.RECORD.size)
        self._start()
        if holds and not schedule.has_checks:
            device.download(ctypes.addressof(record) + checks.TRUTH_OFFSET, schedule.address(holds, self._bases), 1)
        else:
            address = self._bases[-1] + schedule.record
            if holds:
                device.copy(address + checks.TRUTH_OFFSET, schedule.address(holds, self._bases), 1)
            device.download(ctypes.addressof(record), address, len(record))
        detail, mark, truth = checks.RECORD.unpack(record.raw)
        if mark:
            raise CheckFailed(mark - 1, detail)
        return truth


class _TimedCall(_Call):
    def __init__(self, executor: Executor, arguments: Sequence[int | bytes], symbols: Mapping[str, int]) -> None:
        super().__init__(executor, arguments, symbols)
        self._seconds = [0.0] * len(executor.plan.launches)
        self._marks: deque[tuple[int, Handle, Handle]] = deque()

    def seconds(self, leaving: int) -> list[float]:
        """Each launch's total, but for the latest `leaving` that were queued."""
        while len(self._marks) > leaving:
            position, start, end = self._marks.popleft()
            self._seconds[position] += self._device.seconds(start, end)
        return self._seconds

    def _queue(self, stretch: Stretch) -> None:
        for task in stretch.tasks:
            self._one_by_one(task)

    def _launch(self, task: Task, command: Command) -> None:
        if task.position is None:
            return super()._launch(task, command)
        self._start()
        self._schedule.bind(self._bases)
        self._marks.append((task.position, *timed(self._device, command)))
        self.seconds(leaving=_MOST_MARKS)


def _remember(cache: OrderedDict[object, Any], key: object, value: object, limit: int) -> None:
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > limit:
        cache.popitem(last=False)
