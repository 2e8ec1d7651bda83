"""Hooks fire as Triton fires them, and the launch stays fast."""

import pytest
import triton
from triton import knobs

from features import ON_HIP
from oracle import error_of, same_as_triton
from samples import OUT, X, Y, add, copy_with_device_descriptor


@pytest.fixture(autouse=True)
def _fresh_hooks(monkeypatch):
    for name in ("launch_enter_hook", "launch_exit_hook"):
        monkeypatch.setattr(knobs.runtime, name, knobs.HookChain())
    yield
    triton.set_allocator(triton.runtime._allocation._NULL_ALLOCATOR)


def describe(metadata):
    return metadata and {key: value for key, value in metadata.get().items() if key != "function"}


@pytest.mark.parametrize("grid", [(2,), (0,)])
def test_every_callback_in_tritons_order(driver, grid):
    def scenario():
        log = []
        kernel = triton.jit(copy_with_device_descriptor, launch_metadata=lambda grid, _, args: {"seen": (grid, args)})
        triton.set_allocator(lambda *args: log.append(("allocate", args)) or Y)
        kernel.add_pre_run_hook(lambda *args, **kwargs: log.append(("pre-run", args, list(kwargs.items()))))
        driver.on_launch = lambda _: log.append("launch")
        with knobs.runtime.scope():
            knobs.runtime.launch_enter_hook = lambda metadata: log.append(("enter", describe(metadata)))
            knobs.runtime.launch_exit_hook = lambda metadata: log.append(("exit", describe(metadata)))
            for _ in range(2):
                kernel[lambda meta: log.append("grid") or grid](X, OUT, rows=32, num_warps=4)
        return log

    assert len(same_as_triton(driver, scenario, fast=1)[0]) == (12 if grid[0] else 10) - 2 * ON_HIP  # no scratch


@pytest.mark.parametrize("which", ["launch_enter_hook", "launch_exit_hook", "pre_run_hooks"])
def test_a_hook_starts_and_stops_with_the_next_launch(driver, which):
    def scenario():
        kernel, fired, counts = triton.jit(add), [], []
        hooks = kernel.pre_run_hooks if which == "pre_run_hooks" else getattr(knobs.runtime, which).calls
        for step in range(5):
            if step == 2:
                hooks.append(lambda *args, **kwargs: fired.append(None))
            if step == 4:
                hooks.clear()
            kernel[(1,)](X, Y, OUT, 5)
            counts.append(len(fired))
        return counts

    assert same_as_triton(driver, scenario, fast=4)[0] == [0, 0, 1, 2, 2]


def test_without_an_enter_hook_the_exit_hook_gets_no_metadata(driver):
    def scenario():
        kernel, seen = triton.jit(add), []
        with knobs.runtime.scope():
            knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook = None, seen.append
            for _ in range(2):
                kernel[(1,)](X, Y, OUT, 5)
        return seen

    assert same_as_triton(driver, scenario)[0] == [None, None]


@pytest.mark.nvidia
def test_a_failed_launch_skips_the_exit_hook(driver):
    def scenario():
        kernel, seen = triton.jit(add), []
        kernel[(1,)](X, Y, OUT, 5)
        with knobs.runtime.scope():
            knobs.runtime.launch_exit_hook = lambda metadata: seen.append("exit")
            driver.fail("cuLaunchKernelEx", 719)
            seen.append(type(error_of(lambda: kernel[(1,)](X, Y, OUT, 5))))
            kernel[(1,)](X, Y, OUT, 5)
        return seen

    assert same_as_triton(driver, scenario)[0] == [RuntimeError, "exit"]


def test_compile_hooks_fire_only_on_a_miss_and_can_cancel(driver):
    def scenario():
        kernel, seen = triton.jit(add), []
        with knobs.runtime.scope():
            knobs.runtime.jit_post_compile_hook = lambda key, **_: seen.append(("compiled", key))
            for cancel in (True, True, False, True):
                knobs.runtime.jit_cache_hook = lambda key, cancel=cancel, **_: seen.append(("miss", key)) or cancel
                seen.append(kernel[(1,)](X, Y, OUT, 5) is None)
        return seen

    same_as_triton(driver, scenario, fast=1)


@pytest.mark.parametrize("where", ["grid", "hook", "driver"])
def test_a_callback_may_launch_and_clear_the_caches(driver, where):
    def scenario():
        kernel, busy = triton.jit(add), []

        def meddle(*_):
            if not busy:
                busy.append(None)
                kernel[(9,)](Y, X, OUT, 7)
                kernel.device_caches.clear()
                busy.clear()
            return (2,)

        kernel[(1,)](X, Y, OUT, 5)
        with knobs.runtime.scope():
            knobs.runtime.launch_enter_hook = meddle if where == "hook" else None
            driver.on_launch = meddle if where == "driver" else None
            for _ in range(2):
                kernel[meddle if where == "grid" else (2,)](X, Y, OUT, 5)

    same_as_triton(driver, scenario)


def test_a_callback_that_raises_stops_the_launch(driver):
    def scenario():
        kernel = triton.jit(add)
        kernel[(1,)](X, Y, OUT, 5)
        with knobs.runtime.scope():
            knobs.runtime.launch_enter_hook = lambda metadata: 1 / 0
            errors = [error_of(lambda: kernel[(1,)](X, Y, OUT, 5))]
        errors.append(error_of(lambda: kernel[lambda meta: meta["missing"]](X, Y, OUT, 5)))
        kernel[(1,)](X, Y, OUT, 5)
        return list(map(repr, errors))

    assert len(same_as_triton(driver, scenario)[1]) == 2


@pytest.mark.nvidia
def test_the_allocator_is_asked_for_each_launch(driver):
    def scenario():
        kernel, asked = triton.jit(copy_with_device_descriptor), []
        triton.set_allocator(triton.runtime._allocation._NULL_ALLOCATOR)
        missing = error_of(lambda: kernel[(1,)](X, OUT, 64))
        for blocks, scratch, stream in [(1, X, 0), (4, Y, 0x50), (2, X, 0x60)]:
            triton.set_allocator(lambda *args, scratch=scratch: asked.append(args) or scratch)
            with driver.on_stream(stream):
                kernel[(blocks, 2)](X, OUT, 64)
        return repr(missing), asked

    assert same_as_triton(driver, scenario, fast=3)[0][1][1] == (4 * 2 * 256, 128, 0x50)
