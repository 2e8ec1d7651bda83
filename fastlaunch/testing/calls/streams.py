"""Streams, events and launches."""

import ctypes
import math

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


class Streams(Calls):
    cuStreamDestroy = Calls._succeed
    cuStreamSynchronize = Calls._succeed_in_context

    def __init__(self, driver: RecordingDriver) -> None:
        super().__init__(driver)
        self.events: dict[int, int] = {}  # the stream that each was recorded on
        self.captures: dict[int, int] = {}  # the graph, by stream
        self.graphs: dict[int, dict[int, Launch]] = {}  # also the instantiated ones

    def cuStreamCreate(self, out: int) -> None:
        self._new(out)

    def cuEventCreate(self, out: int) -> None:
        self.events[self._new(out)] = 0

    def cuEventRecord(self, event: int, stream: int) -> None:
        self.events[event] = stream

    def cuEventDestroy(self, event: int) -> None:
        del self.events[event]

    def cuEventElapsedTime(self, out: int) -> None:
        write("f", out, 50.0)  # all configs tie, so an autotuner picks the first, and soon

    def cuStreamWaitEvent(self, stream: int, event: int) -> None:
        self.driver.waits.append((stream, self.events[event]))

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
            self.graphs[self.captures[stream]][next(self.driver.handles)] = launch
        else:
            self._run(launch)

    def _run(self, launch: Launch) -> None:
        if self.driver.on_launch is not None:
            self.driver.on_launch(launch)
        self.driver.launches.append(launch)
