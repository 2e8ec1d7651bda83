"""The cold half of a `CompiledKernel`'s launcher: its parameter layout, its launch attributes and its scratch."""

import functools
import threading
import types
from collections.abc import Iterator
from typing import Any

import triton
from triton.backends.nvidia.driver import CudaLauncher
from triton.runtime import _allocation

from fastlaunch import counting, cubin
from fastlaunch._launch import Counters, Launcher, LaunchSpec, ParamLayout, Scratch
from fastlaunch.gpu import binary, device, tma
from fastlaunch.triton_backend import versions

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
_loading = threading.RLock()  # Triton's `_init_handles` shows a half-loaded kernel to other threads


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

    def __deepcopy__(self, memo: dict[int, Any]) -> "BareLauncher":
        return self


def _fits(packed: list[int], wanted: list[int]) -> bool:
    """A binary may take fewer, as one put in with `ir_override` does: the driver reads only those."""
    return len(packed) >= len(wanted) and all(have >= want for have, want in zip(packed, wanted, strict=False))


def _resolve_descriptors(declared: Any, metadata: Iterator[Any]) -> Any:
    if isinstance(declared, tuple):
        return tuple(_resolve_descriptors(part, metadata) for part in declared)
    if not declared.startswith("tensordesc"):
        return declared
    return tma.template(
        declared,
        next(metadata, None),
        has_tf32=versions.HAS_TF32_DESCRIPTORS,
        pass_padded_shape=versions.PASSES_PADDED_FP4_SHAPE,
        fix_small=versions.FIXES_SMALL_TENSORS and tma.needs_small_tensor_fix(),
    )


class _ProfileAllocator:
    @staticmethod
    def get() -> Any:
        return versions.allocate_profile_scratch


class KernelLauncher(BareLauncher, CudaLauncher):
    """Takes the place of Triton's `CudaLauncher`, and has all of its attributes."""

    def __new__(cls, src: Any, metadata: Any, stock: Any = None) -> Any:
        return CudaLauncher(src, metadata) if versions.has_hidden_arguments(metadata) else super().__new__(cls)

    def __init__(self, src: Any, metadata: Any, stock: Any = None) -> None:
        descriptors = iter(getattr(metadata, "tensordesc_meta", None) or ())
        signature = {name: _resolve_descriptors(declared, descriptors) for name, declared in src.signature.items()}
        kernel = getattr(src, "fn", None)
        # A signature may leave out constexprs that callers pass all the same.
        layout = ParamLayout(metadata.name, signature, hidden=2, most=len(getattr(kernel, "arg_names", ())))
        super().__init__(layout, metadata.launch_cooperative_grid, metadata.launch_pdl)
        self.__dict__.update({name: getattr(stock or metadata, name) for name in _SETTINGS}, **versions.LAUNCHER_FLAGS)
        self.counters = counting.counters_for(kernel if kernel is not None else metadata.name)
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
        return {
            "hidden": 2,
            "scratch": Scratch(self.global_scratch_size, self.global_scratch_align, _allocation._allocator),
            "profile_scratch": Scratch(self.profile_scratch_size, self.profile_scratch_align, _ProfileAllocator),
        }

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


def _can_take_over(stock: Any, metadata: Any) -> bool:
    """Not if somebody has replaced the launcher's `launch`."""
    if type(stock) is not CudaLauncher or versions.has_hidden_arguments(metadata):
        return False
    module = getattr(stock.launch, "__globals__", {}).get("__name__", "")
    return isinstance(stock.launch, types.BuiltinFunctionType) or module.startswith(("triton.", "fastlaunch."))


def load(compiled: Any) -> Any:
    """Load a CompiledKernel, and take over from Triton's launcher if it was loaded before. Returns its `_run`."""
    with _loading:
        try:
            compiled._init_handles()
        except BaseException:
            # Triton keeps the launcher of a kernel that failed to load, and would call it with no function.
            if compiled.module is None and isinstance(compiled._run, Launcher):
                compiled._run = None
            raise
        if _can_take_over(compiled._run, compiled.metadata):
            compiled._run = KernelLauncher(compiled.src, compiled.metadata, stock=compiled._run)
        if isinstance(compiled._run, BareLauncher):
            compiled._run.infos.setdefault(compiled.function, cubin.function_info(compiled.kernel, compiled.name))
        return compiled._run
