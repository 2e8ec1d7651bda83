"""Other libraries' arrays and streams."""

import functools
import sys
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import triton
import triton.language as tl
from cuda.bindings.driver import CUstream
from triton.tools.tensor_descriptor import TensorDescriptor

import fastlaunch
from fastlaunch.testing import Buffer

from binaries import SIGNATURE, saxpy_cubin
from oracle import same_launches
from samples import OUT, X, add, anything, copy_tile, descriptor, made_from, tuned


class Interface:
    def __init__(self, address=0x1000, stream=None, typestr="<f4", shape=(8,), strides=None, read_only=False):
        fields = {
            "data": (address, read_only),
            "shape": shape,
            "strides": strides,
            "typestr": typestr,
            "stream": stream,
        }
        self.__cuda_array_interface__ = {"version": 3, **fields}


class DLPack:
    """Claims to be on the GPU, and exports NumPy's capsule."""

    def __init__(self, array, legacy=False):
        self.array, self.legacy, self.streams = array, legacy, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream, **version):
        if self.legacy and version:
            raise TypeError("unexpected keyword")
        self.streams.append(stream)
        return self.array.__dlpack__(**version)


@pytest.fixture
def cupy(monkeypatch):
    """As much of CuPy as is used."""
    module, cuda = ModuleType("cupy"), ModuleType("cupy.cuda")
    cuda.get_current_stream = lambda device_id=-1: CUPY_STREAM
    module.cuda, module.__version__ = cuda, "14.2.0"
    module.ndarray = type("ndarray", (Interface,), {"dtype": np.dtype("float32"), "data": SimpleNamespace(ptr=0x3000)})
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.setitem(sys.modules, "cupy.cuda", cuda)
    CUPY_STREAM.ptr = 0x70
    return module


CUPY_STREAM = SimpleNamespace(ptr=0)


@pytest.fixture
def handle(driver):
    return fastlaunch.prepare(triton.jit(add), X, X, X, 8)


def test_every_protocol_gives_the_address_and_the_element_type(driver, cupy):
    host = np.zeros(16, np.int16)
    arrays = {
        Interface(0x1004, typestr="<f2"): (0x1004, "*fp16"),
        Interface(0, typestr="|b1", shape=(0,)): (0, "*u1"),
        DLPack(host[3:]): (host.ctypes.data + 6, "*i16"),
        DLPack(host.view(np.float64), legacy=True): (host.ctypes.data, "*fp64"),
        cupy.ndarray(): (0x3000, "*fp32"),
    }
    handle = fastlaunch.prepare(triton.jit(anything), X)
    for array, expected in [*arrays.items(), (host, (host.ctypes.data, "*i16"))]:
        handle[(1,)](array)
        assert (driver.take()[0].integer(0), handle.signature["value"]) == expected
        handle[(1,)]((5, (array,)))
        assert driver.take()[0].integer(1) == expected[0]


def test_a_handle_that_is_warm_on_tensors_notices_a_foreign_array(driver, torch, cupy):
    x, seen, kernel = torch.empty(8), [], triton.jit(add)
    handles = [fastlaunch.prepare(kernel, x, x, x, 8) for _ in range(2)]
    for handle in handles:
        for _ in range(2):
            handle[(1,)](x, x, x, 8)
    handles[0][(1,)](*[fastlaunch.pointer(cupy.ndarray())] * 3, 8)
    kernel.add_pre_run_hook(lambda *args, **kwargs: seen.append(args[0].data_ptr()))
    handles[1][(1,)](*[cupy.ndarray()] * 3, 8)
    assert [launch.stream for launch in driver.take()] == [0] * 4 + [0x70] * 2 and seen == [0x3000]


