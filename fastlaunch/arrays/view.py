"""The tensor-like side of a Pointer: what descriptors, heuristics and the autotuner's hooks ask of an argument."""

import functools
from typing import TYPE_CHECKING, Any

import triton.language as tl

from fastlaunch import _launch
from fastlaunch._launch import Pointer
from fastlaunch.arrays import protocols
from fastlaunch.gpu import presence

if TYPE_CHECKING:
    from fastlaunch.gpu.memory import Allocation


class ElementType(tl.dtype):
    """Equal to Triton's dtype of the same name, with the attribute of torch's that descriptors read."""

    @property
    def is_floating_point(self) -> bool:
        return bool(self.is_floating())


class View:
    def __init__(self, pointer: Pointer) -> None:
        self._pointer = pointer

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._pointer.owner, name):
            raise AttributeError(f"a pointer has no {name!r}; one made from an address has a shape only if given one")
        return getattr(self._pointer.owner, name)

    @functools.cached_property
    def _description(self) -> protocols.Description:
        found = protocols.describe(self._pointer.owner)
        if found is None:
            raise AttributeError("shape")
        return found

    @property
    def dtype(self) -> ElementType:
        name = self._pointer.element_name
        if name is None:
            raise TypeError("a bare address has no element type: use fastlaunch.pointer(address, dtype)")
        return ElementType(tl.str_to_ty(name, None).name)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._description.shape

    def stride(self, dimension: int | None = None) -> Any:
        return self._description.strides if dimension is None else self._description.strides[dimension]

    def numel(self) -> int:
        return self._description.size

    def element_size(self) -> int:
        return max(int(self.dtype.itemsize), 1)

    @property
    def nbytes(self) -> int:
        return self.numel() * self.element_size()

    def is_contiguous(self) -> bool:
        dense = protocols.Description(0, None, self.shape).strides
        return all(size <= 1 or a == b for size, a, b in zip(self.shape, self.stride(), dense, strict=True))

    def _span(self) -> tuple[int, int]:
        """The first address and the number of bytes up to the last element."""
        if self.numel() == 0:
            return self._pointer.data_ptr(), 0
        reaches = [
            (size - 1) * step * self.element_size() for size, step in zip(self.shape, self.stride(), strict=True)
        ]
        start = self._pointer.data_ptr() + sum(reach for reach in reaches if reach < 0)
        return start, sum(map(abs, reaches)) + self.element_size()

    def _check_writable(self) -> None:
        if self._pointer.read_only:
            raise ValueError("the array is read-only")

    # The next three serve `reset_to_zero` and `restore_value`. Waiting for the device orders them with any stream.

    def zero_(self) -> Pointer:
        device, memory = _cuda()
        self._check_writable()
        start, size = self._span()
        memory.wait_for_device("clearing an array through its pointer")
        if size == self.nbytes:
            memory.zero(start, size, _launch.get_stream())
        else:  # what lies between the elements is not ours to clear
            self._pointer.owner[...] = 0
        device.synchronize()
        return self._pointer

    def clone(self) -> "Allocation":
        _, memory = _cuda()
        start, size = self._span()
        saved = memory.Allocation(size)
        _copy(saved.data_ptr(), start, size)
        return saved

    def copy_(self, saved: "Allocation") -> Pointer:
        _, memory = _cuda()
        if not isinstance(saved, memory.Allocation) or saved.size != self._span()[1]:
            raise TypeError("a pointer can copy only from its own clone()")
        self._check_writable()
        _copy(self._span()[0], saved.data_ptr(), saved.size)
        return self._pointer


def _cuda() -> tuple[Any, Any]:
    presence.require_nvidia("clearing or copying an array through its pointer")
    from fastlaunch.gpu import device, memory  # imports cuda-python

    return device, memory


def _copy(destination: int, source: int, size: int) -> None:
    device, memory = _cuda()
    memory.wait_for_device("copying an array through its pointer")
    memory.copy(destination, source, size, _launch.get_stream())
    device.synchronize()
