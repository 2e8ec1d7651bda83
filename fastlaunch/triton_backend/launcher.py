"""The cold half of a `CompiledKernel`'s launcher: its parameter layout, its launch attributes and its scratch."""

import functools
from typing import Any

import triton
from triton.backends.nvidia.driver import CudaLauncher

from fastlaunch import cubin
from fastlaunch._launch import Counters, Launcher, LaunchSpec, ParamLayout
from fastlaunch.gpu import binary, device
from fastlaunch.triton_backend import launching, versions

_WARP = 32
# The attributes that Triton's launcher takes from the metadata, and reads on every launch.
_SETTINGS = (
    "launch_cooperative_grid",
    "launch_pdl",
    "num_ctas",
    "global_scratch_size",
    "global_scratch_align",
    "profile_scratch_size",
    "profile_scratch_align",
)
_LAUNCH_INPUTS = ("launch", "gsan_enabled")


class BareLauncher(Launcher):
    """Launches any function whose parameters fit the layout."""

    def __init__(self, layout: ParamLayout, cooperative: bool, programmatic: bool) -> None:
        self.name, self.counters, self.layout = layout.name, Counters(), layout
        self.launch_cooperative_grid, self.launch_pdl = cooperative, programmatic
        self._device = device.current()
        self.infos: dict[int, bytes] = {}  # from the cubin, by function

    def make_spec(self, function: int, packed_metadata: tuple[int, int, int]) -> LaunchSpec:
        if not isinstance(function, int):
            raise TypeError(f"{self.name}: the function handle is {function!r}: is the kernel loaded?")
        warps, ctas, shared = packed_metadata
        device.current()
        sizes = binary.parameter_sizes(function, self.infos.get(function, b""))
        if sizes is not None and not _fits(self.layout.sizes, sizes):
            raise RuntimeError(
                f"{self.name}: the binary has {len(sizes)} parameters of sizes {sizes}, "
                f"but its signature gives {len(self.layout.sizes)} of sizes {self.layout.sizes}"
            )
        cooperative, programmatic = self.launch_cooperative_grid, self.launch_pdl
        attributes = binary.launch_attributes(function, shared, (ctas, 1, 1), cooperative, programmatic)
        block = (_WARP * warps, 1, 1)
        return LaunchSpec(self.layout, function, self._device, block, shared, attributes, ctas=ctas, **self._hidden())

    def _hidden(self) -> dict[str, Any]:
        """What `LaunchSpec` is told of the parameters that follow the arguments."""
        return {}

    def stock(self) -> Any:
        return None

    __copy__ = launching.copy_launcher

    def __deepcopy__(self, memo: dict[int, Any]) -> "BareLauncher":
        return self


def _fits(packed: list[int], wanted: list[int]) -> bool:
    """A binary may take fewer, as one put in with `ir_override` does: the driver reads only those."""
    return len(packed) >= len(wanted) and all(have >= want for have, want in zip(packed, wanted, strict=False))


class KernelLauncher(BareLauncher, CudaLauncher):
    """Takes the place of Triton's `CudaLauncher`, and has all of its attributes."""

    def __new__(cls, src: Any, metadata: Any, stock: Any = None) -> Any:
        return CudaLauncher(src, metadata) if versions.has_hidden_arguments(metadata) else super().__new__(cls)

    def __init__(self, src: Any, metadata: Any, stock: Any = None) -> None:
        signature, layout, counters = launching.describe(src, metadata)
        super().__init__(layout, metadata.launch_cooperative_grid, metadata.launch_pdl)
        self.__dict__.update({name: getattr(stock or metadata, name) for name in _SETTINGS}, **versions.LAUNCHER_FLAGS)
        self.counters = counters
        self._source, self._signature, self.stock_launcher = (src, metadata), signature, stock
        self._follow_attributes()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if "_source" in vars(self) and (name in _SETTINGS or name in _LAUNCH_INPUTS):
            if self.stock_launcher is not None and name in _SETTINGS:
                setattr(self.stock_launcher, name, value)
            self._follow_attributes()

    def _follow_attributes(self) -> None:
        """What a `LaunchSpec` cannot express is done by Triton's own `__call__`, on this object."""
        own = vars(self)
        is_wrapped = "launch" in own and own["launch"] is not self._launch
        is_unusual = is_wrapped or own.get("gsan_enabled") or own["num_ctas"] != self._source[1].num_ctas
        self.reconsider(CudaLauncher.__call__ if is_unusual else None)

    def __getattr__(self, name: str) -> Any:
        """The attributes that only other people's code uses are made when it first asks."""
        if name == "launch":
            return self._launch
        if name not in versions.LAUNCHER_SIGNATURE_ATTRIBUTES:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self.__dict__.setdefault(name, getattr(CudaLauncher(*self._source), name))

    @functools.cached_property
    def _launch(self) -> "_Launch":
        return _Launch(self.name, self._signature, self.counters, self.infos)

    def _hidden(self) -> dict[str, Any]:
        return launching.hidden_parameters(self)

    def stock(self) -> Any:
        _ = triton.runtime.driver.active  # Triton's launcher needs Triton's driver to have started
        stock = CudaLauncher(*self._source)
        vars(stock).update({name: getattr(self, name) for name in _SETTINGS})
        self.stock_launcher = stock
        return stock


class _Launch:
    """`CudaLauncher.launch`, whose caller supplies the launch attributes and the scratch memory."""

    def __init__(self, name: str, signature: dict[Any, Any], counters: Counters, infos: dict[int, bytes]) -> None:
        self._layout = ParamLayout(name, {**signature, "global scratch": "*i8", "profile scratch": "*i8"})
        self._count, self._counters, self._infos = len(signature), counters, infos
        self._required = max((at + 1 for at, kind in enumerate(signature.values()) if kind != "constexpr"), default=0)
        self._launchers: dict[tuple[bool, bool], BareLauncher] = {}

    def __call__(self, *given: Any) -> None:
        metadata_and_hooks, scratch, args = versions.split_launch_arguments(given[7:])
        if len(args) < self._required:
            raise TypeError(f"{self._layout.name}: takes {self._count} arguments, but {len(args)} were given")
        flags = bool(given[5]), bool(given[6])
        if flags not in self._launchers:
            made = BareLauncher(self._layout, *flags)
            made.counters, made.infos = self._counters, self._infos
            self._launchers[flags] = made
        padded = (*args, *[None] * (self._count - len(args)))[: self._count]
        self._launchers[flags](*given[:5], *metadata_and_hooks, *padded, *scratch)


def load(compiled: Any) -> Any:
    """Load a CompiledKernel, and take over from Triton's launcher if it was loaded before. Returns its `_run`."""
    with launching.loading:
        try:
            compiled._init_handles()
        except BaseException:
            # Triton keeps the launcher of a kernel that failed to load, and would call it with no function.
            if compiled.module is None and isinstance(compiled._run, Launcher):
                compiled._run = None
            raise
        if launching.can_take_over(compiled, CudaLauncher):
            compiled._run = KernelLauncher(compiled.src, compiled.metadata, stock=compiled._run)
        if isinstance(compiled._run, BareLauncher):
            compiled._run.infos.setdefault(compiled.function, cubin.function_info(compiled.kernel, compiled.name))
        return compiled._run
