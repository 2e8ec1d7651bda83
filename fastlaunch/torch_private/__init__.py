"""All that fastlaunch takes from torch outside its public interface. Nothing links to torch.

This file serves launches, in a torch that the program has imported itself. Where a private name is missing, the caller
uses torch's Python interface instead. The modules beside it serve graphs, and import torch.
"""

import contextlib
import ctypes
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fastlaunch import python_private

_TENSOR_FUNCTIONS = (
    *("data_ptr", "dtype", "device_type", "device_index", "dim", "sizes", "strides"),
    *("numel", "storage_offset", "storage_size"),
)
_MODE_SWITCHES = ("DisableTorchFunction", "_DisableTorchDispatch", "_DisableFuncTorch")
_TENSOR_BYTES, _STORAGE_BYTES = 192, 72  # of a TensorImpl and a StorageImpl, in which the fields are looked for
_Getter = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64))

Getters = tuple[Callable[[], int] | None, Callable[[int], int] | None, Callable[[int], Any] | None, int, int, bool]


def imported() -> Any:
    """The torch module, if it has been imported to the end; else None."""
    torch = sys.modules.get("torch")
    return None if python_private.is_being_imported(torch) else torch


def with_cuda() -> Any:
    """The torch module, if it is imported and can use an NVIDIA GPU; else None."""
    torch = imported()
    return torch if torch is not None and torch.version.hip is None and torch.cuda.is_available() else None


def is_built_for_gpus() -> bool:
    """Whether an imported torch has CUDA or HIP compiled in. Starts neither."""
    torch = imported()
    return torch is not None and (torch.version.cuda is not None or torch.version.hip is not None)


def is_built_for_amd() -> bool:
    """Whether the installed torch is a ROCm build. Imports nothing."""
    if (torch := imported()) is not None:
        return torch.version.hip is not None
    try:
        spec = importlib.util.find_spec("torch")
        source = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    except (ImportError, OSError, ValueError):
        return False
    return re.search(r"^hip\b[^=]*= *['\"]", source, re.MULTILINE) is not None


