"""install(), uninstall() and status(), and when fastlaunch steps aside."""

import importlib.util
import sysconfig
from pathlib import Path

import pytest
import triton
from triton.backends.nvidia.driver import CudaDriver

import fastlaunch

from oracle import total
from samples import OUT, X, Y, add, copy_tile, descriptor, tuned

START = "import sys, fastlaunch, fastlaunch.testing; driver = fastlaunch.testing.start(); from samples import *\n"


def test_install_and_uninstall_at_any_time(driver):
    kernels = triton.jit(add), tuned(configs=[triton.Config({"BLOCK": 128})]), triton.jit(copy_tile)
    saved = []

    def launch_all():
        before = total("fast")
        for _ in range(20):  # often enough for the interpreter to specialize these lines
            kernels[0][(1,)](X, Y, OUT, 5)
            kernels[1][(1,)](X, Y, OUT, 5)
            kernels[2][(1,)](descriptor(), descriptor())
        saved.append(kernels[0][(1,)])
        for launch in saved:
            launch(X, Y, OUT, 5)
        return total("fast") - before

    assert launch_all() == 0
    for _ in range(3):
        fastlaunch.install()
        fastlaunch.install()
        assert launch_all() >= 57 and fastlaunch.status()
        fastlaunch.uninstall()
        fastlaunch.uninstall()
        assert launch_all() == 0 and str(fastlaunch.status()) == "not active: uninstall() was called"
        assert type(triton.runtime.driver.active) is CudaDriver and kernels[1].nargs is None
    assert len(set(driver.take())) == 2 and driver.calls["cuModuleLoadData"] == 3


def test_importing_and_installing_start_nothing(python):
    python("""
        import sys, fastlaunch
        assert "triton" not in sys.modules and not fastlaunch.status()
        import triton
        torch_before = "torch" in sys.modules
        fastlaunch.install()
        assert ("torch" in sys.modules) == torch_before and "cuda.bindings" not in sys.modules
        assert triton.runtime.driver._active is None and "libcuda.so" not in open("/proc/self/maps").read()
    """)


def test_no_compiler_and_no_torch_are_needed(python, tmp_path):
    source = """
hide_torch()
fastlaunch.install()
kernel = triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 128)], ["n"])(triton.jit(add))
for _ in range(2):
    kernel[(1,)](X, Y, OUT, 5)
    triton.jit(copy_tile)[(1,)](descriptor(), descriptor())
assert fastlaunch.stats(kernel).fast > 0 and not fastlaunch.stats(kernel).left
"""
    python(START + source, CC="/bin/false", TRITON_CACHE_DIR=str(tmp_path / "cache"))
    assert not list((tmp_path / "cache").rglob("*.so"))


def test_the_environment_can_turn_it_off(driver, monkeypatch):
    monkeypatch.setenv("FASTLAUNCH", "0")
    fastlaunch.install()
    triton.jit(add)[(1,)](X, Y, OUT, 5)
    assert fastlaunch.status().reason == "FASTLAUNCH=0 is set" and fastlaunch.stats() == {} and driver.take()


def test_an_untested_triton_is_left_alone_with_one_warning(python):
    source = """
triton.__version__ = "3.10.0"
fastlaunch.install()
fastlaunch.install()
triton.jit(add)[(1,)](X, Y, OUT, 5)
assert "Triton 3.10.0 is untested" in fastlaunch.status().reason and fastlaunch.stats() == {} and driver.take()
"""
    assert python(START + source, before=["-Walways"]).stderr.count("fastlaunch is off") == 1


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_interpreter_is_left_alone(python, torch, when):
    python(f"""
        import os, fastlaunch
        os.environ["TRITON_INTERPRET"] = "{int(when == "before")}"
        fastlaunch.install()
        os.environ["TRITON_INTERPRET"] = "1"
        import torch
        from samples import *
        x, out = torch.arange(5.0), torch.zeros(5)
        triton.heuristics({{"BLOCK": lambda args: 8}})(triton.jit(add))[(1,)](x, x, out, 5)
        assert out.tolist() == [0, 2, 4, 6, 8] and "interpreter" in fastlaunch.status().reason
        assert fastlaunch.stats() == {{}}
    """)


def test_another_backend_is_left_alone(python):
    """It is played by a driver that launches through the recording one."""
    source = """
import dataclasses
from triton.backends import backends
from triton.backends.nvidia.driver import CudaDriver

class OtherDriver(CudaDriver):
    is_active = staticmethod(lambda: True)

CudaDriver.is_active = staticmethod(lambda: False)
backends["amd"] = dataclasses.replace(backends["amd"], driver=OtherDriver)
fastlaunch.install()
kernel = tuned()
for _ in range(2):
    compiled = kernel[(1,)](X, Y, OUT, 5)
compiled[(1, 1, 1)](X, Y, OUT, 5, 64)
assert fastlaunch.status().reason == "another driver is active (OtherDriver)"
counts = fastlaunch.stats(kernel)
assert counts.left == {"another driver is active (OtherDriver)": 4} and counts.launches == 4 and len(driver.take()) == 5
"""
    python(START + source)


