"""The nodes that gather a replay's inputs and scatter its results. Each copies many regions at once."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from fastlaunch import _launch, counting
from fastlaunch._launch import Packed
from fastlaunch.prepared import prepare

_ROOMS = 4, 16, 64  # regions that each kernel takes. With fewer parameters, a node is quicker to update and to run.
REGIONS_PER_NODE = _ROOMS[-1]
_CHUNK = 16384  # bytes that one block copies
_VECTOR = 16  # a region and its copy have the same address modulo this
_FIRST_ADDRESS = 2  # among the kernel's parameters
_UNSPECIALIZED = 2**40 + 1  # an integer that Triton knows nothing about but its width


@triton.jit(do_not_specialize=["gathers"])
def _copy_regions(table: tl.tensor, gathers: tl.tensor, addresses: tl.tuple, CHUNK: tl.constexpr) -> None:
    row = table + 4 * tl.program_id(0)
    which, offset, size, inside = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    outside = addresses[0]
    for at in tl.static_range(1, len(addresses)):
        outside = tl.where(which == at, addresses[at], outside)
    outside += offset
    source = tl.where(gathers != 0, outside, inside).to(tl.pointer_type(tl.int8))
    target = tl.where(gathers != 0, inside, outside).to(tl.pointer_type(tl.int8))
    if size % 16 == 0:
        places = tl.arange(0, CHUNK)
        mask = places < tl.multiple_of(size, 16)
        tl.store(tl.multiple_of(target, 16) + places, tl.load(tl.multiple_of(source, 16) + places, mask), mask)
    else:
        few = tl.arange(0, 16)
        tl.store(target + few, tl.load(source + few, few < size), few < size)


@functools.cache
def _blank_launch(device: Any, index: int, regions: int) -> Packed:
    """`index` is the current device's."""
    caught: list[Packed] = []
    arguments = torch.empty(4, dtype=torch.int64, device=device), 0, (_UNSPECIALIZED,) * regions
    kernel = prepare(_copy_regions, *arguments, CHUNK=_CHUNK, num_warps=8)
    outer = _launch.intercept(caught.append)
    try:
        kernel[(1,)](*arguments)
    finally:
        _launch.intercept(outer)
    counting.forget(_copy_regions)
    caught[0].arrays = []
    return caught[0]


def _pieces(address: int, size: int) -> Iterator[tuple[int, int]]:
    """The offset and size of each. It is aligned whole vectors, or less than one."""
    head = min(-address % _VECTOR, size)
    end = size - (size - head) % _VECTOR
    body = ((start, min(_CHUNK, end - start)) for start in range(head, end, _CHUNK))
    return (piece for piece in ((0, head), *body, (end, size - end)) if piece[1])


class Copier:
    """One node. `extents` has each region's address modulo the alignment, and its size."""

    def __init__(self, extents: Sequence[tuple[int, int]], gathers: bool, device: Any) -> None:
        self._pieces = [(which, *piece) for which, extent in enumerate(extents) for piece in _pieces(*extent)]
        self.table = torch.empty(len(self._pieces), 4, dtype=torch.int64, device=device)
        room = next(room for room in _ROOMS if room >= len(extents))
        self.packed = _blank_launch(device, _launch.get_device(), room).copy(blocks=len(self._pieces))
        self.packed.retarget(0, self.table.data_ptr(), False)
        self.packed.retarget(1, gathers, False)

    @staticmethod
    def parameter_of(which: int) -> int:
        return _FIRST_ADDRESS + which

    def set_copies(self, addresses: Sequence[int]) -> None:
        """Where each region's copy is."""
        rows = [(which, offset, size, addresses[which] + offset) for which, offset, size in self._pieces]
        self.table.copy_(torch.tensor(rows, dtype=torch.int64, device="cpu"))
