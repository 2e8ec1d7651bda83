cimport cython
from libc.stdint cimport int64_t, uint64_t

from fastlaunch._cpython cimport PyObject
from fastlaunch._frame cimport Frame


# One parameter that points into a region: an argument, or memory that each replay allocates.
cdef struct Patch:
    Py_ssize_t launch, parameter, region
    int64_t offset
    bint is_map


@cython.final
cdef class Recording:
    cdef tuple launches
    cdef object executable
    cdef void* handle
    cdef void** nodes
    cdef Patch* patches  # in the order of the launches
    cdef Py_ssize_t patch_count, regions
    cdef uint64_t* addresses  # of the regions, as the graph has them now
    cdef bint in_doubt  # an update failed part of the way
    cdef cython.pymutex lock
    cdef tuple allocations, outside
    cdef bytes outside_key
    cdef object allocate, result
    cdef bint is_current(self, Frame* frame, bint grad) except -1
    cdef object replay(self, Frame* frame, void* stream)
    cdef int update(self, uint64_t* addresses) except -1


cdef int key_tensor(Frame* frame, PyObject* tensor, bint grad, uint64_t* span) except -1
