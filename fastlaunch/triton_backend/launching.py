"""What the launchers of both vendors take from a `CompiledKernel`."""

import copy
import threading
import types
from collections.abc import Iterator
from typing import Any

from triton.runtime import _allocation

from fastlaunch import counting
from fastlaunch._launch import Counters, Launcher, ParamLayout, Scratch
from fastlaunch.gpu import tma
from fastlaunch.triton_backend import versions

loading = threading.RLock()  # Triton's `_init_handles` shows a half-loaded kernel to other threads


def resolve_descriptors(declared: Any, metadata: Iterator[Any]) -> Any:
    if isinstance(declared, tuple):
        return tuple(resolve_descriptors(part, metadata) for part in declared)
    if not declared.startswith("tensordesc"):
        return declared
    mapped = next(metadata, None)
    return tma.template(
        declared,
        mapped,
        has_tf32=versions.HAS_TF32_DESCRIPTORS,
        pass_padded_shape=versions.PASSES_PADDED_FP4_SHAPE,
        fix_small=mapped is not None and versions.FIXES_SMALL_TENSORS and tma.needs_small_tensor_fix(),
    )


def describe(src: Any, metadata: Any) -> tuple[dict[Any, Any], ParamLayout, Counters]:
    """The signature with a layout for each descriptor, the layout of all parameters, and the kernel's counters."""
    descriptors = iter(getattr(metadata, "tensordesc_meta", None) or ())
    signature = {name: resolve_descriptors(declared, descriptors) for name, declared in src.signature.items()}
    kernel = getattr(src, "fn", None)
    # A signature may leave out constexprs that callers pass all the same.
    layout = ParamLayout(metadata.name, signature, hidden=2, most=len(getattr(kernel, "arg_names", ())))
    return signature, layout, counting.counters_for(kernel if kernel is not None else metadata.name)


class _ProfileAllocator:
    @staticmethod
    def get() -> Any:
        return versions.allocate_profile_scratch


def hidden_parameters(launcher: Any, has_global_scratch: bool = True) -> dict[str, Any]:
    """What `LaunchSpec` is told of the two scratch pointers, from the attributes of Triton's launcher."""
    profile = Scratch(launcher.profile_scratch_size, launcher.profile_scratch_align, _ProfileAllocator)
    hidden = {"hidden": 2, "profile_scratch": profile}
    if has_global_scratch:
        hidden["scratch"] = Scratch(launcher.global_scratch_size, launcher.global_scratch_align, _allocation._allocator)
    return hidden


def copy_launcher(launcher: Launcher) -> Launcher:
    """One whose attributes can be set without changing the original, as those of a copy of Triton's can."""
    twin = Launcher.__new__(type(launcher))
    twin.name, twin.counters = launcher.name, launcher.counters
    twin.stock_launcher = copy.copy(launcher.stock_launcher)
    vars(twin).update(vars(launcher))
    twin.reconsider(launcher.detour)
    return twin


def can_take_over(compiled: Any, stock_class: type) -> bool:
    """Not if somebody has replaced the launcher, or its `launch`."""
    stock = compiled._run
    is_stock = type(stock) is stock_class
    if not is_stock or versions.has_hidden_arguments(compiled.metadata):
        return False
    launch = stock.launch
    module = getattr(launch, "__globals__", {}).get("__name__", "")
    return isinstance(launch, types.BuiltinFunctionType) or module.startswith(("triton.", "fastlaunch."))
