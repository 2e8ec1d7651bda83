"""What fastlaunch takes from CPython outside its public interface. The C side of that is `_native/cpython.h`."""

import dis
import functools
import inspect
import os
import sys
import types
import warnings
from typing import Any

NEWEST_TESTED = (3, 15)
# Python 3.11 runs a Python function that Python code calls without looking at its vectorcall slot.
INLINES_CALLS = sys.version_info[:2] == (3, 11)
_SEE_LOCALS = {"locals", "vars", "eval", "exec", "_getframe", "currentframe", "breakpoint"}


class CalledFromC(functools.partial[Any]):
    """A function that is always called through its vectorcall slot, and is otherwise like the function itself."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: Any = None) -> "CalledFromC":
        return self

    __copy__ = __deepcopy__


def why_unsupported() -> str | None:
    """Why the core must not run in this interpreter, if it must not."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return "the GIL is disabled, and fastlaunch needs it"
    if sys.version_info[:2] > NEWEST_TESTED:
        return "Python {}.{} is untested".format(*sys.version_info)
    return None if _core_reads_objects_rightly() else "this Python's objects are not laid out as fastlaunch expects"


@functools.cache
def _core_reads_objects_rightly() -> bool:
    from fastlaunch._launch import probe_inline_attributes
    from fastlaunch._launch import probe_private_interfaces as probe

    owner: Any = type("Probe", (), {"inherited": 1})()
    inline = [probe_inline_attributes(owner)]
    owner.own = 0
    inline.append(probe_inline_attributes(owner))
    owner.__dict__ = {"own": 1}
    attributes, dict_version, inherited, type_version = probe(owner, "inherited")
    owner.own = type(owner).inherited = 2
    _, new_dict_version, new_inherited, new_type_version = probe(owner, "inherited")
    return (
        attributes is vars(owner)
        and inline == [False, sys.version_info >= (3, 13)]
        and (inherited, new_inherited) == (1, 2)
        and 0 != type_version != new_type_version
        and (dict_version == 0 or dict_version != new_dict_version)
    )


def environment_dict() -> dict[Any, Any] | None:
    """The dict behind `os.environ`, which can be watched; None if there is none."""
    data = getattr(os.environ, "_data", None)
    return data if type(data) is dict else None


def warning_filters() -> Any:
    """Those in force. From Python 3.14 they can be the context's."""
    return warnings._get_filters() if sys.version_info >= (3, 14) else warnings.filters  # type: ignore[attr-defined]


def is_being_imported(module: Any) -> bool:
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))


@functools.lru_cache(maxsize=1024)
def keys_read_by(code: types.CodeType) -> frozenset[str] | None:
    """The keys, if all that the code does with its first argument is `argument["key"]`; else None.

    Any use of the argument that is not recognised, as on a Python with other opcodes, gives None.
    """
    if not code.co_argcount or code.co_flags & (
        inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    ):
        return None
    argument = code.co_varnames[0]
    if argument in code.co_cellvars or _SEE_LOCALS & set(code.co_names):
        return None
    keys = set()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        # From 3.13, one instruction can name two variables.
        variables = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if step.opcode not in dis.haslocal or argument not in variables:
            continue
        if argument in variables[:-1] or not step.opname.rpartition("STORE_FAST_")[2].startswith("LOAD_FAST"):
            return None
        key, use = steps[at + 1], steps[min(at + 2, len(steps) - 1)]
        is_subscript = use.opname == "BINARY_SUBSCR" or (use.opname, use.argrepr) == ("BINARY_OP", "[]")
        if not (key.opname == "LOAD_CONST" and type(key.argval) is str and is_subscript):
            return None
        keys.add(key.argval)
    return frozenset(keys)
