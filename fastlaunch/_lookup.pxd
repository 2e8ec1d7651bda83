cimport cython
from libc.stdint cimport uint64_t

from fastlaunch._cpython cimport PyObject
from fastlaunch._frame cimport Buffer


cdef class Entry:
    cdef bytes key
    cdef uint64_t hash
    cdef Entry next


@cython.final
cdef class Table:
    cdef list buckets  # a power of two of them, each a chain of entries
    cdef Py_ssize_t size
    cdef PyObject* find(self, Buffer* key) except? NULL
    cdef int put(self, Buffer* key, Entry entry) except -1
    cdef list entries(self)
    cdef int refill(self, list entries) except -1
