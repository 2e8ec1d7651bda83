"""Builds a CUDA graph from a recording, by running its steps under capture. None of the user's code runs."""

import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from fastlaunch import _launch
from fastlaunch._launch import Executable, Packed
from fastlaunch.gpu import capture
from fastlaunch.graphs import copies, gate, operators, overlap, schedule
from fastlaunch.graphs.lifetimes import collector_paused
from fastlaunch.graphs.memory import Region
from fastlaunch.graphs.placement import Placement
from fastlaunch.graphs.reasons import Refusal, describe_error
from fastlaunch.graphs.recorder import Recording
from fastlaunch.graphs.trace import Launch, Modes, Operator, Step, View, map_leaves, tensors_in
from fastlaunch.graphs.workspace import Workspace
from fastlaunch.torch_private import flags as torch_flags
from fastlaunch.torch_private import internals

_MOST_BYTES_FOR_LANES = 1 << 19  # of the average step's results. Larger kernels gain too little for a lane's memory.


@dataclasses.dataclass(eq=False)
class Copy(Step):
    regions: list[Region] = dataclasses.field(default_factory=list)
    copier: copies.Copier | None = None
    addresses: list[int] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Buffer:
    """Where a region is during the capture."""

    storage: Any
    start: int
    lane: int | None
    """That allocated it; None if it is the caller's memory."""

    @property
    def address(self) -> int:
        return int(self.storage.data_ptr()) + self.start


