"""`prepare`: a handle for a Triton kernel."""

import dataclasses
import inspect
from typing import Any

from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime.autotuner import Autotuner

from fastlaunch import _core, errors
from fastlaunch.glue import driver, versions
from fastlaunch.glue.dispatcher import Source
from fastlaunch.prepared import layers
from fastlaunch.prepared.base import Grid, Kernel


class PreparedKernel(Kernel):
    """Its properties describe the variant that was prepared, or launched last."""

    def __init__(self, kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any], grid: Grid | None) -> None:
        outermost = layers.private_copy(kernel)
        *wrappers, self._innermost = layers.walk(outermost)
        jit = self._innermost.kernel
        super().__init__(jit.__name__, outermost, self._innermost.counters)
        if self._innermost.refusal is not None:
            raise ValueError(f"{self.name}: {self._innermost.refusal}")
        driver.private_driver()

        declared = jit.signature.parameters
        self._positional = list(declared)[: len(args)]  # spelled as in the example, which is what callbacks expect
        given = dict(zip(declared, args, strict=False)) | keywords
        supplied = set().union(*map(layers.supplied_by, wrappers)) - given.keys()
        runtime = [p.name for p in jit.params if not p.is_constexpr and p.name not in supplied]
        self._parameters = {name: declared[name] for name in runtime}
        self._fixed = {name: value for name, value in given.items() if name not in runtime}
        self._scalars = {name: value for name, value in given.items() if isinstance(value, int | float)}

        examples = [self._example(value, name) for value, name in zip(args, [*declared, *["*"] * len(args)], strict=False)]
        keywords = {name: self._example(value, name) if name in runtime else value for name, value in keywords.items()}
        try:
            compiled = outermost.run(*examples, grid=grid, warmup=True, **keywords)
        except layers.NeedsGrid:
            return
        finally:
            for tuner in wrappers:
                if isinstance(tuner, Autotuner):
                    tuner.nargs = None
        if compiled is not None:
            self._latest = compiled.result() if hasattr(type(compiled), "result") else compiled
            self._innermost.load(self._latest)

    def _example(self, value: Any, name: str) -> Any:
        try:
            return _core.as_argument(value)
        except Exception as error:
            raise errors.blame(error, self.name, name) from None

    def close(self) -> None:
        super().close()
        self._innermost.kernel.device_caches.clear()  # a launch in progress holds its own kernel

    def _inner_call(self, sources: dict[str, Any], positional: int) -> tuple[list[Source], dict[str, Source]]:
        sources = sources | {name: (value,) for name, value in self._fixed.items()}
        leading: list[Source] = []
        for name in self._positional:
            source = sources.pop(name)
            if name in self._parameters and self._parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
                leading += range(source.start, positional) if isinstance(source, slice) else []
            else:
                leading.append(source)
        # A default that the caller left out is left out for the wrappers too.
        return leading, {name: s for name, s in sources.items() if name in self._fixed or not isinstance(s, tuple)}

    @property
    def _compiled(self) -> Any:
        if self.closed:
            raise RuntimeError(f"{self.name}: the kernel has been closed")
        if self._latest is None:
            raise RuntimeError(f"{self.name}: not tuned yet: launch it, or give prepare() a grid")
        return self._latest

    @property
    def signature(self) -> dict[str, Any]:  # type: ignore[override]
        return {name: self._compiled.src.signature[name] for name in self._parameters}

    @property
    def options(self) -> dict[str, Any]:  # type: ignore[override]
        """The constexprs, and the options that it was compiled with."""
        metadata = self._compiled.metadata
        names = [field.name for field in dataclasses.fields(CUDAOptions)]
        named = {name: getattr(metadata, name) for name in names if hasattr(metadata, name)}
        return named | {name: value for name, value in self._constants().items() if name not in self._parameters}

    def _constants(self) -> dict[str, Any]:
        names = self._innermost.arg_names
        return {names[path[0]]: value for path, value in self._compiled.src.constants.items() if len(path) == 1}

    @property
    def ptx(self) -> str | None:  # type: ignore[override]
        return self._compiled.asm.get("ptx")  # type: ignore[no-any-return]

    @property
    def cubin(self) -> bytes:  # type: ignore[override]
        return bytes(self._compiled.kernel)

    @property
    def shared_memory(self) -> int:  # type: ignore[override]
        return int(self._compiled.metadata.shared)

    @property
    def _function(self) -> int:  # type: ignore[override]
        return int(self._compiled.function)

    @property
    def _threads(self) -> int:  # type: ignore[override]
        return 32 * int(self._compiled.metadata.num_warps)

    def _scratch_per_program(self) -> int:
        return int(self._compiled.metadata.global_scratch_size * self._compiled.metadata.num_ctas)

    def _grid_arguments(self) -> dict[str, Any]:
        return self._constants() | self._scalars


def prepare(kernel: Any, /, *example_args: Any, grid: Grid | None = None, **constexprs_and_options: Any) -> Kernel:
    """Compile and load a kernel for arguments like these, and return a handle that is given only the runtime ones.

    Nothing is launched except to tune, which needs `grid`; without it, an autotuned kernel tunes at its first launch.
    """
    if reason := versions.why_unsupported():
        raise RuntimeError(reason)
    return PreparedKernel(kernel, example_args, constexprs_and_options, grid)
