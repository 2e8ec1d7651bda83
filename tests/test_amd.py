"""What differs on AMD. These run with --hip, as do the tests that `conftest.BOTH_VENDORS` names."""

import copy
import ctypes
import json
import os

import numpy as np
import pytest
import triton
import triton.language as tl
from triton import knobs
from triton.backends.amd import driver as amd
from triton.backends.amd.compiler import HIPBackend

import fastlaunch
from fastlaunch import _launch
from fastlaunch.testing.calls import hip as calls
from fastlaunch.triton_backend import versions

import features
from oracle import error_of, same_as_header, same_as_triton, same_launches, total
from samples import OUT, Ranged, X, Y, add, anything, copy_tile, descriptor, tuned

SMALL, LARGE = Ranged(2**31 - 1), Ranged(2**31)
START = """
import sys
sys.modules["cuda"] = None  # importing cuda-python fails
import pytest, fastlaunch.testing
driver = fastlaunch.testing.start_hip()
from samples import *
"""


def is_small(compiled, *path):
    return ["tt.pointer_range", 32] in compiled.src.attrs.get(path or (0,), ())


def same_kernels(driver, values, fast=None, **options):
    """Each value in turn, twice over. Returns whether each was taken for small."""

    def scenario():
        kernel = triton.jit(anything, **options)
        found = [kernel[(1,)](value) for value in values * 2]
        return [each.src.attrs for each in found], [is_small(each) for each in found[: len(values)]]

    return same_as_triton(driver, scenario, fast)[0][1]


