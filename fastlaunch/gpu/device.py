"""Properties and limits of devices."""

import ctypes

from fastlaunch import _launch
from fastlaunch.gpu.api import call, cuda, ensure_context, error, raw

_PROPERTIES = {
    "max_shared_mem": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "max_num_regs": "MAX_REGISTERS_PER_BLOCK",
    "multiprocessor_count": "MULTIPROCESSOR_COUNT",
    "warpSize": "WARP_SIZE",
    "sm_clock_rate": "CLOCK_RATE",
    "mem_clock_rate": "MEMORY_CLOCK_RATE",
    "mem_bus_width": "GLOBAL_MEMORY_BUS_WIDTH",
}
_MAX_OVERSIZED_SHARED_MEMORY_PER_BLOCK = 150


def count() -> int:
    return int(call("cuDeviceGetCount"))


def current() -> int:
    """The calling thread's device, after making sure that the thread has a context."""
    device = _launch.get_device()
    ensure_context(device)
    return device


def name(device: int) -> str:
    return str(call("cuDeviceGetName", 256, device).split(b"\0")[0].decode())


def attribute(device: int, which: str) -> int:
    return int(call("cuDeviceGetAttribute", getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{which}"), device))


def capability(device: int) -> tuple[int, int]:
    return attribute(device, "COMPUTE_CAPABILITY_MAJOR"), attribute(device, "COMPUTE_CAPABILITY_MINOR")


def properties(device: int, oversized: bool = False) -> dict[str, int]:
    """Under Triton's names. With `oversized`, the shared-memory limit is the one that sm_107 can opt into."""
    found = {key: attribute(device, which) for key, which in _PROPERTIES.items()}
    if oversized and capability(device) == (10, 7):
        limit = ctypes.c_int()
        query = raw("cuDeviceGetAttribute", ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
        if status := query(ctypes.byref(limit), _MAX_OVERSIZED_SHARED_MEMORY_PER_BLOCK, device):
            raise error(status, "cuDeviceGetAttribute")
        found["max_shared_mem"] = limit.value
    return found


def set_printf_fifo_size(size: int) -> None:
    if size < 0:
        raise ValueError("fifo size must be non-negative")
    current()
    limit = cuda.CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE
    if call("cuCtxGetLimit", limit) != size:  # setting it fails once a kernel has printed, even to the same value
        call("cuCtxSetLimit", limit, size)


def is_capturing(stream: int) -> bool:
    return bool(call("cuStreamIsCapturing", stream) != cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)


def synchronize() -> None:
    current()
    call("cuCtxSynchronize")
