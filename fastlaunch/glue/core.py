"""Introduces Triton to the Cython core. Importing this module does that, and changes nothing in Triton."""

import functools
import gc
import importlib
import inspect
import sys
import types
from typing import Any

import triton
from triton import knobs
from triton._utils import canonicalize_dtype
from triton.compiler.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner, Config, Heuristics
from triton.runtime.jit import ConstexprFunction, JITFunction, KernelInterface

from fastlaunch import _core, errors
from fastlaunch.glue import dispatcher, kinds, tuning, versions
from fastlaunch.glue.driver import FastDriver

# Python 3.11 runs a Python function that Python code calls without looking at its vectorcall slot.
INLINES_CALLS = sys.version_info[:2] == (3, 11)


def _original(owner: type, name: str) -> Any:
    """Triton's own function, even if a library has put a wrapper in its place."""
    namespace = vars(sys.modules[owner.__module__])

    def is_it(found: object) -> bool:
        return (
            isinstance(found, types.FunctionType)
            and found.__globals__ is namespace
            and found.__qualname__ == f"{owner.__name__}.{name}"
        )

    current = inspect.unwrap(vars(owner)[name], stop=is_it)
    if is_it(current):
        return current
    # If it is gone altogether, nothing can call it: a stand-in that nobody calls takes the patch.
    return next(filter(is_it, gc.get_referrers(namespace)), None) or copy_of(launch)


def copy_of(function: Any) -> Any:
    copy = types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def launch(target: tuple[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
    """`kernel[grid]` is this function, bound to (kernel, grid). The body is for Dynamo, and for after uninstall()."""
    kernel, grid = target
    return kernel.run(*args, grid=grid, warmup=False, **kwargs)


def _view_of(pointer: Any) -> Any:
    return importlib.import_module("fastlaunch.arrays.view").View(pointer)


FUNCTIONS = {
    "launch": launch,
    "getitem": _original(KernelInterface, "__getitem__"),
    "jit_run": _original(JITFunction, "run"),
    "autotuner_run": _original(Autotuner, "run"),
    "heuristics_run": _original(Heuristics, "run"),
    "compiled_getitem": _original(CompiledKernel, "__getitem__"),
    "constexpr_call": _original(ConstexprFunction, "__call__"),
}
BODIES = {entry: copy_of(function) for entry, function in FUNCTIONS.items()}


def _host_function(function: Any) -> tuple[Any, Any]:
    """The function and its body, if both are Triton's own."""
    body = getattr(function, "fn", None)
    return (function, body) if getattr(body, "__globals__", None) is vars(triton) else (None, None)


errors.unknown_scalar, errors.missing_grid = versions.UNKNOWN_SCALAR_ERROR, versions.MISSING_GRID_ERROR
_core.configure_reader(kinds.classify, canonicalize_dtype, _view_of)
_core.configure_knobs(
    sys.modules[JITFunction.__module__],
    knobs,
    FastDriver,
    versions.CALLS_STAGES_HOOK_PER_LAUNCH,
    versions.HAS_CASTS_KNOB,
)
_core.configure_launcher(CompiledKernel.run, BODIES["compiled_getitem"])
_core.configure_autotuner(Config, _original(Config, "all_kwargs"), tuning.cold_run)
_core.configure_entries(
    FUNCTIONS,
    BODIES,
    functools.partial if INLINES_CALLS else None,  # a C caller does look at the slot
    dispatcher.KernelDispatcher,
    dispatcher.load,
    [_host_function(triton.cdiv), _host_function(triton.next_power_of_2)],
)
