"""Device memory for fastlaunch's own use, where no array library can be assumed."""

import weakref

from fastlaunch.gpu import device
from fastlaunch.gpu.api import call, cuda, is_forked


def _free(address: int) -> None:
    if not is_forked():
        cuda.cuMemFree(address)  # waits for the work that uses it


class Allocation:
    """Freed with the object."""

    def __init__(self, size: int) -> None:
        device.current()
        self.size = size
        self._address = int(call("cuMemAlloc", max(size, 1)))
        weakref.finalize(self, _free, self._address).atexit = False

    def data_ptr(self) -> int:
        return self._address


def zero(address: int, size: int, stream: int) -> None:
    call("cuMemsetD8Async", address, 0, size, stream)


def copy(destination: int, source: int, size: int, stream: int) -> None:
    call("cuMemcpyAsync", destination, source, size, stream)
