"""A binary on the devices where it has been needed."""

import functools
import threading

from fastlaunch import cubin
from fastlaunch.gpu import api, binary, device, release
from fastlaunch.prepared import image, names


class Resident:
    """One device's copy. Unloaded when the last kernel, launch or variable that needs it lets go."""

    def __init__(self, name: str, data: bytes, index: int) -> None:
        release.flush()
        self.handle, self.device, self._image = binary.load_module(name, data, index), index, data
        release.when_collected(self, binary.unload_unless_captured, self.handle)

    @functools.cached_property
    def symbols(self) -> list[str]:
        """Of its kernels."""
        return binary.function_symbols(self.handle)

    def function(self, name: str) -> tuple[str, int]:
        """The symbol and the handle of a kernel, by its name in the binary or in C++."""
        found = binary.find_function(self.handle, name) if name.isidentifier() else None
        if found is not None:
            return name, found
        symbol = name if name in self.symbols else names.find(name, self.symbols, "kernel")
        return symbol, int(api.call("cuModuleGetFunction", self.handle, symbol.encode()))

    def variable(self, name: str) -> list[int]:
        """Its address and its size."""
        found = binary.find_variable(self.handle, name) if name.isidentifier() else None
        if found is not None:
            return found
        symbol = names.find(name, image.variables(self._image), "variable")
        return list(map(int, api.call("cuModuleGetGlobal", self.handle, symbol.encode())))

    def parameter_sizes(self, symbol: str, function: int) -> list[int]:
        sizes = binary.parameter_sizes(function, cubin.function_info(self._image, symbol))
        if sizes is None:
            raise RuntimeError("checking a signature needs a driver for CUDA 12.4 or later")
        return sizes


class Copies:
    """The kernels that hold the same Copies share their variables."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.image = name, data
        self._residents: dict[int, Resident] = {}
        self._loading = threading.RLock()

    def on(self, index: int | None = None) -> Resident:
        """The copy on that device, or on the current one."""
        api.start()
        index = device.current() if index is None else index
        with self._loading:
            if index not in self._residents:
                self._residents[index] = Resident(self.name, self.image, index)
            return self._residents[index]
