"""Nothing leaks, and nothing is held."""

import contextlib
import gc
import os
import sys
import weakref

import triton
import triton.language as tl
from triton import knobs

import fastlaunch
from fastlaunch.testing import Buffer

import features
from binaries import loaded_modules
from oracle import total
from samples import OUT, X, Y, add, anything, copy_tile, copy_with_device_descriptor, descriptor, made_from, tuned


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_memory_and_reference_counts_stay_flat(fast, long, capsys):
    """Ten million launches with --long, a fifth of them failing."""
    plain, tile, n, text = triton.jit(add), descriptor(), 2**40, "".join(["re", "lu"])
    wrapped = triton.heuristics({"n": lambda args: n})(tuned(configs=[triton.Config({"BLOCK": 64}, pre_hook=len)] * 2))
    tma, scratch, constant = (
        triton.jit(copy_tile),
        triton.jit(copy_with_device_descriptor),
        made_from("a, B: tl.constexpr"),
    )
    handle = fastlaunch.prepare(plain, X, Y, OUT, n)
    bound, compiled = handle.bind((1,), X, Y, OUT, n), plain[(1,)](X, Y, OUT, n)
    triton.set_allocator(lambda *_: Y)

    def grid(meta):
        return (1,)

    def ten_launches():
        plain[(1,)](X, Y, OUT, n)
        wrapped[grid](X, Y, out=OUT)
        tma[(1,)](tile, tile)
        scratch[[1]](X, OUT, 64)
        constant[(1,)]((X, (n, None)), B=(text, tl.float16, 0.5))
        handle[(1,)](X, Y, OUT, n, stream=n)
        bound()
        compiled[(1, 1, 1)](X, Y, OUT, n, 128)
        with contextlib.suppress(TypeError):
            compiled[(1, 1, 1)](X, Y, OUT, text, 128)
        with contextlib.suppress(TypeError):
            wrapped[lambda meta: (text,)](X, Y, out=OUT)

    def measure(rounds):
        with fast.quiet():
            for _ in range(rounds):
                ten_launches()
        gc.collect()
        watched = X, Y, OUT, n, text, tile, tile.base, tile.shape, grid, plain, wrapped, handle, compiled, compiled._run
        return [sys.getrefcount(each) for each in watched], sys.getallocatedblocks(), resident(), sys.getrefcount(None)

    rounds = 1_000_000 if long else 20_000
    measure(2000)
    before, after = measure(100), measure(rounds)
    triton.set_allocator(triton.runtime._allocation._NULL_ALLOCATOR)
    assert after[0] == before[0] and abs(after[1] - before[1]) < 200 and abs(after[3] - before[3]) < 200
    assert after[2] - before[2] < 1 << 20 or "asan" in os.environ.get(
        "LD_PRELOAD", ""
    )  # which holds on to freed memory
    assert total("fast") > 8 * rounds
    with capsys.disabled():
        print(f"\n{10 * rounds} launches: {after[2] - before[2]} more bytes resident" * long, end="")


def test_dropped_kernels_are_freed(fast, long):
    def launch_and_drop():
        kernel = tuned(configs=[triton.Config({"BLOCK": 64})])
        handle = fastlaunch.prepare(kernel, X, Y, OUT, 5)
        for _ in range(2):
            compiled = kernel[(1,)](X, Y, OUT, 5)
            handle[(1,)](X, Y, OUT, 5)
        return [weakref.ref(each) for each in (kernel, kernel.fn, compiled, compiled._run, handle, handle._latest)]

    triton.jit(add)
    count, modules = 1000 if long else 50, loaded_modules(fast)
    references = [reference for _ in range(count) for reference in launch_and_drop()]
    triton.jit(add)  # Triton keeps the last kernel of each name
    gc.collect()
    assert not any(reference() for reference in references)
    assert loaded_modules(fast) - modules == (0 if features.UNLOADS_MODULES else count)


def test_no_argument_outlives_its_launch(fast, monkeypatch):
    monkeypatch.setattr(knobs.runtime, "launch_enter_hook", lambda metadata: None)
    wrapped = triton.heuristics({"out": lambda args: args["x"]})(tuned())
    handle, nested = fastlaunch.prepare(triton.jit(add), X, Y, OUT, 5), triton.jit(anything)
    launches = [
        lambda array: wrapped[lambda meta: (1,)](array, Y, n=5),
        lambda array: handle[(1,)](X, array, OUT, 5, workspace=array),
        lambda array: nested[(1,)]((1, (array,))),
        lambda array: fastlaunch.prepare(wrapped, array, Y, n=5),
    ]
    gc.disable()
    try:
        for launch in launches * 2:
            array = Buffer(tl.float32)
            gone, kept = weakref.ref(array), launch(array)
            del array
            assert gone() is None, kept
    finally:
        gc.enable()


def test_the_lookup_table_is_bounded_by_the_compiled_kernels(fast):
    kernel = made_from("VALUE: tl.constexpr")
    launchers = []
    for value in range(12):
        launchers.append(weakref.ref(kernel[(1,)](value)._run))
        kernel.device_caches[0][0].clear()
    gc.collect()
    assert sum(launcher() is not None for launcher in launchers) <= 3
