"""Checked driver calls, and the start of the driver."""

import ctypes
import functools
import os
from typing import Any

from cuda.bindings import driver as cuda

from fastlaunch import _launch
from fastlaunch.gpu import presence

_ABI = 12000  # the CUDA version whose function signatures `_native/driver/cuda.pxi` declares
_SYMBOLS = {name: f"{name}_v2" for name in ("cuEventDestroy", "cuGraphExecKernelNodeSetParams")}
_started_by: int | None = None  # the process


def error(status: int, what: str) -> RuntimeError:
    """The start of the message is Triton's, because programs look for it."""
    try:
        code = cuda.CUresult(status)
    except ValueError:  # a driver newer than cuda-python
        return RuntimeError(f"Triton Error [CUDA]: error {status}: {what}")
    text = cuda.cuGetErrorString(code)[1] or b"unknown error"
    return RuntimeError(f"Triton Error [CUDA]: {text.decode()} ({code.name}): {what}")


def call(name: str, *args: Any, doing: str | None = None) -> Any:
    """Call a driver function. Returns its one result, or a list of its several."""
    start()
    status, *results = getattr(cuda, name)(*args)
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise error(int(status), f"{doing} ({name})" if doing else name)
    return results[0] if len(results) == 1 else results


def address_of(name: str, version: int = _ABI) -> int:
    """0 if the driver is too old to have the function."""
    return int(cuda.cuGetProcAddress(name.encode(), version, 0)[1] or 0)


def raw(name: str, *argtypes: Any) -> Any:
    """A driver function through ctypes, as CUDA 12.0 has it.

    For enum values that are newer than cuda-python, and for functions of which cuda-python asks for a later form.
    """
    return ctypes.CFUNCTYPE(ctypes.c_int, *argtypes)(address_of(name))


@functools.cache
def _primary_context(device: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))


def activate(device: int) -> None:
    call("cuCtxSetCurrent", _primary_context(device))


def ensure_context(device: int) -> None:
    """Give a thread that has made no CUDA call yet the primary context of `device`."""
    if not int(call("cuCtxGetCurrent")):
        activate(device)


def _required(name: str) -> int:
    """Not through `cuGetProcAddress`. Once that has given these, a forked child crashes as it starts CUDA."""
    function = getattr(ctypes.CDLL(presence.LIBRARY), _SYMBOLS.get(name, name), None)
    if function is None:
        raise RuntimeError(f"the CUDA driver has no {name}: fastlaunch needs a driver for CUDA 12.0 or later")
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def connect() -> None:
    """Give the core the driver's functions. This does not initialise CUDA, so the process can still fork."""
    try:
        _launch.connect(_required, error, activate)
    except (RuntimeError, OSError) as failure:
        raise RuntimeError(f"no working CUDA driver: {failure}") from None


def start() -> None:
    """Initialise the driver. Raises RuntimeError if there is none, or it has no device."""
    global _started_by
    if _started_by is None:
        connect()
        if status := int(cuda.cuInit(0)[0]):
            raise RuntimeError(f"no working CUDA driver: {error(status, 'cuInit')}")
        _started_by = os.getpid()


def is_forked() -> bool:
    """Whether this is a child of the process that started the driver, where no handle is valid."""
    return _started_by not in (None, os.getpid())


def version() -> int:
    return int(call("cuDriverGetVersion"))
