"""A graph's kernels are launched while their predecessors still run."""

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend

import fastlaunch

from graphing import check, floats, mixed, new

PROGRAMMATIC = 6  # the launch attribute


def fused(out, x, y):
    at = tl.arange(0, 64)
    tl.store(out + at, tl.load(x + at) * tl.load(y + at) + tl.load(out + at))


def replayed_launches(driver, step, *args):
    graphed = fastlaunch.graph(step, strict=True)
    for _ in range(4):
        driver.take()
        graphed(*args)
    assert fastlaunch.stats(graphed).fast
    return driver.take()


def is_programmatic(launch):
    return any(name == PROGRAMMATIC and values[0] == 1 for name, values in launch.attributes)


@pytest.mark.parametrize("launch_pdl", [False, True])
def test_a_kernel_is_replayed_as_a_binary_that_waits(driver, launch_pdl):
    kernel, x = triton.jit(fused), floats()

    def step(x):
        kernel[(1,)](x, x, x, launch_pdl=launch_pdl)

    step(x)
    (plain,), (replayed,) = driver.take(), replayed_launches(driver, step, x)
    assert is_programmatic(replayed) and len(replayed.attributes) == 1
    assert replayed.binary != plain.binary and replayed.params == plain.params


def test_a_kernel_whose_instructions_would_differ_keeps_its_binary(driver, monkeypatch):
    kernel, x, make_cubin = triton.jit(fused), floats(), CUDABackend.make_cubin

    def step(x):
        kernel[(1,)](x, x, x)

    def with_another_operation(backend, source, *rest):
        return make_cubin(backend, source.replace("fma.rn.f32", "mad.lo.s32"), *rest)

    step(x)
    monkeypatch.setattr(CUDABackend, "make_cubin", with_another_operation)
    (plain,), (replayed,) = driver.take(), replayed_launches(driver, step, x)
    assert replayed.binary == plain.binary and not is_programmatic(replayed)


def test_nothing_starts_early_beside_a_custom_operator(driver):
    def step(x, square):
        return mixed(x, x), torch.ops.inductor._mm_plus_mm(*[square] * 4, torch.empty_like(square))

    launches = replayed_launches(driver, step, new(), floats(8, 8))
    assert launches and not any(map(is_programmatic, launches))


def test_many_small_tensors_are_copied_and_not_rewritten(driver):
    def step(*given):
        return [mixed(x, x) for x in given]

    check(step, lambda: [new() for _ in range(6)])
    names = [launch.name for launch in replayed_launches(driver, step, *(new() for _ in range(6)))]
    assert names == ["_copy_regions", *["mix"] * 6, "_copy_regions"]
