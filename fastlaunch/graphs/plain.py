"""The public classes of graphs, and what `graph` gives where the core cannot run. None of it needs torch."""

import abc
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from fastlaunch import counting


class NotReplayable(RuntimeError):
    """A graph with `strict=True` would have had to call its function plainly. The call has done nothing."""


class Graph(abc.ABC):
    """Made by `graph`. Call it as you would the function."""

    @abc.abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    @property
    @abc.abstractmethod
    def recordings(self) -> int:
        """How many are kept."""

    @abc.abstractmethod
    def release(self) -> None:
        """Drop every recording, and give its memory back."""


def refuse(name: str, reason: str) -> NoReturn:
    raise NotReplayable(f"{name} cannot be replayed: {reason}")


def stats_name_of(function: Any) -> str:
    named = getattr(function, "func", function)  # functools.partial
    return counting.name_of(named if hasattr(named, "__qualname__") else type(named))


def global_name_of(graph: Any) -> str | None:
    """A decorated function has given its name to its graph, and so can be pickled only by that name."""
    name, found = getattr(graph, "__qualname__", ""), sys.modules.get(graph.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is graph else None


class PlainGraph(Graph):
    recordings = 0

    def __init__(self, function: Callable[..., Any], strict: bool, reason: str, name: str | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.stats_name = name or stats_name_of(function)
        self._function, self._strict, self._reason = function, strict, reason
        counting.graph_names.add(self.stats_name)
        self._counters = counting.counters_for(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._strict:
            refuse(self.stats_name, self._reason)
        self._counters.leave(self._reason)
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return global_name_of(self) or (PlainGraph, (self._function, self._strict, self._reason))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = instance is not None and hasattr(type(self._function), "__get__")
        return types.MethodType(self, instance) if is_method else self

    def release(self) -> None:
        """There is nothing to drop."""
