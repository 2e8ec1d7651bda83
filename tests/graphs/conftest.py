"""These tests run on either driver. On the recording one, `emulation` does what the GPU would have done."""

import importlib.util

import pytest

import fastlaunch

collect_ignore_glob = ["*"] if importlib.util.find_spec("torch") is None else []


@pytest.fixture(autouse=True)
def _computes(request):
    import emulation
    import graphing

    fastlaunch.install()
    graphing.DEVICE[0] = "cuda" if request.config.on_gpu else "cpu"
    if request.config.on_gpu:
        yield
    else:
        with emulation.computing(request.getfixturevalue("driver")):
            yield
