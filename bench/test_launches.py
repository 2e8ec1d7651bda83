"""Every case, through each interface that takes it."""

import pytest

from fastlaunch.bench import cases
from fastlaunch.bench.race import CaseRace, why_skipped

import peers


@pytest.mark.parametrize("case", cases.ALL, ids=lambda case: case.name)
def test_launch(case, stage, run_race):
    if reason := why_skipped(case, stage):
        pytest.skip(reason)
    race = CaseRace(case, stage)
    if case in cases.ROWS[:3] and stage.driver is None and stage.torch is not None:
        peers.add_to(race)
    run_race(race, case.title, case.target)
