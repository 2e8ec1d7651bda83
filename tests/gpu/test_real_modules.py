"""CUDA modules beside CuPy's RawModule, and the faults that only a real driver shows.

Whatever could crash, or leave the context unusable, runs in a child process.
"""

import ctypes
import os
import shutil
import subprocess
import textwrap

import numpy as np
import pytest
import triton

import fastlaunch

from samples import add

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
FLOAT3 = np.dtype([("x", "f4"), ("y", "f4"), ("z", "f4")])
SOURCE = """
__constant__ float weights[5];
__device__ int counter;
namespace ns { __device__ int inner[3] = {1, 2, 3}; }

extern "C" __global__ void filter(const float* x, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i + 4 >= n) return;
    float sum = 0;
    for (int k = 0; k < 5; k++) sum += weights[k] * x[i + k];
    out[i] = sum;
}
extern "C" __global__ void shift(float3* points, float3 by, bool twice) {
    float3& point = points[threadIdx.x];
    float times = twice ? 2 : 1;
    point.x += times * by.x, point.y += times * by.y, point.z += times * by.z;
}
template <class T> __global__ void fill(T* out, T value) { out[threadIdx.x] = value; }
template __global__ void fill<float>(float*, float);
template __global__ void fill<int>(int*, int);
extern "C" __global__ void bump(int by) { atomicAdd(&counter, by); }
extern "C" __global__ void report(int* out) { out[0] = counter, out[1] = ns::inner[2]; }
extern "C" __global__ void reverse(float* x, int at) {
    extern __shared__ float staged[];
    staged[at + threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = staged[at + blockDim.x - 1 - threadIdx.x];
}
extern "C" __global__ void copy8(const float2* x, float2* out) { out[threadIdx.x] = x[threadIdx.x]; }
"""
FORMS = {"cubin": ["-cubin"], "ptx": ["-ptx"], "fatbin": ["-fatbin", "-Xfatbin", "-compress-all"]}


class Float3(ctypes.Structure):
    _fields_ = (("x", ctypes.c_float), ("y", ctypes.c_float), ("z", ctypes.c_float))


