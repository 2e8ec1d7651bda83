"""Allocate, copy, launch and free with only NumPy and cuda-python."""

import numpy as np
import triton
import triton.language as tl
from cuda.bindings import driver as cuda

import fastlaunch


@triton.jit
def square(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, mask=at < n)
    tl.store(x + at, value * value, mask=at < n)


def check(status, result=None):
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(status)
    return result


check(*cuda.cuInit(0))
check(*cuda.cuCtxSetCurrent(check(*cuda.cuDevicePrimaryCtxRetain(0))))
stream = check(*cuda.cuStreamCreate(0))

values = np.arange(3000, dtype=np.float32)
result = np.empty_like(values)
memory = check(*cuda.cuMemAlloc(values.nbytes))
x = fastlaunch.pointer(memory, "fp32")

with fastlaunch.prepare(square, x, values.size, BLOCK=1024) as kernel:
    check(*cuda.cuMemcpyHtoDAsync(memory, values, values.nbytes, stream))
    kernel[(triton.cdiv(values.size, 1024),)](x, values.size, stream=stream)
    check(*cuda.cuMemcpyDtoHAsync(result, memory, values.nbytes, stream))
    check(*cuda.cuStreamSynchronize(stream))

check(*cuda.cuMemFree(memory))
check(*cuda.cuStreamDestroy(stream))
assert np.array_equal(result, values * values)
print(result[:5])
