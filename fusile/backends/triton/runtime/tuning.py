"""Choosing among a kernel's configs by timing them on the device, once."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fusile.backends.triton.runtime import compiler, toolchain
from fusile.backends.triton.runtime.allocator import BLOCK_ALIGNMENT
from fusile.backends.triton.runtime.device import Device
from fusile.backends.triton.runtime.plan import Config, Kernel, Variant
from fusile.backends.triton.runtime.schedule import Function, Parameters, timed
from fusile.backends.triton.runtime.stretches import Command
from fusile.backends.triton.runtime.toolchain import Binary, Store
from fusile.errors import make_error

ROUNDS = 5
_HOPELESS, _JITTER = 2, 1e-3
"""A candidate that takes this many times as long as another, and these seconds more, is not timed again."""
_NOISE = 1.02
"""Among candidates this close to the fastest, the likeliest wins."""


class Operand(NamedTuple):
    """A pointer that a kernel is about to get, and the bytes [low, high) of the buffer that it points into."""

    address: int
    low: int
    high: int


class Tuner:
    """With `pick`, nothing is timed: each kernel runs that one of the candidates that fit, counting round."""

    def __init__(self, source: str, device: Device, store: Store | None, pick: int | None = None) -> None:
        self._source, self._device, self._pick = source, device, pick
        self._store = _in_memory() if store is None else store
        self._lock = threading.RLock()
        self._winners: dict[object, Variant] = {}
        self._functions: dict[Variant, Function] = {}

    def choose(
        self, kernel: Kernel, operands: Sequence[Operand], symbols: Mapping[str, int]
    ) -> tuple[Config, Function]:
        """The work that is queued must be what makes the kernel's inputs."""
        kernel = self._within_limits(kernel, symbols)
        likeliest = kernel.variant(kernel.configs[0], [operand.address for operand in operands], symbols)
        magnitudes = tuple(symbols[name].bit_length() for name in kernel.symbols)
        with self._lock:
            if (likeliest, magnitudes) not in self._winners:
                variant, binary = self._winner(likeliest, magnitudes, operands, symbols)
                if variant not in self._functions:
                    self._functions[variant] = self._load(binary)
                self._winners[likeliest, magnitudes] = variant
            variant = self._winners[likeliest, magnitudes]
            return variant.config, self._functions[variant]

    def _within_limits(self, kernel: Kernel, symbols: Mapping[str, int]) -> Kernel:
        def room(config: Config) -> int:
            return self._device.longest_grid(config.warps * self._device.architecture.lanes)

        configs = tuple(config for config in kernel.configs if kernel.grid(config, symbols) <= room(config))
        if not configs:
            programs, most = kernel.grid(kernel.configs[0], symbols), room(kernel.configs[0])
            cause = f"{kernel.name} needs {programs:,} programs, and this GPU launches at most {most:,} at once."
            raise make_error(cause, "split the arrays along their longest axis, and call the function on each part.")
        return dataclasses.replace(kernel, configs=configs)

    def _winner(
        self, likeliest: Variant, magnitudes: tuple[int, ...], operands: Sequence[Operand], symbols: Mapping[str, int]
    ) -> tuple[Variant, Binary]:
        kernel, architecture = likeliest.kernel, self._device.architecture

        def candidates() -> Iterable[tuple[Variant, Binary]]:
            addresses = [operand.address for operand in operands]
            return toolchain.candidates(self._source, kernel, addresses, symbols, architecture, self._store)

        def tune() -> bytes:
            return str(self._fastest(list(candidates()), operands, symbols).config).encode()

        if self._pick is not None or len(kernel.configs) == 1:
            fitting = list(candidates())
            return fitting[(self._pick or 0) % len(fitting)]
        text = toolchain.excerpt(self._source, kernel.name)
        key = (
            f"fastest on {self._device.name}\n{compiler.identity()}\n{architecture}\n{likeliest}\n{magnitudes}\n{text}"
        )
        named = {str(config).encode(): config for config in kernel.configs}
        try:
            config = named.get(self._store(key, tune)) or named[tune()]
        except MemoryError:  # There is no room to time them, but there may be to run one.
            return next(iter(candidates()))
        variant = dataclasses.replace(likeliest, config=config)
        return variant, toolchain.build(self._source, variant, architecture, self._store)

    def _load(self, binary: Binary) -> Function:
        handle = self._device.load(binary.image, binary.name, binary.shared_bytes)
        return Function(dataclasses.replace(binary, texts={}), handle)

    def _fastest(
        self, candidates: list[tuple[Variant, Binary]], operands: Sequence[Operand], symbols: Mapping[str, int]
    ) -> Variant:
        if len(candidates) == 1:
            return candidates[0][0]
        device, kernel = self._device, candidates[0][0].kernel
        addresses, reset = _on_copies(device, kernel, operands)
        values: list[Any] = [*addresses, *(symbols[name] for name in kernel.symbols)]
        parameters = Parameters(len(values))
        parameters.slots[: len(values)] = values
        commands = {
            variant: parameters.command(
                device, self._load(binary), kernel.grid(variant.config, symbols), range(len(values))
            )
            for variant, binary in candidates
        }
        return device.exclusively(_race, device, commands, reset)


def _race(device: Device, commands: Mapping[Variant, Command], reset: Callable[[], None]) -> Variant:
    _seconds(device, commands.values(), reset)  # A first launch also pays for loading.
    best = dict.fromkeys(commands, float("inf"))
    # They take turns, so that a clock that is speeding up favours none.
    for _ in range(ROUNDS):
        times = _seconds(device, [commands[variant] for variant in best], reset)
        best = {variant: min(best[variant], time) for variant, time in zip(best, times)}
        best = {variant: time for variant, time in best.items() if time <= _HOPELESS * min(best.values()) + _JITTER}
        if len(best) == 1:
            break
    return next(variant for variant, time in best.items() if time <= _NOISE * min(best.values()))


def _on_copies(device: Device, kernel: Kernel, operands: Sequence[Operand]) -> tuple[list[int], Callable[[], None]]:
    """Addresses at which a kernel writes only to copies of its buffers, and a function that fills those afresh."""
    written = {operands[position][1:] for position in kernel.written}
    copies = {(low, high): device.allocate(low % BLOCK_ALIGNMENT + high - low) for low, high in written}
    shifts = {(low, high): copy.address + low % BLOCK_ALIGNMENT - low for (low, high), copy in copies.items()}

    def reset() -> None:
        for low, high in copies:
            device.copy(low + shifts[low, high], low, high - low)

    return [address + shifts.get((low, high), 0) for address, low, high in operands], reset


def _seconds(device: Device, commands: Iterable[Command], reset: Callable[[], None]) -> list[float]:
    """All are queued before any is waited for, so that the device seldom waits for Python."""
    marks = []
    for command in commands:
        reset()
        marks.append(timed(device, command))
    return [device.seconds(start, end) for start, end in marks]


def _in_memory() -> Store:
    entries: dict[str, bytes] = {}
    return lambda key, build: entries.get(key) or entries.setdefault(key, build())
