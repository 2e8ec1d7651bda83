"""Stream capture, and the graphs made by it."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from fastlaunch._launch import Packed, launch_packed
from fastlaunch.gpu import device
from fastlaunch.gpu.api import call, cuda, is_forked


class Capture:
    """What is sent to `stream` is recorded and not run. After the capture, `graph` is None if it was broken."""

    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.graph: Any = None

    def last_node(self) -> int:
        return int(call("cuStreamGetCaptureInfo", self.stream)[3][0])

    def node_count(self) -> int:
        return int(call("cuGraphGetNodes", self.graph, 0)[1])


def _destroy(function: str, handle: Any) -> None:
    if not is_forked():
        getattr(cuda, function)(handle)


@contextlib.contextmanager
def capturing() -> Iterator[Capture]:
    device.current()
    # Non-blocking and relaxed, so that other threads can go on using the default stream and allocating.
    capture = Capture(int(call("cuStreamCreate", int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))))
    try:
        call("cuStreamBeginCapture", capture.stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield capture
        finally:
            status, graph = cuda.cuStreamEndCapture(capture.stream)
            if status == cuda.CUresult.CUDA_SUCCESS:
                capture.graph = graph
                weakref.finalize(capture, _destroy, "cuGraphDestroy", graph).atexit = False
    finally:
        cuda.cuStreamDestroy(capture.stream)


class Executable:
    """A graph of the launches, in order. Destroyed with the object; replays in flight still finish."""

    def __init__(self, launches: Sequence[Packed]) -> None:
        self.nodes = []
        with capturing() as self._source:  # a node can be changed only while its source graph exists
            for launch in launches:
                launch_packed(launch, self._source.stream)
                self.nodes.append(self._source.last_node())
        if self._source.graph is None:
            raise RuntimeError("the stream capture was broken off")
        self.handle = int(call("cuGraphInstantiate", self._source.graph, 0))
        weakref.finalize(self, _destroy, "cuGraphExecDestroy", self.handle).atexit = False
