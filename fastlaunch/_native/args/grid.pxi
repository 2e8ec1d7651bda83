# Read a grid.

cdef inline bint is_int_grid(PyObject* grid) noexcept:
    cdef Py_ssize_t i
    if Py_TYPE(grid) != &PyTuple_Type:
        return False
    for i in range(Py_SIZE(grid)):
        if not is_small_int(tuple_items(grid)[i]):
            return False
    return True


cdef inline bint is_same_grid(PyObject* known, PyObject* grid) noexcept:
    """Whether `kernel[known]` can be handed out again for `kernel[grid]`. `known` is a tuple of ints, or None."""
    cdef Py_ssize_t i
    if known == grid or known == Py_None or not is_int_grid(grid) or Py_SIZE(known) != Py_SIZE(grid):
        return known == grid != Py_None
    for i in range(Py_SIZE(grid)):
        if small_int(tuple_items(grid)[i]) != small_int(tuple_items(known)[i]):
            return False
    return True


cdef inline int read_grid(PyObject* grid, int64_t* out, PyObject* name) except -1:
    """One to three dimensions; as in Triton, a fourth is ignored."""
    cdef Py_ssize_t i
    out[1] = out[2] = 1
    if likely(Py_TYPE(grid) == &PyTuple_Type and 1 <= Py_SIZE(grid) <= 3):
        for i in range(Py_SIZE(grid)):
            if unlikely(not is_small_int(tuple_items(grid)[i])):
                break
            out[i] = small_int(tuple_items(grid)[i])
        else:
            return 0
    return read_any_grid(<object>grid, out, <object>name)


cdef int read_any_grid(grid, int64_t* out, name) except -1:
    try:
        size = len(grid)
        padded = (grid[0], grid[1] if size > 1 else 1, grid[2] if size > 2 else 1)
    except Exception as error:
        raise errors.bad_grid(error, name, grid)
    return read_dimensions(tuple_items(<PyObject*>padded), out, name)


cdef int read_dimensions(PyObject** values, int64_t* out, name) except -1:
    cdef int i
    for i in range(3):
        out[i] = small_int(values[i]) if is_small_int(values[i]) else read_dimension(<object>values[i], name)
    return 0


cdef int64_t read_dimension(value, name) except? -1:
    try:
        dimension = read_int(<PyObject*>value)
        if not -INT32_MAX - 1 <= dimension <= INT32_MAX:
            raise OverflowError(f"{dimension} does not fit 32 bits")
        return dimension
    except Exception as error:
        raise errors.blame(error, name, grid=True)
