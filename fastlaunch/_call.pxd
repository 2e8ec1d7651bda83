from fastlaunch._cpython cimport PyObject, PyVectorcall_NARGS, Py_SIZE, items, vectorcallfunc


# The arguments of one call. All are borrowed from the caller.
cdef struct Call:
    PyObject** values  # positional, then keyword
    Py_ssize_t positional
    PyObject** names
    Py_ssize_t keywords
    PyObject* grid  # if not NULL, stands for the leading keywords `grid=grid, warmup=False`
    bint merged  # keywords were joined from two sources, so a name may be there twice


cdef class Callable:
    cdef vectorcallfunc vectorcall
    cdef object call(self, Call* call)


cdef inline void describe(Call* call, PyObject** args, size_t nargsf, PyObject* kwnames) noexcept:
    call.values = args
    call.positional = PyVectorcall_NARGS(nargsf)
    call.names = items(<object>kwnames) if kwnames != NULL else NULL
    call.keywords = Py_SIZE(kwnames) if kwnames != NULL else 0
    call.grid = NULL
    call.merged = False


cdef tuple as_tuple(PyObject** values, Py_ssize_t count)
cdef dict keywords_of(Call* call)
cdef object forward(function, PyObject* first, Call* call)
