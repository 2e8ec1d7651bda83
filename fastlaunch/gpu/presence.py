"""Whether there is a GPU, told without initialising CUDA in this process.

Initialising fixes which devices are visible, and leaves forked children without any.
"""

import ctypes
import functools
import os
import subprocess
import sys

_LIBRARY = "libcuda.so.1"
_PROBE = f"import ctypes, sys; sys.exit(ctypes.CDLL({_LIBRARY!r}).cuInit(0))"


def why_no_driver() -> str | None:
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        return f"there is no NVIDIA driver ({_LIBRARY})"
    return None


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
    is_initialised = ctypes.CDLL(_LIBRARY).cuDeviceGetCount(ctypes.byref(count)) == 0
    return count.value > 0 if is_initialised else child_finds_gpu()
