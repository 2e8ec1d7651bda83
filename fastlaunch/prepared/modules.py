"""`load` and `load_module`."""

import weakref
from collections.abc import Sequence
from typing import Any

from triton.compiler.compiler import CompiledKernel

from fastlaunch import errors
from fastlaunch.gpu import release
from fastlaunch.prepared import image, interfaces, names, signatures
from fastlaunch.prepared.base import Kernel, SharedByCopies
from fastlaunch.prepared.loaded import Dimensions, LoadedKernel, Options
from fastlaunch.prepared.resident import Copies
from fastlaunch.prepared.variables import Variable
from fastlaunch.triton_backend.configure import configure_core

_shared: weakref.WeakValueDictionary[bytes, Copies] = weakref.WeakValueDictionary()  # those with variables, by image


def _checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"expected the name of a kernel or a variable, got {type(name).__name__}")
    return name


def _kernel(copies: Copies, name: str, signature: Any, options: Options) -> Kernel:
    options = options.checked(_checked_name(name))
    try:
        declared = signatures.named(signature)
    except TypeError as error:
        raise errors.blame(error, name) from None
    resident = copies.on()
    symbol, function = resident.function(name)
    sizes = resident.parameter_sizes(symbol, function)
    interface = interfaces.from_signature(name, declared, copies.image, symbol, sizes, options.scratch)
    return LoadedKernel(copies, name, symbol, interface, options)


class Module(SharedByCopies):
    """Made by `load_module`. Its kernels share its variables, of which each device has a copy."""

    def __init__(self, copies: Copies) -> None:
        self._copies: Copies | None = copies
        self._made: weakref.WeakSet[Kernel] = weakref.WeakSet()

    def _open(self) -> Copies:
        copies = self._copies
        if copies is None:
            raise RuntimeError("the module has been closed")
        return copies

    @property
    def kernels(self) -> list[str]:
        """The names of its kernels, as in C++."""
        return sorted(names.shortest(self._open().on().symbols))

    @property
    def variables(self) -> list[str]:
        """The names of its `__device__` and `__constant__` variables. A compressed fatbin does not show them."""
        return sorted(names.shortest(image.variables(self._open().image)))

    def kernel(
        self, name: str, signature: signatures.Signature, block: Dimensions | None = None, **options: Any
    ) -> Kernel:
        """The arguments are those of `load`. The kernel keeps the binary loaded."""
        made = _kernel(self._open(), name, signature, Options(block, **options))
        self._made.add(made)
        return made

    def variable(self, name: str, dtype: Any, shape: int | Sequence[int] | None = None) -> Variable:
        """The current device's copy, as an array of a NumPy dtype or a ctypes class. It is flat without a `shape`."""
        return Variable(self._open().on(), _checked_name(name), dtype, shape)

    def close(self) -> None:
        """Close its kernels, and unload it unless a variable or a CUDA graph still needs it."""
        self._copies = None
        for kernel in list(self._made):
            kernel.close()
        release.flush()

    def __enter__(self) -> "Module":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load_module(cubin_or_ptx: image.ImageSource) -> Module:
    """Load a cubin, a fatbin or PTX, given as bytes, text or a path. Each call makes a copy with its own variables."""
    configure_core()
    copies = Copies("a module", image.read(cubin_or_ptx))
    copies.on()
    return Module(copies)


def _load_compiled(compiled: Any) -> Kernel:
    metadata = compiled.metadata
    options = Options(
        shared_memory=metadata.shared,
        cluster=metadata.num_ctas,
        cooperative=metadata.launch_cooperative_grid,
        launch_pdl=metadata.launch_pdl,
        scratch=metadata.global_scratch_size,
    )
    copies = Copies(compiled.name, image.read(compiled.kernel))
    resident, interface = copies.on(), interfaces.from_compiled(compiled)
    sizes = resident.parameter_sizes(*resident.function(compiled.name))
    if sizes != interface.layout.sizes:
        raise ValueError(f"{compiled.name}: its parameters have {sizes} bytes, not {interface.layout.sizes}")
    return LoadedKernel(copies, compiled.name, compiled.name, interface, options.checked(compiled.name))


def load(
    cubin_or_ptx: Any,
    name: str | None = None,
    signature: signatures.Signature | None = None,
    block: Dimensions | None = None,
    *,
    shared_memory: int = 0,
    cluster: Dimensions = 1,
    cooperative: bool = False,
    launch_pdl: bool = False,
    scratch: int = 0,
) -> Kernel:
    """Load Triton's CompiledKernel, or the kernel `name` from a cubin, a fatbin or PTX given as bytes, text or a path.

    `signature` gives each parameter's type as Triton names it ("i32", "fp32", "*fp16", "*void"), or as a NumPy dtype or
    a ctypes class, and is checked against the binary. Grids count blocks. `scratch` is the global scratch per block of
    a Triton binary, in bytes. Kernels that are open at once and come from the same binary share its variables.
    """
    configure_core()
    options = Options(block, shared_memory, cluster, cooperative, launch_pdl, scratch)
    if isinstance(cubin_or_ptx, CompiledKernel):
        if (name, signature, options) != (None, None, Options()):
            raise TypeError(f"{cubin_or_ptx.name}: a CompiledKernel has its own name, signature and options")
        return _load_compiled(cubin_or_ptx)
    if name is None or signature is None:
        raise TypeError("load() needs a name and a signature, unless it is given a CompiledKernel")
    try:
        data = image.read(cubin_or_ptx)
    except ValueError as error:
        raise errors.blame(error, name) from None
    copies = Copies(name, data)
    if image.may_have_variables(data):
        copies = _shared.setdefault(data, copies)
    return _kernel(copies, name, signature, options)
