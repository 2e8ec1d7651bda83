# Read Python's numbers.

cdef inline bint is_scalar(PyObject* value) noexcept:
    return (Py_TYPE(value) == &PyLong_Type or Py_TYPE(value) == &PyFloat_Type or value == Py_None or value == Py_True
            or value == Py_False)


cdef inline int64_t read_int(PyObject* value) except? -1:
    return small_int(value) if is_small_int(value) else read_large_int(<object>value)


cdef int64_t read_large_int(value) except? -1:
    return PyLong_AsLongLong(value)


cdef uint64_t read_unsigned(value) except? -1:
    return PyLong_AsUnsignedLongLong(PyNumber_Index(value))
