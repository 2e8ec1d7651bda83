"""Refuses a signature that could never be launched, before Triton spends time on compiling it."""

from collections.abc import Mapping
from typing import Any

from fastlaunch import errors
from fastlaunch._launch import DescriptorLayout, parameter_sizes
from fastlaunch.gpu import tma

MAX_PARAMETER_BYTES = 32764


def _smallest_form(declared: Any) -> Any:
    """Whether a descriptor gets a tensor map is decided by the compiler. Without one, it takes fewer bytes."""
    if isinstance(declared, tuple):
        return tuple(map(_smallest_form, declared))
    if not declared.startswith("tensordesc"):
        return declared
    return DescriptorLayout(tma.rank_of(declared))  # which refuses a rank that is too high


def check(kernel: str, signature: Mapping[str, Any]) -> None:
    size = 0
    for parameter, declared in signature.items():
        try:
            size += sum(parameter_sizes(_smallest_form(declared)))
        except ValueError as error:
            raise errors.blame(error, kernel, parameter) from None
    if size > MAX_PARAMETER_BYTES:
        raise ValueError(
            f"{kernel}: the arguments take at least {size} bytes; the driver's limit is {MAX_PARAMETER_BYTES}"
        )
