"""How each kind of argument is specialized and packed."""

import collections
import dataclasses
import enum
import math
import struct
from types import SimpleNamespace

import numpy as np
import pytest
import triton
import triton.language as tl

import fastlaunch
from fastlaunch.testing import Buffer
from fastlaunch.triton_backend import versions

from oracle import error_of, same_error, same_launches, total
from samples import OUT, X, add, anything, descriptor, made_from, store_constant

Pair = collections.namedtuple("Pair", "a b")
Swapped = collections.namedtuple("Pair", "b a")
INTS = [0, 1, -1, 16, 17, -16, 2**30, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63 - 1, -(2**63), 2**63, 2**64 - 1]


class Mode(enum.IntEnum):
    ONE, SIXTEEN = 1, 16


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


@triton.jit
def double(x):
    return 2 * x


@triton.jit
def square(x):
    return x * x


@triton.constexpr_function
def sign(x):
    return math.copysign(1, x)


def each(values):
    return [(value,) for value in values]


@pytest.mark.parametrize("options", [{}, {"do_not_specialize": [0]}, {"do_not_specialize_on_alignment": ["value"]}])
def test_one_position_takes_every_kind_in_turn(driver, options):
    arrays = [X, Buffer(tl.float32, 0x1004), Buffer(tl.int8), Buffer(tl.float32, 0), Buffer(np.dtype("float16"))]
    others = [None, True, False, 0.5, np.float64(2), Mode.ONE, Mode.SIXTEEN, tl.constexpr(3), double, square]
    others += [SimpleNamespace(data_ptr=lambda: 0x2000, dtype=tl.int64), descriptor()]
    same_launches(driver, lambda: triton.jit(anything, **options), *each(INTS + arrays + others))


def test_values_that_triton_does_not_tell_apart_miss_only_once(fast):
    kernel = made_from("a, b, c: tl.float32, d", do_not_specialize=["a"], do_not_specialize_on_alignment=["b"])
    for a, b, c, d in [(1, X, 1, 32), (16, Buffer(tl.float32, 4), 0.5, 48), (7, X, 16, 0)]:
        kernel[(1,)](a, b, c, d)
    assert (total("misses"), total("fast")) == (1, 2)


def test_tuples_are_flattened(driver):
    tuples = [(), (X, 3), (X, 1), (X, 16), (1, (None, (0.5, X))), ((X,), 3), Pair(X, 3), (True, tl.constexpr(4))]
    same_launches(driver, lambda: triton.jit(anything, do_not_specialize=[0]), *each(tuples))


@pytest.mark.parametrize(
    ("annotation", "values"),
    [
        ("tl.int8", [0, 1, 16, 127]),
        ("tl.int16", [-32768, 1, 32767]),
        ("int", [1, 16, 17, -(2**31)]),
        ("tl.int64", [1, 2**40, -5]),
        ("tl.uint8", [0, 255]),
        ("tl.uint16", [1, 65535]),
        ("tl.uint32", [16, 2**32 - 1]),
        ("tl.uint64", [3, 2**64 - 1]),
        ("tl.int1", [True, False, 1]),
        ("tl.float16", [42.0, 0.1, 3, 65504.0]),
        ("tl.bfloat16", [42.0, 0.1, -0.0]),
        ("tl.float32", [0.1, 1e300, 7, float("inf")]),
        ("tl.float64", [0.1, 1e300]),
        ("tl.pointer_type(tl.float32)", [X, None, 0x5000, 1]),
        ("tl.const", [X, Buffer(tl.int8, 3)]),
    ],
)
def test_annotated_parameters(driver, annotation, values):
    same_launches(driver, lambda: made_from(f"value: {annotation}"), *each(values))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        ("int8", 128),
        ("int8", -129),
        ("int16", 2**15),
        ("int32", 2**31),
        ("int64", 2**63),
        ("uint8", 256),
        ("uint32", -1),
        ("uint32", 2**32),
        ("uint64", -1),
        ("float16", 1e6),
        ("pointer_type(tl.int8)", -16),
    ],
)
def test_an_annotated_value_that_does_not_fit_is_refused(fast, annotation, value):
    kernel = made_from(f"count: tl.{annotation}")
    for _ in range(2):
        with pytest.raises(OverflowError, match="kernel: argument 'count'"):
            kernel[(1,)](value)
    assert fast.take() == []


def test_minus_one_fits_i8(fast):
    made_from("value: tl.int8")[(1,)](-1)
    assert fast.take()[0].params[0] == b"\xff"


