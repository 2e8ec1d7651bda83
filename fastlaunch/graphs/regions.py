"""Where each tensor that a function uses came from, which decides what its pointer becomes in a replay."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

_ALIGNMENT = 512  # that of torch's allocator


@dataclasses.dataclass(eq=False)
class Argument:
    index: int
    address: int


@dataclasses.dataclass(eq=False)
class Outside:
    """A tensor that the function found for itself, such as a weight. Its address is part of the recording."""

    tensor: Callable[[], Any]
    address: int


@dataclasses.dataclass(eq=False)
class Temporary:
    address: int
    size: int
    storage: Callable[[], Any]
    first_use: int | None = None
    last_use: int = 0


Region = Argument | Outside | Temporary


class Regions:
    """A temporary is known by its storage. Arguments and outside tensors can share one, so they go by descent."""

    def __init__(self) -> None:
        self.arguments: list[Argument] = []
        self.temporaries: list[Temporary] = []
        self.outside: list[Outside] = []
        self._by_storage = WeakIdKeyDictionary()
        self._by_tensor = WeakIdKeyDictionary()

    def add_argument(self, alias: Any, index: int) -> None:
        self._by_tensor[alias] = Argument(index, alias.data_ptr())
        self.arguments.append(self._by_tensor[alias])

    def add_temporary(self, tensor: Any) -> None:
        storage = tensor.untyped_storage()
        self._by_storage[storage] = Temporary(storage.data_ptr(), storage.nbytes(), weakref.ref(storage))
        self.temporaries.append(self._by_storage[storage])

    def add_view(self, view: Any, base: Any) -> None:
        self._by_tensor[view] = self.of(base)

    def of(self, tensor: Any) -> Region:
        found: Region | None = self._by_tensor.get(tensor) or self._by_storage.get(tensor.untyped_storage())
        if found is None:
            found = self._by_tensor[tensor] = Outside(weakref.ref(tensor), tensor.data_ptr())
            self.outside.append(found)
        return found


def lay_out(temporaries: Iterable[Temporary]) -> tuple[dict[Temporary, int], int]:
    """Offsets in one arena, and its size. Two share memory only if no launch falls within the uses of both."""
    offsets: dict[Temporary, int] = {}
    live: list[Temporary] = []
    for new in sorted(temporaries, key=lambda temporary: temporary.first_use or 0):
        live = sorted((old for old in live if old.last_use >= (new.first_use or 0)), key=offsets.__getitem__)
        start = 0
        for old in live:
            if start + new.size <= offsets[old]:
                break
            start = -(-(offsets[old] + old.size) // _ALIGNMENT) * _ALIGNMENT
        offsets[new] = start
        live.append(new)
    return offsets, max((offset + temporary.size for temporary, offset in offsets.items()), default=0)
