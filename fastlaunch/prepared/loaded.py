"""`load`: a handle for a binary from any compiler."""

import inspect
import math
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from triton.runtime import _allocation

from fastlaunch import counting, cubin
from fastlaunch._launch import LaunchSpec, ParamLayout, Scratch
from fastlaunch.gpu import api, binary, device
from fastlaunch.prepared.base import Binary, Kernel
from fastlaunch.triton_backend.configure import configure_core
from fastlaunch.triton_backend.dispatcher import Source

_TRITON_SCRATCH_POINTERS = 2
_SCRATCH_ALIGNMENT = 128


class Module(SimpleNamespace):
    """Unloaded when the last launch that needs it lets go."""


def _read_image(source: bytes | str | os.PathLike[str]) -> bytes:
    if isinstance(source, str) and ".version" in source and "\n" in source:
        return source.encode()
    if isinstance(source, str | os.PathLike):
        return Path(source).read_bytes()
    if not isinstance(source, bytes | bytearray | memoryview):
        raise TypeError(f"expected a cubin or PTX as bytes, text or a path, got {type(source).__name__}")
    return bytes(source)


def _three(dimensions: int | Sequence[int], what: str) -> tuple[int, ...]:
    given = (dimensions,) if isinstance(dimensions, int) else tuple(dimensions)
    if not 1 <= len(given) <= 3 or not all(isinstance(size, int) and size > 0 for size in given):
        raise ValueError(f"{what} must be one to three positive ints, not {dimensions!r}")
    return (*given, 1, 1)[:3]


class LoadedKernel(Kernel):
    def __init__(self, image: bytes, name: str, signature: dict[str, str], options: dict[str, Any]) -> None:
        super().__init__(name, None, counting.counters_for(name))
        self.stats_name, self._signature, self._options, self._image = name, signature, options, image
        self._shared, self._threads = options["shared_memory"], math.prod(options["block"])
        self._parameters = {key: inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD) for key in signature}
        if cubin.is_binary(image):
            self._required = cubin.required_threads(cubin.function_info(image, name))
        elif b".version" in image and b".target" in image:
            self._required = options["block"] if b".reqntid" in image else None
        else:
            raise ValueError(f"{name}: the binary is not a cubin, a fatbin or PTX")
        if self._required not in (None, options["block"]):
            raise ValueError(f"{name}: the binary was compiled for block {self._required}, not {options['block']}")
        api.start()
        self._loaded()

    def _load(self, index: int) -> tuple[LaunchSpec, Module]:
        options, limit = self._options, device.attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        if not 0 <= self._shared <= limit:
            raise ValueError(f"{self.name}: shared_memory must be 0 to {limit} bytes, not {self._shared}")
        handle, function, _, _, most_threads = binary.load(self.name, self._image, self._shared, index)
        module = Module(function=function)
        weakref.finalize(module, binary.unload, handle).atexit = False
        if self._threads > most_threads:
            raise ValueError(f"{self.name}: a block has at most {most_threads} threads, not {self._threads}")
        hidden = self._check_signature(function)
        attributes = binary.launch_attributes(
            function, self._shared, options["cluster"], options["cooperative"], options["launch_pdl"]
        )
        layout = ParamLayout(self.name, self._signature, hidden, typed=True)
        scratch = Scratch(options["scratch"], _SCRATCH_ALIGNMENT, _allocation._allocator)
        shape = options["block"], self._shared, attributes
        return LaunchSpec(layout, function, index, *shape, hidden=hidden, scratch=scratch), module

    def _check_signature(self, function: int) -> int:
        """Returns how many pointers the binary takes after its arguments."""
        given = ParamLayout(self.name, self._signature, typed=True).sizes
        real = binary.parameter_sizes(function, cubin.function_info(self._image, self.name))
        if real is None:
            raise RuntimeError(f"{self.name}: checking a signature needs a driver for CUDA 12.4 or later")
        # Triton's binaries, which fix their block size, end with two scratch pointers that a signature may leave out.
        if self._required is not None and real == given + [8] * _TRITON_SCRATCH_POINTERS:
            return _TRITON_SCRATCH_POINTERS
        if real != given:
            raise ValueError(
                f"{self.name}: the signature does not match the binary: it has {len(given)} parameters of {given} "
                f"bytes, and the binary {len(real)} of {real}"
            )
        if self._options["scratch"]:
            raise ValueError(f"{self.name}: scratch is for a Triton binary whose signature leaves its scratch out")
        return 0

    def _inner_call(self, sources: dict[str, Any], positional: int) -> tuple[list[Source], dict[str, Source]]:
        return list(sources.values()), {}

    def _grid_arguments(self, values: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self._parameters, values, strict=True))

    def _binary(self) -> Binary:
        is_binary = cubin.is_binary(self._image)
        return Binary(
            signature=dict(self._signature),
            options=dict(self._options),
            ptx=None if is_binary else self._image.rstrip(b"\0").decode(errors="replace"),
            cubin=self._image if is_binary else None,
            function=self._loaded()[1].function,
            threads=self._threads,
            shared_memory=self._shared,
            scratch=self._options["scratch"],
            known_arguments={},
        )


def load(
    cubin_or_ptx: bytes | str | os.PathLike[str],
    name: str,
    signature: Sequence[str] | Mapping[str, str],
    block: int | Sequence[int],
    *,
    shared_memory: int = 0,
    cluster: int | Sequence[int] = 1,
    cooperative: bool = False,
    launch_pdl: bool = False,
    scratch: int = 0,
) -> Kernel:
    """Load the function `name` from a cubin, a fatbin or PTX, given as bytes, text or a path.

    `signature` gives each parameter's type as Triton names it ("i32", "fp32", "*fp16", "*void"), and is checked
    against the binary. Grids count blocks. `scratch` is the global scratch per block of a Triton binary, in bytes.
    """
    configure_core()
    named = dict(signature) if isinstance(signature, Mapping) else {f"arg{i}": t for i, t in enumerate(signature)}
    if isinstance(signature, str) or not all(isinstance(declared, str) for declared in named.values()):
        raise TypeError(f"{name}: the signature must be a list of types, such as ['*fp32', 'i32']")
    options = {
        "block": _three(block, f"{name}: block"),
        "shared_memory": shared_memory,
        "cluster": _three(cluster, f"{name}: cluster"),
        "cooperative": cooperative,
        "launch_pdl": launch_pdl,
        "scratch": scratch,
    }
    return LoadedKernel(_read_image(cubin_or_ptx), name, named, options)