def test_a_bare_address_leaves_the_choice_of_stream_to_the_other_arguments(driver, handle, cupy):
    bare, owned = fastlaunch.pointer(0x1000, "fp32"), fastlaunch.pointer(cupy.ndarray())
    with driver.on_stream(0x50):
        for first in (bare, bare, owned, bare):
            handle[(1,)](first, bare, bare, 8)
    assert [launch.stream for launch in driver.take()] == [0x50, 0x50, 0x70, 0x50]


@pytest.mark.parametrize("version", ["12.3.0", "14.2.0"])
def test_a_loaded_kernel_takes_cupy_arrays_on_cupys_stream_and_checks_them(python, version):
    source = f"""
        import sys, types
        import numpy as np, pytest
        import fastlaunch, fastlaunch.testing

        driver = fastlaunch.testing.start()
        from binaries import SIGNATURE, saxpy_cubin

        stream, cupy = types.SimpleNamespace(ptr=0x70), types.ModuleType("cupy")
        cupy.__version__, cupy.ndarray, sys.modules["cupy"] = "{version}", type("ndarray", (), {{}}), cupy
        getter = (lambda: stream) if "{version}" < "13" else (lambda device_id=-1: stream)
        cupy.cuda = types.SimpleNamespace(get_current_stream=getter)

        def array(address, dtype="float32"):
            made = cupy.ndarray()
            made.dtype, made.data = np.dtype(dtype), types.SimpleNamespace(ptr=address)
            return made

        kernel = fastlaunch.load(saxpy_cubin(), "saxpy", SIGNATURE, 32)
        for stream.ptr in (0x70, 0x80):
            kernel[(1,)](2.0, array(0x1000), array(stream.ptr << 8), np.int32(5))
            (launch,) = driver.take()
            assert [launch.stream, *map(launch.integer, (1, 2, 3))] == [stream.ptr, 0x1000, stream.ptr << 8, 5]
        with pytest.raises(TypeError, match="expected an array of fp32"):
            kernel[(1,)](2.0, array(0x1000, "int32"), array(0x2000), 5)
        with pytest.raises(ValueError, match="not divisible by 4"):
            kernel[(1,)](2.0, array(0x1002), array(0x2000), 5)
        assert driver.take() == [] and fastlaunch.stats(kernel).fast == 2
    """
    python(source)


def test_a_cupy_subclass_may_override_a_getter_that_is_written_in_c(driver, cupy):
    cupy.ndarray = type("ndarray", (np.ndarray,), {"data": SimpleNamespace(ptr=0x3000)})
    array = cupy.ndarray(8, np.int16)
    handle = fastlaunch.prepare(triton.jit(anything), array)
    for expected in ("*i16", "*fp16"):
        handle[(1,)](array)
        assert (driver.take()[0].integer(0), handle.signature["value"]) == (0x3000, expected)
        cupy.ndarray.dtype = property(lambda _: np.dtype("float16"))


def test_a_pageable_or_untyped_array_is_refused(driver, handle):
    host = np.zeros(8, np.float32)
    driver.mark_pageable(host.ctypes.data)
    with pytest.raises(ValueError, match=r"add: argument 'y'.*pinned"):
        handle[(1,)](X, host, X, 8)
    for array in (np.zeros(8, np.complex64), Interface(typestr=">f4"), DLPack(np.zeros(8, np.complex64))):
        with pytest.raises(TypeError, match="add: argument 'out': Triton has no element type"):
            handle[(1,)](X, X, array, 8)
    assert driver.take() == []


@pytest.mark.parametrize(
    "stream",
    [
        0x50,
        CUstream(0x50),
        SimpleNamespace(cuda_stream=0x50),
        SimpleNamespace(ptr=0x50),
        SimpleNamespace(__cuda_stream__=lambda: (0, 0x50)),
    ],
    ids=["int", "CUstream", "torch", "cupy", "protocol"],
)
def test_any_stream(driver, handle, stream):
    handle[(1,)](X, X, X, 8, stream=stream)
    assert driver.take()[0].stream == 0x50 and driver.waits == []


