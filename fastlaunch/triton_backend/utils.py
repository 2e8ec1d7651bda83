"""`driver.active.utils`: all that Triton's C module offers, in any supported version."""

from typing import Any

from fastlaunch import _launch, torch_private
from fastlaunch.gpu import api, binary, device
from fastlaunch.triton_backend import protocol, versions


class Utils:
    unload_module = staticmethod(binary.unload)
    cuOccupancyMaxActiveClusters = staticmethod(binary.max_active_clusters)
    set_printf_fifo_size = staticmethod(device.set_printf_fifo_size)
    is_stream_capturing = staticmethod(device.is_capturing)
    get_current_device = staticmethod(device.current)

    def __init__(self) -> None:
        protocol.provide_annotations()

    def __getattr__(self, name: str) -> Any:
        if name not in protocol.FUNCTIONS:
            raise AttributeError(name)
        return getattr(protocol.stock_utils(), name, protocol.FUNCTIONS[name])

    @staticmethod
    def load_binary(name: str, image: bytes, shared: int, index: int) -> tuple[int, int, int, int, int]:
        protocol.forget_functions()
        return binary.load(name, image, shared, index, versions.HAS_OVERSIZED_SHARED)

    @staticmethod
    def get_device_properties(index: int) -> dict[str, int]:
        return device.properties(index, versions.HAS_OVERSIZED_SHARED)

    @staticmethod
    def get_device_capability(index: Any = None) -> tuple[int, int]:
        if isinstance(index, int):
            return device.capability(index)
        torch = torch_private.with_cuda()  # Triton's getter is torch's, which takes its device objects too
        return torch.cuda.get_device_capability(index) if torch else device.capability(_launch.get_device())

    @staticmethod
    def set_current_device(index: Any) -> None:
        torch = torch_private.with_cuda()
        (torch.cuda.set_device if torch else api.activate)(index)

    @staticmethod
    def get_default_stream(index: int) -> int:
        api.activate(index)
        return 0
