"""Launching a CompiledKernel directly, and the rest of the driver's interface."""

import ctypes
import gc
from types import SimpleNamespace

import pytest
import triton
from triton.backends.nvidia import driver as nvidia
from triton.compiler import ASTSource
from triton.runtime import _allocation

import fastlaunch
from fastlaunch import _launch
from fastlaunch.triton_backend import protocol, versions

import features
from oracle import same_as_header, same_as_triton, total
from samples import OUT, X, Y, add, copy_tile, descriptor, made_from


def compile_add(**options):
    return triton.jit(add).warmup(X, Y, OUT, 5, grid=(1,), **options)


def test_subscript_and_run(driver):
    def scenario():
        compiled = compile_add()
        compiled[(2, 3, 4)](X, None, 0x5000, 7, 128)
        compiled[[1, 1, 1]](X, Y, OUT, 5, 128, stream=0x50)
        compiled.run(2, 1, 1, 0x60, compiled.function, compiled.packed_metadata, None, None, None, X, Y, OUT, 5, 128)
        return compiled.n_regs, compiled.n_spills, compiled.n_max_threads

    same_as_triton(driver, scenario, fast=3)


def test_a_kernel_compiled_from_its_source_or_its_ir(driver, tmp_path):
    def scenario():
        signature = {"x": "*fp32", "y": "*fp32", "out": "*fp32", "n": "i32", "BLOCK": "constexpr"}
        compiled = triton.compile(ASTSource(triton.jit(add), signature, {"BLOCK": 64}))
        compiled[(1, 1, 1)](X, Y, OUT, 5, 64)
        (tmp_path / "add.ttgir").write_text(compiled.asm["ttgir"])
        triton.compile(str(tmp_path / "add.ttgir"))[(1, 1, 1)](X, Y, OUT, 5)

    same_as_triton(driver, scenario, fast=2)


def test_the_argument_count_is_checked(fast):
    launch = compile_add()[(1, 1, 1)]
    launch(X, Y, OUT, 5)  # a constexpr at the end may be left out
    for args in [(X, Y, OUT), (X, Y, OUT, 5, 128, 0)]:
        with pytest.raises(TypeError, match=f"add: takes 5 arguments, but {len(args)}"):
            launch(*args)
    with pytest.raises(IndexError, match="add: grid"):
        compile_add()[(1,)](X, Y, OUT, 5)
    with pytest.raises(TypeError, match="'value': expected a tuple of 2"):
        made_from("value").warmup((X, 5), grid=(1,))[(1, 1, 1)]((X,))
    assert len(fast.take()) == 1


def test_a_kept_kernel_outlives_its_function_and_uninstall(fast):
    compiled = triton.jit(add)[(1,)](X, Y, OUT, 5)
    saved = compiled[(1, 1, 1)]
    gc.collect()
    saved(X, Y, OUT, 5, 128)
    fastlaunch.uninstall()
    saved(X, Y, OUT, 5, 128)
    compiled[(1, 1, 1)](X, Y, OUT, 5, 128)
    launches = fast.take()
    assert launches == launches[:1] * 4 and total("fast") == 1


@pytest.mark.parametrize("loaded_by_triton", [False, True])
def test_a_hidden_parameter_that_triton_adds_is_never_left_out(fast, loaded_by_triton):
    compiled = compile_add()
    del compiled.src.signature["n"]
    if loaded_by_triton:
        compiled._init_handles()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"add: the binary has 6 parameters.*gives 5"):
            compiled[(1, 1, 1)](X, Y, OUT)
    assert fast.take() == []


def test_a_binary_may_take_fewer_parameters_than_its_signature(driver):
    def scenario():
        compiled = compile_add()
        compiled._init_handles()
        driver.functions[compiled.function].sizes.pop()
        compiled[(1, 1, 1)](X, Y, OUT, 5, 128)

    same_as_triton(driver, scenario)


def test_profile_scratch(driver, monkeypatch):
    def scenario():
        compiled, asked = compile_add(), []
        compiled.metadata = compiled.metadata._replace(profile_scratch_size=64, profile_scratch_align=16)
        monkeypatch.setattr(_allocation._profile_allocator, "_allocator", lambda *args: asked.append(args) or Y)
        compiled[(3, 1, 1)](X, Y, OUT, 5, 128)
        return asked

    assert same_as_triton(driver, scenario)[0] == [(192, 16, 0)]


@pytest.mark.nvidia
def test_large_shared_memory(driver):
    def scenario():
        compiled = compile_add()
        compiled.metadata, compiled.packed_metadata = compiled.metadata._replace(shared=100_000), (4, 1, 100_000)
        compiled[(1, 1, 1)](X, Y, OUT, 5, 128)
        return driver.functions[compiled.function].attributes

    same_as_triton(driver, scenario)


