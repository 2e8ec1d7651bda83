"""Arrays from any library, as arguments."""

import operator
from collections.abc import Sequence
from typing import Any

from fastlaunch import _launch
from fastlaunch._launch import Pointer
from fastlaunch.arrays import protocols
from fastlaunch.triton_backend.configure import configure_core


def pointer(array: Any, dtype: Any = None, *, shape: Sequence[int] | None = None) -> Pointer:
    """An argument that fastlaunch and stock Triton both take in place of a tensor.

    `pointer(array)` takes an array of any library and keeps it alive. `pointer(address, dtype)` takes an int or a
    `CUdeviceptr`; give it a `shape` too if it is to make a descriptor, be a workspace or be restored after tuning.
    """
    configure_core()
    if isinstance(array, int) or protocols.is_device_pointer(array):
        if dtype is None:
            raise TypeError("pointer(address, dtype) needs the element type, such as 'fp32'")
        dtype = dtype.__name__ if isinstance(dtype, type) else dtype  # numpy.float32
        extent = None if shape is None else protocols.Description(int(array), dtype, tuple(map(operator.index, shape)))
        return Pointer.of(int(array), dtype, extent)
    if dtype is not None or shape is not None:
        raise TypeError("an array has its own dtype and shape: give them only with an address")
    found = _launch.as_argument(array)
    if isinstance(found, Pointer):
        return found
    if not hasattr(array, "data_ptr"):
        raise TypeError(f"expected an array with DLPack or __cuda_array_interface__, got {type(array).__name__}")
    return Pointer.of(None, array.dtype, array, producer_stream=_launch.get_stream)
