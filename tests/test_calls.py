"""The ways to spell a launch: binding, options and grids."""

import itertools
import sys

import numpy as np
import pytest
import triton

import fastlaunch
from fastlaunch import python_private

import features
from features import on_nvidia
from oracle import error_of, same_as_triton, same_error, same_launches, total
from samples import OUT, X, Y, add, made_from, tuned


def make():
    return triton.jit(add)


def good(kernel):
    kernel[(1,)](X, Y, OUT, 5)


def test_positional_keyword_and_default_arguments(driver):
    same_launches(
        driver,
        make,
        (X, Y, OUT, 5),
        (X, Y, OUT, 5, 64),
        (X, Y, OUT, 5, {"BLOCK": 256}),
        (X, {"n": 5, "out": OUT, "y": Y}),
        (X, {"n": 5, "y": OUT, "out": Y}),
        ({"BLOCK": 64, "n": 5, "out": OUT, "y": Y, "x": X},),
    )


def test_keywords_built_at_run_time_stay_fast(fast):
    kernel = make()
    for _ in range(3):
        kernel[(1,)](X, Y, OUT, 5, **{"".join(["BLO", "CK"]): 64})
    assert (total("misses"), total("fast")) == (1, 2)


def test_no_parameters(driver):
    same_launches(driver, lambda: made_from(""), ())


@pytest.mark.skipif(not features.HAS_STAR_PARAMETERS, reason="needs Triton 3.8")
def test_a_star_parameter(driver):
    same_launches(driver, lambda: made_from("first, *rest"), (X,), (X, 5), (X, Y, 1, 0.5))


@pytest.mark.nvidia
def test_options(driver):
    options = [{"num_warps": 8}, {"num_warps": 2, "num_stages": 1}, {"launch_pdl": True}, {"debug": True}]
    options += [{"launch_cooperative_grid": True}, {"num_ctas": 2}, {"maxnreg": 64}, {"extern_libs": {}}]
    options += [{"num_ctas": 16, "launch_pdl": True, "launch_cooperative_grid": True}]
    launches = same_launches(driver, make, *[(X, Y, OUT, 5, option) for option in options], grid=(3, 2))
    assert launches[-1].grid == (48, 2, 1) and len(launches[-1].attributes) == 4


def test_the_order_of_options_does_not_compile_again(fast):
    kernel = make()
    first = kernel[(1,)](X, Y, OUT, 5, num_warps=2, num_stages=1)
    assert kernel[(1,)](X, Y, OUT, 5, num_stages=1, num_warps=2) is first


def test_a_launch_returns_tritons_compiled_kernel(fast):
    kernel = make()
    assert [kernel[(1,)](X, Y, OUT, 5) for _ in range(2)] == [*kernel.device_caches[0][0].values()] * 2


@pytest.mark.parametrize(
    "grid",
    [
        (7,),
        (2, 3),
        (2, 3, 4),
        [5, 6],
        (2, 3, 4, 5),
        (np.int64(3),),
        (True,),
        *on_nvidia((2**31 - 1,)),
        range(1, 3),
        lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]), len(meta)),
    ],
    ids=lambda grid: type(grid).__name__,
)
def test_grids(driver, grid):
    same_launches(driver, make, (X, Y, OUT, 1000, {"num_warps": 2}), grid=grid)


def test_one_kernel_with_one_grid_after_another(driver):
    def scenario():
        kernel = make()
        for grid in [(2,), (2,), (3,), (3, 1), (3, 2), (2, 3), [4], (2, 3), (2,)]:
            kernel[grid](X, Y, OUT, 5)

    same_as_triton(driver, scenario, fast=8)


@pytest.mark.parametrize("grid", [(0,), (4, 0), *on_nvidia((-1,))])
def test_an_empty_grid_launches_nothing(driver, grid):
    assert same_launches(driver, make, (X, Y, OUT, 5), grid=grid) == []