@pytest.mark.nvidia
def test_oversized_shared_memory_and_every_other_attribute_at_once(fast):
    compiled = compile_add(num_ctas=2, launch_pdl=True, launch_cooperative_grid=True)
    compiled._init_handles()
    compiled.packed_metadata, fast.functions[compiled.function].attributes[8] = (4, 2, 300_000), 300_000
    compiled[(1, 1, 1)](X, Y, OUT, 5)
    assert fast.take()[0].attributes == ((18, (3,)), (6, (1,)), (2, (1,)), (4, (2, 1, 1)), (5, (1,)))


@pytest.mark.nvidia
def test_utils_offer_all_that_tritons_do(driver):
    stock = triton.runtime.driver.active.utils
    fastlaunch.install()
    ours = triton.runtime.driver.active.utils
    assert ours is not stock and isinstance(triton.runtime.driver.active, nvidia.CudaDriver)
    assert all(callable(getattr(ours, name)) for name in vars(stock))
    assert ours.get_device_properties(1) == stock.get_device_properties(1)
    assert (ours.get_device_capability(1), ours.get_device_capability(), ours.is_stream_capturing(5)) == (
        (9, 0),
        (9, 0),
        False,
    )
    ours.set_current_device(2)
    assert (ours.get_current_device(), ours.get_default_stream(3), driver.device) == (2, 0, 3)
    for _ in range(3):
        ours.get_default_stream(3)
        ours.set_printf_fifo_size(12345)
    assert driver.calls["cuDevicePrimaryCtxRetain"] <= 2 and driver.calls["cuCtxSetLimit"] == 1
    with pytest.raises(ValueError, match="non-negative"):
        ours.set_printf_fifo_size(-1)


@pytest.mark.nvidia
def test_the_occupancy_query_uses_the_real_block_and_lowers_no_limit(fast):
    compiled = compile_add(num_warps=8)
    compiled._init_handles()
    before = dict(fast.functions[compiled.function].attributes)
    assert triton.runtime.driver.active.utils.cuOccupancyMaxActiveClusters(compiled.function, 0, 2) == 132 * 8 // 2
    assert fast.functions[compiled.function].attributes == before


@pytest.mark.nvidia
def test_our_encoders_give_the_bytes_of_tritons(driver):
    stock = triton.runtime.driver.active.utils
    tiled = (0x1000, 1, 2, 6, [16, 16], [64, 32], [32, 1], 1)
    calls = [(name, tiled) for name in ("fill_tma_descriptor", "fill_tma_descriptor_tiled") if hasattr(stock, name)]
    if hasattr(stock, "fill_tma_descriptor_im2col"):
        rest = ([1, 2, 1],) if features.HAS_IM2COL else (32, 16, [1, 2, 1])
        calls.append(
            ("fill_tma_descriptor_im2col", (0x1000, 1, 2, 6, [16, 32], [2, 8, 32], [256, 32, 1], 0, [-1], [1], *rest))
        )
    for name, args in calls:
        theirs = getattr(stock, name)(*args)
        assert protocol.FUNCTIONS[name](*args) == ctypes.string_at(id(theirs) + type(theirs).__basicsize__ - 128, 128)


@pytest.mark.skipif(not versions.HAS_GENERIC_LAUNCH, reason="needs Triton 3.7")
def test_tritons_own_launcher_class_runs_on_our_utils_without_a_compiler(python, tmp_path):
    source = """
        import fastlaunch.testing
        driver = fastlaunch.testing.start()
        from triton.backends.nvidia.driver import CudaLauncher
        from samples import *
        fastlaunch.install()
        args = descriptor(), (X, 1, (0.5,)), 7
        kernel = made_from("tile, rest, N: tl.constexpr", "tl.store(rest[0] + tl.arange(0, 256), N)")
        compiled = kernel[(2,)](*args, num_ctas=2, launch_pdl=True)
        run = CudaLauncher(compiled.src, compiled.metadata)
        run(2, 1, 1, 0, compiled.function, compiled.packed_metadata, None, None, None, *args)
        ours, theirs = driver.take()
        assert ours == theirs
    """
    python(source, CC="/bin/false", TRITON_CACHE_DIR=str(tmp_path / "cache"))


@pytest.mark.skipif(
    not versions.has_hidden_arguments(SimpleNamespace(instrumentation_mode="gsan")), reason="needs Triton 3.8"
)
@pytest.mark.nvidia
def test_the_race_detector_keeps_tritons_launcher(fast):
    compiled = compile_add()
    compiled.metadata = compiled.metadata._replace(instrumentation_mode="gsan")
    assert type(compiled.run) is nvidia.CudaLauncher and compiled.run.gsan_enabled


def test_a_launcher_captured_before_install_still_takes_descriptors(driver):
    compiled = triton.jit(copy_tile)[(1,)](descriptor(), descriptor())
    run = compiled.run
    fastlaunch.install()
    run(1, 1, 1, 0, compiled.function, compiled.packed_metadata, None, None, None, descriptor(), descriptor())
    before, after = driver.take()
    assert before == after


@pytest.mark.nvidia
def test_structs_and_constants_match_cuda_h():
    same_as_header(nvidia, "cuda.h", _launch.cuda_layout())
