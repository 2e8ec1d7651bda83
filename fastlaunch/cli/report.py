"""The report of `fastlaunch run --report`: where the time went, and what did not take the fast path."""

import contextlib
import os
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any

import fastlaunch
from fastlaunch import _launch, counting, dropin

_samples: list[float] = []  # seconds that Triton's own `run` took, up to where it would launch
_MOST_SAMPLES = 10_000
_started = [0.0, 0.0, 0.0, 0.0, 0.0]  # `_totals` when the report began


def _totals() -> tuple[float, ...]:
    return time.perf_counter(), *_launch.launch_times(), _launch.seconds_saved_by_replays()


def reset() -> None:
    fastlaunch.reset_stats()
    _samples.clear()
    _started[:] = _totals()


def start() -> None:
    _started[:] = _totals()
    counting.is_timing = True
    if dropin.is_installed():
        _launch.time_launches(_sampling)


@contextlib.contextmanager
def _sampling(kernel: Any) -> Iterator[None]:
    """A pre-run hook is given the arguments that the innermost kernel gets, and times Triton's `run` on them."""
    from fastlaunch.triton_backend.configure import configure_core

    while not hasattr(kernel, "pre_run_hooks") and hasattr(kernel, "fn"):
        kernel = kernel.fn
    hooks, stock_run = getattr(kernel, "pre_run_hooks", None), configure_core().bodies["jit_run"]

    def sample(*args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(Exception):  # the launch itself raises whatever is wrong
            kernel.pre_run_hooks.remove(sample)
            for _ in range(2):  # the first fills Triton's memo of keys
                began = time.perf_counter()
                stock_run(kernel, *args, grid=None, warmup=True, **kwargs)
            _samples.append(time.perf_counter() - began)

    if hooks == [] and len(_samples) < _MOST_SAMPLES:
        hooks.append(sample)
    try:
        yield
    finally:
        if hooks and sample in hooks:
            hooks.remove(sample)


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def _times() -> Iterator[str]:
    run, launches, quick, slow, replays = (now - then for now, then in zip(_totals(), _started, strict=True))
    yield f"  {_duration(quick)} of {_duration(run)} ({quick / run:.1%}) went to {launches:.0f} launches"
    if slow:
        yield f"  {_duration(slow)} more went to launches that compiled, tuned or waited for the GPU"
    if _samples:
        each = statistics.median(_samples)
        yield (
            f"  about {_duration(launches * each)} saved on launches: Triton's own Python took {each * 1e6:.1f} µs "
            f"in {len(_samples)} sampled"
        )
    if replays:
        yield f"  about {_duration(replays)} of host time saved by replays, against each graph's quickest plain call"


def _states(states: list[str]) -> str:
    if len(states) == 2 and states[1] == f"not {states[0]}":
        states = [states[0], "not"]
    return ", then ".join(states)


def _of_kernel(name: str, counts: fastlaunch.KernelStats) -> Iterator[str]:
    yield f"  {name}: {counts.launches} launches, {counts.fast / counts.launches:.1%} fast"
    yield from (f"    {count} left alone: {reason}" for reason, count in counts.left.items())
    yield from (f"    another variant for {key}: {_states(states)}" for key, states in counts.recompiled.items())


def _of_graph(name: str, counts: fastlaunch.KernelStats) -> Iterator[str]:
    replayed = f"{counts.fast} replayed, with {counts.kernels} kernels" if counts.fast else "none replayed"
    yield f"  graph of {name}: {counts.launches} calls, {replayed}"
    if counts.left:
        yield f"    first obstacle: {_without_working_directory(next(iter(counts.left)))}"
    elif not counts.fast:
        yield "    first obstacle: too few calls had arguments of the same shapes and values"


def _without_working_directory(text: str) -> str:
    try:
        return text.replace(os.getcwd() + os.sep, "")
    except OSError:  # it has been deleted
        return text


def describe(stats: Mapping[str, fastlaunch.KernelStats]) -> str:
    graphs = [line for name in sorted(stats) if name in counting.graph_names for line in _of_graph(name, stats[name])]
    busiest = sorted(stats.keys() - counting.graph_names, key=lambda name: (-stats[name].launches, name))
    kernels = [line for name in busiest for line in _of_kernel(name, stats[name])]
    return "\n".join([*_times(), *graphs, *kernels]) if stats else "  no launches"
