"""The arrays among a launch's arguments, and what about them can change."""

from collections.abc import Iterator
from typing import Any

from triton.runtime.jit import TensorWrapper

from fastlaunch._launch import Pointer
from fastlaunch.arrays import protocols


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for part in value:
            yield from _leaves(part)
    elif isinstance(value, TensorWrapper) or (hasattr(type(value), "__dataclass_fields__") and hasattr(value, "base")):
        yield from _leaves(value.base)  # of `triton.reinterpret`, or of a descriptor
    else:
        yield value


def any_read_only(arguments: tuple[Any, ...]) -> bool:
    """The arguments have been through `as_argument`."""
    return any(isinstance(value, Pointer) and value.read_only for value in _leaves(arguments))


def changeable(arguments: tuple[Any, ...]) -> Iterator[Any]:
    """The arrays that `state_of` can be asked about. A bare address is none."""
    for value in _leaves(arguments):
        array = value.owner if isinstance(value, Pointer) else value
        if not isinstance(array, protocols.Description) and protocols.is_array(array):
            yield array


def state_of(array: Any) -> tuple[Any, ...]:
    """The address, then the dtype and the extent, as far as the array has them."""
    if not hasattr(array, "data_ptr"):
        found = protocols.describe(array)
        assert found is not None
        return found.address, found.dtype, found.size, found.read_only
    extent = [array.numel()] if hasattr(array, "numel") else []
    if hasattr(array, "untyped_storage"):  # which can shrink under a tensor that keeps its shape
        extent.append(array.untyped_storage().nbytes())
    return array.data_ptr(), getattr(array, "dtype", None), *extent
