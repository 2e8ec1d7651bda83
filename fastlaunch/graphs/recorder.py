"""Records one call of a function, without running any of its GPU work, and checks that it can be replayed."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastlaunch import _launch, dropin
from fastlaunch._launch import Recording
from fastlaunch.gpu import capture
from fastlaunch.graphs.regions import Outside, Temporary, lay_out
from fastlaunch.graphs.results import Result, map_leaves
from fastlaunch.graphs.tracer import HostReads, Operators, Refusal, Tracer


def record(function: Callable[..., Any], args: Any, kwargs: Any, tensors: Sequence[Any]) -> Recording | str:
    """A recording, or the reason why there can be none. `tensors` are those among the arguments."""
    with dropin.temporarily():
        if not (status := dropin.status()):
            return f"fastlaunch is {status}"
        tracer = None
        try:
            with capture.capturing() as captured:
                tracer = Tracer(captured.stream)
                result = _trace(tracer, captured.stream, function, args, kwargs, tensors)
            # Our own launches were held back, so whatever the capture has is someone else's.
            if captured.graph is None or captured.node_count():
                tracer.refuse("it does other GPU work")
            _check_lifetimes(tracer)
            return tracer.refusal or _assemble(tracer, result, len(tensors))
        except (Refusal, Exception) as error:
            # If the error is the function's own, the plain call that follows raises it again.
            first_line = str(error).partition("\n")[0][:200]
            return getattr(tracer, "refusal", None) or f"recording it raised {type(error).__name__}: {first_line}"


def _outline(arguments: Any) -> Any:
    return repr(map_leaves(arguments, lambda leaf: id(leaf) if isinstance(leaf, torch.Tensor) else leaf))


def _trace(
    tracer: Tracer, stream: int, function: Callable[..., Any], args: Any, kwargs: Any, tensors: Sequence[Any]
) -> Result:
    # The function is given aliases, so that an argument is told from the same tensor found outside.
    by_id: dict[int, Any] = {}
    for index, tensor in enumerate(tensors):
        if tensor.device != tracer.device:
            tracer.refuse("an argument is on the host or on another device")
        if id(tensor) not in by_id:
            by_id[id(tensor)] = tensor.detach().requires_grad_(tensor.requires_grad and torch.is_grad_enabled())
            tracer.regions.add_argument(by_id[id(tensor)], index)
    args, kwargs = map_leaves((args, kwargs), lambda leaf: by_id.get(id(leaf), leaf))
    before = _outline((args, kwargs))

    def take_launch(packed: _launch.Packed) -> None:
        with torch._C.DisableTorchFunction():
            tracer.take_launch(packed)

    previous = _launch.intercept(take_launch)
    try:
        with _launch.on_stream(stream), HostReads(tracer), Operators(tracer):
            returned = function(*args, **kwargs)
    finally:
        _launch.intercept(previous)
    if _outline((args, kwargs)) != before:
        tracer.refuse("it changes a list, a dict or a descriptor that it is given")
    if any(not alias.is_leaf for alias in by_id.values()):
        tracer.refuse("autograd is recording")
    return Result(returned, tracer, [by_id[id(tensor)] for tensor in tensors])


def _check_lifetimes(tracer: Tracer) -> None:
    """The recorded call's result has been dropped by now, so its temporaries should all be gone."""

    def survivors() -> bool:
        return any(temporary.storage() is not None for temporary in tracer.regions.temporaries)

    if survivors():
        gc.collect()
    if survivors():
        tracer.refuse("a temporary outlives the call without being returned")
    if any(outside.tensor() is None for outside in tracer.regions.outside):
        tracer.refuse("it uses a tensor that is not an argument, a temporary or kept outside")


def _assemble(tracer: Tracer, result: Result, arguments: int) -> Recording:
    used = {region for _, _, region, _, _ in tracer.uses if isinstance(region, Temporary)}
    offsets, arena_size = lay_out(t for t in tracer.regions.temporaries if t in used and t not in result.fresh)
    allocations = list(result.fresh.values())
    result.indices = {temporary: arguments + at for at, temporary in enumerate(result.fresh)}
    result.indices |= {region: region.index for region in tracer.regions.arguments}
    arena = arguments + len(allocations)
    if arena_size:
        allocations.append(((arena_size,), (1,), torch.uint8))

    patches = []
    for launch, parameter, region, offset, is_map in tracer.uses:
        if isinstance(region, Temporary) and region in offsets:
            patches.append((launch, parameter, arena, offsets[region] + offset, is_map))
        elif not isinstance(region, Outside):
            patches.append((launch, parameter, result.indices[region], offset, is_map))
    # What Inductor's own code allocates with: it takes half the time of `torch.empty_strided`.
    allocate = getattr(torch._C._dynamo.guards, f"_empty_strided_{tracer.device.type}")
    outside = [region.tensor for region in tracer.regions.outside]
    executable = capture.Executable(tracer.launches)
    grad = torch.is_grad_enabled()
    return Recording(
        tracer.launches, executable, patches, arguments, allocate, allocations, outside, grad, result.simplest()
    )
