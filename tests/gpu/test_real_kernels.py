"""The drop-in on a real GPU."""

import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import fastlaunch

from oracle import total
from samples import add, copy_with_device_descriptor, made_from


def softmax(x, out, columns, BLOCK: tl.constexpr):
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    row = tl.load(x + at, mask=tl.arange(0, BLOCK) < columns, other=-float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(out + at, powers / tl.sum(powers), mask=tl.arange(0, BLOCK) < columns)


def matmul(a, b, c, K, TILE: tl.constexpr):
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    sums = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, K, TILE):
        sums = tl.dot(a.load([row, k]), b.load([k, column]), sums)
    c.store([row, column], sums.to(tl.float16))


def three_results():
    """Each kernel is launched twice, and the second launch's result is kept."""
    import torch

    torch.manual_seed(0)
    x, y = torch.randn(2, 300, 777, device="cuda")
    a, b = torch.randn(2, 512, 512, device="cuda").half()
    kernels = [triton.jit(function) for function in (add, softmax, matmul)]
    for _ in range(2):
        results = torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(a)
        kernels[0][(triton.cdiv(x.numel(), 1024),)](x, y, results[0], x.numel(), BLOCK=1024)
        kernels[1][(300,)](x, results[1], 777, BLOCK=1024)
        tiles = [TensorDescriptor.from_tensor(matrix, [128, 128]) for matrix in (a, b, results[2])]
        assert kernels[2][(4, 4)](*tiles, 512, TILE=128).metadata.shared > 48 * 1024
    torch.testing.assert_close(results, (x + y, x.softmax(1), a @ b), rtol=1e-2, atol=1e-2)
    return results


def test_add_softmax_and_matmul_equal_tritons_without_a_compiler(gpu, python, tmp_path):
    source = f"""
        import sys, torch, fastlaunch
        sys.path.insert(0, {os.path.dirname(__file__)!r})
        from test_real_kernels import three_results
        fastlaunch.install()
        torch.save(three_results(), "results.pt")
        assert [(counts.fast, counts.launches) for counts in fastlaunch.stats().values()] == [(1, 2)] * 3
    """
    python(source, CC="/bin/false", TRITON_CACHE_DIR=str(tmp_path / "cache"))
    fastlaunch.uninstall()
    assert all(map(gpu.equal, gpu.load(tmp_path / "results.pt"), three_results())) and total("fast") == 0


@pytest.mark.parametrize("options", [{"num_ctas": 2}, {"launch_pdl": True}, {"launch_cooperative_grid": True}])
def test_launch_attributes(gpu, options):
    kernel, x = triton.jit(add), gpu.randn(4096, device="cuda")
    for _ in range(2):
        out = gpu.zeros_like(x)
        compiled = kernel[(4,)](x, x, out, 4096, BLOCK=1024, **options)
    assert gpu.equal(out, 2 * x) and total("fast") == 1
    assert triton.runtime.driver.active.utils.cuOccupancyMaxActiveClusters(compiled.function, 0, 2) > 0


def test_scalars_of_every_type(gpu):
    values = {"int1": 1, "int8": -1, "int16": -300, "int32": -70000, "int64": 2**40, "uint8": 200, "uint16": 60000}
    values |= {"uint32": 2**31, "uint64": 2**52, "float16": 42.0, "bfloat16": 42.0, "float32": 0.5, "float64": 0.1}
    parameters = ", ".join(f"{name}: tl.{name}" for name in values)
    kernel = made_from(f"out, {parameters}", "; ".join(f"tl.store(out + {i}, {name})" for i, name in enumerate(values)))
    for _ in range(2):
        out = gpu.zeros(len(values), dtype=gpu.float64, device="cuda")
        kernel[(1,)](out, **values)
    assert out.tolist() == list(values.values()) and total("fast") == 1


def test_parameters_beyond_four_kilobytes(gpu):
    kernel, out = made_from("out, values", "tl.store(out, values[699])"), gpu.zeros(1, dtype=gpu.int64, device="cuda")
    for start in (2**40 + 16, 2**41 + 16):
        kernel[(1,)](out, tuple(range(start, start + 700)))
    assert out.item() == 2**41 + 16 + 699 and total("fast") == 1


def test_pinned_and_pageable_memory(gpu):
    kernel, x, pinned = triton.jit(add), gpu.ones(128, device="cuda"), gpu.zeros(128).pin_memory()
    kernel[(1,)](x, x, x, 128)
    kernel[(1,)](x, x, pinned, 128)
    gpu.cuda.synchronize()
    assert pinned.eq(4).all() and total("fast") == 1
    with pytest.raises(ValueError, match="add: argument 'out'"):
        kernel[(1,)](x, x, gpu.zeros(128), 128)
    with pytest.raises(RuntimeError, match=r"INVALID_VALUE.*add with grid"):
        kernel[(1, 65536)](x, x, x, 128)
    gone = weakref.ref(x)
    del x
    assert gone() is None


