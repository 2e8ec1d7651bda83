"""Keeps captures apart from each other, and from torch's waits for the whole device.

While any stream captures, CUDA refuses such a wait from every thread, and breaks the capture off.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fastlaunch.torch_private import internals


class _Gate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.capturing: int | None = None  # the thread
        self.waits = 0


_gate = _Gate()
os.register_at_fork(after_in_child=_gate.__init__)  # type: ignore[misc]


def _between_captures(wait: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(wait)
    def gated(*args: Any) -> Any:
        with _gate.changed:
            _gate.changed.wait_for(lambda: _gate.capturing in (None, threading.get_ident()))
            _gate.waits += 1
        try:
            return wait(*args)
        finally:
            with _gate.changed:
                _gate.waits -= 1
                _gate.changed.notify_all()

    return gated


@functools.cache
def put_up() -> None:
    """Well before the first capture: a wait that has already begun is not counted."""
    internals.wrap_device_waits(_between_captures)


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    with _gate.changed:
        _gate.changed.wait_for(lambda: _gate.capturing is None)
        _gate.capturing = threading.get_ident()
    try:
        with _gate.changed:
            _gate.changed.wait_for(lambda: _gate.waits == 0)
        yield
    finally:
        with _gate.changed:
            _gate.capturing = None
            _gate.changed.notify_all()
