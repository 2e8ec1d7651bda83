"""`fastlaunch doctor`. Exits with 0 only if a real launch took the fast path and gave the right result."""

import argparse
import importlib.metadata
import platform
from collections.abc import Callable
from typing import NoReturn

import fastlaunch
from fastlaunch import errors
from fastlaunch.gpu import presence


def _show(label: str, value: object) -> None:
    print(f"{label + ':':<15}{value}", flush=True)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _show_triton() -> None:
    """Triton's forks install the same files under other names, so pip lets one overwrite another."""
    owners = sorted(set(importlib.metadata.packages_distributions().get("triton", ())))
    _show("triton", ", ".join(f"{owner} {_version(owner)}" for owner in owners) or "not installed by pip")
    if len(owners) > 1:
        _show("clash", f"{' and '.join(owners)} each install the package 'triton', and have overwritten each other")
        print(" " * 15 + f"run `pip uninstall {' '.join(owners)}`, then install the one that you want")


def _show_amd_device() -> None:
    import triton

    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(index := driver.get_current_device())
    _show("driver", "HIP, through Triton")
    _show_device(index, properties.pop("arch"), properties)


def _show_device(index: int, name: str, properties: dict[str, int]) -> None:
    _show(f"device {index}", name)
    print(" " * 15 + ", ".join(f"{key} {value}" for key, value in properties.items()))


def _show_devices() -> None:
    from fastlaunch.gpu import api, device

    api.start()
    _show("driver", f"CUDA {api.version() // 1000}.{api.version() % 1000 // 10}")
    for index in range(device.count()):
        name = "{}, sm_{}{}".format(device.name(index), *device.capability(index))
        _show_device(index, name, device.properties(index))


def main(options: argparse.Namespace, fail: Callable[[str], NoReturn]) -> int:
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _show("fastlaunch", _version("fastlaunch"))
    _show_triton()
    for package in ("cuda-bindings", "torch"):
        _show(package, _version(package))
    try:
        fastlaunch.install()
    except Exception as error:
        _show("status", f"Triton cannot be imported: {errors.summary(error)}")
        return 1
    is_amd = presence.is_amd()
    try:
        (_show_amd_device if is_amd else _show_devices)()
    except Exception as error:
        _show("driver", errors.summary(error))
    _show("status", fastlaunch.status())
    if not fastlaunch.status():
        _show("test launch", "not tried")
        return 1
    try:
        trial = importlib.import_module("fastlaunch.cli.trial")
        (trial.compare_with_triton if is_amd else trial.launch)()
    except Exception as error:
        _show("test launch", f"failed: {errors.summary(error)}")
        return 1
    _show("test launch", "right result, on the fast path" + ", and the same as stock Triton's" * is_amd)
    return 0
