"""Whatever Triton would notice between two launches, fastlaunch notices."""

import collections
import copy
import functools
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import triton
import triton.language as tl
from triton import knobs
from triton.compiler.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

import fastlaunch
from fastlaunch.triton_backend import versions

import features
from oracle import error_of, same_as_triton, total
from samples import OUT, X, Y, add, anything, descriptor, made_from, tuned


def launch(kernel, times=1, **options):
    return [kernel[(1,)](X, Y, OUT, 5, **options) for _ in range(times)][-1]


def warm():
    kernel = triton.jit(add)
    launch(kernel, 2)
    return kernel


@pytest.mark.parametrize(
    "forget",
    [
        lambda kernel: kernel.device_caches.clear(),
        lambda kernel: kernel.device_caches[0][0].clear(),
        lambda kernel: kernel.device_caches.pop(0),
        lambda kernel: setattr(kernel, "device_caches", collections.defaultdict(kernel.create_binder)),
        lambda kernel: kernel.device_caches.update({0: ({}, *kernel.device_caches[0][1:])}),
    ],
)
def test_a_kernel_that_triton_forgets_is_compiled_again(driver, forget):
    def scenario():
        kernel = warm()
        gc.collect()
        loaded = len(driver.modules)
        forget(kernel)
        gc.collect()
        unloaded = loaded - len(driver.modules)
        launch(kernel, 2)
        return unloaded, driver.calls[features.LOAD]

    assert same_as_triton(driver, scenario, fast=2)[0] == (features.UNLOADS_MODULES, 2)


def test_a_kernel_swapped_into_tritons_cache_is_the_one_launched(driver):
    def scenario():
        kernel = warm()
        cache = kernel.device_caches[0][0]
        key, other = next(iter(cache)), launch(kernel, num_warps=8)
        cache[key] = other
        return launch(kernel, 2) is other

    assert same_as_triton(driver, scenario)[0]


def test_a_new_binder_brings_new_specialization_rules(driver):
    def scenario():
        kernel = triton.jit(add, do_not_specialize=["n"])
        launch(kernel, 2)
        kernel.params[3].do_not_specialize = False
        kernel.device_caches.clear()
        for n in (5, 1, 5, 1):
            kernel[(1,)](X, Y, OUT, n)

    same_as_triton(driver, scenario)


def test_each_device_has_its_module_and_its_stream(driver):
    def scenario():
        kernel = triton.jit(add)
        driver.set_stream(0x50, device=1)
        for device in (0, 1, 0, 1, 2):
            driver.set_device(device)
            launch(kernel)
        with driver.on_stream(0x60):
            launch(kernel)

    launches = same_as_triton(driver, scenario, fast=3)[1]
    assert [(each.device, each.stream) for each in launches] == [(0, 0), (1, 0x50)] * 2 + [(2, 0), (2, 0x60)]


@pytest.mark.parametrize(("getter", "value"), [("get_current_stream", 0x70), ("get_current_device", 1)])
def test_a_replaced_getter_is_asked(driver, monkeypatch, getter, value):
    def scenario():
        kernel = warm()
        with monkeypatch.context() as patch:
            patch.setattr(triton.runtime.driver.active, getter, lambda *device: value)
            launch(kernel, 2)
        return sorted(kernel.device_caches)

    same_as_triton(driver, scenario)


@pytest.mark.nvidia
def test_another_active_driver_gets_the_launch(driver):
    stock = triton.runtime.driver.active
    fastlaunch.install()
    kernel, ours = warm(), triton.runtime.driver.active
    triton.runtime.driver.set_active(stock)
    launch(kernel)
    assert "another driver is active" in fastlaunch.status().reason and total("fast") == 1
    triton.runtime.driver.set_active(ours)
    launch(kernel)
    assert total("fast") == 2 and len(set(driver.take())) == 1
    assert fastlaunch.stats(kernel).left == {"another driver is active (CudaDriver)": 1}


@pytest.mark.parametrize(
    "where", ["kernel", "runtime", "new runtime", "compilation", "casts", "casts environment", "casts putenv"]
)
def test_knobs_enter_the_key(driver, monkeypatch, where):
    if where.startswith("casts") and not versions.HAS_CASTS_KNOB:
        pytest.skip("needs Triton 3.9")

    def scenario():
        kernel = warm()
        first = launch(kernel)
        with monkeypatch.context() as patch:
            if where == "new runtime":
                patch.setattr(knobs, "runtime", knobs.runtime.copy())
            if where == "compilation":
                patch.setattr(knobs.compilation, "instrumentation_mode", "other")
            elif where == "casts":
                patch.setitem(vars(knobs.compilation), "fpsan_homomorphic_casts", True)
            elif where == "casts environment":
                patch.setenv("TRITON_FPSAN_HOMOMORPHIC_CASTS", "1")
            elif where == "casts putenv":
                os.putenv("TRITON_FPSAN_HOMOMORPHIC_CASTS", "1")
            else:
                patch.setattr(kernel if where == "kernel" else knobs.runtime, "debug", True)
            changed = launch(kernel, 2)
        os.unsetenv("TRITON_FPSAN_HOMOMORPHIC_CASTS")
        return changed is not first, launch(kernel) is first

    assert same_as_triton(driver, scenario)[0] == (True, True)


