"""`fastlaunch doctor`. Exits with 0 only if a real launch took the fast path and gave the right result."""

import argparse
import importlib.metadata
import platform
from collections.abc import Callable
from typing import NoReturn

import numpy as np
import triton
import triton.language as tl

import fastlaunch
from fastlaunch.gpu import api, device, memory

_COUNT = 128


@triton.jit
def _count_from(out: tl.tensor, start: tl.tensor, COUNT: tl.constexpr) -> None:
    tl.store(out + tl.arange(0, COUNT), start + tl.arange(0, COUNT))


def _show(label: str, value: object) -> None:
    print(f"{label + ':':<15}{value}", flush=True)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _show_devices() -> None:
    api.start()
    _show("driver", f"CUDA {api.version() // 1000}.{api.version() % 1000 // 10}")
    for index in range(device.count()):
        _show(f"device {index}", "{}, sm_{}{}".format(device.name(index), *device.capability(index)))
        print(" " * 15 + ", ".join(f"{key} {value}" for key, value in device.properties(index).items()))


def _try_a_launch() -> None:
    buffer, result = memory.Allocation(4 * _COUNT), np.zeros(_COUNT, np.int32)
    for start in (3, 7):
        _count_from[(1,)](fastlaunch.pointer(buffer.data_ptr(), "i32"), start, _COUNT)
    memory.copy(result.ctypes.data, buffer.data_ptr(), result.nbytes, 0)
    device.synchronize()
    if not np.array_equal(result, np.arange(7, 7 + _COUNT)):
        raise RuntimeError("the kernel gave a wrong result")
    if fastlaunch.stats(_count_from).fast != 1:
        raise RuntimeError(f"the launch did not take the fast path: {fastlaunch.stats(_count_from)}")


def main(options: argparse.Namespace, fail: Callable[[str], NoReturn]) -> int:
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _show("fastlaunch", _version("fastlaunch"))
    _show("triton", triton.__version__)
    for package in ("cuda-bindings", "torch"):
        _show(package, _version(package))
    fastlaunch.install()
    try:
        _show_devices()
    except RuntimeError as error:
        _show("driver", str(error).partition("\n")[0])
    _show("status", fastlaunch.status())
    if not fastlaunch.status():
        _show("test launch", "not tried")
        return 1
    try:
        _try_a_launch()
    except Exception as error:
        _show("test launch", f"failed: {type(error).__name__}: {error}")
        return 1
    _show("test launch", "right result, on the fast path")
    return 0
