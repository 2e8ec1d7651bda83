"""The cold half of a `CompiledKernel`'s launcher: its parameter layout, its launch attributes and its scratch."""

import threading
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
_loading = threading.RLock()  # Triton's `_init_handles` shows a half-loaded kernel to other threads


class BareLauncher(Launcher):
    """Launches any function whose parameters fit the layout."""

    def __init__(self, layout: ParamLayout, cooperative: bool, programmatic: bool, **scratch: Any) -> None:
        self.name, self.counters, self.layout = layout.name, Counters(), layout
        self.launch_cooperative_grid, self.launch_pdl = cooperative, programmatic
        self._scratch, self._device = scratch, device.current()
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
        return LaunchSpec(self.layout, function, self._device, block, shared, attributes, ctas=ctas, **self._scratch)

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


class KernelLauncher(BareLauncher):
    """Takes the place of Triton's `CudaLauncher`."""

    def __new__(cls, src: Any, metadata: Any, stock: Any = None) -> Any:
        return CudaLauncher(src, metadata) if versions.has_hidden_arguments(metadata) else super().__new__(cls)

    def __init__(self, src: Any, metadata: Any, stock: Any = None) -> None:
        descriptors = iter(getattr(metadata, "tensordesc_meta", None) or ())
        signature = {name: _resolve_descriptors(declared, descriptors) for name, declared in src.signature.items()}
        kernel = getattr(src, "fn", None)
        # A signature may leave out constexprs that callers pass all the same.
        layout = ParamLayout(metadata.name, signature, hidden=2, most=len(getattr(kernel, "arg_names", ())))
        super().__init__(
            layout,
            metadata.launch_cooperative_grid,
            metadata.launch_pdl,
            hidden=2,
            scratch=Scratch(metadata.global_scratch_size, metadata.global_scratch_align, _allocation._allocator),
            profile_scratch=Scratch(metadata.profile_scratch_size, metadata.profile_scratch_align, _ProfileAllocator),
        )
        self.counters = counting.counters_for(kernel if kernel is not None else metadata.name)
        self._source, self.stock_launcher = (src, metadata), stock
        for name in ("num_ctas", "global_scratch_size", "global_scratch_align"):
            setattr(self, name, getattr(metadata, name))
        self.profile_scratch_size = metadata.profile_scratch_size
        self.profile_scratch_align = metadata.profile_scratch_align

    def stock(self) -> Any:
        _ = triton.runtime.driver.active  # Triton's launcher needs Triton's driver to have started
        self.stock_launcher = CudaLauncher(*self._source)
        return self.stock_launcher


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
        if type(compiled._run) is CudaLauncher and not versions.has_hidden_arguments(compiled.metadata):
            compiled._run = KernelLauncher(compiled.src, compiled.metadata, stock=compiled._run)
        if isinstance(compiled._run, BareLauncher):
            compiled._run.infos.setdefault(compiled.function, cubin.function_info(compiled.kernel, compiled.name))
        return compiled._run
