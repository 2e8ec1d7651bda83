"""Prepared and loaded kernels beside stream captures that others make, as `torch.cuda.graph` does."""

import contextlib
import functools
import gc
import threading

import numpy as np
import pytest
import triton
from test_arrays import DLPack, Interface

import fastlaunch
from fastlaunch.gpu import memory, release
from fastlaunch.gpu.api import call, cuda

from binaries import library_cubin, loaded_modules
from samples import OUT, X, Y, add, tuned

STREAM = 0x50


@pytest.fixture(autouse=True)
def _no_kernel_is_left_over():
    triton.jit(add)  # Triton keeps the last kernel of each name, and its module


@contextlib.contextmanager
def capture(driver, current=True):
    """Gives a function that replays the graph afterwards, and returns its launches."""
    call("cuStreamBeginCapture", STREAM, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)

    def replay():
        driver.take()
        call("cuGraphLaunch", call("cuGraphInstantiate", graph, 0), 0)
        return driver.take()

    try:
        with driver.on_stream(STREAM if current else 0):
            yield replay
    finally:
        graph = call("cuStreamEndCapture", STREAM)


def prepared():
    return fastlaunch.prepare(triton.jit(add), X, Y, OUT, 5)


def prepared_and_tuned():
    return fastlaunch.prepare(tuned(), X, Y, OUT, 5, grid=(1,))


def loaded():
    return fastlaunch.load(triton.jit(add).warmup(X, Y, OUT, 5, grid=(1,)))


@pytest.mark.parametrize("make", [prepared, prepared_and_tuned, loaded])
@pytest.mark.parametrize("how", ["current stream", "named stream", "bound", "bound to the stream"])
@pytest.mark.parametrize("closes", [False, True])
def test_a_captured_binary_stays_loaded(driver, make, how, closes):
    before, kernel = loaded_modules(driver), make()
    options = {"stream": STREAM} if how in ("named stream", "bound to the stream") else {}
    bound = kernel.bind((1,), X, Y, OUT, 5, **options)
    launch = bound if "bound" in how else functools.partial(kernel[(1,)], X, Y, OUT, 5, **options)
    launch()
    with capture(driver, current=not options) as replay:
        launch()
        launch()
    if closes:
        kernel.close()
    del kernel, bound, launch
    assert loaded_modules(driver) == before + 1 and [launch.name for launch in replay()] == ["add"] * 2
    assert sum(counts.fast for counts in fastlaunch.stats().values()) >= 3


@pytest.mark.parametrize("make", [prepared, loaded])
def test_a_binary_that_was_not_captured_is_unloaded(driver, make):
    before = loaded_modules(driver)
    with make() as kernel:
        kernel[(1,)](X, Y, OUT, 5, stream=0x60)
        with capture(driver):
            kernel.bind((1,), X, Y, OUT, 5)
    assert loaded_modules(driver) == before


def test_the_driver_is_not_asked_about_the_default_stream(driver):
    kernel = prepared()
    driver.calls.clear()
    kernel[(1,)](X, Y, OUT, 5)
    kernel.bind((1,), X, Y, OUT, 5)()
    assert driver.calls["cuStreamIsCapturing"] == 0 and len(driver.take()) == 2


@pytest.mark.parametrize("make", [prepared, loaded, lambda: memory.Allocation(8)])
def test_no_finalizer_calls_the_driver(driver, make):
    before, cycle = loaded_modules(driver), [make()]
    cycle.append(cycle)
    with capture(driver):
        driver.calls.clear()
        del cycle
        gc.collect()
        assert not driver.calls
    prepared().close()
    assert len(driver.modules) == before and driver.calls["cuModuleUnload"] + driver.calls["cuMemFree"] == 2


@pytest.mark.parametrize("where", ["current stream", "other stream", "other thread"])
def test_closing_and_loading_leave_a_capture_valid(driver, where):
    before, kernel, other = loaded_modules(driver), prepared(), loaded()

    def work():
        other.close()
        loaded().close()

    with capture(driver, current=where == "current stream") as replay:
        kernel[(1,)](X, Y, OUT, 5, stream=STREAM)
        if where == "other thread":
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
        else:
            work()
        assert where != "current stream" or len(driver.modules) == before + 3
    assert len(replay()) == 1 and loaded_modules(driver) == before + 1


def test_the_recording_driver_refuses_what_breaks_a_real_capture(driver):
    module = call("cuModuleLoadData", library_cubin())
    with pytest.raises(RuntimeError, match="CAPTURE_INVALIDATED"), capture(driver):
        assert cuda.cuModuleUnload(module)[0] == cuda.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
    call("cuModuleUnload", module)


def test_what_waits_to_be_released_stays_bounded(driver):
    before = loaded_modules(driver)
    for _ in range(20):
        fastlaunch.load_module(library_cubin())
        assert len(driver.modules) == before + 1


def test_an_argument_of_a_release_lives_until_the_release(driver):
    events = []
    owner, held = (type("Thing", (), {"__del__": lambda self: events.append("freed")})() for _ in range(2))
    release.when_collected(owner, lambda _: events.append("released"), held)
    del owner, held
    assert events == ["freed"]
    release.flush()
    assert events == ["freed", "released", "freed"]


@pytest.mark.parametrize("make", [Interface, lambda: Interface(stream=0x90), lambda: DLPack(np.zeros(8, np.float32))])
@pytest.mark.parametrize("mixed", [False, True])
def test_another_librarys_array_is_captured_without_events(driver, make, mixed):
    args = make(), X if mixed else make(), make(), 8
    kernel = fastlaunch.prepare(triton.jit(add), *args)
    bound = kernel.bind((1,), *args)
    with capture(driver) as replay:
        kernel[(1,)](*args)
        bound()
        assert driver.launches == []
    assert len(replay()) == 2 and driver.waits == []


def test_the_drop_in_captures_a_pointer_as_triton_does(fast):
    kernel, pointer = triton.jit(add), fastlaunch.pointer(Interface())
    with capture(fast) as replay:
        for _ in range(2):
            kernel[(1,)](pointer, Y, OUT, 8)
    assert len(replay()) == 2 and fast.waits == [] and fastlaunch.stats(kernel).fast == 1


def test_what_cannot_be_captured_is_refused_and_leaves_the_capture_valid(driver):
    kernel, untuned = prepared(), fastlaunch.prepare(tuned(), X, Y, OUT, 5)
    counter = fastlaunch.load_module(library_cubin()).variable("counter", "i4")
    with capture(driver) as replay:
        for use, words in [
            (
                lambda: kernel[(1,)](X, Interface(stream=STREAM), OUT, 5, stream=0),
                "an array's stream is being captured",
            ),
            (lambda: untuned[(1,)](X, Y, OUT, 5), "add: tuning waits for the device"),
            (counter.read, "reading the variable counter waits for the device"),
        ]:
            with pytest.raises(RuntimeError, match=words):
                use()
        kernel[(1,)](X, Y, OUT, 5)
    assert len(replay()) == 1
