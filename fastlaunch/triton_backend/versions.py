"""Every difference between the supported versions of Triton. No other module looks at the version."""

from collections.abc import Mapping
from typing import Any

import triton
from triton import knobs
from triton.runtime import _allocation

from fastlaunch.triton_backend import fingerprint

# For each minor version, the `fingerprint` of each of its releases that differs.
TESTED = {
    (3, 6): ["0ab7c486 b85f9977 600444d3 72a49aaf ad594017 d5613501 65a9a995 e413abcb 65f12511"],
    (3, 7): ["0ab7c486 b85f9977 600444d3 c1d7b124 6f193098 d5613501 65a9a995 194502fa a208de0e"],
    (3, 8): ["0ab7c486 b85f9977 600444d3 f51f28fb 41f27447 d5613501 a164bd8f c116c330 a208de0e"],
    (3, 9): ["283f055c b85f9977 600444d3 f08df673 5b7f3985 d5613501 a164bd8f c87db2a6 a208de0e"],
}
TESTED_ON_HIP: dict[tuple[int, ...], list[str]] = {
    (3, 6): ["ae691b9a 30038c31 875eefaa 00000000"],
    (3, 7): ["ae691b9a 37035204 f911923b 00000000"],
    (3, 8): ["2c4e6b54 728e1621 deb26150 10bcce35"],
    (3, 9): ["2c4e6b54 728e1621 d5af9a5d 10bcce35"],
}
INSTALLED = tuple(int(part) for part in triton.__version__.split(".")[:2])

# Descriptors
HAS_TF32_DESCRIPTORS = INSTALLED >= (3, 7)
FIXES_SMALL_TENSORS = INSTALLED >= (3, 7)
PASSES_PADDED_FP4_SHAPE = INSTALLED < (3, 7)

# The key of a launch
CALLS_STAGES_HOOK_PER_LAUNCH = INSTALLED >= (3, 7)
HAS_CASTS_KNOB = INSTALLED >= (3, 9)

# Launchers and modules
HAS_GENERIC_LAUNCH = INSTALLED >= (3, 7)
HAS_OVERSIZED_SHARED = INSTALLED >= (3, 8)
HAS_GLOBAL_SCRATCH_ON_HIP = INSTALLED >= (3, 8)
LAUNCHER_FLAGS = {"gsan_enabled": False} if INSTALLED >= (3, 8) else {}
LAUNCHER_SIGNATURE_ATTRIBUTES = ("arg_annotations", "kernel_signature") if HAS_GENERIC_LAUNCH else ()

# Exception types
UNKNOWN_SCALAR_ERROR = RuntimeError if INSTALLED >= (3, 7) else KeyError
MISSING_GRID_ERROR = TypeError if INSTALLED >= (3, 9) else AssertionError


def why_unsupported() -> str | None:
    if INSTALLED not in TESTED:
        first, last = ("{}.{}".format(*version) for version in (min(TESTED), max(TESTED)))
        return f"Triton {triton.__version__} is untested: this fastlaunch knows {first} to {last}"
    return _why_different(TESTED[INSTALLED], fingerprint.REPLACED)


def why_unsupported_on_hip() -> str | None:
    return why_unsupported() or _why_different(TESTED_ON_HIP[INSTALLED], fingerprint.REPLACED_ON_HIP)


def _why_different(known: list[str], replaced: fingerprint.Files) -> str | None:
    if files := fingerprint.differences(known, replaced):
        return f"this Triton {triton.__version__} launches differently from the release, in {', '.join(files)}"
    return None


def with_knobs(kernel: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of a `run` call as the binder and the pre-run hooks see them."""
    seen = {name: value for name, value in keywords.items() if name not in ("grid", "warmup")}
    seen["debug"] = seen.get("debug", kernel.debug) or knobs.runtime.debug
    seen["instrumentation_mode"] = knobs.compilation.instrumentation_mode
    if HAS_CASTS_KNOB:
        seen["fpsan_homomorphic_casts"] = knobs.compilation.fpsan_homomorphic_casts
    return seen


def has_hidden_arguments(metadata: Any) -> bool:
    """Whether the launch needs Triton's own launcher class, which manages the state of its race detector."""
    return INSTALLED >= (3, 8) and "gsan" in getattr(metadata, "instrumentation_mode", "")


def allocate_profile_scratch(size: int, alignment: int, stream: int) -> Any:
    if INSTALLED >= (3, 8) and not _allocation.has_profile_allocator():
        return triton.runtime.driver.active.allocate_default_profile_scratch(size, alignment, stream)
    return _allocation._profile_allocator.get()(size, alignment, stream)


def split_launch_arguments(given: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...], Any]:
    """What follows the two flags in a call of `CudaLauncher.launch`.

    Returns the packed metadata with the launch metadata and the hooks, the two scratches, and the kernel's arguments.
    """
    if HAS_GENERIC_LAUNCH:
        return given[:4], given[4:6], given[8]
    return given[2:6], given[:2], given[6:]


def im2col_arguments(block: Any, rest: tuple[Any, ...]) -> tuple[Any, Any]:
    """The box and the element strides, from the arguments of `fill_tma_descriptor_im2col` after the corners."""
    if INSTALLED >= (3, 8):
        return block, rest[0]
    channels, pixels, element_strides = rest
    return [pixels, channels], element_strides
