"""Times contenders against each other.

Launches come in bursts, so that the queue never fills. The device is synchronised between bursts, outside the
clock. Contenders take turns, and each is given the median of its bursts.
"""

import ast
import contextlib
import dataclasses
import functools
import itertools
import linecache
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import fastlaunch
from fastlaunch import _launch
from fastlaunch.bench.cases import Case
from fastlaunch.bench.env import BenchEnv

BURST = 200
_WARM_UP = 20  # after a change of contender, so that the interpreter specializes the loop again
_OURS = ("fastlaunch", "prepared", "bound", "bound to addresses")  # they share the kernel's counts
_files = itertools.count()


@dataclasses.dataclass
class Contender:
    burst: Callable[[int], object]
    """Makes that many calls."""
    installed: bool = False
    context: Callable[[], Any] = contextlib.nullcontext


class Comparison:
    def __init__(self, env: BenchEnv, contenders: dict[str, Contender], calls: int = BURST) -> None:
        self.env, self.contenders, self.calls = env, contenders, calls
        self.samples: dict[str, list[float]] = {}

    def get_ready(self, name: str, cleanup: contextlib.ExitStack) -> Callable[[], object]:
        """Returns the burst to time."""
        contender = self.contenders[name]
        self.env.use_fastlaunch(contender.installed)
        cleanup.enter_context(contender.context())
        cleanup.enter_context(self.env.timing())
        contender.burst(min(_WARM_UP, self.calls))
        self.env.synchronize()
        return functools.partial(contender.burst, self.calls)

    def run_round(self, skip: str | None = None) -> None:
        """One burst of each contender."""
        for name in self.contenders:
            if name != skip:
                with contextlib.ExitStack() as cleanup:
                    burst = self.get_ready(name, cleanup)
                    start = time.perf_counter()
                    burst()
                    self.samples.setdefault(name, []).append(time.perf_counter() - start)
                self.env.synchronize()

    def medians(self) -> dict[str, float]:
        """Microseconds per call."""
        return {name: statistics.median(self.samples[name]) / self.calls * 1e6 for name in self.contenders}


def run_source(source: str, namespace: dict[str, Any]) -> dict[str, Any]:
    """Triton reads a kernel's source through `inspect`, so the text is registered as a file."""
    filename = f"<fastlaunch bench {next(_files)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec"), namespace)
    return namespace


def loop(statement: str, namespace: dict[str, Any]) -> Callable[[int], object]:
    """The statement's arguments are local variables, as they are at a real launch site."""
    names = {node.id for node in ast.walk(ast.parse(statement)) if isinstance(node, ast.Name)} & namespace.keys()
    defaults = "".join(f", {name}={name}" for name in sorted(names - {"triton", "kernel"}))
    source = f"def burst(calls{defaults}):\n    for i in range(calls):\n        {statement}\n"
    return run_source(source, namespace).pop("burst")


def _in_threads(burst: Callable[[int], object], threads: int) -> Callable[[int], object]:
    def together(calls: int) -> None:
        workers = [threading.Thread(target=burst, args=(max(calls // threads, 1),)) for _ in range(threads)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()

    return together if threads > 1 else burst


def why_skipped(case: Case, env: BenchEnv) -> str | None:
    if case.needs_nvidia and not env.is_nvidia:
        return "needs an NVIDIA GPU"
    if case.needs_hopper and not env.is_hopper:
        return "needs a Hopper or later GPU"
    return "needs torch" if case.needs_torch and env.torch is None else None


class CaseComparison(Comparison):
    """The floor, stock Triton and each of fastlaunch's interfaces on one case, checked to have the same effect."""

    def __init__(self, case: Case, env: BenchEnv) -> None:
        super().__init__(env, {})
        self.case, self.notes = case, list[str]()
        self._arrays = functools.cache(lambda _, make, *size: make(*size))
        self.namespace, ours = self._enter(installed=True)
        self.contenders["floor"] = self._floor()
        try:
            self.contenders["triton"] = self._enter(installed=False)[1]
        except Exception as error:  # Triton needs a C compiler, and before 3.8 torch
            if not env.is_nvidia:  # where fastlaunch needs all that Triton does, and the comparison is the point
                raise
            self.notes.append(f"stock Triton does not run here: {type(error).__name__}: {error}")
        self.contenders["fastlaunch"] = ours
        if case.example is not None and env.is_nvidia:
            self._add_prepared()
        self.check()

    def _enter(self, installed: bool) -> tuple[dict[str, Any], Contender]:
        """Each side has a kernel of its own, over the same arrays."""
        import triton
        from triton.tools.tensor_descriptor import TensorDescriptor

        self.env.use_fastlaunch(installed)
        order = itertools.count()
        namespace = {
            "__name__": f"{self.case.name}_{'fastlaunch' if installed else 'triton'}",
            "array": lambda *size: self._arrays(next(order), self.env.array, *size),
            "parameter": lambda *size: self._arrays(next(order), self.env.parameter, *size),
            **{"contextlib": contextlib, "fastlaunch": fastlaunch, "triton": triton, "tl": triton.language},
            "TensorDescriptor": TensorDescriptor,
        }
        run_source(self.case.source, namespace)
        burst = loop(self.case.call, namespace)
        with self.env.timing():
            burst(BURST)
        context = functools.partial(eval, self.case.context, namespace)
        return namespace, Contender(_in_threads(burst, self.case.threads), installed, context)

    def _floor(self) -> Contender:
        """A compiled loop over the driver's call, with the parameters already packed."""
        caught: list[_launch.Packed] = []
        _launch.intercept(caught.append)
        try:
            loop(self.case.call, self.namespace)(1)
        finally:
            _launch.intercept(None)
        self.packed = caught[0]
        return Contender(lambda calls: _launch.launch_packed(self.packed, _launch.get_stream(), calls))

    def _add_prepared(self) -> None:
        arguments = self.case.arguments
        self.env.use_fastlaunch(False)
        setup = f"""
handle = fastlaunch.prepare(kernel, {self.case.example})
bound = handle.bind((1,), {arguments})
def raw(value):
    if isinstance(value, tuple):
        return tuple(map(raw, value))
    return fastlaunch.pointer(value.data_ptr(), value.dtype) if hasattr(value, "data_ptr") else value
bound_raw = handle.bind((1,), *map(raw, [{arguments}]))
"""
        run_source(setup, self.namespace)
        statements = {"prepared": f"handle[(1,)]({arguments})", "bound": "bound()", "bound to addresses": "bound_raw()"}
        self.contenders |= {name: Contender(loop(statement, self.namespace)) for name, statement in statements.items()}

    def check(self) -> None:
        """Raises unless all contenders do the same, and fastlaunch does it on its fast path."""
        kernel, effects = self.namespace["kernel"], {}
        for name, contender in self.contenders.items():
            self.env.use_fastlaunch(contender.installed)
            before = fastlaunch.stats(kernel).fast
            with contender.context():
                effect = self.env.effect(functools.partial(contender.burst, 1), self.namespace["out"])
            effects[name] = effect if self.env.driver is None else effect[:1]
            if name in _OURS and (fastlaunch.stats(kernel).fast > before) != self.case.is_fast:
                raise RuntimeError(
                    f"{self.case.name}, {name}: the launch did not take the expected path: {fastlaunch.status()}"
                )
        if any(effect != effects["floor"] for effect in effects.values()) or effects["floor"] == []:
            raise RuntimeError(f"{self.case.name}: the contenders differ: {effects}")
