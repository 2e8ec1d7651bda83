# Read one argument.

# The kinds of argument that make up nearly every call. `read_plain` reads them without running any Python.
cdef enum Plain:
    NOT_PLAIN
    PLAIN_INT  # under 2**30 in size
    PLAIN_FLOAT  # read as fp32
    PLAIN_BOOL
    PLAIN_NONE
    DEVICE_TENSOR
    OTHER_ARRAY  # its address and element type are known, but the packer has more to ask


cdef void* reading_thread = NULL


cdef int read_rare_tensor(PyObject* tensor, uint64_t* bits) noexcept:
    if not ask_for_address(tensor, bits):
        return NOT_PLAIN
    return DEVICE_TENSOR if tensor_on_device(tensor) else OTHER_ARRAY


cdef inline int read_plain(PyObject* value, uint64_t* bits, int* element) noexcept:
    """A Plain kind. `bits` gets the value as a parameter, and for a tensor, `element` its element type."""
    cdef Type* cls = Py_TYPE(value)
    cdef float narrow
    if cls == &PyLong_Type:
        if unlikely(not is_small_int(value)):
            return NOT_PLAIN
        bits[0] = small_int(value)
        return PLAIN_INT
    if likely(is_known_tensor_type(cls)):
        element[0] = read_dense_tensor(value, bits)
        if likely(element[0] != 0):
            return DEVICE_TENSOR
        element[0] = known_tensor_element(value)
        return read_rare_tensor(value, bits) if element[0] != 0 else NOT_PLAIN
    if cls == &PyFloat_Type:
        narrow, bits[0] = <float>PyFloat_AS_DOUBLE(value), 0
        memcpy(bits, &narrow, 4)
        return PLAIN_FLOAT
    bits[0] = value == Py_True
    return PLAIN_NONE if value == Py_None else PLAIN_BOOL if value == Py_True or value == Py_False else NOT_PLAIN


cdef int read_wrapper(PyObject* wrapper, uint64_t* bits, int* element) except -1:
    """Like `read_plain`, for what `triton.reinterpret` gives."""
    cdef PyObject* attributes = instance_dict(wrapper)
    if attributes == NULL or PyDict_GetItem(attributes, "data_ptr") != NULL:
        return NOT_PLAIN
    base, dtype = or_none(PyDict_GetItem(attributes, "base")), or_none(PyDict_GetItem(attributes, "dtype"))
    cdef int declared = dtype_element(dtype), kind = read_plain(<PyObject*>base, bits, element)
    element[0] = declared
    return kind if kind >= DEVICE_TENSOR and declared != 0 else NOT_PLAIN


cdef int read_element(PyObject* value) except -1:
    """The element type of an array; 0 if it has none that Triton knows."""
    cdef TypeInfo* info = type_info(value)
    cdef uint32_t kind = info.kind
    if info.reader == Reader.TORCH_READER:
        return tensor_element(value)
    if kind == Kind.POINTER:
        return (<Pointer>value).element
    dtype = getattr(<object>value, "dtype", None)
    return dtype_element(dtype) if dtype is not None else 0


cdef int read_address(PyObject* value, uint64_t* address) except -1:
    """Store what `value.data_ptr()` gives. Return 1 if that is known to be device memory."""
    global reading_thread
    cdef TypeInfo info = type_info(value)[0]
    cdef uint32_t kind = info.kind
    cdef int element
    if info.reader == Reader.TORCH_READER and try_tensor_address(value, address):
        return tensor_on_device(value)
    if info.reader == Reader.WRAPPER_READER and read_wrapper(value, address, &element) == DEVICE_TENSOR:
        return 1
    if kind == Kind.POINTER:
        if has_fixed_address(value, address):
            return (<Pointer>value).on_device
        return read_address(<PyObject*>(<Pointer>value).owner, address)
    if type_lookup(Py_TYPE(value), "data_ptr") == NULL and getattr(<object>value, "data_ptr", None) is None:
        raise TypeError(f"a pointer must be an int, None or have a data_ptr method, not {type(<object>value).__name__}")
    reading_thread = PyThreadState_Get()
    try:
        result = PyObject_CallMethodNoArgs(value, "data_ptr")
    finally:
        reading_thread = NULL
    if not isinstance(result, int):
        raise TypeError(f"data_ptr() must return an int, not {type(result).__name__}")
    address[0] = read_unsigned(result)
    return 0


def is_reading():
    """Whether the `data_ptr()` call in progress on this thread is the reader's own."""
    return reading_thread == PyThreadState_Get()
