"""`graph(module)`: a module that stands in for another.

It is of a subclass of the other's class, and has the very same attribute dict. So it shares every parameter, hook and
flag, and differs only in what `forward` gives: a graph of the other's, with the other as `self`.
"""

import copy
import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from fastlaunch.graphs.plain import PlainGraph


def _graph_for(module: Any, function: Callable[..., Any], is_bound: bool = False) -> Any:
    """A new one whenever `forward` has been replaced."""
    found = module._graph_forwards.get(is_bound)
    if found is None or found.__wrapped__ != function:
        strict, max_recordings, why_plain = module._graph_settings
        if why_plain is None:
            from fastlaunch.graphs.parts import ModuleGraph

            found = ModuleGraph(module._graph_original, function, module.stats_name, strict, max_recordings)
        else:
            found = PlainGraph(function, strict, why_plain, module.stats_name)
        module._graph_forwards[is_bound] = found
    return found


def _method_through_graph(method: Any) -> Callable[..., Any]:
    @functools.wraps(method)
    def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = method if torch.compiler.is_compiling() else _graph_for(module, method)
        return function(module._graph_original, *args, **kwargs)

    return forward


class _ReplacedForward:
    """What the stand-in gives for a `forward` that is not its class's. It has that one's attributes."""

    def __init__(self, bound: Callable[..., Any], module: Any) -> None:
        functools.update_wrapper(self, bound, updated=())
        self._graph_function, self._graph_module = bound, module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, module = self._graph_function, self._graph_module
        # If it has been replaced in turn, the graph is of its replacement.
        if not torch.compiler.is_compiling() and function == module._graph_original.forward:
            function = _graph_for(module, function, True)
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._graph_function, name)

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        """A copy is of the function alone, and leads to a copy of the module if that does."""
        return operator.getitem, ((self._graph_function,), 0)


class _Forward:
    """Has a `__set__`, so that a `forward` in the attribute dict does not hide it."""

    def __init__(self, base: type) -> None:
        self._base: Any = base
        self.method = inspect.getattr_static(base, "forward")
        self._through_graph = _method_through_graph(self.method)

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self._base.forward
        bound = module._graph_original.forward
        if isinstance(bound, types.MethodType) and bound.__func__ is self.method and "forward" not in module.__dict__:
            # Dynamo cannot trace the making of a method.
            return (functools.partial if is_dynamo_compiling() else types.MethodType)(self._through_graph, module)
        return bound if torch.compiler.is_compiling() else _ReplacedForward(bound, module)

    def __set__(self, module: Any, value: Any) -> None:
        vars(module)["forward"] = value


def graph_of(module: Any) -> Any:
    is_bound = not isinstance(forward := module.forward, types.MethodType)
    return _graph_for(module, forward.__wrapped__, is_bound)


class _StandIn:
    """Whatever can change an object's class or slots, or makes another object like it, is done to the original."""

    __slots__ = ()
    _graph_original: Any
    _graph_settings: tuple[bool, int, str | None]

    def __init_subclass__(cls) -> None:
        """Hides the base's, which may need arguments or keep a register."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._graph_original)

    def __getattr__(self, name: str) -> Any:
        if name in ("recordings", "release") and not hasattr(self._graph_original, name):
            return getattr(graph_of(self), name)
        return getattr(self._graph_original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._graph_original, name, value)
        if name == "__class__":
            _rebase(type(self), value)

    def __delattr__(self, name: str) -> None:
        delattr(self._graph_original, name)

    def __hash__(self) -> int:
        return hash(self._graph_original)

    def __eq__(self, other: object) -> Any:
        return self._graph_original == getattr(other, "_graph_original", other)

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        return stand_in_for, (self._graph_original, *self._graph_settings[:2])

    def __copy__(self) -> Any:
        return stand_in_for(copy.copy(self._graph_original), *self._graph_settings[:2])

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        original = copy.deepcopy(self._graph_original, memo)
        return memo[id(self)] if id(self) in memo else stand_in_for(original, *self._graph_settings[:2])

    def __prepare_scriptable__(self) -> Any:
        return self._graph_original


PASSING_CODE = {
    _method_through_graph(len).__code__,
    _ReplacedForward.__call__.__code__,
    _Forward.__get__.__code__,
}
"""It only leads to the original's `forward`."""
FOLLOWED_CODE = {
    getattr(member, "fget", member).__code__
    for name in ("class", "getattr", "setattr", "delattr", "hash", "eq")
    for member in [vars(_StandIn)[f"__{name}__"]]
} | {_ReplacedForward.__getattr__.__code__}
_OF_THE_ORIGINAL = ("recompile", "_replicate_for_data_parallel")  # they change or instantiate `type(self)`


def _members_for(base: Any) -> dict[str, Any]:
    return {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "forward": _Forward(base),
        **{
            name: property(operator.attrgetter(f"_graph_original.{name}"))
            for name in _OF_THE_ORIGINAL
            if hasattr(base, name)
        },
        **({"__del__": lambda _: None} if hasattr(base, "__del__") else {}),
    }


def _rebase(cls: type, base: type) -> None:
    """For the class of a stand-in whose original has been given another. No other stand-in has that class."""
    for name, member in {"__bases__": (_StandIn, base), "__name__": base.__name__, **_members_for(base)}.items():
        setattr(cls, name, member)


@functools.cache
def _metaclass_over(metaclass: Any) -> Any:
    def new(_: type, name: str, bases: tuple[type, ...], members: dict[str, Any], **options: Any) -> Any:
        """A class that is derived from a stand-in's is derived from its original's instead."""
        bases = tuple(base.__bases__[1] if issubclass(base, _StandIn) else base for base in bases)
        return types.new_class(name, bases, options, lambda namespace: namespace.update(members))

    return type(metaclass.__name__, (metaclass,), {"__new__": new})


def stand_in_for(module: Any, strict: bool, max_recordings: int) -> Any:
    from fastlaunch.graphs import why_plain

    original = module._graph_original if isinstance(module, _StandIn) else module
    base: Any = type(original)
    members = {
        "__slots__": ("_graph_original", "_graph_forwards"),
        "_graph_settings": (strict, max_recordings, why_plain()),
        "stats_name": f"{base.__module__}.{base.__qualname__}",
        **_members_for(base),
    }
    metaclass: Any = type(base)
    definition = base.__name__, (_StandIn, base), members
    cls = metaclass.__new__(_metaclass_over(metaclass), *definition)
    metaclass.__init__(cls, *definition)
    stand_in = object.__new__(cls)
    for name, value in {"__dict__": vars(original), "_graph_original": original, "_graph_forwards": {}}.items():
        object.__setattr__(stand_in, name, value)
    return stand_in
