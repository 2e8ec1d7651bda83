"""The recording driver: a stand-in for CUDA, or for HIP, that runs nothing and keeps each launch.

Triton compiles real binaries without a GPU, so launch code can be tested and timed on any machine. Add
`pytest_plugins = ["fastlaunch.testing.plugin"]` to a `conftest.py` for the `recording_driver` fixture.
"""

from fastlaunch.testing.hip import RecordingHip
from fastlaunch.testing.machine import Launch, RecordingDriver
from fastlaunch.testing.startup import Buffer, has_gpu, running, start, start_hip

__all__ = ["Buffer", "Launch", "RecordingDriver", "RecordingHip", "has_gpu", "running", "start", "start_hip"]
