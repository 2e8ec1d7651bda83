"""The state of the recording driver, and how tests look at it and change it."""

import collections
import contextlib
import ctypes
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fastlaunch import _launch
from fastlaunch.testing.images import Image

FIRST_CONTEXT = 0xC000  # as in recording.h: a device's context is this plus its index


@dataclasses.dataclass(frozen=True)
class Launch:
    """All that the driver was given. Equal launches ran the same binary in the same way."""

    name: str
    binary: str
    """A digest."""
    device: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int
    stream: int
    attributes: tuple[tuple[int, tuple[int, ...]], ...]
    params: tuple[bytes, ...]

    def integer(self, index: int, signed: bool = False) -> int:
        """A parameter read as an integer or an address."""
        return int.from_bytes(self.params[index], "little", signed=signed)


@dataclasses.dataclass
class Function:
    name: str
    binary: str
    module: int
    device: int
    sizes: list[int]
    attributes: dict[int, int]


class RecordingDriver:
    """Made by `start()`. Every address is device memory until it is marked otherwise."""

    device_count = 4

    def __init__(self, library: ctypes.CDLL, version: int) -> None:
        self.library, self.first_version = library, version
        self.modules: dict[int, tuple[int, Image]] = {}
        """The loaded ones: device and image, by handle."""
        self.functions: dict[int, Function] = {}
        self.handles = itertools.count(0x7000_0000_0000, 0x1_0000_0000)
        self.lock = threading.RLock()
        self.reset()

    def reset(self) -> None:
        """Forget all but what is loaded, and put the calling thread on stream 0 of device 0."""
        self.launches: list[Launch] = []
        self.calls: collections.Counter[str] = collections.Counter()
        """How often each driver function was called."""
        self.waits: list[tuple[int, int]] = []
        """(waiting stream, awaited stream), in order."""
        self.on_launch: Callable[[Launch], object] | None = None
        """Called inside each launch. It may block, as a full queue does."""
        self.capability = (9, 0)
        self.version = self.first_version
        self.failures: dict[str, tuple[int, int]] = {}
        self.host_memory: dict[range, int | None] = {}
        _launch.take_cpu_tensors_for_device_memory(True)
        self.set_device(0)
        for device in range(self.device_count):
            self.set_stream(0, device)

    @property
    def version(self) -> int:
        """Of CUDA, as in 12040 for 12.4. `cuGetProcAddress` refuses later entry points."""
        return ctypes.c_int.in_dll(self.library, "recording_version").value

    @version.setter
    def version(self, version: int) -> None:
        ctypes.c_int.in_dll(self.library, "recording_version").value = version

    @property
    def device(self) -> int:
        """The calling thread's."""
        return int(self.library.recording_current_device())

    def set_device(self, device: int, context: bool = True) -> None:
        """Like `torch.cuda.set_device`. Without `context`, the thread is as if it had made no CUDA call yet."""
        if not 0 <= device < self.device_count:
            raise ValueError(f"the recording driver has devices 0 to {self.device_count - 1}, not {device}")
        self.library.recording_set_default_device(device)
        self.set_pending_device(-1)
        self.library.recording_set_context(ctypes.c_uint64(FIRST_CONTEXT + device if context else 0))

    def set_pending_device(self, device: int) -> None:
        """Make the thread's device differ from its context's, until `set_device`.

        torch does this on leaving a device guard for a device that has no context yet.
        """
        self.library.recording_set_pending_device(device)

    def set_stream(self, stream: int, device: int | None = None) -> None:
        """Make any number the calling thread's current stream."""
        self.library.recording_set_stream(self.device if device is None else device, ctypes.c_uint64(stream))

    def get_stream(self, device: int) -> int:
        stream = ctypes.c_uint64()
        self.library.recording_get_stream(device, ctypes.byref(stream))
        return stream.value

    @contextlib.contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        """Like `torch.cuda.stream`."""
        device = self.device
        before = self.get_stream(device)
        self.set_stream(stream, device)
        try:
            yield
        finally:
            self.set_stream(before, device)

    def mark_pageable(self, address: int, size: int = 1) -> None:
        self._mark(range(address, address + size), None)

    def mark_pinned(self, address: int, size: int = 1, device_address: int | None = None) -> None:
        """The device sees the memory at `device_address`, or else at the same address."""
        self._mark(range(address, address + size), address if device_address is None else device_address)

    def _mark(self, addresses: range, seen_at: int | None) -> None:
        _launch.take_cpu_tensors_for_device_memory(False)  # from now on, the driver is asked about each
        self.host_memory[addresses] = seen_at

    def device_address(self, address: int) -> int | None:
        """Where the device sees an address. None if it does not."""
        for span, seen_at in self.host_memory.items():
            if address in span:
                return None if seen_at is None else seen_at + address - span.start
        return address

    def fail(self, function: str, status: int = 999, after: int = 0) -> None:
        """Make one call of a driver function return `status`, once `after` calls have succeeded."""
        self.failures[function] = status, after

    def take(self) -> list[Launch]:
        """The launches since the last `take`."""
        taken, self.launches = self.launches, []
        return taken

    @contextlib.contextmanager
    def quiet(self, block_for: int = 0) -> Iterator[Callable[[], int]]:
        """For timing: launches are only counted, by the function given, and cost next to nothing.

        With `block_for`, each takes that many seconds in C, as on a full queue.
        """
        ctypes.c_uint.in_dll(self.library, "recording_quiet_seconds").value = block_for
        flag: Any = ctypes.c_int.in_dll(self.library, "recording_quiet")
        counter = ctypes.c_uint64.in_dll(self.library, "recording_quiet_launches")
        before, first = flag.value, counter.value
        flag.value = 1
        try:
            yield lambda: counter.value - first
        finally:
            flag.value = before
