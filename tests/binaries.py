"""A kernel that Triton did not compile: y[i] += a * x[i]."""

import functools
import subprocess
import tempfile
from pathlib import Path

from triton import knobs

SIGNATURE = ["fp32", "*fp32", "*fp32", "i32"]
PTX = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry saxpy(.param .f32 a, .param .u64 x, .param .u64 y, .param .u32 n) {
    .reg .pred %done;
    .reg .b32 %i, %block, %size, %thread, %count;
    .reg .b64 %from, %to;
    .reg .f32 %scale, %in, %sum;
    mov.u32 %block, %ctaid.x;
    mov.u32 %size, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.s32 %i, %block, %size, %thread;
    ld.param.u32 %count, [n];
    setp.ge.s32 %done, %i, %count;
    @%done ret;
    ld.param.f32 %scale, [a];
    ld.param.u64 %from, [x];
    ld.param.u64 %to, [y];
    mad.wide.s32 %from, %i, 4, %from;
    mad.wide.s32 %to, %i, 4, %to;
    ld.f32 %in, [%from];
    ld.f32 %sum, [%to];
    fma.rn.f32 %sum, %scale, %in, %sum;
    st.f32 [%to], %sum;
    ret;
}
"""


@functools.cache
def saxpy_cubin(arch="sm_90"):
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "saxpy.ptx"), Path(folder, "saxpy.cubin")
        source.write_text(PTX)
        subprocess.run([knobs.nvidia.ptxas.path, f"-arch={arch}", source, "-o", cubin], check=True)
        return cubin.read_bytes()
