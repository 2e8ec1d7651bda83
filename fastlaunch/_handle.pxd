cimport cython

from fastlaunch._bind cimport Plan
from fastlaunch._call cimport Call
from fastlaunch._launcher cimport Counters


# The bound values are the inner call's, then `stream` and `workspace`.
@cython.final
cdef class HandlePlan(Plan):
    cdef Py_ssize_t inner_positional
    cdef tuple inner_names
    cdef tuple labels  # for each of the call's values: its parameter, or None if it cannot hold an array


cdef class Handle:
    cdef readonly str name
    cdef readonly bint closed
    cdef public object _latest  # the CompiledKernel that was prepared or last launched
    cdef object layers  # a Triton kernel's wrappers around a Dispatcher; None for a loaded binary
    cdef dict targets  # a loaded binary's (Target, module), by device
    cdef Counters counters
    cdef list plans
    cdef object invoke(self, grid, Call* call, sink)
