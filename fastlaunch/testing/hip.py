"""The recording HIP runtime, and how stock Triton is put on it. Nothing here imports cuda-python."""

import builtins
import importlib
import importlib.util
import os
import types
from typing import Any

from fastlaunch.testing import stock
from fastlaunch.testing.calls.hip import FakeHipApi
from fastlaunch.testing.machine import RecordingDriver

_VERSION = 70_100_000  # HIP 7.1


class RecordingHip(RecordingDriver):
    """Made by `start_hip()`."""

    target = "gfx942"
    """What the devices claim to be, for kernels that have not been launched yet. `reset` leaves it."""

    @property
    def warp_size(self) -> int:
        return 64 if self.target.startswith("gfx9") else 32

    @property
    def last_error(self) -> int:
        """What `hipGetLastError` would give the calling thread, and torch would raise."""
        return int(self.library.recording_last_error())


def _with_absent_torch(function: Any) -> Any:
    """The same code, for which `import torch` gives a module that has no tensors."""
    torch = types.SimpleNamespace(Tensor=())
    names = {**vars(builtins), "__import__": lambda name, *rest: torch if name == "torch" else __import__(name, *rest)}
    return types.FunctionType(function.__code__, {**function.__globals__, "__builtins__": names})


def start_runtime() -> RecordingHip:
    import triton
    from triton.backends.amd import driver as amd
    from triton.backends.amd.compiler import HIPBackend
    from triton.backends.nvidia.driver import CudaDriver

    if hasattr(amd.HIPUtils, "instance"):
        raise RuntimeError("Triton already uses a real HIP runtime: start the recording one before any launch")
    library, path = stock.load("_libamdhip64", os.RTLD_LOCAL)
    driver = RecordingHip(library, _VERSION)
    stock.answer_with(FakeHipApi(driver))
    vars(triton.knobs.amd)["libhip_path"] = stock.link(path, "libamdhip64.so")
    stock.adapt(driver, amd.HIPDriver, amd.HIPUtils, amd.HIPLauncher)
    amd.HIPDriver.get_device_interface = lambda self: importlib.import_module("torch").cpu
    amd.HIPDriver.get_active_torch_device = lambda self: importlib.import_module("torch").device("cpu")
    CudaDriver.is_active = staticmethod(lambda: False)
    if importlib.util.find_spec("torch") is None:  # which Triton imports to specialize any array
        HIPBackend.is_within_2gb = staticmethod(_with_absent_torch(HIPBackend.is_within_2gb))
    _ = triton.runtime.driver.active  # there is no ROCm build of torch to tell the vendor by
    return driver