def test_constexprs_of_any_kind(driver):
    @dataclasses.dataclass(frozen=True)
    class Settings:
        size: int

    values = [2, 3, 2**70, "relu", "é", "", None, 0.5, tl.float16, tl.int8, (1, (2, "a")), Colour.RED]
    values += [Colour.BLUE, double, square, tl.constexpr(5), Settings(1), Settings(2), Settings((1, 2)), b"x"]

    def make():
        kernel = made_from("VALUE: tl.constexpr")
        made.append(kernel)
        return kernel

    made = []
    same_launches(driver, make, *each(values))
    assert total("misses") == len(values)
    assert made[1].device_caches[0][0].keys() == made[0].device_caches[0][0].keys()


@pytest.mark.parametrize(
    "values",
    [
        (0.0, -0.0),
        (1, True, 1.0),
        ((1, 2), Pair(1, 2), Swapped(1, 2)),
        ((0.0,), (-0.0,)),
        (np.float32(0), -np.float32(0)),
        (tl.constexpr("1"), tl.constexpr(1)),
        ("1", 1),
        (tl.float32, "fp32"),
        ("None", None),
    ],
    ids=repr,
)
def test_constexprs_that_triton_confuses_get_a_kernel_each(fast, values):
    kernel = made_from("VALUE: tl.constexpr")
    first = [kernel[(1,)](value) for value in values]
    assert [kernel[(1,)](value) for value in values] == first
    assert [kernel.warmup(value, grid=(1,)) for value in values] == first
    assert len({compiled.hash for compiled in first}) == len(values) == total("fast")


def test_negative_zero_reaches_the_binary(fast):
    kernel = made_from("out, VALUE: tl.constexpr", "tl.store(out, sign(VALUE))", {"sign": sign})
    for value in (0.0, -0.0, 0.0, -0.0):
        kernel[(1,)](OUT, value)
    zero, negative, *again = (launch.binary for launch in fast.take())
    assert zero != negative and again == [zero, negative]


def test_named_tuples_with_their_fields_in_another_order_get_a_kernel_each(fast):
    kernel = made_from("out, pair", "tl.store(out, pair.a)")
    for pair in (Pair(2, 3), Swapped(2, 3)) * 2:
        kernel[(1,)](OUT, pair)
    first, swapped, *again = (launch.binary for launch in fast.take())
    assert first != swapped and again == [first, swapped]


def test_fresh_nans_share_one_entry(fast):
    kernel = triton.jit(store_constant)
    for payload in range(1, 20):
        kernel[(1,)](OUT, struct.unpack("d", struct.pack("Q", 0x7FF8 << 48 | payload))[0])
    assert total("misses") == 1 and not kernel.device_caches[0][1]


def test_equal_objects_that_print_their_address_share_a_kernel(fast):
    @dataclasses.dataclass(frozen=True, repr=False)
    class Settings:
        size: int

    kernel, kept = made_from("VALUE: tl.constexpr"), [Settings(size) for size in (1, 1, 2, 1, 2)]
    compiled = [kernel[(1,)](settings) for settings in kept]
    assert compiled[0] is compiled[1] is compiled[3] is not compiled[2] is compiled[4]
    assert kernel[(1,)](VALUE=kept[3]) is compiled[0]


def test_a_mutable_constexpr_is_read_each_time(fast):
    @dataclasses.dataclass(unsafe_hash=True)
    class Settings:
        size: int

    kernel, settings = made_from("VALUE: tl.constexpr"), Settings(1)
    first = kernel[(1,)](settings)
    settings.size = 2
    assert kernel[(1,)](settings) is not first


def test_a_freed_dtype_is_not_taken_for_the_next(fast):
    kernel = triton.jit(anything)
    for name in ["int8", "float32", "int64"] * 30:
        dtype = type("DType", (), {"__str__": lambda self, name=name: name})()
        assert kernel[(1,)](Buffer(dtype)).src.signature["value"] == "*" + name.replace("int", "i").replace(
            "float", "fp"
        )
        del dtype


def test_more_types_than_the_reader_remembers(fast):
    kernel = triton.jit(anything)
    for index in range(3000):
        base, value, expected = (tuple, (5,), ("i32",)) if index % 7 < 3 else (int, 5, "i32")
        assert kernel[(1,)](type("Fresh", (base,), {})(value)).src.signature["value"] == expected
    assert total("misses") == 2


def test_an_object_whose_class_changes_is_read_anew(fast):
    class Number(int):
        pass

    kernel = triton.jit(anything)
    assert [kernel[(1,)](Number(5)).src.signature["value"] for _ in range(2)] == ["i32"] * 2
    Number.data_ptr, Number.dtype = lambda self: 0x1000, tl.int8
    assert kernel[(1,)](Number(5)).src.signature["value"] == "*i8"


