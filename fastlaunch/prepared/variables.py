"""The `__device__` and `__constant__` variables of a loaded binary."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastlaunch.gpu import device, memory
from fastlaunch.prepared.base import SharedByCopies
from fastlaunch.prepared.resident import Resident


class Variable(SharedByCopies):
    """Made by `Module.variable`. It is one device's copy, keeps that loaded, and is an array to kernels and CuPy."""

    def __init__(self, resident: Resident, name: str, dtype: Any, shape: int | Sequence[int] | None) -> None:
        self._resident, self.name = resident, name
        self.address, self.nbytes = resident.variable(name)
        given = np.dtype(dtype)
        if given.hasobject or not given.isnative or not given.itemsize:
            raise TypeError(f"{name}: a variable cannot hold {given}")
        sizes = [self.nbytes // given.itemsize] if shape is None else np.atleast_1d(shape)
        self.dtype, self.shape = given.base, (*map(operator.index, sizes), *given.shape)
        if math.prod(self.shape) * self.dtype.itemsize != self.nbytes or min(self.shape, default=0) < 0:
            raise ValueError(f"{name}: it has {self.nbytes} bytes, which is not {self.shape} of {self.dtype}")

    def __repr__(self) -> str:
        return f"<fastlaunch variable {self.name}: {self.shape} of {self.dtype}>"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        layout = {"shape": self.shape, "typestr": self.dtype.str, "descr": self.dtype.descr, "strides": None}
        return {"version": 3, "data": (self.address, False), "stream": None, **layout}

    def _transfer(self, function: str, destination: int, source: int, doing: str) -> None:
        if device.current() != self._resident.device:
            raise RuntimeError(f"{self.name}: it is on device {self._resident.device}, which is not the current one")
        memory.transfer(function, destination, source, self.nbytes, f"{doing} the variable {self.name}")

    def read(self) -> Any:
        """A NumPy copy, made after all work that is queued on the device."""
        values = np.empty(self.shape, self.dtype)
        self._transfer("cuMemcpyDtoH", values.ctypes.data, self.address, "reading")
        return values

    def write(self, values: Any) -> None:
        """Replace every element with values from the host, after all work that is queued on the device."""
        if self.dtype.names is None and np.asarray(values).dtype.kind not in "biu":
            np.asarray(values).astype(
                self.dtype, casting="same_kind"
            )  # refuses to drop a fraction or an imaginary part
        host = np.ascontiguousarray(values, self.dtype)
        if host.nbytes != self.nbytes:
            raise ValueError(f"{self.name}: it has {math.prod(self.shape)} elements, and {host.size} were given")
        if self.dtype.kind in "biu" and not np.array_equal(host.ravel(), np.ravel(values)):
            raise OverflowError(f"{self.name}: a value does not fit {self.dtype}")
        self._transfer("cuMemcpyHtoD", self.address, host.ctypes.data, "writing")
