"""The Triton driver. It never runs a C compiler.

Neither making it nor asking `is_active` initialises CUDA: Inductor makes one in each forked worker, and vLLM asks
before it assigns devices. The first call that needs CUDA starts it.
"""

import contextlib
import dataclasses
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from triton.backends import backends
from triton.backends.nvidia.driver import CudaDriver

from fastlaunch import _launch, errors, torch_private
from fastlaunch.gpu import presence

_JIT = importlib.import_module("triton.runtime.jit")  # the package has a function of the same name
swapping = threading.RLock()  # held while Triton's active driver is being changed


def replace_registered(old: type, new: type) -> None:
    """Triton then picks and makes a `new` driver whenever it would have picked an `old` one."""
    for name, backend in backends.items():
        if backend.driver is old:
            backends[name] = dataclasses.replace(backend, driver=new)


def _has_device_without_torch() -> bool:
    """Triton's own test needs a torch with CUDA. Without one, any CUDA device will do if no other backend is active."""
    others = (backend.driver for backend in backends.values() if backend.driver is not FastDriver)
    if torch_private.is_built_for_gpus() or any(other.is_active() for other in others):
        return False
    return presence.has_device()


class FastDriver(CudaDriver):
    start_failure: str | None = None
    """Why Triton's own driver was made in place of this one."""
    found_no_device = False

    def __new__(cls) -> Any:
        try:
            # Imported here because cuda-python takes longer to import than install() may.
            importlib.import_module("fastlaunch.gpu.api").connect()
            importlib.import_module("fastlaunch.triton_backend.utils")
        except Exception as failure:
            FastDriver.start_failure = f"fastlaunch's driver cannot start: {errors.summary(failure)}"
            errors.warn_once(FastDriver.start_failure)
            replace_registered(FastDriver, CudaDriver)
            return CudaDriver()
        FastDriver.start_failure = None
        return super().__new__(cls)

    def __init__(self) -> None:
        from fastlaunch.triton_backend.launcher import KernelLauncher
        from fastlaunch.triton_backend.utils import Utils

        self.utils = Utils()
        self.launcher_cls = KernelLauncher
        self.get_current_device = _launch.get_device
        self.get_current_stream = _launch.get_stream
        self.set_current_device = self.utils.set_current_device
        self.get_device_capability = self.utils.get_device_capability

    @staticmethod
    def is_active() -> bool:
        FastDriver.found_no_device = not (CudaDriver.is_active() or _has_device_without_torch())
        return not FastDriver.found_no_device

    def get_benchmarker(self) -> Callable[..., Any]:
        if torch_private.with_cuda() is not None:
            return super().get_benchmarker()
        from fastlaunch.gpu.timing import do_bench

        return do_bench


def config() -> Any:
    """The object that holds the driver that Triton's launches use."""
    return _JIT.driver


@functools.cache
def private_driver() -> FastDriver:
    """For what has no stock form to fall back on, and so raises if our driver cannot start."""
    importlib.import_module("fastlaunch.gpu.api").connect()
    return FastDriver()


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Make our driver the active one for a while, so that compiling does not start Triton's and its C compiler."""
    with swapping:
        previous = config()._active
        if type(previous) is not FastDriver:
            config()._active = private_driver()
            try:
                yield
            finally:
                if config()._active is private_driver():
                    config()._active = previous
            return
    yield
