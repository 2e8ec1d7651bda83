"""Other launchers, on the same cubin. None of them specializes or dispatches. Each needs a GPU, and is optional."""

import importlib.util
import os
import shutil
from pathlib import Path

from fastlaunch.bench.comparison import Contender, loop


def inductor(compiled, names, namespace):
    import torch
    from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel

    compiled._cubin_path = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    static = StaticallyLaunchedCudaKernel(compiled)
    static.load_kernel(torch.cuda.current_device())
    scope = {**namespace, "static": static, "stream": torch._C._cuda_getCurrentRawStream}
    return loop(f"static.run(1, 1, 1, stream(0), {', '.join(names)})", scope)


def cuda_core(compiled, names, namespace):
    import numpy as np
    from cuda.core import Device, LaunchConfig, ObjectCode, launch

    Device().set_current()
    scope = {
        **namespace,
        "launch": launch,
        "code": (code := ObjectCode.from_cubin(compiled.kernel)),
        "function": code.get_kernel(compiled.name),
        "config": LaunchConfig(grid=1, block=32 * compiled.metadata.num_warps),
        "stream": Device().default_stream,
    }
    scope |= {name: np.int32(scope[name]) for name in names if isinstance(scope[name], int)}
    arguments = [name if isinstance(namespace[name], int) else f"{name}.data_ptr()" for name in names]
    return loop(f"launch(stream, config, function, {', '.join(arguments)}, 0, 0)", scope)


def tvm_ffi(compiled, names, namespace):
    from tvm_ffi import cpp

    tensors = [name for name in names if not isinstance(namespace[name], int)]
    source = f"""
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/cuda/cubin_launcher.h>
static const unsigned char image[] __attribute__((aligned(16))) = {{{", ".join(map(str, compiled.kernel))}}};
void run({", ".join(("tvm::ffi::TensorView " if name in tensors else "int32_t ") + name for name in names)}) {{
    static auto* module = new tvm::ffi::CubinModule(image);
    static auto kernel = module->GetKernel("{compiled.name}");
    void *none = nullptr, {", ".join(f"*{name}_data = {name}.data_ptr()" for name in tensors)};
    void* params[] = {{{", ".join("&" + name + "_data" * (name in tensors) for name in names)}, &none, &none}};
    auto stream = static_cast<tvm::ffi::cuda_api::StreamHandle>(TVMFFIEnvGetStream(kDLCUDA, out.device().device_id));
    TVM_FFI_CHECK_CUBIN_LAUNCHER_CUDA_ERROR(
        kernel.Launch(params, tvm::ffi::dim3(1), tvm::ffi::dim3({32 * compiled.metadata.num_warps}), stream));
}}
"""
    toolkit = Path(os.path.realpath(shutil.which("nvcc"))).parents[1]
    module = cpp.load_inline(
        f"peer{len(names)}",
        cpp_sources=source,
        functions="run",
        extra_cflags=["-DTVM_FFI_CUBIN_LAUNCHER_USE_DRIVER_API=1"],
        extra_include_paths=[str(toolkit / "include")],
        extra_ldflags=[f"-L{toolkit}/lib64", f"-L{toolkit}/lib64/stubs", "-lcuda", "-lcudart"],
    )
    return loop(f"run({', '.join(names)})", {**namespace, "module": module, "run": module.run})


def add_to(comparison):
    """Add each peer that is installed, for a case of tensors and ints."""
    available = {
        "inductor": (inductor, True),
        "cuda.core": (cuda_core, importlib.util.find_spec("cuda.core")),
        "tvm-ffi": (tvm_ffi, importlib.util.find_spec("tvm_ffi") and shutil.which("nvcc")),
    }
    for name, (make, is_installed) in available.items():
        if is_installed:
            comparison.contenders[name] = Contender(
                make(comparison.packed.owner, comparison.case.arguments.split(", "), comparison.namespace)
            )
    comparison.check()
