"""How the recording driver answers each call. It refuses what the real driver is documented to refuse."""

import ctypes
import dataclasses
import functools
import hashlib
import math
import re
import struct
import traceback
from typing import Any

from cuda.bindings import driver as cuda

from fastlaunch import cubin
from fastlaunch.testing.machine import FIRST_CONTEXT, Function, Launch, RecordingDriver

Result = cuda.CUresult
_MAX_THREADS, _MAX_DYNAMIC_SHARED, _NON_PORTABLE_CLUSTERS = 0, 8, 14  # function attributes
_CLUSTER = 4  # the launch attribute
_DEVICE = {  # an H100's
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


@functools.cache
def _text(value: str) -> Any:
    return ctypes.create_string_buffer(value.encode())


class Answers:
    """Each method is the driver function of that name, and takes its arguments as 64-bit words."""

    def __init__(self, driver: RecordingDriver) -> None:
        self.driver = driver
        self.limits: dict[int, int] = {}
        self.events: dict[int, int] = {}  # the stream that each was recorded on
        self.captures: dict[int, int] = {}  # the graph, by stream
        self.graphs: dict[int, dict[int, Launch]] = {}  # also the instantiated ones

    def __call__(self, name: bytes, words: Any) -> int:
        function, driver = name.decode(), self.driver
        with driver.lock:
            driver.calls[function] += 1
            if function in driver.failures:
                status, after = driver.failures.pop(function)
                if after == 0:
                    return status
                driver.failures[function] = status, after - 1
        try:
            method = getattr(self, function)
            method(*words[: method.__code__.co_argcount - 1])
        except Refusal as refusal:
            return int(refusal.args[0])
        except BaseException:
            traceback.print_exc()
            return int(Result.CUDA_ERROR_UNKNOWN)
        return 0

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

    cuInit = cuCtxGetCurrent = cuFuncSetCacheConfig = cuMemFree = cuStreamDestroy = _succeed
    cuCtxSynchronize = cuStreamSynchronize = cuMemsetD8Async = cuMemcpyAsync = _succeed_in_context

    # Devices and contexts

    def cuDriverGetVersion(self, out: int) -> None:
        write("i", out, self.driver.version)

    def cuGetErrorName(self, status: int, out: int) -> None:
        write("Q", out, ctypes.addressof(_text(Result(low(status)).name)))

    def cuGetErrorString(self, status: int, out: int) -> None:
        words = Result(low(status)).name.removeprefix("CUDA_ERROR_").replace("_", " ").lower()
        write("Q", out, ctypes.addressof(_text(words)))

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
        known = {**_DEVICE, "COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor}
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

    # Modules and functions

    def cuModuleLoadData(self, out: int, image: int) -> None:
        device = self._device()
        require(ctypes.string_at(image, 4) == b"\x7fELF", Result.CUDA_ERROR_INVALID_IMAGE)  # it cannot assemble PTX
        programs, table, flags, _, program_size, program_count, entry_size, count = read("<QQIHHHHH", image + 32)
        arch = flags >> 8 & 0xFF if read("B", image + 8)[0] >= 8 else flags & 0xFF  # by ABI version
        require(arch // 10 == self.driver.capability[0], Result.CUDA_ERROR_NO_BINARY_FOR_GPU)
        size = max(programs + program_size * program_count, table + entry_size * count)
        self.driver.modules[self._new(out)] = device, ctypes.string_at(image, size)

    def cuModuleUnload(self, module: int) -> None:
        require(self.driver.modules.pop(module, None), Result.CUDA_ERROR_INVALID_HANDLE)
        for handle, function in list(self.driver.functions.items()):
            if function.module == module:
                del self.driver.functions[handle]

    def cuModuleGetFunction(self, out: int, module: int, name_at: int) -> None:
        (device, image), name = self.driver.modules[module], ctypes.string_at(name_at).decode()
        sections = cubin.sections(image)
        require(f".text.{name}" in sections, Result.CUDA_ERROR_NOT_FOUND)
        info = cubin.function_info(image, name)
        threads = math.prod(cubin.required_threads(info) or [1024])
        # Debug sections name files and lines, which are not part of what runs.
        code = b"".join(data for section, data in sections.items() if re.match(r"\.(text|nv\.info)\.", section))
        attributes = {
            _MAX_THREADS: threads,
            1: 0,
            3: 0,
            4: 32,
            _MAX_DYNAMIC_SHARED: 48 << 10,
            _NON_PORTABLE_CLUSTERS: 0,
        }
        function = Function(
            name, hashlib.sha1(code).hexdigest(), module, device, cubin.parameter_sizes(info), attributes
        )
        self.driver.functions[self._new(out)] = function

    def cuFuncGetAttribute(self, out: int, attribute: int, function: int) -> None:
        write("i", out, self._function(function).attributes[low(attribute)])

    def cuFuncSetAttribute(self, function: int, attribute: int, value: int) -> None:
        require(low(attribute) in (_MAX_DYNAMIC_SHARED, _NON_PORTABLE_CLUSTERS))
        self._function(function).attributes[low(attribute)] = low(value)

    def cuFuncGetParamInfo(self, function: int, index: int, offset: int, size: int) -> None:
        sizes = self._function(function).sizes
        require(index < len(sizes))
        write("Q", offset, 0)
        write("Q", size, sizes[index])

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out: int, _: int, threads: int) -> None:
        write("i", out, min(32, _DEVICE["MAX_THREADS_PER_MULTIPROCESSOR"] // low(threads)))

    def cuOccupancyMaxActiveClusters(self, out: int, _: int, config: int) -> None:
        cluster, _, _, threads = read("4I", config)
        write("i", out, _DEVICE["MULTIPROCESSOR_COUNT"] * (2048 // threads) // cluster)

    # Memory

    def cuMemAlloc(self, out: int) -> None:
        self._device()
        self._new(out)

    def cuPointerGetAttribute(self, out: int, _: int, address: int) -> None:
        self._device()
        for span, seen_at in self.driver.host_memory.items():
            if address in span:
                require(seen_at is not None)
                return write("Q", out, (seen_at or 0) + address - span.start)
        write("Q", out, address)

    def _encode(self, out: int, rank: int, address: int, extents: int, strides: int, *rest: object) -> None:
        """The address, a word of flags that are all set, and a digest of everything else."""
        require(1 <= rank <= 5 and out % 64 == 0 and address % 16 == 0)
        shape, steps = read(f"{rank}Q", extents), read(f"{rank - 1}Q", strides)
        require(all(1 <= extent <= 1 << 32 for extent in shape))
        require(all(step % 16 == 0 and step < 1 << 40 for step in steps))
        write("Qq112s", out, address, -1, hashlib.shake_128(repr((shape, steps, rest)).encode()).digest(112))

    def cuTensorMapEncodeTiled(
        self, out: int, kind: int, rank: int, address: int, extents: int, strides: int, box: int, steps: int,
        interleave: int, swizzle: int, promotion: int, fill: int,
    ) -> None:  # fmt: skip
        arrays = read(f"{low(rank)}I", box), read(f"{low(rank)}I", steps)
        require(all(1 <= size <= 256 for size in arrays[0]))
        modes = map(low, (kind, interleave, swizzle, promotion, fill))
        self._encode(out, low(rank), address, extents, strides, arrays, *modes)

    def cuTensorMapEncodeIm2col(
        self, out: int, kind: int, rank: int, address: int, extents: int, strides: int, lower: int, upper: int,
        channels: int, pixels: int, steps: int, interleave: int, swizzle: int, promotion: int, fill: int,
    ) -> None:  # fmt: skip
        require(low(rank) >= 3)
        arrays = read(f"{low(rank) - 2}i", lower), read(f"{low(rank) - 2}i", upper), read(f"{low(rank)}I", steps)
        modes = map(low, (kind, channels, pixels, interleave, swizzle, promotion, fill))
        self._encode(out, low(rank), address, extents, strides, arrays, *modes)

    # Streams and events

    def cuStreamCreate(self, out: int) -> None:
        self._new(out)

    def cuEventCreate(self, out: int) -> None:
        self.events[self._new(out)] = 0

    def cuEventRecord(self, event: int, stream: int) -> None:
        self.events[event] = stream

    def cuEventDestroy(self, event: int) -> None:
        del self.events[event]

    def cuEventElapsedTime(self, out: int) -> None:
        write("f", out, 50.0)  # all configs tie, so an autotuner picks the first, and soon

    def cuStreamWaitEvent(self, stream: int, event: int) -> None:
        self.driver.waits.append((stream, self.events[event]))

    # Launches

    def _params(self, function: Function, params: int) -> tuple[bytes, ...]:
        places = read(f"{len(function.sizes)}Q", params) if function.sizes else ()
        return tuple(ctypes.string_at(place, size) for place, size in zip(places, function.sizes, strict=True))

    def cuLaunchKernelEx(self, config: int, handle: int, params: int) -> None:
        function = self._function(handle)
        require(function.device == self._device(), Result.CUDA_ERROR_INVALID_HANDLE)
        *sizes, shared, stream, first, count = read("7IQQI", config)
        grid, block = tuple(sizes[:3]), tuple(sizes[3:])
        found = [read("I4x3I", first + 72 * index) for index in range(count)]
        attributes = tuple((key, tuple(value[: 3 if key == _CLUSTER else 1])) for key, *value in found)
        require(all(0 < size <= most for size, most in zip(grid, (2**31 - 1, 65535, 65535), strict=True)))
        require(math.prod(block) <= function.attributes[_MAX_THREADS])
        require(shared <= function.attributes[_MAX_DYNAMIC_SHARED])
        cluster = math.prod(dict(attributes).get(_CLUSTER, ()))
        require(cluster <= 8 or function.attributes[_NON_PORTABLE_CLUSTERS], Result.CUDA_ERROR_INVALID_CLUSTER_SIZE)
        values = self._params(function, params)
        launch = Launch(
            function.name, function.binary, function.device, grid, block, shared, stream, attributes, values
        )
        if stream in self.captures:
            self.graphs[self.captures[stream]][next(self.driver.handles)] = launch
        else:
            self._run(launch)

    def _run(self, launch: Launch) -> None:
        if self.driver.on_launch is not None:
            self.driver.on_launch(launch)
        self.driver.launches.append(launch)

    # Graphs, of kernel nodes in one chain

    def cuStreamIsCapturing(self, stream: int, out: int) -> None:
        write("i", out, stream in self.captures)

    def cuStreamBeginCapture(self, stream: int) -> None:
        require(stream and stream not in self.captures, Result.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        self.captures[stream] = self._new(0)
        self.graphs[self.captures[stream]] = {}

    def cuStreamGetCaptureInfo(self, stream: int, status: int, number: int, graph: int, nodes: int, count: int) -> None:
        self.last_nodes = (ctypes.c_uint64 * 1)(*list(self.graphs[self.captures[stream]])[-1:])
        write("i", status, 1)
        write("Q", number, 1)
        write("Q", graph, self.captures[stream])
        write("Q", nodes, ctypes.addressof(self.last_nodes))
        write("Q", count, bool(self.last_nodes[0]))

    def cuStreamEndCapture(self, stream: int, out: int) -> None:
        write("Q", out, self.captures.pop(stream))

    def cuGraphGetNodes(self, graph: int, _: int, count: int) -> None:
        write("Q", count, len(self.graphs[graph]))

    def cuGraphInstantiateWithFlags(self, out: int, graph: int) -> None:
        self.graphs[self._new(out)] = dict(self.graphs[graph])

    def cuGraphDestroy(self, graph: int) -> None:
        del self.graphs[graph]

    def cuGraphExecDestroy(self, graph: int) -> None:
        del self.graphs[graph]

    def cuGraphExecKernelNodeSetParams(self, graph: int, node: int, description: int) -> None:
        handle, *sizes, shared, params = read("Q7IQ", description)
        self.graphs[graph][node] = dataclasses.replace(
            self.graphs[graph][node],
            grid=tuple(sizes[:3]),
            block=tuple(sizes[3:]),
            shared=shared,
            params=self._params(self._function(handle), params),
        )

    def cuGraphLaunch(self, graph: int, stream: int) -> None:
        self._device()
        for launch in list(self.graphs[graph].values()):
            self._run(dataclasses.replace(launch, stream=stream))