def test_a_grid_whose_product_overflows_32_bits_is_launched(fast):
    make()[(65536, 256, 256)](X, Y, OUT, 5)
    assert fast.take()[0].grid == (65536, 256, 256)


@pytest.mark.nvidia
def test_a_grid_that_overflows_with_its_cluster_is_refused(fast):
    with pytest.raises(RuntimeError, match="add: grid"):
        make()[(2**30 + 1,)](X, Y, OUT, 5, num_ctas=4)
    assert fast.take() == []


@pytest.mark.parametrize(
    "grid", [(), 4, None, (1.5,), ("a",), (2**31,), *on_nvidia((1, 65536), (-1, -1)), lambda meta: 4]
)
def test_a_wrong_grid(driver, grid):
    same_error(driver, make, good, lambda kernel: kernel[grid](X, Y, OUT, 5), "add", "grid")


def test_a_grid_callable_sees_the_parameters_and_its_edits_reach_the_kernel(driver):
    def scenario():
        kernel, seen = make(), []

        def grid(arguments):
            seen.append(list(arguments.items()))
            arguments["n"] = 9
            return (1,)

        for _ in range(2):
            kernel[grid](X, out=OUT, n=5, y=Y, num_warps=2)
        return seen

    assert same_as_triton(driver, scenario)[1][1].integer(3) == 9


@pytest.mark.parametrize(
    ("bad", "word"),
    [
        (lambda kernel: kernel[(1,)](X, Y, OUT), "'n'"),
        (lambda kernel: kernel[(1,)](X, Y, OUT, 5, 64, 1), "too many"),
        (lambda kernel: kernel[(1,)](X, Y, OUT, 5, n=5), "'n'"),
        (lambda kernel: kernel[(1,)](X, Y, OUT, 5, grid=(2,)), "'grid'"),
        (lambda kernel: kernel[(1,)](X, Y, OUT, 5, num_wraps=4), "num_wraps"),
    ],
)
def test_a_wrong_call(driver, bad, word):
    same_error(driver, make, good, bad, "add", word)


def test_run_without_warmup_is_refused(driver):
    same_error(driver, make, good, lambda kernel: kernel.run(X, Y, OUT, 5, grid=(1,)), "'warmup'")


def test_run_can_be_called_directly(driver):
    def scenario():
        kernel = make()
        for _ in range(20):  # often enough for the interpreter to specialize the call
            kernel.run(X, Y, OUT, 5, grid=(2,), warmup=False, BLOCK=64)
            kernel.run(X, Y, OUT, 5, warmup=True, grid=None)

    same_as_triton(driver, scenario, fast=19)


def test_a_parameter_named_like_a_knob_is_left_to_triton(fast):
    kernel = made_from("out, debug: tl.constexpr")
    for _ in range(2):
        kernel[(1,)](OUT)
    counts = fastlaunch.stats(kernel)
    assert len(fast.take()) == 2 and counts.fast == 0
    assert counts.left == {"a parameter is named like Triton's option 'debug'": 2}


def test_stats_say_which_parameter_compiled_again(fast):
    kernel = make()
    for n, block in [(32, 64), (33, 64), (33, 128)]:
        kernel[(1,)](X, Y, OUT, n, block)
    expected = {"n": ["divisible by 16", "not divisible by 16"], "BLOCK": ["64", "128"]}
    assert fastlaunch.stats()["samples.add"] == fastlaunch.KernelStats(0, 3, {}, expected)


@pytest.mark.parametrize("name", ["cdiv", "next_power_of_2"])
def test_host_helpers_give_tritons_results(name):
    function = getattr(triton, name)  # taken before install()
    numbers = [
        *range(-5, 20),
        2**30 - 1,
        2**30,
        2**31,
        2**63,
        2**70,
        -(2**40),
        True,
        np.int64(9),
        triton.language.constexpr(7),
    ]
    calls = [(x, y) for x in [*numbers, 2.5] for y in numbers] if name == "cdiv" else [(n,) for n in numbers]

    def results():
        found = []
        for args in calls:
            try:
                with np.errstate(all="ignore"):
                    found.append(repr(function(*args)))
            except ArithmeticError as error:
                found.append(type(error))
        return found, function.cache_key

    expected = results()
    fastlaunch.install()
    assert results() == expected


