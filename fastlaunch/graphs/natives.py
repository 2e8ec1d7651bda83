"""Which native functions and classes are known to be harmless. Any other refuses a recording.

Harmless means that it reads and changes nothing but its arguments, and that equal arguments give equal results.
"""

import dataclasses
import functools
import re
import sys
import threading
import types
from typing import Any

import torch

from fastlaunch.torch_private import flags as torch_flags
from fastlaunch.torch_private import internals

# Guarded by value.
VALUE_TYPES = frozenset([int, float, complex, str, bytes, range, slice, torch.device, torch.finfo, torch.iinfo])
LOCKS = type(threading.Lock()), type(threading.RLock())
"""A replay holds those that its call could reach."""
# Never change, and are guarded by identity.
_CONSTANT_TYPES = (
    *(
        type(None),
        bool,
        type(...),
        type(NotImplemented),
        types.CodeType,
        types.GenericAlias,
        types.UnionType,
        re.Pattern,
    ),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType),
    *(torch.dtype, torch.layout, torch.memory_format, torch.qscheme),
)
_CONSTANT_TYPE_NAMES = (
    "_tuplegetter",
    "_abc_data",
    "TypeVar",
    "ParamSpec",
    "Union",
    "_CudaDeviceProperties",
    "itemgetter",
    "_VariableFunctionsClass",
    "sentinel",
    "lazy_import",
)

_FUNCTIONS = {
    "builtins": """
        abs all any ascii bin callable chr divmod format hex isinstance issubclass iter len max min next oct ord pow
        repr round sorted sum
    """,
    "_abc": "_abc_instancecheck _abc_subclasscheck",
    "_collections": "_count_elements",
    "_functools": "reduce",
    "_struct": "calcsize pack unpack",
    "_typing": "_idfunc",
    "_warnings": "warn",  # showing one runs other native code, and the filters are guarded
    "posix": "fspath",
    "sys": "intern",
}
_MODULES = ("math", "math.integer", "cmath", "_operator", "_bisect", "_heapq")
_CLASS_MODULES = ("builtins", "collections", "_collections", "itertools", "types", "typing", "re", "_abc", "weakref")
_CLASSES = ("partial", "_lru_cache_wrapper", "itemgetter", "ContextVar", "Token")
# These read attributes that no instruction names.
_REFLECTIVE_METHODS = ("__reduce__", "__reduce_ex__", "__getstate__", "__dir__", "__subclasses__", "__sizeof__")
_NATIVE_MEMBERS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_HEAP_TYPE = 1 << 9
_memoize: Any = functools.cache  # whose annotations do not take a class for hashable


def is_native_class(cls: type) -> bool:
    members = vars(cls).values()
    return not cls.__flags__ & _HEAP_TYPE or any(
        (type(member) in _NATIVE_MEMBERS and member.__objclass__ is cls)
        or (type(member) is types.BuiltinFunctionType and member.__self__ is cls)
        or type(member).__name__ == "instancemethod"
        for member in members
    )


@_memoize
def native_base(cls: type) -> Any:
    """The class that decides what an instance holds beside its attributes."""
    return next(base for base in cls.__mro__ if base.__name__ != "Generic" and is_native_class(base))


@_memoize
def slots_of(cls: type) -> list[Any]:
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


def forget_classes() -> None:
    """A class can lead to a module's weights, as those do that torch makes to parametrize one."""
    native_base.cache_clear()
    slots_of.cache_clear()


def is_torchs(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in ("torch", "pybind11_builtins")


def is_constant(value: object) -> bool:
    cls = type(value)
    if cls in (object, dataclasses.Field) or internals.is_registered_operator(value):
        return True
    base = native_base(cls)
    is_numpy_scalar = issubclass(base, getattr(sys.modules.get("numpy"), "number", ()))
    is_native_enum = is_torchs(base) and hasattr(base, "__members__")
    return base in _CONSTANT_TYPES or base.__name__ in _CONSTANT_TYPE_NAMES or is_numpy_scalar or is_native_enum


def is_worth_keeping(value: object) -> bool:
    """Whether keeping it alive costs nothing."""
    return is_value(value) or is_constant(value) or isinstance(value, type | types.BuiltinFunctionType)


def is_value(value: object) -> bool:
    """Whether it is guarded by equality."""
    if type(value) is tuple:
        return all(part is None or type(part) is bool or is_value(part) for part in value)
    return type(value) in VALUE_TYPES


def is_harmless_class(cls: type) -> bool:
    """Whether code may have a native class. Calling it gives an object whose methods are judged as they are called."""
    if is_torchs(cls):
        return internals.is_harmless_class(cls)
    numpy = sys.modules.get("numpy")
    is_numpys = numpy is not None and issubclass(cls, numpy.ndarray | numpy.generic | numpy.dtype)
    return cls.__module__ in _CLASS_MODULES or cls.__name__ in _CLASSES or is_numpys


def owner_of(function: Any) -> type | None:
    """The native class of which a built-in function is a method, if it is one."""
    owner = function.__self__
    if owner is None or isinstance(owner, types.ModuleType) or function.__module__ is not None:
        return None
    return native_base(owner if isinstance(owner, type) and not hasattr(type, function.__name__) else type(owner))


def belongs_to_torch(function: Any) -> bool:
    is_static_method = function.__qualname__.startswith(f"{torch.Tensor.__base__.__name__}.")
    return is_static_method or is_torchs(owner_of(function) or function) or internals.is_operator(function)


def is_harmless_function(function: Any) -> bool:
    """For a built-in function or method."""
    name, owner = function.__name__, owner_of(function)
    if belongs_to_torch(function):
        return name in torch_flags.HARMLESS_FUNCTIONS or owner in (torch.Size, torch.dtype)
    if owner in LOCKS:  # only `with`, which is sure to leave the lock as it was
        return name in ("__enter__", "__exit__")
    if owner is None:
        return function.__module__ in _MODULES or name in _FUNCTIONS.get(function.__module__, "").split()
    return (owner.__module__ in _CLASS_MODULES or owner.__name__ in _CLASSES) and name not in (
        *_REFLECTIVE_METHODS,
        "cache_info",
    )


def name_of(value: Any) -> str:
    """A function's or a class's name, or "a Name" for any other object."""
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    if not isinstance(name, str):
        return f"a {name_of(type(value))}"
    name = re.sub(r"^(pybind11_detail_function_record\w*|PyCapsule)\.", "", name)
    module = getattr(value, "__module__", None)
    return name if module in (None, "builtins") else f"{module}.{name}"