def test_the_launch_goes_on_the_arrays_own_stream(driver, handle, cupy):
    array = cupy.ndarray()
    bound = handle.bind((1,), array, array, array, 8)
    for stream in (0x70, 0x80):
        CUPY_STREAM.ptr = stream
        handle[(1,)](array, array, fastlaunch.pointer(0x1000, "fp32"), 8)
        bound()
    handle[(1,)](*[Interface(stream=0x90)] * 3, 8)
    assert [launch.stream for launch in driver.take()] == [0x70, 0x70, 0x80, 0x80, 0x90] and driver.waits == []


@pytest.mark.parametrize("bound", [False, True])
def test_mixed_libraries_are_ordered_both_ways(driver, handle, cupy, bound):
    args = cupy.ndarray(), X, Interface(stream=0x90), 8
    driver.on_launch = lambda launch: driver.waits.append(launch.stream)
    with driver.on_stream(0x50):
        handle.bind((1,), *args)() if bound else handle[(1,)](*args)
    assert driver.waits == [(0x50, 0x70), (0x50, 0x90), 0x50, (0x70, 0x50), (0x90, 0x50)]


def test_a_named_stream_waits_only_where_a_protocol_demands_it(driver, handle, cupy):
    handle[(1,)](cupy.ndarray(), Interface(), Interface(stream=0x90), 8, stream=0x50)
    assert driver.waits == [(0x50, 0x90), (0x90, 0x50)]


def test_a_dlpack_producer_is_told_the_stream_and_waited_for(driver, handle):
    array = DLPack(np.zeros(8, np.float32))
    handle[(1,)](array, array, array, 8)
    assert set(array.streams) == {1} and driver.take()[0].stream == 0 and driver.calls["cuStreamSynchronize"] == 1


def test_triton_and_the_drop_in_take_pointers(driver):
    pointers = [fastlaunch.pointer(Interface(typestr="<i8")), fastlaunch.pointer(0x1002, np.float16)]
    pointers += [fastlaunch.pointer(0x1000, dtype) for dtype in ("bf16", tl.int1, np.dtype("uint8"), "fp8e4nv")]
    same_launches(driver, lambda: triton.jit(anything), *[(pointer,) for pointer in pointers])
    assert pointers[0].dtype == tl.int64 and repr(pointers[1]) == "pointer(0x1002, 'fp16')"


def test_the_drop_in_orders_a_pointer_with_its_owners_stream(fast, cupy):
    kernel, pointer = triton.jit(add), fastlaunch.pointer(cupy.ndarray())
    for _ in range(2):
        kernel[(1,)](pointer, pointer, OUT, 8)
    assert fast.waits == [(0, 0x70), (0x70, 0)] * 2 and fastlaunch.stats(kernel).fast == 1


def test_a_pointer_keeps_its_array_and_follows_a_tensor(torch):
    tensor, other = torch.empty(2, 4), torch.empty(2, 4)
    pointer, kept = fastlaunch.pointer(tensor), weakref.ref(tensor)
    del tensor
    kept().set_(other)
    assert (pointer.data_ptr(), pointer.shape, pointer.stride(0)) == (other.data_ptr(), (2, 4), 4)


def test_descriptors_can_be_made_from_any_array(driver):
    arrays = [Interface(typestr="<f2", shape=(64, 64)), Interface(typestr="<f2", shape=(64, 64), strides=(128, 2))]
    pointers = [*map(fastlaunch.pointer, arrays), fastlaunch.pointer(0x1000, "fp16", shape=(64, 64))]
    handle = fastlaunch.prepare(triton.jit(anything), descriptor())
    for pointer in pointers:
        handle[(1,)](TensorDescriptor.from_tensor(pointer, [16, 16], padding="nan"))
    triton.jit(anything)[(1,)](descriptor(padding="nan"))
    assert len(driver.launches) == 4 and len(set(driver.launches)) == 1


