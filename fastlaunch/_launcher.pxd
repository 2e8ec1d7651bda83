cimport cython

from fastlaunch._call cimport Callable
from fastlaunch._cpython cimport Memo, PyObject
from fastlaunch._launch cimport Request, Target


@cython.final
cdef class Counters:
    cdef public long long fast, misses
    cdef readonly dict left, causes


cdef class Launcher(Callable):
    cdef public Counters counters
    cdef public str name
    cdef object function, packed_metadata  # what `target` was made for
    cdef Target target
    cdef Memo function_memo, packed_memo
    cdef Target target_for(self, PyObject* function, PyObject* packed_metadata)
    cdef int run(self, compiled, PyObject* attributes, grid, Request* request, PyObject** values,
                 Py_ssize_t count) except -1


cdef bint has_own_run(PyObject* compiled) noexcept
cdef object new_runner(compiled, grid)
