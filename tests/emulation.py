"""Makes the recording driver compute, so that graph tests run without a GPU.

NumPy does what each launch would have done. Torch's operators are captured as nodes that run on the CPU, at fixed
addresses from an allocator that reuses memory on each lane as torch's does. The driver runs a graph's nodes in a random
order that its edges allow.
"""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import gc
import struct
import weakref

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fastlaunch.graphs import workspace
from fastlaunch.testing.fake_cuda_api import FakeCudaApi
from fastlaunch.torch_private import flags as torch_flags


def emulate(launch):
    def ints(address, count, kind=ctypes.c_int32):
        return np.ctypeslib.as_array((kind * count).from_address(address))

    if launch.name == "mix":
        n, (scale,) = launch.integer(3), struct.unpack("f", launch.params[4])
        out, x, y = (ints(launch.integer(at), n) for at in range(3))
        out[:] = x * int(scale) + y
    elif launch.name == "_copy_regions":
        for which, offset, size, inside in (
            ints(launch.integer(0), 4 * launch.grid[0], ctypes.c_int64).reshape(-1, 4).tolist()
        ):
            outside = launch.integer(2 + which) + offset
            assert size < 16 or inside % 16 == outside % 16 == size % 16 == 0
            ctypes.memmove(*(inside, outside)[:: 1 if launch.integer(1) else -1], size)


class LikeACapture(TorchDispatchMode):
    """Refuses to wait for the device."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        masks = operator is torch.ops.aten.index.Tensor and any(
            getattr(at, "dtype", None) is torch.bool for at in args[1]
        )
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if masks or (waits and operator is not torch.ops.aten.index.Tensor) or "item" in operator.name():
            raise RuntimeError("operation not permitted when stream is capturing")
        return operator(*args, **(kwargs or {}))


def storage_at(address, size, on_free=None):
    memory = (ctypes.c_uint8 * size).from_address(address)
    if on_free is not None:
        weakref.finalize(memory, on_free)
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def moved(tensor, storage):
    """The same view of another storage."""
    with torch.inference_mode(False), torch.no_grad():
        twin = torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        torch._C._set_conj(twin, tensor.is_conj())
        torch._C._set_neg(twin, tensor.is_neg())
        return twin.requires_grad_(tensor.requires_grad)


def with_storages(values, replace):
    made = {}

    def move(tensor):
        storage = tensor.untyped_storage()
        if not storage.nbytes():
            return tensor
        if storage.data_ptr() not in made:
            made[storage.data_ptr()] = replace(storage)
        return moved(tensor, made[storage.data_ptr()])

    return tree_map_only(torch.Tensor, move, values)


class EmulatedWorkspace(workspace.Workspace):
    api = None

    def __init__(self, *args):
        super().__init__(*args)
        self.blocks, self.free, self.lane, self.last_random = [], collections.defaultdict(list), 0, frozenset()

    def capturing(self, is_random, blas_lanes):
        self.last_random = frozenset()
        return super().capturing(is_random, blas_lanes)

    def use_lane(self, lane):
        self.lane = lane

    def allocate(self, size):
        free = self.free[self.lane, -(-size // 512)]
        if not free:
            self.blocks.append(torch.full((-(-size // 512) * 512,), 77, dtype=torch.uint8, device="cpu"))
            free.append(self.blocks[-1].data_ptr())
        address = free.pop()
        return storage_at(address, size, lambda: free.append(address))

    def capture_operator(self, function, args, kwargs):
        real = {}

        def blank(storage):
            made = torch.zeros(storage.nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()
            real[made.data_ptr()] = storage
            return made

        blank_args, blank_kwargs = with_storages((args, kwargs), blank)
        before = torch.get_rng_state()
        with LikeACapture():
            trial = function(*blank_args, **blank_kwargs)
        is_random = not torch.equal(before, torch.get_rng_state())
        torch.set_rng_state(before)
        result = with_storages(trial, lambda storage: real.get(storage.data_ptr()) or self.allocate(storage.nbytes()))
        args, kwargs, outputs = with_storages((args, kwargs, result), lambda s: storage_at(s.data_ptr(), s.nbytes()))
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")

        flags = torch_flags.attention_flags()

        def work():
            with (
                torch.no_grad(),
                torch_flags.attention_flags_as(flags),
                torch.autocast("cpu", autocast or None, bool(autocast), False),
            ):
                for out, found in zip(tree_leaves(outputs), tree_leaves(function(*args, **kwargs)), strict=True):
                    if isinstance(out, torch.Tensor) and out.data_ptr() != found.data_ptr():
                        ctypes.memmove(
                            out.untyped_storage().data_ptr(),
                            found.untyped_storage().data_ptr(),
                            found.untyped_storage().nbytes(),
                        )

        stream = self.lanes[self.lane]
        if is_random:  # on the CPU, the order of the draws matters
            capturing = self.api.captures[stream]
            self.api.captures[stream] = dataclasses.replace(capturing, last=capturing.last | self.last_random)
        self.api.add_node(stream, work)
        self.last_random = self.api.captures[stream].last if is_random else self.last_random
        return result


@functools.cache
def the_api():
    return next(found for found in gc.get_objects() if type(found) is FakeCudaApi)


@contextlib.contextmanager
def computing(driver):
    EmulatedWorkspace.api, driver.on_launch = the_api(), emulate
    real, workspace.new_workspace = workspace.new_workspace, lambda _, *args: EmulatedWorkspace(*args)
    try:
        yield
    finally:
        workspace.new_workspace = real
