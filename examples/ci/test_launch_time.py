"""Times the host side of launch code, on a machine with or without a GPU."""

import triton
import triton.language as tl

import fastlaunch
from fastlaunch.testing import Buffer


@triton.jit
def scale(x, factor, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, factor * tl.load(x + at, mask=at < n), mask=at < n)


def launch_code(x, n):
    scale[(triton.cdiv(n, 1024),)](x, 0.5, n, BLOCK=1024)


def test_launch_time(benchmark, recording_driver):
    x = Buffer(tl.float32)  # or a CPU tensor
    launch_code(x, 5000)
    assert recording_driver.take()[0].grid == (5, 1, 1)

    with recording_driver.quiet():
        benchmark(launch_code, x, 5000)
    assert fastlaunch.stats(scale).fast > 0 and not fastlaunch.stats(scale).left
