"""The fastest way to launch a Triton kernel from Python."""

import importlib
from typing import TYPE_CHECKING, Any

from fastlaunch.counting import KernelStats, reset_stats, stats
from fastlaunch.dropin import Status, install, status, uninstall

if TYPE_CHECKING:
    from fastlaunch.arrays import pointer
    from fastlaunch.graphs import Graph, NotReplayable, graph
    from fastlaunch.prepared import Kernel, Module, Variable, load, load_module, prepare

__all__ = [
    "Graph",
    "Kernel",
    "KernelStats",
    "Module",
    "NotReplayable",
    "Status",
    "Variable",
    "graph",
    "install",
    "load",
    "load_module",
    "pointer",
    "prepare",
    "reset_stats",
    "stats",
    "status",
    "uninstall",
]

# These import Triton and cuda-python, so they wait until they are asked for.
_LATE = {
    "pointer": "arrays",
    **dict.fromkeys(("Kernel", "Module", "Variable", "load", "load_module", "prepare"), "prepared"),
    **dict.fromkeys(("Graph", "NotReplayable", "graph"), "graphs"),
}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module 'fastlaunch' has no attribute {name!r}")
    module = _LATE[name]
    if module == "prepared" and importlib.import_module("fastlaunch.gpu.presence").is_amd():
        module = "nvidia_only"
    globals()[name] = getattr(importlib.import_module(f"fastlaunch.{module}"), name)
    return globals()[name]
