# `TensorDescriptor(...)`. Through the interpreter, making one costs more than the launch that it is made for.

cdef object descriptor_class, describe_constructor, block_check
cdef dict descriptor_globals, block_check_globals
cdef Memo block_check_memo, most_elements_memo
cdef unsigned int described_version = 0  # of the class, when `constructor` was found
cdef Constructor constructor


@cython.final
cdef class Constructor:
    """An `__init__` that only stores its arguments and has them checked. `blank` has its defaults, or else None."""

    cdef object function, code, defaults
    cdef dict blank
    cdef tuple names

    def __init__(self, function, dict blank not None):
        self.function, self.code, self.defaults = function, function.__code__, function.__defaults__
        self.blank, self.names = blank, tuple(blank)

    cdef inline bint takes(self, Py_ssize_t count) noexcept:
        cdef PyObject* function = <PyObject*>self.function
        return (Py_SIZE(<PyObject*>self.names) >= count and PyFunction_GET_CODE(function) == <PyObject*>self.code
                and PyFunction_GET_DEFAULTS(function) == <PyObject*>self.defaults)


cdef configure_construction(settings):
    global descriptor_class, describe_constructor, block_check, descriptor_globals, block_check_globals
    descriptor_class, describe_constructor = settings.descriptor_class, settings.describe_constructor
    descriptor_globals, block_check = settings.descriptor_globals, settings.block_check
    block_check_globals = block_check.__globals__


def construct_descriptors(bint natively):
    """A subclass does not inherit this slot."""
    (<Type*>descriptor_class).tp_vectorcall = <vectorcallfunc>construct_descriptor if natively else NULL


cdef inline bint passes_checks(descriptor) noexcept:
    cdef PyObject* check = item(&block_check_memo, <PyObject*>descriptor_globals, "validate_block_shape")
    cdef PyObject* most = item(&most_elements_memo, <PyObject*>block_check_globals, "TRITON_MAX_TENSOR_NUMEL")
    return (type(descriptor) is descriptor_class and check == <PyObject*>block_check and most != NULL
            and is_small_int(most) and is_valid_descriptor(descriptor, small_int(most)))


cdef object construct_descriptor(cls, PyObject** args, size_t nargsf, PyObject* kwnames):
    """Triton's code makes those that may be invalid, and those of a call that a graph is recording."""
    global described_version, constructor
    cdef Call call
    init_call(&call, args, nargsf, kwnames)
    cdef unsigned int version = type_version(<Type*>cls)
    if unlikely(version != described_version):
        constructor, described_version = describe_constructor(), version
    cdef Constructor found = constructor
    if likely(version and found is not None and found.takes(call.positional) and not call.keywords
              and not is_intercepted()):
        made = new_descriptor(<Type*>cls, found, &call)
        if likely(passes_checks(made)):
            return made
    return Py_TYPE(<PyObject*>cls).tp_call(cls, positional_of(&call), keywords_of(&call))


cdef inline object new_descriptor(Type* cls, Constructor found, Call* call):
    cdef Py_ssize_t i
    attributes = PyDict_Copy(found.blank)
    for i in range(call.positional):
        PyDict_SetItem(attributes, tuple_items(<PyObject*>found.names)[i], call.values[i])
    made = cls.tp_alloc(cls, 0)
    PyObject_GenericSetDict(made, attributes, NULL)
    return made
