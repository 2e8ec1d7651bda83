"""The drop-in on AMD. Triton's `HIPDriver` stays the active driver, and the core adopts it at its first launch."""

import functools
import sys
from typing import Any

from triton import knobs
from triton.backends import backends

from fastlaunch import _launch, errors
from fastlaunch.triton_backend import driver, versions

_DRIVER, _COMPILER = "triton.backends.amd.driver", "triton.backends.amd.compiler"


def driver_class() -> type | None:
    """None if Triton was built without the back end."""
    return getattr(sys.modules.get(_DRIVER), "HIPDriver", None)


def _if_stock(backend: type, name: str) -> Any:
    """The class's static method, unless somebody has replaced it."""
    method = vars(backend).get(name)
    code = getattr(getattr(method, "__func__", None), "__code__", None)
    return method if code and (code.co_filename, code.co_name) == (sys.modules[_COMPILER].__file__, name) else None


@functools.cache
def _connect() -> None:
    from fastlaunch.gpu import hip

    hip.connect(sys.modules[_DRIVER]._get_path_to_hip_runtime_dylib())
    config = driver.config()
    _launch.follow_framework(
        lambda: config.active.get_current_device(), lambda device: config.active.get_current_stream(device), None, 0
    )


def start() -> str | None:
    """Returns why launches must be left to Triton, if they must."""
    reason, backend = versions.why_unsupported_on_hip(), sys.modules[_COMPILER].HIPBackend
    if reason is None and all(each.compiler is not backend for each in backends.values()):
        reason = "Triton's compiler for AMD has been replaced"
    if reason is None:
        try:
            rules = (_if_stock(backend, name) for name in ("get_tensor_specialization", "is_within_2gb"))
            _launch.configure_ranges(knobs, backend, *rules)
            _connect()
            return None
        except Exception as failure:
            reason = f"the HIP runtime cannot be used: {errors.summary(failure)}"
    errors.warn_once(reason)
    return reason