def test_without_a_driver_tritons_error_is_raised(python):
    reason = "no working CUDA driver" if fastlaunch.testing.has_gpu() else "no NVIDIA driver"
    source = f"""
        import pytest, fastlaunch
        from samples import *
        fastlaunch.install()
        with pytest.raises(RuntimeError, match="0 active drivers"):
            triton.jit(add)[(1,)](X, Y, OUT, 5)
        assert "{reason}" in fastlaunch.status().reason
    """
    python(source, CUDA_VISIBLE_DEVICES="")


@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch")
def test_inductor_keeps_our_driver(fast):
    from torch._inductor.runtime import triton_helpers

    ours = triton.runtime.driver.active
    triton_helpers.set_driver_to_gpu()
    assert triton.runtime.driver.active is ours


def test_stats_name_a_kernel_through_its_wrappers(fast):
    kernel = triton.heuristics({})(tuned())
    kernel[(1,)](X, Y, OUT, 5)
    assert fastlaunch.stats(kernel) == fastlaunch.stats("samples.add") == fastlaunch.stats()["samples.add"]
    with pytest.raises(TypeError, match="expected a kernel"):
        fastlaunch.stats(5)


@pytest.mark.parametrize("cause", ["no GIL", "other layout"])
def test_an_interpreter_that_the_core_cannot_run_in(python, cause):
    """On a free-threaded build the GIL is really off."""
    free_threaded = cause == "no GIL" and sysconfig.get_config_var("Py_GIL_DISABLED")
    pretend = {
        "no GIL": "" if free_threaded else "sys._is_gil_enabled = lambda: False",
        "other layout": "fastlaunch._launch.probe_private_interfaces = lambda *_: (None, 0, None, 0)",
    }
    source = f"""
import pytest, binaries
from concurrent.futures import ThreadPoolExecutor
{pretend[cause]}
fastlaunch.install()
assert {"GIL is disabled" if cause == "no GIL" else "not laid out"!r} in fastlaunch.status().reason
kernel = triton.jit(add)
def launch(n):
    kernel[(1,)](X, Y, OUT, n)
launch(5)
with ThreadPoolExecutor(4) as pool:
    list(pool.map(fastlaunch.graph(launch) if {importlib.util.find_spec("torch") is not None} else launch, [5] * 400))
assert len(driver.take()) == 401 and not any(counts.fast for counts in fastlaunch.stats().values())
with pytest.raises(RuntimeError, match="cannot run here"):
    fastlaunch.prepare(kernel, X, Y, OUT, 5)
with pytest.raises(RuntimeError, match="cannot run here"):
    fastlaunch.load(binaries.saxpy_cubin(), "saxpy", binaries.SIGNATURE, 128)
"""
    python(START + source, **({"PYTHON_GIL": "0"} if free_threaded else {}))


def test_making_the_driver_and_asking_whether_it_is_active_start_nothing(python):
    """Inductor does both in workers that it forks from a process that has started CUDA, where `cuInit` fails."""
    source = """
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import ASTSource
hide_torch()  # whose own test for a device calls cuInit
fastlaunch.install()
driver.fail("cuInit", 3)
assert backends["nvidia"].driver.is_active()
triton.runtime.driver.set_active(backends["nvidia"].driver())
triton.compile(ASTSource(triton.jit(anything), {"value": "i32"}), target=GPUTarget("cuda", 90, 32))
CudaDriver.is_active = staticmethod(lambda: False)
backends["nvidia"].driver.is_active()
assert fastlaunch.status() and driver.calls["cuInit"] == 0 and driver.calls["cuDevicePrimaryCtxRetain"] == 0
driver.reset()
kernel = triton.jit(add)
for _ in range(2):
    kernel[(1,)](X, Y, OUT, 5)
assert fastlaunch.stats(kernel).fast == 1 and driver.calls["cuInit"] == 1
"""
    python(START + source)


def test_a_torch_that_sees_no_device_is_believed(driver, torch, monkeypatch):
    """vLLM asks while its devices are still hidden."""
    monkeypatch.setattr(CudaDriver, "is_active", staticmethod(lambda: False))
    fastlaunch.install()
    for built_for, expected in (("13.0", False), (None, True)):
        monkeypatch.setattr(torch.version, "cuda", built_for)
        assert triton.backends.backends["nvidia"].driver.is_active() == expected


SHADOW_CUDA = """
import os
os.makedirs("cuda")
open("cuda/__init__.py", "w").close()
for name in [name for name in sys.modules if name.partition(".")[0] == "cuda" or name.startswith("fastlaunch.gpu.")]:
    del sys.modules[name]
"""


