# Read one argument. How is decided once per type.

cpdef enum Kind:
    OTHER  # decided by what the object has, not by its type
    TENSOR  # exactly torch's Tensor or Parameter, read through torch's C functions
    POINTER
    TUPLE
    CONSTEXPR
    FUNCTION  # Triton's JITCallable
    DESCRIPTOR
    GLUON_DESCRIPTOR
    IM2COL_DESCRIPTOR
    DTYPE
    ENUM
    LAYOUT  # one of Gluon's frozen dataclasses
    CUPY


cdef enum:
    TYPE_CACHE = 1024
    TORCH_DTYPES = 128
    RECENT_DTYPES = 32
    MAX_DEPTH = 32  # of nested tuples


cdef struct TypeInfo:
    uint32_t version
    uint32_t kind
    uint32_t token  # stands for the type's name in keys


cdef struct Torch:
    Py_ssize_t offset  # of the at::Tensor inside the Python object
    int (*data_ptr)(void*, uint64_t*) noexcept
    int (*dtype)(void*, int32_t*) noexcept
    int (*device_type)(void*, int32_t*) noexcept
    int (*device_index)(void*, int32_t*) noexcept
    int (*dim)(void*, int64_t*) noexcept
    int (*sizes)(void*, int64_t**) noexcept
    int (*strides)(void*, int64_t**) noexcept
    int32_t gpu  # the device type of tensors that are known to be in device memory
    uint8_t elements[TORCH_DTYPES]  # by torch's dtype number; 0 until a tensor of that dtype has been checked


# The kinds of argument that make up nearly every call. `read_plain` reads them without running any Python.
cdef enum Plain:
    NOT_PLAIN
    PLAIN_INT  # under 2**30 in size
    PLAIN_FLOAT  # read as fp32
    PLAIN_BOOL
    PLAIN_NONE
    DEVICE_TENSOR
    OTHER_ARRAY  # its address and element type are known, but the packer has more to ask


cdef TypeInfo types[TYPE_CACHE]
cdef Torch torch
torch.gpu = 1
cdef list torch_dtype_names = [None] * TORCH_DTYPES
cdef object classify, canonical_name, view_of
cdef dict type_tokens = {}
cdef list element_names = [None]  # an element is an index here: Triton's name for a dtype, such as "fp32"
cdef list recent_dtypes = [object()] * RECENT_DTYPES
cdef uint8_t recent_elements[RECENT_DTYPES]
cdef int next_recent = 0
cdef void* reading_thread = NULL


def configure_reader(classify_value, name_dtype, view):
    """`classify_value(value)` gives the Kind and the name of its type; `name_dtype` raises KeyError if unknown."""
    global classify, canonical_name, view_of
    classify, canonical_name, view_of = classify_value, name_dtype, view


def attach_torch(Py_ssize_t offset, functions):
    """`functions` are addresses, in the order of the struct."""
    torch.offset = offset
    for index, address in enumerate(functions):
        (<size_t*>&torch.data_ptr)[index] = address


def take_cpu_tensors_for_device_memory(bint flag):
    """For the recording driver."""
    torch.gpu = not flag


cdef inline int read_plain(PyObject* value, uint64_t* bits, int* element) noexcept:
    """A Plain kind. `bits` gets the value as a parameter, and for a tensor, `element` its element type."""
    cdef Type* cls = Py_TYPE(value)
    cdef TypeInfo* info
    cdef float narrow
    if cls == &PyLong_Type:
        if unlikely(not is_small_int(value)):
            return NOT_PLAIN
        bits[0] = small_int(value)
        return PLAIN_INT
    info = &types[cls.tp_version_tag % TYPE_CACHE]
    if likely(info.kind == Kind.TENSOR and info.version == cls.tp_version_tag):
        element[0] = torch.elements[tensor_dtype(value)]
        if unlikely(element[0] == 0 or torch.data_ptr(tensor_handle(value), bits) != 0):
            return NOT_PLAIN
        return DEVICE_TENSOR if likely(tensor_on_device(value)) else OTHER_ARRAY
    if cls == &PyFloat_Type:
        narrow, bits[0] = <float>PyFloat_AS_DOUBLE(value), 0
        memcpy(bits, &narrow, 4)
        return PLAIN_FLOAT
    bits[0] = value == Py_True
    return PLAIN_NONE if value == Py_None else PLAIN_BOOL if value == Py_True or value == Py_False else NOT_PLAIN


cdef inline bint is_scalar(PyObject* value) noexcept:
    return (Py_TYPE(value) == &PyLong_Type or Py_TYPE(value) == &PyFloat_Type or value == Py_None or value == Py_True
            or value == Py_False)


cdef inline TypeInfo* type_info(PyObject* value) except NULL:
    """Valid until Python code next runs."""
    cdef uint32_t version = Py_TYPE(value).tp_version_tag
    cdef TypeInfo* info = &types[version % TYPE_CACHE]
    return info if likely(info.version == version and version != 0) else learn_type(value)


cdef inline void* tensor_handle(PyObject* tensor) noexcept:
    return <char*>tensor + torch.offset


