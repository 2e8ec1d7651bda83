"""Stream capture and graphs."""

import ctypes
import dataclasses
import graphlib
import random

from fastlaunch.testing.calls.base import Result, read, require, write
from fastlaunch.testing.calls.streams import Capturing, Streams
from fastlaunch.testing.machine import Launch

_shuffler = random.Random(0)


class Graphs(Streams):
    def cuStreamIsCapturing(self, stream: int, out: int) -> None:
        write("i", out, stream in self.captures)

    def cuStreamBeginCapture(self, stream: int) -> None:
        require(stream and stream not in self.captures, Result.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        self.captures[stream] = Capturing(self._new(0))
        self.graphs[self.captures[stream].graph] = {}

    def cuStreamGetCaptureInfo(self, stream: int, status: int, number: int, graph: int, nodes: int, count: int) -> None:
        write("i", status, stream in self.captures)
        if stream in self.captures:
            capturing = self.captures[stream]
            self.last_nodes = (ctypes.c_uint64 * len(capturing.last))(*capturing.last)
            write("Q", number, capturing.graph)
            write("Q", graph, capturing.graph)
            write("Q", nodes, ctypes.addressof(self.last_nodes))
            write("Q", count, len(capturing.last))

    def cuStreamEndCapture(self, stream: int, out: int) -> None:
        ended = self.captures[stream]
        for other in [other for other, capturing in self.captures.items() if capturing.graph == ended.graph]:
            del self.captures[other]
        nodes = self.graphs[ended.graph]
        require(
            ended.last.union(*(node.after for node in nodes.values())) == nodes.keys(),
            Result.CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
        )
        write("Q", out, ended.graph)

    def cuGraphGetNodes(self, graph: int, _: int, count: int) -> None:
        write("Q", count, len(self.graphs[graph]))

    def cuGraphInstantiateWithFlags(self, out: int, graph: int) -> None:
        self.graphs[self._new(out)] = dict(self.graphs[graph])

    def cuGraphDestroy(self, graph: int) -> None:
        del self.graphs[graph]

    def cuGraphExecDestroy(self, graph: int) -> None:
        del self.graphs[graph]

    def cuGraphExecKernelNodeSetParams(self, graph: int, handle: int, description: int) -> None:
        function, *sizes, shared, params = read("Q7IQ", description)
        node = self.graphs[graph][handle]
        assert isinstance(node.work, Launch)
        values = self._params(self._function(function), params)
        launch = dataclasses.replace(
            node.work, grid=tuple(sizes[:3]), block=tuple(sizes[3:]), shared=shared, params=values
        )
        self.graphs[graph][handle] = dataclasses.replace(node, work=launch)

    def cuGraphLaunch(self, graph: int, stream: int) -> None:
        """In any order that the edges allow, and another on each launch, so that a missing edge shows."""
        self._device()
        nodes = dict(self.graphs[graph])
        order = graphlib.TopologicalSorter({handle: node.after for handle, node in nodes.items()})
        ready: list[int] = []
        order.prepare()
        while order.is_active():
            ready += order.get_ready()
            handle = ready.pop(_shuffler.choice([-1, _shuffler.randrange(len(ready))]))
            work = nodes[handle].work
            self._run(dataclasses.replace(work, stream=stream)) if isinstance(work, Launch) else work()
            order.done(handle)
