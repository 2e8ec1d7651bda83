"""Handles for binaries."""

import gc
import struct

import pytest
import triton
import triton.language as tl
from cuda.bindings.driver import CUdeviceptr

import fastlaunch
from fastlaunch.testing import Buffer

from binaries import SIGNATURE, saxpy_cubin
from kernels import OUT, X, Y, add, copy_with_device_descriptor


def load(image=None, name="saxpy", signature=SIGNATURE, block=256, **options):
    return fastlaunch.load(saxpy_cubin() if image is None else image, name, signature, block, **options)


def test_parameters_and_pointer_kinds(driver):
    saxpy = load()
    saxpy[(4,)](0.5, X, 0x2000, 1000)
    saxpy[(4,)](0.5, CUdeviceptr(X.address), fastlaunch.pointer(0x2000, "fp32"), 1000)
    saxpy.bind([4], 0.5, X, CUdeviceptr(0x2000), 1000)()
    first, *others = driver.take()
    assert first.params == (
        struct.pack("f", 0.5),
        struct.pack("Q", X.address),
        struct.pack("Q", 0x2000),
        struct.pack("i", 1000),
    )
    assert others == [first] * 2 and (first.grid, first.block) == ((4, 1, 1), (256, 1, 1))
    assert fastlaunch.stats(saxpy).fast == 3 and (saxpy.cubin, saxpy.ptx, saxpy.occupancy) == (saxpy_cubin(), None, 1.0)


def test_a_path_named_parameters_and_every_option(driver, tmp_path):
    (tmp_path / "saxpy.cubin").write_bytes(saxpy_cubin())
    signature = {"a": "fp32", "x": "*void", "y": "*kfp32", "n": "u32"}
    for path in (tmp_path / "saxpy.cubin", str(tmp_path / "saxpy.cubin")):
        saxpy = load(path, signature=signature, block=(16, 4), shared_memory=100_000, cluster=(2, 2), cooperative=True)
        saxpy[lambda meta: (meta["n"], 2)](2, Buffer(tl.int8), n=4, y=Y, stream=0x50)
        (launch,) = driver.take()
        assert (launch.grid, launch.block, launch.shared, launch.stream) == ((4, 2, 1), (16, 4, 1), 100_000, 0x50)
        assert launch.attributes == ((2, (1,)), (4, (2, 2, 1)), (5, (1,)))


def test_a_triton_binary_launches_as_triton_launches_it(driver):
    compiled = triton.jit(add)[(2,)](X, Y, OUT, 5)
    fastlaunch.load(compiled.asm["cubin"], "add", ["*fp32"] * 3 + ["i32"], 128)[(2,)](X, Y, OUT, 5)
    theirs, ours = driver.take()
    assert ours == theirs
    with pytest.raises(ValueError, match=r"compiled for block \(128, 1, 1\)"):
        fastlaunch.load(compiled.asm["cubin"], "add", ["*fp32"] * 3 + ["i32"], 256)

    compiled = triton.jit(copy_with_device_descriptor).warmup(X, OUT, 64, grid=(1,))
    handle = fastlaunch.load(compiled.kernel, compiled.name, ["*fp32", "*fp32", "i32"], 128, scratch=256)
    handle[(2,)](X, OUT, 64, workspace=fastlaunch.pointer(0x8000, "u8", shape=[handle.workspace_size((2,))]))
    assert driver.take()[0].integer(3) == 0x8000


def test_each_device_gets_a_module_and_close_unloads_them(driver):
    gc.collect()
    before = len(driver.modules)
    with load() as saxpy:
        for device in (0, 1, 1):
            driver.set_device(device)
            saxpy[(1,)](1, X, Y, 5)
        assert len(driver.modules) == before + 2
    assert [launch.device for launch in driver.take()] == [0, 1, 1] and len(driver.modules) == before


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"signature": SIGNATURE[:3]}, ValueError, "does not match.*3 parameters"),
        ({"signature": SIGNATURE[:1]}, ValueError, "does not match"),
        ({"signature": ["fp64", *SIGNATURE[1:]]}, ValueError, r"does not match.*\[8, 8, 8, 4\]"),
        ({"signature": ["float*", *SIGNATURE[1:]]}, ValueError, "'float\\*' cannot be passed"),
        ({"signature": ["fp32", "*real", "*fp32", "i32"]}, ValueError, "unknown element type"),
        ({"signature": "fp32"}, TypeError, "list of types"),
        ({"name": "daxpy"}, RuntimeError, "NOT_FOUND.*'daxpy'"),
        ({"block": 2048}, ValueError, "at most 1024 threads"),
        ({"block": (0,)}, ValueError, "block must be"),
        ({"shared_memory": 1 << 20}, ValueError, "shared_memory must be"),
        ({"scratch": 128}, ValueError, "scratch is for a Triton binary"),
        ({"image": b"hello"}, ValueError, "not a cubin"),
        ({"image": 5}, TypeError, "bytes, text or a path"),
        ({"image": "missing.cubin"}, FileNotFoundError, "missing.cubin"),
    ],
)
def test_a_bad_load_leaves_nothing_loaded(driver, arguments, kind, words):
    gc.collect()
    before = len(driver.modules)
    with pytest.raises(kind, match=words):
        load(**arguments)
    gc.collect()
    assert len(driver.modules) == before


def test_a_truncated_binary_never_reaches_the_driver(driver):
    fatbin = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 4000) + bytes(100)
    for image in [fatbin, *(saxpy_cubin()[:size] for size in range(4, len(saxpy_cubin()), 37))]:
        with pytest.raises(ValueError, match="truncated"):
            load(image)
    assert driver.calls["cuModuleLoadData"] == 0


def test_a_binary_for_another_architecture(driver):
    with pytest.raises(RuntimeError, match=r"NO_BINARY_FOR_GPU.*saxpy"):
        load(saxpy_cubin("sm_80"))


@pytest.mark.parametrize(
    ("args", "kind", "words"),
    [
        ((1, Buffer(tl.float16), Y, 5), TypeError, "'arg1': expected an array of fp32, got one of fp16"),
        ((1, X, Y, 0.5), TypeError, "'arg3'"),
        ((1, X, Y, 2**31), OverflowError, "'arg3'"),
        ((1, X, 0.5, 5), TypeError, "'arg2'"),
        ((1, X, Y), TypeError, "'arg3'"),
    ],
)
def test_a_bad_argument(driver, args, kind, words):
    with pytest.raises(kind, match=f"saxpy: .*{words}"):
        load()[(1,)](*args)
    assert driver.take() == []
