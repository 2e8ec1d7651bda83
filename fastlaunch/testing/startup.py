"""Loads the recording driver, and puts both stock Triton and fastlaunch on it."""

import ctypes
import functools
import itertools
import os
import warnings
from typing import Any

from fastlaunch import _launch
from fastlaunch.gpu import presence
from fastlaunch.testing import stock
from fastlaunch.testing.hip import RecordingHip, start_runtime
from fastlaunch.testing.machine import RecordingDriver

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
        return stock.load("_libcuda", os.RTLD_GLOBAL)
    raise RuntimeError("the real CUDA driver is already loaded: start the recording driver before anything uses CUDA")


def _adapt_stock_triton(driver: RecordingDriver, path: str) -> None:
    import triton
    from triton.backends.nvidia import driver as nvidia

    # For Triton's C modules to link to. Assigning the knob would export it to child processes.
    vars(triton.knobs.nvidia)["libcuda_path"] = os.path.dirname(stock.link(path, "libcuda.so.1"))
    stock.adapt(driver, nvidia.CudaDriver, nvidia.CudaUtils, nvidia.CudaLauncher)


def start(version: int | None = None) -> RecordingDriver:
    """Use the recording driver for the rest of the process. Call this before anything uses CUDA.

    `version` is that of CUDA, as in 12040 for 12.4. cuda-python looks its functions up once, so it is fixed by the
    first call.
    """
    global _driver
    if isinstance(_driver, RecordingHip):
        raise RuntimeError("the recording HIP runtime has already started, and a process has one vendor")
    if _driver is None:
        _driver = _start(version or _DEFAULT_VERSION)
    if version not in (None, _driver.first_version):
        raise RuntimeError(f"the recording driver has already started with version {_driver.first_version}")
    return _driver


def start_hip(target: str | None = None) -> RecordingHip:
    """Like `start`, with a recording HIP runtime. `target` is its devices' architecture, at first gfx942."""
    global _driver
    if _driver is None:
        _driver = start_runtime()
    if not isinstance(_driver, RecordingHip):
        raise RuntimeError("the recording CUDA driver has already started, and a process has one vendor")
    _driver.target = target or _driver.target
    return _driver


def running() -> RecordingDriver | None:
    """What `start` or `start_hip` has started."""
    return _driver


def _start(version: int) -> RecordingDriver:
    library, path = _load()
    from fastlaunch.gpu import api
    from fastlaunch.testing.fake_cuda_api import FakeCudaApi

    driver = RecordingDriver(library, version)
    stock.answer_with(FakeCudaApi(driver))
    warnings.filterwarnings("ignore", "CUDA initialization")  # torch finds this driver, and cannot use it
    api.connect()
    get_stream, get_device = (
        ctypes.cast(getter, ctypes.c_void_p).value or 0
        for getter in (library.recording_get_stream, library.recording_get_device)
    )
    _launch.follow_framework(lambda: driver.device, driver.get_stream, driver.on_stream, get_stream, get_device)
    _adapt_stock_triton(driver, path)
    return driver
