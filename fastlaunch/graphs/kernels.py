"""What a warm launch reads of Triton's objects. The core reads it, so no instruction says."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from triton.compiler.compiler import CompiledKernel
from triton.runtime import _allocation
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITCallable, JITFunction, KernelInterface

from fastlaunch import _launch
from fastlaunch.triton_backend import kinds

if TYPE_CHECKING:
    from fastlaunch.graphs.state import Node, State

OPAQUE = CompiledKernel, _launch.Nargs
SCRATCH_ALLOCATOR = _allocation._allocator
_LAUNCH_FUNCTIONS = tuple(f"{cls.__name__}.__getitem__." for cls in (KernelInterface, CompiledKernel))
_MEMBERS = {
    JITCallable: ("fn", "hash"),
    JITFunction: ("run", "debug", "pre_run_hooks"),
    Autotuner: ("run", "fn", "arg_names", "configs", "keys", "all_kwargs"),
    Heuristics: ("run", "fn", "arg_names", "values"),
}


def describe(state: "State", node: "Node") -> None:
    """Add to the walk what the core reads of an object that it may be given."""
    value = node.value
    for name in (name for cls, names in _MEMBERS.items() if isinstance(value, cls) for name in names):
        state.use_attribute(name, None)
    if isinstance(value, JITCallable):
        node.is_constant = True
        state.reach(SCRATCH_ALLOCATOR)
    elif isinstance(value, Autotuner):
        state.tuners.append(value)
        configs = [*value.configs, *value.cache.values()]
        state.add_growing_attribute(node, "cache", f"the tuning cache of {value.base_fn.__name__}", configs)
    elif node.attributes is not None and _is_argument(type(value)):
        state.reach(vars(value))
        state.use_attribute("data_ptr", None)
    elif kinds.is_record(type(value)):
        state.open(value)


def is_launch(function: Any) -> bool:
    """Whether it is a `kernel[grid]`, whose closure the core reads without running its code."""
    return bool(function.__closure__) and function.__qualname__.startswith(_LAUNCH_FUNCTIONS)


def _is_argument(cls: type) -> bool:
    """Whether the core reads the fields of its instances: constexprs, descriptors, layouts, wrapped tensors."""
    is_tritons = any(base.__module__.startswith("triton.") for base in cls.__mro__)
    is_tensor = any(base.__module__ == "torch._C" for base in cls.__mro__)
    return (is_tritons or hasattr(cls, "data_ptr")) and not is_tensor and not issubclass(cls, Heuristics)


def launched_state(kernel: Any, device: int) -> Iterator[tuple[dict[Any, Any], Any]]:
    """After its launch: each (dict, key) of Triton's whose value a JITFunction's next launch depends on."""
    yield from ((vars(kernel), name) for name in ("device_caches", "used_global_vals"))
    yield kernel.device_caches, device
    yield from ((namespace, name) for (name, _), (_, namespace) in kernel.used_global_vals.items())


def innermost(kernel: Any) -> Any:
    while isinstance(kernel, Autotuner | Heuristics):
        kernel = kernel.fn
    return kernel
