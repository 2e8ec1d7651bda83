"""Keeping kernels from writing to read-only arrays."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from fastlaunch import ttir
from fastlaunch._launch import Pointer

Check = Callable[[tuple[Any, ...]], None]  # see `LaunchSpec.guard`


def _arrays(name: str, declared: Any, value: Any) -> Iterator[tuple[str, str, Any]]:
    if isinstance(declared, tuple):
        for index, (part, element) in enumerate(zip(declared, value, strict=False)):
            yield from _arrays(f"{name}[{index}]", part, element)
    elif declared.startswith(("*", "tensordesc")):
        yield name, declared, value if declared[0] == "*" else getattr(value, "base", None)


def checker(kernel: str, signature: dict[str, Any], ir: str | None = None) -> Check:
    """`signature` has Triton's name for the type of each value that the check is given. A `*k` is never written."""
    only_read = functools.cache(lambda: ttir.only_read(ir or ""))
    advice = "annotate the parameter with tl.const" if ir else "write its type with '*k', as in '*kfp32'"

    def check(values: tuple[Any, ...]) -> None:
        arrays = [
            found for pair, value in zip(signature.items(), values, strict=False) for found in _arrays(*pair, value)
        ]
        shown = only_read() if len(only_read()) == len(arrays) else [False] * len(arrays)
        for (name, declared, array), is_input in zip(arrays, shown, strict=True):
            if isinstance(array, Pointer) and array.read_only and not is_input and not declared.startswith("*k"):
                raise ValueError(
                    f"{kernel}: argument '{name}': the array is read-only, and the kernel may write to it. "
                    f"If it does not, {advice}"
                )

    return check


def checker_of(compiled: Any, names: Any) -> Check:
    """For the parameters of a CompiledKernel that have those names. It does not keep the kernel alive."""
    signature = {name: compiled.src.signature.get(name, "constexpr") for name in names}
    return checker(compiled.name, signature, compiled.asm.get("ttir") or compiled.asm.get("ttgir"))
