"""CuPy arrays as arguments, and CUDA modules, beside CuPy's own RawKernel."""

import functools
import shutil
import subprocess

import numpy as np
import pytest

import fastlaunch
from fastlaunch import _launch
from fastlaunch.bench import cases
from fastlaunch.bench.comparison import Comparison, Contender, loop, run_source


@pytest.mark.parametrize("case", cases.ROWS[:3], ids=lambda case: case.name)
def test_cupy_arguments(case, gpu, run_comparison):
    import triton

    cupy = pytest.importorskip("cupy")
    scope = {"__name__": "cupy_case", "triton": triton, "tl": triton.language, "fastlaunch": fastlaunch}
    scope["array"] = lambda: cupy.ones(1024, "float32")
    run_source(f"{case.source}\nhandle = fastlaunch.prepare(kernel, {case.example})", scope)
    ours = loop(f"handle[(1,)]({case.arguments})", scope)
    caught = []
    _launch.intercept(caught.append)
    ours(1)
    _launch.intercept(None)

    # The same cubin, with its ints converted beforehand and its two scratch pointers spelled out.
    cubin = next(path for name, path in caught[0].owner.metadata_group.items() if name.endswith(".cubin"))
    theirs = {name: np.int32(value) if type(value) is int else value for name, value in scope.items()}
    theirs |= {"raw": cupy.RawModule(path=cubin).get_function("kernel"), "null": np.uint64(0)}
    contenders = {
        "floor": Contender(lambda calls: _launch.launch_packed(caught[0], 0, calls)),
        "RawKernel": Contender(loop(f"raw((1,), (128,), ({case.arguments}, null, null))", theirs)),
        "fastlaunch": Contender(ours),
    }
    out = fastlaunch.pointer(scope["out"])
    effects = [gpu.effect(lambda burst=contender.burst: burst(1), out) for contender in contenders.values()]
    assert effects[0][0] > 0 and effects[0] == effects[1] == effects[2]
    fastlaunch.reset_stats()
    run_comparison(Comparison(gpu, contenders), case.title)
    assert fastlaunch.stats(scope["handle"]).fast == fastlaunch.stats(scope["handle"]).launches > 0


MODULE = """
__constant__ float weights[5] = {1, 2, 3, 2, 1};
__device__ int counter = 7;
extern "C" __global__ void filter(float* out, const float* x, int n) {
    float sum = 0;
    for (int k = 0; k < 5; k++) sum += threadIdx.x + k < n ? weights[k] * x[threadIdx.x + k] : 0;
    out[threadIdx.x] = sum;
}
extern "C" __global__ void dot3(float* out, float3 v) { out[threadIdx.x] = v.x + 10 * v.y + 100 * v.z; }
template <class T> __global__ void fill(T* out, T value) { out[threadIdx.x] = value; }
template __global__ void fill<float>(float*, float);
extern "C" __global__ void bump(int by) { atomicAdd(&counter, by); }
extern "C" __global__ void report(float* out) { out[threadIdx.x] = counter; }
"""
FLOAT3 = np.dtype([("x", "f4"), ("y", "f4"), ("z", "f4")])
PROGRAMS = {  # the name, the symbol, the signature, the arguments, and fastlaunch's keywords
    "constant filter": ("filter", "filter", ["*fp32", "*kfp32", "i32"], "out, x, n", ""),
    "float3": ("dot3", "dot3", ["*fp32", FLOAT3], "out, v", ""),
    "template": ("fill<float>", "_Z4fillIfEvPT_S0_", ["*fp32", "fp32"], "out, value", ""),
    "shared counter": ("report", "report", ["*fp32"], "out,", ""),
    "block at each launch": ("filter", "filter", ["*fp32", "*kfp32", "i32"], "out, x, n", ", block=32"),
}


@pytest.fixture(scope="module")
def cubin(tmp_path_factory):
    """Called, so that nothing is built where the tests are skipped."""

    @functools.cache
    def build():
        if not shutil.which("nvcc"):
            pytest.skip("needs nvcc")
        source = tmp_path_factory.mktemp("module") / "module.cu"
        source.write_text(MODULE)
        subprocess.run(["nvcc", "-cubin", "-arch=native", source, "-o", source.with_suffix(".cubin")], check=True)
        return str(source.with_suffix(".cubin"))

    return build


@pytest.mark.parametrize("program", PROGRAMS)
def test_cuda_module(program, gpu, cubin, run_comparison):
    """Both are given the same cubin, and the scalars that RawKernel wants. The aim is half of its overhead."""
    cupy = pytest.importorskip("cupy")
    name, symbol, signature, arguments, keywords = PROGRAMS[program]
    kernel = fastlaunch.load_module(cubin()).kernel(name, signature, None if keywords else 32)
    scope = {"handle": kernel, "raw": cupy.RawModule(path=cubin()).get_function(symbol)}
    scope |= {
        "out": cupy.zeros(64, "float32"),
        "x": cupy.ones(64, "float32"),
        "n": np.int32(64),
        "value": np.float32(2),
    }
    record = np.array([(1, 2, 3)], FLOAT3)
    ours, caught = loop(f"handle[(1,)]({arguments}{keywords})", scope | {"v": record[0]}), []
    _launch.intercept(caught.append)
    try:
        ours(1)
    finally:
        _launch.intercept(None)
    calls = []
    contenders = {
        "floor": Contender(lambda count: _launch.launch_packed(caught[0], 0, count)),
        "RawKernel": Contender(loop(f"raw((1,), (32,), ({arguments}))", scope | {"v": record})),
        "fastlaunch": Contender(lambda count: calls.append(count) or ours(count)),
    }
    fastlaunch.reset_stats()
    out = fastlaunch.pointer(scope["out"])
    effects = [gpu.effect(lambda burst=contender.burst: burst(1), out) for contender in contenders.values()]
    assert effects[0][0] > 0 and effects[0] == effects[1] == effects[2]
    comparison = Comparison(gpu, contenders)
    run_comparison(comparison, program)
    assert fastlaunch.stats(kernel).fast == fastlaunch.stats(kernel).launches == sum(calls)
    floor, raw, own = (comparison.medians()[contender] for contender in contenders)
    print(f"\n{program}: {(own - floor) / (raw - floor):.2f} of RawKernel's overhead above the floor")
