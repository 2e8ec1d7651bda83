"""Refuses a signature that could never be launched, before Triton spends time on compiling it."""

from collections.abc import Mapping
from typing import Any

from fastlaunch import errors
from fastlaunch._core import Template

MAX_PARAMETER_BYTES = 32764


def _least_bytes(declared: Any) -> int:
    if isinstance(declared, tuple):
        return sum(map(_least_bytes, declared))
    if declared == "constexpr":
        return 0
    if declared.startswith("tensordesc"):
        from fastlaunch.gpu import tma  # imports cuda-python

        return 12 * Template(tma.rank_of(declared)).rank  # which refuses a rank that is too high
    bits = declared.lstrip("iufpb")
    return max(int(bits) // 8, 1) if bits.isdigit() else 8


def check(kernel: str, signature: Mapping[str, Any]) -> None:
    size = 0
    for parameter, declared in signature.items():
        try:
            size += _least_bytes(declared)
        except ValueError as error:
            raise errors.blame(error, kernel, parameter) from None
    if size > MAX_PARAMETER_BYTES:
        raise ValueError(
            f"{kernel}: the arguments take at least {size} bytes; the driver's limit is {MAX_PARAMETER_BYTES}"
        )
