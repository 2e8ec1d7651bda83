"""Device memory for fastlaunch's own use, where no array library can be assumed."""

from fastlaunch import _launch
from fastlaunch.gpu import device, release
from fastlaunch.gpu.api import call


class Allocation:
    """Freed at the first safe moment after the object is."""

    def __init__(self, size: int) -> None:
        device.current()
        release.flush()  # first, so that what is waiting makes room
        self.size = size
        self._address = int(call("cuMemAlloc", max(size, 1)))
        release.when_collected(self, call, "cuMemFree", self._address)  # which waits for the work that uses it

    def data_ptr(self) -> int:
        return self._address


def zero(address: int, size: int, stream: int) -> None:
    call("cuMemsetD8Async", address, 0, size, stream)


def copy(destination: int, source: int, size: int, stream: int) -> None:
    call("cuMemcpyAsync", destination, source, size, stream)


def wait_for_device(doing: str) -> None:
    """Orders what follows with every stream. Waiting would invalidate a capture, so that is refused beforehand."""
    device.current()
    if _launch.may_be_capturing():
        raise RuntimeError(f"{doing} waits for the device, and cannot be captured: do it before the capture")
    device.synchronize()


def transfer(function: str, destination: int, source: int, size: int, doing: str) -> None:
    """Copy to or from the host, after all work that is queued and before any that follows."""
    wait_for_device(doing)
    call(function, destination, source, size, doing=doing)
    device.synchronize()
