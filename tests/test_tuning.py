"""Autotuner and Heuristics."""

import functools
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import triton
import triton.language as tl
from triton import Config
from triton.runtime import Autotuner

import fastlaunch
from fastlaunch.testing import Buffer

from features import on_nvidia
from oracle import error_of, same_as_triton, same_error, same_launches, total
from samples import OUT, X, Y, add, copy_tile, descriptor, made_from, tuned

HALF = Buffer(tl.float16)


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def test_keys_and_dtypes_choose_the_config(driver):
    def scenario():
        kernel, chosen = tuned(best=lambda timings: (timings - 1) // 2 % 2), []
        for x, n in [(X, 1000), (X, 2000), (HALF, 1000)] * 3:
            kernel[grid](x, Y, out=OUT, n=n)
            chosen.append((kernel.best_config.kwargs["BLOCK"], kernel.nargs))
        return chosen, list(kernel.cache), len(kernel.timed)

    assert same_as_triton(driver, scenario)[0][0][-3:] == [(64, None), (256, None), (64, None)]


@pytest.mark.parametrize("options", [{"num_warps": 8}, *on_nvidia({"num_ctas": 2}, {"maxnreg": 64})])
def test_a_single_config_keeps_its_options(driver, options):
    launches = same_launches(driver, lambda: tuned(configs=[Config({"BLOCK": 64}, **options)]), *[(X, Y, OUT, 5)] * 2)
    assert len(set(launches)) == 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda kernel: kernel.best_config.kwargs.update(BLOCK=32),
        lambda kernel: kernel.best_config.kwargs.update(num_warps=16),
        lambda kernel: setattr(kernel.best_config, "num_warps", 1),
        lambda kernel: setattr(kernel.best_config, "all_kwargs", lambda: {"BLOCK": 16}),
        lambda kernel: kernel.cache.update(dict.fromkeys(kernel.cache, kernel.configs[1])),
        lambda kernel: kernel.cache.clear(),
        lambda kernel: setattr(kernel, "cache", {}),
        lambda kernel: kernel.configs.pop(0),
        lambda kernel: kernel.keys.clear(),
        lambda kernel: kernel.arg_names.remove("y"),
        lambda kernel: setattr(kernel, "fn", made_from("x, y, out, n, BLOCK: tl.constexpr")),
    ],
)
def test_an_edit_to_the_tuner_shows_in_the_next_launch(driver, edit):
    def scenario():
        kernel = tuned()
        kernel.arg_names = list(kernel.arg_names)
        for step in range(4):
            if step == 2:
                edit(kernel)
            kernel[(1,)](X, Y, OUT, 1000)
        return list(kernel.cache), len(kernel.timed)

    same_as_triton(driver, scenario)


def test_a_config_subclass_and_a_cache_subclass(driver):
    class Doubled(Config):
        def all_kwargs(self):
            return {**super().all_kwargs(), "BLOCK": 2 * self.kwargs["BLOCK"]}

    def make():
        kernel = tuned(configs=[Doubled({"BLOCK": 64}), Doubled({"BLOCK": 256})])
        kernel.cache = type("Cache", (dict,), {})()
        return kernel

    same_launches(driver, make, (X, Y, OUT, 1000), grid=grid)


def test_a_config_pre_hook_runs_before_each_specialization(driver):
    def scenario():
        seen = []

        def resize(arguments):
            seen.append((list(arguments), list(kernel.nargs)))
            arguments["source"].block_shape = arguments["out"].block_shape = [16, 32]

        kernel = tuned(copy_tile, [Config({}, num_warps=warps, pre_hook=resize) for warps in (2, 4)], key=())
        for _ in range(3):
            kernel[(1,)](descriptor(), out=descriptor(0x2000))
        return seen

    same_as_triton(driver, scenario)


def test_reset_and_restore_happen_only_while_tuning(driver):
    class Logged(Buffer):
        def __getattr__(self, name):
            if name not in ("zero_", "clone", "copy_"):
                raise AttributeError(name)
            return lambda *args: self.log.append(name)

    def scenario():
        out, kernel = Logged(tl.float32, 0x3000), tuned(reset_to_zero=["out"], restore_value=["out"])
        out.log = []
        for _ in range(3):
            kernel[grid](X, Y, out, 1000)
            out.log.append("launched")
        return out.log

    assert same_as_triton(driver, scenario)[0][-4:] == ["zero_"] + ["launched"] * 3


