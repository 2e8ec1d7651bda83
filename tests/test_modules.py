"""Binaries with several kernels, variables, C++ names and structs."""

import copy
import ctypes
import struct

import numpy as np
import pytest
from test_arrays import DLPack, Interface

import fastlaunch
from fastlaunch.prepared import image

from binaries import LIBRARY_PTX, fatbin_of, library_cubin, loaded_modules
from samples import X

FLOAT3 = np.dtype([("x", "f4"), ("y", "f4"), ("z", "f4")])


class Float3(ctypes.Structure):
    _fields_ = (("x", ctypes.c_float), ("y", ctypes.c_float), ("z", ctypes.c_float))


@pytest.fixture
def module(driver):
    with fastlaunch.load_module(library_cubin()) as loaded:
        yield loaded


@pytest.mark.parametrize("wrap", [bytes, fatbin_of])
def test_a_module_lists_its_kernels_and_variables(driver, wrap):
    module = fastlaunch.load_module(wrap(library_cubin()))
    templates, overloads = ["fill<float>", "fill<unsigned int>"], ["over(float*, float3)", "over(int const*)"]
    assert module.kernels == ["bump", *templates, "ns::deep<float, 4u>", *overloads, "scalars", "structs"]
    assert module.variables == ["counter", "ns::inner", "weights"]
    assert image.variables(LIBRARY_PTX.encode()) == image.variables(library_cubin())


def test_its_kernels_come_from_one_copy_which_lives_as_long_as_any_of_them(driver):
    before = loaded_modules(driver)
    module = fastlaunch.load_module(library_cubin())
    bump, fill = module.kernel("bump", [], 32), module.kernel("fill<float>", ["*fp32", "fp32"], 32)
    del module
    bump.close()
    assert loaded_modules(driver) == before + 1
    fill[(1,)](X, 1)
    fill.close()
    assert len(driver.take()) == 1 and len(driver.modules) == before


def test_closing_a_module_closes_its_kernels(driver):
    before = loaded_modules(driver)
    with fastlaunch.load_module(library_cubin()) as module:
        bump = module.kernel("bump", [], 32)
        bump[(1,)]()
    assert len(driver.modules) == before
    for use in (bump[(1,)], lambda: module.kernels, lambda: module.variable("counter", "i4")):
        with pytest.raises(RuntimeError, match="has been closed"):
            use()


def test_two_loads_of_a_binary_share_its_variables_and_two_modules_do_not(driver):
    before = loaded_modules(driver)
    kernels = [fastlaunch.load(library_cubin(), "bump", [], 32), fastlaunch.load(library_cubin(), "bump", [], 64)]
    assert loaded_modules(driver) == before + 1
    first, second = (fastlaunch.load_module(library_cubin()).variable("counter", "i4") for _ in range(2))
    first.write(9)
    assert (first.read(), second.read()) == (9, 7)
    del kernels, first, second
    assert loaded_modules(driver) == before


def test_variables(driver, module):
    weights = module.variable("weights", np.float32)
    weights.write([1, 2, 3, 4, 5.5])
    assert module.variable("weights", ctypes.c_float).read().tolist() == [1, 2, 3, 4, 5.5]
    assert module.variable("ns::inner", "i4", (1, 3)).read().tolist() == [[1, 2, 3]]
    point = module.variable("ns::inner", Float3)
    point.write((1, 2, 3))
    assert point.read()["z"] == 3
    module.kernel("fill<float>", ["*fp32", "fp32"], 32)[(1,)](weights, 0)
    assert driver.take()[0].integer(0) == weights.address

    driver.set_device(1)
    assert not module.variable("weights", "f4").read().any()
    with pytest.raises(RuntimeError, match="weights: it is on device 0"):
        weights.read()


@pytest.mark.parametrize(
    ("use", "kind", "words"),
    [
        (lambda module: module.variable("count", "i4"), RuntimeError, r"no variable 'count'.*\['counter'\]"),
        (lambda module: module.variable("weights", "f8"), ValueError, "20 bytes"),
        (lambda module: module.variable("weights", "f4", (2, 3)), ValueError, "20 bytes"),
        (lambda module: module.variable("counter", object), TypeError, "cannot hold"),
        (lambda module: module.variable("counter", "i4").write([1, 2]), ValueError, "1 elements, and 2 were given"),
        (lambda module: module.variable("counter", "i4").write(0.5), TypeError, "Cannot cast"),
        (lambda module: module.variable("counter", "i4").write(np.array([2**40])), OverflowError, "does not fit"),
    ],
)
def test_a_bad_use_of_a_variable_changes_nothing(module, use, kind, words):
    with pytest.raises(kind, match=words):
        use(module)
    assert module.variable("counter", "i4").read() == 7


