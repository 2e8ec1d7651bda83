"""A kernel built by nvcc, on torch tensors."""

import subprocess
import tempfile
from pathlib import Path

import torch

import fastlaunch

SOURCE = """
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""

with tempfile.TemporaryDirectory() as folder:
    source, cubin = Path(folder, "saxpy.cu"), Path(folder, "saxpy.cubin")
    source.write_text(SOURCE)
    subprocess.run(["nvcc", "-cubin", "-arch=native", source, "-o", cubin], check=True)
    saxpy = fastlaunch.load(cubin, "saxpy", signature=["fp32", "*fp32", "*fp32", "i32"], block=256)

x, y = torch.arange(1000.0, device="cuda"), torch.ones(1000, device="cuda")
saxpy[(4,)](2.0, x, y, 1000)
again = saxpy.bind((4,), 2.0, x, y, 1000)
again()

assert torch.equal(y, 1 + 4 * x)
print(y[:5])
