"""A process has one driver. It is the real one where there is an NVIDIA GPU, unless --recording or --hip is given."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import fastlaunch
from fastlaunch import testing

BOTH_VENDORS = {
    "arguments",
    "calls",
    "compiled",
    "concurrency",
    "descriptors",
    "hooks",
    "properties",
    "state",
    "torch",
    "tuning",
}
pytest_plugins = ["fastlaunch.testing.plugin"]
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns if it is unset


def pytest_addoption(parser):
    parser.addoption("--recording", action="store_true", help="use the recording driver even if there is a GPU")
    parser.addoption("--hip", metavar="TARGET", help="run the tests that apply to AMD, on the recording HIP runtime")
    parser.addoption("--long", action="store_true", help="run the property and soak tests at full length")


def pytest_configure(config):
    config.addinivalue_line("markers", "nvidia: is not run with --hip")
    target = config.getoption("hip")
    config.on_gpu = not target and not config.getoption("recording") and testing.has_gpu()
    if target:
        testing.start_hip(target)
    elif not config.on_gpu:
        testing.start()


def pytest_ignore_collect(collection_path, config):
    is_test = collection_path.is_file() and collection_path.name.startswith("test_")
    return (is_test and not applies(collection_path, config)) or None


def applies(path, config):
    name = path.stem.removeprefix("test_")
    return name in BOTH_VENDORS or (name == "amd") == bool(config.getoption("hip"))


def pytest_runtest_setup(item):
    starts_cuda = "python" in item.fixturenames and item.path.stem != "test_amd"  # in a child process
    needs_nvidia = starts_cuda or item.get_closest_marker("nvidia")
    if not applies(item.path, item.config) or (needs_nvidia and item.config.getoption("hip")):
        pytest.skip("is for the other vendor")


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
def each_target(request, driver):
    """With --hip, a test that uses this runs for the given target and for one with 32-wide warps."""
    before = getattr(driver, "target", None)
    if before is not None:
        driver.target = request.param
    yield
    if before is not None:
        driver.target = before


def pytest_generate_tests(metafunc):
    if "each_target" in metafunc.fixturenames and (target := metafunc.config.getoption("hip")):
        metafunc.parametrize("each_target", sorted({target, "gfx1100"}), indirect=True)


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