@pytest.mark.parametrize(
    ("name", "signature", "symbol"),
    [
        ("fill<float>", ["*fp32", "fp32"], "_Z4fillIfEvPT_S0_"),
        ("void fill< float >(float *, float)", ["*fp32", "fp32"], "_Z4fillIfEvPT_S0_"),
        ("fill<unsigned>", ["*u32", "u32"], "_Z4fillIjEvPT_S0_"),
        ("_Z4fillIjEvPT_S0_", ["*u32", "u32"], "_Z4fillIjEvPT_S0_"),
        ("ns::deep<float,4>", ["*fp32"], "_ZN2ns4deepIfLj4EEEvPT_"),
        ("over(const int*)", ["*ki32"], "_Z4overPKi"),
    ],
)
def test_cpp_names(driver, name, signature, symbol):
    fastlaunch.load(library_cubin(), name, signature, 32)[(1,)](*[0] * len(signature))
    assert driver.take()[0].name == symbol and fastlaunch.stats(name).fast == 1


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("fill<double>", RuntimeError, r"no kernel 'fill<double>': the nearest are \['fill<float>', 'fill<unsigned"),
        ("deep", RuntimeError, r"nearest are \['ns::deep<float, 4u>'\]"),
        ("bumb", RuntimeError, r"nearest are \['bump'\]"),
        ("zzz", RuntimeError, r"it has \[.*'bump'"),
        ("over", ValueError, r"overloaded.*over\(float\*, float3\)"),
        (b"bump", TypeError, "expected the name"),
    ],
)
def test_a_name_that_is_not_found(module, name, kind, words):
    with pytest.raises(kind, match=words):
        module.kernel(name, [], 32)


@pytest.mark.parametrize("declared", [FLOAT3, Float3])
def test_a_struct_by_value(driver, module, declared):
    kernel, records = module.kernel("over(float*, float3)", ["*fp32", declared], 32), np.array([(1, 2, 3)], FLOAT3)
    for value in (records[0], records, records.view("f4,f4,f4")[0], Float3(1, 2, 3), (1, 2, 3)):
        kernel[(1,)](X, value)
        kernel.bind((1,), X, value)()
    assert {launch.params[1] for launch in driver.take()} == {struct.pack("3f", 1, 2, 3)}
    for value in (records.view("i4,i4,i4")[0], np.zeros(2, FLOAT3), 1.0, bytes(12), X, (1, 2, 3, 4), (1, 2)):
        with pytest.raises((TypeError, ValueError), match="argument 'arg1'"):
            kernel[(1,)](X, value)
    assert driver.take() == [] and fastlaunch.stats(kernel).fast == 10


def test_structs_of_every_size_are_checked_against_the_binary(driver, module):
    signature, large = [np.complex64, np.dtype(("f8", 125)), ctypes.c_float * 3, ctypes.c_int], np.arange(125.0)
    module.kernel("structs", signature, 32)[(1,)](1 + 2j, large, (4, 5, 6), 7)
    expected = struct.pack("2f", 1, 2), large.tobytes(), struct.pack("3f", 4, 5, 6), struct.pack("i", 7)
    assert driver.take()[0].params == expected
    with pytest.raises(ValueError, match=r"does not match.*\[8, 16\].*\[8, 12\]"):
        module.kernel("over(float*, float3)", ["*fp32", np.dtype("f4,f4,f4,f4")], 32)
    with pytest.raises(ValueError, match="cannot be passed"):
        module.kernel("over(float*, float3)", ["*fp32", np.dtype("O,f4")], 32)


def test_scalars_of_numpy_and_ctypes(driver, module):
    kernel = module.kernel("scalars", [np.bool_, "fp16", "i32", ctypes.c_double], 32)
    kernel[(1,)](True, 0.5, -3, 0.25)
    kernel[(1,)](np.True_, np.float16(0.5), np.int64(-3), np.float32(0.25))
    kernel[(1,)](ctypes.c_bool(True), ctypes.c_float(0.5), ctypes.c_int(-3), ctypes.c_double(0.25))
    assert {b"".join(launch.params) for launch in driver.take()} == {struct.pack("<?eid", True, 0.5, -3, 0.25)}
    for args, kind in [((256, 0, 0, 0), OverflowError), ((0, 0, ctypes.c_float(1), 0), TypeError)]:
        with pytest.raises(kind, match="scalars: argument"):
            kernel[(1,)](*args)
    fill = module.kernel("fill<float>", [ctypes.c_void_p, "fp32"], 32)
    for address in (ctypes.c_void_p(0x1000), np.uint64(0x1000)):
        fill[(1,)](address, 0)
    assert [launch.integer(0) for launch in driver.take()] == [0x1000] * 2


