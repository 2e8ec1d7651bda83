"""Handles for binaries."""

import struct

import pytest
import triton
import triton.language as tl
from cuda.bindings.driver import CUdeviceptr

import fastlaunch
from fastlaunch.prepared.image import ends_with_global_pointers
from fastlaunch.testing import Buffer

from binaries import SIGNATURE, assemble, loaded_modules, saxpy_cubin
from samples import FLOAT32, OUT, X, Y, add, copy_tile, copy_with_device_descriptor, descriptor, made_from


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
    fastlaunch.load(compiled.asm["cubin"], "add", ["*fp32"] * 3 + ["i32:1"], 128)[(2,)](X, Y, OUT, 5)
    theirs, ours = driver.take()
    assert ours == theirs
    with pytest.raises(ValueError, match=r"compiled for block \(128, 1, 1\)"):
        fastlaunch.load(compiled.asm["cubin"], "add", ["*fp32"] * 3 + ["i32"], 256)

    compiled = triton.jit(copy_with_device_descriptor).warmup(X, OUT, 64, grid=(1,))
    options = {"block": 128, "scratch": 256, "shared_memory": compiled.metadata.shared}
    handle = fastlaunch.load(compiled.kernel, compiled.name, ["*fp32", "*fp32", "i32"], **options)
    handle[(2,)](X, OUT, 64, workspace=fastlaunch.pointer(0x8000, "u8", shape=[handle.workspace_size((2,))]))
    assert driver.take()[0].integer(3) == 0x8000


def test_each_device_gets_a_module_and_close_unloads_them(driver):
    before = loaded_modules(driver)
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
        ({"signature": ["fp32:16", *SIGNATURE[1:]]}, ValueError, "only a pointer or an integer"),
        ({"signature": [*SIGNATURE[:3], "i32:3"]}, ValueError, "power of two"),
        ({"signature": [float, *SIGNATURE[1:]]}, TypeError, "'arg0': expected a type"),
        ({"shared_memory": -1}, ValueError, "shared_memory must be"),
        ({"scratch": 128}, ValueError, "scratch is for a Triton binary"),
        ({"image": b"hello"}, ValueError, "not a cubin"),
        ({"image": 5}, TypeError, "bytes, text or a path"),
        ({"image": "missing.cubin"}, FileNotFoundError, "missing.cubin"),
    ],
)
def test_a_bad_load_leaves_nothing_loaded(driver, arguments, kind, words):
    before = loaded_modules(driver)
    with pytest.raises(kind, match=words):
        load(**arguments)
    assert loaded_modules(driver) == before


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
        ((1, X, 0x1002, 5), ValueError, "'arg2': the address 0x1002 is not divisible by 4"),
        ((1, X, Y), TypeError, "'arg3'"),
    ],
)
def test_a_bad_argument(driver, args, kind, words):
    with pytest.raises(kind, match=f"saxpy: .*{words}"):
        load()[(1,)](*args)
    assert driver.take() == []


MISALIGNED = Buffer(tl.float32, X.address + 4)


@pytest.mark.parametrize("spells_out_scratch", [False, True])
def test_a_bare_triton_binary_takes_only_multiples_of_16_unless_told_otherwise(driver, spells_out_scratch):
    cubin, nulls = triton.jit(add).warmup(X, Y, OUT, 4096, grid=(1,)).kernel, [None] * 2 * spells_out_scratch
    handle = fastlaunch.load(cubin, "add", ["*fp32"] * 3 + ["i32"] + ["*void"] * len(nulls))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"add: argument 'arg3': 1001 is not divisible by 16.*'i32:1'"):
            handle[(8,)](X, Y, OUT, 1001, *nulls)
        with pytest.raises(ValueError, match=r"add: argument 'arg0': the address .* is not divisible by 16"):
            handle.bind((8,), MISALIGNED, Y, OUT, 1024, *nulls)
        handle[(8,)](X, Y, OUT, 1024, *nulls)
    assert len(driver.take()) == fastlaunch.stats(handle).fast == 2

    cubin = triton.jit(add)[(8,)](MISALIGNED, Y, OUT, 1001).kernel
    fastlaunch.load(cubin, "add", ["*fp32:1", "*fp32", "*fp32", "i32:1"])[(8,)](MISALIGNED, Y, OUT, 1001)
    assert len(driver.launches) == 2 and len(set(driver.launches)) == 1


def test_a_bare_triton_binary_is_refused_without_the_memory_that_it_uses(driver):
    compiled = triton.jit(copy_with_device_descriptor).warmup(X, OUT, 64, grid=(1,))
    arguments = compiled.kernel, compiled.name, ["*fp32", "*fp32", "i32"]
    with pytest.raises(ValueError, match="needs scratch"):
        fastlaunch.load(*arguments, shared_memory=compiled.metadata.shared)
    with pytest.raises(ValueError, match=r"needs its metadata\.shared"):
        fastlaunch.load(*arguments, scratch=256)


