"""Giving things back to the driver, at moments when that is safe.

Unloading a module or freeing memory invalidates a stream capture, on any thread, and the driver cannot be asked whether
there is one. A finalizer can run anywhere, so it only queues its work. The queue is emptied by `flush`, which is called
whenever something is acquired or closed. So what waits is never more than was in use at once.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from fastlaunch import _launch
from fastlaunch.gpu.api import call, cuda, is_forked

_waiting: collections.deque[tuple[Callable[..., object], tuple[Any, ...]]] = collections.deque()


def later(function: Callable[..., object], *args: Any) -> None:
    """Call `function(*args)` at the next safe moment. May be called from a finalizer: it takes no lock."""
    _waiting.append((function, args))


def when_collected(owner: object, function: Callable[..., object], *args: Any) -> None:
    """Call `function(*args)` at a safe moment after `owner` has been freed, except in a forked child and at exit.

    The arguments are kept until then, so an object whose destructor calls the driver can be one of them.
    """
    weakref.finalize(owner, later, function, *args).atexit = False
    flush()


def _release_all() -> None:
    with contextlib.suppress(IndexError):  # the queue is empty; other threads may be emptying it too
        while True:
            function, args = _waiting.popleft()
            with contextlib.suppress(RuntimeError):  # the caller did not ask for this, and could do nothing about it
                function(*args)
            del function, args  # which may be all that keeps another owner alive


def flush() -> None:
    """Release what is waiting, unless this thread is known to be capturing. Never call this from a finalizer."""
    if not _waiting or is_forked() or not int(call("cuCtxGetCurrent")) or _launch.may_be_capturing():
        return
    # For the captures that cannot be seen from here: in relaxed mode, this thread's calls do not invalidate them.
    mode = call("cuThreadExchangeStreamCaptureMode", cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        _release_all()
    finally:
        call("cuThreadExchangeStreamCaptureMode", mode)
