"""Watches what a function does with torch while it is recorded. Nothing that it lets through reaches the GPU."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import TensorWrapper

from fastlaunch import _launch, torch_private
from fastlaunch._launch import Packed, Pointer
from fastlaunch.graphs import kernels
from fastlaunch.graphs.regions import Argument, Region, Regions, Temporary

MAX_LAUNCHES = 8192
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_FILLED = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLED_WITH_LAST_ARGUMENT = {"full", "full_like", "new_full"}
# Each of these gives away an address or the contents, without running an operator.
_REVEALING = {
    "data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage", "tolist", "numpy", "__array__",
    "__dlpack__", "__cuda_array_interface__", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "is_set_to",
}  # fmt: skip


class Refusal(BaseException):
    """Not an Exception, so that the function's own handlers let it pass."""


class Tracer:
    def __init__(self, capture_stream: int) -> None:
        self.regions = Regions()
        self.launches: list[Packed] = []
        self.uses: list[tuple[int, int, Region, int, bool]] = []
        """(launch, parameter, region, offset in it, is a tensor map)"""
        self.refusal: str | None = None
        self._capture_stream, self._caller_stream = capture_stream, _launch.get_stream()
        # Without CUDA in torch, only the recording driver can launch, and it takes CPU tensors for device memory.
        self.device = torch.device("cuda", _launch.get_device()) if torch_private.with_cuda() else torch.device("cpu")

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Refusal

    def take_launch(self, packed: Packed) -> None:
        if packed.stream != self._capture_stream:
            self.refuse("it launches on another stream")
        if packed.owner is None:
            self.refuse("it launches through CompiledKernel.run, so its kernel cannot be kept loaded")
        if len(self.launches) == MAX_LAUNCHES:
            self.refuse(f"it makes more than {MAX_LAUNCHES} launches")
        now = len(self.launches)
        for parameter, array, address, is_map in packed.arrays:
            tensor = self._tensor_behind(array)
            if tensor is not None:
                region = self.regions.of(tensor)
                if address:  # an empty tensor has none, wherever it lies
                    self.uses.append((now, parameter, region, address - region.address, is_map))
                if isinstance(region, Temporary):
                    region.first_use = now if region.first_use is None else region.first_use
                    region.last_use = now
        packed.arrays = []
        self.launches.append(packed)

    def _tensor_behind(self, array: Any) -> Any:
        """None for a bare address, which is fixed like any other outside value."""
        if isinstance(array, TensorWrapper):
            return self._tensor_behind(array.base)
        if isinstance(array, Pointer) and isinstance(array.owner, torch.Tensor):
            return array.owner
        if (
            isinstance(array, Pointer)
            and array.producer_stream is None
            and not hasattr(array.owner, "__array_interface__")
        ):
            return None
        if not isinstance(array, torch.Tensor):
            self.refuse("it launches on an array that is not a torch tensor")
        return array

    def run_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__ if operator.namespace == "aten" else ""
        if name in _ALLOCATIONS:
            return self._allocate(lambda: operator(*args, **kwargs))
        if name in _FILLED or name in _FILLED_WITH_LAST_ARGUMENT:
            return self._fill(self._allocate_result(operator, args, kwargs), _FILLED.get(name, args[-1]))
        if name == "zero_" or (name == "fill_" and not isinstance(args[1], torch.Tensor)):
            return self._fill(args[0], 0 if name == "zero_" else args[1])
        if name == "copy_":
            return self._copy(*args[:2])
        if name in ("clone", "_to_copy"):
            return self._copy(self._allocate_result(operator, args, kwargs), args[0])
        if (operator.is_view and name != "lift_fresh") or name == "_unsafe_view":
            return self._view(operator, args, kwargs)
        if name == "_local_scalar_dense":
            self.refuse("it reads a tensor on the host")
        self.refuse(f"it does other work with torch ({operator})")

    def _allocate(self, make: Callable[[], Any]) -> Any:
        with _launch.on_stream(self._caller_stream):  # torch would keep the memory for the capture's stream
            tensor = make()
        if tensor.device != self.device or tensor.layout != torch.strided:
            self.refuse("it reads a tensor on the host, or makes one there or on another device")
        self.regions.add_temporary(tensor)
        return tensor

    def _allocate_result(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Memory for what the operator would return, found by running it on the meta device."""
        source = args[0] if isinstance(args[0], torch.Tensor) else None
        device = kwargs.get("device") or (source.device if source is not None else "cpu")
        if source is not None:
            args = (torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device="meta"), *args[1:])
        on_meta = {} if operator.overloadpacket.__name__ == "clone" else {"device": "meta"}
        like = operator(*args, **{**kwargs, **on_meta})
        return self._allocate(lambda: torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device))

    def _check_dense(self, tensor: Any) -> None:
        if tensor.device != self.device:
            self.refuse("it reads or writes a tensor on the host or on another device")
        if not kernels.can_write(tensor):
            self.refuse("it fills or copies a tensor that is not contiguous")

    def _fill(self, tensor: Any, value: Any) -> Any:
        self._check_dense(tensor)
        kernels.fill(tensor, value)
        return tensor

    def _copy(self, out: Any, source: Any) -> Any:
        self._check_dense(out)
        self._check_dense(source)
        same_order = all(n <= 1 or a == b for n, a, b in zip(out.shape, out.stride(), source.stride(), strict=False))
        if out.dtype != source.dtype or out.shape != source.shape or not same_order:
            self.refuse("it makes a copy that converts, broadcasts or is not contiguous")
        if 0 < abs(out.data_ptr() - source.data_ptr()) < out.nbytes:
            self.refuse("it copies between tensors that overlap")
        kernels.copy(out, source)
        return out

    def _view(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        base = args[0]
        offset = args[3] if len(args) > 3 else kwargs.get("storage_offset")
        if operator is torch.ops.aten.as_strided.default and offset is not None:
            self.check_offset_is_known(base)
        result = operator(*args, **kwargs)
        for view in result if isinstance(result, list | tuple) else [result]:
            self.regions.add_view(view, base)
        return result

    def check_offset_is_known(self, tensor: Any) -> None:
        if isinstance(self.regions.of(tensor), Argument):
            self.refuse("it depends on the storage offset of an argument")


class Operators(TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # In inference mode, operators such as `contiguous` arrive whole, and only their parts say if they copy.
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            return self._tracer.run_operator(operator, args, kwargs or {})


class HostReads(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
        if name in _REVEALING and not _launch.is_reading() and not _called_by_launcher():
            self._tracer.refuse(
                "it calls data_ptr()" if name == "data_ptr" else f"it reads a tensor on the host ({name})"
            )
        if name == "storage_offset":
            self._tracer.check_offset_is_known(args[0])
        return function(*args, **(kwargs or {}))


def _called_by_launcher() -> bool:
    """Triton asks for addresses only to check their alignment, which is in the key, and to launch."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    if frame.f_code.co_name == "data_ptr":  # a wrapper's method, which passes the address on to its own caller
        return False
    return module.startswith(("triton.", "fastlaunch.")) or frame.f_code.co_name == "dynamic_func"
