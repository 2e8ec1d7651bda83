"""Keeps recordings from changing when the user's objects are freed, and notices where they have."""

import contextlib
import gc
import os
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from fastlaunch._launch import EventSource
from fastlaunch.graphs.reasons import Refusal, package_of

_thresholds: list[int] = []  # that the pauses in progress will put back
_before_collection: set[weakref.WeakMethod[Callable[[], None]]] = set()
_FULL_COLLECTION = 2


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A collection would run finalizers that have nothing to do with the call."""
    _thresholds.append(first := gc.get_threshold()[0])
    gc.set_threshold(0)
    try:
        yield
    finally:
        _resume_collector(first)
        _thresholds.remove(first)


def _resume_collector(threshold: int) -> None:
    if threshold and not gc.get_threshold()[0]:
        gc.set_threshold(threshold)


# The thread that paused it may not exist in the child.
os.register_at_fork(after_in_child=lambda: _resume_collector(max(_thresholds, default=0)))


class _Finalizers(EventSource):
    refusal: Refusal | None = None

    def entered(self, frame: types.FrameType) -> Any:
        code = frame.f_code
        if package_of(code.co_filename) in ("fastlaunch", "torch"):
            return None
        place = code.co_filename, code.co_firstlineno
        self.refusal = Refusal(f"it drops an object that has a finalizer, {code.co_name}", place, may_pass=True)
        return False


def check_finalizers(let_go: Callable[[], None]) -> Refusal | None:
    """`let_go` frees what the call dropped. In a plain call, any finalizer of that would have run in the middle."""
    finalizers = _Finalizers()
    finalizers.run(let_go, (), {})
    return finalizers.refusal


def is_global(value: Any) -> bool:
    """Whether a class or a function can be found by its name."""
    found = sys.modules.get(value.__module__)
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is value


def leads_to(values: Iterable[Any], ids: Collection[int]) -> bool:
    """Whether they keep any of those objects alive, other than through a Python module or what it defines."""
    queue, seen = list(values), set()
    while queue:
        value = queue.pop()
        if id(value) in ids:
            return True
        cls = type(value)
        if id(value) in seen or issubclass(cls, types.ModuleType) or (issubclass(cls, type) and is_global(value)):
            continue
        seen.add(id(value))
        if cls is types.FunctionType:
            seen |= {id(value.__globals__), id(value.__builtins__)}
        queue += gc.get_referents(value)
    return False


def before_full_collection(method: Callable[[], None]) -> None:
    """Have it called once before the next one, unless its object is gone by then."""
    _before_collection.add(weakref.WeakMethod(method))
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)


def _on_collection(phase: str, details: dict[str, int]) -> None:
    while _before_collection and phase == "start" and details["generation"] == _FULL_COLLECTION:
        if (method := _before_collection.pop()()) is not None:
            method()