class Builder:
    def __init__(
        self, recording: Recording, placement: Placement, inputs: Sequence[Any], addresses: Sequence[int]
    ) -> None:
        self._recording, self._memory, self._placement = recording, recording.memory, placement
        self._fixed = {region.index: addresses[region.index] for region in placement.fixed}
        self._buffers: dict[Region, Buffer] = {}
        for region in placement.fixed:
            storage = inputs[region.inputs[0].index].untyped_storage()
            self._buffers[region] = Buffer(storage, addresses[region.index] - storage.data_ptr(), None)
        self._steps = [
            *self._copies([region for region in placement.copied if region.inputs], gathers=True),
            *recording.steps,
            *self._copies([region for region in placement.copied if region.is_written], gathers=False),
        ]
        self._uses = [self._buffered_regions(step) for step in self._steps]
        self._last_uses = {region: at for at, regions in enumerate(self._uses) for region in regions}
        launches = [getattr(step.copier if isinstance(step, Copy) else step, "packed", None) for step in self._steps]
        # A custom operator's programmatic launch may count on a predecessor that does not let it start early.
        has_custom = any(isinstance(step, Operator) and step.namespace != "aten" for step in self._steps)
        self._variants = {} if has_custom else overlap.variants_for(filter(None, launches))
        self._launches: list[tuple[Packed, int]] = []
        self._patches: list[tuple[int, int, int, int, bool]] = []

    def _copies(self, regions: list[Region], gathers: bool) -> Iterator[Copy]:
        for start in range(0, len(regions), copies.REGIONS_PER_NODE):
            some = regions[start : start + copies.REGIONS_PER_NODE]
            copier = copies.Copier(
                [(_padding(region), region.size) for region in some], gathers, self._recording.device
            )
            yield Copy("a copy", None, [], [], True, some, copier)

    def _buffered_regions(self, step: Step) -> set[Region]:
        """Those that the step uses in the workspace."""
        if isinstance(step, Copy):
            return set(step.regions)
        elsewhere = self._placement.rewritten if isinstance(step, Launch) else ()
        regions = self._memory.regions_of((*step.reads, *step.writes))
        return {region for region in regions if region not in self._placement.fixed and region not in elsewhere}

    def peak_bytes(self) -> int:
        """Of the workspace, if the steps run one after another."""
        growth = [0] * (len(self._steps) + 1)
        first = {region: at for at, regions in reversed(list(enumerate(self._uses))) for region in regions}
        for region, last in self._last_uses.items():
            growth[first[region]] += region.size
            growth[last + 1] -= region.size
        return max(itertools.accumulate(growth))

    def _task(self, step: Step) -> schedule.Task:
        def places(views: list[View]) -> frozenset[Hashable]:
            tied = self._placement.shares_storage
            return frozenset(
                "parts" if tied and not region.is_whole else region for region in self._memory.regions_of(views)
            )

        return schedule.Task(places(step.reads), places(step.writes), step.is_barrier)

    def build(self, workspace: Workspace) -> Executable:
        if not self._steps:
            return Executable(0, workspace.stream, self._fixed, [], [], None)
        is_small = sum(region.size for region in self._last_uses) <= _MOST_BYTES_FOR_LANES * len(self._steps)
        slots = schedule.schedule(list(map(self._task, self._steps)), len(workspace.lanes) if is_small else 1)
        blas_lanes = {slot.lane for step, slot in zip(self._steps, slots, strict=True) if _uses_blas(step)}
        with contextlib.ExitStack() as stack:
            for context in (gate.capturing(), collector_paused(), torch.inference_mode(False), torch.no_grad()):
                stack.enter_context(context)
            stack.enter_context(torch.autocast(self._recording.device.type, enabled=False))
            with workspace.capturing(self._recording.is_random, blas_lanes) as captured:
                self._capture(workspace, slots, stack)
        for step in self._steps:
            if isinstance(step, Copy) and step.copier is not None:
                step.copier.set_copies(step.addresses)
        tables = [step.copier for step in self._steps if isinstance(step, Copy)]
        return Executable(
            captured.handle,
            workspace.stream,
            self._fixed,
            self._launches,
            self._patches,
            (workspace, captured, tables, self._variants),
            captured.replay,
        )

    def _capture(self, workspace: Workspace, slots: Sequence[schedule.Slot], cleanup: contextlib.ExitStack) -> None:
        def mark(lane: int) -> capture.Mark:
            made = capture.Mark(workspace.lanes[lane])
            cleanup.callback(made.destroy)
            return made

        awaited, side_lanes = {other for slot in slots for other in slot.waits}, {slot.lane for slot in slots} - {0}
        start = mark(0)
        marks: dict[int, capture.Mark] = {}
        for lane in side_lanes:
            start.hold_up(workspace.lanes[lane])
        users: dict[Region, dict[int, int]] = {}  # the last step on each lane
        finished: dict[int | None, list[Region]] = {slot.lane: [] for slot in slots}  # by the lane that allocated them
        try:
            for at, (step, slot) in enumerate(zip(self._steps, slots, strict=True)):
                for other in slot.waits:
                    marks[other].hold_up(workspace.lanes[slot.lane])
                # The lane may use a buffer's memory again once it is behind every step that used it.
                for region in list(finished[slot.lane]):
                    if all(slot.clock[lane] >= last for lane, last in users[region].items()):
                        finished[slot.lane].remove(region)
                        del self._buffers[region]
                self._capture_step(step, self._uses[at], workspace, slot.lane)
                for region in self._uses[at]:
                    users.setdefault(region, {})[slot.lane] = at
                    if self._last_uses[region] == at:
                        finished[self._buffers[region].lane].append(region)
                if at in awaited:
                    marks[at] = mark(slot.lane)
        finally:
            self._buffers.clear()
            with contextlib.suppress(RuntimeError):  # the capture is broken off, and ending it says so
                for lane in side_lanes:
                    mark(lane).hold_up(workspace.lanes[0])

    def _capture_step(self, step: Step, regions: set[Region], workspace: Workspace, lane: int) -> None:
        workspace.use_lane(lane)
        created = self._memory.regions_of(step.created) if isinstance(step, Operator) else ()
        for region in regions.difference(self._buffers, created):
            padding = _padding(region)
            self._buffers[region] = Buffer(workspace.allocate(padding + region.size), padding, lane)
        if isinstance(step, Operator):
            self._capture_operator(step, workspace, lane)
        elif isinstance(step, Launch):
            assert step.packed is not None
            packed, patches = self._copy_of(step.packed), []
            for parameter, view, beyond, is_map in step.pointers:
                region, offset = self._memory.locate(view)
                if region in self._placement.rewritten:
                    patches.append((parameter, self._index_of(region), offset + beyond, is_map))
                else:
                    packed.retarget(parameter, self._buffers[region].address + offset + beyond, is_map)
            self._capture_launch(packed, patches, workspace.lanes[lane])
        elif isinstance(step, Copy) and step.copier is not None:
            step.addresses = [self._buffers[region].address for region in step.regions]
            patches = [
                (step.copier.parameter_of(at), self._index_of(region), 0, False)
                for at, region in enumerate(step.regions)
            ]
            self._capture_launch(self._copy_of(step.copier.packed), patches, workspace.lanes[lane])

    def _copy_of(self, packed: Packed) -> Packed:
        """A kernel's own programmatic launch counts on what precedes it, which differs in a graph."""
        twin = packed.copy(without_attribute=overlap.PROGRAMMATIC)
        if variant := self._variants.get(packed.owner):
            twin.substitute(variant.function, overlap.PROGRAMMATIC)
        return twin

    def _index_of(self, region: Region) -> int:
        """Among the addresses of a replay."""
        return region.index if region.allocation is None else len(self._memory.inputs) + region.allocation

    def _capture_launch(self, packed: Packed, patches: list[tuple[int, int, int, bool]], stream: int) -> None:
        _launch.launch_packed(packed, stream)
        if patches:
            self._patches += [(len(self._launches), *patch) for patch in patches]
            self._launches.append((packed, capture.last_node(stream)))

    def _capture_operator(self, step: Operator, workspace: Workspace, lane: int) -> None:
        args, kwargs = map_leaves(step.arguments, lambda leaf: self._tensor(leaf) if type(leaf) is View else leaf)
        try:
            with _under(step.modes, self._recording.device), internals.with_torch_function():
                outputs = tensors_in(workspace.capture_operator(step.function, args, kwargs))
        except (Refusal, torch.OutOfMemoryError):
            raise
        except Exception as error:
            cause = f"{step.name} reads a tensor on the host, or cannot be captured: {describe_error(error)}"
            raise Refusal(cause, step.place) from None
        layouts = [(tuple(out.shape), out.stride(), out.dtype) for out in outputs]
        if layouts != [(view.shape, view.strides, view.dtype) for view in step.results]:
            raise Refusal(f"{step.name} gives tensors of another shape under capture", step.place)
        for view, output in zip(step.results, outputs, strict=True):
            if view.span:
                region, offset = self._memory.locate(view)
                if view in step.created:
                    self._buffers.setdefault(region, Buffer(output.untyped_storage(), 0, lane))
                if output.data_ptr() != self._buffers[region].address + offset:
                    raise Refusal(f"{step.name} puts its result elsewhere under capture", step.place)

    def _tensor(self, view: View) -> Any:
        """Torch picks kernels by every one of these properties."""
        tensor = torch.empty_strided(
            view.shape if not view.span else (0,),
            view.strides if not view.span else (1,),
            dtype=view.dtype,
            device=self._recording.device,
        )
        if view.span:
            region, offset = self._memory.locate(view)
            buffer = self._buffers[region]
            tensor.set_(buffer.storage, (buffer.start + offset) // view.dtype.itemsize, view.shape, view.strides)
        return internals.set_lazy_bits(tensor, view.is_conjugate, view.is_negative).requires_grad_(view.requires_grad)


def _padding(region: Region) -> int:
    """Before its copy, which is then aligned as it is."""
    return region.address % region.alignment if region.inputs else 0


def _uses_blas(step: Step) -> bool:
    return isinstance(step, Operator) and "blas" in operators.flag_groups(step.namespace, step.name)


@contextlib.contextmanager
def _under(modes: Modes | None, device: Any) -> Iterator[None]:
    assert modes is not None
    with contextlib.ExitStack() as stack:
        if modes.inference:
            stack.enter_context(torch.inference_mode())
        if modes.autocast is not None:  # its cache would keep the workspace's memory
            stack.enter_context(torch.autocast(device.type, modes.autocast, cache_enabled=False))
        if modes.attention is not None:
            stack.enter_context(torch_flags.attention_flags_as(modes.attention))
        yield
