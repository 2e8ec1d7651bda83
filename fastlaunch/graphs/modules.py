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

_graphs: dict[int, dict[bool, Any]] = {}  # by the stand-in's id, and whether `forward` is in its attribute dict


def _graph_for(module: Any, function: Callable[..., Any], is_own: bool = False) -> Any:
    """A new one whenever `forward` has been replaced."""
    graphs = _graphs.get(id(module))
    if graphs is None:
        graphs = _graphs[id(module)] = {}
        weakref.finalize(module, _graphs.pop, id(module), None).atexit = False
    found = graphs.get(is_own)
    if found is None or found.__wrapped__ is not function:
        _, strict, max_recordings, why_plain = module._graph_settings
        if why_plain is None:
            from fastlaunch.graphs.parts import ModuleGraph

            found = ModuleGraph(module, function, module.stats_name, strict, max_recordings)
        else:
            found = PlainGraph(function, strict, why_plain, module.stats_name)
        graphs[is_own] = found
    return found


def _forward_through_graph(base: Any) -> Callable[..., Any]:
    # The graph is given the module with each call, and so does not keep it alive.
    @functools.wraps(base.forward)
    def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = base.forward if torch.compiler.is_compiling() else _graph_for(module, base.forward)
        return function(module, *args, **kwargs)

    return forward


def _own_forward_through_graph(own: Callable[..., Any], module: Any) -> Callable[..., Any]:
    @functools.wraps(own)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return (own if torch.compiler.is_compiling() else _graph_for(module, own, True))(*args, **kwargs)

    return forward


PASSING_CODE = {_forward_through_graph(torch.nn.Module).__code__, _own_forward_through_graph(len, None).__code__}


def graph_of(module: Any) -> Any:
    own = vars(module).get("forward")
    return _graph_for(module, own or module._graph_settings[0].forward, own is not None)


class _Forward:
    """Has a `__set__`, so that a `forward` in the attribute dict does not hide it."""

    def __init__(self, base: type) -> None:
        self._base: Any = base
        self._method = _forward_through_graph(base)

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self._base.forward
        own = module.__dict__.get("forward")
        return types.MethodType(self._method, module) if own is None else _own_forward_through_graph(own, module)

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
        "recordings": property(lambda module: graph_of(module).recordings),
        "release": lambda module: graph_of(module).release(),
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
