"""The stretches of memory that a recorded call used, and how its steps use each."""

import bisect
import dataclasses
from collections.abc import Iterable
from typing import Any

from fastlaunch.graphs.reasons import Refusal
from fastlaunch.graphs.trace import ALIGNMENT, Launch, Operator, Step, Storage, Trace, View


@dataclasses.dataclass(eq=False)
class Input:
    tensor: Any
    """None once the recording is made."""
    view: View
    offset: int = 0
    """In its region."""
    index: int = -1
    """Among the recording's inputs."""


@dataclasses.dataclass(eq=False)
class Region:
    """A temporary's storage, or the addresses of inputs that overlap."""

    address: int
    """In the recorded call."""
    size: int
    storage: Storage
    inputs: list[Input] = dataclasses.field(default_factory=list)
    index: int = -1
    """Among the inputs' regions."""
    allocation: int | None = None
    """Of a temporary that outlives the call: its index among the results that each replay allocates."""
    is_written: bool = False
    has_operators: bool = False
    """Torch's kernels use it, and their pointers cannot be rewritten."""
    launches: set[Step] = dataclasses.field(default_factory=set)

    @property
    def is_whole(self) -> bool:
        """Otherwise a kernel that goes beyond its tensor's end would leave the region."""
        return self.size == self.storage.size

    @property
    def alignment(self) -> int:
        """Torch's kernels load four elements at a time where they can, which decides the order of a sum."""
        wide = (
            found.view.dtype
            for found in self.inputs
            if found.view.dtype.is_floating_point or found.view.dtype.is_complex
        )
        return max([ALIGNMENT, *(4 * dtype.itemsize for dtype in wide if self.has_operators)])


class Memory:
    def __init__(self, trace: Trace, tensors: Iterable[Any]) -> None:
        """`tensors` were there before the call."""
        self._trace: Trace | None = trace
        self.inputs: list[Region] = []
        self._temporaries = {storage: Region(storage.address, storage.size, storage) for storage in trace.temporaries}
        found = [Input(tensor, trace.view_of(tensor)) for tensor in tensors if tensor.device == trace.device]
        for given in sorted((each for each in found if each.view.span), key=lambda each: _extent(each.view)):
            self._add_input(given)
        self._starts = [region.address for region in self.inputs]
        for step in trace.steps:
            for view in (view for view in (*step.reads, *step.writes) if view.span):
                region, _ = self.locate(view, step)
                region.is_written |= view in step.writes
                region.has_operators |= isinstance(step, Operator)
                region.launches |= {step} if isinstance(step, Launch) else set()

    def _add_input(self, given: Input) -> None:
        start, end = _extent(given.view)
        if not self.inputs or start >= self.inputs[-1].address + self.inputs[-1].size:
            self.inputs.append(Region(start, 0, given.view.storage, index=len(self.inputs)))
        region = self.inputs[-1]
        if region.storage is not given.view.storage:
            raise Refusal("it uses tensors that overlap but have different storages")
        region.size, given.offset = (
            max(region.size, end - region.address),
            given.view.storage.address + given.view.offset - region.address,
        )
        region.inputs.append(given)

    def locate(self, view: View, step: Step | None = None) -> tuple[Region, int]:
        """The region of a view that is not empty, and its offset there."""
        if view.storage.is_temporary:
            return self._temporaries[view.storage], view.offset
        address = view.storage.address + view.offset
        region = self.inputs[bisect.bisect(self._starts, address) - 1] if self.inputs else None
        if region is None or not region.address <= address <= region.address + region.size - view.span:
            raise Refusal(
                "it uses a tensor that it came by in a way that cannot be checked", step.place if step else None
            )
        return region, address - region.address

    def regions_of(self, views: Iterable[View]) -> list[Region]:
        return [self.locate(view)[0] for view in views if view.span]

    @property
    def results(self) -> list[Region]:
        return [region for region in self._temporaries.values() if region.allocation is not None]

    def locate_result(self, tensor: Any) -> tuple[Region | None, int]:
        assert self._trace is not None
        view = self._trace.view_of(tensor)
        return self.locate(view) if view.span else (None, 0)

    def is_dense(self, tensor: Any) -> bool:
        assert self._trace is not None
        return is_dense(self._trace.view_of(tensor))

    def forget_tensors(self) -> None:
        self._trace = None
        for region in self.inputs:
            for given in region.inputs:
                given.tensor = None


def _extent(view: View) -> tuple[int, int]:
    if view.storage.offsets_matter:
        return view.storage.address, view.storage.address + view.storage.size
    return view.storage.address + view.offset, view.storage.address + view.offset + view.span


def is_dense(view: View) -> bool:
    """Whether its elements fill its span, once each."""
    expected = 1
    for stride, size in sorted(
        (stride, size) for stride, size in zip(view.strides, view.shape, strict=True) if size > 1
    ):
        if stride != expected:
            return False
        expected *= size
    return True
