"""A process has one CUDA driver. It is the real one where there is a GPU, unless --recording is given."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import fastlaunch
from fastlaunch import testing

pytest_plugins = ["fastlaunch.testing.plugin"]
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns if it is unset


def pytest_addoption(parser):
    parser.addoption("--recording", action="store_true", help="use the recording driver even if there is a GPU")
    parser.addoption("--long", action="store_true", help="run the property and soak tests at full length")


def pytest_configure(config):
    config.on_gpu = not config.getoption("recording") and testing.has_gpu()
    if not config.on_gpu:
        testing.start()


@pytest.fixture(autouse=True)
def _starts_and_ends_uninstalled():
    fastlaunch.reset_stats()
    yield
    fastlaunch.uninstall()


@pytest.fixture
def driver(request):
    if request.config.on_gpu:
        pytest.skip("needs the recording driver: run pytest --recording")
    return request.getfixturevalue("recording_driver")


@pytest.fixture
def fast(driver):
    """The recording driver, with fastlaunch installed."""
    fastlaunch.install()
    return driver


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def gpu(request):
    """torch, on a real GPU, with fastlaunch installed."""
    if not request.config.on_gpu:
        pytest.skip("needs a GPU")
    fastlaunch.install()
    return pytest.importorskip("torch")


@pytest.fixture
def long(request):
    return request.config.getoption("long")


@pytest.fixture
def python(tmp_path):
    """Run source in a new interpreter, which can import the tests' kernels."""

    def run(source, *args, before=(), check=True, **environment):
        script = tmp_path / "program.py"
        script.write_text(textwrap.dedent(source))
        paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment}
        command = [sys.executable, *before, script, *args]
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    return run
