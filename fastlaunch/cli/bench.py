"""`fastlaunch bench`"""

import argparse
import importlib.util
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import fastlaunch
from fastlaunch import testing
from fastlaunch.bench import cases, report
from fastlaunch.bench.comparison import CaseComparison, why_skipped
from fastlaunch.bench.env import BenchEnv, HipBenchEnv
from fastlaunch.gpu import presence


def _check_plot(path: Path, fail: Callable[[str], NoReturn]) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        fail("--plot needs matplotlib: pip install matplotlib")
    if path.suffix not in (".png", ".svg", ".pdf"):
        fail(f"--plot: {path} must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        fail(f"--plot: there is no folder {path.parent}")


def _env(on_recording_hip: bool) -> BenchEnv:
    if on_recording_hip:
        return HipBenchEnv(recording=True)
    if presence.is_amd():
        return HipBenchEnv(recording=not importlib.import_module("torch").cuda.is_available())
    return BenchEnv(recording=not testing.has_gpu())


def main(options: argparse.Namespace, fail: Callable[[str], NoReturn]) -> int:
    if options.plot:
        _check_plot(Path(options.plot), fail)
    env = _env(options.hip)
    fastlaunch.install()
    if not fastlaunch.status():
        fail(f"fastlaunch is {fastlaunch.status()}")
    chosen = cases.ALL if options.all else cases.ROWS
    rows, notes = [], []
    for number, case in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {case.title}", file=sys.stderr, flush=True)
        if reason := why_skipped(case, env):
            notes.append(f"{case.title}: {reason}")
            continue
        comparison = CaseComparison(case, env)
        for _ in range(options.bursts):
            comparison.run_round()
        rows.append({"name": case.name, "title": case.title, "microseconds": comparison.medians()})
        notes += [note for note in comparison.notes if note not in notes]

    machine = env.describe()
    if options.json:
        print(json.dumps({"machine": machine, "bursts": options.bursts, "cases": rows, "notes": notes}, indent=2))
    else:
        print("", report.table(machine, rows), *notes, sep="\n")
    if options.plot:
        report.plot(machine, rows, options.plot)
    return 0
