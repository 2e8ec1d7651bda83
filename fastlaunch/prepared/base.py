"""What every prepared kernel can do, wherever its binary came from."""

import contextlib
import copyreg
import dataclasses
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from fastlaunch import _launch, errors
from fastlaunch._launch import Bound, Handle, HandlePlan, Unchanged
from fastlaunch.arrays import state
from fastlaunch.gpu import binary, device, release
from fastlaunch.prepared import binding
from fastlaunch.triton_backend.dispatcher import Source, sources_for

Grid = Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]
_Self = TypeVar("_Self", bound="Kernel")
_PLACEMENT = ("stream", "workspace")

# To `copy`, an object that reduces to a name is its own copy, as the function that Triton's `kernel[grid]` gives is.
copyreg.pickle(_launch.HandleLaunch, lambda _: "kernel[grid]")


class SharedByCopies:
    """Loaded code is its own copy, as a function is."""

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self


@dataclasses.dataclass(frozen=True)
class Binary:
    signature: dict[str, Any]
    options: dict[str, Any]
    ptx: str | None
    cubin: bytes | None
    function: int
    owner: object
    """Keeps the function loaded, even if another thread closes the kernel."""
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
    if getattr(array, "read_only", False):
        raise ValueError(f"{kernel}: workspace: it is read-only")
    if array.nbytes < size:
        raise ValueError(f"{kernel}: workspace: too small: it has {array.nbytes} bytes, and this grid needs {size}")
    if array.data_ptr() % alignment:
        raise ValueError(f"{kernel}: workspace: it must be aligned to {alignment} bytes")
    return array


class Kernel(Handle, SharedByCopies):
    """Made by `prepare` or `load`. Launch it as `kernel[grid](*arguments, stream=None, workspace=None)`."""

    _parameters: Mapping[str, inspect.Parameter]  # those that a launch is given
    _launch_options: tuple[str, ...] = ()  # keywords of a launch that are passed on after the parameters
    _passing = b""  # see `HandlePlan`

    def __init__(self, name: str, layers: Any, counters: _launch.Counters) -> None:
        super().__init__(name, layers, counters)
        self._bound: weakref.WeakSet[Bound] = weakref.WeakSet()

    def bind(self, grid: Grid, /, *args: Any, **kwargs: Any) -> Callable[[], None]:
        """Pack a launch once. The result takes no arguments, and makes that launch each time it is called."""
        return self._bind(grid, args, kwargs, [])

    def close(self) -> None:
        """Release the binaries, but for those that a CUDA graph has captured. Launching afterwards raises."""
        self._release()
        self._forget()
        with contextlib.suppress(KeyError):  # the set is empty; other threads may be adding to it
            while True:
                self._bound.pop()._forget()
        release.flush()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{'closed ' * self.closed}fastlaunch kernel {self.name}({', '.join(self._parameters)})>"

    def _is_argument(self, keyword: str) -> bool:
        return keyword == "workspace" or keyword in self._parameters

    def _bind(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], keep: list[Any]) -> Bound:
        passing = dict.fromkeys(self._launch_options, int(_launch.Passing.BY_VALUE))
        passing.update(zip(self._parameters, self._passing, strict=False))

        def fixed(name: str, value: Any) -> Any:
            return binding.snapshot(value, passing.get(name) == _launch.Passing.BY_VALUE, keep)

        names = self._positional_names(len(args))
        args, kwargs = tuple(map(fixed, names, args)), {name: fixed(name, value) for name, value in kwargs.items()}
        given = dict(zip(names, args, strict=True)) | kwargs
        if not callable(grid):
            grid = binding.snapshot(grid, True, keep)
        elif not isinstance(grid, _launch.FixedGrid):
            grid = binding.fixed_grid(grid, self._varying(given))
        arrays = list(state.changeable((*args, *(value for key, value in kwargs.items() if self._is_argument(key)))))
        bound = Bound(self, grid, args, kwargs, Unchanged(self.name, arrays, state.state_of) if arrays else None, keep)
        self._bound.add(bound)
        self._pack(bound, grid, args, kwargs)
        return bound

    def _bind_copies(
        self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], keep: list[Any], memo: dict[int, Any]
    ) -> Bound:
        """The deep copy of a bound launch. That of a model launches on the new model's arrays."""
        copies = {name: binding.with_copied_arrays(value, memo) for name, value in kwargs.items()}
        return self._bind(grid, binding.with_copied_arrays(args, memo), copies, list(keep))

    def _positional_names(self, count: int) -> list[str]:
        return [*self._parameters, *["*args"] * count][:count]

    def _varying(self, given: dict[str, Any]) -> Collection[str]:
        """The arguments that a grid callable may see change between launches that are all given these."""
        return ()

    def _pack(self, bound: Bound, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (packed := bound._rehearse()) is not None:
            bound._repeat(packed, None)

    def _forget(self) -> None:
        """Let go of the binaries."""
        raise NotImplementedError

    def _binary(self) -> Binary:
        raise NotImplementedError

    def _attribute(self, which: str) -> int:
        found = self._binary()  # held until the driver has answered
        return binary.attribute(found.function, which)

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
        return self._attribute("NUM_REGS")

    @property
    def spills(self) -> int:
        """Local memory per thread, in 32-bit words."""
        return self._attribute("LOCAL_SIZE_BYTES") // 4

    @property
    def blocks_per_multiprocessor(self) -> int:
        found = self._binary()
        if not found.threads:
            raise RuntimeError(f"{self.name}: occupancy depends on the block, and it was loaded without one")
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
        """A kernel's own parameter of the same name comes first."""
        return keyword not in self._parameters

    def _plan(self, positional: int, keywords: tuple[str, ...]) -> HandlePlan:
        own = (*self._launch_options, *_PLACEMENT)
        extra = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in own]
        signature = inspect.Signature([*self._parameters.values(), *(p for p in extra if self._takes(p.name))])
        sources = sources_for(self.name, signature, positional, keywords)
        *options, stream, workspace = (sources.pop(name) if self._takes(name) else (None,) for name in own)
        leading, named = self._inner_call(sources, positional)
        passing = self._passing + bytes([_launch.Passing.BY_VALUE] * len(options))
        names = self._positional_names(positional)
        return HandlePlan(leading + options, named, stream, workspace, (*names, *keywords), passing)

    def _workspace(self, array: Any) -> Callable[[int, int, str], Any]:
        try:
            return functools.partial(_checked_workspace, _launch.as_argument(array))
        except Exception as error:
            raise errors.blame(error, self.name, "workspace") from None
