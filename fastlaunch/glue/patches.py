"""Everything that install() changes in Triton, and its undoing."""

import contextlib
import dataclasses
from typing import Any

from triton.backends import backends
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime.autotuner import Autotuner

from fastlaunch import _entry, _tuned
from fastlaunch.glue import core, driver
from fastlaunch.glue.driver import FastDriver

_SLOTS = ("_default", "_active")


def _trampoline(*args: Any, _fastlaunch_twin: Any, **kwargs: Any) -> Any:
    # A call with `*` is never inlined, so it reaches the twin's slot. Dynamo reads the twin's bytecode, Triton's.
    return _fastlaunch_twin(*args, **kwargs)


def _redirect(undo: contextlib.ExitStack, entry: str) -> None:
    function, body = core.FUNCTIONS[entry], core.BODIES[entry]
    _entry.redirect(function, entry)
    undo.callback(_entry.restore, function)
    if core.INLINES_CALLS and entry not in ("launch", "constexpr_call"):  # those two are called from C
        twin = core.copy_of(body)
        _entry.redirect(twin, entry)
        for name, value in (("__code__", _trampoline.__code__), ("__kwdefaults__", {"_fastlaunch_twin": twin})):
            undo.callback(setattr, function, name, getattr(function, name))
            setattr(function, name, value)


def _register_driver(undo: contextlib.ExitStack) -> None:
    """Triton then picks and starts our driver whenever it would have picked its own."""
    for name, backend in backends.items():
        if backend.driver is CudaDriver:
            backends[name] = dataclasses.replace(backend, driver=FastDriver)
            undo.callback(backends.__setitem__, name, backend)


def _swap_driver(undo: contextlib.ExitStack) -> None:
    config = driver.config()
    displaced = {slot: getattr(config, slot) for slot in _SLOTS}
    if any(type(found) is CudaDriver for found in displaced.values()):
        ours = FastDriver()
        for slot, found in displaced.items():
            if type(found) is CudaDriver:
                setattr(config, slot, ours)

    @undo.callback
    def put_back() -> None:
        for slot, found in displaced.items():
            if type(getattr(config, slot)) is FastDriver:
                setattr(config, slot, found if type(found) is CudaDriver else None)


def apply() -> contextlib.ExitStack:
    """Closing the result undoes it all."""
    with contextlib.ExitStack() as undo:
        _register_driver(undo)
        _swap_driver(undo)
        Autotuner.nargs = _tuned.Nargs()
        undo.callback(delattr, Autotuner, "nargs")
        for entry in core.FUNCTIONS:
            _redirect(undo, entry)
        return undo.pop_all()
