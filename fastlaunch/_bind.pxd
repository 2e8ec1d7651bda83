from libc.string cimport memcmp

from fastlaunch._call cimport Call
from fastlaunch._cpython cimport Py_SIZE, PyObject, items
from fastlaunch._frame cimport Frame

cdef enum:
    MAX_ARGUMENTS = 32764  # the driver's limit in bytes, so more can never be launched


cdef class Shape:
    cdef Py_ssize_t positional
    cdef tuple names
    cdef bint has_grid
    cdef object basis  # what else the plan was made from; compared by identity
    cdef int take(self, Call* call, basis, list shapes) except -1


cdef class Plan(Shape):
    cdef Py_ssize_t count
    cdef Py_ssize_t* sources  # per value: an index into the call's values, or ~index into `defaults`
    cdef tuple defaults
    cdef Py_ssize_t star  # the value that collects the surplus positional arguments, or -1
    cdef int bind(self, Frame* frame, Call* call, PyObject** bound) except -1


cdef PyObject* find_by_equality(list shapes, Call* call, PyObject* basis) except? NULL


cdef inline bint same_items(tuple expected, PyObject** given, Py_ssize_t count) noexcept:
    cdef PyObject** own = items(expected)
    if Py_SIZE(<PyObject*>expected) != count:
        return False
    return count == 0 or (own[0] == given[0] and (count == 1 or memcmp(own, given, count * sizeof(PyObject*)) == 0))


cdef inline bint may_match(Shape shape, Call* call, PyObject* basis) noexcept:
    return (shape.positional == call.positional and <PyObject*>shape.basis == basis
            and shape.has_grid == (call.grid != NULL))


cdef inline PyObject* find_shape(list shapes, Call* call, PyObject* basis) except? NULL:
    """The plan for calls spelled like this one, borrowed, or NULL. Names are nearly always interned."""
    cdef PyObject* shape
    cdef Py_ssize_t i
    for i in range(Py_SIZE(<PyObject*>shapes)):
        shape = items(shapes)[i]
        if may_match(<Shape>shape, call, basis) and same_items((<Shape>shape).names, call.names, call.keywords):
            return shape
    return find_by_equality(shapes, call, basis)
