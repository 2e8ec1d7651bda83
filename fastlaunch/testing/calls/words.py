"""Calls that arrive as a name and 64-bit words, from either recording library."""

import ctypes
import functools
import struct
import traceback
from typing import Any

from fastlaunch.testing.machine import RecordingDriver

_UNKNOWN_ERROR = 999  # in CUDA and in HIP


class Refusal(Exception):
    pass


def read(form: str, address: int) -> tuple[Any, ...]:
    return struct.unpack(form, ctypes.string_at(address, struct.calcsize(form)))


def write(form: str, address: int, *values: Any) -> None:
    if address:
        ctypes.memmove(address, struct.pack(form, *values), struct.calcsize(form))


def low(word: int) -> int:
    """An `int` argument: the upper half of its register is undefined."""
    return word & 0xFFFFFFFF


@functools.cache
def c_string(value: str) -> Any:
    """One that is never freed."""
    return ctypes.create_string_buffer(value.encode())


class Api:
    """Each public method of a subclass is the library's function of that name."""

    def __init__(self, driver: RecordingDriver) -> None:
        self.driver = driver

    def __call__(self, name: bytes, words: Any) -> int:
        function, driver = name.decode(), self.driver
        with driver.lock:
            driver.calls[function] += 1
            if function in driver.failures:
                status, after = driver.failures.pop(function)
                if after == 0:
                    return status
                driver.failures[function] = status, after - 1
        try:
            method = getattr(self, function)
            method(*words[: method.__code__.co_argcount - 1])
        except Refusal as refusal:
            return int(refusal.args[0])
        except BaseException:
            traceback.print_exc()
            return _UNKNOWN_ERROR
        return 0

    def _new(self, out: int) -> int:
        handle = next(self.driver.handles)
        write("Q", out, handle)
        return handle

    def _succeed(self) -> None:
        pass
