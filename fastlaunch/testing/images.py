"""The recording driver's own reading of a cubin. It shares nothing with `fastlaunch.cubin`, which it is a check on."""

import ctypes
import dataclasses
import hashlib
import math

_U16, _U32, _U64 = ctypes.c_uint16, ctypes.c_uint32, ctypes.c_uint64
_HAS_NO_BYTES = 8  # SHT_NOBITS
_FATBIN, _CUBIN_ENTRY = b"\x50\xed\x55\xba", 2
_OBJECT, _FUNCTION, _IS_KERNEL = 1, 2, 0x10  # STT_OBJECT, STT_FUNC, STO_CUDA_ENTRY
_HAS_PAYLOAD = 4  # EIFMT_SVAL
_REQUIRED_THREADS, _PARAMETER, _LARGE_PARAMETER = 0x10, 0x17, 0x45  # EIATTR_REQNTID, _KPARAM_INFO, _KPARAM_INFO_V2


class _Header(ctypes.Structure):
    _fields_ = (
        ("ident", ctypes.c_uint8 * 16),
        *((name, _U64) for name in ("type_machine_version", "entry", "phoff", "shoff")),
        ("flags", _U32),
        *((name, _U16) for name in ("ehsize", "phentsize", "phnum", "shentsize", "shnum", "shstrndx")),
    )


class _Section(ctypes.Structure):
    _fields_ = (("name", _U32), ("type", _U32), *((name, _U64) for name in ("flags", "address", "offset", "size")))


class _Symbol(ctypes.Structure):
    _fields_ = (
        *(("name", _U32), ("info", ctypes.c_uint8), ("other", ctypes.c_uint8)),
        *(("section", _U16), ("value", _U64), ("size", _U64)),
    )


@dataclasses.dataclass(frozen=True)
class Image:
    """A loaded cubin."""

    arch: int
    sections: dict[str, bytes]
    section_names: list[str]

    @staticmethod
    def cubin_at(address: int) -> int | None:
        """Where the cubin is: a fatbin's first, if that is not compressed. None for what cannot be loaded."""
        if ctypes.string_at(address, 4) == _FATBIN and _U16.from_address(address + 16).value == _CUBIN_ENTRY:
            address += 16 + _U32.from_address(address + 20).value
        return address if ctypes.string_at(address, 4) == b"\x7fELF" else None

    @classmethod
    def at(cls, address: int) -> "Image":
        """Like the driver, this is given no length, and trusts the headers."""
        header = _Header.from_address(address)
        table = [_Section.from_address(address + header.shoff + at * header.shentsize) for at in range(header.shnum)]
        names = address + table[header.shstrndx].offset
        listed = [ctypes.string_at(names + entry.name).decode(errors="replace") for entry in table]
        sections = {
            name: ctypes.string_at(address + entry.offset, entry.size)
            for name, entry in zip(listed, table, strict=True)
            if entry.type != _HAS_NO_BYTES
        }
        arch = (header.flags >> 8 if header.ident[8] >= 8 else header.flags) & 0xFF  # by ABI version
        return cls(arch, sections, listed)

    def _symbols(self, kind: int) -> dict[str, _Symbol]:
        table, names = self.sections[".symtab"], self.sections[".strtab"]
        symbols = (_Symbol * (len(table) // ctypes.sizeof(_Symbol))).from_buffer_copy(table)
        found = [symbol for symbol in symbols if symbol.info & 15 == kind and symbol.section]
        return {names[symbol.name :].partition(b"\0")[0].decode(errors="replace"): symbol for symbol in found}

    def kernels(self) -> list[str]:
        return [name for name, symbol in self._symbols(_FUNCTION).items() if symbol.other & _IS_KERNEL]

    def initial_value(self, variable: str) -> bytes | None:
        symbol = self._symbols(_OBJECT).get(variable)
        if symbol is None:
            return None
        data = self.sections.get(self.section_names[symbol.section], b"")
        return data[symbol.value :][: symbol.size].ljust(symbol.size, b"\0")

    def digest(self) -> str:
        """Of what runs: the debug sections name files and lines."""
        code = (data for name, data in self.sections.items() if name.startswith((".text.", ".nv.info.")))
        return hashlib.sha1(b"".join(code)).hexdigest()

    def describe(self, function: str) -> tuple[list[int], int]:
        """The size of each parameter, and the most threads of a block."""
        words = list(memoryview(self.sections.get(f".nv.info.{function}", b"")).cast("I"))
        parameters, threads = {}, 1024
        while words:
            head = words.pop(0)
            count = (head >> 16) // 4 if head & 0xFF == _HAS_PAYLOAD else 0
            attribute, payload, words = head >> 8 & 0xFF, words[:count], words[count:]
            if attribute == _REQUIRED_THREADS:
                threads = math.prod(payload)
            elif attribute in (_PARAMETER, _LARGE_PARAMETER):
                parameters[payload[1] & 0xFFFF] = payload[2] >> 18 if attribute == _PARAMETER else payload[2] & 0xFFFF
        return [parameters[ordinal] for ordinal in range(len(parameters))], threads
