# Calls that pass from layer to layer without a tuple or a dict being built.

# The arguments of one call. All are borrowed from the caller.
cdef struct Call:
    PyObject** values  # positional, then keyword
    Py_ssize_t positional
    PyObject** names
    Py_ssize_t keywords
    PyObject* grid  # if not NULL, stands for the leading keywords `grid=grid, warmup=False`
    int depth  # of wrappers passed so far
    bint merged  # keywords were joined from two sources, so a name may be there twice
    bint unchecked  # for other libraries' arrays: unless all arguments are plain, the dispatcher returns CHECK_FIRST


cdef inline void init_call(Call* call, PyObject** args, size_t nargsf, PyObject* kwnames) noexcept:
    call.values = args
    call.positional = PyVectorcall_NARGS(nargsf)
    call.names = tuple_items(kwnames) if kwnames != NULL else NULL
    call.keywords = Py_SIZE(kwnames) if kwnames != NULL else 0
    call.grid = NULL
    call.depth = call.merged = call.unchecked = 0


cdef inline Call call_of(tuple values, tuple names) noexcept:
    return Call(tuple_items(<PyObject*>values), Py_SIZE(<PyObject*>values) - Py_SIZE(<PyObject*>names),
                tuple_items(<PyObject*>names), Py_SIZE(<PyObject*>names), NULL, 0, False, False)


@cython.freelist(8)
cdef class Callable:
    """An object whose calls reach `call` by vectorcall, which Cython's `__call__` cannot do."""

    cdef vectorcallfunc vectorcall
    cdef object subject, grid  # declared here because only subclasses of this size can use the freelist

    def __cinit__(self):
        cdef Type* cls = Py_TYPE(<PyObject*>self)
        self.vectorcall = <vectorcallfunc>enter_callable
        cls.tp_vectorcall_offset = <char*>&self.vectorcall - <char*><PyObject*>self
        cls.tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL

    def __call__(self, *args, **kwargs):
        return PyVectorcall_Call(self, args, kwargs)

    cdef object call(self, Call* call):
        raise TypeError(f"{type(self).__name__} is not callable")


cdef object enter_callable(Callable callee, PyObject** args, size_t nargsf, PyObject* kwnames):
    cdef Call call
    init_call(&call, args, nargsf, kwnames)
    return callee.call(&call)


cdef tuple as_tuple(PyObject** values, Py_ssize_t count):
    cdef tuple result = PyTuple_New(count)
    cdef Py_ssize_t i
    for i in range(count):
        incref(values[i])
        tuple_items(<PyObject*>result)[i] = values[i]
    return result


cdef tuple positional_of(Call* call):
    return as_tuple(call.values, call.positional)


cdef tuple names_of(Call* call):
    return as_tuple(call.names, call.keywords)


cdef int put_items(dict target, PyObject** keys, PyObject** values, Py_ssize_t count) except -1:
    cdef Py_ssize_t i
    for i in range(count):
        PyDict_SetItem(target, keys[i], values[i])
    return 0


cdef dict keywords_of(Call* call):
    """The keywords that the call spells out."""
    cdef dict result = {}
    put_items(result, call.names, call.values + call.positional, call.keywords)
    return result


cdef inline bint may_repeat(Call* call) noexcept:
    cdef Py_ssize_t i
    for i in range(call.keywords if call.grid != NULL else 0):
        if <object>call.names[i] is "grid" or <object>call.names[i] is "warmup":
            return True
    return call.merged


cdef object forward(function, PyObject* first, Call* call):
    """Make the call on any Python callable, with `first` (unless NULL) as an extra first argument."""
    cdef tuple names = ("grid", "warmup") + names_of(call) if call.grid != NULL else names_of(call)
    if may_repeat(call):
        errors.refuse_repeats(getattr(function, "__name__", "run"), names)
    cdef Frame* frame = acquire_frame()
    cdef Words* args = &frame.call_buffer
    try:
        args.size = 0
        if first != NULL:
            put_word(args, <size_t>first)
        put_bytes(args, call.values, 8 * call.positional)
        if call.grid != NULL:
            put_word(args, <size_t>call.grid)
            put_word(args, <size_t>Py_False)
        put_bytes(args, call.values + call.positional, 8 * call.keywords)
        return PyObject_Vectorcall(function, <PyObject**>args.data, call.positional + (first != NULL),
                                   <PyObject*>names if names else NULL)
    finally:
        release_frame(frame)