def test_blocks_options_and_the_cooperative_call(driver, each_target):
    options = [{}, {"num_warps": 8}, {"waves_per_eu": 2}, {"launch_cooperative_grid": True}]
    launches = same_launches(driver, lambda: triton.jit(add), *[(X, Y, OUT, 5, each) for each in options], grid=(3, 2))
    assert [each.block[0] // driver.warp_size for each in launches[:4]] == [4, 8, 4, 4]
    assert (driver.calls["hipModuleLaunchKernel"], driver.calls["hipModuleLaunchCooperativeKernel"]) == (6, 2)


def test_heuristics_over_autotune(driver, each_target):
    def make():
        return triton.heuristics({"n": lambda args: args["x"].size % 1000})(tuned())

    same_launches(driver, make, (SMALL, Y, OUT), (LARGE, Y, OUT), grid=lambda meta: (meta["BLOCK"],))


def test_an_arrays_range_picks_the_binary(driver, each_target):
    calls = [(array, array, array, 5) for array in (SMALL, LARGE)]
    small, large, *_ = same_launches(driver, lambda: triton.jit(add), *calls)
    assert small.binary != large.binary and small.params == large.params


@pytest.mark.parametrize(
    ("options", "expected", "misses"),
    [({}, True, 2), ({"do_not_specialize_on_alignment": [0]}, True, 2), ({"do_not_specialize": [0]}, False, 1)],
)
def test_which_parameters_have_a_range(driver, options, expected, misses):
    assert same_kernels(driver, [SMALL, LARGE, X], 6 - misses, **options) == [expected, False, False]


def test_the_report_names_the_range_as_a_cause(fast):
    kernel = triton.jit(anything)
    for array in (Ranged(16, 4), Ranged(2**31, 4)):
        kernel[(1,)](array)
    assert fastlaunch.stats(kernel).recompiled == {"value": ["under 2 GiB", "not under 2 GiB"]}


def test_ranges_in_tuples_belong_to_their_own_arrays(driver):
    wide = np.float64(1)
    values = [(wide, SMALL, (LARGE,), 1.0), (1.0, LARGE, (SMALL,), wide), (1.0, SMALL, (SMALL,), 1.0)]
    same_kernels(driver, values, 3, do_not_specialize=[0])


def test_a_range_is_read_on_every_launch(driver):
    def scenario():
        kernel, array, seen = triton.jit(anything), Ranged(0), []
        for array.size in [16, 2**31] * 2:
            seen += [is_small(kernel[(1,)](each)) for each in (array, fastlaunch.pointer(array))]
        return seen

    assert same_as_triton(driver, scenario, fast=6)[0] == [True, True, False, False] * 2


def test_a_view_goes_by_its_whole_storage(driver, torch):
    fits, huge = (torch.empty(size, dtype=torch.int8) for size in (2**31 - 1, 2**31))  # never touched
    views = [fits[:16384], huge[:16384], torch.nn.Parameter(huge[:16], False), huge[:0], fits[:0]]
    views.append(triton.reinterpret(fits.view(torch.uint8), tl.int8))
    assert same_kernels(driver, views) == [True, False, False, False, True, False]


def test_a_storage_that_grows_is_noticed(driver, torch):
    def scenario():
        kernel, tensor, seen = triton.jit(anything), torch.empty(16), []
        for size in (64, 64, 2**31):
            tensor.untyped_storage().resize_(size)
            seen.append(is_small(kernel[(1,)](tensor)))
        driver.take()  # the addresses differ from run to run
        return seen

    assert same_as_triton(driver, scenario, fast=1)[0] == [True, True, False]


@pytest.mark.parametrize("name", ["ptr_range", "untyped_storage", "__getattr__"])
def test_a_tensor_may_state_its_own_range(driver, torch, name):
    def missing(self, key):
        return getattr(LARGE if key == "ptr_range" else None, key)

    storage = torch.UntypedStorage(2**31, device="meta")
    method = {"ptr_range": lambda *_: 2**31, "untyped_storage": lambda *_: storage, "__getattr__": missing}[name]
    plain, marked = torch.empty(16), torch.empty(16)
    setattr(marked, name, method)
    subclass = plain.as_subclass(type("Sub", (torch.Tensor,), {name: method}))
    assert same_kernels(driver, [plain, subclass, marked]) == [True, False, name == "__getattr__"]


def test_a_warm_launch_of_tensors_asks_neither_the_backend_nor_the_runtime(fast, torch, monkeypatch):
    kernel, tensor = triton.jit(add), torch.empty(16)
    kernel[(1,)](tensor, tensor, tensor, 5)
    monkeypatch.setattr(HIPBackend.is_within_2gb, "__code__", (lambda arg: 1 / 0).__code__)
    kernel[(1,)](tensor, tensor, tensor, 5)
    assert total("fast") == 1 and fast.calls["hipPointerGetAttribute"] == 0


@pytest.mark.parametrize("how", ["knob", "environ", "putenv", "is_within_2gb", "get_tensor_specialization"])
def test_buffer_ops_can_be_switched_between_launches(driver, monkeypatch, how):
    def switch(on):
        if how == "knob":
            vars(knobs.amd)["use_buffer_ops"] = on
        elif how == "environ":
            monkeypatch.setenv("AMDGCN_USE_BUFFER_OPS", "on" if on else "0")
        elif how == "putenv":
            os.putenv("AMDGCN_USE_BUFFER_OPS", "1" if on else "false")
        else:
            answer[:] = [on if how == "is_within_2gb" else "DS" if on else "D"]
            monkeypatch.setattr(HIPBackend, how, replacement)

    def scenario():
        kernel = triton.jit(anything)
        with knobs.amd.scope():
            seen = [is_small(kernel[(1,)](SMALL))]
            for on in (False, True, False, True):
                switch(on)
                seen.append(is_small(kernel[(1,)](SMALL)))
        monkeypatch.undo()
        os.unsetenv("AMDGCN_USE_BUFFER_OPS")
        return seen

    answer, replacement = [], staticmethod(lambda arg, **_: answer[0])
    assert same_as_triton(driver, scenario)[0] == [True, False, True, False, True]


@pytest.mark.skipif(not versions.HAS_GLOBAL_SCRATCH_ON_HIP, reason="needs Triton 3.8")
def test_global_scratch(driver):
    def scenario():
        compiled, asked = triton.jit(add).warmup(X, Y, OUT, 5, grid=(1,)), []
        compiled.metadata = compiled.metadata._replace(global_scratch_size=64, global_scratch_align=16)
        triton.set_allocator(lambda *args: asked.append(args) or Y)
        for blocks in (3, 5):
            compiled[(blocks, 2, 1)](X, Y, OUT, 5, 128, stream=0x50)
        triton.set_allocator(triton.runtime._allocation._NULL_ALLOCATOR)
        return asked

    asked, launches = same_as_triton(driver, scenario, fast=2)
    assert asked == [(384, 16, 0x50), (640, 16, 0x50)] and launches[1].integer(-2) == Y.address


@pytest.mark.parametrize("what", ["cluster", "tdm"])
def test_clusters_and_tdm_descriptors_keep_tritons_launcher(driver, monkeypatch, what):
    if what not in features.COMPILES_FOR_GFX1250:
        pytest.skip("this Triton cannot compile it")

    def scenario():
        kernel = triton.jit(copy_tile if what == "tdm" else add)
        args, ctas = ((descriptor(), descriptor()), 1) if what == "tdm" else ((X, Y, OUT, 5), 2)
        return [type(kernel[(3,)](*args, num_ctas=ctas).run) for _ in range(3)]

    monkeypatch.setattr(driver, "target", "gfx1250")
    assert same_as_triton(driver, scenario, fast=0, left=True)[0] == [amd.HIPLauncher] * 3
    assert [counts.left for counts in fastlaunch.stats().values()] == [{"the kernel has another launcher": 3}]


def test_an_edited_launcher_is_followed(driver):
    def scenario():
        kernel, seen = triton.jit(add), []
        launcher = kernel[(1,)](X, Y, OUT, 5).run
        launcher.launch_cooperative_grid = True
        kernel[(1,)](X, Y, OUT, 5)
        stock, launcher.launch = launcher.launch, lambda *args: seen.append(args[:4]) or stock(*args)
        kernel[(2,)](X, Y, OUT, 5)
        launcher.launch = stock
        kernel[(3,)](X, Y, OUT, 5)
        return seen, isinstance(launcher, amd.HIPLauncher)

    assert same_as_triton(driver, scenario, fast=2, left=True)[0] == ([(True, 2, 1, 1)], True)


def test_a_refused_pointer_leaves_no_error_for_torch_to_find(fast):
    fast.mark_pageable(Y.address)
    with pytest.raises(ValueError, match=r"'y'.*cpu tensor"):
        triton.jit(add)[(1,)](X, Y, OUT, 5)
    assert fast.last_error == 0


def test_any_other_failure_of_the_pointer_query_is_ignored(fast):
    fast.fail("hipPointerGetAttribute", 700)
    triton.jit(anything)[(1,)](X)
    assert fast.take()[0].integer(0) == X.address


def test_a_failed_launch_has_tritons_message(driver, monkeypatch):
    def scenario():
        kernel = triton.jit(add)
        kernel[(1,)](X, Y, OUT, 5)
        driver.fail("hipModuleLaunchKernel", 701)
        errors = [error_of(lambda grid=grid: kernel[grid](X, Y, OUT, 5)) for grid in [(3,), (2**24,), (-1,)]]
        kernel[(1,)](X, Y, OUT, 5)
        return [type(error) for error in errors], str(errors[0]).partition(": launching add")[0]

    monkeypatch.setattr(knobs.runtime, "launch_exit_hook", None)  # Triton would call it with the error pending
    kinds, message = same_as_triton(driver, scenario, fast=1)[0]
    assert kinds == [RuntimeError] * 3 and message.endswith("hipErrorLaunchOutOfResources")


def test_a_pointer_on_another_stream_is_launched_as_in_triton(driver):
    def scenario():
        compiled, pointer = triton.jit(anything).warmup(X, grid=(1,)), fastlaunch.pointer(X)
        compiled[(1, 1, 1)](pointer, stream=0x50)

    same_as_triton(driver, scenario, fast=1)


def test_a_subclass_of_the_driver_is_left_alone(fast):
    kernel, stock = triton.jit(add), triton.runtime.driver.active
    for active in (stock, stock, type("Mine", (amd.HIPDriver,), {})(), stock):
        triton.runtime.driver.set_active(active)
        kernel[(1,)](X, Y, OUT, 5)
    counts = fastlaunch.stats(kernel)
    assert (counts.fast, counts.left, len(set(fast.take()))) == (2, {"another driver is active (Mine)": 1}, 1)


def test_a_launcher_can_be_deep_copied(fast):
    launcher = triton.jit(copy_tile)[(1,)](descriptor(), descriptor()).run
    assert copy.deepcopy(launcher) is launcher and vars(copy.copy(launcher)) == vars(launcher)


def test_nothing_needs_cuda_python_and_the_rest_refuses_clearly(python):
    source = """
triton.runtime.driver._active = triton.runtime.driver._default = None  # Triton picks its driver at the first launch
fastlaunch.install()
kernel, plain = tuned(), triton.jit(copy_tile)
for _ in range(3):
    kernel[(1,)](fastlaunch.pointer(0x1000, "fp32"), Y, OUT, 5)
    plain[(1,)](descriptor(), descriptor())
assert fastlaunch.status() and fastlaunch.stats(plain).fast == 2 and fastlaunch.stats(kernel).fast >= 2

from fastlaunch import Kernel, load, load_module, prepare
for function in (load, load_module, prepare):
    with pytest.raises(RuntimeError, match=f"fastlaunch.{function.__name__} needs an NVIDIA GPU"):
        function(plain, X)
with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
    fastlaunch.pointer(0x1000, "fp32", shape=[4]).zero_()

driver.take()
step = lambda: kernel[(1,)](X, Y, OUT, 5) and 7
graphed = fastlaunch.graph(step)
assert [graphed() for _ in range(4)] == [7] * 4 and len(driver.take()) == 4
with pytest.raises(fastlaunch.NotReplayable, match="NVIDIA"):
    fastlaunch.graph(step, strict=True)()
"""
    python(START + source)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("versions.TESTED_ON_HIP[versions.INSTALLED] = ['0 0 0 0']", "launches differently.*amd/driver.c"),
        ("backends['amd'] = replace(old := backends['amd'], compiler=type('Mine', (old.compiler,), {}))", "replaced"),
        ("driver.fail('hipGetProcAddress')", "the HIP runtime has no"),
    ],
)
def test_steps_aside_from_what_it_does_not_know(python, fault, reason):
    source = f"""
from dataclasses import replace
from triton.backends import backends
from fastlaunch.triton_backend import versions
{fault}
fastlaunch.install()
kernel = tuned()
with pytest.warns(RuntimeWarning, match={reason!r}):
    for _ in range(2):
        kernel[(1,)](X, Y, OUT, 5)
assert fastlaunch.stats(kernel).left == {{fastlaunch.status().reason: 4}} and len(driver.take()) == 4
"""
    python(START + source)