@pytest.mark.parametrize("order", ["heuristics", "heuristics over tuner", "tuner over heuristics", "both sides"])
@pytest.mark.parametrize("direct", [False, True])
def test_heuristics_see_what_triton_shows_them(driver, order, direct):
    def scenario():
        seen = []

        def rule(value):
            return lambda arguments: seen.append(list(arguments.items())) or value(arguments)

        def with_rules(inner):
            return triton.heuristics({"A": rule(lambda a: a["n"] % 2), "B": rule(lambda a: a["A"] + 1)})(inner)

        kernel = made_from(
            "x, n, A: tl.constexpr, B: tl.constexpr, BLOCK: tl.constexpr = 8", "tl.store(x, A + B * BLOCK)"
        )
        kernel = with_rules(kernel) if order != "heuristics over tuner" else kernel
        kernel = tuned(kernel) if order != "heuristics" else kernel
        kernel = with_rules(kernel) if order in ("heuristics over tuner", "both sides") else kernel
        for n in (4, 5, 4, 5):
            if direct:
                kernel.run(X, n=n, warmup=False, grid=(2,), B=9)
            else:
                kernel[(2,)](X, n=n, B=9)
        return seen

    same_as_triton(driver, scenario)


def test_each_heuristic_has_its_own_dict(driver):
    def scenario():
        kept = []
        rules = {"A": lambda a: kept.append(a) or 1, "B": lambda a: a.pop("n"), "C": lambda a: len(a)}
        kernel = triton.heuristics(rules)(made_from("x, n, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr"))
        constants = [kernel[(1,)](X, 5).src.constants for _ in range(2)]
        return kept, constants

    same_as_triton(driver, scenario)


@pytest.mark.parametrize("second", [lambda a: a["A"] + a["n"], lambda a: a.get("A") + len(a)])
def test_heuristics_see_earlier_results_and_follow_new_code(driver, second):
    def scenario():
        rules = {"A": lambda a: a["n"] % 2, "B": second, "C": lambda a: a["B"] + a["A"]}
        kernel = triton.heuristics(rules)(made_from("x, n, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr"))
        constants = [kernel[(1,)](X, n, A=9).src.constants for n in (4, 5, 4)]
        rules["A"].__code__ = (lambda a: a.pop("n") + len(a)).__code__
        return constants + [kernel[(1,)](X, 4, A=9).src.constants for _ in range(2)]

    same_as_triton(driver, scenario)


def test_a_heuristic_may_give_the_grid_or_an_option(driver):
    rules = {"grid": lambda a: (a["n"],), "num_warps": lambda a: 2}
    assert same_launches(driver, lambda: triton.heuristics(rules)(triton.jit(add)), (X, Y, OUT, 5))[0].grid[0] == 5


@pytest.mark.parametrize("inner", ["jit", "foreign"])
def test_a_keyword_that_the_config_gives_too(driver, inner):
    def make():
        kernel = tuned(configs=[Config({"BLOCK": 64})])
        if inner == "foreign":
            kernel.fn.run = functools.partial(lambda run, *args, **kwargs: run(*args, **kwargs), kernel.fn.run)
        return kernel

    good, bad = (lambda kernel: kernel[(1,)](X, Y, OUT, 5)), (lambda kernel: kernel[(1,)](X, Y, OUT, 5, BLOCK=8))
    same_error(driver, make, good, bad, "'BLOCK'")


def test_an_unhashable_key_is_refused(driver):
    good, bad = (lambda kernel: kernel[(1,)](X, Y, OUT, 5)), (lambda kernel: kernel[(1,)](X, Y, OUT, [5]))
    same_error(driver, tuned, good, bad, "unhashable")


def test_keyword_order_does_not_tune_again(fast):
    kernel = tuned()
    kernel[grid](x=HALF, y=Y, out=OUT, n=1000)
    kernel[grid](n=1000, out=OUT, y=Y, x=HALF)
    assert len(kernel.timed) == 2


