"""A private copy of a Triton kernel and its wrappers, which compiles and tunes without starting Triton's driver."""

import collections
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from triton import knobs
from triton.compiler.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from fastlaunch import _launch
from fastlaunch._launch import LaunchOverrides
from fastlaunch.gpu import binary, device, memory, release
from fastlaunch.prepared import writes
from fastlaunch.triton_backend import driver
from fastlaunch.triton_backend.configure import configure_core
from fastlaunch.triton_backend.dispatcher import KernelDispatcher


class NeedsGrid(Exception):
    """Tuning has to launch, and there is no grid yet."""


class OwnedKernel(CompiledKernel):
    """Its module is unloaded at a safe moment, on every version of Triton, and without asking for the active driver."""

    is_guarded = False

    def __del__(self) -> None:
        if not sys.is_finalizing() and self.module is not None:
            release.later(_unload, self.module, self.function, self.name, self.metadata_group, self.hash)


def _unload(module: int, *details: Any) -> None:
    if binary.is_captured(module):
        return
    try:
        if hook := getattr(knobs.runtime, "kernel_unload_hook", None):
            hook(module, *details)
    finally:
        binary.unload(module)


def _with_our_driver(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with driver.borrowed():
            return function(*args, **kwargs)

    return call


class Innermost(KernelDispatcher):
    """Stands where the wrappers expect the JITFunction, and has one of its own."""

    def __init__(self, original: Any) -> None:
        self.fn = copy.copy(original)
        vars(self.fn).pop("_fastlaunch", None)
        self.fn.device_caches = collections.defaultdict(self.fn.create_binder)
        super().__init__(self.fn, prepared=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.kernel, name)

    caches = _with_our_driver(KernelDispatcher.caches)
    compile = _with_our_driver(KernelDispatcher.compile)

    @_with_our_driver
    def load(self, compiled: Any) -> Any:
        compiled.__class__ = OwnedKernel
        launcher = super().load(compiled)
        if isinstance(launcher, _launch.Launcher) and not compiled.is_guarded:
            keep = functools.partial(binary.keep_loaded, compiled.module)
            _launch.guard_compiled(compiled, keep, writes.checker_of(compiled, self.kernel.arg_names))
            compiled.is_guarded = True
        return launcher

    def launch_foreign(self, compiled: Any, grid: Sequence[int], stream: int, values: tuple[Any, ...]) -> None:
        if stream and device.is_capturing(stream):
            binary.keep_loaded(compiled.module)
        super().launch_foreign(compiled, grid, stream, values)


def _tune_apart(tuner: Any) -> None:
    """Tune on the current stream with scratch of its own, whatever stream and workspace the launch was given."""
    bench, pre_hook = tuner._bench, tuner.pre_hook

    def bench_apart(*args: Any, grid: Any, warmup: bool, **meta: Any) -> Any:
        grid, has_read_only = (grid.grid, grid.has_read_only) if isinstance(grid, LaunchOverrides) else (grid, False)
        if grid is None:
            raise NeedsGrid
        scratch = functools.cache(lambda size, *_: memory.Allocation(size))
        memory.wait_for_device(f"{tuner.base_fn.__name__}: tuning")
        try:
            return bench(*args, grid=LaunchOverrides(grid, scratch, has_read_only), warmup=False, **meta)
        finally:
            device.synchronize()
            scratch.cache_clear()
            release.flush()

    def reset_then_wait(arguments: Any, **how: bool) -> None:
        pre_hook(arguments, **how)
        if how.get("reset_only"):  # the real launch follows
            device.synchronize()

    tuner._bench, tuner.pre_hook = bench_apart, reset_then_wait
    for name in ("_bench", "check_disk_cache", "prune_configs"):
        setattr(tuner, name, _with_our_driver(getattr(tuner, name)))


def private_copy(kernel: Any) -> Any:
    """Tuned configs are shared with the original; compiled kernels are not."""
    if isinstance(kernel, JITFunction):
        return Innermost(kernel)
    if not isinstance(kernel, Autotuner | Heuristics):
        raise TypeError(f"expected a @triton.jit or Gluon kernel, autotuned or not, got {type(kernel).__name__}")
    wrapper = copy.copy(kernel)
    vars(wrapper).pop("_fastlaunch", None)
    wrapper.fn = private_copy(kernel.fn)
    if isinstance(wrapper, Autotuner):
        _tune_apart(wrapper)
    return wrapper


def walk(layer: Any) -> Iterator[Any]:
    """From the outermost wrapper to the Innermost."""
    yield layer
    if not isinstance(layer, Innermost):
        yield from walk(layer.fn)


def supplied_by(layer: Any) -> set[str]:
    """The keywords that a layer adds to a call."""
    if isinstance(layer, Autotuner):
        return {name for config in layer.configs for name in config.kwargs}
    return set(layer.values) if isinstance(layer, Heuristics) else set()


def has_hooks(layer: Any) -> bool:
    """Whether a launch through it may call a function that is there for its effects."""
    if not isinstance(layer, Autotuner):
        return False
    return any(config.pre_hook is not None for config in (*layer.configs, *layer.cache.values()))


def only_chooses_a_config(layer: Any) -> bool:
    """Whether equal arguments make it do the same each time, and run nothing of the user's but a `pre_hook`."""
    return getattr(layer.run, "__func__", None) is configure_core().functions["autotuner_run"]
