cimport cython
from libc.stdint cimport uint8_t, uint64_t

from fastlaunch._cpython cimport PyObject
from fastlaunch._cuda cimport TENSOR_MAP_BYTES
from fastlaunch._frame cimport Frame
from fastlaunch._tensormap cimport MAP_STRIDE


# How to pack one argument or tuple element.
cdef struct Slot:
    uint8_t kind
    uint8_t size  # in bytes
    uint8_t element  # that an array must have, or 0 for any
    int detail  # the length of a tuple, or the index of a template


# The parameters of one launch while they are packed. Lives on the stack.
cdef struct Packing:
    void** params  # what the driver takes: a pointer to each parameter
    uint64_t* cells  # one per parameter; only little-endian machines run CUDA
    char* maps  # where the next tensor map goes
    Py_ssize_t count
    Slot* slot  # the next one
    Frame* frame  # keeps the arrays that have a stream of their own
    PyObject* arrays  # NULL, or a list that is given (parameter index, array, address, is a tensor map)


@cython.final
cdef class Layout:
    cdef readonly str name
    cdef Slot* slots
    cdef list labels, templates
    cdef readonly list sizes  # of the parameters
    cdef Py_ssize_t arguments, required  # constexprs at the end may be left out
    cdef Py_ssize_t most
    cdef Py_ssize_t parameters, maps
    cdef int pack(self, Packing* packing, PyObject** values, Py_ssize_t count) except -1


cdef int pack_pointer(Packing* packing, PyObject* value, int element) except -1


cdef inline size_t space_for(Layout layout) noexcept:
    return 16 * layout.parameters + (MAP_STRIDE * layout.maps + TENSOR_MAP_BYTES if layout.maps else 0)


cdef inline void begin(Packing* packing, Layout layout, void* space) noexcept:
    packing.params = <void**>space
    packing.cells = <uint64_t*>space + layout.parameters
    packing.maps = <char*>((<size_t>(packing.cells + layout.parameters) + TENSOR_MAP_BYTES - 1) & -TENSOR_MAP_BYTES)
    packing.count = 0
    packing.slot = layout.slots
