"""What all of the driver's functions share."""

from typing import Any

from cuda.bindings import driver as cuda

from fastlaunch.testing.calls.words import Api, Refusal, low, read, write
from fastlaunch.testing.machine import FIRST_CONTEXT, Function

__all__ = ["Calls", "Refusal", "Result", "low", "read", "require", "write"]

Result = cuda.CUresult
MAX_THREADS, MAX_DYNAMIC_SHARED, NON_PORTABLE_CLUSTERS = 0, 8, 14  # function attributes
DEVICE = {  # an H100's
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 232448,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 233472,
    "MAX_REGISTERS_PER_BLOCK": 65536,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
    "MULTIPROCESSOR_COUNT": 132,
    "WARP_SIZE": 32,
    "CLOCK_RATE": 1980000,
    "MEMORY_CLOCK_RATE": 2619000,
    "GLOBAL_MEMORY_BUS_WIDTH": 5120,
    "L2_CACHE_SIZE": 50 << 20,
}


def require(condition: object, status: Any = Result.CUDA_ERROR_INVALID_VALUE) -> None:
    if not condition:
        raise Refusal(status)


class Calls(Api):
    def _device(self) -> int:
        context = self.driver.library.recording_context()
        require(context, Result.CUDA_ERROR_INVALID_CONTEXT)
        return int(context - FIRST_CONTEXT)

    def _function(self, handle: int) -> Function:
        require(handle in self.driver.functions, Result.CUDA_ERROR_INVALID_HANDLE)
        return self.driver.functions[handle]

    def _succeed_in_context(self) -> None:
        self._device()
