"""Changes that come after many replays, when the guards look only at a few words of memory."""

import warnings

import pytest
import torch

import fastlaunch

from graphing import floats, mixed, new, same_as_plain
from nets import calls


@pytest.mark.parametrize(
    "change",
    [
        lambda names: names.add(5),
        lambda names: names.discard(1),
        lambda names: (names.discard(1), names.add(5)),
        lambda names: (names.discard(1), names.add(9)),  # in the same place
        lambda names: (names.update(range(100)), names.intersection_update({3, 5})),
    ],
)
def test_the_members_of_a_set_are_followed(change):
    def program(wrap):
        model = torch.nn.Module()
        model.names = {1, 2}
        step = wrap(lambda x: mixed(x, x, float(sum(model.names))))
        for call in range(10):
            if call == 5:
                change(model.names)
            yield step(new())

    same_as_plain(program, replays=7)


@pytest.mark.parametrize("at_first", [True, False])
@pytest.mark.parametrize("kind", ["new", "once trained", "view"])
def test_a_weights_need_for_gradients_is_followed(kind, at_first):
    def program(wrap):
        leaf = floats().requires_grad_(kind == "once trained")
        weight = leaf[:] if kind == "view" else leaf
        step = wrap(lambda x: x + weight * weight.requires_grad)
        with torch.no_grad():
            for call in range(10):
                leaf.requires_grad_((call < 5) == at_first)
                yield step(floats())

    same_as_plain(program, replays=7)


@pytest.mark.parametrize(
    ("getter", "setter", "value"),
    [
        (torch.backends.cuda.preferred_blas_library,) * 2 + ("cublaslt",),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"),
    ],
)
def test_a_flag_that_picks_kernels_has_the_call_recorded_again(getter, setter, value):
    def program(wrap):
        step, before = wrap(lambda x: x @ x), getter()
        try:
            for call in range(10):
                if call == 5:
                    setter(value)
                yield step(floats(64, 64))
        finally:
            setter(before)

    same_as_plain(program, replays=7)


@pytest.mark.parametrize("action", ["default", "ignore"])
def test_a_warning_that_is_not_shown_is_replayed_until_the_filters_change(action):
    def warns(x):
        warnings.warn("an old spelling", FutureWarning, stacklevel=1)
        return x + 1

    def program(wrap):
        step = wrap(warns)
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter(action)
            yield [step(floats()) for _ in range(5)], len(shown)
            warnings.simplefilter("always")
            yield [step(floats()) for _ in range(5)], len(shown)
            warnings.simplefilter("error")
            with pytest.raises(FutureWarning):
                step(floats())

    same_as_plain(program, replays=3)


def test_a_warning_that_names_the_caller_does_not_end_replays():
    def warns(x):
        warnings.warn("an old spelling", FutureWarning, stacklevel=2)
        return x + 1

    with warnings.catch_warnings(record=True):
        warnings.simplefilter("default")
        same_as_plain(lambda wrap: calls(wrap(warns), 6))


def test_an_operator_that_torch_runs_with_a_triton_kernel_is_one_step(driver):
    """torch does this on CUDA for some operators. Here the CPU's `bmm` gets such a kernel."""
    registry = pytest.importorskip("torch._native.registry")
    from torch._native.ops.bmm_outer_product import triton_impl, triton_kernels

    key, step = ("aten", "bmm", "CPU"), fastlaunch.graph(lambda a, b: a @ b)
    registry.register_op_override("triton", *key, triton_impl._is_outer_product, triton_kernels.bmm_outer_product)
    registry._register_overrides_from_graph(*key, registry._graphs[key])
    try:
        for _ in range(6):
            step(floats(2, 8, 1), floats(2, 1, 4))
    finally:
        registry._register_overrides_from_graph(*key, [])
    counts = fastlaunch.stats(step)
    assert counts.fast == counts.kernels > 0 and any("bmm" in launch.name for launch in driver.take()), counts
    a, b = floats(2, 8, 1), floats(2, 1, 4)
    assert torch.equal(step(a, b), a @ b) and fastlaunch.stats(step).misses == counts.misses + 1