cdef inline int32_t tensor_dtype(PyObject* tensor) noexcept:
    """torch's number for the dtype; the last index of `elements`, which is never filled, if there is none."""
    cdef int32_t dtype = -1
    torch.dtype(tensor_handle(tensor), &dtype)
    return dtype if 0 <= dtype < TORCH_DTYPES else TORCH_DTYPES - 1


cdef inline int tensor_element(PyObject* tensor) except -1:
    cdef int32_t dtype = tensor_dtype(tensor)
    return torch.elements[dtype] or learn_tensor(tensor, dtype)


cdef inline bint tensor_on_device(PyObject* tensor) noexcept:
    cdef int32_t device_type = 0
    torch.device_type(tensor_handle(tensor), &device_type)
    return device_type == torch.gpu


cdef inline int tensor_address(PyObject* tensor, uint64_t* address) except -1:
    if torch.data_ptr(tensor_handle(tensor), address) != 0:
        address[0] = read_unsigned((<object>tensor).data_ptr())  # raises torch's own error
    return 0


cdef inline int64_t read_int(PyObject* value) except? -1:
    return small_int(value) if is_small_int(value) else read_large_int(<object>value)


cdef TypeInfo* learn_type(PyObject* value) except NULL:
    cdef Type* cls = Py_TYPE(value)
    _PyType_Lookup(cls, "data_ptr")  # gives the type a version tag
    cdef uint32_t version = cls.tp_version_tag
    cdef TypeInfo* info = &types[version % TYPE_CACHE]
    cdef TypeInfo* spare = &types[(version + TYPE_CACHE // 2) % TYPE_CACHE]  # so that two types never take turns
    if spare.version == version and version != 0:
        return spare
    kind, name = classify(<object>value)
    cdef TypeInfo learnt = TypeInfo(version, kind, type_tokens.setdefault(name, len(type_tokens)))
    if version == 0 or (info.version != 0 and info.kind == Kind.TENSOR and learnt.kind != Kind.TENSOR):
        info = spare  # `read_plain` looks for tensors only in their first place
    elif info.version != 0:
        spare[0] = info[0]
    info[0] = learnt
    return info


cdef int learn_tensor(PyObject* tensor, int32_t dtype) except -1:
    torch_dtype = (<object>tensor).dtype
    cdef int element = dtype_element(torch_dtype)
    if dtype != TORCH_DTYPES - 1:
        torch_dtype_names[dtype] = str(torch_dtype)
        torch.elements[dtype] = element
    return element


cdef int dtype_element(dtype) except -1:
    """The element for any library's dtype; 0 if Triton has none."""
    global next_recent
    cdef int i
    for i in range(RECENT_DTYPES):
        if items(<PyObject*>recent_dtypes)[i] == <PyObject*>dtype:
            return recent_elements[i]
    try:
        name = canonical_name(dtype)
    except KeyError:
        return 0
    if name not in element_names:
        element_names.append(name)
    cdef int element = element_names.index(name)
    i = next_recent
    next_recent = (i + 1) % RECENT_DTYPES
    recent_elements[i] = element
    recent_dtypes[i] = dtype
    return element


cdef str element_name(int element):
    return element_names[element]


cdef int read_element(PyObject* value) except -1:
    """The element type of an array; 0 if it has none that Triton knows."""
    cdef uint32_t kind = type_info(value).kind
    if kind == Kind.TENSOR:
        return tensor_element(value)
    if kind == Kind.POINTER:
        return (<Pointer>value).element
    dtype = getattr(<object>value, "dtype", None)
    return dtype_element(dtype) if dtype is not None else 0


cdef int read_address(PyObject* value, uint64_t* address) except -1:
    """Store what `value.data_ptr()` gives. Return 1 if that is known to be device memory."""
    global reading_thread
    cdef uint32_t kind = type_info(value).kind
    if kind == Kind.TENSOR:
        tensor_address(value, address)
        return tensor_on_device(value)
    if kind == Kind.POINTER:
        if (<Pointer>value).keep is FOLLOW:
            return read_address(<PyObject*>(<Pointer>value).owner, address)
        address[0] = (<Pointer>value).address
        return (<Pointer>value).on_device
    method = getattr(<object>value, "data_ptr", None)
    if method is None:
        raise TypeError(f"a pointer must be an int, None or have a data_ptr method, not {type(<object>value).__name__}")
    reading_thread = PyThreadState_Get()
    try:
        result = method()
    finally:
        reading_thread = NULL
    if not isinstance(result, int):
        raise TypeError(f"data_ptr() must return an int, not {type(result).__name__}")
    address[0] = read_unsigned(result)
    return 0


def is_reading():
    """Whether the `data_ptr()` call in progress on this thread is the reader's own."""
    return reading_thread == PyThreadState_Get()


cdef int64_t read_large_int(value) except? -1:
    return PyLong_AsLongLong(value)


cdef uint64_t read_unsigned(value) except? -1:
    return PyLong_AsUnsignedLongLong(PyNumber_Index(value))
