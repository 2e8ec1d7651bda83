"""`graph`: replay all of a call's GPU work in one launch, with the effects of a plain call."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from fastlaunch import python_private, torch_private
from fastlaunch.gpu import presence
from fastlaunch.graphs.plain import Graph, NotReplayable, PlainGraph

if TYPE_CHECKING:
    import torch

__all__ = ["Graph", "NotReplayable", "graph"]
_Module = TypeVar("_Module", bound="torch.nn.Module")


def why_plain() -> str | None:
    """Why no call can be replayed in this process, if none can."""
    if reason := python_private.why_unsupported():
        return reason
    if presence.is_amd():
        return "replays need an NVIDIA GPU"
    from fastlaunch.torch_private import internals
    from fastlaunch.triton_backend import versions
    from fastlaunch.triton_backend.configure import configure_core

    if reason := versions.why_unsupported():
        return reason
    configure_core()
    return internals.why_unsupported()


@overload
def graph(function: _Module, /, *, strict: bool = False, max_recordings: int = 64) -> _Module: ...
@overload
def graph(function: Callable[..., Any], /, *, strict: bool = False, max_recordings: int = 64) -> Graph: ...  # type: ignore[overload-cannot-match]  # where torch has no types
@overload
def graph(*, strict: bool = False, max_recordings: int = 64) -> Callable[[Callable[..., Any]], Graph]: ...
def graph(function: Any = None, /, *, strict: bool = False, max_recordings: int = 64) -> Any:
    """Make each call of a function or a `torch.nn.Module` one launch of a CUDA graph.

    Every call has the result and the effects of a plain call. One that cannot be replayed is made plainly, with the
    reason in `stats()`; `strict` raises NotReplayable instead.
    """
    if not isinstance(max_recordings, int) or max_recordings < 1:
        raise ValueError(f"max_recordings must be a positive int, not {max_recordings!r}")
    if function is None:
        return functools.partial(graph, strict=strict, max_recordings=max_recordings)
    if not callable(function):
        raise TypeError(f"expected a function or a module, got {type(function).__name__}")
    if (imported := torch_private.imported()) is not None and isinstance(function, imported.nn.Module):
        from fastlaunch.graphs.modules import stand_in_for

        return stand_in_for(function, strict, max_recordings)
    reason = why_plain()
    if reason is not None:
        return PlainGraph(function, strict, reason)
    from fastlaunch.graphs.functions import FunctionGraph

    return FunctionGraph(function, strict, max_recordings)
