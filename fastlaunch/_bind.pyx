"""Bind arguments to parameters, by a plan made once per call shape: the argument count and the keyword names."""

from cpython.mem cimport PyMem_Free, PyMem_Malloc

from fastlaunch._call cimport as_tuple
from fastlaunch._frame cimport hold

cdef enum:
    MAX_SHAPES = 256


cdef class Shape:
    """The base of anything that is planned per call shape."""

    cdef int take(self, Call* call, basis, list shapes) except -1:
        """Become the plan for calls like this one."""
        self.positional = call.positional
        self.names = as_tuple(call.names, call.keywords)
        self.has_grid = call.grid != NULL
        self.basis = basis
        shapes.append(self)
        del shapes[:-MAX_SHAPES]
        return 0


cdef PyObject* find_by_equality(list shapes, Call* call, PyObject* basis) except? NULL:
    cdef tuple names = as_tuple(call.names, call.keywords)
    cdef Shape shape
    for shape in shapes:
        if may_match(shape, call, basis) and shape.names == names:
            return <PyObject*>shape
    return NULL


cdef class Plan(Shape):
    """Where each value comes from.

    A source is an index into the call's values, a `slice` of its positional arguments, or a one-element tuple
    that holds a fixed value.
    """

    def __init__(self, list sources not None):
        cdef list defaults = []
        self.count, self.star = len(sources), -1
        self.sources = <Py_ssize_t*>PyMem_Malloc(self.count * sizeof(Py_ssize_t))
        if self.sources == NULL:
            raise MemoryError
        for index, source in enumerate(sources):
            if isinstance(source, slice):
                self.star = index
                source = (source.start,)
            if isinstance(source, tuple):
                defaults += source
                source = ~(len(defaults) - 1)
            self.sources[index] = source
        self.defaults = tuple(defaults)

    def __dealloc__(self):
        PyMem_Free(self.sources)

    cdef int bind(self, Frame* frame, Call* call, PyObject** bound) except -1:
        """Fill `bound` with references borrowed from the call, the plan and the frame."""
        cdef PyObject** defaults = items(self.defaults)
        cdef PyObject** values = call.values
        cdef Py_ssize_t* sources = self.sources
        cdef Py_ssize_t i, start
        for i in range(self.count):
            bound[i] = values[sources[i]] if sources[i] >= 0 else defaults[~sources[i]]
        if self.star >= 0:
            start = <object>bound[self.star]
            bound[self.star] = hold(frame, as_tuple(values + start, call.positional - start))
        return 0
