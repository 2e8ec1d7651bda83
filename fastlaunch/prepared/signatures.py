"""The signature that `load` is given, as parameters that check their arguments."""

import ctypes
import functools
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from triton._utils import canonicalize_dtype

from fastlaunch import errors
from fastlaunch._launch import Param, PointerParam, ScalarParam, StructParam

Signature = Sequence[Any] | Mapping[str, Any]

_TRITON_MULTIPLE = 16  # what Triton specializes pointers and integers on
_MOST_BYTES = 32764  # of a kernel's parameters
_TYPE = re.compile(r"(\*k?)?(\w+)(?::(\d{1,9}))?", re.ASCII)
_CTYPES_SCALAR = ctypes.c_int.__mro__[1]
CTYPES: tuple[type, ...] = (_CTYPES_SCALAR, ctypes.Structure, ctypes.Union, ctypes.Array)
_ASSUMED = (
    ", which a binary of Triton's may rely on. Give load() the CompiledKernel, or, if the binary was not specialized "
    "on this argument, write its type as '{}'"
)


def named(signature: Signature) -> dict[str, Any]:
    if isinstance(signature, Mapping):
        return dict(signature)
    if not isinstance(signature, Sequence) or isinstance(signature, str | bytes):
        raise TypeError("the signature must be a list of types, such as ['*fp32', 'i32']")
    return {f"arg{index}": declared for index, declared in enumerate(signature)}


def _as_number(value: Any) -> Any:
    """The number in a scalar of ctypes' or a bool of NumPy's. Anything else is left for the packer to refuse."""
    if isinstance(value, _CTYPES_SCALAR):
        return value.value  # type: ignore[attr-defined]
    return bool(value) if isinstance(value, np.bool_) else value


def _as_address(value: Any) -> Any:
    if isinstance(value, ctypes.c_void_p):
        return value.value
    return int(value) if isinstance(value, numbers.Integral) else value


def _fields(dtype: Any) -> Any:
    """Equal for dtypes that put the same numbers in the same places, whatever their fields are called."""
    if dtype.subdtype is not None:
        return _fields(dtype.base), dtype.shape
    parts = [dtype.fields[name] for name in dtype.names or ()]
    return ([(_fields(part[0]), part[1]) for part in parts], dtype.itemsize) if parts else dtype.str


def _integers(bits: int, kind: str) -> range | None:
    """The values of a number with that kind of NumPy's, if it is an integer."""
    return {"b": range(2), "u": range(2**bits), "i": range(-(2 ** (bits - 1)), 2 ** (bits - 1))}.get(kind)


def _form(declared: Any, bits: int | None = None) -> Any:
    """What a value must look like: a list for a struct or an array, a range for an integer, and otherwise None."""
    if isinstance(declared, np.dtype):
        if declared.shape:
            return [_form(np.dtype((declared.base, declared.shape[1:])))] * declared.shape[0]
        if declared.names is not None:
            return [_form(declared[name]) for name in declared.names]
        return _integers(bits or 8 * declared.itemsize or 1, declared.kind)
    if issubclass(declared, ctypes.Array):
        return [_form(declared._type_)] * declared._length_
    if issubclass(declared, ctypes.Structure | ctypes.Union):
        return [_form(*field[1:]) for cls in declared.__mro__[::-1] for field in vars(cls).get("_fields_", ())]
    is_integer = issubclass(declared, _CTYPES_SCALAR) and declared._type_ in "?bBhHiIlLqQP"
    return _form(np.dtype(declared._type_), bits) if is_integer else None


def _check_integer(values: range, field: Any) -> None:
    if field is not None and not isinstance(field, CTYPES):
        if int(field) != field:
            raise TypeError(f"expected an integer field, got {field!r}")
        if int(field) not in values:
            raise OverflowError(f"{field} does not fit a field of {values[0]} to {values[-1]}")


def _check_fields(form: list[Any], fields: Any) -> None:
    """NumPy and ctypes would wrap an integer, drop a fraction, and zero or repeat to fill what is missing."""
    if len(fields) != len(form):
        raise ValueError(f"expected {len(form)} fields, and {len(fields)} were given")
    for at, part in enumerate(form):
        if part is None:
            continue
        field = fields[at]
        if type(part) is range:
            if type(field) is not int or field not in part:
                _check_integer(part, field)
        elif isinstance(field, tuple | list | np.ndarray | np.void | range):
            _check_fields(part, field)
        elif not isinstance(field, (*CTYPES, bytes, str)):
            raise TypeError(f"expected a tuple of {len(part)} fields, got {type(field).__name__}")


