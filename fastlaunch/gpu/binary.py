"""Loading binaries, and what can be asked of a loaded function."""

import ctypes
import itertools
import math
from collections.abc import Sequence

from fastlaunch import cubin
from fastlaunch.gpu import device as devices
from fastlaunch.gpu.api import address_of, call, cuda, ensure_context, error, is_forked, raw

Attribute = tuple[int, Sequence[int]]  # a launch attribute: its id, and the leading words of its value

_STATIC_SHARED_LIMIT = 48 * 1024
_ORDINARY_SHARED_LIMIT = 228 * 1024
_PORTABLE_CLUSTER_LIMIT = 8
# Newer than cuda-python.
_FUNC_SHARED_MEMORY_MODE, _LAUNCH_SHARED_MEMORY_MODE, _ALLOW_OVERSIZED = 17, 18, 3

_captured: set[int] = set()  # modules


def attribute(function: int, which: str) -> int:
    return int(call("cuFuncGetAttribute", getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{which}"), function))


def _set_attribute(function: int, which: str, value: int) -> None:
    call("cuFuncSetAttribute", function, getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{which}"), value)


def load_module(name: str, image: bytes, device: int) -> int:
    ensure_context(device)
    return int(call("cuModuleLoadData", image, doing=f"loading the binary of {name}"))


def load(name: str, image: bytes, shared: int, device: int, oversized: bool = False) -> tuple[int, int, int, int, int]:
    """Returns the module, the function, its registers, its spills in words and its most threads per block."""
    module = load_module(name, image, device)
    try:
        function = int(call("cuModuleGetFunction", module, name.encode(), doing=f"finding the function {name!r}"))
        allow_shared(function, shared, device, oversized)
        registers, local = attribute(function, "NUM_REGS"), attribute(function, "LOCAL_SIZE_BYTES")
        return module, function, registers, local // 4, attribute(function, "MAX_THREADS_PER_BLOCK")
    except BaseException:
        cuda.cuModuleUnload(module)
        raise


def allow_shared(function: int, shared: int, device: int, oversized: bool = False) -> None:
    """Let the function be launched with that much dynamic shared memory."""
    if shared + attribute(function, "SHARED_SIZE_BYTES") <= _STATIC_SHARED_LIMIT:
        return
    if oversized:
        set_attribute = raw("cuFuncSetAttribute", ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
        if set_attribute(function, _FUNC_SHARED_MEMORY_MODE, _ALLOW_OVERSIZED) == 0:
            return
    limit = devices.attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    call("cuFuncSetCacheConfig", function, cuda.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED)
    _set_attribute(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES", limit - attribute(function, "SHARED_SIZE_BYTES"))


def unload(module: int) -> None:
    if not is_forked():
        call("cuModuleUnload", module)


def keep_loaded(module: int) -> None:
    """For a module that a stream capture has seen. The graph refers to it, and nothing says when the graph has gone."""
    _captured.add(module)


def is_captured(module: int) -> bool:
    return module in _captured


def unload_unless_captured(module: int) -> None:
    if not is_captured(module):
        unload(module)


def _find(name: str, module: int, symbol: str) -> list[int] | None:
    status, *found = getattr(cuda, name)(module, symbol.encode())
    if status not in (cuda.CUresult.CUDA_SUCCESS, cuda.CUresult.CUDA_ERROR_NOT_FOUND):
        raise error(int(status), f"finding {symbol!r} ({name})")
    return list(map(int, found)) if status == cuda.CUresult.CUDA_SUCCESS else None


def find_function(module: int, symbol: str) -> int | None:
    found = _find("cuModuleGetFunction", module, symbol)
    return found[0] if found else None


def find_variable(module: int, symbol: str) -> list[int] | None:
    """Its address and its size."""
    return _find("cuModuleGetGlobal", module, symbol)


def function_symbols(module: int) -> list[str]:
    if not address_of("cuModuleEnumerateFunctions", 12040):
        raise RuntimeError("listing a binary's kernels, or finding one by its C++ name, needs a driver for CUDA 12.4")
    count = call("cuModuleGetFunctionCount", module)
    functions = call("cuModuleEnumerateFunctions", count, module) if count else []
    return sorted(call("cuFuncGetName", function).decode(errors="replace") for function in functions)


def parameter_sizes(function: int, info: bytes) -> list[int] | None:
    """None on a driver older than 12.4, which cannot tell.

    The driver tells how many there are only by failing, and compute-sanitizer reports each failure. So the count is
    taken from the `info` in the function's cubin, if that gives one.
    """
    if not address_of("cuFuncGetParamInfo", 12040):
        return None
    sizes: list[int] = []
    count = len(cubin.parameter_sizes(info))
    for index in range(count) if count else itertools.count():
        status, _, size = cuda.cuFuncGetParamInfo(function, index)
        if status == cuda.CUresult.CUDA_ERROR_INVALID_VALUE:
            break
        if status != cuda.CUresult.CUDA_SUCCESS:
            raise error(int(status), "cuFuncGetParamInfo")
        sizes.append(size)
    return sizes


def launch_attributes(
    function: int, shared: int, cluster: Sequence[int], cooperative: bool, programmatic: bool
) -> list[Attribute]:
    """In Triton's order. Also lets the function run in a cluster of that size."""
    ids = cuda.CUlaunchAttributeID
    attributes: list[Attribute] = []
    if shared > _ORDINARY_SHARED_LIMIT:
        attributes.append((_LAUNCH_SHARED_MEMORY_MODE, [_ALLOW_OVERSIZED]))
    if programmatic:
        attributes.append((int(ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION), [1]))
    if cooperative:
        attributes.append((int(ids.CU_LAUNCH_ATTRIBUTE_COOPERATIVE), [1]))
    if math.prod(cluster) != 1:
        spread = cuda.CUclusterSchedulingPolicy.CU_CLUSTER_SCHEDULING_POLICY_SPREAD
        attributes.append((int(ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION), cluster))
        attributes.append((int(ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE), [int(spread)]))
        _allow_cluster(function, math.prod(cluster))
    return attributes


def _allow_cluster(function: int, size: int) -> None:
    if size > _PORTABLE_CLUSTER_LIMIT:
        _set_attribute(function, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)


def max_active_blocks(function: int, threads: int, shared: int) -> int:
    """Per multiprocessor."""
    return int(call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, shared))


def max_active_clusters(function: int, shared: int, cluster: int) -> int:
    """For a Triton kernel, whose most threads per block are the threads that it is launched with."""
    if shared > attribute(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES"):  # never lowered: launches rely on it
        _set_attribute(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES", shared)
    _allow_cluster(function, cluster)
    dimension = cuda.CUlaunchAttribute()
    dimension.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    dimension.value.clusterDim.x, dimension.value.clusterDim.y, dimension.value.clusterDim.z = cluster, 1, 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = cluster, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = attribute(function, "MAX_THREADS_PER_BLOCK"), 1, 1
    config.sharedMemBytes = shared
    config.attrs, config.numAttrs = [dimension], 1
    return int(call("cuOccupancyMaxActiveClusters", function, config))
