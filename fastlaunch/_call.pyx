"""Calls that pass from layer to layer without a tuple or a dict being built."""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.tuple cimport PyTuple_New
from libc.string cimport memcpy

from fastlaunch import errors

from fastlaunch._cpython cimport (Py_False, Py_TPFLAGS_HAVE_VECTORCALL, Py_TYPE, PyDict_SetItem, PyObject_Vectorcall,
                                  PyVectorcall_Call, Type, incref)


cdef class Callable:
    """An object whose calls reach `call` by vectorcall, which Cython's `__call__` cannot do."""

    def __cinit__(self):
        cdef Type* cls = Py_TYPE(<PyObject*>self)
        self.vectorcall = <vectorcallfunc>enter
        cls.tp_vectorcall_offset = <char*>&self.vectorcall - <char*><PyObject*>self
        cls.tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL

    def __call__(self, *args, **kwargs):
        return PyVectorcall_Call(self, args, kwargs)

    cdef object call(self, Call* call):
        raise TypeError(f"{type(self).__name__} is not callable")


cdef object enter(Callable target, PyObject** args, size_t nargsf, PyObject* kwnames):
    cdef Call call
    describe(&call, args, nargsf, kwnames)
    return target.call(&call)


cdef tuple as_tuple(PyObject** values, Py_ssize_t count):
    cdef tuple result = PyTuple_New(count)
    cdef Py_ssize_t i
    for i in range(count):
        incref(values[i])
        items(result)[i] = values[i]
    return result


cdef dict keywords_of(Call* call):
    """The keywords that the call spells out."""
    cdef dict result = {}
    cdef Py_ssize_t i
    for i in range(call.keywords):
        PyDict_SetItem(result, call.names[i], call.values[call.positional + i])
    return result


cdef inline bint may_repeat(Call* call) noexcept:
    cdef Py_ssize_t i
    for i in range(call.keywords if call.grid != NULL else 0):
        if <object>call.names[i] is "grid" or <object>call.names[i] is "warmup":
            return True
    return call.merged


cdef object forward(function, PyObject* first, Call* call):
    """Make the call on any Python callable, with `first` (unless NULL) as an extra first argument."""
    cdef tuple names = as_tuple(call.names, call.keywords)
    if call.grid != NULL:
        names = ("grid", "warmup") + names
    if may_repeat(call):
        errors.refuse_repeats(getattr(function, "__name__", "run"), names)
    cdef Py_ssize_t positional = call.positional + (first != NULL)
    cdef PyObject** args = <PyObject**>PyMem_Malloc((positional + call.keywords + 2) * sizeof(PyObject*))
    if args == NULL:
        raise MemoryError
    cdef PyObject** keywords = args + positional
    try:
        args[0] = first
        memcpy(keywords - call.positional, call.values, call.positional * sizeof(PyObject*))
        if call.grid != NULL:
            keywords[0] = call.grid
            keywords[1] = Py_False
            keywords += 2
        memcpy(keywords, call.values + call.positional, call.keywords * sizeof(PyObject*))
        return PyObject_Vectorcall(function, args, positional, <PyObject*>names if names else NULL)
    finally:
        PyMem_Free(args)
