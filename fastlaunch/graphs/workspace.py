"""Where graphs are captured, and where their temporaries live.

Graphs that are replayed on one stream never run at the same time, so they can share both.
"""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from fastlaunch.gpu import capture, release
from fastlaunch.graphs.reasons import Refusal
from fastlaunch.torch_private import internals

LANES = 6
_SHARED_BLOCK = 20 << 20  # torch's allocator takes blocks of this size for smaller buffers


@dataclasses.dataclass
class Captured:
    """Filled in when the capture ends."""

    handle: int = 0
    owned: Any = None
    replay: Callable[[], None] | None = None


@functools.cache
def lanes_for(device: int, stream: int) -> list[int]:
    """They last for good: torch keeps a cuBLAS workspace for each stream that it has seen, and graphs use that."""
    return [capture.new_stream() for _ in range(LANES)]


class Workspace:
    """Without CUDA in torch, which leaves launches on the recording driver. `size` is the bytes it is meant for."""

    def __init__(self, device: int, stream: int, size: int) -> None:
        self.device, self.stream, self.size, self.lanes = device, stream, size, lanes_for(device, stream)
        self._allocated: list[Any] = []

    @contextlib.contextmanager
    def capturing(self, is_random: bool, blas_lanes: Collection[int]) -> Iterator[Captured]:
        """The first lane captures, and the others must have joined it again by the end."""
        captured = Captured()
        capture.begin(self.lanes[0])
        try:
            yield captured
        except BaseException:
            capture.abandon(self.lanes[0])
            raise
        finally:
            allocated, self._allocated = self._allocated, []
        graph = capture.CapturedGraph(self.lanes[0])
        captured.handle, captured.owned = graph.handle, (graph, allocated, self)

    def use_lane(self, lane: int) -> None:
        """For what follows. Memory that is freed is used again only on the lane that allocated it."""

    def allocate(self, size: int) -> Any:
        """A storage."""
        self._allocated.append(torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage())
        return self._allocated[-1]

    def capture_operator(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise Refusal("torch cannot capture its operators without CUDA")


@functools.cache
def _lasting_pool(device: int) -> Any:
    """For cuBLAS's workspaces. Whoever clears those must not free memory that graphs still use."""
    pool = torch.cuda.graph_pool_handle()
    with internals.allocating_from(device, pool, keep=True):
        return pool


class CudaWorkspace(Workspace):
    _random_stream: dict[int, int] = {}  # noqa: RUF012

    def __init__(self, device: int, stream: int, size: int) -> None:
        super().__init__(device, stream, size)
        self._streams = [torch.cuda.ExternalStream(lane, device) for lane in self.lanes]
        self._pool = torch.cuda.graph_pool_handle()
        with internals.allocating_from(device, self._pool, keep=True):
            # This only tells torch's allocator, which then frees the memory whenever it is safe and needed.
            weakref.finalize(self, internals.release_pool, device, self._pool).atexit = False
            # The pool then carves the first lane's large buffers out of one block, where each size would get its own.
            with torch.cuda.stream(self._streams[0]):
                self.allocate(size * (size > _SHARED_BLOCK))

    @contextlib.contextmanager
    def capturing(self, is_random: bool, blas_lanes: Collection[int]) -> Iterator[Captured]:
        caller = torch.cuda.current_stream()
        # Setting up runs kernels on the lanes, which use what replays in flight are using.
        outside_the_capture = [self._streams[lane] for lane in {*blas_lanes, *[0] * is_random}]
        try:
            for stream in outside_the_capture:
                stream.wait_stream(caller)
            for lane in blas_lanes:
                self._set_up_blas(lane)
            self.use_lane(0)
            if is_random:
                with self._capturing_with_torch() as captured:
                    yield captured
            else:
                with internals.allocating_from(self.device, self._pool), super().capturing(False, ()) as captured:
                    yield captured
        finally:
            torch.cuda.set_stream(caller)
            for stream in outside_the_capture:
                caller.wait_stream(stream)

    def _set_up_blas(self, lane: int) -> None:
        self.use_lane(lane)
        with internals.allocating_from(self.device, _lasting_pool(self.device)):
            torch.cuda.current_blas_handle()
            square = torch.zeros(8, 8, dtype=torch.float16, device=self.device)
            torch.addmm(square[0], square, square)  # cuBLASLt has a workspace of its own

    @contextlib.contextmanager
    def _capturing_with_torch(self) -> Iterator[Captured]:
        """Only torch's own graphs can draw random numbers.

        All of them read the generator's position from the same device memory, so they must stay on one stream. And
        during their capture, the generator raises in every other thread.
        """
        if self._random_stream.setdefault(self.device, self.stream) != self.stream:
            raise Refusal("it draws random numbers, and another stream already replays a graph that does")
        if any(not thread.daemon and thread is not threading.current_thread() for thread in threading.enumerate()):
            raise Refusal("it draws random numbers, which torch cannot capture while other threads may draw some")
        captured, graph = Captured(), torch.cuda.CUDAGraph(keep_graph=True)
        release.when_collected(captured, id, graph)  # its destructor calls the driver
        graph.capture_begin(self._pool, "relaxed")
        try:
            yield captured
            self.use_lane(0)
            graph.capture_end()
        except BaseException:
            self._recover(graph)
            raise
        graph.instantiate()
        captured.handle, captured.owned, captured.replay = graph.raw_cuda_graph_exec(), self, graph.replay

    def _recover(self, graph: Any) -> None:
        """The generator stays in its capturing state until some capture ends well."""
        self.use_lane(0)
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
        internals.abandon_capture(self.device, self._pool)
        spare = torch.cuda.CUDAGraph()
        spare.capture_begin(capture_error_mode="relaxed")
        torch.zeros(1, device=self.device)
        spare.capture_end()

    def use_lane(self, lane: int) -> None:
        torch.cuda.set_stream(self._streams[lane])

    def allocate(self, size: int) -> Any:
        return torch.empty(size, dtype=torch.uint8, device=self.device).untyped_storage()

    def capture_operator(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)


def new_workspace(device: Any, index: int, stream: int, size: int) -> Workspace:
    return (CudaWorkspace if device.type == "cuda" else Workspace)(index, stream, size)
