"""Reading arrays through the protocols that libraries share. Which one to use is decided once per type."""

import dataclasses
import itertools
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastlaunch import _launch
from fastlaunch._launch import Pointer

_LEGACY_STREAM = 1  # in both protocols and in the driver
_DLPACK_ON_GPU = (2, 13)  # device and managed memory
_DLPACK_ON_HOST = (1, 3)  # pageable and pinned memory
_DLPACK_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_DLPACK_TYPES = {6: "bool", 10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz"}


@dataclasses.dataclass(frozen=True)
class Description:
    address: int
    dtype: Any
    shape: tuple[int, ...]
    steps: tuple[int, ...] | None = None
    """Strides in elements, or None if contiguous."""
    producer_stream: int | Callable[[], int] | None = None
    keep: Any = None
    """Owns the memory, beside the array itself."""
    host_must_wait: bool = False

    @property
    def strides(self) -> tuple[int, ...]:
        if self.steps is not None:
            return self.steps
        return tuple(itertools.accumulate(self.shape[:0:-1], operator.mul, initial=1))[::-1][: len(self.shape)]


def _default_stream() -> int:
    return _LEGACY_STREAM


def _from_interface(interface: Mapping[str, Any], dtype: Any, producer_stream: Any) -> Description:
    if interface.get("mask") is not None:
        raise TypeError("masked arrays are not supported")
    layout, strides = np.dtype(interface["typestr"]), interface.get("strides")
    steps = None if strides is None else tuple(stride // layout.itemsize for stride in strides)
    # The typestr cannot name bfloat16 or an 8-bit float, and says only how many bytes they have.
    dtype = layout if layout.kind != "V" else dtype
    return Description(interface["data"][0] or 0, dtype, tuple(interface["shape"]), steps, producer_stream)


def _from_cuda_interface(array: Any) -> Description:
    interface = array.__cuda_array_interface__
    # Numba names no stream for an array on its default one, where work may be pending all the same.
    return _from_interface(interface, getattr(array, "dtype", "unknown"), interface.get("stream") or _default_stream)


def _from_numpy(array: Any) -> Description:
    return _from_interface(array.__array_interface__, array.dtype, None)


def _from_dlpack(array: Any) -> Description:
    place = int(array.__dlpack_device__()[0])
    if place not in _DLPACK_ON_GPU + _DLPACK_ON_HOST:
        raise ValueError(f"the array is on DLPack device type {place}, not on a CUDA device")
    # The owner makes this stream wait for its own, which it does not name.
    stream = _LEGACY_STREAM if place in _DLPACK_ON_GPU else None
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__(stream=stream)
    address, (code, bits, lanes), shape, strides = _launch.open_dlpack(capsule)
    name = f"{_DLPACK_FAMILIES[code]}{bits}" if code in _DLPACK_FAMILIES else _DLPACK_TYPES.get(code)
    if name is None or lanes != 1:
        raise TypeError(f"Triton has no element type for DLPack's code {code} with {lanes} lanes of {bits} bits")
    return Description(address, name, shape, strides, stream, capsule, host_must_wait=stream is not None)


def _from_tensor(tensor: Any) -> Description:
    return Description(tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tuple(tensor.stride()))


def _names_its_stream(array: Any) -> bool:
    try:
        return bool(array.__cuda_array_interface__["version"] >= 3)
    except (AttributeError, TypeError, RuntimeError):  # JAX has the attribute only for some arrays
        return False


def _choose(array: Any) -> Callable[[Any], Description] | None:
    if isinstance(array, np.ndarray):
        return _from_numpy
    if hasattr(array, "data_ptr"):
        return _from_tensor
    if hasattr(array, "__dlpack__") and not _names_its_stream(array):
        return _from_dlpack
    return _from_cuda_interface if hasattr(array, "__cuda_array_interface__") else None


_readers: weakref.WeakKeyDictionary[type, Callable[[Any], Description]] = weakref.WeakKeyDictionary()


def describe(array: Any) -> Description | None:
    if isinstance(array, Description):
        return array
    reader = _readers.get(type(array))
    if reader is None and (reader := _choose(array)) is not None:
        _readers[type(array)] = reader
    return reader(array) if reader is not None else None


def is_device_pointer(value: object) -> bool:
    return type(value).__name__ == "CUdeviceptr"


def read(array: Any) -> Pointer | None:
    if is_device_pointer(array):
        return Pointer.of(int(array), None)
    found = describe(array)
    if found is None:
        return None
    return Pointer.of(
        found.address, found.dtype, array, found.producer_stream, keep=found.keep, host_must_wait=found.host_must_wait
    )
