from libc.stdint cimport uint8_t

from fastlaunch._cpython cimport PyObject
from fastlaunch._frame cimport Frame


# What Triton looks at in a parameter. FOLD and ALIGN are bits.
cpdef enum Mode:
    TYPE_ONLY = 0
    FOLD = 1  # the integer 1 becomes a constant
    ALIGN = 2  # divisibility by 16
    SPECIALIZE = 3
    CONSTANT = 4
    IGNORE = 5


cdef int key_arguments(Frame* frame, PyObject** values, const uint8_t* modes, Py_ssize_t count) except -1
cdef int key_constant(Frame* frame, PyObject* value, int depth) except -1
cdef int check_depth(int depth) except -1
