"""Other libraries' arrays and streams."""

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

from kernels import OUT, X, add, anything, descriptor
from oracle import same_launches


class Interface:
    def __init__(self, address=0x1000, stream=None, typestr="<f4", shape=(8,), strides=None):
        fields = {"data": (address, False), "shape": shape, "strides": strides, "typestr": typestr, "stream": stream}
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
    cuda.get_current_stream = lambda: CUPY_STREAM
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
