"""Threads, signals, forks and exit."""

import contextlib
import gc
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import triton

import fastlaunch

from binaries import SIGNATURE, loaded_modules, saxpy_cubin
from features import UNLOAD, on_nvidia
from oracle import total
from samples import OUT, X, Y, add, tuned

START = "import os, sys, fastlaunch.testing; driver = fastlaunch.testing.start(); from samples import *\n"


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(timeout=60)


@pytest.mark.parametrize("interface", ["plain", "tuned", *on_nvidia("prepared")])
def test_sixteen_threads_each_launch_their_own_arguments(fast, interface):
    kernel = tuned(key=()) if interface == "tuned" else triton.jit(add)
    kernel = fastlaunch.prepare(kernel, X, Y, OUT, 3) if interface == "prepared" else kernel
    barrier = threading.Barrier(16)
    fast.on_launch = lambda launch: time.sleep(0)

    def work(thread):
        fast.set_device(thread % 4)
        fast.set_stream(thread + 100)
        barrier.wait()
        for step in range(50):
            kernel[lambda meta: (meta["n"],)](X, Y, OUT, 1000 * thread + 2 * step + 3)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))
    seen = {(launch.device, launch.stream, launch.grid[0], launch.integer(3)) for launch in fast.take()}
    sizes = [(thread, 1000 * thread + 2 * step + 3) for thread in range(16) for step in range(50)]
    assert seen == {(thread % 4, thread + 100, n, n) for thread, n in sizes}
    assert (
        total("fast") >= 16 * 46
    )  # as in Triton, each of a device's four threads may compile, and displace the others


def test_a_threads_first_cuda_call_is_a_launch_on_its_own_device(fast):
    kernel = triton.jit(add)
    fast.set_device(2)
    kernel[(1,)](X, Y, OUT, 5)

    def first_call():
        fast.set_device(2, context=False)
        kernel[(1,)](X, Y, OUT, 5)

    in_thread(first_call)
    assert [launch.device for launch in fast.take()] == [2, 2] and total("fast") == 1


def test_the_gil_is_released_during_the_drivers_call(python):
    source = """
import threading, time
fastlaunch.install()
kernel = made_from("n")
for _ in range(2):
    kernel[(1,)](5)
with driver.quiet(block_for=2) as launched:
    thread = threading.Thread(target=kernel[(1,)], args=(5,))
    thread.start()
    while launched() == 0:
        time.sleep(0.001)
    assert fastlaunch.stats(kernel).fast == 1, "this thread ran only after the launch had returned"
    thread.join()
assert fastlaunch.stats(kernel).fast == 2
"""
    python(START + source)


@pytest.mark.parametrize("what", ["clear", "uninstall", *on_nvidia("close")])
def test_a_launch_in_progress_survives(fast, what):
    kernel = triton.jit(add)
    launcher = fastlaunch.prepare(kernel, X, Y, OUT, 5) if what == "close" else kernel
    launcher[(1,)](X, Y, OUT, 5)
    action = {
        "clear": kernel.device_caches.clear,
        "uninstall": fastlaunch.uninstall,
        "close": getattr(launcher, "close", 0),
    }
    unloads = []

    def meanwhile(launch):
        in_thread(action[what])
        unloads.append(fast.calls[UNLOAD])

    gc.collect()
    fast.on_launch, before = meanwhile, fast.calls[UNLOAD]
    launcher[(1,)](X, Y, OUT, 5)
    first, second = fast.take()
    assert first == second and unloads == [before]


def test_threads_launch_while_caches_are_cleared_and_fastlaunch_is_toggled(fast):
    kernel, stop = tuned(configs=[triton.Config({"BLOCK": 128})]), threading.Event()

    def work():
        count = 0
        while not stop.is_set():
            kernel[(1,)](X, Y, OUT, 5)
            count += 1
        return count

    with ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(work) for _ in range(4)]
        for _ in range(10):
            kernel.fn.device_caches.clear()
            time.sleep(0.02)
        # Stock Triton is not safe against a second thread while it loads a kernel, so this part runs warm.
        kernel[(1,)](X, Y, OUT, 5)
        time.sleep(0.2)
        for _ in range(30):
            fastlaunch.uninstall()
            time.sleep(0.002)
            fastlaunch.install()
            time.sleep(0.002)
        stop.set()
    launches = fast.take()
    assert len(launches) == sum(worker.result() for worker in workers) + 1 and len(set(launches)) == 1


