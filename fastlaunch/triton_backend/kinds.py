"""Tells the Cython reader what kind of thing each Python type is to Triton."""

import dataclasses
import enum
import functools
import sys
from collections.abc import Hashable

import triton.language as tl
from triton.runtime.jit import JITCallable
from triton.tools.tensor_descriptor import TensorDescriptor

from fastlaunch import _launch, torch_private
from fastlaunch._launch import Kind, Pointer

_GLUON = "triton.experimental.gluon.nvidia.hopper"


@functools.cache
def _can_read_torch() -> bool:
    access = torch_private.tensor_access()
    if access is not None:
        _launch.attach_torch(*access)
    return access is not None


def _is_subclass(cls: type, module: str, name: str) -> bool:
    """Imports nothing: if the module has not been imported, nothing is an instance of its classes."""
    return issubclass(cls, getattr(sys.modules.get(module), name, ()))


def _kind_of(cls: type) -> Kind:
    if torch_private.is_plain_tensor(cls) and _can_read_torch():
        return Kind.TENSOR
    by_base = {
        Pointer: Kind.POINTER,
        tuple: Kind.TUPLE,
        tl.constexpr: Kind.CONSTEXPR,
        JITCallable: Kind.FUNCTION,
        TensorDescriptor: Kind.DESCRIPTOR,
        enum.Enum: Kind.ENUM,
    }
    for base, kind in by_base.items():
        if issubclass(cls, base):
            return kind
    if cls is tl.dtype:
        return Kind.DTYPE
    if _is_subclass(cls, _GLUON, "TensorDescriptorIm2Col"):
        return Kind.IM2COL_DESCRIPTOR
    if _is_subclass(cls, _GLUON, "TensorDescriptor"):
        return Kind.GLUON_DESCRIPTOR
    if dataclasses.is_dataclass(cls) and cls.__module__.startswith("triton.") and cls.__module__.endswith("_layouts"):
        return Kind.LAYOUT
    return Kind.CUPY if cls is getattr(sys.modules.get("cupy"), "ndarray", None) else Kind.OTHER


def classify(value: object) -> tuple[Kind, Hashable]:
    """The kind, and a name under which the type enters keys. Names keep no class alive."""
    cls = type(value)
    kind = _kind_of(cls)
    return kind, (kind, cls.__module__, cls.__qualname__, str(getattr(cls, "_fields", "")))
