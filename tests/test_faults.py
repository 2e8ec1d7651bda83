"""Each driver call fails in turn."""

import pytest
import triton

import fastlaunch

from binaries import library_cubin, loaded_modules
from samples import OUT, X, Y, add, copy_tile, descriptor, made_from


def launch_twice(kernel, *args, **options):
    for _ in range(2):
        kernel[(1,)](*args, **options)


def cold_and_warm():
    kernel = triton.jit(add)
    return lambda: launch_twice(kernel, X, Y, OUT, 5, num_ctas=16)


def descriptors():
    kernel = triton.jit(copy_tile)
    return lambda: launch_twice(kernel, descriptor(), descriptor())


def tuning():
    kernel = triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 128)], [])(triton.jit(add))
    return lambda: launch_twice(kernel, X, Y, OUT, 5)


def prepared():
    class Foreign:
        __cuda_array_interface__ = {"version": 3, "data": (0x1000, False), "shape": (4,), "typestr": "<f4", "stream": 9}  # noqa: RUF012

    def run():
        with fastlaunch.prepare(triton.jit(add), X, Y, OUT, 5) as kernel:
            launch_twice(kernel, X, Foreign(), OUT, 5)
            kernel.bind((1,), X, Y, OUT, 5)()

    return run


def loaded():
    compiled = made_from("n").warmup(5, grid=(1,))
    return lambda: launch_twice(fastlaunch.load(compiled.kernel, "kernel", ["i32:1"], 128, shared_memory=60000), 5)


def module():
    def run():
        with fastlaunch.load_module(library_cubin()) as library:
            counter = library.variable("counter", "int32")
            counter.write(counter.read())
            launch_twice(library.kernel("fill<float>", ["*fp32", "fp32"], 32), X, 1, stream=0x50)

    return run


# A failure to release something cannot be acted on, and error texts are asked for only after a failure.
IGNORED = {"cuModuleUnload", "cuMemFree", "cuEventDestroy", "cuThreadExchangeStreamCaptureMode", "cuGetErrorString"}


@pytest.mark.parametrize("make", [cold_and_warm, descriptors, tuning, prepared, loaded, module])
def test_a_failure_names_the_drivers_error_and_the_next_try_works(fast, make):
    make()()
    run = make()
    loaded_modules(fast)  # what is waiting to be released would add calls of its own
    fast.reset()
    run()
    expected, counts = fast.take()[-1], {name: count for name, count in fast.calls.items() if name not in IGNORED}
    assert len(counts) >= 7
    for name, count in counts.items():
        for after in sorted({0, 1 % count, count // 2, count - 1}):
            run = make()
            loaded_modules(fast)
            fast.fail(name, 700, after)
            with pytest.raises(RuntimeError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
                run()
            run()
            assert fast.take()[-1] == expected, (name, after)


def test_a_module_whose_loading_failed_half_way_is_unloaded(fast):
    before = loaded_modules(fast)
    fast.fail("cuFuncGetAttribute")
    with pytest.raises(RuntimeError):
        triton.jit(add)[(1,)](X, Y, OUT, 5)
    assert len(fast.modules) == before


def test_a_failed_launch_names_the_kernel(fast):
    fast.fail("cuLaunchKernelEx", 701)
    with pytest.raises(
        RuntimeError, match=r"^Triton Error \[CUDA\]: .*LAUNCH_OUT_OF_RESOURCES.*add with grid \(3, 1, 1\)"
    ):
        triton.jit(add)[(3,)](X, Y, OUT, 5)


def test_a_driver_that_does_not_start(python):
    python("""
        import pytest, fastlaunch.testing
        driver = fastlaunch.testing.start()
        from samples import *
        triton.backends.backends["amd"].driver.is_active()  # torch makes a cuInit call of its own
        fastlaunch.gpu.api._started_by = None
        driver.fail("cuInit", 100)
        fastlaunch.install()
        with pytest.raises(RuntimeError, match="CUDA_ERROR_NO_DEVICE"):
            triton.jit(add)[(1,)](X, Y, OUT, 5)
        triton.jit(add)[(1,)](X, Y, OUT, 5)
        assert len(driver.take()) == 1
    """)
