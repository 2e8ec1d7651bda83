"""`graph`: replay all of a function's launches, with new tensors, in one call."""

import functools
import types
from collections.abc import Callable
from typing import Any, NoReturn, overload

from fastlaunch import counting, python_private
from fastlaunch._launch import Replayer
from fastlaunch.gpu import api
from fastlaunch.triton_backend.configure import configure_core


class NotReplayable(RuntimeError):
    """A graph with `strict=True` would have had to call its function plainly. Nothing has been launched."""


class Graph(Replayer):
    """Made by `graph`. Call it as you would the function."""

    def __init__(self, function: Callable[..., Any], strict: bool, max_recordings: int) -> None:
        import torch

        if not callable(function):
            raise TypeError(f"expected a function, got {type(function).__name__}")
        if not isinstance(max_recordings, int) or max_recordings < 1:
            raise ValueError(f"max_recordings must be a positive int, not {max_recordings!r}")
        functools.update_wrapper(self, function, updated=())
        named = getattr(function, "func", function)  # functools.partial
        self.stats_name = counting.name_of(named if hasattr(named, "__qualname__") else type(named))
        self._settings = function, strict, max_recordings
        values = (int, float, bool, str, bytes, complex, range, torch.dtype, torch.device, torch.memory_format)
        modes = torch.is_grad_enabled, torch._C._is_any_autocast_enabled
        super().__init__(function, counting.counters_for(self), strict, max_recordings, *modes, values)
        self.blocked = python_private.why_unsupported() is not None
        if not self.blocked:
            configure_core()

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, self._settings

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: Any, owner: type | None = None) -> "Graph":
        """As a method, each instance gets a graph of its own, for which `self` is an outside value."""
        if instance is None:
            return self
        function, strict, max_recordings = self._settings
        bound = Graph(types.MethodType(function, instance), strict, max_recordings)
        return vars(instance).setdefault(self._attribute, bound)

    def _start(self) -> str | None:
        if self.blocked:
            return python_private.why_unsupported()
        try:
            api.start()
        except RuntimeError as failure:
            return str(failure)
        return None

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: tuple[Any, ...]) -> Any:
        from fastlaunch.graphs.recorder import record

        return record(self._settings[0], args, kwargs, tensors)

    def _refuse(self, reason: str) -> NoReturn:
        raise NotReplayable(f"{self.stats_name} cannot be replayed: {reason}")


@overload
def graph(function: Callable[..., Any], /, *, strict: bool = False, max_recordings: int = 64) -> Graph: ...
@overload
def graph(*, strict: bool = False, max_recordings: int = 64) -> Callable[[Callable[..., Any]], Graph]: ...
def graph(function: Any = None, /, *, strict: bool = False, max_recordings: int = 64) -> Any:
    """Make each call of `function` one launch of a CUDA graph.

    Python values that the function reads from outside its arguments are fixed when it is recorded. A call that
    cannot be replayed safely runs the function as it is, with the reason in `stats()`; `strict` raises instead.
    """
    if function is None:
        return functools.partial(graph, strict=strict, max_recordings=max_recordings)
    return Graph(function, strict, max_recordings)
