"""Streams, events and launches."""

import ctypes
import dataclasses
import math
from collections.abc import Callable

from fastlaunch.testing.calls.base import (
    MAX_DYNAMIC_SHARED,
    MAX_THREADS,
    NON_PORTABLE_CLUSTERS,
    Calls,
    Result,
    read,
    require,
    write,
)
from fastlaunch.testing.machine import Function, Launch, RecordingDriver

_CLUSTER = 4  # the launch attribute


@dataclasses.dataclass(frozen=True)
class Node:
    work: Launch | Callable[[], object]
    after: frozenset[int]


@dataclasses.dataclass(frozen=True)
class Capturing:
    graph: int
    last: frozenset[int] = frozenset()
    """The nodes that the stream's next one comes after."""


class Streams(Calls):
    cuStreamDestroy = Calls._succeed
    cuStreamSynchronize = Calls._succeed_in_context

    def __init__(self, driver: RecordingDriver) -> None:
        super().__init__(driver)
        self.events: dict[
            int, tuple[int, Capturing | None]
        ] = {}  # the stream that each was recorded on, as it was then
        self.captures: dict[int, Capturing] = {}  # by stream
        self.graphs: dict[int, dict[int, Node]] = {}  # also the instantiated ones

    def cuStreamCreate(self, out: int) -> None:
        self._new(out)

    def cuEventCreate(self, out: int) -> None:
        self.events[self._new(out)] = 0, None

    def cuEventRecord(self, event: int, stream: int) -> None:
        self.events[event] = stream, self.captures.get(stream)

    def cuEventDestroy(self, event: int) -> None:
        del self.events[event]

    def cuEventElapsedTime(self, out: int) -> None:
        write("f", out, 50.0)  # all configs tie, so an autotuner picks the first, and soon

    def cuStreamWaitEvent(self, stream: int, event: int) -> None:
        source, recorded = self.events[event]
        own = self.captures.get(stream, recorded)
        if own is None:
            return self.driver.waits.append((stream, source))
        self.captures[stream] = Capturing(own.graph, own.last | (recorded or own).last)
        return None

    def add_node(self, stream: int, work: Launch | Callable[[], object]) -> None:
        """Add to what the stream is capturing. A callable stands for work that is not a launch of Triton's."""
        capturing, node = self.captures[stream], next(self.driver.handles)
        self.graphs[capturing.graph][node] = Node(work, capturing.last)
        self.captures[stream] = Capturing(capturing.graph, frozenset([node]))

    def _params(self, function: Function, params: int) -> tuple[bytes, ...]:
        places = read(f"{len(function.sizes)}Q", params) if function.sizes else ()
        return tuple(ctypes.string_at(place, size) for place, size in zip(places, function.sizes, strict=True))

    def cuLaunchKernelEx(self, config: int, handle: int, params: int) -> None:
        function = self._function(handle)
        require(function.device == self._device(), Result.CUDA_ERROR_INVALID_HANDLE)
        *sizes, shared, stream, first, count = read("7IQQI", config)
        grid, block = tuple(sizes[:3]), tuple(sizes[3:])
        found = [read("I4x3I", first + 72 * index) for index in range(count)]
        attributes = tuple((key, tuple(value[: 3 if key == _CLUSTER else 1])) for key, *value in found)
        require(all(0 < size <= most for size, most in zip(grid, (2**31 - 1, 65535, 65535), strict=True)))
        require(math.prod(block) <= function.attributes[MAX_THREADS])
        require(shared <= function.attributes[MAX_DYNAMIC_SHARED])
        cluster = math.prod(dict(attributes).get(_CLUSTER, ()))
        require(cluster <= 8 or function.attributes[NON_PORTABLE_CLUSTERS], Result.CUDA_ERROR_INVALID_CLUSTER_SIZE)
        values = self._params(function, params)
        launch = Launch(
            function.name, function.binary, function.device, grid, block, shared, stream, attributes, values
        )
        if stream in self.captures:
            self.add_node(stream, launch)
        else:
            self._run(launch)

    def _run(self, launch: Launch) -> None:
        if self.driver.on_launch is not None:
            self.driver.on_launch(launch)
        self.driver.launches.append(launch)
