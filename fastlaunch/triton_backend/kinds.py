"""Tells the Cython reader what kind of thing each Python type is to Triton."""

import dataclasses
import enum
import functools
import sys
from collections.abc import Hashable
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable, TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from fastlaunch import _launch, torch_private
from fastlaunch._launch import Kind, Pointer, Reader

_ARRAY_MEMBERS = ("data_ptr", "__dlpack__", "__cuda_array_interface__", "__array_interface__", "__getattr__")
_GLUON = "triton.experimental.gluon.nvidia.hopper"


@functools.cache
def attach_torch() -> bool:
    """Have the core read tensors in C, if it can."""
    access = torch_private.tensor_access()
    if access is not None:
        _launch.attach_torch(*access)
    return access is not None


def _is_subclass(cls: type, module: str, name: str) -> bool:
    """Imports nothing: if the module has not been imported, nothing is an instance of its classes."""
    return issubclass(cls, getattr(sys.modules.get(module), name, ()))


def _reader_of(cls: type) -> Reader:
    if torch_private.has_plain_address(cls) and attach_torch():
        return Reader.TORCH_READER
    if cls is TensorWrapper and not (hasattr(cls, "base") or hasattr(cls, "dtype")):
        is_stock = getattr(vars(cls).get("data_ptr"), "__globals__", None) is vars(sys.modules[cls.__module__])
        return Reader.WRAPPER_READER if is_stock else Reader.NO_READER
    return Reader.DTYPE_READER if _is_subclass(cls, "torch", "dtype") else Reader.NO_READER


def is_record(cls: Any) -> bool:
    """Whether it is a frozen dataclass whose repr shows all of its fields and nothing else, and is no array."""
    shown = getattr(getattr(vars(cls).get("__repr__"), "__wrapped__", None), "__code__", None)
    if "__dataclass_fields__" not in vars(cls) or shown is None or shown.co_filename != "<string>":
        return False
    names = [field.name for field in dataclasses.fields(cls) if field.repr and field.compare]
    is_array = any(hasattr(cls, name) or name in names for name in _ARRAY_MEMBERS)
    settings = cls.__dataclass_params__
    return settings.frozen and settings.eq and names == list(cls.__dataclass_fields__) and not is_array


def _kind_of(cls: type, reader: Reader) -> Kind:
    if reader == Reader.TORCH_READER and torch_private.is_plain_tensor(cls):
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
        return Kind.RECORD
    if is_record(cls):
        return Kind.RECORD
    return Kind.CUPY if cls is getattr(sys.modules.get("cupy"), "ndarray", None) else Kind.OTHER


def classify(value: object) -> tuple[Kind, Hashable, Reader]:
    """The kind, a name under which the type enters keys, and the reader. Names keep no class alive."""
    cls = type(value)
    reader = _reader_of(cls)
    kind = _kind_of(cls, reader)
    fields = list(getattr(cls, "__dataclass_fields__", ())) if kind is Kind.RECORD else getattr(cls, "_fields", "")
    return kind, (kind, cls.__module__, cls.__qualname__, str(fields)), reader
