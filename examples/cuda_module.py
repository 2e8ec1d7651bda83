"""Several kernels from one CUDA file, with constant memory, a template and a struct."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

import fastlaunch

SOURCE = """
__constant__ float weights[3];

template <class T> __global__ void fill(T* out, T value) { out[threadIdx.x] = value; }
template __global__ void fill<float>(float*, float);

__global__ void add_dot(float* out, float3 v) {
    out[threadIdx.x] += weights[0] * v.x + weights[1] * v.y + weights[2] * v.z;
}
"""
FLOAT3 = np.dtype([("x", "f4"), ("y", "f4"), ("z", "f4")])

with tempfile.TemporaryDirectory() as folder:
    source, cubin = Path(folder, "module.cu"), Path(folder, "module.cubin")
    source.write_text(SOURCE)
    subprocess.run(["nvcc", "-cubin", "-arch=native", source, "-o", cubin], check=True)
    module = fastlaunch.load_module(cubin)

fill = module.kernel("fill<float>", ["*fp32", "fp32"])
add_dot = module.kernel("add_dot", ["*fp32", FLOAT3])
module.variable("weights", np.float32).write([1, 10, 100])

out = torch.empty(64, device="cuda")
fill[(1,)](out, 0.5, block=64)
add_dot[(1,)](out, (1, 2, 3), block=64)

assert out.eq(321.5).all()
print(module.kernels, out[:2])
