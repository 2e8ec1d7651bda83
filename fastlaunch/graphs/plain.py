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


class LikeItsFunction:
    """A graph has its function's attributes, for the user and for tools such as `inspect` and torch.export."""

    __slots__ = ()
    __wrapped__: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """TorchScript and torch.fx take only a Python function. Dynamo's guards would fail if it were told so too."""
        if "torch._dynamo" in sys.modules:
            from fastlaunch.torch_private.internals import is_dynamo_at_work

            if is_dynamo_at_work():
                return type(self)
        return types.FunctionType if isinstance(vars(self).get("__wrapped__"), types.FunctionType) else type(self)

    def __getattr__(self, name: str) -> Any:
        if name in ("__wrapped__", "__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def _binds(self, instance: Any) -> bool:
        """Whether, as a member of its class, it is given the instance as its first argument."""
        function = self.__wrapped__
        while isinstance(function, LikeItsFunction):
            function = function.__wrapped__
        is_method = hasattr(type(function), "__get__") and not isinstance(function, staticmethod | types.MethodType)
        return instance is not None and is_method


class PlainGraph(LikeItsFunction, Graph):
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
        return types.MethodType(self, instance) if self._binds(instance) else self

    def release(self) -> None:
        """There is nothing to drop."""
