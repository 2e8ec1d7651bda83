"""Per-kernel counts of what took the fast path and what did not."""

import dataclasses
from typing import Any, overload

from fastlaunch._launch import Counters

# By name, so that the counts outlive a kernel without keeping it alive.
_counters: dict[str, Counters] = {}
graph_names: set[str] = set()
is_timing = False
"""For the report. Graphs then make more plain calls at first, since the very first is slow."""


@dataclasses.dataclass(frozen=True)
class KernelStats:
    fast: int = 0
    """Launches made wholly on the fast path."""
    misses: int = 0
    """Calls that had to find or compile their kernel first."""
    left: dict[str, int] = dataclasses.field(default_factory=dict)
    """Calls that fastlaunch left alone, by reason."""
    recompiled: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """For each parameter that made the kernel compile again, the states it was seen in."""
    kernels: int = 0
    """Of a graph: the launches and torch operators in all of its replays."""

    @property
    def launches(self) -> int:
        return self.fast + self.misses + sum(self.left.values())


def name_of(kernel: Any) -> str:
    """`module.qualname` of the function inside any wrappers."""
    if isinstance(kernel, str):
        return kernel
    if isinstance(getattr(kernel, "stats_name", None), str):
        return str(kernel.stats_name)
    while not hasattr(kernel, "__qualname__") and hasattr(kernel, "fn"):
        kernel = kernel.fn
    if not hasattr(kernel, "__qualname__"):
        raise TypeError(f"expected a kernel or its name, got {type(kernel).__name__}")
    return f"{kernel.__module__}.{kernel.__qualname__}"


def counters_for(kernel: Any) -> Counters:
    return _counters.setdefault(name_of(kernel), Counters())


def forget(kernel: Any) -> None:
    """For a kernel of fastlaunch's own."""
    _counters.pop(name_of(kernel), None)


def _read(counters: Counters) -> KernelStats:
    causes = {name: list(states) for name, states in list(counters.causes.items())}
    return KernelStats(counters.fast, counters.misses, dict(counters.left), causes, counters.kernels)


@overload
def stats(kernel: None = None) -> dict[str, KernelStats]: ...
@overload
def stats(kernel: object) -> KernelStats: ...
def stats(kernel: Any = None) -> Any:
    """The counts for one kernel, or for every kernel that has been launched, by `module.name`."""
    if kernel is not None:
        return _read(_counters.get(name_of(kernel), Counters()))
    return {name: found for name, counters in list(_counters.items()) if (found := _read(counters)).launches}


def reset_stats() -> None:
    """Set every count to zero."""
    for counters in list(_counters.values()):
        counters.fast = counters.misses = counters.kernels = 0
        counters.left.clear()
        counters.causes.clear()
