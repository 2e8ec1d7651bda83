"""Digests of the Triton code that fastlaunch stands in for, by which a fork is told from the release it is named as.

Comments, docstrings and layout do not count. Run this module to print the digests of the installed Triton.
"""

import functools
import os
import re
import zlib
from collections.abc import Mapping, Sequence

import triton

# By file: the definitions, or None for all of it.
REPLACED = {
    "__init__.py": "cdiv next_power_of_2",
    "_utils.py": "validate_block_shape",
    "backends/nvidia/compiler.py": "CUDABackend.pack_metadata",
    "backends/nvidia/driver.c": None,
    "backends/nvidia/driver.py": "CudaUtils CudaLauncher CudaDriver.__init__ make_launcher make_tensordesc_arg",
    "compiler/compiler.py": "CompiledKernel.run CompiledKernel.launch_metadata CompiledKernel.__getitem__",
    "runtime/autotuner.py": "Autotuner.run Heuristics.run Config.all_kwargs",
    "runtime/jit.py": "KernelInterface.__getitem__ JITFunction.run JITFunction.create_binder compute_cache_key "
    "create_function_from_signature ConstexprFunction.__call__ TensorWrapper.data_ptr",
    "tools/tensor_descriptor.py": "TensorDescriptor",
}
# What matters only on AMD.
REPLACED_ON_HIP = {
    "backends/amd/compiler.py": "HIPBackend.pack_metadata HIPBackend.is_within_2gb "
    "HIPBackend.get_tensor_specialization",
    "backends/amd/driver.c": None,
    "backends/amd/driver.py": "HIPLauncher make_launcher make_tensordesc_arg expand_signature",
    "backends/driver.py": "decompose_descriptor _expand_descriptor",
}
Files = Mapping[str, str | None]
_PYTHON_PROSE = re.compile(r'(?s:\n *""".*?""")|#(?: .*|$)', re.MULTILINE)
_C_PROSE = re.compile(r"//.*|(?s:/\*.*?\*/)")


def _definition(source: str, name: str) -> str:
    """The text of a function, class or `Class.method`, with its overloads; empty if there is none."""
    for depth, part in enumerate(name.split(".")):
        margin = "\n" + "    " * depth
        heads = f"def {part}(", f"class {part}(", f"class {part}:"
        blocks = re.split(f"{margin}(?=def |class |@)", source)[1:]
        source = "".join(margin + block for block in blocks if block.startswith(heads))
    return source


@functools.cache
def _digest(file: str, names: str | None) -> str:
    try:
        with open(os.path.join(os.path.dirname(triton.__file__), file), encoding="utf-8") as opened:
            source = opened.read()
    except OSError:
        return "missing"
    if names is None:
        code = _C_PROSE.sub("", source)
    else:
        code = _PYTHON_PROSE.sub("", "".join(_definition(source, name) for name in names.split()))
    return f"{zlib.crc32(''.join(code.split()).encode()):08x}"


def installed(files: Files = REPLACED) -> str:
    """A digest for each file."""
    return " ".join(_digest(file, names) for file, names in files.items())


def differences(known: Sequence[str], files: Files = REPLACED) -> list[str]:
    """The files in which the installed Triton differs from the nearest of the known fingerprints."""
    ours = installed(files).split()
    pairs = (zip(files, ours, each.split(), strict=True) for each in known)
    return min(([file for file, found, wanted in pair if found != wanted] for pair in pairs), key=len)


if __name__ == "__main__":
    print(f"TESTED: {installed()}\nTESTED_ON_HIP: {installed(REPLACED_ON_HIP)}")
