"""An autotuned Triton kernel on CuPy arrays. Needs neither torch nor a C compiler."""

import cupy
import triton
import triton.language as tl

import fastlaunch


@triton.autotune(
    [triton.Config({"BLOCK": size}, num_warps=warps) for size, warps in [(256, 2), (1024, 4), (4096, 8)]],
    key=["n"],
    restore_value=["total"],  # tuning runs the kernel many times
)
@triton.jit
def accumulate(total, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + at, tl.load(total + at, mask=at < n) + tl.load(x + at, mask=at < n), mask=at < n)


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


x = cupy.arange(100_000, dtype=cupy.float32)
total = cupy.ones_like(x)
kernel = fastlaunch.prepare(accumulate, total, x, x.size, grid=grid)

with cupy.cuda.Stream(non_blocking=True) as stream:  # launches follow CuPy's current stream
    stream.wait_event(cupy.cuda.Stream.null.record())
    for _ in range(3):
        kernel[grid](total, x, x.size)
    assert cupy.array_equal(total, 1 + 3 * x)
print(f"BLOCK={kernel.options['BLOCK']}, {kernel.registers} registers, occupancy {kernel.occupancy:.0%}")
