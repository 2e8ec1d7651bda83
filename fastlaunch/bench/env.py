"""Where the benchmarks run: on the GPU, or where there is none, on the recording driver."""

import contextlib
import importlib.util
import platform
from collections.abc import Callable
from typing import Any

import numpy as np

import fastlaunch
from fastlaunch import testing


class BenchEnv:
    def __init__(self, recording: bool) -> None:
        self.driver = testing.start() if recording else None  # before torch, which may load the real one
        self.torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
        if self.torch is not None and not recording and not self.torch.cuda.is_available():
            self.torch = None
        from fastlaunch.gpu import api, device
        from fastlaunch.triton_backend.configure import configure_core

        configure_core()
        api.start()
        self._device = device
        self.is_hopper = device.capability(device.current()) >= (9, 0)

    def describe(self) -> dict[str, Any]:
        import triton

        return {
            "recording_driver": self.driver is not None,
            "device": self._device.name(self._device.current()),
            "python": platform.python_version(),
            "triton": triton.__version__,
            "torch": self.torch and self.torch.__version__,
        }

    def array(self, size: int = 1024) -> Any:
        """Ones, in float32."""
        if self.torch is not None:
            return self.torch.ones(size, device="cpu" if self.driver else "cuda")
        from fastlaunch._launch import Pointer
        from fastlaunch.gpu import memory

        allocation = memory.Allocation(4 * size)
        pointer = Pointer.of(allocation.data_ptr(), "fp32", allocation)
        self._write(pointer, np.ones(size, np.float32))
        return pointer

    def parameter(self, size: int = 1024) -> Any:
        assert self.torch is not None
        return self.torch.nn.Parameter(self.array(size))

    def _write(self, array: Any, values: Any) -> None:
        from fastlaunch.gpu import memory

        memory.copy(array.data_ptr(), values.ctypes.data, values.nbytes, 0)
        self.synchronize()

    def synchronize(self) -> None:
        self._device.synchronize()

    def effect(self, launch: Callable[[], object], out: Any) -> Any:
        """What a launch does: what it writes to `out`, or on the recording driver, what the driver is given."""
        from fastlaunch.gpu import memory

        if self.driver is not None:
            self.driver.take()
            launch()
            return self.driver.take()
        values = np.full(16, -1, np.float32)
        self._write(out, values)
        launch()
        self.synchronize()
        memory.copy(values.ctypes.data, out.data_ptr(), values.nbytes, 0)
        self.synchronize()
        return values.tolist()

    def timing(self) -> contextlib.AbstractContextManager[Any]:
        return self.driver.quiet() if self.driver is not None else contextlib.nullcontext()

    @staticmethod
    def use_fastlaunch(on: bool) -> None:
        (fastlaunch.install if on else fastlaunch.uninstall)()
