"""Tells whether the core may make a `TensorDescriptor` in its class's stead."""

import dataclasses
import types
from typing import Any

from triton.tools.tensor_descriptor import TensorDescriptor

from fastlaunch._launch import Constructor

_HOOKS = {"__new__", "__setattr__", "__getattribute__", "__del__"}


def describe_constructor(checks: Any) -> Constructor | None:
    """None if the class has been patched. `checks` is Triton's own `__post_init__`."""
    members, names = vars(TensorDescriptor), tuple(field.name for field in dataclasses.fields(TensorDescriptor))
    function = members.get("__init__")
    if type(function) is not types.FunctionType or members.get("__post_init__") is not checks:
        return None
    code, defaults = function.__code__, function.__defaults__ or ()
    blank = dict.fromkeys(names) | dict(zip(names[::-1], defaults[::-1], strict=False))
    is_generated = code.co_filename == "<string>" and code.co_names == (*names, "__post_init__")
    has_hooks = _HOOKS & members.keys() or any(members.get(name) is not blank[name] for name in names)
    is_plain = is_generated and not has_hooks and TensorDescriptor.__bases__ == (object,)
    return Constructor(function, blank) if is_plain else None
