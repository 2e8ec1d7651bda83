"""Add one line, and change nothing else."""

import torch
import triton
import triton.language as tl

import fastlaunch

fastlaunch.install()


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)


x, y, out = (torch.randn(5000, device="cuda") for _ in range(3))
for _ in range(100):
    add[(triton.cdiv(5000, 1024),)](x, y, out, 5000, BLOCK=1024)

assert torch.equal(out, x + y)
print(fastlaunch.status(), fastlaunch.stats(add))
