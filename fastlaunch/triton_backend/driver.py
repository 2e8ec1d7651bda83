"""The Triton driver. It starts at the first launch, and never runs a C compiler."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from triton.backends import backends
from triton.backends.nvidia.driver import CudaDriver

from fastlaunch import _launch, torch_private

_JIT = importlib.import_module("triton.runtime.jit")  # the package has a function of the same name
swapping = threading.RLock()  # held while Triton's active driver is being changed


class FastDriver(CudaDriver):
    start_failure: str | None = None

    def __init__(self) -> None:
        # Imported here because cuda-python takes longer to import than install() may.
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
        if CudaDriver.is_active():
            return True
        # Triton's own test needs a torch with CUDA. Without one, any CUDA device will do if no other backend is active.
        if any(backend.driver.is_active() for backend in backends.values() if backend.driver is not FastDriver):
            return False
        try:
            importlib.import_module("fastlaunch.gpu.api").start()
        except RuntimeError as failure:
            FastDriver.start_failure = str(failure)
            return False
        return True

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
