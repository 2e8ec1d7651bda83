"""Prepared Triton kernels."""

import contextvars
import copy
import functools
import weakref

import pytest
import triton
import triton.language as tl
from triton import Config, knobs
from triton.experimental import gluon
from triton.runtime.jit import JITFunction

import fastlaunch
from fastlaunch.testing import Buffer

import features
from binaries import loaded_modules
from oracle import total
from samples import OUT, X, Y, add, anything, copy_tile, copy_with_device_descriptor, descriptor, made_from, tuned


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def memory(size, address=0x40000):
    return fastlaunch.pointer(address, "u8", shape=[size])


def test_each_launch_gets_the_variant_that_triton_would_pick(driver):
    kernel = triton.jit(add)
    handle = fastlaunch.prepare(kernel, X, Y, OUT, 1024, BLOCK=64, num_warps=2)
    assert driver.take() == [] and not kernel.device_caches and not fastlaunch.status()
    calls = [
        (X, Y, OUT, 1024),
        (X, Y, OUT, 1),
        (X, Y, OUT, 33),
        (X, Y, OUT, 2**33),
        (Buffer(tl.float32, 4), Y, OUT, 16),
    ]
    for args in [*calls, (Buffer(tl.float16), Y, OUT, 16)] * 2:
        assert handle[grid](*args) is None
        kernel[grid](*args, BLOCK=64, num_warps=2)
        ours, theirs = driver.take()
        assert ours == theirs
    assert total("fast") == 6


@pytest.mark.parametrize("installed", [False, True])
def test_spellings(driver, installed):
    if installed:
        fastlaunch.install()
    kernel = made_from("a, SIZE: tl.constexpr, b, c=7, FLAG: tl.constexpr = True")
    kernel[(1,)](X, 64, 5)
    handles = [fastlaunch.prepare(kernel, X, 64, 5), fastlaunch.prepare(kernel, X, b=5, SIZE=64, c=3)]
    for handle in handles:
        handle[(1,)](X, 5)
        handle[(1,)](X, 5, 7)
        handle[(1,)](b=5, c=7, a=X)
        assert handle.signature == {"a": "*fp32", "b": "i32", "c": "i32"}
    assert len(driver.launches) == 7 and len(set(driver.launches)) == 1


@pytest.mark.skipif(not features.HAS_STAR_PARAMETERS, reason="needs Triton 3.8")
def test_a_star_parameter(driver):
    kernel = made_from("first, *rest")
    handle = fastlaunch.prepare(kernel, X, 5)
    for args in [(X,), (X, 5), (X, Y, 0.5, 7)]:
        handle[(1,)](*args)
        kernel[(1,)](*args)
        assert len(set(driver.take())) == 1


@pytest.mark.skipif(not features.HAS_STAR_PARAMETERS, reason="needs Triton 3.8")
@pytest.mark.parametrize(
    ("parameters", "example", "ours", "theirs"),
    [
        ("first, *rest, SIZE: tl.constexpr = 4", (X, 5, 6, 7), (X, 8, 9), (X, 8, 9)),
        ("first, *rest", (X,), (X, 8, 9), (X, 8, 9)),
        ("first, SIZE: tl.constexpr = 4, *rest", (X,), (X, 8, 9), (X, 4, 8, 9)),
        ("first, *SIZES: tl.constexpr", (X, 5, 6), (X,), (X, 5, 6)),
    ],
)
def test_a_star_parameter_beside_constexprs(driver, parameters, example, ours, theirs):
    kernel = made_from(parameters)
    handle = fastlaunch.prepare(kernel, *example)
    for _ in range(2):
        handle[(1,)](*ours)
    kernel[(1,)](*theirs)
    assert total("fast") == 1
    assert len(set(driver.take())) == 1


