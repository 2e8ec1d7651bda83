"""Builds the Cython core and the recording driver. Neither needs a CUDA toolkit."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

TRACE = os.environ.get("FASTLAUNCH_TRACE") == "1"  # line coverage of the Cython code

core = [
    Extension(
        f"fastlaunch.{source.stem}",
        [str(source)],
        define_macros=[("CYTHON_TRACE_NOGIL", "1"), ("CYTHON_USE_SYS_MONITORING", "0")] if TRACE else [],
        # Calls into the interpreter are much of a launch: -fno-plt takes a jump out of each.
        extra_compile_args=["-O2", "-g1", "-fno-plt"],
    )
    for source in sorted(Path("fastlaunch").glob("*.pyx"))
]
recording_driver = Extension(
    "fastlaunch.testing._libcuda",
    ["fastlaunch/testing/libcuda.c"],
    # Once it is loaded, dlopen("libcuda.so.1") finds it by this name.
    extra_link_args=["-Wl,-soname,libcuda.so.1"],
)
directives = {
    "language_level": 3,
    "auto_pickle": False,
    "linetrace": TRACE,
}

setup(
    ext_modules=[*cythonize(core, build_dir="build", compiler_directives=directives), recording_driver],
    options={"build_ext": {"parallel": os.cpu_count()}},
)
