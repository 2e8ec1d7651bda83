"""The cold half of a kernel's dispatch: planning a call shape, and asking Triton to compile."""

import importlib
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from triton import knobs

from fastlaunch import _launch, counting, errors
from fastlaunch._launch import Dispatcher, KernelPlan, Mode
from fastlaunch.triton_backend import driver, keys, limits, recompiles, versions

_JIT = importlib.import_module("triton.runtime.jit")

Source = int | slice | tuple[Any]  # see `Plan`


def sources_for(name: str, signature: inspect.Signature, positional: int, keywords: Sequence[str]) -> dict[str, Any]:
    """Bind a call shape: each parameter's source, and under a `**` parameter the indices of the other keywords."""
    errors.refuse_repeats(name, keywords)
    try:
        given = signature.bind(*range(positional), **{key: positional + at for at, key in enumerate(keywords)})
    except TypeError as error:
        raise errors.blame(error, name) from None
    sources: dict[str, Any] = {}
    for parameter in signature.parameters.values():
        found = given.arguments.get(parameter.name)
        if parameter.kind is parameter.VAR_KEYWORD:
            sources[parameter.name] = found or {}
        elif parameter.kind is parameter.VAR_POSITIONAL:
            sources[parameter.name] = slice(found[0], None) if found else ((),)
        else:
            sources[parameter.name] = found if found is not None else (parameter.default,)
    return sources


def _mode(parameter: Any) -> int:
    if parameter.is_constexpr:
        return Mode.CONSTANT
    if parameter.annotation_type == "u1" or parameter.annotation_type.startswith(("fp", "bf")):
        return Mode.IGNORE
    if parameter.do_not_specialize:
        return Mode.TYPE_ONLY
    return Mode.FOLD if parameter.do_not_specialize_on_alignment else Mode.SPECIALIZE


class KernelDispatcher(Dispatcher):
    unchanging: Collection[str] = ()
    """Constexprs and options that every call gives the same immutable value. They need no place in the key."""

    def __init__(self, kernel: Any, prepared: bool = False) -> None:
        clashes = versions.with_knobs(kernel, {}).keys() & kernel.signature.parameters.keys()
        refusal = f"a parameter is named like Triton's option {clashes.pop()!r}" if clashes else None
        super().__init__(kernel, counting.counters_for(kernel), prepared, refusal)
        self._history = recompiles.History(self.counters.causes)
        self._keys = keys.Keys()

    def start_driver(self) -> None:
        _ = driver.config().active

    def caches(self, device: int) -> tuple[Any, ...]:
        kernels, memo, target, backend, binder = self.kernel.device_caches[device]
        return kernels, memo, target, backend, binder

    def call_pre_run_hooks(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        seen = versions.with_knobs(self.kernel, keywords)
        for hook in self.kernel.pre_run_hooks:
            hook(*args, **seen)

    def plan(self, binder: Any, positional: int, keywords: tuple[str, ...], has_grid: bool) -> KernelPlan:
        """Triton's binder has the kernel's signature, as this version of Triton reads it, plus `**options`."""
        name = self.kernel.__name__
        errors.refuse_repeats(name, ("grid", "warmup", *keywords) if has_grid else keywords)
        *parameters, (_, options) = sources_for(name, inspect.signature(binder), positional, keywords).items()
        for required in () if has_grid else ("grid", "warmup"):
            if required not in options:
                raise TypeError(f"{name}: run() is missing the keyword argument '{required}'")
        placement = [] if has_grid else [options.pop("grid"), options.pop("warmup")]
        modes = [*map(_mode, self.kernel.params), *[Mode.CONSTANT] * len(options)]
        sources = [*(source for _, source in parameters), *options.values(), *placement]
        labels = (*(key for key, _ in parameters), *options, name)
        modes = [Mode.IGNORE if label in self.unchanging else mode for label, mode in zip(labels, modes, strict=False)]
        while modes and labels[len(modes) - 1] in self.unchanging:
            modes.pop()
        return KernelPlan(sources, labels, len(parameters), bytes(modes))

    def explain(self, device: int, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        *_, backend, binder = self.caches(device)
        seen = versions.with_knobs(self.kernel, keywords)
        given = inspect.signature(binder).bind(*args, **seen)
        given.apply_defaults()
        for parameter in self.kernel.params:
            value = given.arguments[parameter.name]
            try:
                if parameter.is_constexpr:
                    hash(value)
                elif _mode(parameter) != Mode.IGNORE:
                    _JIT.native_specialize_impl(backend, value, False, True, True)
            except KeyError as error:
                unknown = KeyError(f"Triton has no pointer type for the dtype {error}")
                raise errors.blame(unknown, self.kernel.__name__, parameter.name) from None
            except Exception as error:
                raise errors.blame(error, self.kernel.__name__, parameter.name) from None

    def compile(
        self, device: int, args: tuple[Any, ...], keywords: Mapping[str, Any], pipeline: str | None, warmup: bool
    ) -> tuple[str, Any]:
        kernel, (kernels, memo, _, backend, binder) = self.kernel, self.caches(device)
        seen = versions.with_knobs(kernel, keywords)
        try:
            bound, specialization, options = binder(*args, **seen)
            if pipeline is not None:
                specialization.append(f'("custom_pipeline", {pipeline})')
            key = self._keys.key(memo, list(bound.values()), specialization, options)
        except Exception:
            self.explain(device, args, keywords)
            raise

        compiled = kernels.get(key)
        if compiled is None:
            try:
                parsed, signature, constexprs, attrs = kernel._pack_args(backend, seen, bound, specialization, options)
            except Exception as error:
                raise errors.blame(error, kernel.__name__) from None
            if backend.target.backend != "hip":  # the limits are CUDA's
                limits.check(kernel.__name__, signature)
            attrs |= keys.disk_cache_salt(list(bound.values()))
            compiled = kernel._do_compile(key, signature, device, constexprs, parsed, attrs, warmup)
            self._history.note(kernel.params, specialization, options, device)
        if not warmup and hasattr(type(compiled), "result"):  # still compiling in the background
            compiled = kernels[key] = compiled.result()
        return key, compiled

    def load(self, compiled: Any) -> Any:
        return load(compiled)

    def launch_foreign(self, compiled: Any, grid: Sequence[int], stream: int, values: tuple[Any, ...]) -> None:
        x, y, z = grid[0], *(grid[axis] if len(grid) > axis else 1 for axis in (1, 2))
        metadata = compiled.launch_metadata(grid, stream, *values)
        hooks = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
        compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, metadata, *hooks, *values)


def load(compiled: Any) -> Any:
    """Load a CompiledKernel with our launcher, if our driver is the active one. Returns its `_run`."""
    if type(driver.config().active) is driver.FastDriver:
        from fastlaunch.triton_backend import launcher  # imports cuda-python

        return launcher.load(compiled)
    if _launch.why_foreign() is None:  # Triton's HIP driver has been adopted
        from fastlaunch.triton_backend import hip_launcher

        return hip_launcher.load(compiled)
    compiled._init_handles()
    return compiled._run