@pytest.fixture
def build(gpu, tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")

    def nvcc(form="cubin"):
        source, image = (tmp_path_factory.getbasetemp() / f"samples.{suffix}" for suffix in ("cu", form))
        if not image.exists():
            source.write_text(SOURCE)
            arch = "-arch=sm_{}{}".format(*gpu.cuda.get_device_capability())
            subprocess.run(["nvcc", *FORMS[form], arch, source, "-o", image], check=True)
        return image

    return nvcc


@pytest.fixture
def ours(build):
    with fastlaunch.load_module(build()) as module:
        yield module


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


@pytest.fixture
def theirs(cupy):
    return cupy.RawModule(code=SOURCE, options=("-std=c++17",), name_expressions=["fill<float>", "fill<int>"])


@pytest.fixture
def child(gpu, python):
    """Runs a program that starts with torch, the tests' kernels, and `x`, `y` and `out` on the GPU."""
    start = """
        import gc, threading, pytest, torch, triton, fastlaunch, binaries, samples
        from fastlaunch.gpu import memory, release
        x, y, out = (torch.full((1024,), value, device="cuda") for value in (1.0, 2.0, 0.0))
        def prepared():
            return fastlaunch.prepare(triton.jit(samples.add), x, y, out, 1024)
        def loaded():
            return fastlaunch.load(binaries.PTX, "saxpy", binaries.SIGNATURE, 256)
    """
    return lambda source: python(textwrap.dedent(start) + textwrap.dedent(source))


def all_fast(kernel, launches):
    return fastlaunch.stats(kernel).fast == fastlaunch.stats(kernel).launches == launches


def test_a_constant_filter(cupy, ours, theirs):
    x, (got, expected) = cupy.arange(1000, dtype="float32"), cupy.zeros((2, 1000), "float32")
    kernel, weights = ours.kernel("filter", ["*kfp32", "*fp32", "i32"], 256), ours.variable("weights", "f4")
    for taps in np.float32([[1, 2, 3, 2, 1], [0, -1, 0, 1, 4]]):
        weights.write(taps)
        kernel[(4,)](x, got, 1000)
        cupy.ndarray((5,), "float32", theirs.get_global("weights")).set(taps)
        theirs.get_function("filter")((4,), (256,), (x, expected, np.int32(1000)))
        assert got.any() and np.array_equal(got.get(), expected.get()) and np.array_equal(weights.read(), taps)
    assert all_fast(kernel, 2)


@pytest.mark.parametrize("declared", [FLOAT3, Float3])
def test_a_float3_parameter(cupy, ours, theirs, declared):
    (got, expected), by = cupy.ones((2, 32, 3), "float32"), np.array([(1, 2, 3)], FLOAT3)
    kernel = ours.kernel("shift", ["*fp32", declared, np.bool_], 32)
    for value, twice in [(by[0], np.True_), (Float3(1, 2, 3), ctypes.c_bool(False)), ((1, 2, 3), True)]:
        kernel[(1,)](got, value, twice)
        theirs.get_function("shift")((1,), (32,), (expected, by, np.bool_(bool(twice))))
    assert np.array_equal(got.get(), expected.get()) and got[5].tolist() == [6, 11, 16] and all_fast(kernel, 3)


@pytest.mark.parametrize(("name", "element", "dtype"), [("fill<float>", "fp32", "f4"), ("fill<int>", "i32", "i4")])
def test_a_template_with_a_block_at_each_launch(cupy, ours, theirs, name, element, dtype):
    (got, expected), kernel = cupy.zeros((2, 128), dtype), ours.kernel(name, [f"*{element}", element])
    for block in (96, 32):
        kernel[(1,)](got, block, block=block)
        theirs.get_function(name)((1,), (block,), (expected, np.dtype(dtype).type(block)))
    assert np.array_equal(got.get(), expected.get()) and got[::32].tolist() == [32, 96, 96, 0] and all_fast(kernel, 2)


@pytest.mark.parametrize("form", FORMS)
def test_two_kernels_share_a_counter(cupy, build, theirs, form):
    got, expected = cupy.zeros((2, 2), "int32")
    cupy.ndarray((1,), "int32", theirs.get_global("counter")).set(np.zeros(1, "int32"))
    with fastlaunch.load_module(build(form)) as module:
        bump, report = module.kernel("bump", ["i32"], 1), module.kernel("report", ["*i32"], 1)
        for by in (3, 4):
            bump[(1,)](by)
            theirs.get_function("bump")((1,), (1,), (np.int32(by),))
        report[(1,)](got)
        theirs.get_function("report")((1,), (1,), (expected,))
        assert got.tolist() == expected.tolist() == [7, 3] and all_fast(bump, 2)
        assert module.variable("counter", "i4").read() == 7
        assert module.kernels == ["bump", "copy8", "fill<float>", "fill<int>", "filter", "report", "reverse", "shift"]
        if form != "fatbin":
            assert module.variable("ns::inner", "i4").read().tolist() == [1, 2, 3]
        with pytest.raises(RuntimeError, match=r"nearest are .*fill<float>"):
            module.kernel("fill<double>", ["*fp64", "fp64"], 1)


def test_two_loads_share_a_counter(gpu, build):
    out = gpu.zeros(2, dtype=gpu.int32, device="cuda")
    with (
        fastlaunch.load(build(), "bump", ["i32"], 1) as bump,
        fastlaunch.load(build(), "report", ["*i32"], 1) as report,
    ):
        bump[(1,)](3)
        bump[(1,)](4)
        report[(1,)](out)
        assert out[0] == 7


def test_a_variable_is_an_array(cupy, ours):
    inner = ours.variable("ns::inner", "i4")
    ours.kernel("fill<int>", ["*i32", "i32"], 2)[(1,)](inner, 9)
    assert inner.read().tolist() == cupy.asarray(inner).tolist() == [9, 9, 3]


def test_dynamic_shared_memory_at_each_launch(child, build):
    child(f"""
        reverse = fastlaunch.load({str(build())!r}, "reverse", ["*fp32", "i32"])
        for block, at in [(64, 0), (128, 25_000), (32, 0)]:
            x = torch.arange(float(block), device="cuda")
            reverse[(1,)](x, at, block=block, shared_memory=4 * (at + block))
            assert x.tolist() == list(range(block))[::-1]
        assert fastlaunch.stats(reverse).fast == 3
    """)


@pytest.mark.parametrize("library", ["cupy", "torch", "jax", "numba", "numba records"])
def test_a_void_pointer_takes_complex_and_record_arrays(gpu, cupy, ours, library):
    values, out = (np.arange(32) * (1 + 2j)).astype("complex64"), cupy.zeros(32, "complex64")
    source = {
        "cupy": lambda: cupy.asarray(values),
        "torch": lambda: gpu.from_numpy(values).cuda(),
        "jax": lambda: pytest.importorskip("jax.numpy").asarray(values),
        "numba": lambda: pytest.importorskip("numba.cuda").to_device(values),
        "numba records": lambda: pytest.importorskip("numba.cuda").to_device(values.view("f4,f4")),
    }[library]()
    kernel = ours.kernel("copy8", ["*kvoid", "*void"], 32)
    for _ in range(2):
        kernel[(1,)](source, out)
    assert np.array_equal(out.get(), values) and all_fast(kernel, 2)


def test_a_torch_stream(child):
    child("""
        kernel, stream, graph = prepared(), torch.Stream(device="cuda"), torch.cuda.CUDAGraph()
        fields = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(**fields)), torch.cuda.stream(torch.cuda.Stream()):
            kernel[(8,)](x, y, out, 1024, stream=stream)
        assert out.eq(0).all()
        graph.replay()
        assert out.eq(3).all()
    """)


def test_a_captured_binary_outlives_its_kernel(child):
    child("""
        first, second, third, graph = prepared(), prepared(), loaded(), torch.cuda.CUDAGraph()
        bound = second.bind((8,), x, out, out, 1024)
        with torch.cuda.graph(graph):
            first[(8,)](x, y, out, 1024)
            bound()
            third[(4,)](2.0, x, out, 1024)
        third.close()
        del first, second, third, bound
        gc.collect()
        loaded().close()
        assert not release._waiting
        for value in (1, 5):
            x.fill_(value)
            graph.replay()
            assert out.eq(4 * value + 2).all()
    """)


def test_the_collector_and_close_leave_a_capture_valid(child):
    child("""
        kernel, closed, graph = prepared(), loaded(), torch.cuda.CUDAGraph()
        cycle = [prepared(), loaded(), memory.Allocation(1 << 20)]
        cycle.append(cycle)
        with torch.cuda.graph(graph):
            del cycle
            gc.collect()
            closed.close()
            kernel[(8,)](x, y, out, 1024)
        assert len(release._waiting) == 4
        graph.replay()
        loaded().close()
        assert out.eq(3).all() and not release._waiting
    """)


def test_closing_on_another_thread_leaves_a_capture_valid(child):
    """That thread cannot see the capture, so it releases in relaxed mode."""
    child("""
        kernel, others, graph = prepared(), [loaded(), memory.Allocation(1 << 20)], torch.cuda.CUDAGraph()
        def close():
            fastlaunch.gpu.device.current()
            others.pop()
            others.pop().close()
        with torch.cuda.graph(graph):
            kernel[(8,)](x, y, out, 1024)
            thread = threading.Thread(target=close)
            thread.start()
            thread.join()
            kernel[(8,)](x, out, out, 1024)
        graph.replay()
        assert out.eq(4).all() and not others and not release._waiting
    """)


def test_another_librarys_array_is_captured(child, cupy):
    child("""
        import cupy
        ones, sums = cupy.ones(1024, "float32"), cupy.zeros(1024, "float32")
        kernel, jit, graph = prepared(), triton.jit(samples.add), torch.cuda.CUDAGraph()
        bound = kernel.bind((8,), ones, sums, sums, 1024)
        fastlaunch.install()
        jit[(8,)](fastlaunch.pointer(ones), y, out, 1024)
        out.zero_()
        with torch.cuda.graph(graph):
            kernel[(8,)](ones, out, out, 1024)
            jit[(8,)](fastlaunch.pointer(ones), out, out, 1024)
            kernel[(8,)](ones, sums, sums, 1024)
            bound()
        assert out.eq(0).all() and not sums.get().any()
        graph.replay()
        graph.replay()
        torch.cuda.synchronize()
        assert out.eq(4).all() and (sums.get() == 4).all()
    """)


def test_a_bound_launch_runs_the_configs_hook(gpu):
    x, out = gpu.ones(128, device="cuda"), gpu.zeros(128, device="cuda")
    config = triton.Config({"BLOCK": 128}, pre_hook=lambda arguments: arguments["out"].zero_())
    kernel = fastlaunch.prepare(triton.autotune([config], [])(triton.jit(add)), x, out, out, 128)
    bound = kernel.bind((1,), x, out, out, 128)
    for _ in range(3):
        bound()
    assert out.eq(1).all() and fastlaunch.stats(kernel).fast == 2  # the first is a miss


def test_a_bound_launch_refuses_a_tensor_that_has_changed(child):
    child("""
        kernel = prepared()
        def halve(tensor):
            tensor.data = tensor.data.half()
            tensor.data = tensor.data.clone()
        def regrow(tensor):
            tensor.untyped_storage().resize_(0)
            tensor.untyped_storage().resize_(512)
        for change in (halve, regrow):
            tensor = torch.zeros(1024, device="cuda")
            bound = kernel.bind((8,), x, y, tensor, 1024)
            bound()
            assert tensor.eq(3).all()
            change(tensor)
            with pytest.raises(RuntimeError, match="since it was bound"):
                bound()
    """)


def test_a_triton_binary_refuses_what_it_was_not_specialized_on(child):
    child("""
        kernel = triton.jit(samples.add)
        compiled = kernel.warmup(x, y, out, 1024, BLOCK=1024, grid=(1,))
        bare = [fastlaunch.load(compiled.asm[form], "add", ["*fp32"] * 3 + ["i32"]) for form in ("cubin", "ptx")]
        for handle in (fastlaunch.load(compiled), *bare):
            out.zero_()
            for args in [(x, y, out, 1001), (x[1:], y, out, 1008)]:
                with pytest.raises(ValueError, match="not divisible by 16"):
                    handle[(1,)](*args)
            handle[(1,)](x, y, out, 1008)
            assert out.count_nonzero() == 1008
        out.zero_()
        fastlaunch.load(kernel.warmup(x[1:], y, out, 1001, BLOCK=1024, grid=(1,)))[(1,)](x[1:], y, out, 1001)
        assert out.count_nonzero() == 1001
    """)


def test_a_read_only_array_is_an_input_and_no_output(gpu):
    frozen, out = gpu.ones(128).pin_memory().numpy(), gpu.zeros(128, device="cuda")
    frozen.flags.writeable = False
    kernel = fastlaunch.prepare(triton.jit(add), out, out, out, 128)
    for _ in range(2):
        kernel[(1,)](frozen, out, out, 128)
        with pytest.raises(ValueError, match="'out': the array is read-only"):
            kernel[(1,)](out, out, frozen, 128)
    assert out.eq(2).all() and (frozen == 1).all()


def test_a_cubin_with_a_zeroed_tail(child, build):
    child(f"""
        whole = open({str(build())!r}, "rb").read()
        for size in range(64, len(whole) - 8, 61):
            with pytest.raises(ValueError, match="the binary is"):
                fastlaunch.load(whole[:size].ljust(len(whole), bytes(1)), "bump", ["i32"], 1)
        fastlaunch.load(whole, "bump", ["i32"], 1)[(1,)](1)
        torch.cuda.synchronize()
    """)
