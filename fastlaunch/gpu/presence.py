"""Whether there is a GPU, told without initialising CUDA in this process.

Initialising fixes which devices are visible, and leaves forked children without any.
"""

import ctypes
import functools
import os
import subprocess
import sys

from fastlaunch import _launch, torch_private

LIBRARY = "libcuda.so.1"
_PROBE = f"import ctypes, sys; sys.exit(ctypes.CDLL({LIBRARY!r}).cuInit(0))"


def why_no_driver() -> str | None:
    try:
        ctypes.CDLL(LIBRARY)
    except OSError:
        return f"there is no NVIDIA driver ({LIBRARY})"
    return None


def is_amd() -> bool:
    """Whether this process launches on an AMD GPU, or is going to. Starts nothing, and imports nothing."""
    if vendor := _launch.connected_vendor():
        return vendor == _launch.Vendor.AMD
    active = getattr(getattr(sys.modules.get("triton.runtime.jit"), "driver", None), "_active", None)
    if active is not None:
        return isinstance(active, getattr(sys.modules.get("triton.backends.amd.driver"), "HIPDriver", ()))
    # Until a ROCm build of torch is imported, the program may mean to use an NVIDIA GPU without it.
    return torch_private.is_built_for_amd() and (torch_private.imported() is not None or why_no_driver() is not None)


def require_nvidia(what: str) -> None:
    """Call this before importing anything that imports cuda-python."""
    if is_amd():
        raise RuntimeError(f"{what} needs an NVIDIA GPU: on AMD, fastlaunch speeds up kernel[grid](...) with install()")


@functools.cache
def _ask_child(visible_devices: str | None) -> bool:
    return subprocess.run([sys.executable, "-S", "-c", _PROBE], capture_output=True, check=False).returncode == 0


def child_finds_gpu() -> bool:
    """Whether CUDA starts in a new process. Loads no driver into this one."""
    return _ask_child(os.environ.get("CUDA_VISIBLE_DEVICES"))


def has_device() -> bool:
    if why_no_driver() is not None:
        return False
    count = ctypes.c_int()
    is_initialised = ctypes.CDLL(LIBRARY).cuDeviceGetCount(ctypes.byref(count)) == 0
    return count.value > 0 if is_initialised else child_finds_gpu()