@pytest.mark.parametrize(
    ("args", "kind", "words"),
    [
        ((0x1000,), TypeError, "element type"),
        ((0x1000, "real"), TypeError, "no element type for real"),
        ((-1, "fp32"), OverflowError, "negative"),
        (([1.0],), TypeError, "got list"),
        ((Interface(), "fp16"), TypeError, "own dtype"),
    ],
)
def test_a_bad_pointer(args, kind, words):
    with pytest.raises(kind, match=words):
        fastlaunch.pointer(*args)


class Copying(DLPack):
    def __dlpack__(self, stream, **version):
        if self.legacy and version:
            raise TypeError("unexpected keyword")
        return self.array.copy().__dlpack__()


class CopyingAndSayingSo(DLPack):
    def __dlpack__(self, stream, **version):
        return self.array.__dlpack__(max_version=(1, 0), copy=True)


@pytest.mark.parametrize(("producer", "legacy"), [(Copying, False), (Copying, True), (CopyingAndSayingSo, False)])
def test_a_dlpack_export_that_is_a_copy_is_refused(driver, handle, producer, legacy):
    for _ in range(2):
        with pytest.raises(ValueError, match=r"add: argument 'out': .* is a copy"):
            handle[(1,)](X, X, producer(np.zeros(8, np.float32), legacy), 8)
    assert driver.take() == []


def frozen(shape=(8,), dtype=np.float32):
    array = np.zeros(shape, dtype)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "make",
    [frozen, lambda: fastlaunch.pointer(frozen()), lambda: Interface(read_only=True), lambda: DLPack(frozen())],
    ids=["numpy", "pointer", "interface", "dlpack"],
)
def test_a_read_only_array_is_an_input_and_no_output(driver, torch, make):
    x, array = torch.empty(8), make()
    handles = [
        fastlaunch.prepare(triton.jit(add), x, x, x, 8),
        fastlaunch.load(triton.jit(add).warmup(Buffer(tl.float32, 4), X, Buffer(tl.float32, 4), 8, grid=(1,))),
    ]
    for handle in handles * 2:
        handle[(1,)](x, x, x, 8)
        for launch in (handle[(1,)], functools.partial(handle.bind, (1,))):
            with pytest.raises(ValueError, match="add: argument 'out': the array is read-only"):
                launch(x, x, array, 8)
        handle[(1,)](array, x, x, 8)
    assert len(driver.take()) == 8

    with pytest.raises(ValueError, match=r"saxpy: argument 'arg1': the array is read-only.*\*kfp32"):
        fastlaunch.load(saxpy_cubin(), "saxpy", SIGNATURE, 32)[(1,)](1, array, x, 8)
    fastlaunch.load(saxpy_cubin(), "saxpy", ["fp32", "*kvoid", "*fp32", "i32"], 32)[(1,)](1, array, x, 8)
    assert len(driver.take()) == 1


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("tl.atomic_add(b, tl.load(a))", "b"),
        ("for i in range(n): tl.store(b, tl.load(a)); a += n; b += n", "b"),
        ("for i in range(n): a, b = b + i, a + 1\n    tl.store(a, 1)", "ab"),
        ("while n > 0: tl.store(a, tl.load(b)); a += n; b += n; n -= 3", "a"),
        ("while n > 0: a += n; b += n; n -= 3\n    tl.store(b, tl.load(a))", "b"),
        ("if n > 5: tl.debug_barrier(); a = b\n    tl.store(a, 1)", "ab"),
        ("if n > 5: tl.debug_barrier(); a += 1; b += 2\n    tl.store(a, tl.load(b))", "a"),
        ("tl.store((b.to(tl.int64) + n).to(a.dtype), tl.load(a))", "b"),
    ],
)
def test_which_pointers_a_triton_kernel_may_write_through(driver, body, written):
    handle, refused = fastlaunch.prepare(made_from("a, b, n", body), X, X, 7), ""
    for name in "ab":
        try:
            handle[(1,)](**{"a": X, "b": X, "n": 7, name: Interface(read_only=True)})
        except ValueError as error:
            refused += name * (f"'{name}': the array is read-only" in str(error))
    assert refused == written