@pytest.mark.parametrize("started", [False, True], ids=["before Triton's driver", "after it"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (SHADOW_CUDA, "No module named 'cuda.bindings'"),
        (
            "fastlaunch.gpu.api.connect.cache_clear(); fastlaunch.gpu.api._SYMBOLS['cuGraphLaunch'] = 'none'",
            "CUDA 12.0 or later",
        ),
    ],
    ids=["a package named cuda", "a driver for CUDA 11"],
)
def test_if_our_driver_cannot_start_tritons_is_used(python, fault, words, started):
    source = f"""
{"triton.runtime.driver.active" * started}
{fault}
fastlaunch.install()
kernel = tuned()
for _ in range(2):
    compiled = kernel[(1,)](X, Y, OUT, 5)
compiled[(1, 1, 1)](X, Y, OUT, 5, 64)
assert len(driver.take()) == 5 and fastlaunch.stats(kernel).fast == 0
assert "cannot start" in fastlaunch.status().reason and {words!r} in fastlaunch.status().reason
assert isinstance(triton.runtime.driver.active, triton.backends.backends["nvidia"].driver)  # as Inductor asks
"""
    assert python(START + source, before=["-Walways"]).stderr.count("fastlaunch is off") == 1


def edited_triton(folder, file, old, new):
    """A Triton of links to the installed one's files, but for one that is edited."""
    installed, copy = Path(triton.__file__).parent, folder / "triton"
    for part in Path(file).parts:
        copy.mkdir(parents=True)
        for entry in installed.iterdir():
            if entry.name not in (part, "__pycache__"):
                (copy / entry.name).symlink_to(entry)
        installed, copy = installed / part, copy / part
    assert old in installed.read_text()
    copy.write_text(installed.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "old", "new", "is_same"),
    [
        ("runtime/jit.py", "grid_size = len(grid)", "grid_size = min(len(grid), 3)", False),
        ("backends/nvidia/compiler.py", "metadata.shared,", "metadata.shared + 0,", False),
        ("runtime/autotuner.py", "self.best_config = config", "self.best_config = self.last = config", False),
        ("runtime/jit.py", "grid_size = len(grid)", "grid_size = len( grid )  # of one to three", True),
        ("runtime/jit.py", "Cannot reinterpret a", "Unable to reinterpret a", True),
    ],
    ids=["run", "packed metadata", "autotuner", "layout and comments", "other code"],
)
def test_a_triton_with_a_known_version_is_patched_only_if_it_launches_alike(python, tmp_path, file, old, new, is_same):
    edited_triton(tmp_path, file, old, new)
    source = f"""
assert triton.__file__.startswith({str(tmp_path)!r})
fastlaunch.install()
kernel = triton.jit(add)
for _ in range(2):
    kernel[(1,)](X, Y, OUT, 5)
assert len(driver.take()) == 2 and fastlaunch.stats(kernel).fast == {int(is_same)}
assert {is_same} or fastlaunch.status().reason.endswith("from the release, in {file}")
"""
    python(START + source)


def test_a_triton_that_cannot_be_patched_is_left_as_it_was(python):
    source = """
del sys.modules["triton.runtime.jit"].TensorWrapper
fastlaunch.install()
triton.jit(add)[(1,)](X, Y, OUT, 5)
assert "cannot be patched: ImportError" in fastlaunch.status().reason and len(driver.take()) == 1
"""
    python(START + source)


@pytest.mark.parametrize("version", [12000, 12030, 12070])
def test_an_old_driver(python, version):
    python(f"""
        import fastlaunch.testing
        driver = fastlaunch.testing.start({version})
        from samples import *
        hide_torch()
        from fastlaunch.gpu import api
        assert api.version() == {version} and not api.address_of("cuEventElapsedTime", 12080)
        assert bool(api.address_of("cuFuncGetParamInfo", 12040)) == {version >= 12040}
        fastlaunch.install()
        kernel = triton.autotune([triton.Config({{"BLOCK": size}}) for size in (64, 128)], ["n"])(triton.jit(add))
        tiles = triton.jit(copy_tile)
        prepared = fastlaunch.prepare(triton.jit(anything), X)
        for _ in range(2):
            kernel[(1,)](X, Y, OUT, 5)
            tiles[(1,)](descriptor(), descriptor(), num_ctas=2, launch_pdl=True)
            prepared[(1,)](X)
        assert driver.calls["cuEventElapsedTime"] and all(counts.fast for counts in fastlaunch.stats().values())
        assert [launch.name for launch in driver.take()[-3:]] == ["add", "copy_tile", "anything"]
    """)


def test_stock_triton_builds_its_utils_once_for_the_recording_driver(python, tmp_path):
    for _ in range(2):
        python(START + "triton.runtime.driver.active", TRITON_CACHE_DIR=str(tmp_path / "cache"))
    assert len(list((tmp_path / "cache").rglob("cuda_utils*.so"))) == 1
