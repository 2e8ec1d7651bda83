"""Eight launches for the price of about one, with new tensors on every call."""

import torch
import triton
import triton.language as tl

import fastlaunch


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)


biases = [torch.full((4096,), float(layer), device="cuda") for layer in range(8)]


@fastlaunch.graph(strict=True)
def step(x):
    for bias in biases:
        x, previous = torch.empty_like(x), x
        add[(4,)](previous, bias, x, 4096, BLOCK=1024)
    return x


results = [step(torch.full((4096,), float(start), device="cuda")) for start in range(5)]
assert [result[0].item() for result in results] == [28, 29, 30, 31, 32]
print(fastlaunch.stats(step))
