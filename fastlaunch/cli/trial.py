"""The part of `fastlaunch doctor` that needs a working Triton: real launches."""

import numpy as np
import triton
import triton.language as tl

import fastlaunch

_COUNT = 128


@triton.jit
def _count_from(out: tl.tensor, start: tl.tensor, COUNT: tl.constexpr) -> None:
    tl.store(out + tl.arange(0, COUNT), start + tl.arange(0, COUNT))


def launch() -> None:
    """Raises unless a launch takes the fast path and gives the right result."""
    from fastlaunch.gpu import device, memory  # imports cuda-python

    buffer, result = memory.Allocation(4 * _COUNT), np.zeros(_COUNT, np.int32)
    for start in (3, 7):
        _count_from[(1,)](fastlaunch.pointer(buffer.data_ptr(), "i32"), start, _COUNT)
    memory.copy(result.ctypes.data, buffer.data_ptr(), result.nbytes, 0)
    device.synchronize()
    _check(result)


def compare_with_triton() -> None:
    """The same with torch's memory, and stock Triton must give that result too."""
    import torch

    results = []
    for switch in (fastlaunch.uninstall, fastlaunch.install):
        switch()
        out = torch.zeros(_COUNT, dtype=torch.int32, device=triton.runtime.driver.active.get_active_torch_device())
        for start in (3, 7):
            _count_from[(1,)](out, start, _COUNT)
        results.append(out.tolist())
    if results[0] != results[1]:
        raise RuntimeError("the result differs from stock Triton's")
    _check(np.array(results[1]))


def _check(result: np.ndarray) -> None:
    if not np.array_equal(result, np.arange(7, 7 + _COUNT)):
        raise RuntimeError("the kernel gave a wrong result")
    if fastlaunch.stats(_count_from).fast != 1:
        raise RuntimeError(f"the launch did not take the fast path: {fastlaunch.stats(_count_from)}")