@pytest.mark.parametrize("parameters", ["a, A: tl.constexpr, b: tl.float32", "A: tl.constexpr, a, b: tl.float32"])
def test_fixed_values_reach_the_grid_and_leave_the_others_keyed(driver, parameters):
    kernel, fixed = made_from(f"{parameters}, B: tl.constexpr"), {"A": 3, "B": (tl.int8, 2), "num_warps": 2}
    handle = fastlaunch.prepare(kernel, a=16, b=0.5, **fixed)
    for a, b in [(16, 0.5), (1, 2.0), (X, 3), (16, 1.5)] * 2:
        for target, more in [(handle, {}), (kernel, fixed)]:
            target[lambda meta: (meta["A"], meta["B"][1])](a=a, b=b, **more)
        ours, theirs = driver.take()
        assert ours == theirs and ours.grid == (3, 2, 1)
    assert total("fast") == 5


def test_a_fixed_function_that_is_edited_is_compiled_again(driver):
    function = made_from("", "return 1")
    kernel = made_from("out, F: tl.constexpr", "tl.store(out, F())")
    handle, launches = fastlaunch.prepare(kernel, X, function), []
    for _ in range(2):
        handle[(1,)](X)
        handle[(1,)](X)
        kernel[(1,)](X, function)
        (launch,) = set(driver.take())
        launches.append(launch)
        function._unsafe_update_src(function.src.replace("1", "2"))
    assert launches[0] != launches[1] and total("fast") == 2


def test_a_heuristic_may_replace_a_fixed_value(driver):
    kernel = triton.heuristics({"BLOCK": lambda args: args["n"]})(triton.jit(add))
    handle = fastlaunch.prepare(kernel, X, Y, OUT, 16, BLOCK=8)
    for n in (16, 32, 16):
        handle[(1,)](X, Y, OUT, n)
        assert handle.options["BLOCK"] == n
    assert total("fast") == 1


def test_gluon_and_descriptors(driver):
    for kernel, args in [(gluon.jit(anything), (X,)), (triton.jit(copy_tile), (descriptor(), descriptor(0x2000)))]:
        fastlaunch.prepare(kernel, *args)[(1,)](*args)
        kernel[(1,)](*args)
        assert len(set(driver.take())) == 1


def test_heuristics_run_on_every_launch(driver):
    kernel = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})(triton.jit(add))
    handle = fastlaunch.prepare(kernel, X, Y, OUT, 50)
    for n in (50, 500, 50):
        handle[(1,)](X, Y, OUT, n)
        assert handle.options["BLOCK"] == triton.next_power_of_2(n)
        kernel[(1,)](X, Y, OUT, n)
        assert len(set(driver.take())) == 1


def test_with_a_grid_it_launches_only_to_tune(driver):
    out = fastlaunch.pointer(0x8000, "fp32", shape=[1000])
    kernel = tuned(best=1, reset_to_zero=["out"], restore_value=["out"])
    handle = fastlaunch.prepare(kernel, X, Y, out, 1000, grid=grid)
    assert [launch.grid[0] for launch in driver.take()] == [16, 4] and handle.options["num_warps"] == 8
    assert (driver.calls["cuMemsetD8Async"], driver.calls["cuMemcpyAsync"]) == (3, 4)
    handle[grid](X, Y, out, 1000)
    assert len(driver.take()) == 1 and len(kernel.timed) == 2


def test_without_a_grid_it_tunes_at_the_first_launch_of_each_key(driver):
    kernel = tuned(best=1)
    handle = fastlaunch.prepare(kernel, X, Y, OUT, 1000)
    with pytest.raises(RuntimeError, match="add: not tuned yet"):
        _ = handle.ptx
    for n in (1000, 1000, 2000):
        handle[grid](X, Y, OUT, n, stream=0x50)
    assert [launch.stream for launch in driver.take()] == [0, 0, 0x50, 0x50, 0, 0, 0x50] and ".entry add" in handle.ptx


