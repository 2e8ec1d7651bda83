"""Devices and contexts."""

import ctypes

from cuda.bindings import driver as cuda

from fastlaunch.testing.calls.base import (
    DEVICE,
    Calls,
    Result,
    low,
    require,
    write,
)
from fastlaunch.testing.calls.words import c_string
from fastlaunch.testing.machine import FIRST_CONTEXT, RecordingDriver


class Devices(Calls):
    cuInit = cuCtxGetCurrent = Calls._succeed
    cuCtxSynchronize = Calls._succeed_in_context

    def __init__(self, driver: RecordingDriver) -> None:
        super().__init__(driver)
        self.limits: dict[int, int] = {}

    def cuDriverGetVersion(self, out: int) -> None:
        write("i", out, self.driver.version)

    def cuGetErrorName(self, status: int, out: int) -> None:
        write("Q", out, ctypes.addressof(c_string(Result(low(status)).name)))

    def cuGetErrorString(self, status: int, out: int) -> None:
        words = Result(low(status)).name.removeprefix("CUDA_ERROR_").replace("_", " ").lower()
        write("Q", out, ctypes.addressof(c_string(words)))

    def cuDeviceGetCount(self, out: int) -> None:
        write("i", out, self.driver.device_count)

    def cuDeviceGet(self, out: int, index: int) -> None:
        require(low(index) < self.driver.device_count, Result.CUDA_ERROR_INVALID_DEVICE)
        write("i", out, low(index))

    def cuDeviceGetName(self, out: int) -> None:
        write("17s", out, b"Recording driver")

    def cuDeviceGetAttribute(self, out: int, attribute: int, device: int) -> None:
        require(low(device) < self.driver.device_count, Result.CUDA_ERROR_INVALID_DEVICE)
        major, minor = self.driver.capability
        known = {**DEVICE, "COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor}
        values = {
            int(getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")): value for name, value in known.items()
        }
        require(low(attribute) in values)
        write("i", out, values[low(attribute)])

    def cuDevicePrimaryCtxRetain(self, out: int, device: int) -> None:
        write("Q", out, FIRST_CONTEXT + low(device))

    def cuCtxSetCurrent(self, context: int) -> None:
        self.driver.library.recording_set_context(ctypes.c_uint64(context))

    def cuCtxGetLimit(self, out: int, limit: int) -> None:
        write("Q", out, self.limits.get(low(limit), 1 << 20))

    def cuCtxSetLimit(self, limit: int, value: int) -> None:
        self.limits[low(limit)] = value