def _as_bytes(declared: Any, form: Any, value: Any) -> Any:
    """Something with the buffer protocol, from a record, a ctypes object or a tuple of the fields."""
    is_ctypes = isinstance(declared, type)
    if is_ctypes and isinstance(value, declared):
        return value
    if isinstance(value, tuple) and type(form) is list:
        _check_fields(form, value)
        if is_ctypes:
            return declared(*value)
    dtype = np.dtype(declared)
    if isinstance(value, tuple) or (dtype.kind == "c" and isinstance(value, numbers.Complex)):
        value = np.array(value, dtype.base)
    if isinstance(value, np.ndarray | np.generic) and _fields(value.dtype) == _fields(dtype.base):
        return value.tobytes()
    if isinstance(value, CTYPES) and _fields(np.dtype(type(value)).base) == _fields(dtype.base):
        return value
    shown = declared.__name__ if is_ctypes else dtype
    raise TypeError(f"expected a value of {shown}, got {getattr(value, 'dtype', type(value).__name__)}")


def _struct(declared: Any) -> Param:
    size = ctypes.sizeof(declared) if isinstance(declared, type) else declared.itemsize
    if size > _MOST_BYTES:
        raise ValueError(f"it has {size} bytes, and a kernel's parameters have at most {_MOST_BYTES}")
    convert = functools.partial(_as_bytes, declared, _form(declared))
    if isinstance(declared, type):
        return StructParam(size, declared, None, convert)
    if declared.hasobject or not declared.isnative:
        raise ValueError(f"{declared} cannot be passed to a kernel")
    return StructParam(size, np.void if declared.kind == "V" else declared.type, declared, convert)


def _spelled(declared: Any) -> Any:
    """Triton's name for a type if it has one, else a NumPy dtype or a ctypes class."""
    if isinstance(declared, str):
        return declared
    if declared is ctypes.c_void_p:
        return "*void"
    if isinstance(declared, type) and issubclass(declared, CTYPES[1:]):
        return declared
    is_scalar = isinstance(declared, type) and issubclass(declared, (np.number, np.bool_, _CTYPES_SCALAR))
    if not is_scalar and not isinstance(declared, np.dtype):
        raise TypeError(f"expected a type such as '*fp32', a NumPy dtype or a ctypes class, got {declared!r}")
    dtype = np.dtype(declared)
    try:
        return canonicalize_dtype(dtype)
    except KeyError:
        return dtype


def _element_bytes(element: str) -> int:
    bits = re.search(r"\d{1,2}", element)
    return max(int(bits[0]) // 8, 1) if bits else 1


def can_be_divisible(declared: str) -> bool:
    return declared.startswith(("*", "i", "u")) and declared not in ("i1", "u1")


def from_text(declared: str, is_tritons: bool, takes_none: bool = True) -> Param | str:
    """`declared` is Triton's name for a type, and may end with what its values are divisible by, as in `i32:16`."""
    if declared in ("constexpr", "nvTmaDesc"):  # the packer needs no help with these
        return declared
    if not (parts := _TYPE.fullmatch(declared)):
        raise ValueError(f"{declared!r} cannot be passed to a kernel")
    star, name, stated = parts.groups()
    can_divide = can_be_divisible((star or "") + name)
    if stated is not None and (not can_divide or int(stated).bit_count() != 1):
        raise ValueError(f"{declared!r}: only a pointer or an integer can be divisible, and only by a power of two")
    if stated is None and is_tritons and can_divide:
        multiple, advice = _TRITON_MULTIPLE, _ASSUMED.format(f"{declared}:1")
    else:
        multiple, advice = int(stated or 1), ", as the binary requires"
    if not star:
        return ScalarParam(name, multiple, advice, _as_number, not is_tritons)
    element = None if name == "void" else name
    return PointerParam(element, max(multiple, _element_bytes(name)), advice, _as_address, takes_none)


def parameters(kernel: str, signature: dict[str, Any], is_tritons: bool) -> dict[str, Param | str]:
    found = {}
    for name, declared in signature.items():
        try:
            spelled = _spelled(declared)
            found[name] = from_text(spelled, is_tritons) if isinstance(spelled, str) else _struct(spelled)
        except Exception as error:
            raise errors.blame(error, kernel, name) from None
    return found


def pointers(signature: dict[str, Any]) -> dict[str, str]:
    """The parameters that take arrays, each with its type as text and without a divisor."""
    spelled = {name: _spelled(declared) for name, declared in signature.items()}
    return {name: text.partition(":")[0] for name, text in spelled.items() if isinstance(text, str) and text[0] == "*"}
