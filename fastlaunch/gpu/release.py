"""Giving things back to the driver when their owners are collected."""

import weakref
from collections.abc import Callable
from typing import Any

from fastlaunch.gpu.api import is_forked


def _release(function: Callable[..., object], args: tuple[Any, ...]) -> None:
    if not is_forked():
        function(*args)


def when_collected(owner: object, function: Callable[..., object], *args: Any) -> None:
    """Call `function(*args)` after `owner` has been freed, except in a forked child and at exit."""
    weakref.finalize(owner, _release, function, args).atexit = False
