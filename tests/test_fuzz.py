"""Damaged binaries and senseless signatures give clear errors.

Each run is seeded, and has a process of its own with a cap on its memory and its processor time.
"""

import collections
import ctypes
import random
import resource

import numpy as np
import pytest

import fastlaunch
from fastlaunch import cubin
from fastlaunch.prepared import image

from binaries import LIBRARY_PTX, SIGNATURE, fatbin_of, library_cubin, saxpy_cubin
from samples import X

WORDS = [0, 1, 2, 8, 24, 64, 255, 2**15, 2**16 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
PIECES = [
    "*",
    "*k",
    "k",
    "fp",
    "bf",
    "i",
    "u",
    "void",
    "1",
    "8",
    "16",
    "32",
    "64",
    ":",
    ":16",
    ":0",
    "9" * 30,
    " ",
    "\0",
]
TYPES = [*SIGNATURE, "*void", "i32:16", "*fp32:64", "u1", "constexpr", "nvTmaDesc", "tensordesc<fp16[16]>", "", None, 4]
TYPES += [np.dtype(text) for text in ("f4", ">f4", "V0", "V8", "V2000000000", "O", "U1", "M8[s]", "f2,f2", "(2,)i4")]
TYPES += [np.floating, np.complex64, ctypes.Structure, ctypes.c_char_p, ctypes.c_char * 4, ctypes.py_object, ("i32",)]
VALUES = [0, 1, -1, 2**70, 0.5, 1j, None, X, "x", b"1234", (), (1, 2), [1], np.zeros(1, "f2,f2")[0], np.zeros(2, "i4")]
VALUES += [np.True_, ctypes.c_int(3), ctypes.c_void_p(), ctypes.c_char_p(b"x"), object()]


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        # The headers are at both ends.
        at = rng.choice([rng.randrange(len(data)), rng.randrange(160), -rng.randint(1, 2500)]) % len(data)
        how, width = rng.randrange(6), rng.choice([1, 2, 4, 8])
        if how == 0:
            data[at:] = bytes(len(data) - at)
        elif how == 1:
            del data[max(at, 4) :]
        else:
            word = rng.choice(WORDS) if how < 5 else rng.getrandbits(64)
            data[at - at % width : at - at % width + width] = word.to_bytes(8, "little")[:width]
    return bytes(data)


def fuzz_binaries(rng, driver):
    data = damaged(rng.choice([saxpy_cubin(), library_cubin(), fatbin_of(library_cubin()), LIBRARY_PTX.encode()]), rng)
    try:
        image.read(data)
    except ValueError as error:
        assert str(error).startswith("the binary is"), error
        return "refused"
    # What has passed can be read without an error.
    image.variables(data), image.may_have_variables(data), image.required_block(data, "saxpy")
    cubin.parameter_sizes(cubin.function_info(data, "saxpy"))
    return "taken"


def fuzz_signatures(rng, driver):
    signature, args = list(SIGNATURE), [1.0, X, X, 16]
    for _ in range(rng.randint(0, 2)):
        signature[rng.randrange(4)] = rng.choice([rng.choice(TYPES), "".join(rng.choices(PIECES, k=rng.randint(1, 3)))])
    for _ in range(rng.randint(0, 2)):
        args[rng.randrange(4)] = rng.choice(VALUES)
    options = {rng.choice(["block", "shared_memory"]): rng.choice(VALUES)} if rng.random() < 0.2 else {}
    try:
        fastlaunch.load(saxpy_cubin(), "saxpy", signature, 32)[(1,)](*args, **options)
    except (TypeError, ValueError, OverflowError) as error:
        assert str(error).startswith("saxpy: ") and driver.take() == [], (error, signature, args, options)
        return "refused"
    assert len(driver.take()) == 1
    return "taken"


def run(name, rounds, driver):
    saxpy_cubin(), library_cubin(), fuzz_signatures(random.Random(0), driver)
    with open("/proc/self/statm") as file:
        mapped = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (512 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60 + rounds // 50,) * 2)
    rng = random.Random(1)
    outcomes = collections.Counter(globals()[name](rng, driver) for _ in range(rounds))
    assert min(outcomes["taken"], outcomes["refused"]) > rounds // 20, outcomes


@pytest.mark.parametrize(("name", "rounds"), [("fuzz_binaries", 10_000), ("fuzz_signatures", 2000)])
def test_bad_input_gives_a_clear_error(driver, python, long, name, rounds):
    python(f"""
        import fastlaunch.testing
        driver = fastlaunch.testing.start()
        import test_fuzz
        test_fuzz.run({name!r}, {rounds * (10 if long else 1)}, driver)
    """)


@pytest.mark.parametrize("wrap", [bytes, fatbin_of])
def test_a_zeroed_tail_never_reaches_the_driver(driver, wrap):
    whole = wrap(saxpy_cubin())
    for size in range(4, len(whole.rstrip(b"\0"))):
        with pytest.raises(ValueError, match="saxpy: the binary is"):
            fastlaunch.load(whole[:size].ljust(len(whole), b"\0"), "saxpy", SIGNATURE, 32)
    assert driver.calls["cuModuleLoadData"] == 0
