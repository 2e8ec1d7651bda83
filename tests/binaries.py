"""Kernels that Triton did not compile. `saxpy` is y[i] += a * x[i]."""

import functools
import gc
import struct
import subprocess
import tempfile
from pathlib import Path

from triton import knobs

from fastlaunch.gpu import release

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


def _entry(symbol, *parameters):
    declared = ", ".join(f".param {text.format(f'p{index}')}" for index, text in enumerate(parameters))
    return f".visible .entry {symbol}({declared}) {{ ret; }}\n"


# Named as a C++ compiler names them. The kernels do nothing.
LIBRARY_PTX = (
    """
.version 8.0
.target sm_80
.address_size 64
.const .align 4 .b8 weights[20];
.global .align 4 .u32 counter = 7;
.visible .global .align 4 .b8 _ZN2ns5innerE[12] = {1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0};
"""
    + _entry("bump")
    + _entry("_Z4fillIfEvPT_S0_", ".u64 {}", ".f32 {}")
    + _entry("_Z4fillIjEvPT_S0_", ".u64 {}", ".u32 {}")
    + _entry("_ZN2ns4deepIfLj4EEEvPT_", ".u64 {}")
    + _entry("_Z4overPKi", ".u64 {}")
    + _entry("_Z4overPf6float3", ".u64 {}", ".align 4 .b8 {}[12]")
    + _entry("structs", ".align 4 .b8 {}[8]", ".align 8 .b8 {}[1000]", ".align 4 .b8 {}[12]", ".u32 {}")
    + _entry("scalars", ".u8 {}", ".b16 {}", ".u32 {}", ".f64 {}")
)


@functools.cache
def assemble(ptx, arch="sm_90"):
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        subprocess.run([knobs.nvidia.ptxas.path, f"-arch={arch}", source, "-o", cubin], check=True)
        return cubin.read_bytes()


def saxpy_cubin(arch="sm_90"):
    return assemble(PTX, arch)


def library_cubin():
    return assemble(LIBRARY_PTX)


def fatbin_of(cubin):
    entry = struct.pack("<HHIQ48x", 2, 0x101, 64, len(cubin)) + cubin
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entry)) + entry


def loaded_modules(driver):
    """How many there are, once all that has been dropped is unloaded."""
    gc.collect()
    release.flush()
    return len(driver.modules)
