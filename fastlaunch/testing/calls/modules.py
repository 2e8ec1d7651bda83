"""Modules and functions."""

import ctypes

from fastlaunch.testing.calls.base import (
    DEVICE,
    MAX_DYNAMIC_SHARED,
    MAX_THREADS,
    NON_PORTABLE_CLUSTERS,
    Calls,
    Result,
    low,
    read,
    require,
    write,
)
from fastlaunch.testing.images import Image
from fastlaunch.testing.machine import Function


class Modules(Calls):
    cuFuncSetCacheConfig = Calls._succeed

    def cuModuleLoadData(self, out: int, image: int) -> None:
        device = self._device()
        require(ctypes.string_at(image, 4) == b"\x7fELF", Result.CUDA_ERROR_INVALID_IMAGE)  # it cannot assemble PTX
        loaded = Image.at(image)
        require(loaded.arch // 10 == self.driver.capability[0], Result.CUDA_ERROR_NO_BINARY_FOR_GPU)
        self.driver.modules[self._new(out)] = device, loaded

    def cuModuleUnload(self, module: int) -> None:
        require(self.driver.modules.pop(module, None), Result.CUDA_ERROR_INVALID_HANDLE)
        for handle, function in list(self.driver.functions.items()):
            if function.module == module:
                del self.driver.functions[handle]

    def cuModuleGetFunction(self, out: int, module: int, name_at: int) -> None:
        (device, image), name = self.driver.modules[module], ctypes.string_at(name_at).decode()
        require(f".text.{name}" in image.sections, Result.CUDA_ERROR_NOT_FOUND)
        sizes, threads = image.describe(name)
        attributes = {
            MAX_THREADS: threads,
            1: 0,
            3: 0,
            4: 32,
            MAX_DYNAMIC_SHARED: 48 << 10,
            NON_PORTABLE_CLUSTERS: 0,
        }
        self.driver.functions[self._new(out)] = Function(name, image.digest(), module, device, sizes, attributes)

    def cuFuncGetAttribute(self, out: int, attribute: int, function: int) -> None:
        write("i", out, self._function(function).attributes[low(attribute)])

    def cuFuncSetAttribute(self, function: int, attribute: int, value: int) -> None:
        require(low(attribute) in (MAX_DYNAMIC_SHARED, NON_PORTABLE_CLUSTERS))
        self._function(function).attributes[low(attribute)] = low(value)

    def cuFuncGetParamInfo(self, function: int, index: int, offset: int, size: int) -> None:
        sizes = self._function(function).sizes
        require(index < len(sizes))
        write("Q", offset, 0)
        write("Q", size, sizes[index])

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out: int, _: int, threads: int) -> None:
        write("i", out, min(32, DEVICE["MAX_THREADS_PER_MULTIPROCESSOR"] // low(threads)))

    def cuOccupancyMaxActiveClusters(self, out: int, _: int, config: int) -> None:
        cluster, _, _, threads = read("4I", config)
        write("i", out, DEVICE["MULTIPROCESSOR_COUNT"] * (2048 // threads) // cluster)
