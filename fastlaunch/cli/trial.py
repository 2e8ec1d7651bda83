"""The part of `fastlaunch doctor` that needs a working Triton and cuda-python: one real launch."""

import numpy as np
import triton
import triton.language as tl

import fastlaunch
from fastlaunch.gpu import device, memory

_COUNT = 128


@triton.jit
def _count_from(out: tl.tensor, start: tl.tensor, COUNT: tl.constexpr) -> None:
    tl.store(out + tl.arange(0, COUNT), start + tl.arange(0, COUNT))


def launch() -> None:
    """Raises unless a launch takes the fast path and gives the right result."""
    buffer, result = memory.Allocation(4 * _COUNT), np.zeros(_COUNT, np.int32)
    for start in (3, 7):
        _count_from[(1,)](fastlaunch.pointer(buffer.data_ptr(), "i32"), start, _COUNT)
    memory.copy(result.ctypes.data, buffer.data_ptr(), result.nbytes, 0)
    device.synchronize()
    if not np.array_equal(result, np.arange(7, 7 + _COUNT)):
        raise RuntimeError("the kernel gave a wrong result")
    if fastlaunch.stats(_count_from).fast != 1:
        raise RuntimeError(f"the launch did not take the fast path: {fastlaunch.stats(_count_from)}")
