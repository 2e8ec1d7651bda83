"""A private copy of a Triton kernel and its wrappers, which compiles and tunes without starting Triton's driver."""

import collections
import contextlib
import copy
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from triton import knobs
from triton.compiler.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from fastlaunch import _launch
from fastlaunch._launch import Carrier, LaunchOverrides
from fastlaunch.gpu import binary, device, memory, release
from fastlaunch.prepared import writes
from fastlaunch.triton_backend import driver
from fastlaunch.triton_backend.configure import configure_core, copy_of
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


class _Dispatched(JITFunction):
    """Comes just before JITFunction among the bases of a private copy, so that `super().run` is its Innermost's."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._innermost.run(*args, **kwargs)


class Overridden:
    """A JITFunction's own `run`, as a wrapper around its Innermost."""

    def __init__(self, original: Any) -> None:
        self.fn = Innermost(original)
        kernel, cls = self.fn.kernel, type(original)
        kernel._innermost = self.fn
        kernel.__class__ = _Dispatched if cls is JITFunction else type(cls.__name__, (cls, _Dispatched), {})
        _rewrap_run(original, kernel)
        self.run = kernel.run

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fn, name)


def _rewrap_run(original: Any, twin: Any) -> None:
    """A `run` that was set on the instance closes over the original's method. The twin's is given its own."""

    inherited, twins = (cls.run for cls in (original.__class__, twin.__class__))

    def rebound(value: Any, seen: tuple[Any, ...]) -> Any:
        if isinstance(value, types.MethodType) and value.__self__ is original:
            return types.MethodType(twins if value.__func__ is inherited else rebound(value.__func__, seen), twin)
        if not isinstance(value, types.FunctionType) or not value.__closure__ or value in seen:
            return value
        cells = tuple(rebound_cell(cell, (*seen, value)) for cell in value.__closure__)
        is_same = all(new is old for new, old in zip(cells, value.__closure__, strict=True))
        return value if is_same else copy_of(value, cells)

    def rebound_cell(cell: types.CellType, seen: tuple[Any, ...]) -> types.CellType:
        with contextlib.suppress(ValueError):  # it is empty
            if (contents := rebound(cell.cell_contents, seen)) is not cell.cell_contents:
                return types.CellType(contents)
        return cell

    if "run" in vars(original):
        twin.run = rebound(original.run, ())


def _with_lock(lock: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return function(*args, **kwargs)

    return call


def _tune_apart(tuner: Any, original: Any) -> None:
    """Tune on the current stream with scratch of its own, whatever stream and workspace the launch was given."""
    bench, pre_hook = tuner._bench, tuner.pre_hook

    def bench_apart(*args: Any, grid: Any, warmup: bool, **meta: Any) -> Any:
        if grid is None:
            raise NeedsGrid
        scratch = functools.cache(lambda size, *_: memory.Allocation(size))
        memory.wait_for_device(f"{tuner.base_fn.__name__}: tuning")
        try:
            with Carrier(tuner, LaunchOverrides(grid, scratch, Carrier.has_read_only())):
                return bench(*args, grid=grid, warmup=False, **meta)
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
    # The hooks are the original's, and keep the values to restore in it. Its lock is taken before the driver's.
    for name in ("_bench", "check_disk_cache"):
        setattr(tuner, name, _with_lock(_launch.tuning_lock(original), getattr(tuner, name)))


def private_copy(kernel: Any) -> Any:
    """Tuned configs are shared with the original; compiled kernels are not."""
    if isinstance(kernel, JITFunction):
        is_stock = type(kernel).run is JITFunction.run and "run" not in vars(kernel)
        return Innermost(kernel) if is_stock else Overridden(kernel)
    if not isinstance(kernel, Autotuner | Heuristics):
        raise TypeError(f"expected a @triton.jit or Gluon kernel, autotuned or not, got {type(kernel).__name__}")
    wrapper = copy.copy(kernel)
    vars(wrapper).pop("_fastlaunch", None)
    wrapper.fn = private_copy(kernel.fn)
    _rewrap_run(kernel, wrapper)
    if isinstance(wrapper, Autotuner):
        _tune_apart(wrapper, kernel)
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
    if "run" in vars(layer):
        return True
    return isinstance(layer, Autotuner) and any(config.pre_hook is not None for config in _configs(layer))


def _configs(tuner: Any) -> list[Any]:
    return list({id(config): config for config in (*tuner.configs, *tuner.cache.values())}.values())


def try_grid(stack: Sequence[Any], given: dict[str, Any]) -> None:
    """Call `given["grid"]` as a launch through these layers would with each config, but run no hook."""
    layer, *inner = stack
    with contextlib.suppress(Exception):  # the config may be one that is pruned; if not, the launch will raise
        if isinstance(layer, Innermost):
            parameters = layer.kernel.signature.parameters
            given["grid"]({name: given.get(name, parameter.default) for name, parameter in parameters.items()})
        elif isinstance(layer, Autotuner):
            for config in _configs(layer):
                try_grid(inner, given | config.all_kwargs())
        else:
            for name, heuristic in layer.values.items() if isinstance(layer, Heuristics) else ():
                given = given | {name: heuristic(dict(given))}
            try_grid(inner, given)


def overrides_run(layer: Any) -> bool:
    functions = configure_core().functions
    return getattr(layer.run, "__func__", None) not in (functions["autotuner_run"], functions["heuristics_run"])


def only_chooses_a_config(layer: Any) -> bool:
    """Whether equal arguments make it do the same each time, and run nothing of the user's but a `pre_hook`."""
    return isinstance(layer, Autotuner) and not overrides_run(layer)