def test_a_bf16_scalar_is_rounded_to_nearest_even(driver, module, torch):
    kernel = module.kernel("scalars", ["u1", "bf16", "i32", "fp64"], 32)
    ties = [1 + 2**-8, 1 + 3 * 2**-8]
    values = torch.cat([torch.tensor([0.1, -0.1, 3.4e38, float("inf"), 1e-40, *ties]), torch.linspace(-9, 9, 200)])
    for value in [*values.tolist(), ties[0] + 2**-40, -ties[1] + 2**-40, float("nan")]:
        kernel[(1,)](0, value, 0, 0)
    expected = [*values.bfloat16().view(torch.uint16).tolist(), 0x3F81, 0xBF81, 0x7FFF]
    assert [launch.integer(1) for launch in driver.take()] == expected


class Nested(ctypes.Structure):
    _fields_ = (("a", ctypes.c_int), ("b", ctypes.c_int * 2))


class Bits(ctypes.Structure):
    _fields_ = (("a", ctypes.c_int, 4), ("b", ctypes.c_uint * 2))


NESTED = np.dtype([("a", "i4"), ("b", "i4", 2)])


@pytest.mark.parametrize("declared", [Nested, Bits, NESTED])
def test_a_tuple_that_does_not_fit_its_struct_is_refused(driver, module, declared):
    kernel = module.kernel("over(float*, float3)", ["*fp32", declared], 32)
    bad = [(2**32 + 1, (2, 3)), (1, (2, np.int64(2**32))), (1, (2,)), (1, 2), (1.5, (2, 3)), (1, (2, 3.5))]
    for fields in bad + [(8, (2, 3)), (1, (-1, 3))] * (declared is Bits):
        with pytest.raises((TypeError, ValueError, OverflowError), match="argument 'arg1'"):
            kernel[(1,)](X, fields)
        kernel[(1,)](X, (1, (2, 3)))
    assert {launch.params[1] for launch in driver.take()} == {struct.pack("3i", 1, 2, 3)}


@pytest.mark.parametrize("array", [lambda: X, lambda: Interface(stream=0x90), lambda: DLPack(np.zeros(8, np.float32))])
@pytest.mark.parametrize("kind", ["ctypes", "record", "array"])
def test_bind_packs_a_struct_once_whatever_the_array(driver, module, array, kind):
    kernel, records = module.kernel("over(float*, float3)", ["*fp32", FLOAT3], 32), np.zeros(1, FLOAT3)
    value, block, bound = {"ctypes": Float3.from_buffer(records), "record": records[0], "array": records}[kind], [0], []
    for records["x"] in (1, 2):
        block[0] += 32
        bound.append(kernel.bind((1,), array(), value, block=block))
    for fire in bound * 2:
        fire()
    found = [(struct.unpack("3f", launch.params[1])[0], launch.block[0]) for launch in driver.take()]
    assert found == [(1, 32), (2, 64)] * 2


def test_copies_share_a_module_its_kernels_and_its_variables(driver):
    before, module = loaded_modules(driver), fastlaunch.load_module(library_cubin())
    for held in (module, module.kernel("bump", [], 32), module.variable("counter", "i4")):
        assert copy.copy(held) is copy.deepcopy(held) is held
    copied = copy.deepcopy(held)
    del module, held
    assert loaded_modules(driver) == before + 1 and copied.read() == 7


@pytest.mark.parametrize("use", ["module.kernels", "module.kernel('fill<float>', ['*fp32', 'fp32'], 1)"])
def test_a_module_on_an_old_driver_says_which_driver_it_needs(python, use):
    source = f"""
        import fastlaunch.testing

        fastlaunch.testing.start(version=12020)
        from binaries import library_cubin

        module = fastlaunch.load_module(library_cubin())
        {use}
    """
    last = python(source, check=False).stderr.splitlines()[-1]
    assert last.startswith("RuntimeError") and "CUDA 12.4" in last