def test_an_attribute_set_by_specialized_bytecode_is_noticed(driver):
    def scenario():
        kernel, tile, tiled = triton.jit(add), descriptor(), triton.jit(anything)
        for step in range(200):
            kernel.debug, tile.shape = step % 3 == 0, [16 + step, 64]
            yield launch(kernel).metadata.debug
            tiled[(1,)](tile)

    same_as_triton(driver, lambda: list(scenario()))


@pytest.mark.skipif(not versions.CALLS_STAGES_HOOK_PER_LAUNCH, reason="needs Triton 3.7")
def test_the_stages_hook_enters_the_key(driver, monkeypatch):
    def scenario():
        kernel, calls = warm(), []
        with monkeypatch.context() as patch:
            for name in "aabba":
                hook = functools.partial(lambda *args, name: calls.append(len(args)) or (name, name), name=name)
                patch.setattr(knobs.runtime, "add_stages_inspection_hook", hook)
                launch(kernel)
        return len(kernel.device_caches[0][0]), calls.count(0)  # the others depend on the disk cache

    assert same_as_triton(driver, scenario)[0][0] == 3


@pytest.mark.parametrize(
    ("change", "raises"),
    [
        (lambda scope: scope.update(SCALE=tl.constexpr(3)), True),
        (lambda scope: setattr(scope["SCALE"], "value", 3), True),
        (lambda scope: scope["SIZES"].value.append(1), True),
        (lambda scope: scope.pop("SCALE"), True),
        (lambda scope: scope.update(SCALE=tl.constexpr(2)), False),
    ],
)
def test_a_changed_global(driver, change, raises):
    def scenario():
        scope = {"SCALE": tl.constexpr(2), "SIZES": tl.constexpr([4])}
        kernel = made_from("out", "tl.store(out, SCALE + len(SIZES))", scope)
        for _ in range(3):
            kernel[(1,)](OUT)
        change(scope)
        if not raises:
            return kernel[(1,)](OUT).name
        errors = [error_of(lambda: kernel[(1,)](OUT)), error_of(lambda: kernel.warmup(OUT, grid=(1,)))]
        return [(type(error), str(error).partition(", from")[0]) for error in errors]

    same_as_triton(driver, scenario, fast=2 + (not raises))


def test_globals_are_taken_again_after_a_rehash(driver):
    def scenario():
        scope = {"SCALE": tl.constexpr(2)}
        kernel = made_from("out", "tl.store(out, SCALE)", scope)
        for value in (2, 3):
            scope["SCALE"], kernel.hash = tl.constexpr(value), None
            kernel.device_caches.clear()
            kernel[(1,)](OUT)
            kernel[(1,)](OUT)

    same_as_triton(driver, scenario)


def test_edited_source_follows_tritons_cache(driver):
    def scenario():
        inner = made_from("out", "tl.store(out, 1)")
        outer = made_from("out, INNER: tl.constexpr", "INNER(out)")
        for step in range(3):
            if step == 1:
                inner._unsafe_update_src(inner.src.replace("1", "2"))
            if step == 2:
                inner.device_caches.clear()
            for _ in range(2):
                inner[(1,)](OUT)
                outer[(1,)](OUT, inner)

    assert len({launch.binary for launch in same_as_triton(driver, scenario)[1]}) >= 2


def test_a_kernel_that_cannot_load_keeps_failing(driver, monkeypatch):
    def scenario():
        kernel = warm()
        with monkeypatch.context() as patch:
            patch.setattr(triton.compiler.compiler, "max_shared_mem", lambda device: -1)
            return [type(error_of(lambda: launch(kernel, num_warps=1))) for _ in range(3)]

    assert same_as_triton(driver, scenario, left=True)[0] == [triton.OutOfResources] * 3


@pytest.mark.parametrize("what", ["_run", "run", "function", "packed_metadata"])
def test_an_edited_compiled_kernel(driver, monkeypatch, what):
    def scenario():
        kernel, seen = warm(), []
        compiled, other = launch(kernel), launch(kernel, BLOCK=64)
        with monkeypatch.context() as patch:
            if what == "run":
                patch.setattr(CompiledKernel, "run", property(lambda self: lambda *args: seen.append(args[:3])))
            else:
                new = {"_run": lambda *args: seen.append(args[:3]), "function": other.function}
                patch.setattr(compiled, what, new.get(what, (4, 1, 1024)))
            launch(kernel, 2)
            compiled[(1, 1, 1)](X, Y, OUT, 5, 128)
        launch(kernel)
        return seen

    same_as_triton(driver, scenario, left=True)


