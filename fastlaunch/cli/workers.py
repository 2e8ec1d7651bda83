"""What runs inside each process of a program under `fastlaunch run`, and inside vLLM's workers."""

import atexit
import functools
import multiprocessing.util
import os
import sys
from collections.abc import Mapping

import fastlaunch


def vllm_plugin() -> None:
    if os.environ.get("FASTLAUNCH") == "1":
        start()


@functools.cache
def start() -> None:
    fastlaunch.install()
    if os.environ.get("FASTLAUNCH_REPORT") == "1":
        os.register_at_fork(after_in_child=fastlaunch.reset_stats)
        atexit.register(_print_report)
        # multiprocessing's forked workers skip atexit, and drop the finalizers that they inherit.
        _report_when_worker_ends(None)
        multiprocessing.util.register_after_fork(start, _report_when_worker_ends)


def _report_when_worker_ends(_: object) -> None:
    multiprocessing.util.Finalize(None, _print_report, exitpriority=-100)


def _states(states: list[str]) -> str:
    if len(states) == 2 and states[1] == f"not {states[0]}":
        states = [states[0], "not"]
    return ", then ".join(states)


def format_report(stats: Mapping[str, fastlaunch.KernelStats]) -> str:
    lines = []
    for name, counts in sorted(stats.items(), key=lambda entry: -entry[1].launches):
        lines.append(f"  {name}: {counts.launches} launches, {counts.fast / counts.launches:.1%} fast")
        if counts.misses:
            lines.append(f"    {counts.misses} first of a variant")
        lines += [f"    {count} left alone: {reason}" for reason, count in counts.left.items()]
        lines += [f"    compiled again for {key}: {_states(states)}" for key, states in counts.recompiled.items()]
    return "\n".join(lines)


_reported_by: set[int] = set()


def _print_report() -> None:
    stats = fastlaunch.stats()
    if os.getpid() not in _reported_by and (stats or multiprocessing.parent_process() is None):
        _reported_by.add(os.getpid())
        body = format_report(stats) or "  no launches"
        sys.stderr.write(f"fastlaunch report for process {os.getpid()} ({fastlaunch.status()})\n{body}\n")
        sys.stderr.flush()
