import pytest

import fastlaunch.testing
from fastlaunch.testing.plugin import recording_driver  # noqa: F401 (pytest_plugins works only in the root folder)

fastlaunch.testing.start()  # before torch is imported, which loads the real driver where there is one
fastlaunch.install()


@pytest.fixture(autouse=True)
def _has_a_saved_run(request):
    """pytest-benchmark passes a test that it has nothing to compare with."""
    if request.config.getoption("benchmark_compare") and "benchmark" in request.fixturenames:
        saved_runs = request.config._benchmarksession.compared_mapping.values()
        if not any(request.node.nodeid in run for run in saved_runs):
            pytest.fail(f"no saved run has {request.node.nodeid}: run with --benchmark-save first")