def test_device_side_descriptors_on_a_side_stream(gpu):
    kernel, asked, side = triton.jit(copy_with_device_descriptor), [], gpu.cuda.Stream()
    triton.set_allocator(
        lambda size, _, stream: asked.append((size, stream)) or gpu.empty(size, dtype=gpu.int8, device="cuda")
    )
    with gpu.cuda.stream(side):
        for rows in (32, 64):
            x, out = gpu.randn(2, rows, 64, device="cuda")
            kernel[(rows // 16,)](x, out, rows)
            assert gpu.equal(x, out)
    triton.set_allocator(triton.runtime._allocation._NULL_ALLOCATOR)
    assert asked == [(512, side.cuda_stream), (1024, side.cuda_stream)] and total("fast") == 1


def test_cuda_graph_capture(gpu):
    kernel, x = triton.jit(add), gpu.ones(128, device="cuda")
    kernel[(1,)](x, x, x, 128)
    graph = gpu.cuda.CUDAGraph()
    with gpu.cuda.graph(graph):
        kernel[(1,)](x, x, x, 128)
    assert x[0] == 2 and total("fast") == 1
    graph.replay()
    graph.replay()
    assert x[0] == 8


def test_the_autograd_thread_and_a_new_thread(gpu):
    kernel, x = triton.jit(add), gpu.ones(128, device="cuda", requires_grad=True)

    def doubled(tensor, out):
        kernel[(1,)](tensor, tensor, out, 128)
        return out

    class Double(gpu.autograd.Function):
        forward = backward = staticmethod(lambda _, tensor: doubled(tensor.contiguous(), gpu.empty(128, device="cuda")))

    Double.apply(x).sum().backward()
    out = gpu.zeros(128, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(doubled, x, out).result()
    assert x.grad.eq(2).all() and out.eq(2).all() and total("fast") == 2


def test_other_threads_run_while_the_queue_is_full(gpu):
    kernel, x, launched = triton.jit(add), gpu.ones(128, device="cuda"), []
    kernel[(1,)](x, x, x, 128)
    gpu.cuda._sleep(2 * 10**9)
    thread = threading.Thread(target=lambda: [launched.append(kernel[(1,)](x, x, x, 128)) for _ in range(20000)])
    thread.start()
    time.sleep(0.3)
    blocked_at = len(launched)
    time.sleep(0.1)
    assert 0 < blocked_at == len(launched) < 20000
    thread.join()


def test_sixteen_threads_on_their_own_streams(gpu):
    kernel, barrier = (
        triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 256)], [], restore_value=["out"])(
            triton.jit(add)
        ),
        threading.Barrier(16),
    )

    def work(thread):
        with gpu.cuda.stream(gpu.cuda.Stream()):
            step, sums = gpu.full((128,), float(thread), device="cuda"), gpu.zeros(128, device="cuda")
            barrier.wait()
            for _ in range(2000):
                kernel[(1,)](step, sums, sums, 128)
            return sums.eq(2000 * thread).all().item()

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(work, range(16)))
    assert total("fast") >= 16 * 1999


def test_soak(gpu, long, capsys):
    from test_memory import resident

    kernel, count = triton.jit(add), 10_000_000 if long else 200_000
    one, sums = gpu.ones(128, dtype=gpu.int32, device="cuda"), gpu.zeros(128, dtype=gpu.int32, device="cuda")
    sizes = []
    for launches in (50_000, count):
        for _ in range(launches):
            kernel[(1,)](one, sums, sums, 128)
        gpu.cuda.synchronize()
        sizes.append(resident())
    assert sums.eq(50_000 + count).all() and sizes[1] - sizes[0] < 1 << 20 and total("misses") == 1
    with capsys.disabled():
        print(f"\n{count} launches: {sizes[1] - sizes[0]} more bytes resident" * long, end="")


def test_a_forked_child_gets_torchs_error(gpu, python):
    python("""
        import os, pytest, torch, fastlaunch
        from samples import *
        fastlaunch.install()
        kernel, x = triton.jit(add), torch.ones(128, device="cuda")
        kernel[(1,)](x, x, x, 128)
        if os.fork() == 0:
            with pytest.raises(RuntimeError, match="forked subprocess"):
                kernel[(1,)](x, x, x, 128)
            os._exit(0)
        assert os.wait()[1] == 0
        kernel[(1,)](x, x, x, 128)
        assert x[0] == 4
    """)


def test_the_drop_in_autotunes_without_torch(gpu, python):
    python("""
        import numpy as np, fastlaunch
        from samples import *
        hide_torch()
        from fastlaunch.gpu import device, memory
        fastlaunch.install()
        kernel = triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 256)], [])(triton.jit(add))
        triton.runtime.driver.active
        values, buffers = np.arange(128, dtype=np.float32), [memory.Allocation(512) for _ in range(2)]
        x, out = (fastlaunch.pointer(buffer.data_ptr(), "fp32") for buffer in buffers)
        memory.copy(x.data_ptr(), values.ctypes.data, 512, 0)
        kernel[(1,)](x, x, out, 128)
        memory.copy(values.ctypes.data, out.data_ptr(), 512, 0)
        device.synchronize()
        assert values[5] == 10 and all(0 < times[0] < 1 for times in kernel.configs_timings.values())
    """)
