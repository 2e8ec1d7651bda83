"""Reads the little of a cubin's ELF structure that the driver does not report, or does not check.

The driver is given no length and trusts every header, so a damaged binary can crash it. Everything here raises
ValueError instead.
"""

import collections
import struct
from collections.abc import Iterator
from typing import NamedTuple

_ELF, _FATBIN = b"\x7fELF", struct.pack("<I", 0xBA55ED50)
_CUDA_MACHINE = 190
_CUBIN_MEMBER, _COMPRESSED = 2, 0xF000  # a kind and flags of a fatbin's member
_SYMBOLS, _STRINGS, _NO_BITS = 2, 3, 8  # kinds of section; the last takes no room in the file
_ENTRY_SIZES = {_SYMBOLS: 24, 4: 24, 9: 16}  # the other two hold relocations
_RESERVED_INDEX = 0xFF00  # from here on, a symbol's section index has a special meaning
_VARIABLE_TYPES = (1, 13)  # of a symbol: STT_OBJECT and STT_CUDA_OBJECT
_SIZED = 4  # the format of an .nv.info record whose header gives the length of its value
_REQUIRED_THREADS, _PARAMETER, _WIDE_PARAMETER = 0x10, 0x17, 0x45
_OPCODE, _NOP = 0xFFF, 0x918  # a mask for an instruction, and a value
_GLOBAL_SPACE = 4


class _Section(NamedTuple):
    name: str
    kind: int
    link: int
    alignment: int
    entry_size: int
    start: int
    data: memoryview


def is_binary(image: bytes) -> bool:
    return image.startswith((_ELF, _FATBIN))


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(f"the binary is damaged: {fault}")


def _within(image: bytes, start: int, size: int) -> memoryview:
    if start + size > len(image):
        raise ValueError(f"the binary is truncated: it has {len(image)} bytes, and refers to {start + size}")
    return memoryview(image)[start : start + size]


def _string(image: bytes, table: int, size: int, at: int) -> str:
    end = image.find(b"\0", table + at, table + size)
    _require(end >= 0, "a name lies outside its table")
    return image[table + at : end].decode(errors="replace")


def _sections(image: bytes) -> list[_Section]:
    table, entry_size, count, names_at = struct.unpack("<Q10xHHH", _within(image, 40, 24))
    _require(entry_size == 64 and names_at < count, "it has no section names")
    headers = list(struct.iter_unpack("<II16xQQI4xQQ", _within(image, table, 64 * count)))
    _, kind, names, names_size, *_ = headers[names_at]
    _require(kind == _STRINGS and _within(image, names, names_size), "it has no section names")
    found = []
    for name, kind, start, size, *rest in headers:
        data = _within(image, start, size) if kind != _NO_BITS else memoryview(b"")
        found.append(_Section(_string(image, names, names_size, name), kind, rest[0], rest[1], rest[2], start, data))
    return found


def _symbols(image: bytes, sections: list[_Section]) -> Iterator[tuple[str, int, int]]:
    """The name, the type and the section index of each."""
    for table in sections:
        if table.kind == _SYMBOLS:
            names = sections[table.link]
            _require(names.kind == _STRINGS, "its symbols have no names")
            for name, flags, index in struct.iter_unpack("<IBxH16x", table.data):
                yield _string(image, names.start, len(names.data), name), flags & 15, index


def _is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1


def _check_segments(image: bytes) -> None:
    table, entry_size, count = struct.unpack("<Q14xHH", _within(image, 32, 26))
    _require(count == 0 or entry_size == 56, "its segment headers have the wrong size")
    for kind, start, size, room, alignment in struct.iter_unpack("<I4xQ16xQQQ", _within(image, table, 56 * count)):
        _require(kind and _is_power_of_two(alignment) and size <= room, "a segment header is invalid")
        _within(image, start, size)


def _check_cubin(image: bytes) -> None:
    wide, little, machine = struct.unpack("<4xBB12xH", _within(image, 0, 64)[:20])
    if (wide, little, machine) != (2, 1, _CUDA_MACHINE):
        raise ValueError("the binary is an ELF file, but not a cubin: compile with -cubin, -fatbin or -ptx")
    _check_segments(image)
    sections = _sections(image)
    for section in sections[1:]:
        is_valid = section.kind and section.link < len(sections) and _is_power_of_two(section.alignment)
        if entry_size := _ENTRY_SIZES.get(section.kind):
            is_valid = is_valid and section.entry_size == entry_size and len(section.data) % entry_size == 0
        _require(is_valid, f"the header of section {section.name!r} is invalid")
    _require(sum(section.kind == _SYMBOLS for section in sections) == 1, "it has no symbol table")
    for name, _, index in _symbols(image, sections):
        _require(index < len(sections) or index >= _RESERVED_INDEX, f"the symbol {name!r} is in no section")
    for section in sections:
        if section.name.startswith(".nv.info."):
            parameter_sizes(bytes(section.data))
            required_threads(bytes(section.data))


