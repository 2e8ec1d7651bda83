"""Everything that install() changes in Triton, and its undoing."""

import contextlib
import inspect
import types
from typing import Any

from triton.backends.nvidia.driver import CudaDriver
from triton.runtime.autotuner import Autotuner

from fastlaunch import _launch, python_private
from fastlaunch.triton_backend import configure, driver, hip
from fastlaunch.triton_backend.driver import FastDriver

_SLOTS = ("_default", "_active")


def _trampoline(function: Any, twin: str) -> types.CodeType:
    """Code that passes its arguments on to the global `twin`. Dynamo remembers signatures, so it keeps this one's."""
    spec = inspect.getfullargspec(function)
    star = [f"*{spec.varargs}"] if spec.varargs else []
    rest = [f"**{spec.varkw}"] if spec.varkw else []
    declared = [*spec.args, *star, *spec.kwonlyargs, *rest]
    passed = [f"*({', '.join(spec.args)},)", *star, *(f"{name}={name}" for name in spec.kwonlyargs), *rest]
    source = f"def {function.__name__}({', '.join(declared)}): return {twin}({', '.join(passed)})"
    return next(code for code in compile(source, "<fastlaunch>", "exec").co_consts if isinstance(code, types.CodeType))


def _redirect(undo: contextlib.ExitStack, entry: str, function: Any, body: Any) -> None:
    redirected = [function]
    if python_private.INLINES_CALLS and entry != "constexpr_call":  # that one is called from C
        # A call with `*` is never inlined, so it reaches the twin's slot. Dynamo reads the twin's bytecode, Triton's.
        twin = f"_fastlaunch_{entry}"
        redirected.append(function.__globals__.setdefault(twin, configure.copy_of(body)))
        function.__code__ = _trampoline(body, twin)
        undo.callback(setattr, function, "__code__", body.__code__)
    for each in redirected:
        _launch.redirect(each, entry)
        undo.callback(_launch.restore, each)


def _swap_driver(undo: contextlib.ExitStack) -> None:
    config = driver.config()
    displaced = {slot: getattr(config, slot) for slot in _SLOTS}
    if any(type(found) is CudaDriver for found in displaced.values()):
        ours = FastDriver()
        for slot, found in displaced.items():
            if type(found) is CudaDriver:
                setattr(config, slot, ours)

    @undo.callback
    def put_back() -> None:
        for slot, found in displaced.items():
            if type(getattr(config, slot)) is FastDriver:
                setattr(config, slot, found if type(found) is CudaDriver else None)


def apply() -> contextlib.ExitStack:
    """Closing the result undoes it all."""
    settings = configure.configure_core()
    with contextlib.ExitStack() as undo:
        driver.replace_registered(CudaDriver, FastDriver)
        undo.callback(driver.replace_registered, FastDriver, CudaDriver)
        _swap_driver(undo)
        _launch.offer_driver(hip.driver_class(), hip.start)
        undo.callback(_launch.offer_driver, None, None)
        Autotuner.nargs = _launch.Nargs()
        undo.callback(delattr, Autotuner, "nargs")
        for entry, function in settings.functions.items():
            _redirect(undo, entry, function, settings.bodies[entry])
        _launch.construct_descriptors(True)
        undo.callback(_launch.construct_descriptors, False)
        return undo.pop_all()
