"""`graph(module)`: a module that stands in for another.

It is of a subclass of the other's class, and has the very same attribute dict. So it shares every parameter, hook and
flag, and differs only in what `forward` gives.
"""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fastlaunch.graphs.plain import PlainGraph

_graphs: dict[int, Any] = {}  # by the stand-in's id


def _graph_of(module: Any, function: Callable[..., Any]) -> Any:
    """A new one whenever `forward` has been replaced."""
    found = _graphs.get(id(module))
    if found is None:
        weakref.finalize(module, _graphs.pop, id(module), None).atexit = False
    if found is None or found.__wrapped__ is not function:
        _, strict, max_recordings, why_plain = module._graph_settings
        if why_plain is None:
            from fastlaunch.graphs.parts import ModuleGraph

            found = ModuleGraph(module, function, module.stats_name, strict, max_recordings)
        else:
            found = PlainGraph(function, strict, why_plain, module.stats_name)
        _graphs[id(module)] = found
    return found


class _Forward:
    """Has a `__set__`, so that a `forward` in the attribute dict does not hide it."""

    def __init__(self, base: type) -> None:
        self._base: Any = base

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self._base.forward
        own = module.__dict__.get("forward")
        if torch.compiler.is_compiling():
            return own or types.MethodType(self._base.forward, module)
        if own is not None:
            return _graph_of(module, own)
        # The graph is given the module with each call, and so does not keep it alive.
        return types.MethodType(_graph_of(module, self._base.forward), module)

    def __set__(self, module: Any, value: Any) -> None:
        vars(module)["forward"] = value

    def __delete__(self, module: Any) -> None:
        del vars(module)["forward"]


def _reduce(module: Any, _protocol: int) -> tuple[Any, ...]:
    return _blank, module._graph_settings[:3], module.__getstate__()


def _blank(base: type, strict: bool, max_recordings: int) -> Any:
    from fastlaunch.graphs import why_plain

    return object.__new__(_stand_in_class(base, strict, max_recordings, why_plain()))


@functools.lru_cache(maxsize=256)
def _stand_in_class(base: type, strict: bool, max_recordings: int, why_plain: str | None) -> type:
    extras = {
        "recordings": property(lambda module: module.forward.recordings),
        "release": lambda module: module.forward.release(),
    }
    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": _reduce,
        "_graph_settings": (base, strict, max_recordings, why_plain),
        "stats_name": f"{base.__module__}.{base.__qualname__}",
        "forward": _Forward(base),
        **{name: member for name, member in extras.items() if not hasattr(base, name)},
    }
    return type(base)(base.__name__, (base,), members)  # type: ignore[misc]


def stand_in_for(module: Any, strict: bool, max_recordings: int) -> Any:
    base = vars(type(module)).get("_graph_settings", [type(module)])[0]
    stand_in = _blank(base, strict, max_recordings)
    object.__setattr__(stand_in, "__dict__", vars(module))
    return stand_in
