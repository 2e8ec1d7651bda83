"""Create, ask for the workspace, execute and close: a kernel with device-side descriptors. Needs Hopper or later."""

import torch
import triton
import triton.language as tl

import fastlaunch


@triton.jit
def double(x, out, rows, COLUMNS: tl.constexpr, ROWS: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [rows, COLUMNS], [COLUMNS, 1], [ROWS, COLUMNS])
    target = tl.make_tensor_descriptor(out, [rows, COLUMNS], [COLUMNS, 1], [ROWS, COLUMNS])
    at = [tl.program_id(0) * ROWS, 0]
    target.store(at, 2 * source.load(at))


x = torch.randn(1000, 64, device="cuda")
out = torch.empty_like(x)
grid = (triton.cdiv(1000, 32),)

kernel = fastlaunch.prepare(double, x, out, 1000, COLUMNS=64, ROWS=32)
workspace = torch.empty(kernel.workspace_size(grid), dtype=torch.uint8, device="cuda")
for _ in range(3):
    kernel[grid](x, out, 1000, workspace=workspace)
kernel.close()

assert torch.equal(out, 2 * x)
print(f"{workspace.numel()} bytes of workspace")
