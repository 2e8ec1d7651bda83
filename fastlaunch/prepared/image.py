"""A cubin, a fatbin or PTX, and what can be learnt from it without the driver."""

import os
import re
from pathlib import Path

from fastlaunch import cubin

ImageSource = bytes | bytearray | memoryview | str | os.PathLike[str]

_PTX_VARIABLE = re.compile(rb"^(?:\.visible |\.weak )?\.(?:global|const) [^;=\[\n]*?([\w$]+) ?[\[=;]", re.MULTILINE)
_PTX_BLOCK = re.compile(rb"\.reqntid\s+(\d{1,9})(?:\s*,\s*(\d{1,9}))?(?:\s*,\s*(\d{1,9}))?")


def _is_ptx(data: bytes) -> bool:
    return b".version" in data and b".target" in data


def read(source: ImageSource) -> bytes:
    """Raises ValueError for what the driver must not be given."""
    if isinstance(source, str) and "\n" in source:
        data = source.encode(errors="replace")
    elif isinstance(source, str | os.PathLike):
        data = Path(source).read_bytes()
    elif isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    else:
        raise TypeError(f"expected a cubin or PTX as bytes, text or a path, got {type(source).__name__}")
    if not cubin.is_binary(data) and not _is_ptx(data):
        raise ValueError("the binary is not a cubin, a fatbin or PTX")
    cubin.check(data)
    return data


def _texts(image: bytes) -> list[bytes]:
    """The PTX in it. A compressed member may hold pieces of text, but does not start as one."""
    if not cubin.is_binary(image):
        return [image]
    return [
        part for part in cubin.members(image) if part[:64].isascii() and not cubin.is_binary(part) and _is_ptx(part)
    ]


def variables(image: bytes) -> list[str]:
    """The symbols of its variables, but for those of compressed members."""
    declared = {name.decode() for text in _texts(image) for name in _PTX_VARIABLE.findall(text)}
    return sorted(declared.union(cubin.variables(image)))


def may_have_variables(image: bytes) -> bool:
    members = cubin.members(image)
    return bool(variables(image)) or not (_texts(image) or any(map(cubin.is_binary, members)))


def _heads(image: bytes, symbol: str) -> list[bytes]:
    """A function's declaration in each piece of PTX."""
    entry = re.compile(rb"\.entry\s+" + re.escape(symbol.encode()) + rb"\s*\([^{]*")
    return [found[0] for found in map(entry.search, _texts(image)) if found]


def required_block(image: bytes, symbol: str) -> tuple[int, ...] | None:
    """The block that a function must be launched with, if it says. Every function of Triton's does."""
    for member in cubin.members(image):
        if block := cubin.required_threads(cubin.function_info(member, symbol)):
            return block
    for head in _heads(image, symbol):
        if found := _PTX_BLOCK.search(head):
            return tuple(int(size or 1) for size in found.groups())
    return None


def ends_with_global_pointers(image: bytes, symbol: str, count: int) -> bool:
    """Whether a function's last parameters are declared `.ptr .global`, as Triton's pointers are and nvcc's are not."""
    declared = [cubin.global_pointers(cubin.function_info(member, symbol)) for member in cubin.members(image)]
    declared += [[b".global" in part for part in head.split(b".param")[1:]] for head in _heads(image, symbol)]
    return any(each[-count:] == [True] * count for each in declared)


# The next two read a Triton kernel's PTX, which its cubin holds too unless line information is off.


def uses_triton_shared_memory(image: bytes) -> bool:
    return re.search(rb"(?:,\s{0,8}|\[)global_smem\b", image) is not None


def uses_triton_scratch(image: bytes) -> bool:
    return b"tensormap.cp_fenceproxy" in image and b"global_smem" in image