def test_a_rocm_build_of_torch_is_recognised_without_importing_it(python, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise AssertionError")
    (tmp_path / "torch/version.py").write_text("cuda: Optional[str] = None\nhip: Optional[str] = '7.1.25424'\n")
    python("""
        import sys, pytest, fastlaunch
        from fastlaunch.gpu import presence
        presence._LIBRARY = "libabsent.so"
        fastlaunch.install()
        assert fastlaunch.status()
        with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
            fastlaunch.load(b"", "kernel")
        assert "cuda.bindings" not in sys.modules
    """)


@pytest.mark.parametrize(("fault", "verdict"), [(0, "the same as stock Triton's"), (1, "differs from stock Triton's")])
def test_doctor_compares_with_stock_triton(fast, torch, capsys, fault, verdict):
    from fastlaunch.cli import doctor

    def count(launch):
        start = launch.integer(1) + fault * bool(fastlaunch.status())
        (ctypes.c_int32 * 128).from_address(launch.integer(0))[:] = range(start, start + 128)

    fast.on_launch = count
    pytest.importorskip("fastlaunch.cli.trial")._count_from.device_caches.clear()
    assert doctor.main(None, None) == fault
    output = capsys.readouterr().out
    assert verdict in output and fast.target in output


def test_bench_compares_with_stock_triton(python):
    source = "from fastlaunch import cli\nsys.exit(cli.main(['bench', '--hip', '--json', '--bursts', '1']))"
    report = json.loads(python(START + source).stdout)
    assert report["machine"]["device"] == "gfx942" and report["notes"] == []
    assert [list(row["microseconds"]) for row in report["cases"]] == [["floor", "triton", "fastlaunch"]] * 6


def test_bench_compares_what_is_written_on_a_real_device(driver, torch):
    from fastlaunch.bench import cases, comparison, env

    def store(launch):
        ctypes.c_float.from_address(launch.integer(0)).value = 1 + fault * bool(fastlaunch.status())

    machine, fault = env.HipBenchEnv(recording=True), 0
    compared = comparison.CaseComparison(cases.ROWS[0], machine)
    machine.driver, driver.on_launch = None, store
    compared.check()
    fault = 1
    with pytest.raises(RuntimeError, match="the contenders differ"):
        compared.check()


def test_declarations_match_the_hip_headers():
    values = _launch.hip_constants() | {error.name: error.value for error in calls.Error}
    values |= {f"offsetof(hipDeviceProp_t, {name})": offset for name, (offset, _) in calls.PROPERTIES.items()}
    values["sizeof(hipDeviceProp_t)"] = calls.PROPERTIES_SIZE
    launch = "hipFunction_t, " + "uint32_t, " * 7 + "hipStream_t, void **"
    signatures = {
        "hipModuleLaunchKernel": f"{launch}, void **",
        "hipModuleLaunchCooperativeKernel": launch,
        "hipPointerGetAttribute": "void *, hipPointer_attribute, void *",
        "hipGetLastError": "void",
        "hipGetProcAddress": "const char *, void **, int, uint64_t, hipDriverProcAddressQueryResult *",
    }
    for name, parameters in signatures.items():
        values[f"__builtin_types_compatible_p(__typeof__({name}), hipError_t({parameters}))"] = 1
    same_as_header(amd, "hip/hip_runtime_api.h", values, "-D__HIP_PLATFORM_AMD__")