def test_ctrl_c_stops_a_loop_of_launches_and_the_next_launch_works(fast):
    kernel = tuned()
    kernel[(1,)](X, Y, OUT, 5)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(20):
        with fast.quiet(), pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.003)
            for _ in range(10**8):
                kernel[lambda meta: (1,)](X, Y, OUT, 5)
    signal.signal(signal.SIGALRM, previous)
    kernel[(1,)](X, Y, OUT, 5)
    assert fast.launches[-1] == fast.launches[-2] and kernel.nargs is None


def test_a_forked_child_unloads_nothing(python):
    source = """
import gc
fastlaunch.install()
kernel = triton.jit(add)
kernel[(1,)](X, Y, OUT, 5)
handle = fastlaunch.prepare(kernel, X, Y, OUT, 5)
if os.fork() == 0:
    kernel.device_caches.clear()
    handle.close()
    gc.collect()
    os._exit(driver.calls["cuModuleUnload"])
assert os.wait()[1] == 0
handle.close()
assert driver.calls["cuModuleUnload"] == 1
"""
    python(START + source)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_started_after_install_launch_fast(python, method):
    python(f"""
        import multiprocessing, fastlaunch.testing
        from samples import *
        fastlaunch.install()

        def work(n):
            driver, kernel = fastlaunch.testing.start(), triton.jit(add)
            for _ in range(2):
                kernel[(1,)](X, Y, OUT, n)
            return driver.take()[1].integer(3), fastlaunch.stats(kernel).fast

        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                assert pool.apply(work, (7,)) == (7, 1)
    """)


def test_the_interpreter_exits_with_threads_still_launching(python):
    source = """
import threading, time
fastlaunch.install()
kernel = tuned()
kernel[(1,)](X, Y, OUT, 5)
bound = fastlaunch.prepare(kernel, X, Y, OUT, 5).bind((1,), X, Y, OUT, 5)
quiet = driver.quiet()
quiet.__enter__()

def forever():
    while True:
        kernel[lambda meta: (1,)](X, Y, OUT, 5)
        bound()

for _ in range(4):
    threading.Thread(target=forever, daemon=True).start()
time.sleep(0.2)
"""
    assert "Error" not in python(START + source).stderr


@pytest.mark.nvidia
@pytest.mark.parametrize("other", ["prepares", "launches"])
def test_threads_that_tune_copies_of_one_kernel_each_get_their_own_values_restored(fast, torch, other):
    kernel, outs = tuned(restore_value=["out"]), [torch.full((8,), 1.0), torch.full((8,), 2.0)]
    barrier = threading.Barrier(2)

    def meet(_):
        with contextlib.suppress(threading.BrokenBarrierError):  # as it is if one thread waits for the other
            barrier.wait(1)

    def work(out, n):
        if n == 6 and other == "launches":
            kernel[(1,)](out, out, out, n)
        else:
            fastlaunch.prepare(kernel, out, out, out, n, grid=(1,))

    triton.jit(add)[(1,)](X, Y, OUT, 5)  # makes our driver the active one
    fast.on_launch = meet
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, outs, (5, 6), timeout=60))
    assert [out[0].item() for out in outs] == [1.0, 2.0]


@pytest.mark.nvidia
@pytest.mark.parametrize("kind", ["prepared", "loaded"])
@pytest.mark.parametrize("name", ["registers", "spills", "blocks_per_multiprocessor"])
def test_a_kernel_that_is_closed_while_a_property_is_read_stays_loaded_until_then(driver, monkeypatch, kind, name):
    from fastlaunch.gpu import binary

    def close_then_call(*args, call=binary.call):
        monkeypatch.undo()
        in_thread(lambda: (driver.set_device(0), kernel.close()))
        return call(*args)

    function = triton.jit(add)  # Triton keeps the last one of each name, with its binaries
    before = loaded_modules(driver)
    if kind == "prepared":
        kernel = fastlaunch.prepare(function, X, Y, OUT, 5)
    else:
        kernel = fastlaunch.load(saxpy_cubin(), "saxpy", SIGNATURE, 32)
    expected = getattr(kernel, name)
    monkeypatch.setattr(binary, "call", close_then_call)
    assert getattr(kernel, name) == expected and kernel.closed and loaded_modules(driver) == before
