"""Runs races under pytest-benchmark, and prints their ratios at the end."""

import contextlib
import json
from pathlib import Path

import pytest

import fastlaunch
from fastlaunch import testing
from fastlaunch.bench import report
from fastlaunch.bench.stage import Stage

ROWS = pytest.StashKey[dict]()
STAGE = pytest.StashKey[Stage]()


def pytest_addoption(parser):
    parser.addoption("--bursts", type=int, default=50, help="bursts per contender")
    parser.addoption("--save-table", metavar="FILE", help="write the results as JSON")


def pytest_configure(config):
    config.stash[ROWS] = {}
    config.stash[STAGE] = Stage(recording=not testing.has_gpu())


@pytest.fixture
def stage(request):
    yield request.config.stash[STAGE]
    fastlaunch.uninstall()


@pytest.fixture
def gpu(stage):
    if stage.driver is not None or stage.torch is None:
        pytest.skip("needs a GPU and torch")
    return stage


@pytest.fixture
def note(request):
    """Add a row of microseconds by contender to this module's table."""

    def add(title, microseconds, target=None):
        row = {"name": request.node.name, "title": title, "target": target, "microseconds": microseconds}
        request.config.stash[ROWS].setdefault(request.module.__name__, []).append(row)

    return add


@pytest.fixture
def run_race(benchmark, note, request):
    """pytest-benchmark times one contender. The others take their turns between its rounds."""

    def run(race, title, target=None, subject="fastlaunch"):
        with contextlib.ExitStack() as cleanup:

            def between_rounds():
                cleanup.close()
                race.stage.synchronize()
                race.lap(skip=subject)
                return (race.get_ready(subject, cleanup),), {}

            benchmark.pedantic(lambda burst: burst(), setup=between_rounds, rounds=request.config.getoption("bursts"))
        race.samples[subject] = benchmark.stats.stats.data
        benchmark.extra_info["microseconds"] = race.medians()
        note(title, race.medians(), target)

    return run


def pytest_terminal_summary(terminalreporter, config):
    machine, tables = config.stash[STAGE].describe(), config.stash[ROWS]
    for module, rows in tables.items():
        terminalreporter.section(module.removeprefix("test_"))
        terminalreporter.write_line(report.table(machine, rows))
        for row in rows:
            times = row["microseconds"]
            if row["target"] and not machine["recording_driver"]:
                ratio = times["fastlaunch"] / times["floor"]
                verdict = "met" if ratio <= row["target"] else "MISSED"
                terminalreporter.write_line(
                    f"{row['title']}: {ratio:.3f} of the floor, target {row['target']}: {verdict}"
                )
    if path := config.getoption("save_table"):
        Path(path).write_text(json.dumps({"machine": machine, "tables": tables}, indent=1))