def test_it_starts_neither_tritons_driver_nor_a_compiler(python, tmp_path):
    source = """
        import fastlaunch.testing
        driver = fastlaunch.testing.start()
        from samples import *
        hide_torch()
        configs = [triton.Config({"BLOCK": size}) for size in (64, 128)]
        kernel = triton.autotune(configs, ["n"], cache_results=True)(triton.jit(add))
        with fastlaunch.prepare(kernel, X, Y, OUT, 5) as handle:
            handle[(1,)](X, Y, OUT, 5)
        kept = fastlaunch.prepare(kernel, X, Y, OUT, 5)
        assert triton.runtime.driver._active is None and driver.calls["cuModuleUnload"] == 2
    """
    assert "Error" not in python(source, CC="/bin/false", TRITON_CACHE_DIR=str(tmp_path / "cache")).stderr


def test_properties(driver):
    handle = fastlaunch.prepare(triton.jit(add), X, Y, OUT, 5, BLOCK=64, num_warps=8)
    compiled = triton.jit(add)[(1,)](X, Y, OUT, 5, BLOCK=64, num_warps=8)
    assert (handle.ptx, handle.cubin) == (compiled.asm["ptx"], compiled.asm["cubin"])
    assert (handle.registers, handle.spills, handle.shared_memory) == (compiled.n_regs, compiled.n_spills, 0)
    assert (handle.blocks_per_multiprocessor, handle.occupancy, handle.workspace_size((9,))) == (8, 1.0, 0)
    assert (handle.options["BLOCK"], handle.options["num_warps"]) == (64, 8)
    assert repr(handle) == "<fastlaunch kernel add(x, y, out, n)>"


def test_close(driver):
    before = loaded_modules(driver)
    with fastlaunch.prepare(triton.jit(add), X, Y, OUT, 5) as handle:
        saved = handle[(1,)]
        saved(X, Y, OUT, 16)
        assert len(driver.modules) == before + 2
    assert len(driver.modules) == before and handle.closed
    handle.close()
    for use in (lambda: saved(X, Y, OUT, 5), lambda: handle.bind((1,), X, Y, OUT, 5), lambda: handle.cubin):
        with pytest.raises(RuntimeError, match="add: the kernel has been closed"):
            use()
    assert len(driver.take()) == 1


