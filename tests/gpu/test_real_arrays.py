"""Prepared kernels on real libraries' arrays and streams, and the examples."""

import importlib.util
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

import fastlaunch

from binaries import PTX, SIGNATURE, saxpy_cubin
from samples import add, copy_tile

EXAMPLES = Path(__file__).parents[2] / "examples"
SLOW = 3 * 10**8  # cycles
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def handle(gpu):
    fastlaunch.uninstall()
    x = gpu.ones(128, device="cuda")
    return fastlaunch.prepare(triton.jit(add), x, x, x, 128)


@pytest.mark.parametrize("example", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example(gpu, python, example):
    if (example in ("nvcc_kernel", "cuda_module") and not shutil.which("nvcc")) or (
        "cupy" in example and not importlib.util.find_spec("cupy")
    ):
        pytest.skip("needs nvcc or CuPy")
    if example == "decoding":
        pytest.importorskip("transformers")
    without_torch = "import torch" not in (EXAMPLES / f"{example}.py").read_text()
    source = (
        f"import samples, runpy; {'samples.hide_torch(); ' * without_torch}runpy.run_path('{EXAMPLES / example}.py')"
    )
    assert python(source, **({"CC": "/bin/false"} if without_torch else {})).stdout


def test_every_library_in_one_launch(gpu, handle):
    cupy, jax, numba = (pytest.importorskip(name) for name in ("cupy", "jax.numpy", "numba.cuda"))
    values, out = np.arange(128, dtype=np.float32), numba.device_array(128, np.float32)
    for _ in range(2):
        handle[(1,)](cupy.asarray(values), 2 * jax.asarray(values), out, 128)
        assert np.array_equal(out.copy_to_host(), 3 * values)
    result = gpu.zeros(128, dtype=gpu.bfloat16, device="cuda")
    halves = jax.asarray(values, dtype=jax.bfloat16)
    handle[(1,)](halves, fastlaunch.pointer(halves), result, 128)
    assert result.float().tolist() == (2 * values).tolist()


def test_numpy_over_pinned_and_pageable_memory(gpu, handle):
    pinned = gpu.ones(128).pin_memory().numpy()
    handle[(1,)](pinned, pinned, pinned, 128)
    gpu.cuda.synchronize()
    assert (pinned == 2).all()
    with pytest.raises(ValueError, match="add: argument 'y'"):
        handle[(1,)](pinned, np.ones(128, np.float32), pinned, 128)


@pytest.mark.parametrize("through", ["handle", "drop-in"])
def test_mixed_libraries_on_busy_streams_do_not_race(gpu, handle, through):
    cupy = pytest.importorskip("cupy")
    theirs, ours, kernel = cupy.cuda.Stream(non_blocking=True), gpu.cuda.Stream(), triton.jit(add)
    x, out, y = cupy.zeros(128, "float32"), cupy.zeros(128, "float32"), gpu.zeros(128, device="cuda")
    fastlaunch.install()
    for step, slow in enumerate([ours, gpu.cuda.ExternalStream(theirs.ptr), ours], 1):
        gpu.cuda.synchronize()
        with gpu.cuda.stream(slow):
            gpu.cuda._sleep(SLOW)
        with theirs, gpu.cuda.stream(ours):
            x.fill(step)
            y.fill_(10 * step)
            if through == "handle":
                handle[(1,)](x, y, out, 128)
            else:
                kernel[(1,)](fastlaunch.pointer(x), y, fastlaunch.pointer(out), 128)
            assert out.get()[0] == 11 * step


def test_every_kind_of_stream(gpu, handle):
    cupy, core = pytest.importorskip("cupy"), pytest.importorskip("cuda.core")
    core.Device().set_current()
    own = core.Device().create_stream()
    x = gpu.ones(128, device="cuda")
    for stream in (gpu.cuda.Stream(), cupy.cuda.Stream(non_blocking=True), own, own.handle, int(own.handle)):
        raw = getattr(stream, "cuda_stream", None) or getattr(stream, "ptr", None) or int(own.handle)
        graph = gpu.cuda.CUDAGraph()
        with gpu.cuda.graph(graph, stream=gpu.cuda.ExternalStream(raw)), gpu.cuda.stream(gpu.cuda.Stream()):
            handle[(1,)](x, x, x, 128, stream=stream)
        graph.replay()
        graph.replay()
    assert x[0] == 4**5


def test_a_descriptor_of_a_cupy_array(gpu):
    cupy = pytest.importorskip("cupy")
    x = cupy.arange(4096, dtype="float16").reshape(64, 64)
    out = cupy.zeros_like(x)
    tiles = [TensorDescriptor.from_tensor(fastlaunch.pointer(array), [16, 16]) for array in (x, out)]
    fastlaunch.prepare(triton.jit(copy_tile), *tiles)[(1,)](*tiles)
    assert cupy.array_equal(out[:16, :16], x[:16, :16]) and not out[16:].any()


def test_binaries(gpu):
    compiled = triton.jit(add).warmup(*[gpu.float32] * 3, 5, grid=(1,))
    x, y = gpu.ones(1024, device="cuda"), gpu.zeros(1024, device="cuda")
    arch = "sm_{}{}".format(*gpu.cuda.get_device_capability())
    for image, options in [
        (PTX, {}),
        (PTX.encode(), {"cooperative": True}),
        (saxpy_cubin(arch), {"cluster": 2, "shared_memory": 90000}),
    ]:
        fastlaunch.load(image, "saxpy", SIGNATURE, 256, **options)[(4,)](2, x, y, 1024)
    for image in (compiled.asm["cubin"], compiled.asm["ptx"]):
        fastlaunch.load(image, "add", ["*fp32"] * 3 + ["i32"], 128)[(8,)](x, y, y, 1024)
    assert y.eq(8).all()
    for image, name, signature, kind, words in [
        (saxpy_cubin("sm_90" if arch.startswith("sm_8") else "sm_80"), "saxpy", SIGNATURE, RuntimeError, "NO_BINARY"),
        (PTX[:400], "saxpy", SIGNATURE, RuntimeError, "INVALID_PTX"),
        (PTX, "daxpy", SIGNATURE, RuntimeError, "NOT_FOUND"),
        (PTX, "saxpy", SIGNATURE[1:], ValueError, "does not match"),
    ]:
        with pytest.raises(kind, match=words):
            fastlaunch.load(image, name, signature, 256)
    assert (y + 1).eq(9).all()


def test_a_kernel_from_nvrtc(gpu):
    core = pytest.importorskip("cuda.core")
    source = 'extern "C" __global__ void put(long long* out, long long value) { *out = value; }'
    arch = "sm_{}{}".format(*gpu.cuda.get_device_capability())
    code = core.Program(source, "c++", core.ProgramOptions(arch=arch)).compile("cubin").code
    out = gpu.zeros(1, dtype=gpu.int64, device="cuda")
    fastlaunch.load(code, "put", ["*i64", "i64"], 1)[(1,)](out, -(2**40))
    assert out.item() == -(2**40)


def test_closing_a_kernel_that_is_still_queued(gpu, handle):
    x = gpu.ones(128, device="cuda")
    gpu.cuda._sleep(SLOW)
    handle[(1,)](x, x, x, 128)
    handle.close()
    assert x.eq(2).all()
