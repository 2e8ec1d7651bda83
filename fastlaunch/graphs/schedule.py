"""Spreads steps over lanes, so that each waits only for those that it conflicts with."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_LEAST_GAIN = 4  # steps off the longest chain, to make up for the slower launch of a graph with branches


class Task(NamedTuple):
    reads: frozenset[Hashable]
    writes: frozenset[Hashable]
    is_barrier: bool


@dataclasses.dataclass(frozen=True)
class Slot:
    lane: int
    waits: tuple[int, ...]
    """The tasks on other lanes to wait for."""
    clock: tuple[int, ...]
    """For each lane, the last task on it that has ended when this one starts; -1 for none."""


def conflicts(tasks: Sequence[Task]) -> list[set[int]]:
    """For each task, earlier ones such that waiting for them is waiting for all that it conflicts with."""
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = collections.defaultdict(list)
    found, barrier = [], -1
    for index, task in enumerate(tasks):
        before = {writer[place] for place in task.reads | task.writes if place in writer}
        for place in task.writes:
            before.update(readers.pop(place, ()))
            writer[place] = index
        for place in task.reads - task.writes:
            readers[place].append(index)
        before.update(range(barrier + 1, index) if task.is_barrier else (), [barrier] * (barrier >= 0))
        found.append(before)
        barrier = index if task.is_barrier else barrier
    return found


def schedule(tasks: Sequence[Task], lanes: int) -> list[Slot]:
    """Each task goes where it could start first, if all took equally long."""
    slots: list[Slot] = []
    ends: list[int] = []
    tails = [-1] * lanes
    for index, before in enumerate(conflicts(tasks)):
        ready = max((ends[other] for other in before), default=0)
        free = [ends[tail] if tail >= 0 else 0 for tail in tails]
        # Of equals, the lane that it has to wait for anyway, or else the one that has been idle least.
        lane = min(range(lanes), key=lambda at: (max(free[at], ready), tails[at] not in before, -free[at]))
        clock = [-1] * lanes
        waits = []
        for other in (tails[lane], *sorted(before, reverse=True)):
            if other >= 0 and clock[slots[other].lane] < other:
                waits += [other] * (slots[other].lane != lane)
                clock = list(map(max, clock, slots[other].clock))
                clock[slots[other].lane] = other
        slots.append(Slot(lane, tuple(waits), tuple(clock)))
        ends.append(max(free[lane], ready) + 1)
        tails[lane] = index
    return slots if lanes == 1 or len(tasks) - max(ends, default=0) >= _LEAST_GAIN else schedule(tasks, 1)
