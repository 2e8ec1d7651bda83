"""What the driver forbids during a stream capture, and what a captured graph needs afterwards."""

import threading

from fastlaunch.testing.calls.base import Result, low, read, require, write
from fastlaunch.testing.calls.graphs import Graphs
from fastlaunch.testing.calls.memory import Memory
from fastlaunch.testing.calls.modules import Modules
from fastlaunch.testing.machine import RecordingDriver

_GLOBAL, _THREAD_LOCAL, _RELAXED = range(3)  # capture modes


class CaptureRules(Modules, Memory, Graphs):
    """A forbidden call fails, and invalidates the captures that forbid it."""

    def __init__(self, driver: RecordingDriver) -> None:
        super().__init__(driver)
        self.begun: dict[int, tuple[int, int]] = {}  # the mode and the thread, by capturing stream
        self.invalidated: set[int] = set()
        self.thread = threading.local()
        self.captured_modules: dict[int, set[int]] = {}  # by graph

    def _forbid(self, streams: list[int], status: object = Result.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) -> None:
        self.invalidated.update(streams)
        require(not streams, status)

    def _unsafe(self) -> None:
        """For what cuda.h calls a potentially unsafe call."""
        own, me = getattr(self.thread, "mode", _GLOBAL), threading.get_ident()
        strict = [(stream, *how) for stream, how in self.begun.items() if _RELAXED not in (own, how[0])]
        self._forbid([stream for stream, mode, thread in strict if thread == me or own == mode == _GLOBAL])

    def cuThreadExchangeStreamCaptureMode(self, mode: int) -> None:
        before, (self.thread.mode,) = getattr(self.thread, "mode", _GLOBAL), read("i", mode)
        write("i", mode, before)

    def cuStreamBeginCapture(self, stream: int, mode: int = _GLOBAL) -> None:
        super().cuStreamBeginCapture(stream)
        self.begun[stream] = low(mode), threading.get_ident()

    def cuStreamEndCapture(self, stream: int, out: int) -> None:
        self.begun.pop(stream, None)
        super().cuStreamEndCapture(stream, out)
        if stream in self.invalidated:
            self.invalidated.remove(stream)
            write("Q", out, 0)
            require(False, Result.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)

    def cuModuleUnload(self, module: int) -> None:
        self._unsafe()
        super().cuModuleUnload(module)

    def cuMemAlloc(self, out: int) -> None:
        self._unsafe()
        super().cuMemAlloc(out)

    def cuMemFree(self) -> None:
        self._unsafe()

    def cuCtxSynchronize(self) -> None:
        self._device()
        self._forbid(list(self.begun))

    def cuStreamSynchronize(self, stream: int = 0) -> None:
        self._device()
        self._forbid([stream] * (stream in self.begun))
        self._unsafe()

    def cuStreamWaitEvent(self, stream: int, event: int) -> None:
        """An event from outside cannot enter a capture, and the legacy stream cannot join one."""
        source, recorded = self.events[event]
        if recorded is None:
            self._forbid([stream] * (stream in self.begun), Result.CUDA_ERROR_STREAM_CAPTURE_ISOLATION)
        elif stream <= 1:
            self._forbid([source], Result.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
        super().cuStreamWaitEvent(stream, event)

    def cuLaunchKernelEx(self, config: int, handle: int, params: int) -> None:
        super().cuLaunchKernelEx(config, handle, params)
        *_, stream = read("7IQ", config)
        if stream in self.captures:
            self.captured_modules.setdefault(self.captures[stream].graph, set()).add(self._function(handle).module)

    def cuGraphInstantiateWithFlags(self, out: int, graph: int) -> None:
        super().cuGraphInstantiateWithFlags(out, graph)
        self.captured_modules[read("Q", out)[0]] = self.captured_modules.get(graph, set())

    def cuGraphDestroy(self, graph: int) -> None:
        self.captured_modules.pop(graph, None)
        super().cuGraphDestroy(graph)

    def cuGraphExecDestroy(self, graph: int) -> None:
        self.captured_modules.pop(graph, None)
        super().cuGraphExecDestroy(graph)

    def cuGraphLaunch(self, graph: int, stream: int) -> None:
        """The real driver crashes if a kernel of the graph has been unloaded."""
        modules = self.captured_modules.get(graph, ())
        require(all(module in self.driver.modules for module in modules), Result.CUDA_ERROR_INVALID_HANDLE)
        super().cuGraphLaunch(graph, stream)
