"""The functions that Triton's own launcher class calls on a driver's utils.

fastlaunch does not launch through them. They serve kernels that need that class, and other people's launchers.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from triton.backends.nvidia import driver as nvidia

from fastlaunch._launch import DescriptorLayout, ParamLayout
from fastlaunch.gpu import api, tma
from fastlaunch.triton_backend import versions
from fastlaunch.triton_backend.launcher import BareLauncher

ARG_CONSTEXPR, ARG_KERNEL, ARG_TUPLE = range(3)


@dataclasses.dataclass
class KernelArg:
    nested_tuple: Sequence["KernelArg"] | None
    type: int = ARG_CONSTEXPR


def stock_utils() -> Any:
    """Triton's own utils if their C module has been built, else None.

    That module accepts only its own annotation and tensor-map types, and kernels that were loaded through it
    stay loaded. So from then on, it supplies these functions.
    """
    utils = getattr(nvidia.CudaUtils, "instance", None)
    return utils if hasattr(utils, "load_binary") else None


def provide_annotations() -> None:
    """Fill the globals of Triton's driver module that its C module would have filled."""
    if versions.HAS_GENERIC_LAUNCH and stock_utils() is None:
        nvidia.PyKernelArg = KernelArg
        nvidia.ARG_CONSTEXPR, nvidia.ARG_KERNEL, nvidia.ARG_TUPLE = ARG_CONSTEXPR, ARG_KERNEL, ARG_TUPLE


def build_signature_metadata(types: Sequence[str]) -> bytes:
    ParamLayout("kernel", dict(enumerate(types)))  # refuses an unknown type
    return " ".join(types).encode()


def _flatten(annotations: Sequence[KernelArg], args: Sequence[Any]) -> Iterator[Any]:
    for annotation, value in zip(annotations, args, strict=False):  # too few are noticed when they are packed
        if annotation.type == ARG_TUPLE:
            yield from _flatten(annotation.nested_tuple or (), value)
        elif annotation.type == ARG_KERNEL:
            yield value


@functools.lru_cache(maxsize=256)
def _launcher(signature: bytes, function: int, cooperative: bool, programmatic: bool) -> BareLauncher:
    layout = ParamLayout("kernel", dict(enumerate([*signature.decode().split(), "*i8", "*i8"])))
    return BareLauncher(layout, cooperative, programmatic)


def forget_functions() -> None:
    """A function that is loaded may get the address of one that has been unloaded."""
    _launcher.cache_clear()


def launch(
    x: int,
    y: int,
    z: int,
    stream: int,
    function: int,
    cooperative: bool,
    programmatic: bool,
    packed_metadata: tuple[int, int, int],
    launch_metadata: Any,
    enter_hook: Any,
    exit_hook: Any,
    scratch: Any,
    profile_scratch: Any,
    annotations: Sequence[KernelArg],
    signature: bytes,
    args: Sequence[Any],
) -> None:
    launcher = _launcher(signature, function, cooperative, programmatic)
    values = (*_flatten(annotations, args), scratch, profile_scratch)
    launcher(x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *values)


def _encode(
    address: int,
    swizzle: int,
    size: int,
    element: int,
    box: Sequence[int],
    shape: Sequence[int],
    strides: Sequence[int],
    padding: int,
    **im2col: Any,
) -> bytes:
    api.start()
    template = DescriptorLayout(
        len(shape),
        box=box,
        element_type=element,
        element_size=size,
        swizzle=swizzle,
        im2col=bool(im2col),
        fix_small=versions.FIXES_SMALL_TENSORS and tma.needs_small_tensor_fix(),
    )
    fields = {"base": address, "shape": shape, "strides": strides, "padding": "nan" if padding == 1 else "zero"}
    return template.encode(SimpleNamespace(**fields, **im2col))


def fill_tma_descriptor_tiled(*args: Any) -> bytes:
    """`(address, swizzle, element size, element type, box, shape, strides, padding)`"""
    return _encode(*args)


def fill_tma_descriptor_im2col(*args: Any) -> bytes:
    """The arguments of the tiled form, then the lower corner, the upper corner and the element strides."""
    box, steps = versions.im2col_arguments(args[4], args[10:])
    corners = {"pixel_box_lower_corner": args[8], "pixel_box_upper_corner": args[9]}
    return _encode(*args[:4], *(box, *args[5:8]), **corners, element_strides=steps)


FUNCTIONS = {
    "launch": launch,
    "build_signature_metadata": build_signature_metadata,
    "fill_tma_descriptor": fill_tma_descriptor_tiled,
    "fill_tma_descriptor_tiled": fill_tma_descriptor_tiled,
    "fill_tma_descriptor_im2col": fill_tma_descriptor_im2col,
}
