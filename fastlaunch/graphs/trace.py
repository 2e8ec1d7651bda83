"""The GPU work of one call, as a flat list of torch operators and launches."""

import dataclasses
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from triton.runtime.jit import TensorWrapper

from fastlaunch import _launch, ttir
from fastlaunch._launch import Packed, Pointer
from fastlaunch.graphs import bytecode, natives, operators
from fastlaunch.graphs.reasons import Place, Refusal, place_of
from fastlaunch.torch_private import flags as torch_flags
from fastlaunch.torch_private import internals

MAX_STEPS = 8192
ALIGNMENT = 16  # to which replays keep each tensor's address
_COOPERATIVE = 2  # the launch attribute


@dataclasses.dataclass(eq=False)
class Storage:
    address: int
    size: int
    is_temporary: bool
    """The call allocated it."""
    offsets_matter: bool = False
    """The call has used an offset from the start of the storage."""
    has_other_versions: bool = False
    """The call has taken `.data`, which counts its versions apart."""


class View(NamedTuple):
    """A tensor, without its object."""

    storage: Storage
    offset: int
    """In bytes."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    requires_grad: bool
    is_conjugate: bool
    is_negative: bool

    @property
    def span(self) -> int:
        """Bytes from its first element to the end of its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (last + 1) * int(self.dtype.itemsize)


class Modes(NamedTuple):
    inference: bool
    autocast: Any
    """The dtype, or None."""
    attention: dict[str, Any] | None
    autocast_nesting: int | None
    """None unless autocast is on and caches its casts."""


@dataclasses.dataclass(eq=False)
class Step:
    name: str
    place: Place | None
    reads: list[View]
    writes: list[View]
    is_barrier: bool = False


@dataclasses.dataclass(eq=False)
class Operator(Step):
    function: Any = None
    arguments: Any = None
    """(args, kwargs), with a View for each tensor."""
    results: list[View] = dataclasses.field(default_factory=list)
    modes: Modes | None = None
    created: list[View] = dataclasses.field(default_factory=list)
    """The results that it allocates."""
    namespace: str = "aten"


@dataclasses.dataclass(eq=False)
class Launch(Step):
    packed: Packed | None = None
    pointers: list[tuple[int, View, int, bool]] = dataclasses.field(default_factory=list)
    """(parameter, tensor, bytes from the tensor's address, is a tensor map)"""
    is_wild: bool = False
    """It may reach memory that its pointers do not point into."""


class Alignment(int):
    """What `data_ptr()` gives where its result can only be the left operand of `%` or `&`."""

    on_other_use: Callable[[], None]

    def __mod__(self, divisor: int) -> int:
        if type(divisor) is not int or divisor <= 0 or ALIGNMENT % divisor:
            self.on_other_use()
        return int(self) % divisor

    def __and__(self, mask: int) -> int:
        if type(mask) is not int or not 0 <= mask < ALIGNMENT:
            self.on_other_use()
        return int(self) & mask


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: map_leaves(part, function) for key, part in value.items()}
    if isinstance(value, list | tuple) and type(value) not in (View, torch.Size):
        return (list if isinstance(value, list) else tuple)(map_leaves(part, function) for part in value)
    return function(value)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple) and type(value) not in (View, torch.Size):
        for part in value.values() if isinstance(value, dict) else value:
            yield from leaves(part)
    elif type(value) is slice:
        yield from (value.start, value.stop, value.step)
    else:
        yield value


def tensors_in(value: Any) -> list[Any]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


@dataclasses.dataclass
class Pending:
    """A torch call that has begun."""

    name: str
    namespace: str
    tensors: list[Any]
    views: list[View] | None
    """None if the call only asks about a tensor."""
    modes: Modes | None = None
    versions: tuple[int, ...] = ()


