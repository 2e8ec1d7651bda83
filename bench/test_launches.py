"""Every case, through each interface that takes it."""

import pytest

from fastlaunch.bench import cases
from fastlaunch.bench.comparison import CaseComparison, why_skipped

import peers


@pytest.mark.parametrize("case", cases.ALL, ids=lambda case: case.name)
def test_launch(case, env, run_comparison):
    if reason := why_skipped(case, env):
        pytest.skip(reason)
    comparison = CaseComparison(case, env)
    if case in cases.ROWS[:3] and env.driver is None and env.torch is not None:
        peers.add_to(comparison)
    run_comparison(comparison, case.title, case.target)
