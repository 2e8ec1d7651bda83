"""Modules and functions."""

import ctypes
from typing import Any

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
from fastlaunch.testing.machine import Function, RecordingDriver


class Modules(Calls):
    cuFuncSetCacheConfig = Calls._succeed

    def __init__(self, driver: RecordingDriver) -> None:
        super().__init__(driver)
        self.found: dict[int, dict[str, int]] = {}  # by module: the handles of its functions
        self.variables: dict[int, dict[str, Any]] = {}  # by module: their memory, which is the host's
        self.names: dict[str, Any] = {}

    def cuModuleLoadData(self, out: int, image: int) -> None:
        device = self._device()
        start = Image.cubin_at(image)
        require(start, Result.CUDA_ERROR_INVALID_IMAGE)  # it cannot assemble PTX
        loaded = Image.at(start or 0)
        require(loaded.arch // 10 == self.driver.capability[0], Result.CUDA_ERROR_NO_BINARY_FOR_GPU)
        self.driver.modules[self._new(out)] = device, loaded

    def cuModuleUnload(self, module: int) -> None:
        require(self.driver.modules.pop(module, None), Result.CUDA_ERROR_INVALID_HANDLE)
        self.variables.pop(module, None)
        for handle in self.found.pop(module, {}).values():
            del self.driver.functions[handle]

    def cuModuleGetFunction(self, out: int, module: int, name: int) -> None:
        write("Q", out, self._find(module, ctypes.string_at(name).decode()))

    def cuModuleGetFunctionCount(self, out: int, module: int) -> None:
        write("I", out, len(self.driver.modules[module][1].kernels()))

    def cuModuleEnumerateFunctions(self, out: int, count: int, module: int) -> None:
        for index, name in enumerate(self.driver.modules[module][1].kernels()[: low(count)]):
            write("Q", out + 8 * index, self._find(module, name))

    def cuFuncGetName(self, out: int, function: int) -> None:
        name = self._function(function).name
        write("Q", out, ctypes.addressof(self.names.setdefault(name, ctypes.create_string_buffer(name.encode()))))

    def cuModuleGetGlobal(self, address: int, size: int, module: int, name_at: int) -> None:
        name, variables = ctypes.string_at(name_at).decode(), self.variables.setdefault(module, {})
        if name not in variables:
            value = self.driver.modules[module][1].initial_value(name)
            require(value, Result.CUDA_ERROR_NOT_FOUND)
            variables[name] = ctypes.create_string_buffer(value or b"", len(value or b""))
        write("Q", address, ctypes.addressof(variables[name]))
        write("Q", size, len(variables[name]))

    def _is_in_a_variable(self, address: int, size: int) -> bool:
        memories = [memory for variables in self.variables.values() for memory in variables.values()]
        return any(0 <= address - ctypes.addressof(memory) <= len(memory) - size for memory in memories)

    def cuMemcpyHtoD(self, destination: int, source: int, size: int) -> None:
        """Only variables have memory."""
        self._device()
        if self._is_in_a_variable(destination, size):
            ctypes.memmove(destination, source, size)

    def cuMemcpyDtoH(self, destination: int, source: int, size: int) -> None:
        self._device()
        if self._is_in_a_variable(source, size):
            ctypes.memmove(destination, source, size)

    def _find(self, module: int, name: str) -> int:
        (device, image), found = self.driver.modules[module], self.found.setdefault(module, {})
        if name in found:
            return found[name]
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
        found[name] = self._new(0)
        self.driver.functions[found[name]] = Function(name, image.digest(), module, device, sizes, attributes)
        return found[name]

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
