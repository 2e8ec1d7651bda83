"""Reads the little of a cubin's ELF structure that the driver does not report, or does not check."""

import struct
from collections.abc import Iterator

_ELF, _FATBIN = b"\x7fELF", struct.pack("<I", 0xBA55ED50)
_NO_BITS = 8  # a section that takes no room in the file
_SIZED = 4  # the format of an .nv.info record whose header gives the length of its value
_REQUIRED_THREADS, _PARAMETER, _WIDE_PARAMETER = 0x10, 0x17, 0x45


def is_binary(image: bytes) -> bool:
    return image.startswith((_ELF, _FATBIN))


def _within(image: bytes, start: int, size: int) -> bytes:
    if start + size > len(image):
        raise ValueError(f"the binary is truncated: it has {len(image)} bytes, and refers to {start + size}")
    return image[start : start + size]


def sections(image: bytes) -> dict[str, bytes]:
    """Raises ValueError for a truncated binary, past whose end the driver would read. A fatbin has no sections."""
    if image.startswith(_FATBIN):
        header, size = struct.unpack("<HQ", _within(image, 6, 10))
        _within(image, header, size)
        return {}
    programs, table, _, _, program_size, program_count, entry_size, count, names_at = struct.unpack(
        "<QQIHHHHHH", _within(image, 32, 32)
    )
    _within(image, programs, program_size * program_count)
    headers = [struct.unpack("<II16xQQ", _within(image, table + index * entry_size, 40)) for index in range(count)]
    contents = [b"" if kind == _NO_BITS else _within(image, start, size) for _, kind, start, size in headers]
    if names_at >= count:
        raise ValueError("the binary is damaged: it has no section names")
    names = [contents[names_at][header[0] :].partition(b"\0")[0].decode(errors="replace") for header in headers]
    return dict(zip(names, contents, strict=True))


def function_info(image: bytes, name: str) -> bytes:
    """What a cubin says about a function. Empty for a fatbin or PTX."""
    return sections(image).get(f".nv.info.{name}", b"") if is_binary(image) else b""


def _records(info: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + 4 <= len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        size = size if form == _SIZED else 0
        yield attribute, info[at + 4 : at + 4 + size]
        at += 4 + size


def parameter_sizes(info: bytes) -> list[int]:
    sizes = {}
    for attribute, value in _records(info):
        if attribute in (_PARAMETER, _WIDE_PARAMETER):
            _, ordinal, _, flags = struct.unpack("<IHHI", value)
            sizes[ordinal] = flags >> 18 if attribute == _PARAMETER else flags & 0xFFFF
    return [sizes[ordinal] for ordinal in sorted(sizes)]


def required_threads(info: bytes) -> tuple[int, ...] | None:
    """The block that the function must be launched with, if it says."""
    return next((struct.unpack("<3I", value) for key, value in _records(info) if key == _REQUIRED_THREADS), None)