@pytest.mark.parametrize(
    "value",
    [
        "text",
        [1],
        b"x",
        np.int32(1),
        np.zeros(1),
        Colour.RED,
        tl.float32,
        2**64,
        -(2**63) - 1,
        (1, "text"),
        Buffer("complex64"),
        SimpleNamespace(data_ptr=lambda: 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_triton_refuses(driver, value):
    good, bad = (lambda kernel: kernel[(1,)](X, X, X, 5)), (lambda kernel: kernel[(1,)](X, X, X, value))
    same_error(driver, lambda: triton.jit(add), good, bad, "add", "'n'")


def test_an_unhashable_constexpr_is_refused(driver):
    good, bad = (lambda kernel: kernel[(1,)]((1, 2))), (lambda kernel: kernel[(1,)]([1, 2]))
    same_error(driver, lambda: made_from("SHAPE: tl.constexpr"), good, bad, "kernel", "'SHAPE'", "unhashable")


@pytest.mark.parametrize(("annotation", "value"), [("tl.int32", 0.5), ("tl.float32", "x"), ("tl.float32", None)])
def test_a_value_of_the_wrong_type_for_its_annotation(driver, annotation, value):
    good, bad = (lambda kernel: kernel[(1,)](2)), (lambda kernel: kernel[(1,)](value))
    same_error(driver, lambda: made_from(f"scale: {annotation}"), good, bad, "kernel", "'scale'")


@pytest.mark.nvidia
def test_an_fp8_scalar_is_refused(fast):
    with pytest.raises(versions.UNKNOWN_SCALAR_ERROR, match="kernel: argument 'scale'"):
        made_from("scale: tl.float8e5")[(1,)](0.5)


def test_pinned_memory_works_and_pageable_memory_is_refused(driver):
    pinned, pageable = Buffer(tl.float32), Buffer(tl.float32)

    def good(kernel):
        driver.mark_pinned(pinned.address, device_address=0x7770)
        kernel[(1,)](X, pinned, X, 5)

    def bad(kernel):
        driver.mark_pageable(pageable.address)
        kernel[(1,)](X, pageable, X, 5)

    assert same_error(driver, lambda: triton.jit(add), good, bad, "add", "'y'", "cpu tensor") is ValueError
    triton.jit(add)[(1,)](X, pinned, X, 5)
    assert driver.take()[0].integer(1) == 0x7770


def test_an_error_inside_a_tuple_names_the_element(fast):
    fast.mark_pageable(0x9000)
    with pytest.raises(ValueError, match=r"argument 'value\[1\]\[0\]'"):
        triton.jit(anything)[(1,)]((X, (Buffer(tl.int8, 0x9000), 5)))


def test_an_error_from_data_ptr_keeps_its_type(fast):
    class Freed(Exception):
        pass

    def fail():
        raise Freed

    kernel = triton.jit(anything, do_not_specialize=[0])
    kernel[(1,)](X)
    assert type(error_of(lambda: kernel[(1,)](SimpleNamespace(data_ptr=fail, dtype=tl.float32)))) is Freed


def test_a_thousand_parameters(driver):
    names = ", ".join(f"p{index}" for index in range(1000))
    same_launches(driver, lambda: made_from(names), tuple([X, 5, 0.5, 2**40] * 250))


@pytest.mark.nvidia
def test_arguments_past_the_drivers_limit_are_refused_before_compiling(fast, monkeypatch):
    kernel = triton.jit(anything)
    monkeypatch.setattr(kernel, "_do_compile", None)
    with pytest.raises(ValueError, match=r"anything.*40000 bytes.*32764"):
        kernel[(1,)]((X,) * 5000)


@pytest.mark.parametrize("parameter", ["value", "value: tl.constexpr"])
def test_tuples_nested_too_deep_are_refused(fast, parameter):
    def nested(depth):
        return (nested(depth - 1),) if depth else 5

    kernel = made_from(parameter)
    kernel[(1,)](nested(32))
    with pytest.raises(ValueError, match="kernel: argument 'value': tuples may be nested at most 32 deep"):
        kernel[(1,)](nested(33))
    assert len(fast.take()) == 1 and fastlaunch.stats(kernel).misses == 1


def test_alignment_of_a_pointer_picks_the_kernel(fast):
    kernel = made_from("x")
    compiled = [kernel[(1,)](Buffer(tl.float32, X.address + offset)) for offset in [0, 4, 16, 8] * 2]
    assert compiled[0] is not compiled[1]
    assert compiled == compiled[:2] * 4
    assert fastlaunch.stats(kernel).fast == 6
