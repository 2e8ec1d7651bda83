"""What all of the driver's functions share."""

import ctypes
import struct
from typing import Any

from cuda.bindings import driver as cuda

from fastlaunch.testing.machine import FIRST_CONTEXT, Function, RecordingDriver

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


class Refusal(Exception):
    pass


def require(condition: object, status: Any = Result.CUDA_ERROR_INVALID_VALUE) -> None:
    if not condition:
        raise Refusal(status)


def read(form: str, address: int) -> tuple[Any, ...]:
    return struct.unpack(form, ctypes.string_at(address, struct.calcsize(form)))


def write(form: str, address: int, *values: Any) -> None:
    if address:
        ctypes.memmove(address, struct.pack(form, *values), struct.calcsize(form))


def low(word: int) -> int:
    """An `int` argument: the upper half of its register is undefined."""
    return word & 0xFFFFFFFF


class Calls:
    def __init__(self, driver: RecordingDriver) -> None:
        self.driver = driver

    def _device(self) -> int:
        context = self.driver.library.recording_context()
        require(context, Result.CUDA_ERROR_INVALID_CONTEXT)
        return int(context - FIRST_CONTEXT)

    def _function(self, handle: int) -> Function:
        require(handle in self.driver.functions, Result.CUDA_ERROR_INVALID_HANDLE)
        return self.driver.functions[handle]

    def _new(self, out: int) -> int:
        handle = next(self.driver.handles)
        write("Q", out, handle)
        return handle

    def _succeed(self) -> None:
        pass

    def _succeed_in_context(self) -> None:
        self._device()
