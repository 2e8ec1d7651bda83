"""Loads the recording driver, and puts both stock Triton and fastlaunch on it."""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import itertools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from fastlaunch import _launch
from fastlaunch.gpu import presence
from fastlaunch.testing.machine import RecordingDriver

_Handler = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
_DEFAULT_VERSION = 13000
_driver: RecordingDriver | None = None


class Buffer:
    """A tensor to Triton, with an address and a dtype but no memory: for use where torch is not installed."""

    _addresses = itertools.count(0x1000_0000_0000, 1 << 24)

    def __init__(self, dtype: Any, address: int | None = None) -> None:
        self.dtype = dtype
        self.address = next(self._addresses) if address is None else address

    def data_ptr(self) -> int:
        return self.address


@functools.cache
def has_gpu() -> bool:
    """Asked of another process, because this one can load only one driver."""
    return presence.child_finds_gpu()


def _load() -> tuple[ctypes.CDLL, str]:
    try:
        ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        spec = importlib.util.find_spec("fastlaunch.testing._libcuda")
        assert spec is not None and spec.origin is not None
        return ctypes.CDLL(spec.origin, os.RTLD_GLOBAL), spec.origin
    raise RuntimeError("the real CUDA driver is already loaded: start the recording driver before anything uses CUDA")


def _tie(function: Callable[[], object], quantiles: Sequence[float] | None = None, **_: object) -> Any:
    """A benchmarker for kernels that take no time. All configs tie, so an autotuner picks the first."""
    function()
    return 1.0 if quantiles is None else [1.0] * len(quantiles)


def _adapt_stock_triton(driver: RecordingDriver, path: str) -> None:
    """torch.cuda does not start on this driver, so Triton's is given other getters and another benchmarker."""
    import triton
    from triton.backends.nvidia import driver as nvidia

    # From Triton 3.9 the folder is in the cache key of its C modules, so it is the same in every process.
    folder = os.path.join(triton.knobs.cache.dir, f"fastlaunch-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}")
    os.makedirs(folder, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.symlink(path, os.path.join(folder, "libcuda.so.1"))
    # For Triton's C modules to link to. Assigning the knob would export it to child processes.
    vars(triton.knobs.nvidia)["libcuda_path"] = folder

    library = driver.library
    library.recording_current_stream.restype = ctypes.c_uint64

    def start_stock(self: Any) -> None:
        self.utils, self.launcher_cls = nvidia.CudaUtils(), nvidia.CudaLauncher
        self.get_current_device, self.get_current_stream = (
            library.recording_current_device,
            library.recording_current_stream,
        )
        self.set_current_device = driver.set_device
        self.get_device_capability = lambda device=None: driver.capability

    nvidia.CudaDriver.__init__ = start_stock
    nvidia.CudaDriver.is_active = staticmethod(lambda: True)
    nvidia.CudaDriver.get_benchmarker = lambda self: _tie


def start(version: int | None = None) -> RecordingDriver:
    """Use the recording driver for the rest of the process. Call this before anything uses CUDA.

    `version` is that of CUDA, as in 12040 for 12.4. cuda-python looks its functions up once, so it is fixed by the
    first call.
    """
    global _driver
    if _driver is None:
        _driver = _start(version or _DEFAULT_VERSION)
    if version not in (None, _driver.first_version):
        raise RuntimeError(f"the recording driver has already started with version {_driver.first_version}")
    return _driver


def _start(version: int) -> RecordingDriver:
    library, path = _load()
    from fastlaunch.gpu import api
    from fastlaunch.testing.fake_cuda_api import FakeCudaApi

    driver = RecordingDriver(library, version)
    handler = ctypes.c_void_p.in_dll(library, "recording_handler")
    callback = _Handler(FakeCudaApi(driver))
    handler.value = ctypes.cast(callback, ctypes.c_void_p).value

    @atexit.register
    def stop_answering(_keep: object = callback) -> None:
        # Triton unloads modules while the interpreter is torn down, when no handler written in Python can run.
        handler.value = ctypes.cast(library.recording_agree, ctypes.c_void_p).value

    warnings.filterwarnings("ignore", "CUDA initialization")  # torch finds this driver, and cannot use it
    api.connect()
    get_stream, get_device = (
        ctypes.cast(getter, ctypes.c_void_p).value or 0
        for getter in (library.recording_get_stream, library.recording_get_device)
    )
    _launch.follow_framework(lambda: driver.device, driver.get_stream, driver.on_stream, get_stream, get_device)
    _adapt_stock_triton(driver, path)
    return driver
