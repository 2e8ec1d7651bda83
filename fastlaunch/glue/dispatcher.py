"""The cold half of a kernel's dispatch: planning a call shape, and asking Triton to compile."""

import ast
import importlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import triton.language as tl
from triton import knobs

from fastlaunch import counting, errors
from fastlaunch._dispatch import Dispatcher, KernelPlan
from fastlaunch._key import Mode
from fastlaunch.glue import causes, driver, versions

_JIT = importlib.import_module("triton.runtime.jit")
MAX_PARAMETER_BYTES = 32764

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


def _reads_like_another_value(text: str) -> bool:
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text in ("inf", "-inf", "nan") or bool(tl.dtype.is_dtype(text))
    return True


def _ambiguous_strings(values: Sequence[Any], path: tuple[int, ...] = ()) -> Iterator[tuple[int, ...]]:
    """The places of strings that Triton's caches, which go by `str()`, would take for a number or a dtype."""
    for index, value in enumerate(values):
        plain = value.value if isinstance(value, tl.constexpr) else value
        if isinstance(plain, tuple):
            yield from _ambiguous_strings(plain, (*path, index))
        elif isinstance(plain, str) and _reads_like_another_value(plain):
            yield (*path, index)


def _least_bytes(declared: Any) -> int:
    """A lower bound on the parameter space of a type, cheap enough to take before compiling."""
    if isinstance(declared, tuple):
        return sum(map(_least_bytes, declared))
    if declared == "constexpr":
        return 0
    digits = declared.lstrip("iufpb")
    return max(int(digits) // 8, 1) if digits.isdigit() else 8


class KernelDispatcher(Dispatcher):
    def __init__(self, kernel: Any, prepared: bool = False) -> None:
        clashes = versions.with_knobs(kernel, {}).keys() & kernel.signature.parameters.keys()
        refusal = f"a parameter is named like Triton's option {clashes.pop()!r}" if clashes else None
        super().__init__(kernel, counting.counters_for(kernel), prepared, refusal)
        self._history = causes.History(self.counters.causes)
        self._first_spelling: dict[str, str] = {}

    def start_driver(self) -> str | None:
        """Returns why the launch must be left to Triton, if it must."""
        return driver.why_not_ours()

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
        return KernelPlan(sources, tuple(key for key, _ in parameters), bytes(modes))

    def explain(self, device: int, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        """Raise the error that Triton has for these arguments, if it has one, with the parameter's name."""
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
        """Find the kernel in Triton's cache, or have Triton compile it. It is None if a hook cancelled that."""
        kernel, (kernels, memo, _, backend, binder) = self.kernel, self.caches(device)
        seen = versions.with_knobs(kernel, keywords)
        try:
            bound, specialization, options = binder(*args, **seen)
            if pipeline is not None:
                specialization.append(f'("custom_pipeline", {pipeline})')
            key = self._key(memo, specialization, options)
        except Exception:
            self.explain(device, args, keywords)
            raise
        ambiguous = list(_ambiguous_strings(list(bound.values())))
        key += f"strings at {ambiguous}" if ambiguous else ""

        compiled = kernels.get(key)
        if compiled is None:
            parsed, signature, constexprs, attrs = kernel._pack_args(backend, seen, bound, specialization, options)
            self._check_size(signature)
            # Attributes of a parameter that does not exist change the disk cache's key, and nothing else.
            attrs.update({(-1, *path): [] for path in ambiguous})
            compiled = kernel._do_compile(key, signature, device, constexprs, parsed, attrs, warmup)
            self._history.note(kernel.params, specialization, options, device)
        if not warmup and hasattr(type(compiled), "result"):  # still compiling in the background
            compiled = kernels[key] = compiled.result()
        return key, compiled

    def _key(self, memo: dict[Any, str], specialization: list[Any], options: dict[str, Any]) -> str:
        # Triton's memo goes by equality, and so takes 0.0 for -0.0. It is right only for objects that print
        # their address.
        key = _JIT.compute_cache_key({}, specialization, options)
        if " at 0x" in key:
            constants = repr([entry for entry in specialization if " at 0x" not in repr(entry)])
            return str(_JIT.compute_cache_key(memo.setdefault(constants, {}), specialization, options))
        # The order of the options must not matter.
        ordered = _JIT.compute_cache_key({}, specialization, dict(sorted(options.items())))
        return self._first_spelling.setdefault(ordered, key)

    def _check_size(self, signature: Mapping[str, Any]) -> None:
        size = _least_bytes(tuple(signature.values()))
        if size > MAX_PARAMETER_BYTES:
            raise ValueError(
                f"{self.kernel.__name__}: the arguments take at least {size} bytes, "
                f"and the driver's limit is {MAX_PARAMETER_BYTES}"
            )

    def load(self, compiled: Any) -> Any:
        return load(compiled)

    def launch_foreign(self, compiled: Any, grid: Sequence[int], stream: int, values: tuple[Any, ...]) -> None:
        """Launch through a launcher that is not ours, as Triton would."""
        x, y, z = grid[0], *(grid[axis] if len(grid) > axis else 1 for axis in (1, 2))
        metadata = compiled.launch_metadata(grid, stream, *values)
        hooks = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
        compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, metadata, *hooks, *values)


def load(compiled: Any) -> Any:
    """Load a CompiledKernel with our launcher, if our driver is the active one. Returns its `_run`."""
    if driver.why_not_ours() is not None:
        compiled._init_handles()
        return compiled._run
    from fastlaunch.glue import launcher  # imports cuda-python

    return launcher.load(compiled)
