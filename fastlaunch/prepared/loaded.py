"""A handle for one function of a binary from any compiler."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

from triton.runtime import _allocation

from fastlaunch import counting, cubin
from fastlaunch._launch import LaunchSpec, Scratch
from fastlaunch.arrays import protocols
from fastlaunch.gpu import binary, device
from fastlaunch.prepared.base import Binary, Kernel
from fastlaunch.prepared.interfaces import Interface
from fastlaunch.prepared.resident import Copies, Resident
from fastlaunch.triton_backend.dispatcher import Source

Dimensions = int | Sequence[int]
_MOST_THREADS_ALONG_Z = 64


def _three(dimensions: Any, what: str) -> tuple[int, ...]:
    given = tuple(dimensions) if isinstance(dimensions, Sequence) else (dimensions,)
    if not 1 <= len(given) <= 3 or not all(
        isinstance(size, numbers.Integral) and 0 < int(size) < 2**31 for size in given
    ):
        raise ValueError(f"{what} must be one to three positive ints, not {dimensions!r}")
    return (*map(int, given), 1, 1)[:3]


def _size(size: Any, what: str) -> int:
    if not isinstance(size, numbers.Integral) or int(size) < 0:
        raise ValueError(f"{what} must be a number of bytes, not {size!r}")
    return int(size)


@dataclasses.dataclass(frozen=True)
class Options:
    block: Any = None
    shared_memory: int = 0
    cluster: Any = 1
    cooperative: bool = False
    launch_pdl: bool = False
    scratch: int = 0

    def checked(self, kernel: str) -> "Options":
        return dataclasses.replace(
            self,
            block=None if self.block is None else _three(self.block, f"{kernel}: block"),
            shared_memory=_size(self.shared_memory, f"{kernel}: shared_memory"),
            cluster=_three(self.cluster, f"{kernel}: cluster"),
            scratch=_size(self.scratch, f"{kernel}: scratch"),
        )


class LoadedKernel(Kernel):
    """Launch it as `kernel[grid](*arguments, block=None, shared_memory=None, stream=None, workspace=None)`."""

    _launch_options = ("block", "shared_memory")

    def __init__(self, copies: Copies, name: str, symbol: str, interface: Interface, options: Options) -> None:
        super().__init__(name, None, counting.counters_for(name))
        self.stats_name, self._symbol, self._interface = name, symbol, interface
        self._copies: Copies | None = copies
        self._parameters, self._passing = interface.parameters, interface.passing
        self._options = dataclasses.replace(options, block=options.block or interface.required_block)
        if self._options.block is not None:
            self._load(device.current(), None, None)  # so that what is wrong is said now

    def _forget(self) -> None:
        self._copies = None

    def _open(self) -> Copies:
        copies = self._copies
        if copies is None:
            raise RuntimeError(f"{self.name}: the kernel has been closed")
        return copies

    def _checked_block(self, block: Any, function: int) -> tuple[int, ...]:
        if block is None and self._options.block is None:
            raise TypeError(f"{self.name}: it was loaded without a block: give block= to the launch")
        found: tuple[int, ...] = self._options.block if block is None else _three(block, f"{self.name}: block")
        required, most = self._interface.required_block, binary.attribute(function, "MAX_THREADS_PER_BLOCK")
        if required not in (None, found):
            raise ValueError(f"{self.name}: the binary was compiled for block {required}, not {found}")
        if math.prod(found) > most or found[2] > _MOST_THREADS_ALONG_Z:
            raise ValueError(
                f"{self.name}: a block has at most {most} threads, and {_MOST_THREADS_ALONG_Z} along z, not {found}"
            )
        return found

    def _checked_shared(self, shared: Any, function: int, index: int) -> int:
        found = self._options.shared_memory if shared is None else _size(shared, f"{self.name}: shared_memory")
        least = self._interface.least_shared
        most = device.attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        most -= binary.attribute(function, "SHARED_SIZE_BYTES")
        if not least <= found <= most:
            advice = ": a Triton kernel needs its metadata.shared" * (found < least)
            raise ValueError(f"{self.name}: shared_memory must be {least} to {most} bytes, not {found}{advice}")
        return found

    def _load(self, index: int, block: Any, shared_memory: Any) -> tuple[LaunchSpec, Resident]:
        resident, interface, options = self._open().on(index), self._interface, self._options
        function = resident.function(self._symbol)[1]
        block, shared = self._checked_block(block, function), self._checked_shared(shared_memory, function, index)
        binary.allow_shared(function, shared, index)
        spec = LaunchSpec(
            interface.layout,
            function,
            index,
            block,
            shared,
            binary.launch_attributes(function, shared, options.cluster, options.cooperative, options.launch_pdl),
            ctas=interface.ctas,
            hidden=interface.hidden,
            scratch=Scratch(options.scratch, interface.scratch_alignment, _allocation._allocator),
        )
        spec.guard(functools.partial(binary.keep_loaded, resident.handle), interface.check_writes)
        return spec, resident

    def _untyped(self, value: Any) -> Any:
        found = None if hasattr(value, "data_ptr") else protocols.read(value, typed=False)
        return value if found is None else found

    def _inner_call(self, sources: dict[str, Any], positional: int) -> tuple[list[Source], dict[str, Source]]:
        return list(sources.values()), {}

    def _grid_arguments(self, values: tuple[Any, ...]) -> dict[str, Any]:
        return self._interface.constants | dict(zip(self._parameters, values, strict=True))

    def _binary(self) -> Binary:
        copies, options = self._open(), self._options
        resident, is_binary = copies.on(), cubin.is_binary(copies.image)
        return Binary(
            signature=dict(self._interface.signature),
            options=dataclasses.asdict(options),
            ptx=None if is_binary else copies.image.rstrip(b"\0").decode(errors="replace"),
            cubin=copies.image if is_binary else None,
            function=resident.function(self._symbol)[1],
            owner=resident,
            threads=math.prod(options.block or [0]),
            shared_memory=options.shared_memory,
            scratch=options.scratch * self._interface.ctas,
            known_arguments=dict(self._interface.constants),
        )
