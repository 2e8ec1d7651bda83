"""Builds the Cython core and the recording drivers. None needs a CUDA or ROCm toolkit."""

import os

from Cython.Build import cythonize
from setuptools import Extension, setup

TRACE = os.environ.get("FASTLAUNCH_TRACE") == "1"  # line coverage of the Cython code
QUICK = TRACE or os.environ.get("FASTLAUNCH_QUICK_BUILD") == "1"

core = Extension(
    "fastlaunch._launch",
    ["fastlaunch/_launch.pyx"],
    include_dirs=["fastlaunch/_native"],
    depends=["fastlaunch/_native/cpython.h"],
    define_macros=[("CYTHON_TRACE_NOGIL", "1"), ("CYTHON_USE_SYS_MONITORING", "0")] if TRACE else [],
    # Only what is declared inline is inlined, which keeps rare cases out of the warm path's cache lines.
    extra_compile_args=[
        "-O0" if QUICK else "-O2",
        "-g1",
        "-fno-plt",
        "-fno-inline-functions",
        "-fno-inline-functions-called-once",
        "-finline-limit=5000",
    ],
)
recording_driver = Extension(
    "fastlaunch.testing._libcuda",
    ["fastlaunch/testing/libcuda.c"],
    depends=["fastlaunch/testing/recording.h"],
    # Once it is loaded, dlopen("libcuda.so.1") finds it by this name.
    extra_link_args=["-Wl,-soname,libcuda.so.1"],
)
recording_hip = Extension(
    "fastlaunch.testing._libamdhip64", ["fastlaunch/testing/libamdhip64.c"], depends=recording_driver.depends
)
directives = {
    "language_level": 3,
    "auto_pickle": False,
    "linetrace": TRACE,
}

setup(
    ext_modules=[
        *cythonize([core], build_dir=None if TRACE else "build", compiler_directives=directives),
        recording_driver,
        recording_hip,
    ],
)
