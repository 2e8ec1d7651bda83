from fastlaunch._cpython cimport PyObject


# What the arrays of one call say about streams.
cdef struct Survey:
    bint follows_torch  # an array goes by Triton's current stream
    PyObject* home  # of the first array that has one, or NULL; borrowed from the array


cdef object adopt(value, Survey* survey, int depth)
cdef void* read_stream(stream) except? NULL