def test_a_read_only_array_is_safe_in_a_descriptor_and_from_tuning(driver):
    array = fastlaunch.pointer(Interface(typestr="<f2", shape=(64, 64), read_only=True))
    tile = TensorDescriptor.from_tensor(array, [16, 16])
    handle = fastlaunch.prepare(triton.jit(copy_tile), tile, descriptor())
    with pytest.raises(ValueError, match="'out': the array is read-only"):
        handle[(1,)](descriptor(), tile)
    for options in ({}, {"reset_to_zero": ["out"]}):
        with pytest.raises(ValueError, match="read-only"):
            fastlaunch.prepare(tuned(**options), X, X, Interface(read_only=True), 8, grid=(1,))
        with pytest.raises(ValueError, match="read-only"):
            fastlaunch.prepare(tuned(**options), X, X, X, 8)[(1,)](X, X, Interface(read_only=True), 8)
    assert driver.take() == [] and driver.calls["cuMemsetD8Async"] == 0
    handle[(1,)](tile, descriptor())
    assert len(driver.take()) == 1


def test_a_stride_must_be_a_multiple_of_the_element(driver, handle):
    records = np.zeros(8, [("value", "<f4"), ("tag", "<i2")])
    for array in (records["value"], Interface(strides=(6,))):
        with pytest.raises(ValueError, match="add: argument 'y': a stride of 6 bytes"):
            handle[(1,)](X, array, X, 8)
    handle[(1,)](X, Interface(shape=(1, 8), strides=(6, 4)), X, 8)
    assert len(driver.take()) == 1


def test_a_pointer_refuses_a_tensor_whose_dtype_has_changed(driver, handle, torch):
    tensor = torch.empty(8)
    pointer = fastlaunch.pointer(tensor)
    handle[(1,)](X, X, pointer, 8)
    tensor.data = tensor.data.half()
    with pytest.raises(TypeError, match=r"'out': the pointer is to fp32, and its array has become torch\.float16"):
        handle[(1,)](X, X, pointer, 8)
    assert len(driver.take()) == 1


def test_a_void_pointer_takes_any_element_type(driver, cupy, torch):
    waves, records, tensor = np.zeros(8, np.complex64), np.zeros(8, "f4,i2"), torch.zeros(8, dtype=torch.complex64)
    cupy.ndarray.dtype = waves.dtype
    arrays = [waves, DLPack(waves), records, Interface(typestr="|V12"), cupy.ndarray(), tensor]
    saxpy = fastlaunch.load(saxpy_cubin(), "saxpy", ["fp32", "*void", "*fp32", "i32"], 32)
    for array in arrays:
        saxpy[(1,)](1, array, 0, 8)
        saxpy.bind((1,), 1, array, 0, 8)()
        with pytest.raises(TypeError, match="saxpy: argument 'arg2'"):
            saxpy[(1,)](1, 0, array, 8)
    addresses = [waves.ctypes.data] * 2 + [records.ctypes.data, 0x1000, 0x3000, tensor.data_ptr()]
    assert [launch.integer(1) for launch in driver.launches[::2]] == addresses
    assert driver.launches[::2] == driver.launches[1::2] and driver.launches[8].stream == 0x70


def test_a_stream_of_torchs_device_neutral_class(driver, handle, torch, monkeypatch):
    with pytest.raises(TypeError, match="'stream': expected a CUDA stream, got one of cpu"):
        handle[(1,)](X, X, X, 8, stream=torch.Stream(device="cpu"))
    monkeypatch.setattr(torch.cuda, "Stream", lambda stream_id, **_: SimpleNamespace(cuda_stream=16 * stream_id))
    handle[(1,)](X, X, X, 8, stream=torch.Stream(stream_id=5, device_index=0, device_type=1))
    assert driver.take()[0].stream == 0x50