def address_of(torch: Any, symbol: str) -> int:
    # A handle to the extension module also searches the libraries that it depends on.
    function = getattr(ctypes.CDLL(torch._C.__file__), symbol, None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def current_getters() -> Getters | None:
    """The arguments for `_launch.follow_framework`, or None if it is too early to tell."""
    if imported() is None:
        return None
    torch = with_cuda()
    if torch is None:
        return None, None, None, 0, 0, False
    torch.cuda.init()  # the C function assumes that this has run
    return (
        torch.cuda.current_device,
        getattr(torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream),
        lambda raw: torch.cuda.stream(torch.cuda.ExternalStream(raw) if raw else torch.cuda.default_stream()),
        address_of(torch, "aoti_torch_get_current_cuda_stream"),
        address_of(torch, "_ZN3c104cuda9GetDeviceEPa"),  # c10::cuda::GetDevice(int8_t*)
        torch.cuda.device_count() == 1,
    )


def is_plain_tensor(cls: type) -> bool:
    torch = imported()
    return torch is not None and cls in (torch.Tensor, torch.nn.Parameter)


def has_plain_address(cls: type) -> bool:
    """Whether `data_ptr()` and `dtype` of this class's instances come from torch's own C code, unaltered."""
    torch = imported()
    if torch is None or not issubclass(cls, torch.Tensor):
        return False
    inherited = ("data_ptr", "dtype", "__getattribute__")
    if any(getattr(cls, name) is not getattr(torch.Tensor.__base__, name) for name in inherited):
        return False
    if cls is torch.Tensor:  # for which torch calls neither of the two below
        return True
    function, dispatch = (getattr(cls, name) for name in ("__torch_function__", "__torch_dispatch__"))
    is_default = getattr(getattr(function, "__func__", None), "__globals__", {}).get("__name__") == "torch._tensor"
    return dispatch is torch.Tensor.__torch_dispatch__ and (
        is_default or function is getattr(torch._C, "_disabled_torch_function_impl", False)
    )


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _find(value: int, start: int, size: int) -> int:
    """The offset of the first word that has the value. Raises StopIteration if none has."""
    return next(offset for offset in range(0, size, 8) if _word(start + offset) == value)


def _guard_offset(torch: Any) -> int:
    """Of the flag that a storage sets whenever it has to be told that its address is read."""
    changed = []
    for guard in (torch._C._set_throw_on_mutable_data_ptr, torch._C._set_warn_deprecated_on_mutable_data_ptr):
        tensor = torch.empty(1, device="cpu")
        storage = tensor.untyped_storage()
        before = ctypes.string_at(storage._cdata, _STORAGE_BYTES)
        guard(tensor)
        after = ctypes.string_at(storage._cdata, _STORAGE_BYTES)
        changed.append({at for at in range(_STORAGE_BYTES) if (before[at], after[at]) == (0, 1)})
    (offset,) = changed[0] & changed[1]
    return offset


def _dense_fields(torch: Any, ask: Callable[[str, Any], int]) -> list[int]:
    """The core's `TensorFields`, found by their values and checked on other tensors. Empty if that fails."""
    try:
        probe = torch.empty(1000, dtype=torch.int32, device="cpu")[137:172].view(5, 7)
        impl, storage = probe._cdata, probe.untyped_storage()
        held, start, count = (_find(value, impl, _TENSOR_BYTES) for value in (storage._cdata, 137, 35))
        data, dtype, device = _find(storage.data_ptr(), storage._cdata, _STORAGE_BYTES), count + 8, count + 10
        others = (
            torch.empty(64, dtype=torch.bfloat16, device="cpu")[8:].view(2, 4, 7)[1],
            torch.empty((3, 4), dtype=torch.float64, device="meta"),
        )
        for tensor in (probe, *others):
            at = tensor._cdata
            read = (
                _word(at),
                _word(_word(at + held) + data) + _word(at + start) * tensor.element_size(),
                _word(at + count),
                ctypes.c_uint16.from_address(at + dtype).value,
                ctypes.c_int8.from_address(at + device).value,
            )
            asked = tensor.data_ptr(), tensor.numel(), ask("dtype", tensor), ask("device_type", tensor)
            if read != (_word(impl), *asked):
                return []
        return [_word(impl), held, start, count, dtype, device, data, _guard_offset(torch)]
    except (AttributeError, RuntimeError, StopIteration, TypeError, ValueError):
        return []


@contextlib.contextmanager
def _modes_off(torch: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in _MODE_SWITCHES:
            stack.enter_context(getattr(torch._C, name)())
        yield


def tensor_access() -> tuple[int, list[int], Any, Any, list[int]] | None:
    """The arguments for `_launch.attach_torch`, or None if this torch cannot be read in C.

    The offset of the C++ tensor inside the Python object differs between versions, so it is found by its value, and
    the result is checked against `data_ptr()`.
    """
    torch = imported()
    functions = [address_of(torch, f"aoti_torch_get_{name}") for name in _TENSOR_FUNCTIONS]
    has_switches = all(hasattr(torch._C, name) for name in _MODE_SWITCHES)
    if not all(functions) or not has_switches or not hasattr(torch.Tensor, "_cdata"):
        return None
    with _modes_off(torch):
        probe = torch.empty(8, dtype=torch.int32, device="cpu")[3:]
        try:
            offset = _find(probe._cdata, id(probe), torch.Tensor.__basicsize__)
        except StopIteration:
            return None

        def ask(name: str, tensor: Any) -> int:
            answer = ctypes.c_uint64()
            status = _Getter(functions[_TENSOR_FUNCTIONS.index(name)])(id(tensor) + offset, ctypes.byref(answer))
            return -1 if status else answer.value

        if (ask("data_ptr", probe), ask("storage_size", probe)) != (probe.data_ptr(), 32):
            return None
        return offset, functions, probe, torch.Tensor.__base__.untyped_storage, _dense_fields(torch, ask)
