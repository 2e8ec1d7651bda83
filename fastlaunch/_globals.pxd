cimport cython
from libc.stdint cimport uint64_t

from fastlaunch._cpython cimport PyObject


@cython.final
cdef class Globals:
    cdef uint64_t version  # of the `used_global_vals` that `variables` was made from
    cdef list variables
    cdef int check(self, PyObject* used) except -1
