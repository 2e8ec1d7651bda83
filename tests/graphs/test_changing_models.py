"""Random walks over what can be done to a model and its cache between two calls."""

import copy
import dataclasses
import gc
import random

import pytest
import torch
from torch import nn

from graphing import DEVICE, floats, same_as_plain


@dataclasses.dataclass
class Cache:
    layers: list = dataclasses.field(default_factory=lambda: [floats(2, 8), floats(2, 8)])
    extra: dict = dataclasses.field(default_factory=dict)
    steps: int = 0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.shift = nn.ModuleList([linear(), linear()]), floats(8)

    def forward(self, x, cache):
        for at, layer in enumerate(self.layers):
            x = cache.layers[at] = cache.layers[at] * 0.5 + layer(x) + layer.weight.requires_grad
        cache.steps += 1
        return x + self.shift + self.shift.requires_grad + cache.extra.get("bias", 0.0), self.shift.is_leaf


def linear():
    return nn.Linear(8, 8, device=DEVICE[0])


def moves(model, caches, pick):
    base = floats(16)

    def join_autograd():
        model.shift = floats(8)
        with torch.enable_grad():
            model.shift.add_(floats(8).requires_grad_())

    return [
        lambda: pick([model, *model.layers]).requires_grad_(pick([False, True])),
        lambda: setattr(pick(model.layers).weight, "data", pick([floats(8, 8), floats(8, 8).t()])),
        lambda: torch.utils.swap_tensors(pick(model.layers).weight, nn.Parameter(floats(8, 8), pick([False, True]))),
        lambda: model.load_state_dict(Model().state_dict(), assign=pick([False, True])),
        lambda: model.double().float(),
        lambda: model.layers.__setitem__(0, pick([linear(), model.layers[1]])),
        lambda: setattr(model.layers[0], "weight", model.layers[1].weight),
        lambda: setattr(model, "shift", pick([floats(8), base[:8]])),
        lambda: base.requires_grad_(not base.requires_grad),
        join_autograd,
        caches.reverse,
        lambda: caches.insert(0, pick([Cache(), copy.copy(caches[0])])),
        lambda: caches[0].extra.update(bias=pick([1.0, floats(8)])),
        lambda: caches[0].layers.reverse(),
        gc.collect,
    ]


@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_a_model_that_keeps_being_changed(seed):
    def program(wrap):
        chance, model, caches = random.Random(seed), Model(), [Cache(), Cache()]
        step, chosen = wrap(model), chance.sample(moves(model, caches, chance.choice), 6)
        for _ in range(10):
            for _ in range(chance.choice([3, 5, 6])):
                yield step(floats(2, 8), caches[0]), list(caches[0].layers), caches[0].steps
            chance.choice(chosen)()

    same_as_plain(program)
