"""Graphs, of kernel nodes in one chain."""

import ctypes
import dataclasses

from fastlaunch.testing.calls.base import (
    Result,
    read,
    require,
    write,
)
from fastlaunch.testing.calls.streams import Streams


class Graphs(Streams):
    def cuStreamIsCapturing(self, stream: int, out: int) -> None:
        write("i", out, stream in self.captures)

    def cuStreamBeginCapture(self, stream: int) -> None:
        require(stream and stream not in self.captures, Result.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        self.captures[stream] = self._new(0)
        self.graphs[self.captures[stream]] = {}

    def cuStreamGetCaptureInfo(self, stream: int, status: int, number: int, graph: int, nodes: int, count: int) -> None:
        self.last_nodes = (ctypes.c_uint64 * 1)(*list(self.graphs[self.captures[stream]])[-1:])
        write("i", status, 1)
        write("Q", number, 1)
        write("Q", graph, self.captures[stream])
        write("Q", nodes, ctypes.addressof(self.last_nodes))
        write("Q", count, bool(self.last_nodes[0]))

    def cuStreamEndCapture(self, stream: int, out: int) -> None:
        write("Q", out, self.captures.pop(stream))

    def cuGraphGetNodes(self, graph: int, _: int, count: int) -> None:
        write("Q", count, len(self.graphs[graph]))

    def cuGraphInstantiateWithFlags(self, out: int, graph: int) -> None:
        self.graphs[self._new(out)] = dict(self.graphs[graph])

    def cuGraphDestroy(self, graph: int) -> None:
        del self.graphs[graph]

    def cuGraphExecDestroy(self, graph: int) -> None:
        del self.graphs[graph]

    def cuGraphExecKernelNodeSetParams(self, graph: int, node: int, description: int) -> None:
        handle, *sizes, shared, params = read("Q7IQ", description)
        self.graphs[graph][node] = dataclasses.replace(
            self.graphs[graph][node],
            grid=tuple(sizes[:3]),
            block=tuple(sizes[3:]),
            shared=shared,
            params=self._params(self._function(handle), params),
        )

    def cuGraphLaunch(self, graph: int, stream: int) -> None:
        self._device()
        for launch in list(self.graphs[graph].values()):
            self._run(dataclasses.replace(launch, stream=stream))
