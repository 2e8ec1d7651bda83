"""How to make a function's result again, from the memory of one replay."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.language as tl

from fastlaunch.graphs.regions import Argument, Outside, Region, Temporary
from fastlaunch.graphs.tracer import Tracer

_VALUES = (type(None), int, float, complex, str, bytes, range, enum.Enum, torch.dtype, torch.device, tl.dtype)


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of nested tuples, lists, dicts and tensor descriptors, with `function` applied to everything else."""
    if isinstance(value, tuple):
        parts = [map_leaves(part, function) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if type(value) is list:
        return [map_leaves(part, function) for part in value]
    if type(value) is dict:
        return {key: map_leaves(part, function) for key, part in value.items()}
    if type(value).__name__.startswith("TensorDescriptor"):
        descriptor = copy.copy(value)
        vars(descriptor).update(map_leaves(vars(value), function))
        return descriptor
    return function(value)


@dataclasses.dataclass(eq=False)
class Output:
    """A returned tensor."""

    region: Region
    is_whole: bool
    """It is the region's own tensor, not a view of it."""
    offset: int
    """In bytes."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any

    def make(self, base: Any) -> Any:
        if self.is_whole:
            return base
        start = base.storage_offset() * base.element_size() + self.offset
        if base.dtype == self.dtype:
            return base.as_strided(self.shape, self.strides, start // self.dtype.itemsize)
        view = base.new_empty(0, dtype=self.dtype)
        return view.set_(base.untyped_storage(), start // self.dtype.itemsize, self.shape, self.strides)


class Result:
    """Holds no tensor. `fresh` gives the arguments of `empty_strided` for each temporary that is returned."""

    def __init__(self, returned: Any, tracer: Tracer, aliases: Sequence[Any]) -> None:
        self.fresh: dict[Temporary, tuple[Any, ...]] = {}
        self.indices: dict[Region, int] = {}
        """Where each region is among those of a replay. Filled by the recorder."""
        outputs: dict[int, Output] = {}

        def describe(leaf: Any) -> Any:
            if isinstance(leaf, _VALUES):
                return leaf
            if type(leaf) not in (torch.Tensor, torch.nn.Parameter) or leaf.is_conj() or leaf.is_neg():
                tracer.refuse(f"it returns a {type(leaf).__name__}, which cannot be made again")
            if id(leaf) not in outputs:
                outputs[id(leaf)] = self._describe(leaf, tracer, aliases)
            return outputs[id(leaf)]

        self._template = map_leaves(returned, describe)
        self._outputs = list(outputs.values())

    def _describe(self, tensor: Any, tracer: Tracer, aliases: Sequence[Any]) -> Output:
        region = tracer.regions.of(tensor)
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype
        offset = tensor.data_ptr() - region.address if tensor.numel() else 0
        if isinstance(region, Argument):
            is_whole = tensor is aliases[region.index]
        elif isinstance(region, Outside):
            is_whole = tensor is region.tensor()
        else:
            is_whole = region not in self.fresh and tensor.is_contiguous() and tensor.nbytes == region.size
            count = -(-region.size // tensor.element_size())
            self.fresh.setdefault(region, layout if is_whole else ((count,), (1,), tensor.dtype))
        if tensor.requires_grad and not (is_whole and tensor.is_leaf and not isinstance(region, Temporary)):
            tracer.refuse("autograd is recording")
        return Output(region, is_whole, offset, *layout)

    def simplest(self) -> Any:
        """What `Recording` takes as its `result`."""
        only = self._template
        if isinstance(only, Output) and only.is_whole and only.region in self.indices:
            return self.indices[only.region]
        return None if only is None else self

    def __call__(self, regions: Sequence[Any]) -> Any:
        made = {
            output: output.make(
                output.region.tensor() if isinstance(output.region, Outside) else regions[self.indices[output.region]]
            )
            for output in self._outputs
        }
        return map_leaves(self._template, lambda leaf: made[leaf] if isinstance(leaf, Output) else leaf)
