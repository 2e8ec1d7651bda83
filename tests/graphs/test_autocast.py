"""Autocast's cache of the weights that it has cast."""

import pytest
import torch

from fastlaunch.graphs import autocast

from graphing import DEVICE, floats, same_as_plain
from nets import calls, linear


def low_precision(**options):
    return torch.autocast(DEVICE[0], torch.bfloat16, **options)


def calls_between_writes(step, model):
    for _ in range(6):
        yield step(floats(2, 8))
        model.weight.add_(1)


@pytest.mark.parametrize("case", ["cached", "not cached", "frozen", "inference"])
def test_a_call_inside_a_block(case):
    def program(wrap):
        model = linear().requires_grad_(case != "frozen")
        mode = torch.inference_mode if case == "inference" else torch.no_grad
        with mode(), low_precision(cache_enabled=case != "not cached"):
            yield from calls_between_writes(wrap(model), model)

    is_cached = case == "cached" or (case == "inference" and autocast._caches_in_inference_mode())
    same_as_plain(program, replays="cache_enabled=False" if is_cached else 4)


@torch.no_grad()
def test_a_call_with_its_own_block_is_replayed_only_outside_of_others():
    def program(wrap):
        def step(x):
            with low_precision():
                return model(x)

        model, step = linear(), wrap(step)
        yield from calls_between_writes(step, model)
        with low_precision(enabled=False):
            yield from calls_between_writes(step, model)
        yield from calls_between_writes(step, model)

    same_as_plain(program, replays=10)


@torch.no_grad()
def test_a_call_that_writes_a_weight_between_two_uses():
    def program(wrap):
        def step(x):
            with low_precision():
                first = model(x)
                model.weight.add_(1)
                return first, model(x)

        model = linear()
        yield calls(wrap(step))

    same_as_plain(program, replays="a weight that the call writes")
