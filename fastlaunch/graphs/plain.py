"""What `graph` gives where the core cannot run. Neither needs torch."""

import functools
import types
from collections.abc import Callable
from typing import Any, NoReturn

from fastlaunch import counting


class NotReplayable(RuntimeError):
    """A graph with `strict=True` would have had to call its function plainly. The call has done nothing."""


def refuse(name: str, reason: str) -> NoReturn:
    raise NotReplayable(f"{name} cannot be replayed: {reason}")


def stats_name_of(function: Any) -> str:
    named = getattr(function, "func", function)  # functools.partial
    return counting.name_of(named if hasattr(named, "__qualname__") else type(named))


class PlainGraph:
    recordings = 0

    def __init__(self, function: Callable[..., Any], strict: bool, reason: str, name: str | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.stats_name = name or stats_name_of(function)
        self._function, self._strict, self._reason = function, strict, reason
        counting.graph_names.add(self.stats_name)
        self._left = counting.counters_for(self).left

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._strict:
            refuse(self.stats_name, self._reason)
        self._left[self._reason] = self._left.get(self._reason, 0) + 1
        return self._function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = instance is not None and hasattr(type(self._function), "__get__")
        return types.MethodType(self, instance) if is_method else self

    def release(self) -> None:
        """There is nothing to drop."""
