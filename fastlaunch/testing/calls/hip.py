"""How the recording HIP runtime answers each call. It refuses what hip_runtime_api.h says that the real one refuses."""

import ctypes
import enum
import math
import struct
from typing import TYPE_CHECKING

from fastlaunch.testing import code_objects
from fastlaunch.testing.calls.words import Api, Refusal, c_string, low, read, write
from fastlaunch.testing.images import Image
from fastlaunch.testing.machine import Function, Launch

if TYPE_CHECKING:
    from fastlaunch.testing.hip import RecordingHip


class Error(enum.IntEnum):
    hipErrorInvalidValue = 1
    hipErrorInvalidDevice = 101
    hipErrorNoBinaryForGpu = 209
    hipErrorInvalidHandle = 400
    hipErrorNotFound = 500
    hipErrorIllegalAddress = 700
    hipErrorLaunchOutOfResources = 701


PROPERTIES_SIZE = 1472  # of a hipDeviceProp_t
PROPERTIES = {  # its fields: the offset and the format
    "sharedMemPerBlock": (296, "Q"),
    "regsPerBlock": (304, "i"),
    "warpSize": (308, "i"),
    "multiProcessorCount": (388, "i"),
    "maxThreadsPerMultiProcessor": (624, "i"),
    "cooperativeLaunch": (688, "i"),
    "gcnArchName": (1160, "256s"),
}
_MAX_THREADS, _DEVICE_POINTER = 0, 3  # attributes of a function and of a pointer
_COOPERATIVE, _CLUSTER = 2, 4  # of a launch
_SHARED = 64 << 10
Attributes = tuple[tuple[int, tuple[int, ...]], ...]


def _require(condition: object, status: Error = Error.hipErrorInvalidValue) -> None:
    if not condition:
        raise Refusal(status)


class FakeHipApi(Api):
    driver: "RecordingHip"
    hipGetProcAddress = Api._succeed

    def hipGetErrorString(self, status: int, out: int) -> None:
        if low(status) in list(Error):
            write("Q", out, ctypes.addressof(c_string(Error(low(status)).name)))

    def hipGetDeviceProperties(self, out: int, device: int) -> None:
        _require(low(device) < self.driver.device_count, Error.hipErrorInvalidDevice)
        values = _SHARED, 65536, self.driver.warp_size, 304, 2048, 1, f"{self.driver.target}:xnack-".encode()
        ctypes.memset(out, 0, PROPERTIES_SIZE)
        for (offset, form), value in zip(PROPERTIES.values(), values, strict=True):
            write(form, out + offset, value)

    def hipModuleLoadDataEx(self, out: int, address: int) -> None:
        image = Image.at(address)
        target = code_objects.metadata(image)["amdhsa.target"].partition(":")[0].rpartition("-")[2]
        _require(target == self.driver.target, Error.hipErrorNoBinaryForGpu)
        self.driver.modules[self._new(out)] = self.driver.device, image

    def hipModuleUnload(self, module: int) -> None:
        _require(self.driver.modules.pop(module, None), Error.hipErrorInvalidHandle)
        for handle, function in list(self.driver.functions.items()):
            if function.module == module:
                del self.driver.functions[handle]

    def hipModuleGetFunction(self, out: int, module: int, name_at: int) -> None:
        (device, image), name = self.driver.modules[module], ctypes.string_at(name_at).decode()
        kernels = {kernel[".name"]: kernel for kernel in code_objects.metadata(image)["amdhsa.kernels"]}
        _require(name in kernels, Error.hipErrorNotFound)
        sizes = [each[".size"] for each in kernels[name][".args"] if not each[".value_kind"].startswith("hidden")]
        attributes = {_MAX_THREADS: kernels[name][".max_flat_workgroup_size"]}
        function = Function(name, code_objects.digest(image), module, device, sizes, attributes)
        self.driver.functions[self._new(out)] = function

    def hipFuncGetAttribute(self, out: int, attribute: int, handle: int) -> None:
        write("i", out, self.driver.functions[handle].attributes.get(low(attribute), 0))

    def hipPointerGetAttribute(self, out: int, attribute: int, address: int) -> None:
        seen_at = self.driver.device_address(address)
        _require(low(attribute) == _DEVICE_POINTER and seen_at is not None)
        write("Q", out, seen_at)

    def _launch(self, handle: int, sizes: tuple[int, ...], stream: int, params: int, attributes: Attributes) -> None:
        _require(handle in self.driver.functions, Error.hipErrorInvalidHandle)
        function, grid, block, shared = self.driver.functions[handle], sizes[:3], sizes[3:6], sizes[6]
        _require(function.device == self.driver.device, Error.hipErrorInvalidDevice)
        _require(all(0 < blocks * threads < 2**32 for blocks, threads in zip(grid, block, strict=True)))
        _require(math.prod(block) <= function.attributes[_MAX_THREADS] and shared <= _SHARED)
        values = tuple(map(ctypes.string_at, read(f"{len(function.sizes)}Q", params), function.sizes))
        launch = Launch(
            function.name, function.binary, function.device, grid, block, shared, stream, attributes, values
        )
        if self.driver.on_launch is not None:
            self.driver.on_launch(launch)
        self.driver.launches.append(launch)

    def hipModuleLaunchKernel(
        self, handle: int, x: int, y: int, z: int, a: int, b: int, c: int, shared: int, stream: int, params: int,
        extra: int,
    ) -> None:  # fmt: skip
        _require(not extra)
        self._launch(handle, (x, y, z, a, b, c, shared), stream, params, ())

    def hipModuleLaunchCooperativeKernel(
        self, handle: int, x: int, y: int, z: int, a: int, b: int, c: int, shared: int, stream: int, params: int
    ) -> None:
        self._launch(handle, (x, y, z, a, b, c, shared), stream, params, ((_COOPERATIVE, (1,)),))

    def hipDrvLaunchKernelEx(self, config: int, handle: int, params: int) -> None:
        *sizes, stream, first, count = read("7IQQI", config)
        found = struct.iter_unpack("I4x3I52x", ctypes.string_at(first, 72 * count))
        attributes = tuple((key, tuple(value if key == _CLUSTER else value[:1])) for key, *value in found)
        self._launch(handle, tuple(sizes), stream, params, attributes)
