"""What every prepared kernel can do, wherever its binary came from."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from fastlaunch import _launch, errors
from fastlaunch._launch import Handle, HandlePlan, Pointer
from fastlaunch.arrays import protocols
from fastlaunch.gpu import binary, device
from fastlaunch.triton_backend.dispatcher import Source, sources_for

Grid = Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]
_Self = TypeVar("_Self", bound="Kernel")
_PLACEMENT = ("stream", "workspace")


@dataclasses.dataclass(frozen=True)
class Binary:
    signature: dict[str, Any]
    options: dict[str, Any]
    ptx: str | None
    cubin: bytes | None
    function: int
    threads: int
    shared_memory: int
    scratch: int
    """Bytes for each point of the grid."""
    known_arguments: dict[str, Any]
    """For a grid callable that is called without a launch."""


def _checked_workspace(array: Any, size: int, alignment: int, kernel: str) -> Any:
    if not hasattr(array, "data_ptr"):
        raise TypeError(f"{kernel}: workspace: expected an array, got {type(array).__name__}")
    if not hasattr(array, "nbytes"):
        raise TypeError(f"{kernel}: workspace: its size is unknown: use fastlaunch.pointer(address, dtype, shape=...)")
    if not array.is_contiguous():
        raise ValueError(f"{kernel}: workspace: it must be contiguous")
    if array.nbytes < size:
        raise ValueError(f"{kernel}: workspace: too small: it has {array.nbytes} bytes, and this grid needs {size}")
    if array.data_ptr() % alignment:
        raise ValueError(f"{kernel}: workspace: it must be aligned to {alignment} bytes")
    return array


class Kernel(Handle):
    """Made by `prepare` or `load`. Launch it as `kernel[grid](*arguments, stream=None, workspace=None)`."""

    _parameters: Mapping[str, inspect.Parameter]  # those that a launch is given

    def bind(self, grid: Grid, /, *args: Any, **kwargs: Any) -> Callable[[], None]:
        """Pack a launch once. The result takes no arguments, and makes that launch each time it is called."""
        return _launch.bind_launch(self, grid, args, kwargs)

    def close(self) -> None:
        """Release the binaries. Launching afterwards raises RuntimeError."""
        self._release()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{'closed ' * self.closed}fastlaunch kernel {self.name}({', '.join(self._parameters)})>"

    def _binary(self) -> Binary:
        raise NotImplementedError

    def _inner_call(self, sources: dict[str, Any], positional: int) -> tuple[list[Source], dict[str, Source]]:
        """The positional and keyword arguments to pass on, from where the caller has put each parameter."""
        raise NotImplementedError

    @property
    def signature(self) -> dict[str, Any]:
        """Triton's name for the type of each argument."""
        return self._binary().signature

    @property
    def options(self) -> dict[str, Any]:
        """The constexprs and options."""
        return self._binary().options

    @property
    def ptx(self) -> str | None:
        return self._binary().ptx

    @property
    def cubin(self) -> bytes | None:
        return self._binary().cubin

    @property
    def shared_memory(self) -> int:
        """Dynamic, in bytes per block."""
        return self._binary().shared_memory

    @property
    def registers(self) -> int:
        """Per thread."""
        return binary.attribute(self._binary().function, "NUM_REGS")

    @property
    def spills(self) -> int:
        """Local memory per thread, in 32-bit words."""
        return binary.attribute(self._binary().function, "LOCAL_SIZE_BYTES") // 4

    @property
    def blocks_per_multiprocessor(self) -> int:
        found = self._binary()
        return binary.max_active_blocks(found.function, found.threads, found.shared_memory)

    @property
    def occupancy(self) -> float:
        """The share of a multiprocessor's threads that this kernel can keep resident."""
        most = device.attribute(device.current(), "MAX_THREADS_PER_MULTIPROCESSOR")
        return self.blocks_per_multiprocessor * self._binary().threads / most

    def workspace_size(self, grid: Grid) -> int:
        """The bytes of scratch memory that a launch with this grid needs."""
        found = self._binary()
        return found.scratch * math.prod((grid(found.known_arguments) if callable(grid) else grid)[:3])

    # What Handle asks of a subclass

    def _takes(self, keyword: str) -> bool:
        """A kernel's own parameter named `stream` or `workspace` comes first."""
        return keyword not in self._parameters

    def _plan(self, positional: int, keywords: tuple[str, ...]) -> HandlePlan:
        extra = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _PLACEMENT]
        signature = inspect.Signature([*self._parameters.values(), *(p for p in extra if self._takes(p.name))])
        sources = sources_for(self.name, signature, positional, keywords)
        stream, workspace = (sources.pop(name) if self._takes(name) else (None,) for name in _PLACEMENT)
        names = [*self._parameters, *["*args"] * positional][:positional]
        return HandlePlan(*self._inner_call(sources, positional), stream, workspace, (*names, *keywords))

    def _workspace(self, array: Any) -> Callable[[int, int, str], Any]:
        try:
            return functools.partial(_checked_workspace, _launch.as_argument(array))
        except Exception as error:
            raise errors.blame(error, self.name, "workspace") from None

    def _movable(self, array: Any) -> Any:
        if not isinstance(array, Pointer):
            return array
        return None if isinstance(array.owner, protocols.Description) else array.owner