@pytest.mark.parametrize("where", ["class", "instance", "subclass"])
def test_a_replaced_run_sees_every_launch(fast, monkeypatch, where):
    kernel, seen, original = warm(), [], JITFunction.run

    def recorder(self, *args, **kwargs):
        seen.append((args, kwargs))
        return original(self, *args, **kwargs)

    with monkeypatch.context() as patch:
        if where == "subclass":
            patch.setattr(kernel, "__class__", type("Recording", (JITFunction,), {"run": recorder}))
        elif where == "instance":
            patch.setitem(vars(kernel), "run", functools.partial(recorder, kernel))
        else:
            patch.setattr(JITFunction, "run", recorder)
        launch(kernel, 2, num_warps=4)
    launch(kernel)
    assert seen == [((X, Y, OUT, 5), {"grid": (1,), "warmup": False, "num_warps": 4})] * 2
    assert total("fast") == 3


def test_a_copy_of_a_kernel_has_its_own_state(fast):
    kernel = warm()
    other = copy.copy(kernel)
    other.debug = True
    assert launch(other).metadata.debug and not launch(kernel).metadata.debug


def test_state_that_changes_during_compilation_poisons_nothing(fast):
    kernel = triton.jit(add)
    moving = type("Moving", (), {"dtype": tl.float32, "reads": 0})()

    def data_ptr():
        moving.reads += 1
        return 0x1004 if moving.reads == 1 else 0x1000

    moving.data_ptr = data_ptr
    aligned = kernel[(1,)](moving, Y, OUT, 5)
    moving.data_ptr = lambda: 0x1004
    assert kernel[(1,)](moving, Y, OUT, 5) is not aligned


def test_warmup_and_preload_fill_the_cache_that_launches_use(driver, monkeypatch):
    def scenario():
        kernel, saved = triton.jit(add), []
        with monkeypatch.context() as patch:
            patch.setattr(
                knobs.runtime, "jit_cache_hook", lambda compile, **_: saved.append(compile["specialization_data"])
            )
            warmed = kernel.warmup(X, Y, OUT, 5, grid=(1,))
        untouched = warmed.module is None and not driver.launches
        again = triton.jit(add)
        preloaded = again.preload(saved[0])
        return untouched, launch(kernel, 2) is warmed, launch(again, 2) is preloaded

    assert same_as_triton(driver, scenario, fast=2)[0] == (True, True, True)


def test_asynchronous_compilation(driver):
    def scenario():
        kernel = triton.jit(add)
        with ThreadPoolExecutor(2) as pool, triton.AsyncCompileMode(pool):
            kernel.warmup(X, Y, OUT, 5, BLOCK=64, grid=(1,))
            launch(kernel, 2, BLOCK=64)
            launch(kernel, 2)
        return type(launch(kernel)), type(launch(kernel, BLOCK=64))

    same_as_triton(driver, scenario, fast=4)


@pytest.mark.nvidia
def test_the_device_is_tritons_where_the_context_is_anothers(driver):
    """As after `torch.empty(1, device="cuda:1")` in a new process."""

    def scenario():
        kernel = triton.jit(add)
        driver.set_stream(0x50, device=0)
        driver.set_stream(0x51, device=1)
        driver.set_device(1)
        driver.set_pending_device(0)
        compiled = launch(kernel, 3)
        compiled[(1, 1, 1)](X, Y, OUT, 5, 128)
        return list(kernel.device_caches)

    devices, launches = same_as_triton(driver, scenario, fast=3)
    prepared = fastlaunch.prepare(triton.jit(add), X, Y, OUT, 5)
    prepared[(1,)](X, Y, OUT, 5)
    prepared.bind((1,), X, Y, OUT, 5)()
    assert devices == [0] and {(each.device, each.stream) for each in launches + driver.take()} == {(1, 0x50)}


@pytest.mark.parametrize("owner", ["kernel", "runtime knobs", "compilation knobs", "hook chain", "tuner", "config"])
def test_a_whole_new_instance_dict_is_noticed(driver, owner):
    def scenario():
        kernel, hooked = tuned(configs=[triton.Config({"BLOCK": 64})]), []
        target, change = {
            "kernel": (kernel.fn, {"debug": True}),
            "runtime knobs": (knobs.runtime, {"debug": True}),
            "compilation knobs": (knobs.compilation, {"instrumentation_mode": "other"}),
            "hook chain": (knobs.runtime.launch_enter_hook, {"calls": [lambda metadata: hooked.append(1)]}),
            "tuner": (kernel, {"configs": [triton.Config({"BLOCK": 32})]}),
            "config": (kernel.configs[0], {"num_warps": 8}),
        }[owner]
        first, old = launch(kernel, 4), target.__dict__
        target.__dict__ = old | change
        try:
            changed = launch(kernel, 4) is not first or hooked == [1] * 4
        finally:
            target.__dict__ = old
        return changed, launch(kernel) is first

    assert same_as_triton(driver, scenario)[0] == (True, True)


def test_a_class_that_has_changed_too_often_for_versions_is_still_watched(fast):
    base = type("Base", (triton.JITFunction,), {})
    subclass, seen = type("Sub", (base,), {}), []
    kernel = subclass(add)
    for count in range(1100):
        subclass.count = count
        launch(kernel)
    launch(kernel, 3)
    base.run = lambda *args, **kwargs: seen.append(1)
    launch(kernel)
    assert seen == [1] and total("fast") == 1102
