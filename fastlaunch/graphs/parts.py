"""Where a module's call cannot be replayed whole, finds the largest submodules and functions whose calls can."""

import inspect
import operator
import re
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastlaunch import _launch
from fastlaunch._launch import Site
from fastlaunch.graphs import watcher
from fastlaunch.graphs.executables import Executables
from fastlaunch.graphs.functions import COST, FunctionGraph
from fastlaunch.graphs.reasons import package_of
from fastlaunch.torch_private import internals

_STRANGERS = 3  # calls in a row with new shapes, after which they count as changing
_TIMED_CALLS = 3  # plain ones, and replays, before the two are compared
_WORTHWHILE = 0.9  # of the plain call's host time
_FIRST_RETRY = 256  # calls after which the search starts again, if it found nothing


def _call_submodule(reference: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    return internals.call_without_compilation(reference())(*args, **kwargs)


watcher.FOLLOWED |= {_call_submodule.__code__, internals.call_without_compilation.__code__}


def _functions_named_by(forward: Any) -> list[Any]:
    """The global functions that it may call, such as one that applies rotary embeddings."""
    forward = inspect.unwrap(forward)
    named = (forward.__globals__.get(name) for name in forward.__code__.co_names) if inspect.isfunction(forward) else ()
    functions = (found for found in named if type(found) is types.FunctionType)
    return [found for found in functions if package_of(found.__code__.co_filename) is None]


class Part(FunctionGraph):
    """The graph of a function, or of a submodule's calls, hooks included. It does not keep the submodule alive."""

    _attempts, _first_pause, _belongs_to_module = 2, 1024, True

    def __init__(self, module: Any, name: str, owner: "Parts") -> None:
        self.module, self._owner = weakref.ref(module), weakref.ref(owner)
        function = module if type(module) is types.FunctionType else types.MethodType(_call_submodule, self.module)
        settings = {"name": name, "warm_ups": _TIMED_CALLS, "strangers": _STRANGERS, "executables": owner.executables}
        super().__init__(function, False, owner.max_recordings, **settings)  # type: ignore[arg-type]
        self.credit = 3.0 * COST
        self.reviews, self._is_split = 0, False
        if function is not module:
            self.host, self.forward_of_copy = self.module, internals.call_without_compilation

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy or a pickle of the submodule has None in its place."""
        return operator.getitem, ((None,), 0)

    def _give_up(self, site: Site, reason: str) -> None:
        super()._give_up(site, reason)
        if (owner := self._owner()) is not None:
            owner.next_review = 0

    def review(self) -> tuple[bool, bool]:
        """Whether to keep it, and whether to try its submodules too."""
        sites: list[Site] = self._sites()
        timed = [site for site in sites if site.replays > _TIMED_CALLS and site.plain_seconds]
        self.reviews += 1
        if timed and all(site.replay_seconds > _WORTHWHILE * site.plain_seconds for site in timed):
            self.counters.left.setdefault("replaying it is no faster", 0)
            return False, False
        has_replayed = any(site.replays for site in sites)
        is_never_called = not sites and self.reviews > _STRANGERS
        fails = is_never_called or any(site.reason and (site.pauses or not has_replayed) for site in sites)
        splits, self._is_split = fails and not self._is_split, fails or self._is_split
        return has_replayed or not fails, splits


class Parts:
    """Calls the module's function with a graph before each of its parts. They are in place only meanwhile."""

    def __init__(
        self, module: Any, function: Callable[..., Any], name: str, max_recordings: int, executables: Executables
    ) -> None:
        self._module, self._function, self._name = weakref.ref(module), function, name
        self.max_recordings, self.executables = max_recordings, executables
        self.forget()

    def forget(self) -> None:
        self.patches: list[tuple[Any, Part]] = []
        self._calls = self._next_search = self.next_review = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        if self._calls >= self.next_review:
            self._review()
        patches = self.patches
        if not patches or self._is_hopeless():
            return self._function(*args, **kwargs)
        _launch.patch_parts(patches, True)
        try:
            return self._function(*args, **kwargs)
        finally:
            _launch.patch_parts(patches, False)

    def _is_hopeless(self) -> bool:
        """For this call. It must not count against the parts."""
        trains = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self._module().parameters())  # type: ignore[union-attr]
        return trains or internals.why_not_now() is not None or _launch.has_hooks()

    def _review(self) -> None:
        if self._is_hopeless():
            return
        parts = []
        for _, part in self.patches:
            keeps, splits = part.review() if (module := part.module()) is not None else (False, False)
            parts += [*[part] * keeps, *(self._children(module, part.stats_name) if splits else ())]
        if not self.patches and self._calls >= self._next_search:
            parts = list(self._children(self._module(), self._name))
            self._next_search = max(_FIRST_RETRY, 8 * self._calls)
        self.patches = [(part.module, part) for part in {id(part.module()): part for part in parts[::-1]}.values()]
        is_settled = all(part.reviews > 4 * _TIMED_CALLS for part in parts)
        self.next_review = self._calls + (_FIRST_RETRY if is_settled else 1)

    def _children(self, module: Any, name: str) -> Iterator[Part]:
        if type(module) is types.FunctionType:
            return
        patched = [reference() for reference, _ in self.patches]
        for function in _functions_named_by(inspect.getattr_static(type(module), "forward")):
            if function not in patched:
                yield Part(function, f"{name}: {function.__name__}()", self)
        for key, child in module.named_children():
            # Like layers share a name, and so their counts.
            path = f"{name}.{re.sub(r'^[0-9]+$', '*', key)}"
            if inspect.getattr_static(type(child), "forward") is torch.nn.Module.forward:  # a container
                yield from self._children(child, path)
            elif not hasattr(type(child), "_graph_settings"):
                yield Part(child, path, self)


class ModuleGraph(FunctionGraph):
    """The graph of a module's `forward`."""

    _attempts, _first_pause, _belongs_to_module = 2, 512, True

    def __init__(self, module: Any, function: Callable[..., Any], name: str, strict: bool, max_recordings: int) -> None:
        super().__init__(
            function, strict, max_recordings, name=name, strangers=max_recordings if strict else _STRANGERS
        )
        self.fallback = self._parts = Parts(module, function, name, max_recordings, self._executables)
        self.credit = min(self.credit, (max_recordings if strict else 8) * 2.0 * COST)

    @property
    def recordings(self) -> int:
        return super().recordings + sum(part.recordings for _, part in self._parts.patches)

    def release(self) -> None:
        self._parts.forget()
        super().release()
