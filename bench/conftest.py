"""Runs comparisons under pytest-benchmark, and prints their ratios at the end."""

import contextlib
import json
from pathlib import Path

import pytest

import fastlaunch
from fastlaunch import testing
from fastlaunch.bench import report
from fastlaunch.bench.env import BenchEnv

ROWS = pytest.StashKey[dict]()
ENV = pytest.StashKey[BenchEnv]()


def pytest_addoption(parser):
    parser.addoption("--bursts", type=int, default=50, help="bursts per contender")
    parser.addoption("--compile", action="store_true", help="also time torch.compile, which takes minutes")
    parser.addoption("--save-table", metavar="FILE", help="write the results as JSON")


def pytest_configure(config):
    config.stash[ROWS] = {}
    config.stash[ENV] = BenchEnv(recording=not testing.has_gpu())


@pytest.fixture
def env(request):
    yield request.config.stash[ENV]
    fastlaunch.uninstall()


@pytest.fixture
def gpu(env):
    if env.driver is not None or env.torch is None:
        pytest.skip("needs a GPU and torch")
    return env


@pytest.fixture
def note(request):
    """Add a row of microseconds by contender to this module's table."""

    def add(title, microseconds, target=None, per_second=False, table=None):
        row = {"name": request.node.name, "title": title, "target": target, "microseconds": microseconds}
        row["per_second"] = per_second
        request.config.stash[ROWS].setdefault(table or request.module.__name__, []).append(row)

    return add


@pytest.fixture
def run_comparison(benchmark, note, request):
    """pytest-benchmark times one contender. The others take their turns between its rounds."""

    def run(comparison, title, target=None, subject="fastlaunch"):
        with contextlib.ExitStack() as cleanup:

            def between_rounds():
                cleanup.close()
                comparison.env.synchronize()
                comparison.run_round(skip=subject)
                return (comparison.get_ready(subject, cleanup),), {}

            benchmark.pedantic(lambda burst: burst(), setup=between_rounds, rounds=request.config.getoption("bursts"))
        comparison.samples[subject] = benchmark.stats.stats.data
        benchmark.extra_info["microseconds"] = comparison.medians()
        note(title, comparison.medians(), target)

    return run


def pytest_terminal_summary(terminalreporter, config):
    machine, tables = config.stash[ENV].describe(), config.stash[ROWS]
    for module, rows in tables.items():
        terminalreporter.section(module.removeprefix("test_"))
        terminalreporter.write_line(report.table(machine, rows))
        for row in rows:
            times = row["microseconds"]
            if row["per_second"]:
                rates = ", ".join(f"{name} {1e6 / time:.0f}" for name, time in times.items())
                terminalreporter.write_line(f"{row['title']}, per second: {rates}")
            if row["target"] and not machine["recording_driver"]:
                ratio = times["fastlaunch"] / times["floor"]
                verdict = "met" if ratio <= row["target"] else "MISSED"
                terminalreporter.write_line(
                    f"{row['title']}: {ratio:.3f} of the floor, target {row['target']}: {verdict}"
                )
    if path := config.getoption("save_table"):
        Path(path).write_text(json.dumps({"machine": machine, "tables": tables}, indent=1))
