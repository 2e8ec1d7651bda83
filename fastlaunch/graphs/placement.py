"""How a graph comes by memory whose address can differ from replay to replay.

The pointers in fastlaunch's own launches can be rewritten. Those in torch's kernels cannot, so such memory is copied
to or from a fixed place, or else the graph serves only calls that have it at one address.
"""

import contextlib
import dataclasses
from collections.abc import Callable

from fastlaunch.graphs.memory import Region, is_dense
from fastlaunch.graphs.reasons import Refusal
from fastlaunch.graphs.recorder import Recording
from fastlaunch.graphs.trace import Launch

_BYTES_PER_MICROSECOND = 1_000_000  # that a GPU copies
_REWRITE_MICROSECONDS = 0.4  # for one node
_FREE_REWRITES = 3  # cost no more than a region's share of the node that copies
_SLIGHT_MICROSECONDS = 2  # of copying, which is less than it saves wherever it saves a rewrite


@dataclasses.dataclass
class Placement:
    fixed: set[Region] = dataclasses.field(default_factory=set)
    rewritten: set[Region] = dataclasses.field(default_factory=set)
    """Launches use it where it is."""
    copied: list[Region] = dataclasses.field(default_factory=list)
    """Operators use a copy, and so do launches unless it is also rewritten."""
    shares_storage: bool = False
    """A launch may reach any input that is only part of its storage from any other."""


def _copy_time(region: Region) -> float:
    return region.size * (1 + (region.is_written and bool(region.inputs))) / _BYTES_PER_MICROSECOND


def place(recording: Recording, at_any_cost: bool) -> Placement:
    """Each region is first judged alone. Together, small ones can need more rewrites than the two nodes that copy."""
    placement = _place(recording, at_any_cost, lambda region: not region.has_operators and _is_cheap_to_rewrite(region))
    rewrites = len({launch for region in placement.rewritten for launch in region.launches})
    if rewrites > _FREE_REWRITES and sum(map(_copy_time, placement.rewritten)) <= _SLIGHT_MICROSECONDS:
        with contextlib.suppress(Refusal):
            return _place(recording, at_any_cost, lambda _: False)
    return placement


def _is_cheap_to_rewrite(region: Region) -> bool:
    return (len(region.launches) - _FREE_REWRITES) * _REWRITE_MICROSECONDS <= _copy_time(region)


def _place(recording: Recording, at_any_cost: bool, prefers_rewriting: Callable[[Region], bool]) -> Placement:
    used = [region for region in recording.memory.inputs if region.has_operators or region.launches]
    parts = [region for region in used if not region.is_whole]
    placement = Placement(shares_storage=any(region.launches for region in parts))
    is_wild = any(isinstance(step, Launch) and step.is_wild for step in recording.steps)
    parts_are_tied = placement.shares_storage and any(region.is_written for region in parts)
    # About a tenth of the plain call's host time, in microseconds.
    budget = float("inf") if at_any_cost else 4.0 + len(recording.steps)

    for region in recording.memory.results:
        if prefers_rewriting(region):
            placement.rewritten.add(region)
        else:
            placement.copied.append(region)
            budget -= _copy_time(region)
    if budget < 0:
        raise Refusal("copying its results would cost more than replaying saves")

    for region in sorted(used, key=_copy_time):
        has_gaps = not any(is_dense(given.view) and given.view.span == region.size for given in region.inputs)
        can_copy = not (is_wild or (region.is_written and has_gaps) or (parts_are_tied and not region.is_whole))
        can_copy &= _copy_time(region) <= budget
        if region not in recording.moving or (region.has_operators and not can_copy):
            placement.fixed.add(region)
        elif not region.has_operators and not (can_copy and region.is_whole and not prefers_rewriting(region)):
            placement.rewritten.add(region)
        else:
            placement.copied.append(region)
            placement.rewritten |= set() if region.is_whole else {region}
            budget -= _copy_time(region)
    return placement
