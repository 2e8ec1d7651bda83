"""Timing kernels with CUDA events, for autotuning without torch."""

import contextlib
import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastlaunch import _launch
from fastlaunch.gpu import device, memory, release
from fastlaunch.gpu.api import call, error, raw

_MOST_REPEATS = 500


def _elapsed(start: Any, end: Any) -> float:
    # cuda-bindings 13 asks for the form that came with CUDA 12.8.
    query, milliseconds = raw("cuEventElapsedTime", *[ctypes.c_void_p] * 3), ctypes.c_float()
    if status := query(ctypes.byref(milliseconds), int(start), int(end)):
        raise error(status, "cuEventElapsedTime")
    return milliseconds.value


def _time(function: Callable[[], object], repeats: int, flush: memory.Allocation) -> list[float]:
    stream = _launch.get_stream()
    with contextlib.ExitStack() as cleanup:

        def mark() -> Any:
            event = call("cuEventCreate", 0)
            cleanup.callback(call, "cuEventDestroy", event)
            call("cuEventRecord", event, stream)
            return event

        spans = []
        for _ in range(repeats):
            memory.zero(flush.data_ptr(), flush.size, stream)
            start = mark()
            function()
            spans.append((start, mark()))
        call("cuStreamSynchronize", stream)
        return [_elapsed(*span) for span in spans]


def do_bench(
    function: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    quantiles: Sequence[float] | None = None,
) -> Any:
    """Milliseconds per call with a cold L2 cache: the given quantiles, or the mean.

    `warmup` and `rep` are milliseconds to spend, as in `triton.testing.do_bench`.
    """
    function()  # compiles
    # Clearing this much also takes longer than a launch, so the host's time stays out of the spans.
    flush = memory.Allocation(4 * device.attribute(device.current(), "L2_CACHE_SIZE"))
    estimate = max(float(np.mean(_time(function, 5, flush))), 1e-3)
    _time(function, min(int(warmup / estimate), _MOST_REPEATS // 4), flush)
    times = _time(function, min(max(int(rep / estimate), 1), _MOST_REPEATS), flush)
    del flush
    release.flush()
    if quantiles is None:
        return float(np.mean(times))
    found = np.quantile(times, quantiles).tolist()
    return found if len(found) > 1 else found[0]
