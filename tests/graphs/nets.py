"""Small models, and a way to call them."""

import pytest
import torch

from graphing import DEVICE, floats

needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def linear():
    return torch.nn.Linear(8, 8, device=DEVICE[0])


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = linear()

    def forward(self, x):
        return self.linear(x)


class Box:
    pass


@torch.no_grad()
def calls(function, count=4):
    return [function(floats(2, 8)) for _ in range(count)]