def test_workspace(driver):
    handle = fastlaunch.prepare(triton.jit(copy_with_device_descriptor), X, OUT, 64)
    size = handle.workspace_size((4, 2))
    assert size == 8 * 256 == handle.workspace_size(lambda meta: (meta["rows"] // 8,))
    handle[(4, 2)](X, OUT, 64, workspace=memory(size))
    handle.bind((4, 2), X, OUT, 64, workspace=memory(size))()
    assert [launch.integer(3) for launch in driver.take()] == [0x40000] * 2
    for workspace, kind, words in [
        (memory(size - 1), ValueError, "too small: it has 2047 bytes, and this grid needs 2048"),
        (memory(size, 0x40010), ValueError, "aligned to 128"),
        (fastlaunch.pointer(0x40000, "u8"), TypeError, "size is unknown"),
        (5, TypeError, "expected an array"),
        (None, RuntimeError, "no allocator"),
    ]:
        with pytest.raises(kind, match=words):
            handle[(4, 2)](X, OUT, 64, workspace=workspace)
    assert driver.take() == []


def test_a_bound_launch_without_a_workspace_asks_the_allocator_each_time(driver):
    scratch = iter([memory(256, 0x1000 * index) for index in range(1, 4)])
    triton.set_allocator(lambda *_: next(scratch))
    bound = fastlaunch.prepare(triton.jit(copy_with_device_descriptor), X, OUT, 64).bind((1,), X, OUT, 64)
    bound()
    bound()
    triton.set_allocator(triton.runtime._allocation._NULL_ALLOCATOR)
    assert [launch.integer(3) for launch in driver.take()] == [0x2000, 0x3000]


def test_bind_packs_once_and_follows_the_current_stream(driver):
    handle, asked = fastlaunch.prepare(triton.jit(add), X, Y, OUT, 5), []
    bound = handle.bind(lambda meta: asked.append(None) or (3,), X, Y, OUT, n=7)
    fixed = handle.bind((3,), X, Y, OUT, 7, stream=0x60)
    assert driver.take() == [] and total("fast") == 0
    for stream in (0, 0x50):
        with driver.on_stream(stream):
            bound()
            handle[(3,)](X, Y, OUT, 7)
            fixed()
        ours, plain, pinned = driver.take()
        assert ours == plain and (ours.stream, pinned.stream) == (stream, 0x60)
    assert len(asked) == 1
    with pytest.raises(TypeError, match="takes no arguments"):
        bound(X)
    handle.bind((0,), X, Y, OUT, 7)()
    assert driver.take() == []


def test_bind_keeps_its_tensors_and_refuses_one_that_has_moved(driver, torch):
    tensor, buffer = torch.empty(8), Buffer(tl.float32)
    handle = fastlaunch.prepare(triton.jit(anything), (tensor, buffer))
    bound, kept = handle.bind((1,), (tensor, buffer)), weakref.ref(tensor)
    del tensor
    bound()
    buffer.address += 16
    with pytest.raises(RuntimeError, match="anything: an array has moved"):
        bound()
    buffer.address -= 16
    kept().set_(torch.empty(8))
    with pytest.raises(RuntimeError, match="anything: an array has moved"):
        bound()
    del bound
    assert len(driver.take()) == 1 and kept() is None


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, fastlaunch.pointer, lambda tensor: (1, (tensor,))])
@pytest.mark.parametrize("subclass", [False, True])
@pytest.mark.parametrize("change", ["dtype", "shape", "storage"])
def test_bind_refuses_a_tensor_that_has_changed_at_the_same_address(driver, torch, wrap, subclass, change):
    block = bytearray(256)
    tensor = torch.frombuffer(block, dtype=torch.float32)
    tensor = tensor.as_subclass(type("Subclass", (torch.Tensor,), {})) if subclass else tensor
    address, original = tensor.data_ptr(), tensor.data
    bound = fastlaunch.prepare(triton.jit(anything), wrap(tensor)).bind((1,), wrap(tensor))
    bound()
    if change == "storage":  # as after `untyped_storage().resize_`: the same shape over less memory
        smaller = torch.frombuffer(block, dtype=torch.float32, count=8)
        tensor.data = smaller.as_strided((64,), (0,))
    else:
        tensor.data = tensor.data.view(torch.int32) if change == "dtype" else tensor.data[:8]
    assert tensor.data_ptr() == address
    with pytest.raises(RuntimeError, match="anything: an array has changed its dtype or extent"):
        bound()
    tensor.data = original
    bound()
    assert len(driver.take()) == 2


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("hook", ["config", "pre-run"])
def test_a_bound_launch_runs_the_hooks_that_triton_runs(driver, hook, when):
    events, kernel = [], tuned()
    driver.on_launch = lambda launch: events.append("launch")
    handle = fastlaunch.prepare(kernel, X, Y, OUT, 5, grid=grid)
    bound = handle.bind(grid, X, Y, OUT, 5)
    if hook == "config":
        kernel.configs[0].pre_hook = lambda arguments: events.append(arguments["out"])
    else:
        kernel.fn.add_pre_run_hook(lambda *args, **_: events.append(args[2]))
    events.clear()
    bound = handle.bind(grid, X, Y, OUT, 5) if when == "before" else bound
    for _ in range(3):
        bound()
    ours, events[:] = list(events), []
    for _ in range(3):
        kernel[grid](X, Y, OUT, 5)
    assert ours == events == [OUT, "launch"] * 3 and total("fast") >= 3


