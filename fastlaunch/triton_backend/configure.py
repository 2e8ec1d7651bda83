"""The one step that gives the Cython core what it needs from Python. It changes nothing in Triton."""

import dataclasses
import functools
import gc
import importlib
import inspect
import sys
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any

import triton
from triton import knobs
from triton._utils import canonicalize_dtype
from triton.compiler.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner, Config, Heuristics
from triton.runtime.jit import ConstexprFunction, JITFunction, KernelInterface
from triton.tools.tensor_descriptor import TensorDescriptor

from fastlaunch import _launch, errors, python_private
from fastlaunch._launch import Kind, Pointer, Reader
from fastlaunch.triton_backend import descriptors, dispatcher, kinds, tuning, versions
from fastlaunch.triton_backend.driver import FastDriver

_once = threading.RLock()


def _original(owner: type | types.ModuleType, name: str) -> Any:
    """Triton's own function, even if a library has put a wrapper in its place."""
    is_method = isinstance(owner, type)
    namespace = vars(sys.modules[owner.__module__] if is_method else owner)

    def is_it(found: object) -> bool:
        return (
            isinstance(found, types.FunctionType)
            and found.__globals__ is namespace
            and found.__qualname__ == f"{owner.__name__}." * is_method + name
        )

    current = inspect.unwrap(vars(owner)[name], stop=is_it)
    if is_it(current):
        return current
    # If it is gone altogether, nothing can call it: a stand-in that nobody calls takes the patch.
    return next(filter(is_it, gc.get_referrers(namespace)), None) or copy_of(copy_of)


def copy_of(function: Any, closure: tuple[types.CellType, ...] | None = None) -> Any:
    code, name = function.__code__, function.__name__
    copy = types.FunctionType(code, function.__globals__, name, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _closure_made_by(function: Any, **keyword_defaults: Any) -> types.FunctionType:
    """Like the closure over `grid` and `self` that a `__getitem__` returns. A stand-in if it has none."""
    for code in function.__code__.co_consts:
        if isinstance(code, types.CodeType) and code.co_freevars == ("grid", "self"):
            model = types.FunctionType(code, function.__globals__, closure=(types.CellType(), types.CellType()))
            model.__kwdefaults__ = keyword_defaults or None
            model.__qualname__ = f"{function.__qualname__}.<locals>.{code.co_name}"  # which 3.10's code lacks
            return model
    return copy_of(copy_of)


def _view_of(pointer: Pointer) -> Any:
    return importlib.import_module("fastlaunch.arrays.view").View(pointer)


def _read_array(value: Any) -> Pointer | None:
    from fastlaunch.arrays import protocols  # imports NumPy

    return protocols.read(value)


def _host_function(function: Any) -> tuple[Any, Any]:
    """The function and its body, if both are Triton's own."""
    body = getattr(function, "fn", None)
    return (function, body) if getattr(body, "__globals__", None) is vars(triton) else (None, None)


@dataclasses.dataclass(frozen=True)
class Settings:
    # Arguments
    classify: Callable[[object], tuple[Kind, Hashable, Reader]]
    canonical_dtype: Callable[[Any], str]
    """Triton's name for any library's dtype. Raises KeyError if it has none."""
    view_of: Callable[[Pointer], Any]
    read_array: Callable[[Any], Pointer | None]
    """None if the value is no array."""
    keys_read_by: Callable[[types.CodeType], frozenset[str] | None]

    # Triton's state
    jit_module: types.ModuleType
    knobs: Any
    environment: dict[Any, Any] | None
    driver_class: type
    calls_stages_hook: bool
    has_casts_knob: bool

    # The functions of Triton's that the core stands in for
    functions: dict[str, Any]
    """By the name of their entry point."""
    bodies: dict[str, Any]
    """A copy of each, which goes on running its bytecode."""
    make_partial: type | None
    """Wraps `kernel[grid]`, if calling it directly would bypass the vectorcall slot."""
    launch_model: types.FunctionType
    runner_model: types.FunctionType
    descriptor_class: type
    describe_constructor: Callable[[], _launch.Constructor | None]
    descriptor_globals: dict[str, Any]
    block_check: Any
    compiled_run: property
    config_class: type
    config_all_kwargs: Any
    cdiv: tuple[Any, Any]
    next_power_of_2: tuple[Any, Any]

    # The cold halves
    dispatcher_class: type
    load_compiled: Callable[[Any], Any]
    tuning: types.ModuleType


def configure_core() -> Settings:
    """Every public function that uses the core calls this first. Only the first call does anything."""
    with _once:
        return _configure()


@functools.cache
def _configure() -> Settings:
    if reason := python_private.why_unsupported():
        raise RuntimeError(f"fastlaunch cannot run here: {reason}")
    functions = {
        "getitem": _original(KernelInterface, "__getitem__"),
        "jit_run": _original(JITFunction, "run"),
        "autotuner_run": _original(Autotuner, "run"),
        "heuristics_run": _original(Heuristics, "run"),
        "compiled_getitem": _original(CompiledKernel, "__getitem__"),
        "constexpr_call": _original(ConstexprFunction, "__call__"),
        "descriptor_checks": _original(TensorDescriptor, "__post_init__"),
    }
    settings = Settings(
        classify=kinds.classify,
        canonical_dtype=canonicalize_dtype,
        view_of=_view_of,
        read_array=_read_array,
        keys_read_by=python_private.keys_read_by,
        jit_module=sys.modules[JITFunction.__module__],
        knobs=knobs,
        environment=python_private.environment_dict(),
        driver_class=FastDriver,
        calls_stages_hook=versions.CALLS_STAGES_HOOK_PER_LAUNCH,
        has_casts_knob=versions.HAS_CASTS_KNOB,
        functions=functions,
        bodies={entry: copy_of(function) for entry, function in functions.items()},
        make_partial=python_private.CalledFromC if python_private.INLINES_CALLS else None,
        launch_model=_closure_made_by(functions["getitem"]),
        runner_model=_closure_made_by(functions["compiled_getitem"], stream=None),
        descriptor_class=TensorDescriptor,
        describe_constructor=functools.partial(descriptors.describe_constructor, functions["descriptor_checks"]),
        descriptor_globals=vars(sys.modules[TensorDescriptor.__module__]),
        block_check=_original(triton._utils, "validate_block_shape"),
        compiled_run=CompiledKernel.run,
        config_class=Config,
        config_all_kwargs=_original(Config, "all_kwargs"),
        cdiv=_host_function(triton.cdiv),
        next_power_of_2=_host_function(triton.next_power_of_2),
        dispatcher_class=dispatcher.KernelDispatcher,
        load_compiled=dispatcher.load,
        tuning=tuning,
    )
    errors.unknown_scalar, errors.missing_grid = versions.UNKNOWN_SCALAR_ERROR, versions.MISSING_GRID_ERROR
    _launch.configure(settings)
    return settings