def members(image: bytes) -> list[bytes]:
    """What a fatbin holds: cubins and PTX, which may be compressed. Anything else is its own only member."""
    if not image.startswith(_FATBIN):
        return [image]
    at, size = struct.unpack("<HQ", _within(image, 6, 10))
    _within(image, at, size)
    found, end = [], at + size
    _require(at >= 16 and size, "the fatbin is empty")
    while at < end:
        kind, header, size, compressed, flags = struct.unpack("<H2xIQI20xQ", _within(image, at, 48))
        _require(kind and header >= 48 and at + header + size <= end, "a header in the fatbin is invalid")
        found.append(image[at + header : at + header + size])
        if flags & _COMPRESSED:  # nothing ends in a long run of zeros once it is compressed
            _require(any(found[-1][: compressed or size][-64:]), "a member of the fatbin ends in zeros")
        else:
            _require(kind != _CUBIN_MEMBER or found[-1].startswith(_ELF), "a member of the fatbin is no cubin")
        at += header + size
    return found


def _cubins(image: bytes) -> list[bytes]:
    return [member for member in members(image) if member.startswith(_ELF)]


def check(image: bytes) -> None:
    """Raises ValueError unless the structure of a cubin, or of a fatbin and its uncompressed cubins, is sound."""
    for member in _cubins(image):
        _check_cubin(member)


def variables(image: bytes) -> list[str]:
    """The symbols of the `__device__` and `__constant__` variables, in an image that has passed `check`."""
    found = set()
    for member in _cubins(image):
        for name, kind, index in _symbols(member, _sections(member)):
            if kind in _VARIABLE_TYPES and index and not name.startswith((".", "$", "__nv_reserved")):
                found.add(name)
    return sorted(found)


def _section(image: bytes, name: str) -> bytes:
    sections = _sections(image) if image.startswith(_ELF) else []
    return next((bytes(section.data) for section in sections if section.name == name), b"")


def function_info(image: bytes, name: str) -> bytes:
    """What a cubin says about a function. Empty for anything else."""
    return _section(image, f".nv.info.{name}")


def opcodes(image: bytes, name: str) -> collections.Counter[int]:
    """How many instructions of each kind a function has, without padding. From Volta on, each has 16 bytes."""
    found = (first & _OPCODE for (first,) in struct.iter_unpack("<H14x", _section(image, f".text.{name}")))
    return collections.Counter(opcode for opcode in found if opcode != _NOP)


def _records(info: bytes, *attributes: int) -> Iterator[tuple[int, bytes]]:
    """Those with one of the attributes, each of which has a value of 12 bytes."""
    at = 0
    while at + 4 <= len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        size = size if form == _SIZED else 0
        _require(at + 4 + size <= len(info) and (size == 12 or attribute not in attributes), "a record is cut short")
        if attribute in attributes:
            yield attribute, info[at + 4 : at + 16]
        at += 4 + size


def _parameters(info: bytes) -> list[tuple[int, int]]:
    """The size of each, and the state space that it is declared to point to."""
    found = {}
    for attribute, value in _records(info, _PARAMETER, _WIDE_PARAMETER):
        _, ordinal, _, flags = struct.unpack("<IHHI", value)
        size, space = (flags >> 18, flags >> 8) if attribute == _PARAMETER else (flags & 0xFFFF, flags >> 24)
        found[ordinal] = size, space & 15
    return [found[ordinal] for ordinal in sorted(found)]


def parameter_sizes(info: bytes) -> list[int]:
    return [size for size, _ in _parameters(info)]


def global_pointers(info: bytes) -> list[bool]:
    """Whether each parameter is declared `.ptr .global`."""
    return [space == _GLOBAL_SPACE for _, space in _parameters(info)]


def required_threads(info: bytes) -> tuple[int, ...] | None:
    """The block that the function must be launched with, if it says."""
    return next((struct.unpack("<3I", value) for _, value in _records(info, _REQUIRED_THREADS)), None)