@pytest.mark.parametrize(
    ("make", "args", "options"),
    [
        (lambda: triton.jit(add), (X, Y, OUT, 4096), {"BLOCK": 256, "num_warps": 8, "launch_pdl": True}),
        (lambda: triton.jit(add), (MISALIGNED, Y, OUT, 1), {"num_ctas": 2}),
        (lambda: triton.jit(copy_tile), (descriptor(), descriptor(0x2000)), {}),
        (lambda: triton.jit(copy_with_device_descriptor), (X, OUT, 64), {}),
        (lambda: made_from("a, b, c: tl.bfloat16, d, e=5"), ((X, 1, (2**40, None)), None, 0.1, True), {}),
    ],
)
def test_a_compiled_kernel_launches_as_triton_launches_it(driver, make, args, options):
    triton.set_allocator(lambda size, *_: Buffer(tl.int8, 128 * size))
    try:
        handle = fastlaunch.load(make()[(3, 2)](*args, **options))
        handle[(3, 2)](*args)
        handle[lambda meta: (3, 2 * (meta.get("BLOCK", 128) == options.get("BLOCK", 128)))](*args)
        handle.bind((3, 2), *args)()
    finally:
        triton.set_allocator(triton.runtime._allocation._NULL_ALLOCATOR)
    assert len(driver.launches) == 4 and len(set(driver.launches)) == 1 and fastlaunch.stats(handle).fast == 3


@pytest.mark.parametrize(
    ("example", "bad", "kind", "words"),
    [
        (4096, 1001, ValueError, "1001 is not divisible by 16"),
        (5, 2**31, OverflowError, "does not fit"),
        (1, 2, ValueError, "compiled for 1, not for 2"),
        (None, X, ValueError, "compiled for None"),
        (X, None, TypeError, "not for None"),
        (X, MISALIGNED, ValueError, "not divisible by 16"),
        (X, Buffer(tl.float16), TypeError, "array of fp32, got one of fp16"),
        ((5, (X, 16)), (5, (X, 17)), ValueError, r"\[1\]\[1\]': 17 is not"),
        (descriptor(), descriptor(block=(32, 16)), TypeError, r"compiled for tensordesc<fp16\[16, ?16\]>"),
        (descriptor(), descriptor(dtype=FLOAT32), TypeError, "not for tensordesc<fp32"),
    ],
)
def test_a_compiled_kernel_refuses_what_it_was_not_specialized_on(driver, example, bad, kind, words):
    handle = fastlaunch.load(made_from("value").warmup(example, grid=(1,)))
    for _ in range(2):
        with pytest.raises(kind, match=f"kernel: argument 'value.*{words}"):
            handle[(1,)](bad)
        handle[(1,)](value=example)
    assert len(driver.take()) == 2


def test_a_compiled_kernel_comes_with_its_options(driver):
    compiled = triton.jit(copy_tile).warmup(descriptor(), descriptor(), grid=(1,))
    with pytest.raises(TypeError, match="its own name, signature and options"):
        fastlaunch.load(compiled, block=256)
    for options, words in [({"block": 256}, "compiled for block"), ({"shared_memory": 8}, "shared_memory must be")]:
        with pytest.raises(ValueError, match=words):
            fastlaunch.load(compiled)[(1,)](descriptor(), descriptor(), **options)


def test_block_and_shared_memory_at_each_launch(driver):
    saxpy = load(shared_memory=64)
    shapes = [{"block": 32}, {"block": [8, 4], "shared_memory": 100_000}, {"shared_memory": 0}, {}]
    for shape in shapes * 2:
        saxpy[(1,)](1, X, Y, 5, **shape)
        saxpy.bind((1,), 1, X, Y, 5, **shape)()
    expected = [((32, 1, 1), 64), ((8, 4, 1), 100_000), ((256, 1, 1), 0), ((256, 1, 1), 64)]
    assert [(launch.block, launch.shared) for launch in driver.launches[::2]] == expected * 2
    assert driver.launches[::2] == driver.launches[1::2] and fastlaunch.stats(saxpy).fast == len(driver.take()) == 16
    driver.calls.clear()
    saxpy[(1,)](1, X, Y, 5, block=32)
    assert "cuFuncGetAttribute" not in driver.calls and len(driver.take()) == 1
    for shape in [{"block": 2048}, {"block": (1, 1, 65)}, {"block": 0.5}, {"block": {}}, {"shared_memory": 1 << 20}]:
        with pytest.raises(ValueError, match=f"saxpy: (a )?{next(iter(shape))}"):
            saxpy[(1,)](1, X, Y, 5, **shape)
    with pytest.raises(TypeError, match="give block= to the launch"):
        load(block=None)[(1,)](1, X, Y, 5)
    assert driver.take() == []


def test_a_parameter_may_be_named_block(driver):
    load(signature=dict(zip(("a", "x", "y", "block"), SIGNATURE, strict=True)))[(1,)](1, X, Y, block=5)
    assert (driver.launches[0].block, driver.launches[0].integer(3)) == ((256, 1, 1), 5)


@pytest.mark.parametrize("pointer", [".u64", ".u64 .ptr .align 1"])
def test_a_cuda_kernel_with_a_fixed_block_is_not_taken_for_tritons(driver, pointer):
    ptx = f"""
        .version 8.0
        .target sm_80
        .address_size 64
        .visible .entry scale(.param .u32 n, .param {pointer} x, .param {pointer} y) .reqntid 128, 1, 1 {{ ret; }}
    """
    with pytest.raises(ValueError, match="does not match"):
        fastlaunch.load(assemble(ptx), "scale", ["i32"])
    kernel = fastlaunch.load(assemble(ptx), "scale", ["i32", "*fp32", "*fp32"])
    for n in (5, 7):
        kernel[(1,)](n, MISALIGNED, Y)
    assert [launch.integer(0) for launch in driver.take()] == [5, 7]
    tritons = triton.jit(add).warmup(X, Y, OUT, 5, grid=(1,)).asm["ptx"]
    assert ends_with_global_pointers(tritons.encode(), "add", 2)
    assert not ends_with_global_pointers(ptx.encode(), "scale", 2)
