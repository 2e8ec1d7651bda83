"""Loads a recording library, and puts one of Triton's own drivers on it."""

import atexit
import contextlib
import ctypes
import hashlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

from fastlaunch.testing.calls.words import Api
from fastlaunch.testing.machine import RecordingDriver

_Handler = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))


def load(name: str, mode: int) -> tuple[ctypes.CDLL, str]:
    spec = importlib.util.find_spec(f"fastlaunch.testing.{name}")
    assert spec is not None and spec.origin is not None
    return ctypes.CDLL(spec.origin, mode), spec.origin


def answer_with(api: Api) -> None:
    library, callback = api.driver.library, _Handler(api)
    handler = ctypes.c_void_p.in_dll(library, "recording_handler")
    handler.value = ctypes.cast(callback, ctypes.c_void_p).value

    @atexit.register
    def stop_answering(_keep: object = callback) -> None:
        # Triton unloads modules while the interpreter is torn down, when no handler written in Python can run.
        handler.value = ctypes.cast(library.recording_agree, ctypes.c_void_p).value


def link(path: str, name: str) -> str:
    """A path to the library that ends in the real one's name."""
    import triton

    # It can be in the cache key of Triton's C modules, so it is the same in every process.
    folder = os.path.join(triton.knobs.cache.dir, f"fastlaunch-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}")
    os.makedirs(folder, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.symlink(path, os.path.join(folder, name))
    return os.path.join(folder, name)


def _tie(function: Callable[[], object], quantiles: Sequence[float] | None = None, **_: object) -> Any:
    """A benchmarker for kernels that take no time. All configs tie, so an autotuner picks the first."""
    function()
    return 1.0 if quantiles is None else [1.0] * len(quantiles)


def adapt(driver: RecordingDriver, driver_class: Any, utils_class: type, launcher_class: type) -> None:
    """torch.cuda does not start on a recording library, so Triton's driver is given other getters and benchmarker."""
    library = driver.library
    library.recording_current_stream.restype = ctypes.c_uint64

    def start_stock(self: Any) -> None:
        self.utils, self.launcher_cls = utils_class(), launcher_class
        self.get_current_device = library.recording_current_device
        self.get_current_stream = library.recording_current_stream
        self.set_current_device = driver.set_device
        self.get_device_capability = lambda device=None: driver.capability

    driver_class.__init__ = start_stock
    driver_class.is_active = staticmethod(lambda: True)
    driver_class.get_benchmarker = lambda self: _tie
