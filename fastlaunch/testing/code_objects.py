"""The recording HIP runtime's reading of an AMD code object: an ELF file with its kernels described in a note."""

import hashlib
import io
import struct
from typing import Any

from fastlaunch.testing.images import Image

_METADATA = 32  # NT_AMDGPU_METADATA
# MessagePack's tags that are followed by a number: its format, and what it is or is the length of.
_SIZED = {
    **{0xCC + at: (form, int) for at, form in enumerate("BHIQbhiq")},
    **{0xD9 + at: (form, str) for at, form in enumerate("BHI")},
    **{0xDC + at: (form, list) for at, form in enumerate("HI")},
    **{0xDE + at: (form, dict) for at, form in enumerate("HI")},
}
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}


def _unpack(stream: io.BytesIO) -> Any:
    """The part of MessagePack that LLVM writes."""
    (tag,) = stream.read(1)
    if tag in _CONSTANTS:
        return _CONSTANTS[tag]
    if tag in _SIZED:
        form, kind = _SIZED[tag]
        (number,) = struct.unpack(f">{form}", stream.read(struct.calcsize(form)))
    else:
        first, kind = next(each for each in ((0xA0, str), (0x90, list), (0x80, dict), (0, int)) if tag >= each[0])
        number = tag - first
    if kind is int or kind is str:
        return number if kind is int else stream.read(number).decode()
    parts = [_unpack(stream) for _ in range(number * (1 + (kind is dict)))]
    return parts if kind is list else dict(zip(parts[::2], parts[1::2], strict=True))


def metadata(image: Image) -> dict[str, Any]:
    notes = io.BytesIO(image.sections[".note"])
    while True:
        name_size, size, kind = struct.unpack("3I", notes.read(12))
        notes.read(name_size + -name_size % 4)
        body = notes.read(size + -size % 4)
        if kind == _METADATA:
            return dict(_unpack(io.BytesIO(body)))


def digest(image: Image) -> str:
    """Of what runs: the debug sections name files and lines."""
    return hashlib.sha1(image.sections[".text"] + image.sections[".note"]).hexdigest()