def test_a_bound_launch_runs_heuristics_and_overrides_of_run(driver):
    state, seen = {"BLOCK": 64}, []
    kernel = triton.heuristics({"BLOCK": lambda args: state["BLOCK"]})(triton.jit(add))
    bound = fastlaunch.prepare(kernel, X, Y, OUT, 256).bind(grid, X, Y, OUT, 256)
    for state["BLOCK"] in (64, 128, 64):
        bound()
        kernel[grid](X, Y, OUT, 256)
        assert len(set(driver.take())) == 1

    class Logged(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            seen.append(None)
            return super().run(*args, **kwargs)

    kernel = tuned(configs=[Config({"BLOCK": 64})])
    kernel.__class__ = Logged
    bound = fastlaunch.prepare(kernel, X, Y, OUT, 256).bind(grid, X, Y, OUT, 256)
    seen.clear()
    bound()
    bound()
    assert len(seen) == len(driver.take()) == 2


def test_a_bound_launch_notices_a_changed_global_or_knob(driver, monkeypatch):
    namespace = {"SCALE": tl.constexpr(2)}
    kernel = made_from("out", "tl.store(out, SCALE); tl.device_assert(tl.load(out) > 0)", namespace)
    bound = fastlaunch.prepare(kernel, X).bind((1,), X)
    for debug in (False, True):
        monkeypatch.setattr(knobs.runtime, "debug", debug)
        bound()
        kernel[(1,)](X)
    assert driver.launches[0] == driver.launches[1] != driver.launches[2] == driver.launches[3]
    monkeypatch.setattr(knobs.runtime, "debug", False)
    namespace["SCALE"] = tl.constexpr(3)
    with pytest.raises(RuntimeError, match="Global variable SCALE has changed"):
        bound()


def test_launch_hooks_see_prepared_and_bound_launches(driver, monkeypatch):
    handle, seen = fastlaunch.prepare(triton.jit(add), X, Y, OUT, 5), []
    monkeypatch.setattr(knobs.runtime, "launch_enter_hook", lambda metadata: seen.append(metadata.get()["name"]))
    bound = handle.bind((1,), X, Y, OUT, 5)
    assert seen == []
    handle[(1,)](X, Y, OUT, 5)
    bound()
    assert seen == ["add", "add"]


def test_a_kernels_own_parameter_may_be_named_workspace(driver):
    fastlaunch.prepare(made_from("workspace, n"), X, 5)[(1,)](workspace=Y, n=5, stream=0x50)
    assert (driver.launches[0].integer(0), driver.launches[0].stream) == (Y.address, 0x50)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda handle: handle[(1,)](X, Y, OUT), "add: missing a required argument: 'n'"),
        (lambda handle: handle[(1,)](X, Y, OUT, 5, 64), "add: too many"),
        (lambda handle: handle[(1,)](X, Y, OUT, 5, BLOCK=64), "add: .*'BLOCK'"),
        (lambda handle: handle[(1,)](X, "y", OUT, 5), "add: argument 'y'"),
        (lambda handle: handle[(1,)](X, Y, OUT, 5, stream="default"), "add: argument 'stream'"),
        (lambda handle: handle[1](X, Y, OUT, 5), "add: grid"),
        (lambda handle: fastlaunch.prepare(add, X, Y, OUT, 5), "expected a @triton.jit"),
        (lambda handle: fastlaunch.prepare(triton.jit(add), X, Y), "add: missing a required argument: 'out'"),
        (lambda handle: fastlaunch.prepare(triton.jit(anything), X, Y), "anything: too many positional"),
        (lambda handle: fastlaunch.prepare(tuned(configs=[Config({})]), X, Y, OUT, "5"), "add: argument 'n'"),
    ],
)
def test_bad_input(driver, use, words):
    handle = fastlaunch.prepare(triton.jit(add), X, Y, OUT, 5)
    with pytest.raises(TypeError, match=words):
        use(handle)
    handle[(1,)](X, Y, OUT, 5)
    assert len(driver.take()) == 1


def wrapped_as_it_is(kernel):
    inner = kernel.run
    kernel.run = lambda *args, **kwargs: inner(*args, **kwargs)
    return kernel


