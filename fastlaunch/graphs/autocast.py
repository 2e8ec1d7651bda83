"""Autocast reuses its cast of a weight until the outermost block ends, even if the weight has been written since.

A replay casts the weight each time. That is the same only if the call begins with no casts and does not write it.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fastlaunch.graphs import operators
from fastlaunch.graphs.reasons import Refusal
from fastlaunch.graphs.trace import Operator, Step, View
from fastlaunch.torch_private import internals

_ADVICE = "pass cache_enabled=False to torch.autocast"


def flags_for(steps: Sequence[Step], nesting: int) -> list[tuple[Any, Any]]:
    """The (getter, value) pairs to guard for a call that began in so many blocks. Raises Refusal if none would do."""
    uses = [(step, view) for step in steps if isinstance(step, Operator) for view in _cached_weights(step)]
    written = {view.storage for step in steps for view in step.writes} if uses else set()
    for step, view in uses:
        if nesting or view.storage in written or (step.modes and step.modes.autocast_nesting == 0):
            which = "that the call writes" if view.storage in written else "from before the call"
            advice = _ADVICE if _caches_in_inference_mode() else f"{_ADVICE}, or use torch.inference_mode()"
            raise Refusal(f"{step.name} may use autocast's cached cast of a weight {which}; {advice}", step.place)
    return [(internals.autocast_nesting, 0)] * bool(uses)


def _cached_weights(step: Operator) -> Iterator[View]:
    """Only leaves are cached, but a later call may have a leaf where this one has not."""
    modes = step.modes
    if modes is None or modes.autocast_nesting is None or (modes.inference and not _caches_in_inference_mode()):
        return
    multiplies = "blas" in operators.flag_groups(step.namespace, step.name)
    if multiplies or any(view.dtype == modes.autocast for view in step.results):
        yield from (view for view in step.reads if view.requires_grad and view.dtype == torch.float32)


@functools.cache
def _caches_in_inference_mode() -> bool:
    with torch.inference_mode(False):
        weight = torch.zeros(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, cache_enabled=True):
        torch.mm(weight, weight)
        weight.fill_(1)
        return not torch.mm(weight, weight).item()
