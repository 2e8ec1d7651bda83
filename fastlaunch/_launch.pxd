cimport cython
from libc.stdint cimport int64_t, uint64_t

from fastlaunch._cpython cimport PyObject
from fastlaunch._cuda cimport LaunchAttribute, LaunchConfig
from fastlaunch._pack cimport Layout, Packing

cdef enum:
    MAX_ATTRIBUTES = 5


@cython.final
cdef class Scratch:
    cdef readonly object size, alignment  # per block
    cdef object allocators
    cdef object get(self, blocks, stream, workspace, name)


@cython.final
cdef class Target:
    cdef LaunchAttribute attributes[MAX_ATTRIBUTES]
    cdef LaunchConfig config  # all but the grid and the stream
    cdef void* function
    cdef int64_t ctas  # blocks along x for each program
    cdef int device
    cdef readonly Layout layout
    cdef readonly bint has_scratch
    cdef int hidden
    cdef readonly Scratch scratch, profile_scratch  # None if not needed


# A grid, with what a prepared kernel's caller says beside it. Triton's wrappers hand it down unopened.
@cython.final
cdef class Placed:
    cdef readonly object grid
    cdef void* stream
    cdef bint has_stream
    cdef bint chosen  # the caller named the stream, and so answers for other libraries' current streams
    cdef object home  # the array home that gave the stream
    cdef object workspace  # called with the size, the alignment and the kernel's name; gives the scratch array
    cdef object sink  # if not None, is handed the launch as a Packed instead of its being made


# One launch. The references are borrowed.
cdef struct Request:
    int64_t grid[3]
    void* stream
    PyObject* placed  # or NULL
    PyObject* metadata
    PyObject* enter_hook  # NULL, or called with `metadata`
    PyObject* exit_hook
    PyObject* owner  # keeps the function loaded


@cython.final
cdef class Packed:
    cdef readonly Target target
    cdef LaunchConfig config
    cdef Packing packing
    cdef void* space
    cdef public list arrays
    cdef readonly object owner
    cdef int retarget(self, Py_ssize_t index, uint64_t address, bint is_map) except -1


cdef int read_grid(grid, int64_t* out, name) except -1
cdef int read_dimensions(PyObject** values, int64_t* out, name) except -1
cdef int launch(Target target, Request* request, PyObject** values, Py_ssize_t count) except -1
cdef int fire(Target target, LaunchConfig* config, void** params) except -1
cdef bint is_intercepted() noexcept
cdef void* stream_of(home) except? NULL
