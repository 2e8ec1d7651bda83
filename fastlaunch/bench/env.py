"""Where the benchmarks run: on the GPU, or where there is none, on the recording driver."""

import contextlib
import importlib.util
import platform
from collections.abc import Callable
from typing import Any

import numpy as np

import fastlaunch
from fastlaunch import testing


def _torch(recording: bool) -> Any:
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    return torch if torch is not None and (recording or torch.cuda.is_available()) else None


class BenchEnv:
    """On NVIDIA."""

    is_nvidia = True
    driver: testing.RecordingDriver | None

    def __init__(self, recording: bool) -> None:
        self.driver = testing.start() if recording else None  # before torch, which may load the real one
        self.torch = _torch(recording)
        from fastlaunch.gpu import api, device
        from fastlaunch.triton_backend.configure import configure_core

        configure_core()
        api.start()
        self._device = device
        self.is_hopper = device.capability(device.current()) >= (9, 0)

    def _device_name(self) -> str:
        return self._device.name(self._device.current())

    def describe(self) -> dict[str, Any]:
        import triton

        return {
            "recording_driver": self.driver is not None,
            "device": self._device_name(),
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
        if self.driver is not None:
            self.driver.take()
            launch()
            return self.driver.take()
        return self._written_by(launch, out)

    def _written_by(self, launch: Callable[[], object], out: Any) -> Any:
        from fastlaunch.gpu import memory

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


class HipBenchEnv(BenchEnv):
    """On AMD, where memory comes from torch and everything cold from Triton's driver."""

    is_nvidia = False

    def __init__(self, recording: bool) -> None:
        self.driver = testing.start_hip() if recording else None
        self.torch = _torch(recording)
        import triton

        self._triton = triton.runtime.driver.active
        self.is_hopper = not self._device_name().startswith("gfx125")  # whose TDM descriptors are left to Triton

    def _device_name(self) -> str:
        return str(self._triton.get_current_target().arch)

    def array(self, size: int = 1024) -> Any:
        if self.torch is not None:
            return self.torch.ones(size, device=self._triton.get_active_torch_device())
        return fastlaunch.pointer(testing.Buffer(None).address, "fp32")

    def synchronize(self) -> None:
        if self.torch is not None:
            self._triton.get_device_interface().synchronize()

    def _written_by(self, launch: Callable[[], object], out: Any) -> Any:
        values = getattr(out, "array", out).data.view(self.torch.float32)[:16].fill_(-1)
        self.synchronize()
        launch()
        self.synchronize()
        return values.tolist()