def test_a_subclass_that_overrides_run(driver):
    def scenario():
        seen = []

        class Logging(Autotuner):
            def run(self, *args, **kwargs):
                seen.append((args, list(kwargs)))
                return super().run(*args, **kwargs)

        inner = tuned()
        inner.__class__ = Logging
        kernel = triton.heuristics({"n": lambda a: 1000})(inner)
        for _ in range(3):
            kernel[grid](X, Y, OUT)
        return seen

    assert len(same_as_triton(driver, scenario)[0]) == 3


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("wraps", ["functools.wraps(run)", "lambda function: function"])
def test_a_wrapper_around_run_still_reaches_the_fast_path(python, when, wraps):
    python(f"""
        import functools, sys, threading
        import fastlaunch.testing
        fastlaunch.testing.start()
        from triton.runtime import Autotuner
        from samples import *

        {"fastlaunch.install()" if when == "after" else ""}
        run, lock, calls = Autotuner.run, threading.RLock(), []

        @{wraps}
        def locked(self, *args, **kwargs):
            with lock:
                calls.append(None)
                return run(self, *args, **kwargs)

        Autotuner.run = locked
        fastlaunch.install()
        kernel, frames = tuned(), []
        for _ in range(2):
            kernel[(1,)](X, Y, OUT, 5)
        sys.setprofile(lambda frame, event, _: frames.append(frame.f_code.co_filename))
        kernel[(1,)](X, Y, OUT, 5)
        sys.setprofile(None)
        assert len(calls) == 3 and not [name for name in frames if name.endswith(("autotuner.py", "jit.py"))], frames
    """)


def test_two_threads_tune_one_cold_key(fast):
    kernel, barrier = tuned(best=lambda _: time.sleep(0.05) or 0), threading.Barrier(2)

    def launch(out):
        barrier.wait()
        return kernel[grid](X, Y, out, 1000)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(launch, [OUT, X])
    assert first is second and len(kernel.timed) == 2


def test_a_warm_launch_does_not_disturb_a_thread_that_is_tuning(fast):
    def meanwhile(_):
        if kernel.cache:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(lambda: kernel[grid](X, Y, OUT, 1000)).result()
        return 0

    kernel = tuned(best=meanwhile)
    kernel[grid](X, Y, OUT, 1000)
    kernel[grid](X, Y, OUT, 2000)
    assert len(kernel.cache) == 2


@pytest.mark.parametrize("warm", [False, True])
def test_a_failed_launch_leaves_no_tensor_in_the_tuner(fast, warm):
    kernel, out = tuned(), Buffer(tl.float32)
    if warm:
        kernel[grid](X, Y, OUT, 1000)
    gone = weakref.ref(out)
    assert type(error_of(functools.partial(kernel[lambda meta: 1 / 0], X, Y, out, 1000))) is ZeroDivisionError
    del out
    assert gone() is None and kernel.nargs is None


@pytest.mark.nvidia
def test_the_default_benchmarker_needs_no_torch(fast):
    kernel = triton.autotune([Config({"BLOCK": 64}), Config({"BLOCK": 256})], ["n"])(triton.jit(add))
    kernel[grid](X, Y, OUT, 1000)
    assert list(kernel.configs_timings.values()) == [[50.0] * 3] * 2 and total("fast") > 2
    assert fast.calls["cuEventCreate"] == fast.calls["cuEventDestroy"] > 0


def test_wrappers_in_a_cycle_raise(fast):
    kernel = triton.heuristics({})(triton.jit(add))
    kernel.fn = kernel
    with pytest.raises(RecursionError):
        kernel[(1,)]()
    assert fastlaunch.stats() == {}


def test_a_config_that_is_given_another_class_is_followed(driver):
    class Small(triton.Config):
        def all_kwargs(self):
            return {"BLOCK": 16}

    def scenario():
        kernel = tuned()
        for call in range(8):
            if call == 5:
                kernel.configs[0].__class__ = Small
            kernel[lambda meta: (meta["BLOCK"],)](X, Y, OUT, 64)

    same_as_triton(driver, scenario)