def hooked(**options):
    return tuned(configs=[Config({"BLOCK": size}, pre_hook=lambda _: None) for size in (16, 32)], best=1, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: triton.heuristics({"BLOCK": lambda args: 32})(triton.jit(add)),
        hooked,
        lambda: wrapped_as_it_is(hooked()),
        lambda: triton.heuristics({"launch_pdl": lambda args: False})(hooked()),
    ],
)
def test_bind_works_out_the_grid_once_if_each_call_is_a_whole_launch(driver, make):
    handle, listed = fastlaunch.prepare(make(), X, Y, OUT, 64), [7]
    bound = [handle.bind(lambda meta: (n // meta["BLOCK"],), X, Y, OUT, n=64) for n in (64, 128)]  # noqa: B023
    bound.append(handle.bind(listed, X, Y, OUT, 64))
    listed[0] = 9
    for fire in bound * 2:
        fire()
    assert [launch.grid[0] for launch in driver.take()[-6:]] == [2, 4, 7] * 2


def test_bind_fixes_the_grid_and_its_edits_for_a_kernel_with_scratch(driver):
    def program():
        triton.set_allocator(lambda *_: Buffer(tl.int8))
        handle = fastlaunch.prepare(triton.jit(copy_with_device_descriptor), X, OUT, 32)
        bound = [handle.bind(lambda meta: meta.update(rows=n) or (n // 16,), X, OUT, 16) for n in (32, 64)]  # noqa: B023
        for fire in bound * 2:
            fire()

    contextvars.copy_context().run(program)
    assert [(launch.grid[0], launch.integer(2)) for launch in driver.take()] == [(2, 32), (4, 64)] * 2


def test_bind_fixes_a_descriptor_and_the_grid_follows_the_block_that_a_hook_gives_it(driver):
    def set_block(arguments):
        arguments["source"].block_shape = arguments["out"].block_shape = [32, 32]

    def tiles(meta):
        return (meta["source"].shape[0] // meta["source"].block_shape[0],)

    kernel, tile = tuned(copy_tile, [Config({}, pre_hook=set_block)], key=()), descriptor()
    bound = fastlaunch.prepare(kernel, descriptor(), descriptor()).bind(tiles, tile, tile)
    tile.shape[0] = 32
    bound()
    bound()
    kernel[tiles](descriptor(), descriptor())
    assert len(driver.launches) == 3 and len(set(driver.launches)) == 1


def widened(run, *args, grid, **kwargs):
    return run(*args, grid=(2 * grid[0],), **{**kwargs, "num_warps": 8})


class Wide(JITFunction):
    def run(self, *args, **kwargs):
        return widened(super().run, *args, **kwargs)


def wrapped(kernel):
    inner = kernel.run
    kernel.run = lambda *args, **kwargs: widened(inner, *args, **kwargs)
    return kernel


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Wide(add),
        lambda: tuned(Wide(add)),
        lambda: wrapped(triton.jit(add)),
        lambda: wrapped(wrapped(Wide(add))),
        lambda: wrapped(triton.heuristics({"BLOCK": lambda _: 64})(triton.jit(add))),
        lambda: tuned(wrapped(triton.jit(add))),
    ],
)
def test_an_overridden_run_is_called_and_may_replace_the_grid(driver, make, installed):
    with driver.on_stream(0x70):
        make()[(1,)](X, Y, OUT, 5)
    expected = driver.take()[-1]
    if installed:
        fastlaunch.install()
    handle = fastlaunch.prepare(make(), X, Y, OUT, 5, grid=(1,))
    driver.take()
    bound = handle.bind((1,), X, Y, OUT, 5, stream=0x70)
    for _ in range(2):
        handle[(1,)](X, Y, OUT, 5, stream=0x70)
        bound()
    assert driver.take() == [expected] * 4 and expected.block[0] == 256


def test_a_bound_launch_with_an_overridden_run_takes_a_bare_address(driver):
    raw = fastlaunch.pointer(0x1000, "fp32")
    bound = fastlaunch.prepare(wrapped_as_it_is(triton.jit(add)), raw, Y, OUT, 5).bind(
        lambda meta: (len(meta),), raw, Y, OUT, 5
    )
    bound()
    bound()
    assert [launch.grid[0] for launch in driver.take()] == [5, 5]


def test_a_tuner_whose_run_was_wrapped_on_the_instance(driver):
    kernel = wrapped_as_it_is(tuned())
    handle = fastlaunch.prepare(kernel, X, Y, OUT, 5)
    for _ in range(2):
        handle[(1,)](X, Y, OUT, 5, stream=0x70)
    assert [launch.stream for launch in driver.take()] == [0, 0, 0x70, 0x70] and not kernel.fn.device_caches


def test_a_run_that_goes_straight_to_tritons_takes_a_stream_only_with_the_drop_in(driver):
    kernel = triton.jit(add)
    kernel.run = functools.partial(kernel.run, num_warps=8)
    with fastlaunch.prepare(kernel, X, Y, OUT, 5) as handle:
        handle.bind((1,), X, Y, OUT, 5)()
        with pytest.raises(RuntimeError, match="add: its `run` went straight to Triton's"):
            handle[(1,)](X, Y, OUT, 5, stream=0x70)
        fastlaunch.install()
        handle[(1,)](X, Y, OUT, 5, stream=0x70)
    kernel[(1,)](X, Y, OUT, 5)
    assert [(launch.stream, launch.block[0]) for launch in driver.take()] == [(0, 256), (0, 256), (0x70, 256), (0, 256)]


@pytest.mark.parametrize("installed", [False, True])
def test_every_callback_sees_the_callers_grid(driver, installed):
    def see(given, *_, **__):
        seen.append(given["grid"])
        return 2

    if installed:
        fastlaunch.install()
    seen, configs = [], [Config({"BLOCK": size}, pre_hook=see) for size in (64, 128)]
    pruning = {"early_config_prune": lambda configs, _, **given: configs[: see(given)]}
    inner = triton.heuristics({"num_stages": see})(triton.jit(add))
    tuner = tuned(inner, configs, prune_configs_by=pruning, pre_hook=see, post_hook=see)
    kernel = triton.heuristics({"maxnreg": lambda args: 32 * see(args), "launch_pdl": lambda _: False})(tuner)
    handle = fastlaunch.prepare(kernel, X, Y, OUT, 64, grid=(2,))
    for n in (64, 64, 128, 128):
        handle[(2,)](X, Y, OUT, n, stream=0x70)
    assert set(seen) == {(2,)} and [launch.stream for launch in driver.take()].count(0x70) == 4


def test_copies_share_a_kernel(driver):
    handle = fastlaunch.prepare(triton.jit(add), X, Y, OUT, 5)
    for held in (handle, handle[(1,)], handle[grid]):
        assert copy.copy(held) is copy.deepcopy(held) is held


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, fastlaunch.pointer, lambda tensor: (1, (tensor,))])
def test_the_bound_launch_of_a_copied_model_uses_the_copys_tensors(driver, torch, wrap):
    model, kernel, raw = torch.nn.Linear(2, 2), made_from("a, b, c"), fastlaunch.pointer(0x40000, "u8")
    handle = fastlaunch.prepare(kernel, wrap(model.weight), raw, model.bias)
    model.fire = handle.bind(lambda _: (3,), wrap(model.weight), raw, c=model.bias)
    for each in (model, copy.deepcopy(model), copy.copy(model)):
        each.fire()
        each.fire()
        kernel[(3,)](wrap(each.weight), raw, each.bias)
        assert len(set(driver.take())) == 1


def test_a_bound_launch_on_another_device_names_the_device(driver):
    bound = fastlaunch.prepare(triton.jit(add), X, Y, OUT, 5).bind((1,), X, Y, OUT, 5)
    driver.set_device(1)
    with pytest.raises(RuntimeError, match="add, which was bound on device 0, while device 1 is current"):
        bound()
    driver.set_device(0)
    bound()
    assert len(driver.take()) == 1


def test_close_unloads_a_kernel_whose_bound_launch_is_still_in_scope(driver):
    before = loaded_modules(driver)
    with fastlaunch.prepare(triton.jit(add), X, Y, OUT, 5) as handle:
        bound = handle.bind((1,), X, Y, OUT, 5)
        bound()
        bound()
    assert len(driver.modules) == before
    for each in (bound, copy.deepcopy(bound)):
        with pytest.raises(RuntimeError, match="closed"):
            each()
