"""What the launch path takes from torch outside its public interface, in a torch that the program has imported itself.

Nothing links to torch. Where a private name is missing, the caller uses torch's Python interface instead.
"""

import contextlib
import ctypes
import sys
from collections.abc import Callable
from typing import Any

from fastlaunch import python_private

_TENSOR_FUNCTIONS = ("data_ptr", "dtype", "device_type", "device_index", "dim", "sizes", "strides")
_MODE_SWITCHES = ("DisableTorchFunction", "_DisableTorchDispatch", "_DisableFuncTorch")

Getters = tuple[Callable[[], int] | None, Callable[[int], int] | None, Callable[[int], Any] | None, int]


def imported() -> Any:
    """The torch module, if it has been imported to the end; else None."""
    torch = sys.modules.get("torch")
    return None if python_private.is_being_imported(torch) else torch


def with_cuda() -> Any:
    """The torch module, if it is imported and can use an NVIDIA GPU; else None."""
    torch = imported()
    return torch if torch is not None and torch.version.hip is None and torch.cuda.is_available() else None


def _address(torch: Any, symbol: str) -> int:
    # A handle to the extension module also searches the libraries that it depends on.
    function = getattr(ctypes.CDLL(torch._C.__file__), symbol, None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def extent_access() -> list[int]:
    """The C functions for a tensor's number of elements and for its storage's bytes. 0 for one that is missing."""
    return [_address(imported(), f"aoti_torch_get_{name}") for name in ("numel", "storage_size")]


def current_getters() -> Getters | None:
    """The arguments for `_launch.follow_framework`, or None if it is too early to tell."""
    if imported() is None:
        return None
    torch = with_cuda()
    if torch is None:
        return None, None, None, 0
    torch.cuda.init()  # the C function assumes that this has run
    return (
        torch.cuda.current_device,
        getattr(torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream),
        lambda raw: torch.cuda.stream(torch.cuda.ExternalStream(raw) if raw else torch.cuda.default_stream()),
        _address(torch, "aoti_torch_get_current_cuda_stream"),
    )


def is_plain_tensor(cls: type) -> bool:
    """Whether `data_ptr()` and `dtype` of this class's instances are torch's own C code."""
    torch = imported()
    if torch is None or cls not in (torch.Tensor, torch.nn.Parameter):
        return False
    return all(getattr(cls, name) is getattr(torch.Tensor.__base__, name) for name in ("data_ptr", "dtype"))


def tensor_access() -> tuple[int, list[int]] | None:
    """The arguments for `_launch.attach_torch`, or None if this torch cannot be read in C.

    The offset of the C++ tensor inside the Python object differs between versions, so it is found by its value, and
    the result is checked against `data_ptr()`.
    """
    torch = imported()
    functions = [_address(torch, f"aoti_torch_get_{name}") for name in _TENSOR_FUNCTIONS]
    switches = [getattr(torch._C, name, None) for name in _MODE_SWITCHES]
    if not all(functions) or not all(switches) or not hasattr(torch.Tensor, "_cdata"):
        return None
    with contextlib.ExitStack() as modes_off:
        for switch in filter(None, switches):
            modes_off.enter_context(switch())
        probe = torch.empty(8, dtype=torch.int32, device="cpu")[3:]
        expected, implementation = probe.data_ptr(), probe._cdata
    data_ptr = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64))(functions[0])
    for offset in range(object.__basicsize__, torch.Tensor.__basicsize__, 8):
        if ctypes.c_uint64.from_address(id(probe) + offset).value == implementation:
            address = ctypes.c_uint64()
            status = data_ptr(id(probe) + offset, ctypes.byref(address))
            return (offset, functions) if status == 0 and address.value == expected else None
    return None
