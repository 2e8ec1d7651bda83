"""Stream capture, and the graphs made by it."""

import ctypes
from typing import Any

from fastlaunch.gpu import release
from fastlaunch.gpu.api import call, cuda, error, raw


def new_stream() -> int:
    """Non-blocking, so that other threads can go on using the default stream while it captures."""
    return int(call("cuStreamCreate", int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))


def begin(stream: int) -> None:
    """Relaxed, so that other threads can go on allocating."""
    call("cuStreamBeginCapture", stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)


def last_node(stream: int) -> int:
    """The node that was just captured. cuda-python would ask for a form of this call that came with CUDA 12.3."""
    status, nodes, count = ctypes.c_int(), ctypes.POINTER(ctypes.c_void_p)(), ctypes.c_size_t()
    get_info = raw("cuStreamGetCaptureInfo", *[ctypes.c_void_p] * 6)
    if failure := get_info(stream, ctypes.byref(status), None, None, ctypes.byref(nodes), ctypes.byref(count)):
        raise error(failure, "cuStreamGetCaptureInfo")
    if count.value != 1:
        raise RuntimeError("the stream did not capture the launch")
    return int(nodes[0])


class Mark:
    """A point in a stream's work, for other streams to wait for."""

    def __init__(self, stream: int) -> None:
        self._event = call("cuEventCreate", int(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        call("cuEventRecord", self._event, stream)

    def hold_up(self, stream: int) -> None:
        call("cuStreamWaitEvent", stream, self._event, 0)

    def destroy(self) -> None:
        cuda.cuEventDestroy(self._event)


class CapturedGraph:
    """Ends a stream's capture. Destroyed after the object; replays in flight still finish."""

    def __init__(self, stream: int) -> None:
        graph: Any = call("cuStreamEndCapture", stream)
        self.handle = 0
        try:
            self.handle = int(call("cuGraphInstantiate", graph, 0))
        finally:  # a node can be changed only while its source graph exists
            release.when_collected(self, _destroy, graph, self.handle)


def abandon(stream: int) -> None:
    status, graph = cuda.cuStreamEndCapture(stream)
    if status == cuda.CUresult.CUDA_SUCCESS:
        cuda.cuGraphDestroy(graph)


def _destroy(graph: Any, executable: int) -> None:
    if executable:
        cuda.cuGraphExecDestroy(executable)
    cuda.cuGraphDestroy(graph)
