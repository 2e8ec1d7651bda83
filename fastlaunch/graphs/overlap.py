"""Lets a graph's Triton kernels be launched while their predecessors still run, which hides the gap between the two.

That is CUDA's programmatic dependent launch. The kernel must itself wait for its predecessors, so its PTX is assembled
again with that wait as the first instruction. The second lets its successors be launched in turn.
"""

import re
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from triton.compiler.compiler import CompiledKernel, make_backend

from fastlaunch import cubin
from fastlaunch._launch import Packed
from fastlaunch.gpu import binary, device, release
from fastlaunch.gpu.api import call

PROGRAMMATIC = 6  # the launch attribute
_PROLOGUE = "griddepcontrol.wait; griddepcontrol.launch_dependents;"
_BODY = re.compile(r"^\.visible \.entry [^{]*\{", re.MULTILINE)
_FIRST_DRIVER = 12030  # whose graphs have such edges
_MOST_PTX = 100_000  # characters. A longer kernel takes long to assemble, and has little to gain.


class Variant:
    """A kernel with the prologue, loaded."""

    def __init__(self, compiled: Any, image: bytes) -> None:
        module, self.function, *_ = binary.load(compiled.name, image, compiled.metadata.shared, device.current())
        release.when_collected(self, binary.unload, module)


_variants: weakref.WeakKeyDictionary[Any, Variant | None] = weakref.WeakKeyDictionary()


def _can_overlap(packed: Packed) -> bool:
    compiled = packed.owner
    if not isinstance(compiled, CompiledKernel) or not set(packed.attribute_ids) <= {PROGRAMMATIC}:
        return False
    return compiled.metadata.target.arch >= 90 and 0 < len(compiled.asm.get("ptx", "")) <= _MOST_PTX


def _assemble(compiled: Any) -> bytes | None:
    """None unless the result has the kernel's instructions and two more: fusing others would change its rounding."""
    backend, metadata = make_backend(compiled.metadata.target), compiled.metadata
    source = _BODY.sub(lambda header: header[0] + _PROLOGUE, compiled.asm["ptx"])
    image: bytes = backend.make_cubin(source, metadata._asdict(), metadata, metadata.target.arch)
    before, after = (cubin.opcodes(each, compiled.name) for each in (compiled.kernel, image))
    return image if before <= after and after.total() == before.total() + 2 else None


def variants_for(launches: Iterable[Packed]) -> dict[Any, Variant]:
    """By the launch's owner, for those that can have one. Not to be called during a capture."""
    owners = {packed.owner for packed in launches if _can_overlap(packed)}
    new = [compiled for compiled in owners if compiled not in _variants]
    if new and call("cuDriverGetVersion") < _FIRST_DRIVER:
        return {}
    with ThreadPoolExecutor() as pool:
        for compiled, image in zip(new, pool.map(_assemble, new), strict=True):
            _variants.setdefault(compiled, Variant(compiled, image) if image else None)
    return {compiled: variant for compiled in owners if (variant := _variants[compiled])}
