"""The warm path. Each file below has one subject.

They are compiled as one module, because the driver's call empties the processor's caches: what a launch costs is
mostly how much code it touches, and calls between modules cannot be inlined.
"""

import os
import sys
import threading

from fastlaunch import errors, torch_abi

cimport cython
from cpython.dict cimport PyDict_Copy
from cpython.float cimport PyFloat_AsDouble
from cpython.long cimport PyLong_AsLongLong, PyLong_AsLongLongAndOverflow, PyLong_AsUnsignedLongLong
from cpython.mem cimport PyMem_RawFree, PyMem_RawRealloc
from cpython.number cimport PyNumber_Index
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.tuple cimport PyTuple_New
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_GET_LENGTH, PyUnicode_KIND
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport getenv, qsort
from libc.string cimport memcmp, memcpy, memset

from fastlaunch._cpython cimport *  # no-cython-lint

# Groundwork
include "_frame.pyx"
include "_call.pyx"
include "_watch.pyx"
include "_blank.pyx"
include "_cuda.pyx"
include "_current.pyx"

# The steps of one launch
include "_bind.pyx"
include "_read.pyx"
include "_pointer.pyx"
include "_descriptor.pyx"
include "_key.pyx"
include "_lookup.pyx"
include "_tensormap.pyx"
include "_pack.pyx"
include "_grid.pyx"
include "_launch.pyx"
include "_ordering.pyx"
include "_packed.pyx"

# The drop-in
include "_knobs.pyx"
include "_globals.pyx"
include "_launcher.pyx"
include "_layer.pyx"
include "_dispatch.pyx"
include "_heuristics.pyx"
include "_autotuner.pyx"
include "_entry.pyx"

# Prepared kernels and graphs
include "_arrays.pyx"
include "_handle.pyx"
include "_bound.pyx"
include "_replay.pyx"
include "_graph.pyx"
