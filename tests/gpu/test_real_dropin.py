"""Whole programs that work under stock Triton, and the parts of the drop-in that only a real driver can show."""

import copy

import pytest
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import fastlaunch
from fastlaunch import torch_private

from oracle import total
from samples import add, copy_tile

RUN = "-m", "fastlaunch", "run"
ADD_TWICE = """
from samples import *
kernel, x, out = triton.jit(add), torch.arange(5.0, device="cuda"), torch.zeros(5, device="cuda")
for _ in range(2):
    kernel[(1,)](x, x, out, 5)
assert out.tolist() == [0, 2, 4, 6, 8]
"""


@pytest.mark.parametrize("start", [None, "fork"], ids=["default workers", "forked workers"])
def test_torch_compile_with_its_compile_workers(gpu, python, tmp_path, start):
    source = """
        import torch
        import triton
        import fastlaunch
        from torch._inductor import async_compile, config

        if __name__ == "__main__":
            x = torch.randn(64, 100, device="cuda")
            # Until the pool is up, Inductor compiles in this process.
            assert config.compile_threads > 1
            async_compile.AsyncCompile.warm_pool()
            async_compile.AsyncCompile.wait_pool_ready()
            assert async_compile.AsyncCompile.use_process_pool()
            compiled = torch.compile(lambda x: x.sin().softmax(1), fullgraph=True)
            for _ in range(2):
                torch.testing.assert_close(compiled(x), x.sin().softmax(1))
            assert fastlaunch.status(), fastlaunch.status()
    """
    workers = {"TORCHINDUCTOR_WORKER_START": start} if start else {}
    python(source, before=RUN, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "inductor"), **workers)


def test_devices_can_be_assigned_and_workers_forked_after_the_driver_is_made(gpu, python):
    """As vLLM does. With the NVML check, torch starts nothing either."""
    if gpu.cuda._device_count_nvml() < 1:
        pytest.skip("needs NVML")
    source = f"""
import ctypes, os, torch, triton, fastlaunch
fastlaunch.install()
nvidia = triton.backends.backends["nvidia"].driver
visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
assert not nvidia.is_active()
os.environ["CUDA_VISIBLE_DEVICES"] = visible
assert nvidia.is_active() and type(triton.runtime.driver.active).__name__ == "FastDriver"
assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3  # not initialised
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
{ADD_TWICE}
assert fastlaunch.stats(kernel).fast == 1
"""
    python(source, PYTORCH_NVML_BASED_CUDA_CHECK="1")


def test_without_torch_the_first_launch_starts_cuda(gpu, python):
    python("""
        import ctypes, fastlaunch
        from samples import *
        hide_torch()
        fastlaunch.install()
        kernel = triton.autotune([triton.Config({"N": n}) for n in (1, 2)], [])(made_from("N: tl.constexpr"))
        assert triton.backends.backends["nvidia"].driver.is_active()
        if triton.__version__ < "3.8":  # later ones start CUDA to answer
            assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
        for _ in range(2):
            kernel[(1,)]()
        assert fastlaunch.stats(kernel).fast > 0 and all(0 < times[0] < 50 for times in kernel.configs_timings.values())
    """)


def test_a_package_named_cuda(gpu, python, tmp_path):
    (tmp_path / "cuda").mkdir()
    (tmp_path / "cuda" / "__init__.py").touch()
    python(f"import torch, fastlaunch{ADD_TWICE}assert 'cannot start' in fastlaunch.status().reason", before=RUN)


def test_torchs_own_device_getter(gpu, python):
    """It is used only where there are several devices, so this claims that there are."""
    source = f"""
import torch, fastlaunch
from concurrent.futures import ThreadPoolExecutor
*getters, address, _ = fastlaunch.torch_private.current_getters()
assert address
fastlaunch._launch.follow_framework(*getters, address, False)
fastlaunch.install()
{ADD_TWICE}
ThreadPoolExecutor(1).submit(lambda: kernel[(1,)](x, out, out, 5)).result()
assert out.tolist() == [0, 3, 6, 9, 12] and fastlaunch.stats(kernel).fast == 2 and list(kernel.device_caches) == [0]
"""
    python(source)


def test_every_kind_of_tensor_gives_the_right_result(gpu):
    torch, kernel = gpu, triton.jit(add)
    assert torch_private.tensor_access()[-1]
    x = torch.randn(100, device="cuda")
    subclass, weight = type("Sub", (torch.Tensor,), {}), type("Weight", (torch.nn.Parameter,), {})
    source = x.clone()
    lazy, redirected = source._lazy_clone(), torch.zeros(100, device="cuda")
    redirected.data_ptr = x.data_ptr
    kinds = [
        lambda: x,
        lambda: torch.cat([x[:3], x])[3:],
        lambda: x.as_subclass(subclass),
        lambda: weight(x),
        lambda: triton.reinterpret(x.view(torch.int32), tl.float32),
        lambda: lazy,
        lambda: x.cpu().pin_memory(),
        lambda: redirected,
    ]
    for make in kinds:
        for _ in range(3):
            given, out, before = make(), torch.zeros(100, device="cuda"), total("fast")
            kernel[lambda meta: (1,)](given, x, out, 100)
            assert torch.equal(out, 2 * x)
        assert total("fast") == before + 1
    with pytest.raises(ValueError, match="cpu tensor"):
        kernel[(1,)](x.cpu().as_subclass(subclass), x, out, 100)


def test_a_tensor_without_storage_prints_nothing(gpu, capfd):
    kernel, x = triton.jit(add), gpu.ones(2, 4, device="cuda")
    for _ in range(2):
        kernel[(1,)](x, x, x, 8)
    sparse = x.to_sparse()
    capfd.readouterr()
    with pytest.raises(RuntimeError, match="storage"):
        kernel[(1,)](sparse, x, x, 8)
    with pytest.raises(RuntimeError, match="storage"):
        gpu.vmap(lambda row: kernel[(1,)](row, x, x, 4))(x)
    assert capfd.readouterr() == ("", "")


def test_a_wrapped_launch_and_a_copied_subscript(gpu):
    kernel, x, out, grids = triton.jit(add), gpu.ones(5, device="cuda"), gpu.zeros(5, device="cuda"), []
    launch = copy.deepcopy(kernel[(1,)])
    run = launch(x, out, out, 5).run
    inner = run.launch
    run.launch = lambda *args: grids.append(args[:3]) or inner(*args)
    launch(x, out, out, 5)
    run.launch = inner
    launch(x, out, out, 5)
    assert out.tolist() == [3] * 5 and grids == [(1, 1, 1)] and fastlaunch.stats(kernel).fast >= 1


def test_descriptors_made_on_every_call(gpu):
    if gpu.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a Hopper or later GPU")
    kernel = triton.jit(copy_tile)
    for _ in range(3):
        x, out = gpu.randn(2, 16, 64, device="cuda")
        kernel[(1,)](*(TensorDescriptor.from_tensor(each, [16, 64]) for each in (x, out)))
        assert gpu.equal(x, out)
    assert fastlaunch.stats(kernel).fast == 2
