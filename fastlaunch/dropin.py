"""Turning the drop-in on and off."""

import contextlib
import dataclasses
import importlib
import os
import threading
from collections.abc import Iterator

from fastlaunch import _launch, errors, python_private

_lock = threading.RLock()
_undo: contextlib.ExitStack | None = None
_why_not_installed = "install() has not been called"
_borrowers = 0  # blocks of `temporarily` in progress
_why_off_afterwards: str | None = None  # once they have ended; None to stay installed


@dataclasses.dataclass(frozen=True)
class Status:
    active: bool
    reason: str | None = None
    """Why not, if not active."""

    def __bool__(self) -> bool:
        return self.active

    def __str__(self) -> str:
        return "active" if self.active else f"not active: {self.reason}"


def _is_disabled() -> bool:
    return os.environ.get("FASTLAUNCH") == "0"


def _import_triton() -> None:
    """Before the lock is taken: under `fastlaunch run`, a thread that is importing Triton will want it too."""
    if not _is_disabled():
        importlib.import_module("triton")


def _apply() -> contextlib.ExitStack | str:
    """What undoes the patches, or why Triton was left as it is."""
    if _is_disabled():
        return "FASTLAUNCH=0 is set"
    import triton

    try:
        from fastlaunch.triton_backend import versions

        reason = python_private.why_unsupported() or versions.why_unsupported()
        if reason is None:
            if triton.knobs.runtime.interpret:
                return "Triton's interpreter is on"
            from fastlaunch.triton_backend import driver, patches

            with driver.swapping:
                return patches.apply()
    except Exception as failure:
        version = getattr(triton, "__version__", triton)  # a program may have a module of its own by that name
        reason = f"Triton {version} cannot be patched: {errors.summary(failure)}"
    errors.warn_once(reason)
    return reason


def _turn_on() -> None:
    global _undo, _why_not_installed
    if _undo is None:
        outcome = _apply()
        if isinstance(outcome, str):
            _why_not_installed = outcome
        else:
            _undo = outcome


def _turn_off(why: str) -> None:
    global _undo, _why_not_installed
    if _undo is not None:
        from fastlaunch.triton_backend import driver

        with driver.swapping:
            _undo.close()
        _undo, _why_not_installed = None, why


def install() -> None:
    """Launch every Triton kernel in this process through fastlaunch. Starts neither CUDA nor torch."""
    global _why_off_afterwards
    _import_triton()
    with _lock:
        _turn_on()
        _why_off_afterwards = None


def uninstall() -> None:
    """Give launching back to Triton, also for kernels that are already loaded."""
    global _why_off_afterwards
    with _lock:
        _why_off_afterwards = "uninstall() was called"
        if not _borrowers:
            _turn_off(_why_off_afterwards)


def is_installed() -> bool:
    return _undo is not None


@contextlib.contextmanager
def temporarily() -> Iterator[None]:
    """Be installed for the length of a block, whatever is called meanwhile. The block runs with no lock held."""
    global _borrowers, _why_off_afterwards
    _import_triton()
    with _lock:
        if not _borrowers:
            _why_off_afterwards = _why_not_installed if _undo is None else None
        _borrowers += 1
        _turn_on()
    try:
        yield
    finally:
        with _lock:
            _borrowers -= 1
            if not _borrowers and _why_off_afterwards is not None:
                _turn_off(_why_off_afterwards)


def _why_idle() -> str | None:
    from triton import knobs

    from fastlaunch.gpu import presence
    from fastlaunch.triton_backend import driver, versions

    if knobs.runtime.interpret:
        return "Triton's interpreter is on"
    if driver.config()._active is not None:
        foreign = _launch.why_foreign()
        return foreign and (driver.FastDriver.start_failure or foreign)
    # Triton has not picked a driver yet. What follows is all that can be told without starting CUDA.
    if presence.is_amd():
        return versions.why_unsupported_on_hip()
    no_device = "no working CUDA driver, or no visible device" if driver.FastDriver.found_no_device else None
    return presence.why_no_driver() or no_device


def status() -> Status:
    """Whether launches take the fast path, and if not, why. Does not start CUDA."""
    reason = _why_not_installed if _undo is None else _why_idle()
    return Status(reason is None, reason)
