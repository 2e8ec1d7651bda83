"""`prepare`: a handle for a Triton kernel."""

import dataclasses
import inspect
import itertools
from collections.abc import Collection
from typing import Any

from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime.autotuner import Autotuner

from fastlaunch import _launch, counting, errors
from fastlaunch._launch import Bound, PerLaunch
from fastlaunch.arrays import state
from fastlaunch.gpu import release
from fastlaunch.prepared import binding, layers
from fastlaunch.prepared.base import Binary, Grid, Kernel
from fastlaunch.triton_backend import dispatcher, driver, versions
from fastlaunch.triton_backend.configure import configure_core
from fastlaunch.triton_backend.dispatcher import Source


class PreparedKernel(Kernel):
    """Its properties describe the variant that was prepared, or launched last."""

    def __init__(self, kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any], grid: Grid | None) -> None:
        outermost = layers.private_copy(kernel)
        *wrappers, self._innermost = layers.walk(outermost)
        self._wrappers, jit = wrappers, self._innermost.kernel
        super().__init__(jit.__name__, outermost, self._innermost.counters)
        self.stats_name = counting.name_of(jit)
        if self._innermost.refusal is not None:
            raise ValueError(f"{self.name}: {self._innermost.refusal}")
        driver.private_driver()
        release.flush()

        declared = self._declared = jit.signature.parameters
        try:
            by_position = jit.signature.bind_partial(*args).arguments
        except TypeError as error:
            raise errors.blame(error, self.name) from None
        self._star = next((p.name for p in declared.values() if p.kind is p.VAR_POSITIONAL), None)
        # Calls are spelled as the example is, which is what callbacks expect.
        self._positional = [name for name in by_position if name != self._star]
        given = by_position | keywords
        supplied = set().union(*map(layers.supplied_by, wrappers)) - given.keys()
        runtime = [p.name for p in jit.params if not p.is_constexpr and p.name not in supplied]
        self._parameters = {name: declared[name] for name in runtime}
        self._fixed = {name: value for name, value in given.items() if name not in runtime}
        if not wrappers:  # a heuristic can replace a fixed value
            self._innermost.unchanging = {name for name, value in self._fixed.items() if _launch.is_frozen(value)}
        self._scalars = {name: value for name, value in given.items() if isinstance(value, int | float)}

        examples = list(map(self._example, args, [*self._positional, *[f"*{self._star}"] * len(args)]))
        keywords = {name: self._example(value, name) if name in runtime else value for name, value in keywords.items()}
        try:
            has_read_only = state.any_read_only((*examples, *keywords.values()))
            with _launch.Carrier(jit, _launch.LaunchOverrides(grid, None, has_read_only)):
                compiled = outermost.run(*examples, grid=grid, warmup=True, **keywords)
        except layers.NeedsGrid:
            return
        finally:
            for tuner in wrappers:
                if isinstance(tuner, Autotuner):
                    tuner.nargs = None
        if compiled is not None:
            self._latest = compiled.result() if hasattr(type(compiled), "result") else compiled
            if self._latest.src.fn is jit:
                self._innermost.load(self._latest)
            else:  # a replaced `run` has called the original kernel, which owns this one
                dispatcher.load(self._latest)

    def _example(self, value: Any, name: str) -> Any:
        try:
            return _launch.as_argument(value)
        except Exception as error:
            raise errors.blame(error, self.name, name) from None

    def _varying(self, given: dict[str, Any]) -> Collection[str]:
        if any(map(layers.overrides_run, self._wrappers)):
            return self._declared
        descriptors = {name for name, value in given.items() if binding.holds_descriptor(value)}  # hooks edit them
        return (descriptors & self._declared.keys()).union(*map(layers.supplied_by, self._wrappers))

    def _settle(self, grid: _launch.FixedGrid, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Work out the grid for each config, without a launch."""
        kwargs = {name: value for name, value in kwargs.items() if name in self._parameters}
        try:
            given = inspect.Signature(list(self._parameters.values())).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise errors.blame(error, self.name) from None
        given = {name: self._example(value, name) for name, value in given.items()}
        layers.try_grid([*self._wrappers, self._innermost], given | self._fixed | {"grid": grid, "warmup": False})

    def _pack(self, bound: Bound, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        kernel = self._innermost.kernel
        if kernel.pre_run_hooks or any(map(layers.has_hooks, self._wrappers)):
            if callable(grid):
                self._settle(grid, args, kwargs)
            return  # a rehearsal would run them, and they may write to the arrays
        packed = bound._rehearse()
        if packed is not None and all(map(layers.only_chooses_a_config, self._wrappers)):
            bound._repeat(packed, PerLaunch(kernel, tuple(tuner.best_config for tuner in self._wrappers)))

    def _forget(self) -> None:
        self._innermost.kernel.device_caches.clear()  # a launch in progress holds its own kernel

    def _inner_call(self, sources: dict[str, Any], positional: int) -> tuple[list[Source], dict[str, Source]]:
        sources = sources | {name: (value,) for name, value in self._fixed.items()}
        names, rest = self._positional, list[Source]()
        if self._star in sources:
            star = sources.pop(self._star)
            rest += range(star.start, positional) if isinstance(star, slice) else [(value,) for value in star[0]]
        if rest:
            names = list(itertools.takewhile(lambda name: name != self._star, self._declared))
        leading = [sources.pop(name, (self._declared[name].default,)) for name in names] + rest
        # A default that the caller left out is left out for the wrappers too.
        return leading, {name: s for name, s in sources.items() if name in self._fixed or not isinstance(s, tuple)}

    def _binary(self) -> Binary:
        compiled = self._latest
        if self.closed:
            raise RuntimeError(f"{self.name}: the kernel has been closed")
        if compiled is None:
            raise RuntimeError(f"{self.name}: not tuned yet: launch it, or give prepare() a grid")
        metadata, names = compiled.metadata._asdict(), self._innermost.arg_names
        constants = {names[path[0]]: value for path, value in compiled.src.constants.items() if len(path) == 1}
        options = {field.name: metadata.get(field.name) for field in dataclasses.fields(CUDAOptions)}
        return Binary(
            signature={name: compiled.src.signature[name] for name in self._parameters},
            options=options | {name: value for name, value in constants.items() if name not in self._parameters},
            ptx=compiled.asm.get("ptx"),
            cubin=compiled.kernel,
            function=compiled.function,
            owner=compiled,
            threads=32 * metadata["num_warps"],
            shared_memory=metadata["shared"],
            scratch=metadata["global_scratch_size"] * metadata["num_ctas"],
            known_arguments=constants | self._scalars,
        )


def prepare(kernel: Any, /, *example_args: Any, grid: Grid | None = None, **constexprs_and_options: Any) -> Kernel:
    """Compile and load a kernel for arguments like these, and return a handle that is given only the runtime ones.

    Nothing is launched except to tune, which needs `grid`; without it, an autotuned kernel tunes at its first launch.
    The `pre_hook` of the chosen config is run on the examples.
    """
    if reason := versions.why_unsupported():
        raise RuntimeError(reason)
    configure_core()
    return PreparedKernel(kernel, example_args, constexprs_and_options, grid)
