"""Reading arrays through the protocols that libraries share. Which one to use is decided once per type."""

import dataclasses
import itertools
import math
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
_DLPACK_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_READ_ONLY, _DLPACK_COPIED = 1, 2  # flags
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
    read_only: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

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
    layout, shape, strides = np.dtype(interface["typestr"]), tuple(interface["shape"]), interface.get("strides")
    steps = None if strides is None else tuple(stride // max(layout.itemsize, 1) for stride in strides)
    for size, stride, step in zip(shape, strides or (), steps or (), strict=False):
        if size > 1 and step * layout.itemsize != stride and 0 not in shape:
            raise ValueError(f"a stride of {stride} bytes is no multiple of the element, of {layout.itemsize}")
    # The typestr cannot name bfloat16 or an 8-bit float, and says only how many bytes they have.
    dtype = layout if layout.kind != "V" else dtype
    address, read_only = interface["data"]
    return Description(address or 0, dtype, shape, steps, producer_stream, read_only=bool(read_only))


def _from_cuda_interface(array: Any) -> Description:
    interface = array.__cuda_array_interface__
    # Numba names no stream for an array on its default one, where work may be pending all the same.
    return _from_interface(interface, getattr(array, "dtype", "unknown"), interface.get("stream") or _default_stream)


def _from_numpy(array: Any) -> Description:
    # A Pointer without a producer stream is launched on sight, and a read-only one must be looked at first.
    return _from_interface(
        array.__array_interface__, array.dtype, None if array.flags.writeable else _launch.get_stream
    )


_lend_their_memory: weakref.WeakSet[type] = weakref.WeakSet()  # producers that were seen to honour `copy=False`


def _export(array: Any, stream: int | None) -> tuple[Any, dict[str, Any]]:
    """The capsule, and the keywords that the producer took: each version of DLPack has added some."""
    for keywords in ({"max_version": (1, 0), "copy": False}, {"max_version": (1, 0)}):
        try:
            return array.__dlpack__(stream=stream, **keywords), keywords
        except TypeError:
            continue
    return array.__dlpack__(stream=stream), {}


def _is_a_copy(array: Any, stream: int | None, address: int, keywords: dict[str, Any]) -> bool:
    """For a producer that may not say. While the first export is alive, a second copy cannot have its address."""
    if "copy" in keywords and type(array) in _lend_their_memory:
        return False
    if _launch.open_dlpack(array.__dlpack__(stream=stream, **keywords))[0] != address:
        return True
    _lend_their_memory.add(type(array))
    return False


def _from_dlpack(array: Any) -> Description:
    place = int(array.__dlpack_device__()[0])
    if place not in _DLPACK_ON_GPU + _DLPACK_ON_HOST:
        raise ValueError(f"the array is on DLPack device type {place}, not on a CUDA device")
    # The owner makes this stream wait for its own, which it does not name.
    stream = _LEGACY_STREAM if place in _DLPACK_ON_GPU else None
    capsule, keywords = _export(array, stream)
    address, (code, bits, lanes), shape, strides, flags = _launch.open_dlpack(capsule)
    if flags & _DLPACK_COPIED or (0 not in shape and _is_a_copy(array, stream, address, keywords)):
        raise ValueError("the array's DLPack export is a copy, so what the kernel wrote would be lost")
    name = f"{_DLPACK_FAMILIES[code]}{bits}" if code in _DLPACK_FAMILIES else _DLPACK_TYPES.get(code)
    if name is None or lanes != 1:
        name = f"DLPack's code {code} with {lanes} lanes of {bits} bits"
    read_only = bool(flags & _DLPACK_READ_ONLY)
    return Description(address, name, shape, strides, stream, capsule, stream is not None, read_only)


def _from_tensor(tensor: Any) -> Description:
    return Description(tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tuple(tensor.stride()))


def _names_its_stream(array: Any) -> bool:
    try:
        return bool(array.__cuda_array_interface__["version"] >= 3)
    except (AttributeError, TypeError, RuntimeError):  # JAX has the attribute only for some arrays
        return False


def _choose(array: Any) -> Callable[[Any], Description] | None:
    if isinstance(array, np.generic):  # a scalar, though it may have DLPack
        return None
    if isinstance(array, np.ndarray):
        return _from_numpy
    if hasattr(array, "data_ptr"):
        return _from_tensor
    if hasattr(array, "__dlpack__") and not _names_its_stream(array):
        return _from_dlpack
    return _from_cuda_interface if hasattr(array, "__cuda_array_interface__") else None


_readers: weakref.WeakKeyDictionary[type, Callable[[Any], Description]] = weakref.WeakKeyDictionary()


def _reader_of(array: Any) -> Callable[[Any], Description] | None:
    reader = _readers.get(type(array))
    if reader is None and (reader := _choose(array)) is not None:
        _readers[type(array)] = reader
    return reader


def is_array(value: Any) -> bool:
    return _reader_of(value) is not None


def describe(array: Any) -> Description | None:
    if isinstance(array, Description):
        return array
    reader = _reader_of(array)
    return reader(array) if reader is not None else None


def is_device_pointer(value: object) -> bool:
    return type(value).__name__ == "CUdeviceptr"


def read(array: Any, typed: bool = True) -> Pointer | None:
    """Unless `typed`, the array may have any element type, and the Pointer has none."""
    if is_device_pointer(array):
        return Pointer.of(int(array), None)
    found = describe(array)
    if found is None:
        return None
    dtype = found.dtype if typed else None
    return Pointer.of(
        found.address, dtype, array, found.producer_stream, found.keep, found.host_must_wait, found.read_only
    )
