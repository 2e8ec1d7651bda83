"""What runs inside each process of a program under `fastlaunch run`, and inside vLLM's workers."""

import atexit
import functools
import multiprocessing.util
import os
import sys

import fastlaunch
from fastlaunch.cli import report


def vllm_plugin() -> None:
    if os.environ.get("FASTLAUNCH") == "1":
        start()


@functools.cache
def start() -> None:
    fastlaunch.install()
    if os.environ.get("FASTLAUNCH_REPORT") == "1":
        report.start()
        os.register_at_fork(after_in_child=report.reset)
        atexit.register(_print_report)
        # multiprocessing's forked workers skip atexit, and drop the finalizers that they inherit.
        _report_when_worker_ends(None)
        multiprocessing.util.register_after_fork(start, _report_when_worker_ends)


def _report_when_worker_ends(_: object) -> None:
    multiprocessing.util.Finalize(None, _print_report, exitpriority=-100)


_reported_by: set[int] = set()


def _print_report() -> None:
    stats = fastlaunch.stats()
    if os.getpid() not in _reported_by and (stats or multiprocessing.parent_process() is None):
        _reported_by.add(os.getpid())
        body = report.describe(stats)
        sys.stderr.write(f"fastlaunch report for process {os.getpid()} ({fastlaunch.status()})\n{body}\n")
        sys.stderr.flush()