def test_host_helpers_run_no_python_and_still_work_in_kernels(driver):
    def scenario():
        kernel = made_from("out, N: tl.constexpr", "tl.store(out, cdiv(N, 4))", {"cdiv": triton.cdiv})
        return [kernel[(1,)](OUT, 9).hash for _ in range(2)]

    same_as_triton(driver, scenario)
    frames, previous = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: frames.append(frame.f_code.co_filename) if event == "call" else None)
    results = triton.cdiv(9, 4), triton.next_power_of_2(9)
    sys.setprofile(previous)
    assert results == (3, 16) and not [name for name in frames if name.endswith(".py")]


def first_value(meta):
    return next(iter(meta.values()))


def reassigning(meta):
    meta = {"n": meta["n"] + 1}
    return (meta["n"],)


def editing(meta):
    meta["n"] += 1
    return (meta["BLOCK"],)


CALLBACKS = {
    "one key": (lambda meta: (meta["n"],), {"n"}),
    "two keys": (lambda meta, more=2: (meta["n"] if more else meta["BLOCK"], more * meta["BLOCK"]), {"n", "BLOCK"}),
    "no key": (lambda meta: (3,), set()),
    "get": (lambda meta: (meta.get("n", 1),), None),
    "membership": (lambda meta: (1 + ("x" in meta),), None),
    "computed key": (lambda meta, name="n": (meta[name],), None),
    "passed on": (lambda meta: (1 + (first_value(meta) is X),), None),
    "in a closure": (lambda meta: tuple(meta["n"] for _ in range(2)), None),
    "locals": (lambda meta: (len(locals()["meta"]),), None),
    "star": (lambda *given: (len(given[0]),), None),
    "reassigned": (reassigning, None),
    "edited": (editing, None),
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_that_is_given_only_the_keys_that_it_names_cannot_tell(driver, name):
    callback, keys = CALLBACKS[name]
    assert python_private.keys_read_by(callback.__code__) == keys

    def scenario():
        kernel = make()
        for n in (5, 6, 7):
            kernel[callback](X, Y, OUT, n)
            kernel[lambda meta: (meta["BLOCK"],)](X, Y, OUT, n)

    same_as_triton(driver, scenario)


def test_a_callback_that_names_a_missing_key(driver):
    def missing(kernel):
        kernel[lambda meta: (meta["absent"],)](X, Y, OUT, 5)

    assert same_error(driver, make, lambda kernel: kernel[(1,)](X, Y, OUT, 5), missing, "absent") is KeyError


@pytest.mark.parametrize("wrappers", ["none", "autotuner", "heuristics", "heuristics that see the order"])
def test_keywords_in_ever_new_orders(driver, wrappers):
    given = {"x": X, "y": Y, "out": OUT, "n": 5, "num_stages": 2}

    def scenario():
        kernel, seen = triton.jit(add), []
        if wrappers == "autotuner":
            kernel = tuned(kernel, [triton.Config({"BLOCK": size}) for size in (64, 128)])
        elif wrappers != "none":
            block = (
                (lambda args: 32 * args["n"] // 5)
                if wrappers == "heuristics"
                else lambda args: seen.append(list(args)) or 32
            )
            kernel = triton.heuristics({"BLOCK": block})(kernel)
        for at, order in enumerate(itertools.permutations(list(given)[: 4 + (wrappers != "autotuner")])):
            built = {"".join(name) if at % 2 else name: given[name] for name in order}  # names that are not interned
            kernel[(1,)](**built | {"n": 5 * (1 + at % 2)})
        assert type(error_of(lambda: kernel[(1,)](x=X, y=Y, n=5, other=OUT))) is TypeError
        return seen

    launches = same_as_triton(driver, scenario)[1]
    assert total("fast") >= len(launches) // 3 and total("misses") <= 16
