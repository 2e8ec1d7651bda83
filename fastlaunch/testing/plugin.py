"""The pytest fixture. Use it with `pytest_plugins = ["fastlaunch.testing.plugin"]`, or `-p` and that name."""

from collections.abc import Iterator

import pytest

from fastlaunch.testing import RecordingDriver, running, start


@pytest.fixture
def recording_driver() -> Iterator[RecordingDriver]:
    """The recording driver, with nothing recorded yet. It is the HIP runtime if that has been started."""
    driver = running() or start()
    driver.reset()
    yield driver
    driver.reset()