class Trace:
    """Its methods are called with torch functions disabled, and raise Refusal."""

    def __init__(self, device: Any, device_index: int, stream: int) -> None:
        self.device, self._device_index, self._stream = device, device_index, stream
        self.steps: list[Step] = []
        self.touched: set[int] = set()
        """The ids of the tensors that torch or a launch was given."""
        self.temporaries: list[Storage] = []
        self.uses_scratch = False
        self.version_bumps: list[View] = []
        """Each time that an operator has raised a tensor's version."""
        self._storages: dict[int, tuple[Storage, StorageWeakRef]] = {}  # the reference keeps the id from being reused

    def _check(self, tensor: Any) -> None:
        self.touched.add(id(tensor))
        if not _launch.has_plain_storage(tensor):
            raise Refusal(f"it uses {natives.name_of(tensor)} without plain storage, such as a sparse or a fake one")

    def view_of(self, tensor: Any, is_result: bool = False) -> View:
        self._check(tensor)
        if tensor.device != self.device:
            raise Refusal(f"it uses a tensor on {tensor.device}, and the current device is {self.device}")
        storage = tensor.untyped_storage()
        key = internals.storage_id(storage)
        if key not in self._storages:
            self._storages[key] = Storage(storage.data_ptr(), storage.nbytes(), is_result), StorageWeakRef(storage)
            self.temporaries += [self._storages[key][0]] * is_result
        known = self._storages[key][0]
        if known.size != storage.nbytes():
            raise Refusal("it resizes a tensor's storage")
        if tensor.requires_grad and tensor.grad_fn is not None and known.is_temporary:
            raise Refusal("autograd is recording")
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype
        return View(
            known,
            tensor.storage_offset() * tensor.itemsize,
            *layout,
            tensor.requires_grad,
            tensor.is_conj(),
            tensor.is_neg(),
        )

    def has_written(self, tensor: Any) -> bool:
        """Whether the call has made or written the tensor's storage."""
        if not _launch.has_plain_storage(tensor):
            return False
        storage, _ = self._storages.get(internals.storage_id(tensor.untyped_storage()), (None, None))
        written = (view.storage for step in self.steps for view in step.writes)
        return storage is not None and (storage.is_temporary or storage in written)

    def _add(self, step: Step) -> None:
        if len(self.steps) == MAX_STEPS:
            raise Refusal(f"it makes more than {MAX_STEPS} launches and operators")
        self.steps.append(step)

    # Torch's calls

    def begin(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pending:
        namespace, name = internals.qualified_name(function)
        if name == "__get__":
            name = function.__self__.__name__
        elif name in ("__set__", "__delete__"):
            raise Refusal(f"it sets a tensor's .{function.__self__.__name__}")
        tensors = tensors_in((args, kwargs))
        if namespace == "aten" and operators.is_query(name, len(tensors)):
            for tensor in tensors:
                self._check(tensor)
            return Pending(name, namespace, tensors, None)
        if cause := operators.why_refused(namespace, name):
            raise Refusal(cause)
        for leaf in leaves((args, kwargs)):
            if isinstance(leaf, torch.Tensor):
                if internals.overrides_torch_function(type(leaf)):
                    raise Refusal(f"it calls {name} on {natives.name_of(leaf)}, a subclass of Tensor")
            elif (
                type(leaf) not in natives.VALUE_TYPES
                and not natives.is_constant(leaf)
                and not isinstance(leaf, type | torch.Size | int | float)
            ):
                raise Refusal(f"it calls {name} with {natives.name_of(leaf)}")
        is_autocast = torch.is_autocast_enabled(self.device.type)
        modes = Modes(
            torch.is_inference_mode_enabled(),
            torch.get_autocast_dtype(self.device.type) if is_autocast else None,
            torch_flags.attention_flags() if "attention" in operators.flag_groups(namespace, name) else None,
            internals.autocast_nesting() if is_autocast and torch.is_autocast_cache_enabled() else None,
        )
        return Pending(
            name,
            namespace,
            tensors,
            [self.view_of(tensor) for tensor in tensors],
            modes,
            tuple(map(internals.version_of, tensors)),
        )

    def end(
        self,
        call: Pending,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        frame: types.FrameType,
    ) -> None:
        name, views = call.name, call.views
        if views is None:
            if name in operators.OFFSET_QUERIES:
                self.view_of(call.tensors[0]).storage.offsets_matter = True
            return
        if name == "data":
            views[0].storage.has_other_versions = True
        outputs = tensors_in(result)
        if any(output.grad_fn is not None and not any(output is given for given in call.tensors) for output in outputs):
            raise Refusal("autograd is recording")
        written = operators.written_by(call.namespace, name, args, kwargs)
        if not outputs and not written and name not in operators.CHECKS and call.namespace == "aten":
            raise Refusal(f"it reads a tensor on the host, or calls torch in a way that cannot be replayed ({name})")
        if call.namespace != "aten" and any(not isinstance(leaf, torch.Tensor | None) for leaf in leaves(result)):
            raise Refusal(f"the custom operator {name} returns more than tensors")
        writes = [self.view_of(tensor) for tensor in tensors_in(written)]
        if any(view not in views for view in writes):
            raise Refusal(f"it changes a tensor's shape, storage or requires_grad in place ({name})")
        for tensor, view, version in zip(call.tensors, views, call.versions, strict=True):
            self.version_bumps += [view] * (view in writes and internals.version_of(tensor) > version)
        count = len(self.temporaries)
        results = [self.view_of(output, is_result=True) for output in outputs]
        if name.startswith("as_strided") and views:
            views[0].storage.offsets_matter |= (
                len(args) > 3 or "storage_offset" in kwargs or results[0].span > views[0].span
            )
        allocates = len(self.temporaries) > count
        if call.namespace == "aten" and not writes and operators.needs_no_step(name, len(views), allocates):
            return
        arguments: Any
        if name in operators.FROM_HOST and not views:  # the copy from the host could not be captured
            function, arguments = torch.clone, ((outputs[0].clone(),), {})
        else:
            remaining = iter(views)
            arguments = map_leaves(
                (args, kwargs), lambda leaf: next(remaining) if isinstance(leaf, torch.Tensor) else leaf
            )
            if next(remaining, None) is not None:
                raise Refusal("it reads a tensor on the host, as the bound of a slice")
        created = [view for view in results if view.storage in self.temporaries[count:]]
        is_barrier = call.namespace != "aten"
        self._add(
            Operator(
                name,
                place_of(frame),
                views,
                writes + created,
                is_barrier,
                function,
                arguments,
                results,
                call.modes,
                created,
                call.namespace,
            )
        )

    def address(self, tensor: Any, address: int, frame: types.FrameType, refuse: Callable[[Refusal], None]) -> int:
        """What the call is given for `tensor.data_ptr()`."""
        refusal = Refusal("it calls data_ptr()", place_of(frame))
        if not bytecode.result_is_only_reduced(frame.f_code, frame.f_lasti):
            raise refusal
        self.view_of(tensor)
        alignment = Alignment(address)
        alignment.on_other_use = lambda: refuse(refusal)
        return alignment

    # Launches

    def add_launch(self, packed: Packed) -> None:
        if packed.stream != self._stream or _launch.get_device() != self._device_index:
            raise Refusal("it launches on another stream")
        if packed.owner is None:
            raise Refusal("it launches through CompiledKernel.run, so its kernel cannot be kept loaded")
        ir = getattr(packed.owner, "asm", {}).get("ttir")
        arguments = [parameter for parameter, *_ in packed.arrays if parameter < packed.parameter_count]
        self.uses_scratch |= len(arguments) < len(packed.arrays)
        # Each pointer that the kernel takes must have come from an array, and not as a bare integer.
        is_known = ir is not None and len(ttir.only_read(ir)) == len(arguments) and not ttir.reaches_other_memory(ir)
        only_read = dict(zip(arguments, ttir.only_read(ir), strict=True)) if is_known else {}
        step = Launch(packed.name, place_of(sys._getframe()), [], [], packed=packed.copy(), is_wild=not is_known)
        for parameter, array, address, is_map in packed.arrays:
            tensor = _tensor_behind(array)
            step.is_wild |= tensor is None
            if tensor is not None and (view := self.view_of(tensor)).span:
                step.pointers.append((parameter, view, address - view.storage.address - view.offset, is_map))
                (step.reads if only_read.get(parameter) else step.writes).append(view)
        step.is_barrier = step.is_wild or ttir.prints(ir or "") or _COOPERATIVE in packed.attribute_ids
        self._add(step)


def _tensor_behind(array: Any) -> Any:
    """None for a bare address."""
    if isinstance(array, TensorWrapper):
        return _tensor_behind(array.base)
    if isinstance(array, Pointer) and isinstance(array.owner, torch.Tensor):
        return array.owner
    if isinstance(array, Pointer) and array.producer_stream is None and not hasattr(array.owner, "__array_interface__"):
        return None
    if not isinstance(array, torch.Tensor):
        raise Refusal("it launches on an array that is not a torch tensor")
    return array
