"""What fastlaunch puts in place of Triton's objects offers all that those do."""

import copy
import functools
import inspect
import weakref

import pytest
import triton
from triton.backends.nvidia.driver import CudaLauncher
from triton.runtime import _allocation

import fastlaunch
from fastlaunch.triton_backend import versions

from oracle import same_as_triton, total
from samples import OUT, X, Y, add, copy_tile, descriptor, made_from, tuned

ARGS = X, Y, OUT, 5


def warm(kernel):
    for _ in range(2):
        compiled = kernel[(1,)](*ARGS)
    return compiled


def call_launch(compiled, *args, pdl=False, scratch=None):
    """`compiled.run.launch`, as Triton's own launcher calls it."""
    run, first = compiled.run, (2, 1, 1, 0x50, compiled.function, False, pdl)
    rest = compiled.packed_metadata, None, None, None
    if versions.HAS_GENERIC_LAUNCH:
        run.launch(*first, *rest, scratch, None, run.arg_annotations, run.kernel_signature, args)
    else:
        run.launch(*first, scratch, None, *rest, *args)


def test_the_launcher_has_every_attribute_of_tritons(driver):
    stock = warm(triton.jit(add)).run
    fastlaunch.install()
    ours = warm(triton.jit(add)).run
    assert type(ours) is not CudaLauncher and isinstance(ours, CudaLauncher) and not hasattr(ours, "absent")
    for name, value in vars(stock).items():
        assert getattr(ours, name) == value or name in ("launch", "arg_annotations")


def test_the_launchers_launch(driver):
    def scenario():
        plain, tiles = warm(triton.jit(add)), triton.jit(copy_tile)[(1,)](descriptor(), descriptor())
        nested = made_from("N: tl.constexpr, pair")[(1,)](3, (X, 7))
        for pdl in (False, True, False):
            call_launch(plain, *ARGS, 128, pdl=pdl, scratch=Y)
            call_launch(tiles, descriptor(), descriptor(0x2000), pdl=pdl)
            call_launch(nested, 3, (X, 7), pdl=pdl)

    same_as_triton(driver, scenario, fast=10)


@pytest.mark.parametrize("loaded_by_triton", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"launch_pdl": True},
        {"launch_cooperative_grid": True},
        {"global_scratch_size": 64, "global_scratch_align": 32},
        {"global_scratch_size": 64, "num_ctas": 2},
    ],
    ids=",".join,
)
def test_a_setting_of_a_warm_launcher_takes_effect(driver, settings, loaded_by_triton):
    def scenario():
        kernel, asked, was_installed = triton.jit(add), [], bool(fastlaunch.status())
        token = _allocation._allocator.set(lambda *request: asked.append(request) or Y)
        if loaded_by_triton:
            fastlaunch.uninstall()
        compiled = warm(kernel)
        before = {name: getattr(compiled.run, name) for name in settings}
        for values in (settings, before, settings):
            for name, value in values.items():
                setattr(compiled.run, name, value)
            if was_installed:
                fastlaunch.install()
            warm(kernel)
            compiled[(1, 1, 1)](*ARGS, 128)
        fastlaunch.uninstall()
        warm(kernel)
        _allocation._allocator.reset(token)
        return asked

    asked, launches = same_as_triton(driver, scenario, left=True)
    assert asked or launches[-1].attributes


@pytest.mark.parametrize("loaded_by_triton", [False, True])
def test_a_wrapper_around_the_launchers_launch_runs(driver, loaded_by_triton):
    def scenario():
        kernel, grids, was_installed = triton.jit(add), [], bool(fastlaunch.status())
        if loaded_by_triton:
            fastlaunch.uninstall()
        compiled = warm(kernel)
        launch = compiled.run.launch
        compiled.run.launch = lambda *args: grids.append(args[:3]) or launch(*args)
        if was_installed:
            fastlaunch.install()
        warm(kernel)
        compiled[(3, 1, 1)](*ARGS, 128)
        compiled.run.launch = launch
        warm(kernel)
        warm(triton.jit(add))
        return grids

    assert same_as_triton(driver, scenario, left=True)[0] == [(1, 1, 1), (1, 1, 1), (3, 1, 1)]


SUBSCRIPTED = {
    "kernel": lambda: triton.jit(add)[(2,)],
    "lambda grid": lambda: triton.jit(add)[lambda meta: (2,)],
    "autotuned": lambda: tuned()[(2,)],
    "compiled": lambda: warm(triton.jit(add))[(2, 1, 1)],
}


@pytest.mark.parametrize("kind", SUBSCRIPTED)
def test_what_a_subscript_gives_is_like_tritons_function(driver, kind):
    def scenario():
        launch, args = SUBSCRIPTED[kind](), (*ARGS, 128)[: 4 + (kind == "compiled")]
        launch.label = "mine"
        holder = type("Holder", (), {"launch": launch})()
        copies = copy.deepcopy({"launch": launch})["launch"], copy.copy(launch), weakref.ref(launch)()
        for each in (*copies, functools.wraps(launch)(lambda *args: launch(*args))):
            each(*args)
        closed_over = [type(cell.cell_contents).__name__ for cell in launch.__closure__]
        names = launch.__name__, launch.__qualname__, launch.label, str(inspect.signature(launch))
        return [each is launch for each in copies], holder.launch.__self__ is holder, closed_over, names

    same_as_triton(driver, scenario)
    assert total("fast") >= 3


def test_two_subscripts_share_nothing(fast):
    kernel = triton.jit(add)
    warm(kernel)
    first, second = kernel[(1,)], kernel[(1,)]
    assert first is not second
    second.label = "mine"
    del first, second
    assert not hasattr(kernel[(1,)], "label")


def test_a_module_that_holds_a_launch_can_be_deep_copied(driver, torch):
    def scenario():
        module = torch.nn.Linear(2, 2)
        module.launch = triton.jit(add)[(1,)]
        for each in (module, copy.deepcopy(module)):
            each.launch(*ARGS)

    same_as_triton(driver, scenario, fast=1)


def test_a_copy_of_a_launcher_has_attributes_of_its_own(driver):
    def scenario():
        compiled = warm(triton.jit(add))
        twin = copy.copy(compiled.run)
        twin.launch_pdl = True
        for run in (twin, compiled.run) * 2:
            run(1, 1, 1, 0, compiled.function, compiled.packed_metadata, None, None, None, *ARGS, 128)

    same_as_triton(driver, scenario)
