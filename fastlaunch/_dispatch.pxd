cimport cython

from fastlaunch._bind cimport Plan
from fastlaunch._call cimport Call
from fastlaunch._cpython cimport Memo, PyObject
from fastlaunch._frame cimport Frame
from fastlaunch._globals cimport Globals
from fastlaunch._launch cimport Request
from fastlaunch._launcher cimport Counters
from fastlaunch._lookup cimport Entry, Table


# The bound values are the parameters, then the options, then `grid` and `warmup` if they came as keywords.
@cython.final
cdef class KernelPlan(Plan):
    cdef Py_ssize_t parameters, keyed
    cdef bytes modes
    cdef tuple parameter_names
    cdef dict blank  # the parameter names, for a grid callable
    cdef dict spellings
    cdef Table table


# Holds only the way to a kernel in Triton's cache, so that it is freed when Triton drops it.
@cython.final
cdef class Variant(Entry):
    cdef object triton_key
    cdef object launcher
    cdef bint is_ours
    cdef Memo kernel_memo, run_memo


cdef struct Memos:
    Memo run, hooks, caches, device, debug, used


cdef class Dispatcher:
    cdef readonly object kernel
    cdef readonly Counters counters
    cdef bint prepared
    cdef readonly object refusal
    cdef list plans
    cdef Globals globals
    cdef Memos memos
    cdef long last_device
    cdef object dispatch(self, Call* call, PyObject* attributes)
    cdef object launch(self, KernelPlan plan, Call* call, Frame* frame, PyObject* attributes, int device,
                       Request* request)


cdef Dispatcher dispatcher_of(kernel, PyObject* attributes)
